"""Integer results: rounding, range, and 64 bits kept whole."""

import itertools
import math

import numpy as np
import pytest

import tilecli
from support import assert_same
from tilecli.errors import InputError
from tilecli_kernels import dtypes

NAMES = [dtype.name for dtype in dtypes.INTEGERS]


def clamped(numbers, name):
    """Returns the array that Python's integers give, and how many of the numbers do not fit."""
    limits = np.iinfo(name)
    whole = [round(x) if math.isfinite(x) else x for x in numbers]
    values = [0 if math.isnan(x) else min(max(x, limits.min), limits.max) for x in whole]
    return np.array(values, name), sum(a != b for a, b in zip(whole, values, strict=True))


def assert_cast(cli, backend, x, name):
    want, lost = clamped(x.tolist(), name)
    cast = "cast", cli.file(x), "--dtype", name, "--backend", backend
    assert_same(cli.result(*cast, "--saturate", "--check"), want)
    if lost:
        assert f"{lost} value" in cli.refuses(*cast)
    else:
        assert_same(cli.result(*cast), want)


@pytest.mark.parametrize("source", ["f4", "f8"])
@pytest.mark.parametrize("name", NAMES)
def test_floats_round_to_even_and_overflow_at_the_ends(cli, backend, source, name):
    ends = np.array([np.iinfo(name).min, 0, np.iinfo(name).max, 2.0**63], "f8")
    x = (ends[:, None] + np.arange(-6, 7) / 2).ravel().astype(source)
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf), [np.nan, np.inf, -np.inf]], dtype=source)
    assert_cast(cli, backend, x, name)


@pytest.mark.parametrize("source", ["int8", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("name", ["int16", "uint32", "int64", "uint64"])
def test_integers_are_cast_exactly(cli, backend, source, name):
    near = itertools.product((1, -1), (0, 7, 15, 32, 53, 63, 64), (-2, -1, 0, 1))
    assert_cast(cli, backend, clamped([sign * 2**power + step for sign, power, step in near], source)[0], name)


def test_casts_in_expressions():
    x = np.float32([0.5, 1.5, -2.5, 100.7])
    assert_same(tilecli.evaluate("int8(x)", x=x), np.int8([0, 2, -2, 101]))
    assert_same(tilecli.evaluate("x - int16(x)", x=x), x - np.rint(x))
    assert_same(tilecli.evaluate("uint64(x) / 2", x=np.array([2.0**63])), np.array([2.0**62]))
    assert_same(tilecli.evaluate("int64(uint64(x))", x=np.array([2**62 + 1])), np.array([2**62 + 1]))


def test_a_python_call_refuses_what_an_integer_cannot_show():
    for _ in range(3):
        assert_same(tilecli.cast(np.float32([1, 2]), dtype="uint8"), np.uint8([1, 2]))
    with pytest.raises(InputError, match="runs from 0 to 255: 300 at index"):
        tilecli.cast(np.float32([1, 300]), dtype="uint8")
    assert_same(tilecli.cast(np.float32([1, 300]), dtype="uint8", allow_overflow=True), np.uint8([1, 255]))


def test_an_integer_file_in_place(cli):
    path = cli.file(np.uint8([1, 3, 200]))
    cli.run("mul", path, 0.5, "--in-place")
    assert "overflows uint8" in cli.run("mul", path, 3, "--in-place", code=2).err
    assert_same(np.load(path), np.uint8([0, 2, 100]))


def test_arithmetic_on_integers_is_exact_or_refused(cli):
    x = np.int16([32767, 12345])
    assert_same(tilecli.evaluate("x * x % 7", x=x, dtype="int8"), (x.astype("i8") ** 2 % 7).astype("i1"))
    assert_same(tilecli.add(x, x, -x, dtype="int16"), x)
    big = np.int64([3_000_000_001])
    assert "exactly" in cli.refuses("mul", big, big, "--dtype", "int64")
    assert "exactly" in cli.refuses("gemm", big[None], big[None], "--dtype", "int64")
    assert_same(tilecli.evaluate("int64(f64(x) * x)", x=big), (big.astype("f8") ** 2).astype("i8"))


def test_products_and_reductions(cli, backend):
    a = np.full((3, 40), 45, "f2")
    options = "--dtype", "int32", "--backend", backend, "--check"
    assert_same(cli.result("gemm", a, a.T, *options), np.full((3, 3), 81000, "i4"))
    assert_same(cli.result("reduce", "sum", a, "--by", "row", *options), np.full((3, 1), 1800, "i4"))


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16"])
def test_every_tie_of_a_short_integer_goes_to_even(backend, name):
    ends = np.iinfo(name)
    x = np.arange(ends.min - 2, ends.max + 2, 0.5, dtype="f4")
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    want = np.clip(np.rint(x), ends.min, ends.max)
    np.testing.assert_array_equal(tilecli.cast(x, dtype=name, saturate=True, backend=backend), want)
    fits = want == np.rint(x)
    np.testing.assert_array_equal(tilecli.cast(x[fits], dtype=name, backend=backend), want[fits])
    for nearest in (x[~fits & (x < 0)].max(), x[~fits & (x > 0)].min()):
        with pytest.raises(InputError):
            tilecli.cast(np.float32([nearest]), dtype=name, backend=backend)
