import math
from fractions import Fraction

import numpy as np
import pytest

import tilecli
from support import NARROW, REALS, TYPES, any_bits, assert_same, normal
from tilecli_kernels import dtypes

BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def working(name):
    return "f8" if name == "f64" else "f4"


def of(name, *values):
    return np.array(values, "c16" if name[0] == "c" else "f8").astype(TYPES[name])


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize("name", REALS)
def test_operators_round_correctly(backend, rng, name, op):
    if TYPES[name].itemsize == 1:
        a, b = np.indices((256, 256), "u1").view(TYPES[name])
    else:
        a, b = any_bits(rng, (2, 30_000), name)
    want = BINARY[op](a.astype(working(name)), b.astype(working(name))).astype(TYPES[name])
    assert_same(getattr(tilecli, op)(a, b, backend=backend), want)


@pytest.mark.parametrize("name", ["bf16", "f64"])
def test_min_and_max_pass_nan_and_order_zeros(backend, name):
    a, b = of(name, 0.0, -0.0, np.nan, 1, -np.inf, 2), of(name, -0.0, 0.0, 1, np.nan, 3, 1)
    assert_same(tilecli.min(a, b, backend=backend), of(name, -0.0, -0.0, np.nan, np.nan, -np.inf, 1))
    assert_same(tilecli.max(a, b, backend=backend), of(name, 0.0, 0.0, np.nan, np.nan, 3, 2))


@pytest.mark.parametrize("name", ["e4m3", "f16"])
def test_a_chain_rounds_each_step(backend, rng, name):
    a, b, c = any_bits(rng, (3, 4099), name)
    assert_same(tilecli.mul(a, b, c, backend=backend), a * b * c)


def test_a_chain_rounds_to_the_type_asked_for():
    big, one = of("f16", 2048), of("f16", 1)
    assert_same(tilecli.add(big, one, one), of("f16", 2048))
    assert_same(tilecli.add(big, one, one, dtype="f32"), of("f32", 2050))
    assert_same(tilecli.mul(big, big, 0.5, saturate=True), of("f16", 32752))


def test_scalars_stay_in_the_working_precision(backend):
    assert_same(tilecli.div(of("f16", 3388), 524288, backend=backend), of("f16", 3388 / 524288))
    assert_same(tilecli.div(of("f32", 169, 13 * 2.0**-140), 13, backend=backend), of("f32", 13, 2.0**-140))
    assert_same(tilecli.mul(of("f32", 3), 0.1, dtype="f64", backend=backend), of("f64", 3 * 0.1))


def rounded(exact, name):
    form, size = dtypes.BY_NAME[name], abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent - (size < Fraction(2) ** exponent), 1 - form.bias) - form.fraction_bits)
    nearest = round(size / step) * step
    return (float(nearest) if nearest <= form.largest else math.inf) * (-1 if exact < 0 else 1)


@pytest.mark.parametrize(
    "names",
    [
        *([name] * 4 for name in REALS),
        ["e4m3", "f32", "f16", "bf16"],
        ["f32", "f32", "f32", "f16"],
        ["f32", "bf16", "e5m2", "f64"],
    ],
    ids="-".join,
)
def test_fma_rounds_once(backend, rng, names):
    a, b = normal(rng, 1500, names[0]), normal(rng, 1500, names[1])
    # Addends that cancel the product, and addends far below it that only break its ties.
    scales = np.exp2(rng.integers(-120, 0, 1000)) * rng.choice([-1, 1], 1000)
    c = np.concatenate([-a[:500].astype("f8") * b[:500].astype("f8"), scales]).astype(TYPES[names[2]])
    a, b, c = (np.where(v == 0, v.dtype.type(1), v) for v in (a, b, c))
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)]
    want = of(names[3], *(rounded(value, names[3]) if value else 0.0 for value in exact))
    assert_same(tilecli.fma(a, b, c, dtype=names[3], backend=backend), want)


def test_fma_to_a_narrow_type_at_the_extremes(backend):
    cases = [
        (7, 37, -(2.0**-100), 258),
        (2.0**100, 2.0**100, -np.inf, -np.inf),
        (2.0**64, 2.0**64, -(2.0**127), 2.0**127),
        (2.0**100, 2.0**100, 1, np.inf),
        (3 * 2.0**-67, 2.0**-67, 0, 2.0**-132),
        (-(2.0**-100), 2.0**-100, 0, -0.0),
        (2, 3, -6, 0.0),
        (-0.0, 3, -0.0, -0.0),
        (np.inf, 0, 1, np.nan),
    ]
    a, b, c, want = (of("bf16", *column) for column in zip(*cases, strict=True))
    assert_same(tilecli.fma(a, b, c, backend=backend), want)


def test_fma_of_short_factors_at_the_extremes(backend):
    a, b = of("f16", 320, 65504, np.inf, -0.0, 2, 2.0**-24), of("f16", 128.25, 65504, 1, 3, 3, -(2.0**-24))
    c = of("f32", 2.0**-149, -np.finfo("f4").max, 1, -0.0, -6, 0)
    assert_same(tilecli.fma(a, b, c, dtype="f16", backend=backend), of("f16", 41056, -np.inf, np.inf, -0.0, 0, -0.0))


@pytest.mark.parametrize("name", ["c64", "c128"])
def test_complex_products_follow_their_formulas(backend, rng, name):
    a, b, c = normal(rng, (3, 999), name)
    product = (a.real * b.real - a.imag * b.imag) + 1j * (a.real * b.imag + a.imag * b.real)
    assert_same(tilecli.mul(a, b, backend=backend), product)
    real = tilecli.fma(-a.imag, b.imag, tilecli.fma(a.real, b.real, c.real))
    imag = tilecli.fma(a.imag, b.real, tilecli.fma(a.real, b.imag, c.imag))
    assert_same(tilecli.fma(a, b, c, backend=backend), real + 1j * imag)


def test_a_real_factor_scales_each_part():
    assert_same(tilecli.mul(of("c64", complex(np.inf, 1)), 2), of("c64", complex(np.inf, 2)))
    assert_same(tilecli.mul(of("f32", np.inf), of("f32", 1), 1 + 2j), of("c64", complex(np.inf, np.inf)))


@pytest.mark.parametrize("name", ["c64", "c128"])
def test_complex_division_over_the_whole_range(backend, rng, name):
    form = dtypes.BY_NAME[name]
    exponents = rng.integers(-form.bias - 15, form.bias - 2, (2, 400))
    exponents[1] = np.clip(exponents[1], exponents[0] - form.bias + 12, exponents[0] + form.bias - 12)
    a, b = (normal(rng, (2, 400), "c128") * np.exp2(exponents)).astype(TYPES[name])
    got = tilecli.div(a, b, backend=backend)
    assert_same(got, tilecli.div(a, b, backend="cpu"))
    for values in zip(a, b, got, strict=True):
        (ar, ai), (br, bi), (qr, qi) = ((Fraction(float(z.real)), Fraction(float(z.imag))) for z in values)
        residual = (qr * br - qi * bi - ar) ** 2 + (qr * bi + qi * br - ai) ** 2
        assert residual <= Fraction(4 * form.eps) ** 2 * (ar**2 + ai**2)
    special = tilecli.div(of(name, 1 - 2j, 1 + 1j, 0), of(name, 0, complex(np.inf, 1), 0), backend=backend)
    assert_same(special, of(name, complex(np.inf, -np.inf), 0, complex(np.nan, np.nan)))


def test_axpby(backend, rng):
    x, y = normal(rng, (2, 33, 129), "f32")
    mask = rng.integers(-1, 2, (33, 129)) << 60
    want = np.float32(0.7) * x + np.float32(-1.3) * y
    assert_same(tilecli.axpby(x, y, alpha=0.7, beta=-1.3, backend=backend), want)
    masked = tilecli.axpby(np.where(mask, x, np.nan), y, alpha=0.7, beta=-1.3, mask=mask + (mask != 0), backend=backend)
    assert_same(masked, np.where(mask, want, y))


def test_a_zero_beta_keeps_only_the_type_and_shape_of_y():
    x, y = of("f32", 1, 3), np.full((2, 2), np.nan)
    assert_same(tilecli.axpby(x, y, alpha=0.1, beta=0), np.array([[0.1, 0.1 * 3]] * 2))
    assert_same(tilecli.axpby(x, y, alpha=0.1, beta=0, dtype="f32"), np.float32([[0.1, 0.1 * 3]] * 2))
    assert_same(tilecli.axpby(of("f32", 9), y[0, :1], alpha=0.1, beta=0, dtype="f32"), np.float32([0.1 * 9]))
    assert_same(tilecli.axpby(x, x, beta=0j), of("c64", 1, 3))
    assert_same(tilecli.axpby(x, y[0], beta=0, mask=np.array([True, False])), np.array([1, np.nan]))
    assert_same(tilecli.axpby(of("f32", np.inf), of("f32", 1), alpha=0), of("f32", np.nan))


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [
        ("f16", "bf16", "f32"), ("e4m3", "e5m2", "f16"), ("e4m3", "bf16", "bf16"), ("f64", "c64", "c128"),
        ("f16", "c64", "c64"), ("u1", "e4m3", "f16"), ("i1", "bf16", "bf16"), ("u2", "f16", "f32"),
        ("i4", "f32", "f64"), ("?", "e5m2", "e5m2"), ("u1", "u1", "f64"), ("u8", "c64", "c128"),
    ],
)  # fmt: skip
def test_result_types(a, b, want):
    assert_same(tilecli.add(np.ones(3, TYPES.get(a, a)), np.ones(3, TYPES.get(b, b))), of(want, 2, 2, 2))


@pytest.mark.parametrize("code", ["i1", "u1", ">i2", "u2", "i4", ">u4", "i8", "u8"])
def test_integers_are_exact(backend, code):
    low, high = np.iinfo(code).min, np.iinfo(code).max
    x = np.array([low, 0, 1, high - (high >> 53)], code)
    assert_same(tilecli.cast(x, dtype="f64", backend=backend), x.astype("f8"))


@pytest.mark.parametrize("value", [np.int64(2**53 + 1), np.int64(-(2**62) - 1), np.uint64(2**64 - 1)])
def test_an_integer_that_f64_cannot_hold_is_refused(backend, cli, value):
    x = np.zeros(3000, value.dtype)
    x[1234] = value
    assert "in1.npy" in cli.refuses("add", x, "1", "--backend", backend)


@pytest.mark.parametrize("name", NARROW)
def test_nan_has_one_spelling(backend, name):
    x = np.float32([np.inf, -np.nan] * 1024).astype(TYPES[name])
    assert_same(tilecli.sub(x, x, backend=backend), np.full(2048, np.nan, "f4").astype(TYPES[name]))
