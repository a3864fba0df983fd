"""The CPU's compiled products, solves and factorizations, at their tiles' edges and at both vector widths."""

import numpy as np
import pytest

import tilecli
from matrix_support import check_gemm, check_poisoned_row, check_rank_update, check_symm, check_trmm, check_trsm
from support import TYPES, assert_same
from tilecli.errors import InputError
from tilecli_cpu.thread_pool import ThreadPool


@pytest.fixture(params=[("f32", 32), ("f64", 64)], ids=str)
def name(request, needs, monkeypatch):
    """Gives a type, and a width of vector that LLVM supplies on any processor."""
    monkeypatch.setattr(needs("cpu").jit, "vector_bytes", request.param[1])
    return request.param[0]


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (9, 3), (17, 7), (23, 37), (300, 5)])
def test_products_and_solves(rng, name, rows, columns):
    check_gemm(rng, name, rows, columns, 11, "t", "t", batch=(3,), backend="cpu")
    check_gemm(rng, name, rows, 600, columns, backend="cpu")
    check_symm(rng, name, rows, columns, False, backend="cpu")
    check_rank_update(rng, name, rows, columns, backend="cpu")
    for uplo, trans, diag in [("lower", "n", "non-unit"), ("lower", "t", "unit")]:
        check_trmm(rng, name, rows, columns, "left", uplo, trans, diag, batch=(2,), backend="cpu")
        check_trsm(rng, name, rows, columns, "left", uplo, trans, diag, batch=(2,), backend="cpu")


def test_a_nan_reaches_only_what_depends_on_it(rng, name):
    for uplo in ("lower", "upper"):
        check_poisoned_row(rng, name, 23, 37, uplo, backend="cpu")


def test_threads_share_the_panels_of_a_wide_matrix(rng, name):
    check_trmm(rng, name, 7, 100_003, backend="cpu")
    check_trsm(rng, name, 7, 100_003, backend="cpu")


@pytest.mark.parametrize("name", ["f32", "c128"])
def test_one_vector(rng, name):
    check_symm(rng, name, 150, 1, name == "c128", backend="cpu")
    for side, trans, diag in [("left", "n", "non-unit"), ("left", "c", "unit"), ("right", "c", "non-unit")]:
        check_trmm(rng, name, 150, 1, side, "lower", trans, diag, backend="cpu")
        check_trsm(rng, name, 150, 1, side, "upper", trans, diag, backend="cpu")


@pytest.mark.parametrize("order", [129, 143, 256, 391, 1031])
@pytest.mark.parametrize("uplo", ["lower", "upper"])
def test_a_symmetric_matrix_times_a_vector(rng, name, order, uplo):
    """Small whole numbers have exact sums, so any term that is dropped or taken twice shows."""
    low = np.tril(rng.integers(-4, 5, (2, order, order))).astype(TYPES[name])
    full, x = low + np.tril(low, -1).swapaxes(1, 2), rng.integers(1, 5, (order, 3)).astype(TYPES[name])
    is_stored = np.tri(order, dtype=bool)
    given = np.where(is_stored if uplo == "lower" else is_stored.T, full, np.nan)
    by_columns = given.swapaxes(1, 2).copy().swapaxes(1, 2)
    for a in (given, by_columns):
        for column in (x[:, :1], x[:, 1:2].copy(), x[::-1, 2:]):
            assert_same(tilecli.symm(a, column, uplo=uplo, alpha=0.5, backend="cpu"), 0.5 * full @ column + 0)
    got = tilecli.symm(given[1], x[:, 0], x[:, 1], uplo=uplo, side="right", beta=2, backend="cpu")
    assert_same(got, full[1] @ x[:, 0] + 2 * x[:, 1])


@pytest.mark.parametrize(("i", "j"), [(0, 0), (140, 3), (140, 139), (299, 128)])
def test_a_symmetric_matrix_spreads_an_infinity_to_two_sums(name, i, j):
    a, want = np.ones((300, 300), TYPES[name]), np.full(300, 300, TYPES[name])
    a[i, j] = a[j, i] = want[i] = want[j] = np.inf
    for uplo in ("lower", "upper"):
        assert_same(tilecli.symm(a, np.ones(300, a.dtype), uplo=uplo, backend="cpu"), want)


@pytest.mark.parametrize("name", ["f32", "f64", "c64"])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_long_sums_of_equal_terms(name, layout):
    def check(result, terms):
        want = terms * np.array([0.1, 0.7], TYPES[name]).real.astype(np.longdouble).prod()
        assert (abs(result - want) <= 2 * np.max(terms) ** 0.5 * np.finfo(result.dtype).eps * want).all()

    def factors(shape, columns):
        return np.full(shape, 0.1, TYPES[name], layout), np.full((shape[-1], columns), 0.7, TYPES[name])

    for *shape, columns in [(1, 1 << 20, 1), (1, 100_003, 5), (67, 20_011, 1), (7, 8191, 2), (3, 5, 4099, 1)]:
        check(tilecli.gemm(*factors(shape, columns), backend="cpu"), shape[-1])
    for order in (129, 257, 2047):
        square = factors((order, order), 1)
        check(tilecli.symm(*square, uplo="lower", backend="cpu"), order)
        check(tilecli.trmm(*square, uplo="lower", backend="cpu"), np.arange(1, order + 1)[:, None])


@pytest.mark.parametrize("name", ["f16", "f32", "c64"])
def test_sums_in_parts(rng, name):
    check_gemm(rng, name, 70, 1, 2500, "c", "n", backend="cpu")
    check_gemm(rng, name, 1, 9, 1025, batch=(2,), backend="cpu")
    for order in (257, 777):
        check_symm(rng, name, order, 1, name == "c64", backend="cpu")


@pytest.mark.parametrize("order", [33, 64, 71, 600])
@pytest.mark.parametrize(("uplo", "layout"), [("lower", "C"), ("upper", "C"), ("lower", "F")])
def test_cholesky_of_a_brownian_kernel(name, order, uplo, layout):
    """Every term of its sums is the same, so their roundings do not cancel."""
    steps = np.arange(1, order + 1)
    a = (0.1 * np.minimum.outer(steps, steps)).astype(TYPES[name])
    given = np.where(np.tri(order, dtype=bool), a, np.nan)
    given = np.asarray(given if uplo == "lower" else given.T, order=layout)
    factor = tilecli.cholesky(given, uplo=uplo, jitter=0.25, backend="cpu")
    low = (factor if uplo == "lower" else factor.T).astype("f8")
    assert_same(np.triu(low, 1), np.zeros_like(low))
    bound = max(16, 2 * order**0.5) * np.finfo(a.dtype).eps * (abs(low) @ abs(low.T))
    assert (abs(low @ low.T - a - 0.25 * np.eye(order)) <= bound).all()


@pytest.mark.parametrize("pivot", [0, 37, 70])
def test_cholesky_names_the_first_bad_pivot_of_a_batch(name, pivot):
    a = np.tile(np.eye(71, dtype=TYPES[name]), (19, 1, 1))
    a[17, pivot, pivot] = a[18, 0, 0] = 0
    with pytest.raises(InputError, match=f"pivot {pivot} of matrix 17"):
        tilecli.cholesky(a, backend="cpu")


def _triangle_with_whole_inverse(rng, shape, dtype):
    """Returns a dense lower triangle and its inverse, in whole numbers, with pivots of either sign."""
    order = shape[-1]
    rows, columns = rng.choice([-1, 1], (2, *shape[:-1]))
    ones, differences = np.tri(order), np.eye(order) - np.eye(order, k=-1)
    a = rows[..., :, None] * ones * columns[..., None, :]
    inverse = columns[..., :, None] * differences * rows[..., None, :]
    return (a + 0).astype(dtype), (inverse + 0).astype(dtype)


@pytest.mark.parametrize("order", [48, 49, 71, 96, 143, 257, 600])
@pytest.mark.parametrize("layout", ["C", "F"])
def test_inverses_at_the_edges_of_tiles(rng, name, order, layout):
    pair = _triangle_with_whole_inverse(rng, (2, order, order), TYPES[name])
    for low, want in (pair, pair[::-1]):
        for a, inverse in [(low, want), (low[0], want[0]), (low[1].T, want[1].T)]:
            assert_same(tilecli.inverse(np.asarray(a, order=layout), backend="cpu") + 0, inverse)
    above = np.triu(tilecli.inverse(np.asarray(pair[0][0], order=layout), backend="cpu"), 1)
    assert not np.signbit(above).any()


@pytest.mark.parametrize("order", [129, 257, 320, 399, 1025])
def test_inverses_from_factors_at_the_edges_of_tiles(rng, name, order):
    x, low = _triangle_with_whole_inverse(rng, (2, order, order), TYPES[name])
    want = x.swapaxes(1, 2) @ x + 0
    assert_same(tilecli.inverse(low, factor=True, backend="cpu") + 0, want)
    assert_same(tilecli.inverse(low[1].T, factor=True, backend="cpu") + 0, want[1])


def test_a_large_triangle_is_inverted_across_its_rows(needs, monkeypatch, rng):
    monkeypatch.setattr(needs("cpu").jit, "vector_bytes", 64)
    low, want = _triangle_with_whole_inverse(rng, (2049, 2049), "f8")
    assert np.array_equal(tilecli.inverse(np.asfortranarray(low), backend="cpu"), want)
    assert np.array_equal(tilecli.inverse(np.ascontiguousarray(low.T), backend="cpu"), want.T)
    assert np.array_equal(tilecli.inverse(low.T, backend="cpu"), want.T)


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_threads_share_a_cholesky_factor(needs, monkeypatch, rng, name, workers):
    """Whole numbers have exact sums, so a panel that is read before it is finished shows."""
    device = needs("cpu")
    monkeypatch.setattr(device, "workers", workers)
    monkeypatch.setattr(device, "threads", ThreadPool(device.jit, workers))
    order = 500 + workers  # a call of a known shape would replay the launches of another count of threads
    low = (np.tril(rng.integers(-2, 3, (2, order, order)), -1) + np.eye(order)).astype(TYPES[name])
    a = low @ low.swapaxes(1, 2)
    for _ in range(3):
        assert_same(tilecli.cholesky(a, backend="cpu") + 0, low)
        assert_same(tilecli.cholesky(a[1], backend="cpu") + 0, low[1])
    a[1, 333, 333] -= 1
    with pytest.raises(InputError, match="pivot 333 "):
        tilecli.cholesky(a[1], backend="cpu")


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_inverse_keeps_the_columns_that_do_not_depend_on_it(rng, name, poison):
    a, want = _triangle_with_whole_inverse(rng, (100, 100), TYPES[name])
    a[70, 5] = poison
    got = tilecli.inverse(a, backend="cpu")
    assert not np.isfinite(got[70, 5])
    assert_same(got[:70] + 0, want[:70])
    assert_same(got[:, 6:] + 0, want[:, 6:])


@pytest.mark.parametrize("pivot", [0, 47, 99])
def test_an_inverse_names_a_zero_pivot(name, pivot):
    a = np.tri(100, dtype=TYPES[name])
    a[pivot, pivot] = 0
    with pytest.raises(InputError, match=rf"\b{pivot}\b"):
        tilecli.inverse(a, backend="cpu")


@pytest.mark.parametrize("order", [257, 515])
def test_a_check_of_structure_by_blocks_misses_no_element(order):
    half, b = order // 2, np.ones(order, "f4")
    edges = [0, half // 2, half // 2 + 1, half - 1, half, half + 1, half + half // 2 + 1, order - 2, order - 1]
    for i, j in [(i, j) for i in edges for j in edges if i != j]:
        a = np.eye(order, dtype="f4")
        a[i, j] = 1
        assert_same(tilecli.trmm(a, b, backend="cpu"), a @ b)
        with pytest.raises(InputError, match="not symmetric"):
            tilecli.symm(a, b, backend="cpu")
        nearly = a + np.float32(1 + 2**-23) * (a.T - np.eye(order, dtype="f4"))
        np.testing.assert_allclose(tilecli.symm(nearly, b, backend="cpu"), nearly @ b, rtol=1e-6)
        a[(-1, 1) if i < j else (1, -1)] = 1
        with pytest.raises(InputError, match="not triangular"):
            tilecli.trmm(a, b, backend="cpu")
