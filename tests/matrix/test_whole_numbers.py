"""A matrix product of integers with an integer result is exact or refused."""

import numpy as np
import pytest

import tilecli
from tilecli.errors import InputError

# The terms are 2^60, 1 and -2^60.
ROW, COLUMN = np.int32([[2**30, 1, -(2**30)]]), np.int32([[2**30], [1], [2**30]])
FULL = np.int32([[2**30, 1, 2**30], [1, 1, 1], [2**30, 1, -(2**30)]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: tilecli.gemm(ROW, COLUMN, dtype="int64"),
        lambda: tilecli.gemm(ROW, COLUMN, alpha=-3, dtype="int32"),
        lambda: tilecli.gemm(abs(ROW[:, :2]), COLUMN[:2], np.int64([2**30]), beta=-(2**30), dtype="int64"),
        lambda: tilecli.symm(FULL, ROW.T, dtype="int64", uplo="upper"),
        lambda: tilecli.trmm(FULL, COLUMN, dtype="int64", uplo="lower"),
        lambda: tilecli.syr2k(ROW, COLUMN.T, dtype="int64"),
        lambda: tilecli.evaluate("(a @ b) % 2", a=ROW, b=COLUMN),
        lambda: tilecli.evaluate("int64((a * b.T + 1) @ c)", a=ROW, b=COLUMN, c=np.int8([1, 1, 1])),
    ],
)
def test_partial_sums_that_pass_2_to_the_53_and_cancel_are_refused(call):
    with pytest.raises(InputError, match="too large to be held exactly"):
        call()


def test_a_floating_point_result_may_round():
    assert tilecli.gemm(ROW, COLUMN).item() in (0, 1)


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int32", 2**23), ("int64", 2**23)])
def test_smaller_partial_sums_give_the_exact_product(cli, backend, name, largest):
    a, b, c = np.random.default_rng(0).integers(-largest, largest, (3, 20, 20))
    operands = (each.astype(name) for each in (a, b, c))
    got = cli.result("gemm", *operands, "--alpha=-2", "--beta=-3", "--dtype", "int64", "--check", "--backend", backend)
    assert np.array_equal(got, -2 * a @ b - 3 * c)


def test_a_small_alpha_does_not_vouch_for_a_large_one():
    a, b = np.int16([[2**14, 1, -(2**14)]]), np.int16([[2**14], [1], [2**14]])
    assert tilecli.gemm(a, b, alpha=3, dtype="int64").item() == 3
    with pytest.raises(InputError, match="too large to be held exactly"):
        tilecli.gemm(a, b, alpha=2**40, dtype="int64")
