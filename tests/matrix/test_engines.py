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
from support import TYPES, assert_same, normal
from tilecli import host
from tilecli.matrix import blocks, tiled
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor, Product
from tilecli.matrix.tiled import TiledEngine
from tilecli.runtime.executor import Executor
from tilecli_kernels import dtypes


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


def test_a_chained_solve(rng, chained):
    check_trsm(rng, "f32", 200, 40, batch=(2,), backend="opencl")


@pytest.mark.parametrize(("name", "doubled"), [("f32", False), ("c64", True)])
def test_the_slices_of_f32(rng, needs, name, doubled):
    """The kernel that splits is portable, so any OpenCL device can show what Hopper is fed."""
    pytest.importorskip("cupy", reason="CuPy is not installed")
    from tilecli_cuda.matrix.split_f32 import CONTROL, Survey, split
    from tilecli_cuda.matrix.workspace import Workspace

    executor, parts = Executor(needs("opencl")), 1 + doubled
    given = (normal(rng, (1, 70, 300), name) * 2.0 ** rng.integers(-60, 60, (1, 70, 1))).astype(TYPES[name])
    given[0, 3, 5] *= 2.0**-35
    given[0, 4:6] = 0
    given[0, 5, 77] = 3
    given[..., :66] *= np.arange(70)[:, None] == 3
    device, factor = executor.device, Factor(executor.fetch(host.from_numpy(given)))
    workspace = Workspace(CONTROL.size)
    survey = Survey.within(workspace, factor)
    flags = [workspace.zeros(device), device.zeros(dtypes.BOOL, ())]

    def slices(dtype):
        operand = split(device, factor, factor.view.dtype, dtype, survey, flags, doubled)
        return wide(host.as_numpy(executor.to_host(operand.view)))

    high, low = slices(dtypes.F16)
    lines = host.as_numpy(executor.to_host(flags[0]))[survey.lines :][: 70 * 32].view("u4").reshape(70, 8)
    reals = given[0].view("f4")
    peaks = abs(reals).max(1)
    want = wide(reals) * 2.0 ** (16 - np.frexp(wide(peaks))[1][:, None])
    assert (lines[:, 0].view("f4") == peaks).all()
    assert (abs(1024.0 * lines[:, 1] - 1024 * 5 - abs(want).sum(1)) <= 1024 * 5).all()
    assert [*np.flatnonzero(lines[:, 2]), *np.flatnonzero(lines[:, 3])] == [3, 5]
    assert (2**31 - 1 - lines[0, 6], lines[0, 7]) == (66 * parts, 300 * parts)
    if doubled:
        re, im = want[:, ::2], want[:, 1::2]
        want = np.stack([np.stack([re, -im], -1), np.stack([im, re], -1)], 1).reshape(140, 600)
    joined = high + low / 2048
    assert (abs(joined[:, : want.shape[1]] - want) <= np.maximum(2.0**-23 * abs(want), 2.0**-36)).all()
    assert not joined[:, want.shape[1] :].any()

    device.upload(host.from_numpy(np.ones(1, "u4")).memory, flags[0].memory, 8, 4)  # as if a tile were marked
    assert (slices(dtypes.BF16).sum(0)[:, : want.shape[1]] == want * 2.0**35).all()


def test_the_cpu_s_blas_loads_alone_and_leaves_scipy_whole():
    script = """
import sys, numpy, tilecli
assert tilecli.gemm(numpy.ones((20, 20)), numpy.ones(20), backend="cpu")[0] == 20 and "scipy.linalg" not in sys.modules
import scipy.linalg
assert scipy.linalg.cython_blas.__pyx_capi__ and scipy.linalg.solve([[2.0]], [1.0]) == 0.5
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("upper", "order"), [("product", "C"), ("kept", "F"), ("mirrored", "C")])
def test_a_library_s_result_is_finished_in_place(rng, needs, upper, order):
    executor, given = Executor(needs("opencl")), np.asarray(normal(rng, (1, 70, 70), "c64"), order=order)
    given[0, 40, 3] = given[0, 3, 50] = -np.nan
    out = executor.fetch(host.from_numpy(given))
    product = Product(Factor(out), Factor(out), out, out.dtype, upper=upper, hermitian=upper == "mirrored")
    TiledEngine(executor.device).apply_epilogue(product)
    above = {"product": given, "kept": 0, "mirrored": given.conj().swapaxes(1, 2)}[upper]
    assert_same(host.as_numpy(executor.to_host(out)), np.where(np.tri(70, dtype=bool), given, above))


@pytest.mark.parametrize("line", [3, 40])
def test_a_rank_update_s_nans_are_found_from_its_diagonal(rng, needs, line):
    executor, given = Executor(needs("opencl")), normal(rng, (1, 70, 70), "c64")
    given[0, 40, 3], given[0, line, line] = -np.nan, np.inf
    out = executor.fetch(host.from_numpy(given))
    product = Product(Factor(out), Factor(out), out, out.dtype, upper="kept", hermitian=True)
    TiledEngine(executor.device).apply_epilogue(product)
    got = host.as_numpy(executor.to_host(out))
    assert_same(got, np.tril(given))
    assert not np.signbit(got[0, 40, 3].real)
