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
from support import assert_same, normal
from tilecli_kernels.matrix.ring import Ring

CUDA = {"backend": "cuda"}


@pytest.fixture
def splitting(engine, monkeypatch):
    """Splits whatever may be split. The list gains True for each second try."""
    verdicts, went_wrong = [], engine.HopperEngine.went_wrong

    def noted(self, result):
        verdicts.append(went_wrong(self, result))
        return verdicts[-1]

    monkeypatch.setattr(engine, "repays_split", lambda product, processors: True)
    monkeypatch.setattr(engine.HopperEngine, "went_wrong", noted)
    return verdicts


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
def test_sixteen_bit_and_split_products(rng, engine, splitting, monkeypatch, name, columns, cluster):
    monkeypatch.setattr(
        engine.halves, "choose_ring", lambda _, dtype, split, __: Ring(dtype.name, 1 + split, columns, cluster)
    )
    check_products(rng, name, 597, 307)
    assert not any(splitting)
    for uplo in ("lower", "upper"):
        check_poisoned_row(rng, name, 597, 40, uplo, **CUDA)


@pytest.mark.parametrize(
    ("name", "order", "columns"),
    [("bf16", 16, 16), ("f16", 32, 24), ("bf16", 64, 64), ("e5m2", 40, 136), ("f16", 200, 16)],
)
def test_sixteen_bit_products_in_small_tiles(rng, engine, monkeypatch, name, order, columns):
    monkeypatch.setattr(engine, "SMALL_HALVES", 400)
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
            engine.doubles, chooser, lambda problem, *_: engine.doubles.fitted(size, problem.working, 99)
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
        from tilecli_cuda.matrix.engine import CublasEngine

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


@pytest.mark.parametrize("positive", [False, True])
def test_a_split_product_is_as_accurate_as_sgemm(rng, splitting, positive):
    import cupy

    for depth in (256, 8192):
        a, b = (normal(rng, shape, "f32") for shape in ((1024, depth), (depth, 1024)))
        a, b = (abs(a), abs(b)) if positive else (a, b)
        results = tilecli.gemm(a, b, **CUDA), (cupy.asarray(a) @ cupy.asarray(b)).get()
        ours, theirs = (np.linalg.norm(result - wide(a) @ wide(b)) for result in results)
        assert ours < 2 * theirs
    assert not any(splitting)


@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e-30, 1e30), (1e-38, 1e36), (1e18, 1e18), (1e-15, 1e-15)])
def test_a_split_takes_any_scale(rng, splitting, a_scale, b_scale):
    a, b = ((rng.standard_normal((300, 300)) * scale).astype("f4") for scale in (a_scale, b_scale))
    assert_close(tilecli.gemm(a, b, **CUDA), wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)), 300, "f32")
    assert not any(splitting)


def test_a_split_that_loses_a_term_that_matters_is_done_again(rng, splitting):
    a, b = normal(rng, (300, 300), "f32"), np.eye(300, dtype="f4")
    a[17, 5] *= 2.0**-33
    assert tilecli.gemm(a, b, **CUDA)[17, 5] == a[17, 5]
    assert splitting == [True]
    b = normal(rng, (300, 300), "f32")
    assert_close(tilecli.gemm(a, b, **CUDA), wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)), 300, "f32")
    assert splitting == [True, False]
