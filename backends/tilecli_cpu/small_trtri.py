"""A compiled inverse of real triangles: substitution in A X = I, which starts each column at its own diagonal."""

from functools import cache, partial

from tilecli_cpu.microkernel import ZERO, Tile
from tilecli_cpu.small_gemm import Substitution, Variant
from tilecli_kernels.ir import I32
from tilecli_kernels.llvm.builder import Processor


def tile_for(lanes: int, vector_bytes: int) -> Tile:
    """Returns a narrow tile, as its part above the diagonal is computed in vain."""
    return Tile(8, 3, lanes) if vector_bytes == 64 else Tile(6, 2, lanes)


class _Inversion(Substitution):
    def __init__(self, processor: Processor, variant: Variant, backwards: bool) -> None:
        super().__init__(processor, variant)
        self.backwards = backwards

    def run(self) -> None:
        """A unit is one tile's columns. The pool starts with the last units, so those get the longest columns.

        The tile at the edge overlaps its neighbour and sums in other parts, so one unit takes them in turn.
        """
        width = self.tile.columns
        panels = self.index("udiv", self.n, width)
        last = self.index("sub", panels, 1)
        with self.loop("%begin", "%end") as unit:
            a, x = (self.matrix(each, self.index("udiv", unit, panels)) for each in (self.a, self.out))
            panel = self.index("urem", unit, panels)
            panel = panel if self.backwards else self.index("sub", last, panel)
            left = self.index("mul", panel, width)
            is_last = self.index("icmp eq", panel, last)
            right = self.emit(f"select i1 {is_last}, i64 {self.n}, i64 {self.index('add', left, width)}")
            with self.loop(left, right, width) as first:
                self._invert(a, x, self._clamped(first, self.tile.vectors, self.lanes, self.n))

    def _invert(self, a: str, x: str, columns: list[str]) -> None:
        end = self.index("add", columns[-1], self.lanes)
        start = self.index("sub", self.n, end) if self.backwards else columns[0]
        with self.loop(0, start) as i:
            super()._write(x, i, columns, [ZERO] * len(columns))
        with self.loop(start, self.m, self.tile.rows) as top:
            self._solve(a, partial(self._identity, columns), x, start, top, columns)

    def _beside_diagonal(self, comparison: str, j: str, i: str) -> str:
        """Compares the columns of a vector with the one in which row i meets the diagonal."""
        diagonal = self.index("sub", self.index("sub", self.n, 1), i) if self.backwards else i
        lane = self.emit(f"trunc i64 {self.index('sub', diagonal, j)} to i32")
        lanes = ", ".join(f"i32 {each}" for each in range(self.lanes))
        repeated = self.splat(self.emit(f"bitcast i32 {lane} to <1 x i32>"), I32, self.lanes)
        return self.emit(f"icmp {comparison} <{self.lanes} x i32> <{lanes}>, {repeated}")

    def _where(self, holds: str, x: str) -> str:
        return self.emit(f"select <{self.lanes} x i1> {holds}, {self.vector} {x}, {self.vector} {ZERO}")

    def _identity(self, columns: list[str], i: str) -> list[str]:
        return [self._where(self._beside_diagonal("eq", j, i), f"splat ({self.scalar} 1.0)") for j in columns]

    def _write(self, out: str, i: str, columns: list[str], vectors: list[str]) -> None:
        """A negative pivot would leave -0 above the diagonal."""
        inside = [self._beside_diagonal("sge" if self.backwards else "sle", j, i) for j in columns]
        super()._write(out, i, columns, [*map(self._where, inside, vectors)])


@cache
def source(processor: Processor, variant: Variant, backwards: bool) -> str:
    """Returns the LLVM IR of a out = I, with `small_gemm`'s arguments. The rows of out must be contiguous.

    If `backwards`, out's columns are numbered from the right, as an upper triangle's are once its rows are reversed.
    """
    loop = _Inversion(processor, variant, backwards)
    loop.run()
    return loop.finish()
