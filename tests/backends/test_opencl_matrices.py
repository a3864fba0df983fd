"""The routes that the OpenCL engine adds. Their thresholds are lowered, so that small matrices take them."""

import numpy as np
import pyopencl as cl
import pytest

import tilecli
from matrix_support import check_gemm, check_rank_update, check_symm, check_trmm, check_trsm, skip_on_pocl, triangular
from support import normal
from tilecli_opencl import engine

WORKING = ["f32", "f64", "c64", "c128"]
ON = {"backend": "opencl"}


@pytest.fixture
def launched(needs, monkeypatch):
    """The names of the kernels that have run, on a device that one group fills."""
    device, names = needs("opencl"), []
    launcher = device.launcher
    monkeypatch.setattr(device, "launcher", lambda source, *rest: names.append(source.name) or launcher(source, *rest))
    monkeypatch.setattr(device, "processors", 1)
    for threshold in ("LEAST_PRODUCTS", "LEAST_TILES", "LEAST_K"):
        monkeypatch.setattr(engine, threshold, 0)
    return names


@pytest.fixture
def packed(launched):
    yield
    assert "multiply_packed" in launched


@pytest.mark.parametrize("name", [*WORKING, "bf16"])
def test_ragged_products(packed, rng, name):
    check_gemm(rng, name, 131, 133, 37, trans_a="c", **ON)


def test_the_tiles_fit_the_least_local_memory(packed, needs, monkeypatch, rng):
    device = needs("opencl")
    monkeypatch.setattr(device, "capability", None)
    monkeypatch.setattr(device, "_kernels", {})
    for name in WORKING:
        check_gemm(rng, name, 131, 133, 1, trans_a="c", **ON)
    question = cl.kernel_work_group_info.LOCAL_MEM_SIZE
    kernels = [kernel for source, kernel in device._kernels.items() if source.name == "multiply_packed"]
    assert max(kernel.get_work_group_info(question, device.queue.device) for kernel in kernels) <= 31 << 10


def test_aligned_factors_are_read_where_they_lie(launched, rng):
    a, b = normal(rng, (2, 20, 132), "f32").swapaxes(1, 2), normal(rng, (2, 20, 72), "f32")
    np.testing.assert_allclose(tilecli.gemm(a, b, **ON), a @ b, atol=1e-4)
    assert launched == ["multiply_packed"]


def test_more_rows_than_a_band_of_tiles(packed, rng):
    check_gemm(rng, "f32", 1200, 130, 3, batch=(2,), **ON)


@pytest.mark.parametrize("diag", ["non-unit", "unit", "zero"])
@pytest.mark.parametrize(
    ("side", "uplo", "trans"), [("left", "lower", "n"), ("left", "upper", "n"), ("right", "upper", "t")]
)
def test_triangular_products(packed, rng, side, uplo, trans, diag):
    check_trmm(rng, "f32", 163, 67, side, uplo, trans, diag, **ON)


@pytest.mark.parametrize("name", ["f64", "c64", "c128"])
def test_a_conjugated_triangle(packed, rng, name):
    check_trmm(rng, name, 131, 67, trans="c", diag="unit", **ON)


@pytest.mark.parametrize("diag", ["non-unit", "zero"])
@pytest.mark.parametrize("uplo", ["lower", "upper"])
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_a_nan_reaches_only_what_depends_on_it(packed, rng, name, uplo, diag):
    (stored, a), b = triangular(rng, (163, 163), name, uplo, diag), normal(rng, (163, 67), name)
    for column, row in enumerate([0, 5, 64, 127, 128, 162]):
        b[row, column] = np.nan
    spoilt = (a != 0) @ np.isnan(b)
    assert (np.isnan(tilecli.trmm(stored, b, uplo=uplo, diag=diag, **ON)) == spoilt).all()


def test_the_other_routines(packed, rng):
    check_trsm(rng, "f32", 331, 67, **ON)
    check_symm(rng, "f32", 131, 67, **ON)
    check_rank_update(rng, "f32", 261, 19, **ON)
    check_rank_update(rng, "f32", 131, 19, paired=True, uplo="upper", beta=2, **ON)
    check_rank_update(rng, "c64", 131, 19, hermitian=True, **ON)


@pytest.mark.parametrize("name", ["f64", "c128"])
@pytest.mark.parametrize(("order", "columns"), [(13, 37), (31, 37), (63, 11), (64, 70), (203, 37), (601, 17001)])
def test_wide_solves_in_each_tile(needs, rng, name, order, columns):
    """On Hopper, these tiles use the tensor cores."""
    needs("opencl")
    skip_on_pocl("opencl")
    check_trsm(rng, name, order, columns, trans="c", **ON)


@pytest.mark.parametrize("order", [3, 67])
def test_a_long_sum_is_shared_among_groups(launched, needs, monkeypatch, rng, order):
    monkeypatch.setattr(needs("opencl"), "processors", 8 if order > 64 else 4)
    check_rank_update(rng, "f32", order, 4099, paired=True, **ON)
    slices = "multiply_packed" if order > 64 else "multiply_tiles"
    assert [name for name in launched if name.startswith("multiply")] == [slices, "multiply_tiles"] * 2


def test_many_slices_are_added_in_rounds(launched, needs, monkeypatch, rng):
    monkeypatch.setattr(needs("opencl"), "processors", 64)
    check_gemm(rng, "f32", 3, 5, 20001, **ON)
    assert [name.split("_")[-1] for name in launched] == ["tiles", "map", "map", "tiles", "map"]
