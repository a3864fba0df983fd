"""Arithmetic on integers is exact or refused wherever its last digit decides."""

import numpy as np
import pytest

import tilecli
from tilecli.errors import InputError

DECIDING = {
    "a*b % 1000003": lambda a, b: a * b % 1000003,
    "(a*b + 1) % 7": lambda a, b: (a * b + 1) % 7,
    "abs(-a*b) % 7": lambda a, b: a * b % 7,
    "sum(a*b) % 7": lambda a, b: (a * b).sum() % 7,
    "a @ transpose(b) % 7": lambda a, b: a @ b.T % 7,
    "int64(a*a - b*b)": lambda a, b: a * a - b * b,
    "floor(a*b / 1000003)": lambda a, b: a * b // 1000003,
    "a*b + 1 == a*b": lambda a, b: a * b + 1 == a * b,
    "a*b < (a-1) * (b+1)": lambda a, b: a * b < (a - 1) * (b + 1),
}


@pytest.mark.parametrize("text", DECIDING)
def test_small_integers_are_exact_and_large_ones_refused(text, backend):
    a, b = np.array([[50021, 3]], "i4"), np.array([[50019, 4]], "i4")
    got = tilecli.evaluate(text, a=a, b=b, backend=backend)
    assert got.tolist() == np.array(DECIDING[text](a.astype(object), b.astype(object))).tolist()
    a[0, 0], b[0, 0] = 2**31 - 1, 2**31 - 3
    with pytest.raises(InputError, match="too large"):
        tilecli.evaluate(text, a=a, b=b, backend=backend)


@pytest.mark.parametrize(
    ("text", "want"),
    [("a*a + a", 2.0**62 - 2.0**31), ("a*a > 5", True), ("sqrt(a*a + 1) < 1", False), ("f64(a)*a % 2", 0)],
)
def test_floating_point_results_and_clear_comparisons_may_round(text, want, backend):
    assert tilecli.evaluate(text, a=np.array([2**31 - 1], "i4"), backend=backend).tolist() == [pytest.approx(want)]


def test_a_modulus_that_f64_would_round_is_refused(backend):
    with pytest.raises(InputError, match="too large"):
        tilecli.evaluate("a % (2**61 - 1)", a=np.array([-1]), backend=backend)


def test_a_result_that_f64_would_round_is_blamed_on_the_arithmetic():
    with pytest.raises(InputError, match="arithmetic on integers"):
        tilecli.evaluate("i * i", i=np.int32([2**31 - 1]), dtype="int64")


@pytest.mark.parametrize("text", ["concat(x, x)", "int64(x) * 1.5", "uint64(x) + x", "sum(int64(x))"])
def test_a_large_integer_is_refused_after_a_cast_too(text):
    with pytest.raises(InputError, match="64-bit integer is too large"):
        tilecli.evaluate(text, x=np.array([2**62 + 1, 1]))


def test_a_refusal_in_place_leaves_the_array(backend):
    x, y = np.array([2**52 + 1, 1]), np.array([2**52, 1])
    with pytest.raises(InputError, match="too large"):
        tilecli.axpby(x, y, alpha=3, beta=-3, in_place=True, backend=backend)
    assert y.tolist() == [2**52, 1]


@pytest.mark.parametrize("text", ["(x > 0) * 2 | (x > 1)", "sum(x > 0) & sum(x > 1)"])
def test_whole_numbers_made_from_conditions_have_no_bits(text):
    with pytest.raises(InputError, match="bits of integers"):
        tilecli.evaluate(text, x=np.array([1.0, 2.0]))


@pytest.mark.parametrize("text", ["int64(sum(x))", "row_sum(x) % 7", "sum(x * 1) == 0"])
def test_a_sum_that_cancels_is_refused_if_its_partial_sums_may_round(text, backend):
    x = np.array([[1, 1, 1, -1, -1, -1]])
    assert tilecli.evaluate(text, x=x * 2**50, backend=backend).item() == ("==" in text)
    with pytest.raises(InputError, match="too large"):
        tilecli.evaluate(text, x=x * (2**52 + 1), backend=backend)
