"""Launches the Ozaki scheme: an f64 or c128 product as exact products of bytes, with as many moduli as it needs."""

import struct
from functools import partial
from typing import NamedTuple

from tilecli.backend import tape
from tilecli.errors import DeviceMemoryError
from tilecli.matrix.problems import Factor, Product
from tilecli.matrix.tiled import TiledEngine, factor_arguments
from tilecli.views import View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_cuda.matrix import costs, gemm_f64, tma_pipeline
from tilecli_cuda.matrix.layouts import count_tiles
from tilecli_cuda.matrix.schedule import Tiling
from tilecli_cuda.matrix.tma_pipeline import Operand
from tilecli_cuda.matrix.workspace import Workspace
from tilecli_cuda.status import PinnedStatus
from tilecli_kernels import dtypes
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.hopper import ozaki
from tilecli_kernels.matrix.hopper.ozaki import BLOCK, CONTROL, COUNTS, JOINED_TILE, PIPELINE, SPLIT_TILE
from tilecli_kernels.matrix.hopper.tma_pipeline import LARGEST_TILE

# With fewer, the sample may have met only a few bad rows, whose blocks are redone cheaply.
_VOTES_AGAINST = 3


class _Measured(NamedTuple):
    """A factor as rows, its `Line` for each up to a whole number of tiles, and its bands' place in the workspace."""

    factor: Factor
    lines: View
    bands: int


def seems_hopeless(device: CudaDevice, product: Product) -> bool:
    """Tells from a sample whether a product would be declined, at a tenth of the cost."""
    a, b, status = product.a, product.b.transposed, PinnedStatus(device, "sample", _VOTES_AGAINST)
    source = ozaki.sample_source(device.target.dialect, product.working, a.view.port, b.view.port)
    arguments = factor_arguments(a) + factor_arguments(b)
    arguments += struct.pack("d", costs.longest_sampled_line(costs.Work.of(product)))
    grid = ozaki.SAMPLED_PLACES * ozaki.SAMPLED_NEIGHBOURS
    device.launch(source, grid, [view.memory for view in (a.view, b.view, status.arm())], arguments)
    return status.is_set()


def multiply(device: CudaDevice, engine: TiledEngine, product: Product) -> bool:
    """Multiplies one matrix, whose `a` is general or lower triangular.

    It returns False, with nothing written, if the data need so many moduli that f64 is faster, or they do not fit.
    """
    try:
        multiplication = _Multiplication(device, product)
        choice = multiplication.choose_moduli()
        if choice is None:
            return False
        sums = multiplication.multiply_residues(choice.moduli)
    except DeviceMemoryError:
        return False
    multiplication.join(sums, choice.moduli)
    if choice.leaves_blocks:
        tile = gemm_f64.fitted((BLOCK, BLOCK), product.working, product.extents[2])
        gemm_f64.multiply(engine, product, tile, multiplication.blocks(choice.moduli))
    redone = partial(_share_redone, costs.Work.of(product), choice.moduli)
    engine.note(f"Ozaki, {choice.moduli} moduli", product, redone, multiplication.control)
    return True


def _share_redone(work: costs.Work, count: int, control: bytes) -> float:
    return costs.share_left_to_f64(work, count, CONTROL.unpack(control)[1:])


class _Multiplication:
    """The launches of one product. Making it measures the factors."""

    def __init__(self, device: CudaDevice, product: Product) -> None:
        self._device, self._product, self._dialect = device, product, device.target.dialect
        a, b, workspace = product.a, product.b.transposed, Workspace(CONTROL.size)
        self._rows, self._columns = (rounded_up(extent, LARGEST_TILE) for extent in product.extents[:2])
        self._needs = workspace.reserve(4 * self._rows * self._columns // BLOCK**2)
        a_bands, b_bands = workspace.reserve_bands(self._rows), workspace.reserve_bands(self._columns)
        self._workspace = workspace.zeros(device)
        self.control = self._workspace.laid_out((CONTROL.size,), (1,))
        self._a = self._measure(a, self._rows, a_bands)
        self._b = self._a._replace(factor=b) if product.is_rank_update else self._measure(b, self._columns, b_bands)

    def _measure(self, factor: Factor, count: int, bands: int) -> _Measured:
        lines = self._device.empty(dtypes.U8, (count, ozaki.LINE_BYTES))
        source = ozaki.measure_source(self._dialect, self._product.working, factor.view.port)
        buffers = [view.memory for view in (factor.view, lines, self._workspace)]
        arguments = factor_arguments(factor) + struct.pack("q", bands)
        self._device.launch(source, count // ozaki.MEASURED_ROWS, buffers, arguments)
        return _Measured(factor, lines, bands)

    def _split(self, measured: _Measured, count: int) -> Operand:
        """Returns a factor's planes of residues, or of magnitudes if `count` is 0, as pairs of bytes for TMA."""
        view, working = measured.factor.view, self._product.working
        line, strips = rounded_up(view.shape[2], SPLIT_TILE[1]), 1 if count else ozaki.MAGNITUDE_STRIPS
        planes = self._device.empty(dtypes.F16, (ozaki.plane_count(working, count) or 1, view.shape[1], line // 2))
        source = ozaki.split_source(self._dialect, working, view.port, count)
        buffers = [each.memory for each in (view, measured.lines, planes, self._workspace)]
        arguments = factor_arguments(measured.factor) + struct.pack("2q", line, view.shape[1] * line)
        grid = count_tiles((SPLIT_TILE[0], SPLIT_TILE[1] * strips), view.shape)
        self._device.launch(source, grid, buffers, arguments)
        return Operand(planes, batched=True)

    def _split_both(self, count: int) -> tuple[Operand, Operand]:
        a = self._split(self._a, count)
        alike = self._product.is_rank_update and (not count or self._a.factor.conjugated == self._b.factor.conjugated)
        return a, a if alike else self._split(self._b, count)

    def _multiply_planes(self, source: Source, planes: tuple[Operand, Operand], views: list[View]) -> None:
        product, (count, _, pairs) = self._product, planes[0].view.shape
        side, lower_only = int(product.a.form == "triangular"), product.upper != "product"
        tile = PIPELINE.rows, PIPELINE.columns
        tiling = Tiling(*product.extents[:2], 2 * pairs, *tile, parts=1, side=side, lower_only=lower_only, packing=2)
        places = self._a.bands, self._b.bands, self._needs, self._columns, self._rows * self._columns
        arguments = struct.pack("5q5i4x", *places, *product.extents, side, lower_only)
        tma_pipeline.launching(self._device, source, tiling, count, planes, [*views, self._workspace], arguments)()

    def choose_moduli(self) -> costs.Choice | None:
        """Waits for the estimate of what each block needs, whose kernels return at once if all lines are even."""
        device, product = self._device, self._product
        work = costs.Work.of(product)
        if estimates := costs.repays_estimate(work, device.has_fast_f64):
            source = ozaki.estimate_source(self._dialect, product.working)
            self._multiply_planes(source, self._split_both(0), [self._a.lines, self._b.lines])
        return tape.perform(partial(_choose, device, work, estimates), self._workspace.memory)

    def multiply_residues(self, count: int) -> View:
        working, planes = self._product.working, self._split_both(count)
        sums = self._device.empty(dtypes.U8, (ozaki.plane_count(working, count), self._rows, self._columns))
        self._multiply_planes(ozaki.multiply_source(self._dialect, working), planes, [sums])
        return sums

    def blocks(self, count: int) -> gemm_f64.Blocks:
        return gemm_f64.Blocks(self._workspace, self._needs, self._columns, count - COUNTS[0])

    def join(self, sums: View, count: int) -> None:
        product = self._product
        a, b, out, c = product.a.view, product.b.view, product.out, product.c or product.out
        ports = a.port, b.port, c.port
        source = ozaki.join_source(self._dialect, product.working, count, ports, out.dtype, product.saturate)
        buffers = [view.memory for view in (sums, self._a.lines, self._b.lines, a, b, c, out, self._workspace)]
        arguments = gemm_f64.gemm_arguments(product, self.blocks(count)) + struct.pack("q", sums.strides[0])
        self._device.launch(source, count_tiles(JOINED_TILE, (1, out.shape[1], self._columns)), buffers, arguments)


def _choose(device: CudaDevice, work: costs.Work, estimated: bool, workspace: CudaBuffer) -> costs.Choice | None:
    uneven, *demand = CONTROL.unpack(device.read_flags(View.dense(workspace, dtypes.U8, (CONTROL.size,))))
    return None if uneven and not estimated else costs.best_moduli(work, device.has_fast_f64, demand)
