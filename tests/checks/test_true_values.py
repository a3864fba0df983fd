"""A sum, mean or product that is not finite fails a check if its true value is finite, and only then."""

import numpy as np
import pytest

import tilecli
from tilecli.errors import CheckError
from tilecli.testing import assert_matches

# Each expression, with the rows of a and b that overflow it on the way, and the true value. L is near the largest
# number, and H is a number whose square overflows.
CASES = [
    ("mean(a, axis=1)", lambda L, H: ([L, L, L, L], None, L)),
    ("row_mean(a)[:, 0] / 2", lambda L, H: ([-L, -L, -L, L], None, -L / 4)),
    ("mean(a * b, axis=1)", lambda L, H: ([L, 0, 0, 0], [2, 0, 0, 0], L / 2)),
    ("sum(a * b, axis=1)", lambda L, H: ([H, H, 0, 0], [H, -H, 0, 0], 0)),
    ("sum(a * b, axis=1)", lambda L, H: ([L, L, 0, 0], [2, -1.5, 0, 0], L / 2)),
    ("sum(fma(a, b, -a), axis=1)", lambda L, H: ([L, -L, 0, 0], [3, 2.5, 0, 0], L / 2)),
    ("sum(where(a > 0, a * b, 0), axis=1)", lambda L, H: ([L, L, -L, 0], [2, -1.5, 9, 0], L / 2)),
    ("prod(a * b, axis=1)", lambda L, H: ([H, 1 / H, 1 / H, 1], [H, 1, 1, 1], 1)),
]
SIZES = {"f4": (3e38, 1e30), "f8": (1.7e308, 1e200)}


def beside_ones(row, dtype):
    """An ordinary row comes first, so that a check has an element to judge."""
    return np.array([[1, 1, 1, 1], row], dtype)


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize(("expression", "case"), CASES)
def test_only_a_finite_result_passes_where_the_true_value_is_finite(expression, case, dtype):
    a, b, true = case(*SIZES[dtype])
    operands = {"a": beside_ones(a, dtype)} | ({"b": beside_ones(b, dtype)} if b else {})
    got = tilecli.evaluate(expression, **operands)
    if np.isfinite(got[1]):
        tilecli.evaluate(expression, **operands, check=True)
    else:
        with pytest.raises(CheckError, match=r"1 of 2 .* at \[1\], is -?(inf|nan)") as failure:
            tilecli.evaluate(expression, **operands, check=True)
        assert "overflowed" in failure.value.hint
    got[1] = true
    assert_matches(got, expression, **operands)
    for got[1] in (np.inf, -np.inf, np.nan):
        with pytest.raises(AssertionError, match="1 of 2"):
            assert_matches(got, expression, **operands)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_the_mean_of_large_values_is_right_or_fails_its_check(cli, dtype):
    x = np.full((4, 6), np.finfo(dtype).max * 0.9, dtype)
    code = int(not np.isfinite(cli.result("reduce", "mean", x)))
    cli.run("reduce", "mean", x, "--check", code=code)
    cli.run("reduce", "mean", x, "--judge", cli.file(np.array(x[0, 0])))
    cli.run("reduce", "mean", x, "--judge", cli.file(np.array(x[0, 0] / 2)), code=1)


def test_large_f64_terms_that_cancel_must_not_give_an_infinity():
    x = beside_ones([1e308, 1e308, -1e308, -1e308], "f8")
    assert_matches(np.array([4.0, 0]), "sum(x, axis=1)", x=x)
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_matches(np.array([4.0, np.inf]), "sum(x, axis=1)", x=x)


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("expression", ["sum(a * b)", "mean(a * b)", "prod(a * b)"])
@pytest.mark.parametrize("b", [[1, 1], [1, -0.5], [1, np.inf], [1, np.nan]])
def test_a_true_overflow_or_a_special_operand_still_passes(expression, b, dtype):
    a = np.full(2, SIZES[dtype][1], dtype)
    assert not np.isfinite(tilecli.evaluate(expression, a=a, b=a * np.array(b, dtype), check=True))
