"""The elementary functions. benchmarks/functions.py tries every f32."""

import numpy as np
import pytest

import tilecli
from support import TYPES, any_bits, assert_same

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "tanh")},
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
