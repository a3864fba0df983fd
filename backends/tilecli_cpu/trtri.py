"""A compiled inverse of real triangles: substitution in A X = I, which starts each column at its own diagonal."""

from functools import cache, partial

from tilecli_cpu.microkernel import ZERO
from tilecli_cpu.panels import PanelLoop
from tilecli_cpu.small_gemm import Substitution, Variant
from tilecli_kernels.ir import I32
from tilecli_kernels.llvm.builder import Processor


class _Inversion(PanelLoop, Substitution):
    def __init__(self, processor: Processor, variant: Variant, backwards: bool) -> None:
        super().__init__(processor, variant)
        self.backwards = backwards

    def fill(self, a: str, buffer: str, out: str, columns: list[str]) -> None:
        start = columns[0]
        if self.backwards:
            columns = [self.index("sub", self.index("sub", self.n, self.lanes), j) for j in columns]
        with self.loop(0, start) as i:
            self._write(out, columns, i, [ZERO] * len(columns))
        with self.loop(start, self.m, self.tile.rows) as top:
            keep = partial(self._keep, buffer, out, columns)
            self._solve(a, partial(self._identity, columns), self._packed(buffer, a, top), start, top, keep)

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

    def _keep(self, buffer: str, out: str, columns: list[str], i: str, vectors: list[str]) -> None:
        """A negative pivot would leave -0 above the diagonal."""
        inside = [self._beside_diagonal("sge" if self.backwards else "sle", j, i) for j in columns]
        vectors = [*map(self._where, inside, vectors)]
        for n, vector in enumerate(vectors):
            self.store(self._packed_row(buffer, i), n * self.lanes, self.real, self.lanes, vector)
        self._write(out, columns, i, vectors)


@cache
def source(processor: Processor, variant: Variant, backwards: bool) -> str:
    """Returns the LLVM IR of a out = I, with the arguments of `panels`. The rows of out must be contiguous.

    If `backwards`, out's columns are numbered from the right, as an upper triangle's are once its rows are reversed.
    """
    loop = _Inversion(processor, variant, backwards)
    loop.run()
    return loop.finish()
