"""A compiled product of a real symmetric matrix and one vector, which reads each stored element once.

An element serves its own row's dot product and its column's sum. A strip of rows keeps such sums apart from those of
the other strips, so no running total is long, and the result does not depend on the threads.
"""

import struct
from functools import cache

from tilecli_cpu.microkernel import PARTIAL_SUM, ZERO, MatrixLoop
from tilecli_kernels.dtypes import DType
from tilecli_kernels.llvm.builder import Processor, vector_type

# The address and strides of a, x and the strips' sums; and the order.
ARGUMENTS = struct.Struct("13q")
STRIP = 128
# So many rows share each load of x, and each load and store of the sums.
_ROWS_AT_ONCE = 8


class _Symv(MatrixLoop):
    def __init__(self, processor: Processor, working: DType, lanes: int, lower: bool) -> None:
        super().__init__(processor, working, lanes)
        self.lower, self.size = lower, working.size
        self.a, self.x, self.sums = (self.matrices() for _ in range(3))
        self.order = self.argument()

    def run(self) -> None:
        """A unit is a strip. The last units are taken first, so they are the longest strips."""
        strips = self.pieces(self.order, STRIP)
        with self.loop("%begin", "%end") as unit:
            number, strip = self.index("udiv", unit, strips), self.index("urem", unit, strips)
            if not self.lower:
                strip = self.index("sub", self.index("sub", strips, 1), strip)
            self._a, self._x = self.matrix(self.a, number), self.matrix(self.x, number)
            self._y = self.moved(self.matrix(self.sums, number), strip, self.sums.row)
            self.clear(self._y, self.index("mul", self.order, self.size))
            top = self.index("mul", strip, STRIP)
            bottom = self.index("smin", self.index("add", top, STRIP), self.order)
            grouped = self.index("and", bottom, -_ROWS_AT_ONCE)
            for count, first, last in ((_ROWS_AT_ONCE, top, grouped), (1, grouped, bottom)):
                with self.loop(first, last, count) as i:
                    self._rows([self.index("add", i, n) for n in range(count)])

    def _rows(self, rows: list[str]) -> None:
        """Takes in vectors what these rows share, and in single elements what is left near the diagonal."""
        if self.lower:
            start, stop = "0", self.index("and", rows[0], -self.lanes)
        else:
            shared = self.index("sub", self.index("sub", self.order, 1), rows[-1])
            start, stop = self.index("sub", self.order, self.index("and", shared, -self.lanes)), self.order
        with self.loop(start, stop, PARTIAL_SUM * self.lanes) as first:
            last = self.index("smin", self.index("add", first, PARTIAL_SUM * self.lanes), stop)
            self._sweep(rows, first, last, self.lanes)
        with self.loop(rows[0], self.index("add", rows[-1], 1)) as i:
            self._sweep([i], *((stop, i) if self.lower else (self.index("add", i, 1), start)), 1)
            diagonal, x, y = (self.load(each, i, self.real, 1) for each in (self._line(i), self._x, self._y))
            self.store(self._y, i, self.real, 1, self.multiply_add(diagonal, x, y, 1))

    def _line(self, i: str) -> str:
        return self.moved(self._a, i, self.a.row)

    def _sweep(self, rows: list[str], start: str, stop: str, lanes: int) -> None:
        """Adds what these columns of the rows give to both their rows' sums and their columns'."""
        real, vector, lines = self.real, vector_type(self.real, lanes), [*map(self._line, rows)]
        weights = [self.splat(self.load(self._x, i, real, 1), real, lanes) for i in rows]
        with self.carrying_loop(start, stop, lanes, [vector] * len(rows), [ZERO] * len(rows)) as (j, dots):
            x, y = self.load(self._x, j, real, lanes), self.load(self._y, j, real, lanes)
            for n, (line, weight) in enumerate(zip(lines, weights, strict=True)):
                a = self.load(line, j, real, lanes)
                dots[n], y = self.multiply_add(a, x, dots[n], lanes), self.multiply_add(a, weight, y, lanes)
            self.store(self._y, j, real, lanes, y)
        for i, dot in zip(rows, dots, strict=True):
            total = self.emit(f"fadd <1 x {self.scalar}> {self.load(self._y, i, real, 1)}, {self._total(dot, lanes)}")
            self.store(self._y, i, real, 1, total)

    def _total(self, dot: str, lanes: int) -> str:
        """Adds the lanes by halves."""
        while lanes > 1:
            vector, lanes = vector_type(self.real, lanes), lanes // 2
            low, high = (self.shuffle(vector, dot, "poison", range(at, at + lanes)) for at in (0, lanes))
            dot = self.emit(f"fadd {vector_type(self.real, lanes)} {low}, {high}")
        return dot


@cache
def source(processor: Processor, working: DType, lanes: int, lower: bool) -> str:
    """Returns the LLVM IR of each strip's share of a x. The rows of a, and the elements of x, must be contiguous."""
    loop = _Symv(processor, working, lanes, lower)
    loop.run()
    return loop.finish()
