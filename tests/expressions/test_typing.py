"""Integers, bools and indices have no floating-point type of their own."""

import numpy as np
import pytest

import tilecli
from support import assert_same, normal
from tilecli.errors import InputError

COUNTS = np.arange(1, 1001, dtype="u2").reshape(10, 100)
SINGLES, DOUBLES = COUNTS.astype("f4"), COUNTS.astype("f8")


def test_short_integers_work_in_f32_for_an_f32_result(rng):
    options, gain = {"dtype": "f32", "check": True}, normal(rng, 100, "f32")
    assert_same(tilecli.mul(COUNTS, 0.1, **options), SINGLES * 0.1)
    assert_same(tilecli.axpby(COUNTS, COUNTS, alpha=0.1, beta=0.7, **options), 0.1 * SINGLES + 0.7 * SINGLES)
    assert_same(tilecli.fma(COUNTS, 0.1, 0, **options), SINGLES * 0.1)
    got = tilecli.evaluate("(x - 3) / row_max(x) * g + 0.1", x=COUNTS, g=gain, **options)
    assert_same(got, (SINGLES - 3) / SINGLES[:, -1:] * gain + 0.1)
    with pytest.raises(InputError, match="working precision"):
        tilecli.mul(COUNTS, 1e300, dtype="f32")


def test_whatever_has_64_bit_parts_keeps_the_work_in_f64():
    want = (DOUBLES * 0.1).astype("f4")
    assert_same(tilecli.mul(COUNTS, 0.1), DOUBLES * 0.1)
    assert_same(tilecli.mul(COUNTS.astype("i4"), 0.1, dtype="f32"), want)
    assert_same(tilecli.axpby(COUNTS, DOUBLES, alpha=0.1, beta=0, dtype="f32"), want)
    assert_same(tilecli.evaluate("f32(f64(x) * 0.1)", x=COUNTS), want)


def test_indices_are_exact_while_whole_and_otherwise_in_the_working_precision():
    row, col = np.indices(COUNTS.shape, "f4")
    got = tilecli.evaluate("x * (col * 0.1 + row / 7)", x=SINGLES, check=True)
    assert_same(got, SINGLES * (col * 0.1 + row / 7))
    got = tilecli.evaluate("where(row * 2**30 + col == 2**30 * 3 + col * col, 0, x)", x=SINGLES, check=True)
    assert_same(got, np.where((row == 3) & (col < 2), 0, SINGLES))


def test_only_a_condition_is_saved_as_bool():
    flags = COUNTS % 3 == 0
    assert_same(tilecli.transpose(flags), flags.T.astype("f8"))
    assert_same(tilecli.evaluate("x", x=flags), flags.astype("f8"))
    assert_same(tilecli.evaluate("transpose(~x)", x=flags), ~flags.T)


def test_a_scalar_is_held_in_the_working_precision_before_it_is_squared():
    assert_same(tilecli.evaluate("x * s**2", x=SINGLES, s=0.1), SINGLES * (np.float32(0.1) * np.float32(0.1)))
    assert_same(tilecli.evaluate("x * 2**-100 + inf**-1", x=SINGLES), SINGLES * 2.0**-100)
