"""The loop that trtri and lauum share: each panel of a result's columns is made from one packed buffer.

The buffer stays in a core's cache while a's rows pass by, and its vectors are aligned, which a matrix's rarely are.
"""

import struct

from tilecli_cpu.microkernel import Row, Tile
from tilecli_cpu.small_gemm import TiledProduct, Variant
from tilecli_kernels.llvm.builder import Processor

# `small_gemm`'s arguments, in which b holds a buffer for each unit; then the batch's panels, and those of a unit.
ARGUMENTS = struct.Struct("16qd2q")


def tile_for(lanes: int, vector_bytes: int, is_long: bool) -> Tile:
    """A wide tile reads a less often, and a narrow one computes less in vain above the diagonal."""
    if vector_bytes < 64:
        return Tile(6, 2, lanes)
    return Tile(4, 5, lanes) if is_long else Tile(7, 3, lanes)


def buffer_shape(tile: Tile, order: int) -> tuple[int, int]:
    """A buffer has a row for each of the matrix's, and one to spare for its alignment."""
    return order + 1, tile.columns


class PanelLoop(TiledProduct):
    """A loop over a batch's panels, in which a subclass says how to `fill` one."""

    def __init__(self, processor: Processor, variant: Variant) -> None:
        super().__init__(processor, variant)
        self.count, self.share = self.argument(), self.argument()

    def run(self) -> None:
        """The pool starts with the last units, so those get the first panels, which are the longest in trtri.

        The tile at the edge overlaps its neighbour and sums in other parts, so they count as one panel.
        """
        width = self.tile.columns
        panels = self.index("udiv", self.n, width)
        last = self.index("sub", panels, 1)
        buffer = self.aligned(self.index("add", self.b.address, self.index("mul", "%begin", self.b.batch)))
        stop = self.index("smin", self.index("mul", "%end", self.share), self.count)
        with self.loop(self.index("mul", "%begin", self.share), stop) as number:
            a, out = (self.matrix(each, self.index("udiv", number, panels)) for each in (self.a, self.out))
            panel = self.index("sub", last, self.index("urem", number, panels))
            left = self.index("mul", panel, width)
            is_last = self.index("icmp eq", panel, last)
            right = self.emit(f"select i1 {is_last}, i64 {self.n}, i64 {self.index('add', left, width)}")
            with self.loop(left, right, width) as first:
                self.fill(a, buffer, out, self._clamped(first, self.tile.vectors, self.lanes, self.n))

    def fill(self, a: str, buffer: str, out: str, columns: list[str]) -> None:
        """Computes the vectors of out that begin at these columns."""
        raise NotImplementedError

    def _packed_row(self, buffer: str, k: str) -> str:
        return self.moved(buffer, k, self.tile.columns * self.variant.working.size)

    def _packed(self, buffer: str, a: str, top: str) -> Row:
        """Returns the buffer's rows for the tile at row `top`. Each also prefetches a little of the next tile's a."""
        starts = self._starts(buffer, [str(n * self.lanes) for n in range(self.tile.vectors)])
        ahead = self.moved(a, self.index("add", top, self.tile.rows), self.a.row)

        def row(k: str) -> list[str]:
            self.prefetch(self.moved(self.moved(ahead, self.index("and", k, 7), self.a.row), k, self.a.column))
            return self._row(starts, str(self.tile.columns * self.variant.working.size), k)

        return row
