"""Each tensor-core kernel in each of its shapes, at ragged sizes. These need a Hopper GPU."""

import numpy as np
import pytest

import tilecli
from matrix_support import (
    assert_close,
    check_gemm,
    check_poisoned_row,
    check_rank_update,
    check_symm,
    check_trmm,
    check_trsm,
    flipped,
    on_the_device,
    poisoned,
    triangle,
    wide,
)
from support import TYPES, assert_same, normal
from tilecli.errors import InputError
from tilecli_kernels.matrix.hopper.tma_pipeline import Pipeline

CUDA = {"backend": "cuda"}


@pytest.fixture
def splitting(engine, monkeypatch):
    """Splits whatever may be split."""
    monkeypatch.setattr(engine, "repays_split", lambda product, processors: True)


def check_products(rng, name, order, columns):
    check_gemm(rng, name, order, columns, 333, "n", "n", **CUDA)
    check_gemm(rng, name, order + 3, columns + 5, 328, "t", "t", **CUDA)
    for diag, side, uplo in [("non-unit", "left", "lower"), ("unit", "right", "lower"), ("zero", "left", "upper")]:
        check_trmm(rng, name, order, columns, side, uplo, "n", diag, **CUDA)
        check_trmm(rng, name, order + 3, columns + 5, side, uplo, "n", diag, batch=(3,), **CUDA)
    check_symm(rng, name, order, columns, True, uplo="upper", **CUDA)
    check_symm(rng, name, order, columns, side="right", batch=(2,), **CUDA)
    for uplo, beta in [(None, None), ("lower", None), ("upper", 0), ("lower", 1.5), (None, 1.5)]:
        check_rank_update(rng, name, order + 3 * (beta == 1.5), 300, True, uplo=uplo, beta=beta, **CUDA)
        check_rank_update(rng, name, order + 3, 300, uplo=uplo, beta=beta, batch=(2,), **CUDA)


@pytest.mark.parametrize(
    ("name", "columns", "cluster"),
    [("bf16", 256, 2), ("f16", 128, 1), ("e4m3", 64, 1), ("f32", 128, 2), ("f32", 64, 1), ("c64", 128, 2)],
)
def test_sixteen_bit_and_split_products(rng, engine, splitting, routes, monkeypatch, name, columns, cluster):
    from tilecli_cuda.matrix import tma_pipeline

    monkeypatch.setattr(
        tma_pipeline, "choose", lambda _, __, dtype, slices: Pipeline(dtype.name, slices, columns, cluster)
    )
    check_products(rng, name, 597, 307)
    assert max(routes().values()) < 1e-3
    for uplo in ("lower", "upper"):
        check_poisoned_row(rng, name, 597, 40, uplo, **CUDA)


@pytest.mark.parametrize(
    ("name", "order", "columns"),
    [("bf16", 16, 16), ("f16", 32, 24), ("bf16", 64, 64), ("e5m2", 40, 136), ("f16", 200, 16)],
)
def test_sixteen_bit_products_in_small_tiles(rng, engine, monkeypatch, name, order, columns):
    monkeypatch.setattr(engine, "SMALL_F16", 400)
    check_products(rng, name, order, columns)
    for uplo in ("lower", "upper"):
        check_poisoned_row(rng, name, order, columns, uplo, **CUDA)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(("f64", size) for size in [(128, 128), (128, 64), (64, 128), (64, 64), (128, 16), (32, 32), (16, 16)]),
        *(("f32", size) for size in [(128, 64), (64, 64), (32, 64), (128, 32), (32, 16)]),
        *(("c128", size) for size in [(64, 64), (64, 16)]),
        *(("c64", size) for size in [(64, 64), (32, 32), (16, 16)]),
    ],
)
def test_products_and_solves_in_f64(rng, engine, monkeypatch, name, size):
    monkeypatch.setattr(engine, "repays_split", lambda product, processors: False)
    for chooser in ("product_tile", "solve_tile"):
        monkeypatch.setattr(
            engine.gemm_f64, chooser, lambda problem, *_: engine.gemm_f64.fitted(size, problem.working, 99)
        )
    check_products(rng, name, 277, 139)
    check_products(rng, name, 276, 140)
    for order, columns in [(9, 1), (277, 139), (1028, 300)]:
        check_trsm(rng, name, order, columns, trans="c", uplo="upper", **CUDA)
        check_trsm(rng, name, order, columns, "right", "lower", "n", "unit", batch=(3,), **CUDA)
    for uplo in ("lower", "upper"):
        check_poisoned_row(rng, name, 277, 40, uplo, **CUDA)


@pytest.mark.parametrize("name", ["bf16", "f32", "f64", "c64", "c128"])
@pytest.mark.parametrize("own_engine", [True, False], ids=["own", "cublas"])
def test_the_routes_of_large_problems(rng, needs, monkeypatch, name, own_engine):
    device = needs("cuda")
    if not own_engine:
        from tilecli_cuda.matrix.cublas_engine import CublasEngine

        monkeypatch.setattr(device, "matrix_engine", lambda: CublasEngine(device))
    check_trmm(rng, name, 1027, 1100, **CUDA)
    check_trsm(rng, name, 2051, 1100, "right", **CUDA)
    check_poisoned_row(rng, name, 1027, 200, "upper", **CUDA)
    check_symm(rng, name, 600, 700, True, batch=(2,), **CUDA)
    check_rank_update(rng, name, 2051, 300, True, **CUDA)
    check_rank_update(rng, name, 70, 20001, **CUDA)


def test_a_large_symmetric_matrix_with_few_columns(rng, engine):
    check_symm(rng, "f32", 6401, 33, **CUDA)


@pytest.mark.parametrize("name", ["f64", "c128"])
def test_what_cublas_takes_from_arrays_on_the_device(rng, engine, monkeypatch, name):
    for routine in ("gemm", "symm", "hemm", "syrk", "herk"):
        monkeypatch.setattr(tilecli, routine, on_the_device(getattr(tilecli, routine)))
    check_gemm(rng, name, 1500, 1502, 2048, "c", "n")
    for hermitian, uplo in [(False, "lower"), (True, "upper")]:
        check_rank_update(rng, name, 800, 500, hermitian, uplo=uplo, beta=1.5)
        a, b = normal(rng, (2560, 2560), name), normal(rng, (2560, 700), name)
        a = a + flipped(a, hermitian)
        stored, routine = poisoned(a, triangle(2560, uplo)), tilecli.hemm if hermitian else tilecli.symm
        assert_close(routine(stored, b, uplo=uplo), a @ b, abs(a) @ abs(b), 2560, name)
        assert_close(routine(stored, b.T.copy(), uplo=uplo, side="right"), b.T @ a, abs(b.T) @ abs(a), 2560, name)
    b[7, 9] = -np.nan
    for got, count in [(routine(stored, b, uplo=uplo), 2560), (tilecli.syrk(b[:800]), 2 * 800 - 1)]:
        assert np.isnan(got).sum() == count
        assert_same(got, got)


@pytest.mark.parametrize("name", ["f32", "f64", "c64", "c128"])
@pytest.mark.parametrize(
    "shape",
    [(67, 3, 3), (9, 16, 16), (5, 31, 31), (7, 33, 33), (3, 128, 128), (140, 121, 121), (140, 160, 160), (1100, 1100)],
)
def test_factors_and_inverses_in_one_launch(rng, engine, routes, name, shape):
    order, x = shape[-1], wide(normal(rng, shape, name))
    half = x @ flipped(x, True) / (2 * order)  # BLAS may round its two triangles differently
    a = (half + flipped(half, True) + np.eye(order)).astype(TYPES[name])
    for uplo in ("lower", "upper"):
        got = tilecli.cholesky(poisoned(a, triangle(order, uplo)), uplo=uplo, jitter=0.5, **CUDA)
        low = wide(got if uplo == "lower" else flipped(got, True))
        assert not np.triu(low, 1).any()
        assert_close(low @ flipped(low, True), a + np.eye(order) / 2, abs(low) @ flipped(abs(low)), order, name)
        assert set(routes()) <= {"a thread to each row", "f64 tensor cores"}
    inverse = wide(tilecli.inverse(got, **CUDA))
    assert not np.tril(inverse, -1).any()
    assert_close(wide(got) @ inverse, np.broadcast_to(np.eye(order), shape), abs(wide(got)) @ abs(inverse), order, name)
    a[..., order - 2, order - 2] = 0
    with pytest.raises(InputError, match=str(order - 2)):
        tilecli.cholesky(a, **CUDA)


@pytest.mark.parametrize("order", [12, 20, 90, 300])
def test_a_factor_of_small_integers_is_exact(rng, engine, order):
    low = np.tril(rng.integers(-1, 2, (order, order)), -1) + np.diag(rng.integers(1, 12, order))
    for dtype in ("f4", "f8"):
        assert (tilecli.cholesky((low @ low.T).astype(dtype), **CUDA) == low).all()


def test_a_nan_reaches_only_the_part_of_an_inverse_that_depends_on_it(engine):
    a = np.tril(np.ones((100, 100))) / 100 + np.eye(100)
    a[5, 2] = np.nan
    assert np.isnan(tilecli.inverse(a, **CUDA)).sum() == 95 * 3
