"""Matrix work without a BLAS: large products are packed for the fast kernel, and the rest go to the portable tiles.

The thresholds were measured on an H100 and an H200.
"""

import struct

from tilecli.matrix import blocks, elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import ALL, Cholesky, Factor, Product, diagonal_of
from tilecli.matrix.tiled import TiledEngine, epilogue_arguments, matrix_arguments
from tilecli.views import View
from tilecli_kernels import arithmetic, ir
from tilecli_kernels.arithmetic import Number
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.gpu.unit import VECTOR_BYTES
from tilecli_kernels.matrix.portable import packed
from tilecli_kernels.matrix.portable.packed import Blocking
from tilecli_kernels.matrix.template import EVERYWHERE, MATRIX
from tilecli_opencl.device import OpenClDevice

# Packing pays from this many multiplications and tiles for each processor, or half as many with tensor cores, and
# from sums of this many terms.
LEAST_PRODUCTS = 1 << 23
LEAST_TILES = 1.5
LEAST_K = 128
# A long sum is shared among work-groups (split-K), in slices of at least this length.
LONG_SUM = 4096
LEAST_SLICE = 256
ADDED_AT_ONCE = 32
# Up to this order, a Cholesky factor is best made as one panel, whose products overlap its chain of diagonal blocks.
LAST_PANEL = 4352


def engine_for(device: OpenClDevice) -> Engine:
    """Picks the engine. The portable kernels need work-groups of 64, and the local memory of OpenCL's full profile."""
    has_tiles = device.target.max_threads >= 64 and device.target.shared_bytes >= 32 << 10
    return PackedEngine(device) if has_tiles else Engine(device)


class PackedEngine(TiledEngine):
    """Sends large products to the packed kernel, and shares a long sum among work-groups (split-K)."""

    device: OpenClDevice

    def __init__(self, device: OpenClDevice) -> None:
        super().__init__(device)
        self.chains, self.tensor_cores = device.capability is not None, device.capability == 90

    def take_product(self, product: Product) -> bool:
        blocking = packed.blocking_for(product.working, self.device.capability)
        slices = self._split_k_slices(product, blocking)
        if slices == 1 and not self._repays_packing(product, blocking):
            return super().take_product(product)
        adds_c = slices == 1 and product.c is not None and blocks.has_type(product.c, product.working)
        rest = product._replace(beta=0, c=None) if adds_c else product
        if not rest.is_bare or product.a.form in ("symmetric", "hermitian"):
            return False
        if slices > 1:
            self._multiply_split_k(product, slices)
        else:
            self._multiply_packed(product, blocking)
        return True

    def take_cholesky(self, problem: Cholesky) -> bool:
        is_last_panel = problem.multiplications <= LAST_PANEL**3 / 6
        return super().take_cholesky(problem) or (is_last_panel and self.take_cholesky_panel(problem))

    def _repays_packing(self, product: Product, blocking: Blocking) -> bool:
        (rows, columns, k), triangular = product.extents, product.a.form == "triangular"
        mostly_overhang = 2 * rows <= blocking.rows or 2 * columns <= blocking.columns
        short = k < LEAST_K * (1 + triangular)
        if mostly_overhang or short or blocking.threads > self.device.target.max_threads:
            return False
        share = 0.5 if triangular or product.upper != "product" else 1
        each = product.out.shape[0] * share * (1 + blocking.tensor_cores) / self.device.processors
        products = rows * columns * k * product.working.parts**2
        return each * products >= LEAST_PRODUCTS and each * blocking.tile_count(rows, columns) >= LEAST_TILES

    def _split_k_slices(self, product: Product, blocking: Blocking) -> int:
        """Returns the number of slices into which to cut each sum, so that a small result still fills the device."""
        rows, columns, k = product.extents
        wanted = 4 * self.device.processors // blocking.tile_count(rows, columns)
        if k < LONG_SUM or wanted < 4 or product.out.shape[0] > 1 or product.a.form == "triangular":
            return 1
        # The partial sums take no more room than a factor.
        most = min(wanted, k // max(LEAST_SLICE, min(rows, columns)))
        return 1 << max(most, 1).bit_length() - 1

    def _multiply_split_k(self, product: Product, count: int) -> None:
        """Each slice is one matrix of a batch, and their results are added in a fixed order."""
        (rows, columns, k), a, b, out = product.extents, product.a.view, product.b.view, product.out
        length = k // count
        a = a.laid_out((count, rows, length), (length * a.strides[2], *a.strides[1:]))
        b = b.laid_out((count, length, columns), (length * b.strides[1], *b.strides[1:]))
        sums = self.device.empty(product.working, (count, rows, columns))
        blocks.multiply(self, product.over(a, b, sums).bare(sums))
        while (left := sums.shape[0] // ADDED_AT_ONCE) > 1:
            terms, sums = _sub_batches(sums, left), self.device.empty(product.working, (left, rows, columns))
            elements.apply(self.device, _total, terms, sums)
        elements.apply(self.device, _total, _sub_batches(sums, 1) + [out] * (product.beta != 0), out)
        if count * length < k:
            self.multiply_tiles(product.part(ALL, ALL, slice(count * length, k)).bare(out, adding=True))

    def _multiply_packed(self, product: Product, blocking: Blocking) -> None:
        """Computes a product whose `a` is general or triangular, and which is bare but for a c of its own type."""
        a, b, c, out, working = product.a, product.b, product.c or product.out, product.out, product.working
        left = self._packed(a.transposed, working).transposed
        once = product.is_rank_update and a.conjugated == b.conjugated
        right = left.transposed if once else self._packed(b, working)
        back = reach = EVERYWHERE
        if a.form == "triangular":
            nearest = -1 if a.diagonal == "zero" else 0
            back, reach = (EVERYWHERE, nearest) if a.lower else (nearest, EVERYWHERE)
        arguments = MATRIX.pack(left.offset, *left.strides, *left.shape[1:], reach, 0, 0)
        arguments += matrix_arguments(right) + matrix_arguments(c) + matrix_arguments(out)
        arguments += epilogue_arguments(product) + struct.pack("q", back)
        source = packed.multiply_source(self.device.target.dialect, working, blocking)
        grid = out.shape[0] * blocking.tile_count(*out.shape[1:])
        self.note("packed tiles", product)
        self.device.launch(source, grid, [left.memory, right.memory, c.memory, out.memory], arguments)

    def _packed(self, factor: Factor, working: DType) -> View:
        """Returns the factor's matrix in the working type, with each row a run of whole, aligned vectors."""
        view, lanes = factor.view, VECTOR_BYTES // working.size
        (batch, rows, columns), (batch_stride, row_stride, step) = view.shape, view.strides
        aligned = not any(count % lanes for count in (view.offset, batch_stride, row_stride, columns))
        as_stored = blocks.has_type(view, working) and not factor.conjugated and factor.diagonal != "unit"
        if as_stored and aligned and step == 1 and 0 <= row_stride < 1 << 32:
            return view
        line = rounded_up(columns, lanes)
        room = self.device.empty(working, (batch if batch_stride else 1, rows, line))
        copy = room.laid_out(view.shape, (rows * line if batch_stride else 0, line, 1))
        elements.copy(self.device, view, copy, conjugate=factor.conjugated)
        if factor.diagonal == "unit":
            elements.apply(self.device, _one, [], diagonal_of(copy))
        return copy


def _sub_batches(batch: View, size: int) -> list[View]:
    return [batch[slice(start, start + size), ALL, ALL] for start in range(0, batch.shape[0], size)]


def _one() -> list[Number]:
    return [ir.constant(1, ir.F32)]


def _total(*terms: Number) -> list[Number]:
    half = len(terms) // 2
    return [arithmetic.add(*_total(*terms[:half]), *_total(*terms[half:]))] if half else [*terms]
