"""What may and may not reach a result, and what is refused."""

import numpy as np
import pytest

import tilecli
from matrix_support import assert_close, check_poisoned_row, skip_on_pocl, triangular, wide
from support import TYPES, assert_same, normal
from tilecli.errors import InputError


@pytest.mark.parametrize("uplo", ["lower", "upper"])
@pytest.mark.parametrize("name", ["bf16", "f32", "c64"])
def test_a_nan_or_an_infinity_reaches_only_what_depends_on_it(rng, backend, name, uplo):
    check_poisoned_row(rng, name, 67, 35, uplo, backend=backend)


@pytest.mark.parametrize("order", [7, 67])
def test_an_infinity_stays_one(backend, order):
    a, b = np.tri(order, dtype="f4"), np.ones((order, 35), "f4")
    b[5, 0] = np.inf
    assert_same(tilecli.trmm(a, b, uplo="lower", backend=backend), np.cumsum(b, 0))
    assert tilecli.trsm(a, b, uplo="lower", backend=backend)[5, 0] == np.inf


def test_zero_scalars_leave_their_operands_out(backend):
    skip_on_pocl(backend)
    nans, ones = np.full((12, 12), np.nan, "f4"), np.ones((12, 12), "f4")
    call = {"backend": backend}
    assert_same(tilecli.gemm(ones, ones, nans, beta=0, **call), 12 * ones)
    assert_same(tilecli.syrk(ones, np.triu(nans), beta=0, **call), 12 * ones)
    assert_same(tilecli.syrk(ones, nans, beta=0, uplo="lower", **call), np.where(np.tri(12), 12 * ones, nans))
    assert_same(tilecli.symm(nans, nans, ones, alpha=0, beta=2, uplo="lower", **call), 2 * ones)
    assert_same(tilecli.trsm(ones, nans, alpha=0, uplo="lower", **call), 0 * ones)


def test_a_hermitian_diagonal_has_no_imaginary_part(backend):
    skip_on_pocl(backend)
    a, ones = np.eye(12, dtype="c8"), np.ones((12, 12), "c8")
    a.imag[np.eye(12, dtype=bool)] = np.nan
    for uplo in (None, "upper"):
        assert_same(tilecli.hemm(a, ones, uplo=uplo, backend=backend), ones)
        assert (tilecli.herk(np.eye(12, dtype="c8"), a, beta=2, uplo=uplo, backend=backend) == 3 * np.eye(12)).all()


@pytest.mark.parametrize(("name", "pivot"), [("f32", 2.0**-140), ("f32", 1.5 * 2.0**127), ("c64", 3e38 + 3e38j)])
def test_a_pivot_whose_reciprocal_is_out_of_range(backend, name, pivot):
    a, b = (pivot * np.eye(67)).astype(TYPES[name]), np.full((67, 35), pivot, TYPES[name])
    assert abs(tilecli.trsm(a, b, uplo="lower", backend=backend) - 1).max() < 2.0**-24


def test_an_ill_conditioned_solve_keeps_a_small_residual(rng, backend):
    a = np.tril(normal(rng, (200, 200), "f32"), -1) / 2 + np.eye(200, dtype="f4")
    b = a @ normal(rng, (200, 35), "f32")
    x = wide(tilecli.trsm(a, b, uplo="lower", backend=backend))
    assert_close(wide(a) @ x, wide(b), abs(wide(a)) @ abs(x), 200, "f32")


def test_saturation():
    a, b = np.tri(12, dtype="f2"), np.full((12, 9), 6e4, "f2")
    assert np.isinf(tilecli.trmm(a, b)[1:]).all()
    assert (tilecli.trmm(a, b, saturate=True)[1:] == 65504).all()
    assert (tilecli.trsm(np.float32([[0.125]]), np.float32([-3e38]), saturate=True) == np.finfo("f4").min).all()


@pytest.mark.parametrize("order", [1, 2, 8, 40])
def test_a_zero_pivot_that_makes_no_nan_is_refused(backend, order):
    a = np.eye(order, dtype="f4")
    a[-1, -1] = 0
    with pytest.raises(InputError, match=f"singular.*index {order - 1} "):
        tilecli.trsm(a, np.ones((order, 3), "f4"), uplo="lower", backend=backend)


def test_a_zero_pivot_is_named(rng, backend):
    a, _ = triangular(rng, (2, 3, 67, 67), "f32")
    a[1, 1, 17, 17] = a[1, 1, 40, 40] = a[1, 2, 0, 0] = 0
    for b, options in [(np.zeros((67, 35), "f4"), {}), (np.ones((67, 0), "f4"), {}), (a, {"alpha": 0, "trans": "c"})]:
        with pytest.raises(InputError, match=r"singular.*index 17 \(A\[1, 1, 17, 17\]\)"):
            tilecli.trsm(a, b, uplo="lower", backend=backend, **options)
    assert np.isfinite(tilecli.trsm(a, np.ones((67, 35), "f4"), uplo="lower", diag="unit", backend=backend)).all()


def test_a_triangle_is_found_but_never_guessed(cli):
    ones = np.ones((2, 1))
    assert_same(cli.result("trmm", np.array([[1.0, 2], [-0.0, 3]]), ones), np.array([[3.0], [3]]))
    for dense in ([[1, 2], [4, 3]], [[1, np.nan], [4, 3]], [[[1, 2], [0, 3]], [[1, 0], [2, 3]]]):
        message = cli.refuses("trmm", np.array(dense, float), ones)
        assert "--uplo" in message and ".npy" in message


def test_symmetry_is_judged_to_rounding_at_each_line_s_scale(rng):
    q = normal(rng, (301, 301), "f32")
    a = (q * normal(rng, 301, "f32")) @ q.T
    assert (a != a.T).any()
    b = np.ones(301, "f4")
    assert_close(tilecli.symm(a, b), wide(a) @ b, abs(wide(a)) @ b, 301, "f32")
    for uneven in ([[1e20, 0, 0], [0, 1, 2], [0, 2.001, 1]], [[1, np.inf, 0], [1, 1, 0], [0, 0, 1]]):
        with pytest.raises(InputError, match="A is not symmetric"):
            tilecli.symm(np.float32(uneven), b[:3])
    with pytest.raises(InputError, match="A is not Hermitian"):
        tilecli.hemm(np.array([[1, 1j], [1j, 1]]), b[:2])
    with pytest.raises(InputError, match="C is not symmetric"):
        tilecli.syrk(q, q)


SQUARE, TALL, COMPLEX = np.eye(3), np.ones((4, 3)), np.ones((3, 3), "c8")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("trmm", TALL, SQUARE), "must be square"),
        (("trmm", SQUARE, TALL), "--side right"),
        (("trmm", "2", SQUARE), "A is a single number"),
        (("trsm", SQUARE, SQUARE, "--diag", "zero"), "singular"),
        (("trmm", np.ones((2, 3, 3)), np.ones((5, 3, 3))), "batch"),
        (("gemm", TALL, TALL), "3 columns"),
        (("gemm", SQUARE, SQUARE, TALL), "C has shape (4, 3)"),
        (("gemm", SQUARE, SQUARE, "--beta", "2"), "needs C"),
        (("syr2k", SQUARE, TALL), "same rows and columns"),
        (("herk", COMPLEX, "--alpha", "1j"), "must be real"),
        (("her2k", COMPLEX, COMPLEX, COMPLEX, "--beta", "1j"), "must be real"),
        (("herk", COMPLEX, "--trans", "t"), "--trans c"),
        (("syrk", COMPLEX, "--trans", "c"), "--trans t"),
        (("gemm", COMPLEX, COMPLEX, "--alpha", "1e60"), "would become inf"),
        (("gemm", COMPLEX, COMPLEX, "--dtype", "f32"), "complex result"),
        (("gemm", np.full((3, 3), 2**60 + 1), SQUARE), "too large"),
    ],
)
def test_what_is_refused(cli, words, said):
    assert said in cli.refuses(*words)


def test_the_command_takes_blas_letters_replaces_in_place_and_counts_useful_flops(cli):
    a, b = cli.file(np.array([[9.0, 2], [7, 9]])), cli.file(np.ones((5, 2), "f4"))
    record = cli.json("trmm", a, b, "--side", "R", "--uplo", "U", "--trans", "T", "--diag", "U", "--in-place")
    assert_same(tilecli.load(b), np.float32([[3, 1]] * 5))
    assert record["flops"] == 2 * 2 * 5


def test_a_batch_refuses_a_scalar_out_of_range_before_any_job(cli, tmp_path):
    first = "{name: a, op: gen, shape: 2x2, output: a.npy}"
    (tmp_path / "b.yaml").write_text(f"jobs:\n  - {first}\n  - {{op: gemm, inputs: [$a, $a], alpha: 1e60}}\n")
    assert "b.yaml:3" in cli.run("run", "b.yaml", code=2).err
    assert not (tmp_path / "a.npy").exists()
    cli.run("run", "b.yaml", "--dtype", "f64")
