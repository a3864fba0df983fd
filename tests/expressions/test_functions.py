"""The elementary functions. benchmarks/functions.py tries every f32."""

import numpy as np
import pytest

import tilecli
from support import TYPES, any_bits, assert_same
from tilecli.reference import functions
from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.arithmetic import Complex
from tilecli_kernels.gpu.dialects import CUDA
from tilecli_kernels.gpu.unit import Unit
from tilecli_kernels.operators import OPERATORS

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "tanh", "expm1", "log1p", "sin", "cos")},
    "erf": functions.erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1]


def sample(rng, name):
    ranges = [rng.uniform(-reach, reach, 4000) for reach in (1, 3, 20, 160, 1100)]
    return np.concatenate([np.array([*SPECIAL, *np.concatenate(ranges)], TYPES[name]), any_bits(rng, 8000, name)])


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize("function", EXACT)
def test_within_two_ulp(rng, function, name):
    if name == "f64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no wider than f64 here")
    x = sample(rng, name)
    got, want = tilecli.evaluate(f"{function}(x)", x=x, backend="cpu"), EXACT[function](x.astype(np.longdouble))
    rounded = want.astype(x.dtype)
    exact = ~np.isfinite(rounded) | (want == 0)
    assert_same(got[exact], rounded[exact])
    assert (abs(got - want) <= 2 * np.spacing(abs(rounded)))[~exact].all()


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_each_backend_gives_the_same_bytes(rng, backend, name):
    x = np.tile(sample(rng, name), (len(EXACT), 1))
    text = "".join(f"where(row == {n}, {function}(x), " for n, function in enumerate(EXACT)) + "0" + ")" * len(EXACT)
    assert_same(tilecli.evaluate(text, x=x, backend=backend), tilecli.evaluate(text, x=x, backend="cpu"))


@pytest.mark.parametrize(("name", "exponents"), [("f32", np.arange(-149, 128)), ("f64", np.arange(-1074, 1024))])
def test_powers_of_two_are_exact(name, exponents):
    exponents, powers = exponents.astype(TYPES[name]), np.ldexp(1.0, exponents).astype(TYPES[name])
    assert_same(tilecli.evaluate("exp2(x)", x=exponents), powers)
    assert_same(tilecli.evaluate("log2(x)", x=powers), exponents)


def test_the_modulus_neither_overflows_nor_underflows(rng):
    special = [3e38 + 1e38j, 3e-45 + 4e-45j, 0, complex(np.nan, np.inf), complex(1, np.nan)]
    z = np.concatenate([np.complex64(special), any_bits(rng, 5000, "c64")])
    want = np.hypot(z.real.astype("f8"), z.imag.astype("f8")).astype("f4")
    np.testing.assert_allclose(tilecli.evaluate("abs(z)", z=z), want, rtol=2**-22, atol=2**-149)


def test_the_reference_erf_is_true_to_long_double():
    mpmath = pytest.importorskip("mpmath")
    x = np.linspace(-7, 7, 57)
    with mpmath.workdps(30):
        want = np.array([np.longdouble(str(mpmath.erf(each))) for each in x])
    np.testing.assert_allclose(functions.erf(x.astype(np.longdouble)), want, rtol=40 * np.finfo(np.longdouble).eps)


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_sine_and_cosine_beside_multiples_of_half_pi(backend, rng, name):
    x = np.rint(2 ** rng.uniform(0, 40, 3000)).astype(np.longdouble) * (2 * np.arctan(np.longdouble(1)))
    # These two come the closest to such a multiple in their types.
    x = np.append(x, 16367173 * 2.0**72 if name == "f32" else 6381956970095103 * 2.0**797).astype(TYPES[name])
    for function in ("sin", "cos"):
        got, want = tilecli.evaluate(f"{function}(x)", x=x, backend=backend), EXACT[function](x.astype(np.longdouble))
        assert (abs(got - want) <= 2 * np.spacing(abs(want.astype(x.dtype)))).all()


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize("function", ["round", "floor", "ceil", "trunc", "sign"])
def test_whole_numbers_are_numpys(backend, rng, function, name):
    edge = 1 / np.finfo(TYPES[name]).eps
    x = np.concatenate([sample(rng, name), np.arange(-9, 9) / 2, edge + np.arange(-3, 4) / 2], dtype=TYPES[name])
    assert_same(tilecli.evaluate(f"{function}(x)", x=x, backend=backend), getattr(np, function)(x))


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_remainders_are_numpys(backend, rng, name):
    form = np.finfo(TYPES[name])
    special = np.array([*SPECIAL, 3, -6, form.max, form.tiny, 3 * form.smallest_subnormal], TYPES[name])
    a = np.concatenate([np.repeat(special, len(special)), sample(rng, name), sample(rng, name)])
    b = np.concatenate([np.tile(special, len(special)), sample(rng, name), rng.permutation(sample(rng, name))])
    assert_same(tilecli.evaluate("a % b", a=a, b=b, backend=backend), a % b)


@pytest.mark.parametrize("name", ["c64", "c128"])
def test_complex_exp(backend, rng, name):
    form = np.finfo(TYPES[name])
    edge, inf = float(np.log(form.max)), np.inf
    special = [complex(a, b) for a in (0, 1, inf, -inf, np.nan) for b in (0, 2, inf, np.nan)]
    special += [complex(edge + 0.2, 0.8), complex(2.05 * edge, form.smallest_subnormal), complex(-edge - 3, 1), 1e30j]
    z = np.concatenate([special, rng.uniform(-20, 20, 4000) + 1j * rng.uniform(-20, 20, 4000)]).astype(TYPES[name])
    got, want = tilecli.evaluate("exp(z)", z=z, backend=backend), np.exp(z.astype(np.clongdouble)).astype(z.dtype)
    np.testing.assert_allclose(got.view(form.dtype), want.view(form.dtype), 4 * form.eps, 4 * form.smallest_subnormal)


def test_activations(backend, rng):
    x = rng.standard_normal((5, 70)) * 3
    wanted = {
        "gelu": x * (1 + functions.erf(x / 2**0.5)) / 2,
        "silu": x / (1 + np.exp(-x)),
        "softmax": np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    }
    for name, want in wanted.items():
        np.testing.assert_allclose(tilecli.evaluate(f"{name}(x)", x=x, backend=backend), want, 1e-14, 1e-15)
        assert tilecli.evaluate(f"{name}(x)", x=x.astype("f2"), backend=backend).dtype == "f2"


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize(
    "text",
    [
        *("sin(x)", "cos(tanh(x) * 9)", "erf(x)", "log1p(expm1(x))", "gelu(x)", "silu(x)", "floor(9 * sin(x))"),
        *("x % 0.7", "exp(x) % 3", "sign(x) + round(x)", "exp(x + 1j * x)", "exp(1j * tanh(x))"),
    ],
)
def test_the_check_passes(cli, rng, text, name):
    cli.run("eval", text, f"x={cli.file(sample(rng, name)[::5])}", "--check", "--backend", "cpu")


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_the_rare_paths_compile_for_cuda(nvrtc, name):
    dtype = dtypes.BY_NAME[name]
    unit, x = Unit(CUDA), ir.node("parameter", codecs.carrier(dtype), (), 0)
    values = [OPERATORS[op].function(x) for op in ("sin", "cos", "erf", "expm1", "log1p", "floor", "ceil", "round")]
    values += [OPERATORS["mod"].function(x, values[0]), *OPERATORS["exp"].function(Complex(x, x))]
    body = unit.assign([f"out[{n}]" for n in range(len(values))], values, {x: "x"})
    assert nvrtc(unit.source("functions", 32, [f"{name} x", f"{name}* out"], body).text, "90")
