"""Every narrow codec on all its values, against a table of the format built from its definition."""

from functools import cache

import numpy as np
import pytest

import tilecli
from support import NARROW, TYPES, any_bits, assert_same
from tilecli_kernels import dtypes


def every_code(name):
    size = TYPES[name].itemsize
    return np.arange(1 << 8 * size, dtype=f"u{size}").view(TYPES[name])


@cache
def ladder(name):
    """The values of the positive codes in order, ending with the first one past the largest finite value."""
    form = dtypes.BY_NAME[name]
    exponent, fraction = np.divmod(np.arange(1 << (8 * form.size - 1)), 1 << form.fraction_bits)
    values = np.ldexp(fraction * form.eps + (exponent > 0), np.maximum(exponent, 1) - form.bias)
    return values[: np.searchsorted(values, form.largest) + 2]


def nearest(x, name, saturate=False):
    steps, size = ladder(name), np.abs(x.astype("f8"))
    below = np.minimum(np.searchsorted(steps, size, side="right") - 1, len(steps) - 2)
    middle = (steps[below] + steps[below + 1]) / 2
    code = below + ((size > middle) | ((size == middle) & (below % 2 == 1)))
    code = np.minimum(code, len(steps) - 1 - saturate) | (np.signbit(x).astype(int) << (8 * TYPES[name].itemsize - 1))
    return np.where(np.isnan(x), np.float32("nan").astype(TYPES[name]), every_code(name)[code])


def around_every_boundary(name, source):
    steps = ladder(name)
    points = np.concatenate([steps, (steps[:-1] + steps[1:]) / 2, [np.inf, np.nan]]).astype(TYPES[source])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("name", NARROW)
def test_every_code_decodes(backend, name):
    codes, steps = every_code(name), ladder(name)
    positive = np.full(len(codes) // 2, np.nan)
    positive[: len(steps)] = [*steps[:-1], np.nan if name == "e4m3" else np.inf]
    want = np.concatenate([positive, -positive]).astype("f4")
    assert_same(tilecli.cast(codes, dtype="f32", backend=backend), want)
    assert_same(tilecli.cast(codes[::-1], dtype="f32", backend=backend), want[::-1])


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("name", NARROW)
def test_every_rounding_boundary_encodes(backend, rng, name, source, saturate):
    x = np.concatenate([around_every_boundary(name, source), any_bits(rng, 20_000, source)])
    assert_same(tilecli.cast(x, dtype=name, saturate=saturate, backend=backend), nearest(x, name, saturate))


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_fp8_rounds_by_every_leading_half_of_an_f32_and_any_bit_after_it(backend, name):
    tails = np.uint32([0, 0xFFFF, *(1 << np.arange(0, 16, 3))])
    x = (np.arange(1 << 16, dtype="u4") << 16 | tails[:, None]).view("f4")
    assert_same(tilecli.cast(x, dtype=name, backend=backend), nearest(x, name))


@pytest.mark.parametrize("name", NARROW)
def test_single_elements_encode_like_vectors(backend, name):
    x = around_every_boundary(name, "f32")
    x = np.stack([x, x], axis=1)[:, :1]
    assert_same(tilecli.cast(x, dtype=name, backend=backend), nearest(x, name))


def test_f64_to_f32_saturates(backend):
    got = tilecli.cast(np.array([1e300, -np.inf, np.nan, 1.5]), dtype="f32", saturate=True, backend=backend)
    top = np.finfo("f4").max
    assert_same(got, np.float32([top, -top, np.nan, 1.5]))
