"""Matrix work without a BLAS: large products are packed for the fast kernel, and the rest go to the portable tiles."""

import struct

from tilecli.backend.gpu import GpuDevice
from tilecli.matrix import elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor, Product, diagonal_of
from tilecli.matrix.tiled import TiledEngine, finish_words, matrix_words
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.unit import VECTOR_BYTES
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix import packed
from tilecli_kernels.matrix.packed import Blocking
from tilecli_kernels.matrix.template import EVERYWHERE, MATRIX

BLOCKINGS = {
    dtypes.F32: Blocking(128, 128, 16, 8, 8),
    dtypes.F64: Blocking(128, 128, 8, 8, 8),
    dtypes.C64: Blocking(128, 64, 8, 8, 4),
    dtypes.C128: Blocking(64, 64, 8, 4, 4),
}
PACKED_FROM_FLOPS = 1 << 30


def engine_for(device: GpuDevice) -> Engine:
    return PackedEngine(device)


class PackedEngine(TiledEngine):
    def take_product(self, product: Product) -> bool:
        rows, columns, depth = product.extents
        if rows * columns * depth < PACKED_FROM_FLOPS:
            return super().take_product(product)
        if not product.is_bare or product.a.form in ("symmetric", "hermitian"):
            return False
        self.multiply_packed(product, BLOCKINGS[product.working])
        return True

    def multiply_packed(self, product: Product, blocking: Blocking) -> None:
        """A bare product whose `a` is general or triangular."""
        a, out, working = product.a, product.out, product.working
        a_columns = self._packed(a.transposed, working)
        shared = product.is_rank_update and a.conjugated == product.b.conjugated
        b_rows = a_columns if shared else self._packed(product.b, working)
        near = 0 if a.diagonal != "zero" else -1
        back, reach = (
            (EVERYWHERE,) * 2 if a.form == "general" else (EVERYWHERE, near) if a.lower else (near, EVERYWHERE)
        )
        left = a_columns.transposed
        words = MATRIX.pack(left.offset, *left.strides, *left.shape[1:], reach, 0, 0)
        words += matrix_words(b_rows) + matrix_words(out) + finish_words(product) + struct.pack("q", back)
        batch, rows, columns = out.shape
        groups = batch * -(-rows // blocking.rows) * -(-columns // blocking.columns)
        source = packed.multiply_source(self.device.target.dialect, working, blocking)
        self.device.launch(source, groups, [left.memory, b_rows.memory, out.memory], words)

    def _packed(self, factor: Factor, working: DType) -> View:
        """The factor's matrix in the working type, each row a run of whole, aligned vectors."""
        view, lanes = factor.view, VECTOR_BYTES // working.size
        batch_stride, row_stride, step = view.strides
        aligned = not any(count % lanes for count in (view.offset, batch_stride, row_stride, view.shape[-1]))
        as_stored = view.port == Port(working) and not factor.conjugated and factor.diagonal != "unit"
        if as_stored and aligned and step == 1 and abs(row_stride) < 1 << 31:
            return view
        batch, rows, columns = view.shape
        line = -(-columns // lanes) * lanes
        room = self.device.empty(working, (batch if batch_stride else 1, rows, line))
        copy = room.laid_out(view.shape, (rows * line if batch_stride else 0, line, 1))
        elements.copy(self.device, view, copy, conjugate=factor.conjugated)
        if factor.diagonal == "unit":
            elements.apply(self.device, _one, [], diagonal_of(copy))
        return copy


def _one() -> list[Number]:
    return [ir.constant(1, ir.F32)]
