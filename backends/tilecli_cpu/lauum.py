"""A compiled X' X for real lower triangles X, which leaves out X's zeros and one triangle of the result."""

from functools import cache

from tilecli_cpu.panels import PanelLoop
from tilecli_cpu.small_gemm import Variant
from tilecli_kernels.llvm.builder import Processor


class _Gram(PanelLoop):
    def __init__(self, processor: Processor, variant: Variant, upper: bool) -> None:
        super().__init__(processor, variant)
        self.upper = upper

    def fill(self, a: str, buffer: str, out: str, columns: list[str]) -> None:
        left, end = columns[0], self.index("add", columns[-1], self.lanes)
        for n, j in enumerate(columns):
            self._pack(self.moved(a, j, self.a.row), buffer, n * self.lanes, left)
        with self.loop(*(("0", end) if self.upper else (left, self.m)), self.tile.rows) as top:
            rows = self._clamped(top, self.tile.rows, 1, self.m)
            lines, start = [self.moved(a, i, self.a.row) for i in rows], self.index("smax", top, left)
            sums = iter(self._span(start, self.k, lines, self.a.column, self._packed(buffer, a, top), self.zeros))
            for i in rows:
                self._write(out, columns, i, [next(sums) for _ in columns])

    def _pack(self, rows: str, buffer: str, place: int, start: str) -> None:
        """Copies as many rows of a as a vector has lanes, from column `start` on, into columns of the buffer."""
        with self.loop(start, self.k) as k:
            source, target = self.moved(rows, k, self.a.column), self._packed_row(buffer, k)
            for lane in range(self.lanes):
                x = self.load(self.moved(source, lane, self.a.row), 0, self.real, 1)
                self.store(target, place + lane, self.real, 1, x)


@cache
def source(processor: Processor, variant: Variant, upper: bool) -> str:
    """Returns the LLVM IR of one triangle of out = a a', where a is X' with its zeros stored.

    It takes the arguments of `panels`. The rows of out must be contiguous.
    """
    loop = _Gram(processor, variant, upper)
    loop.run()
    return loop.finish()
