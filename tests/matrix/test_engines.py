"""The block algorithms over engines that take less than ours do, and the portable kernels' less common forms."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from matrix_support import (
    check_gemm,
    check_poisoned_row,
    check_rank_update,
    check_symm,
    check_trmm,
    check_trsm,
    skip_on_pocl,
    wide,
)
from support import normal
from tilecli import host
from tilecli.matrix import blocks, tiled
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor
from tilecli.matrix.tiled import TiledEngine
from tilecli.runtime.executor import Executor


def test_a_backend_without_an_engine_has_every_routine(rng, needs, monkeypatch):
    device = needs("cpu")
    monkeypatch.setattr(device, "matrix_engine", lambda: Engine(device))
    for uplo, diag in (("lower", "non-unit"), ("upper", "unit")):
        check_trmm(rng, "c64", 70, 9, "left", uplo, "c", diag, backend="cpu")
        check_trsm(rng, "c64", 70, 9, "right", uplo, "c", diag, backend="cpu")
    check_symm(rng, "c64", 40, 9, True, backend="cpu")
    check_rank_update(rng, "c64", 70, 9, True, True, backend="cpu")
    check_gemm(rng, "c64", 5, 7, 20, "c", "c", backend="cpu")
    check_poisoned_row(rng, "c64", 40, 9, "lower", backend="cpu")


def test_equal_halves_go_as_one_batch(rng, needs, monkeypatch):
    device, batches = needs("cpu"), []

    class Noting(Engine):
        def gemm(self, product):
            batches.append(product.out.shape[:2])
            super().gemm(product)

    monkeypatch.setattr(device, "matrix_engine", lambda: Noting(device))
    check_trmm(rng, "c64", 131, 9, backend="cpu")
    assert batches == [(4, 16), (2, 32), (1, 64), (1, 3)]


def test_routines_from_many_threads_at_once(backend):
    skip_on_pocl(backend)

    def work(seed):
        rng = np.random.default_rng(seed)
        check_trmm(rng, "bf16", 200, 72, backend=backend)
        check_trsm(rng, "f32", 300, 40, backend=backend)
        check_rank_update(rng, "f32", 20, 2100, backend=backend)
        check_poisoned_row(rng, "f32", 140, 40, "lower", backend=backend)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize(
    ("name", "order"), [("f32", 11), ("f32", 32), ("bf16", 4), ("f64", 15), ("c64", 7), ("c128", 8)]
)
def test_many_small_matrices(rng, backend, name, order):
    """101 of them leave the last group some spare teams."""
    options = {"batch": (101,), "backend": backend}
    for columns, side, uplo, diag in [
        (1, "left", "lower", "non-unit"),
        (2 * order + 1, "right", "upper", "unit"),
        (order, "right", "lower", "non-unit"),
    ]:
        check_trmm(rng, name, order, columns, side, uplo, "c", diag, **options)
        check_trsm(rng, name, order, columns, side, uplo, "c", diag, **options)
    check_gemm(rng, name, order - 1, 50, order, "t", "c", **options)
    check_gemm(rng, name, order, 3, 2, **options)
    for uplo, beta in [(None, None), (None, 1.5), ("lower", None), ("upper", 0), ("lower", 1.5)]:
        check_rank_update(rng, name, order - 1, order, True, uplo=uplo, beta=beta, **options)
    check_rank_update(rng, name, order, 3, paired=True, **options)
    for uplo in ("lower", "upper"):
        check_poisoned_row(rng, name, order, 5, uplo, backend=backend)


@pytest.mark.parametrize(("name", "order"), [("f32", 37), ("f64", 41), ("c64", 18), ("bf16", 5)])
def test_many_columns_that_share_a_small_matrix(rng, backend, monkeypatch, name, order):
    monkeypatch.setattr(tiled, "MANY_COLUMNS", 300)
    for side, uplo, diag in [("left", "lower", "non-unit"), ("right", "lower", "unit")]:
        check_trmm(rng, name, order, 333, side, uplo, "c", diag, backend=backend)
        check_trsm(rng, name, order, 333, side, uplo, "c", diag, backend=backend)
    check_gemm(rng, name, order, 333, order - 2, "c", "t", backend=backend)
    check_gemm(rng, name, 333, order - 3, order, "n", "c", backend=backend)
    check_poisoned_row(rng, name, order, 333, "upper", backend=backend)


def test_halves():
    assert [blocks.halves(order, 16)[0].stop for order in (17, 32, 33, 64, 100)] == [16, 16, 32, 32, 64]


def test_a_chained_solve(rng, needs, monkeypatch):
    device = needs("opencl")

    class Chained(TiledEngine):
        def take_solve(self, problem):
            self.solve_tiles(problem, chained=True)
            return True

    monkeypatch.setattr(device, "matrix_engine", lambda: Chained(device))
    check_trsm(rng, "f32", 200, 40, batch=(2,), backend="opencl")


@pytest.mark.parametrize(("name", "doubled"), [("f32", False), ("c64", True)])
def test_the_split_into_halves(rng, needs, name, doubled):
    """Its kernel is portable, so any OpenCL device can show what Hopper is fed."""
    pytest.importorskip("cupy", reason="CuPy is not installed")
    from tilecli_cuda.matrix.halves import split

    executor = Executor(needs("opencl"))
    given = (normal(rng, (1, 70, 100), name) * 2.0 ** rng.integers(-100, 100, (1, 70, 1))).astype(
        "c8" if doubled else "f4"
    )
    given[0, 3, 5] *= 2.0**-35
    given[0, 4] = 0
    view = executor.fetch(host.from_numpy(given))
    operand, facts = split(TiledEngine(executor.device), Factor(view), view.dtype, doubled=doubled)
    high, low = wide(host.as_numpy(executor.to_host(operand.view)))
    peaks, lost = host.as_numpy(executor.to_host(facts)).view("f4")[0, :70].T

    reals = given[0].view("f4")
    assert (peaks == abs(reals).max(1)).all()
    assert list(lost.view("u4")) == [given.itemsize // 4 * (row == 3) for row in range(70)]
    want = wide(reals) * 2.0 ** (15 - np.frexp(wide(peaks))[1][:, None])
    if doubled:
        re, im = want[:, ::2], want[:, 1::2]
        want = np.stack([np.stack([re, -im], -1), np.stack([im, re], -1)], 1).reshape(140, 200)
    joined = high + low / 2048
    assert (abs(joined[:, : want.shape[1]] - want) <= np.maximum(2.0**-23 * abs(want), 2.0**-36)).all()
    assert not joined[:, want.shape[1] :].any()


def test_the_cpu_s_blas_loads_alone_and_leaves_scipy_whole():
    script = """
import sys, numpy, tilecli
assert tilecli.gemm(numpy.ones((20, 20)), numpy.ones(20), backend="cpu")[0] == 20 and "scipy.linalg" not in sys.modules
import scipy.linalg
assert scipy.linalg.cython_blas.__pyx_capi__ and scipy.linalg.solve([[2.0]], [1.0]) == 0.5
"""
    subprocess.run([sys.executable, "-c", script], check=True)
