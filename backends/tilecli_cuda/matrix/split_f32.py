"""Launches an f32 or c64 product on Hopper's 16-bit tensor cores: in f16 slices, then in bf16 where those lose bits."""

import struct
from functools import partial
from typing import NamedTuple

from tilecli.backend.gpu import GpuDevice
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor, Product
from tilecli.matrix.tiled import factor_arguments, product_arguments
from tilecli.views import View
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix import tma_pipeline
from tilecli_cuda.matrix.gemm_f16 import epilogue_of
from tilecli_cuda.matrix.layouts import has_runs
from tilecli_cuda.matrix.tma_pipeline import Operand
from tilecli_cuda.matrix.workspace import Workspace
from tilecli_cuda.status import PinnedStatus
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix.hopper.split_f32 import (
    CONTROL,
    DOUBT_BYTES,
    LINE_BYTES,
    MOST_DOUBTS,
    SLICES,
    dots_source,
    product_source,
    split_source,
)
from tilecli_kernels.matrix.hopper.tma_pipeline import BOX, LARGEST_TILE

# A thread block splits up to this many tiles, as long as each multiprocessor still gets the second number of blocks.
_LONGEST_RUN, _BLOCKS_TO_FILL = 4, 16


class Survey(NamedTuple):
    """The places of a factor's lines and bands in the workspace, and the count of each matrix's lines."""

    lines: int
    bands: int
    count_of_lines: int

    @classmethod
    def within(cls, workspace: Workspace, factor: Factor) -> "Survey":
        batch, count = _distinct_matrices(factor.view), rounded_up(factor.view.shape[1], LARGEST_TILE)
        return cls(workspace.reserve(batch * count * LINE_BYTES), workspace.reserve_bands(batch * count), count)


def _distinct_matrices(view: View) -> int:
    return view.shape[0] if view.strides[0] else 1


def split(
    device: GpuDevice, factor: Factor, working: DType, slices: DType, survey: Survey, flags: list[View], doubled: bool
) -> Operand:
    """Returns a factor's slices. `flags` are the workspace and the status flag; the f16 split fills `survey`."""
    view, batch = factor.view, _distinct_matrices(factor.view)
    rows, line = view.shape[1], rounded_up(view.shape[2] * working.parts, BOX)
    planes = device.empty(slices, (SLICES[slices] * batch, rows * (1 + doubled), line))
    blocks, strips = batch * -(-rows // BOX), line // BOX
    run = min(max(blocks * strips // (_BLOCKS_TO_FILL * device.processors), 1), _LONGEST_RUN)
    source = split_source(device.target.dialect, working, view.port, slices)
    buffers = [each.memory for each in (view, planes, *flags)]
    for surveying in (True, False) if slices == dtypes.F16 else (False,):
        rest = struct.pack("5q3i4x", *survey, line, planes.strides[0], surveying, doubled, run)
        device.launch(source, blocks * -(-strips // run), buffers, factor_arguments(factor) + rest)
    return Operand(planes, batch > 1)


def multiply(device: CudaDevice, engine: Engine, product: Product, *, waits: bool) -> None:
    """Sets the engine's status flag if anything is not finite, or is too widely spread even for bf16.

    Unless it `waits` to learn whether the bf16 product is needed, it launches that anyway, to return at once if not.
    """
    product, working = product.as_lower(), product.working
    rows, out, c = product.extents[0], product.out, product.c or product.out
    shared = product.is_rank_update and not working.is_complex
    factors = [product.a] if shared else [product.a, product.b.transposed]
    shape = tma_pipeline.choose(device, product, dtypes.F16, 2)
    tiling = tma_pipeline.tiling_of(product, shape)

    workspace = Workspace(CONTROL.size)
    surveys = [Survey.within(workspace, factor) for factor in factors]
    tiles = out.shape[0] * -(-rows // shape.rows) * -(-tiling.columns // shape.columns)
    places = *surveys[0], *surveys[-1], workspace.reserve(8 * tiles), workspace.reserve(4 * tiles)
    batched = [_distinct_matrices(factor.view) > 1 for factor in (product.a, product.b)]
    arguments = product_arguments(product) + struct.pack("8q3i4x", *places, has_runs(out), *batched)
    flags, marked = [workspace.zeros(device), engine.alarm.arm()], PinnedStatus(device, "marked")
    doubts = device.empty(dtypes.U8, (2 * tiles * shape.rows // 16, MOST_DOUBTS, DOUBT_BYTES))
    views = product.a.view, product.b.view, c, out, *flags, marked.arm(), doubts
    ports = product.a.view.port, product.b.view.port

    def multiply_in(slices: DType) -> None:
        operands = [
            split(device, factor, working, slices, survey, flags, doubled=index == 1 and working.is_complex)
            for index, (factor, survey) in enumerate(zip(factors, surveys, strict=True))
        ]
        pipeline = shape._replace(factors=slices.name, slices=SLICES[slices])
        source = product_source(device.target.dialect, working, pipeline, *ports, epilogue_of(product))
        tma_pipeline.launching(device, source, tiling, out.shape[0], (operands[0], operands[-1]), views, arguments)()

    def redo_dot_products() -> None:
        source = dots_source(device.target.dialect, working, *ports, out.dtype, product.saturate)
        buffers = [view.memory for view in (product.a.view, product.b.view, out, flags[0], doubts)]
        device.launch(source, 4 * device.processors, buffers, arguments)

    multiply_in(dtypes.F16)
    if waits:
        redo_dot_products()
    if not waits or marked.is_set():
        multiply_in(dtypes.BF16)
        redo_dot_products()
    results = out.size if product.upper == "product" else out.size // 2
    engine.note("f16 split", product, partial(_share_redone, results), flags[0].laid_out((CONTROL.size,), (1,)))


def _share_redone(results: int, control: bytes) -> float:
    redone: int = sum(CONTROL.unpack(control))
    return min(redone / max(results, 1), 1.0)
