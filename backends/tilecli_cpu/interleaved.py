"""Compiled loops that factor or invert several small matrices at once, one in each lane of a vector.

A loop copies the lower triangles into a packed buffer in which the matrices are interleaved, works there as on a single
matrix, and copies the results out. Its vectors are thus full at any order, and it never shuffles.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

from tilecli.matrix import elements
from tilecli_cpu.microkernel import ZERO, Matrices, MatrixLoop
from tilecli_kernels import arithmetic, ir
from tilecli_kernels.arithmetic import Number, from_parts, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.llvm.builder import CACHE_LINE, Processor, scalar_type

# The address and strides of a and out; the status flag's address; the batch; the order; and the jitter.
ARGUMENTS = struct.Struct("11qd")
_VECTOR_BYTES = 32
# Lanes hop about in memory, so the processor does not foresee them. The loop prefetches at least this many bytes ahead.
_AHEAD = 4096
# Sums that run side by side share the loads of one factor, and hide each other's latency.
_ROWS_AT_ONCE = 4

# The LLVM registers of a number's parts.
Registers = list[str]


def lanes(working: DType) -> int:
    """Returns how many matrices make one unit of a loop's work."""
    return _VECTOR_BYTES * 8 // working.part_bits


class _Loop(MatrixLoop):
    """Writes the work on one vector of matrices, whose triangles are packed row after row."""

    def __init__(self, processor: Processor, working: DType) -> None:
        super().__init__(processor, working, lanes(working))
        self.parts, self.zero = working.parts, [ZERO] * working.parts
        self.a, self.out = self.matrices(), self.matrices()
        self.status, self.count, self.order = (self.argument() for _ in range(3))
        self.jitter = [self.number()]
        self.packed = self.stack(self.real, self.index("mul", self.row(self.order), self.parts * self.lanes))

    def row(self, i: str) -> str:
        """Returns the place of a row's first element in the packed triangle."""
        return self.index("lshr", self.index("mul", i, self.index("add", i, 1)), 1)

    def _places(self, row: str, column: str) -> list[str]:
        first = self.index("mul", self.index("add", row, column), self.parts * self.lanes)
        return [self.index("add", first, part * self.lanes) for part in range(self.parts)]

    def get(self, row: str, column: str) -> Registers:
        return [self.load(self.packed, place, self.real, self.lanes) for place in self._places(row, column)]

    def put(self, row: str, column: str, number: Registers) -> None:
        for place, part in zip(self._places(row, column), number, strict=True):
            self.store(self.packed, place, self.real, self.lanes, part)

    def compute(self, function: Callable[..., Number], *numbers: Registers) -> Registers:
        """Applies a function of `arithmetic`'s numbers in every lane."""
        values = [[ir.node("parameter", self.real, (), (n, p)) for p in range(len(x))] for n, x in enumerate(numbers)]
        known = {value: name for pair in zip(values, numbers, strict=True) for value, name in zip(*pair, strict=True)}
        return self.evaluate(parts(function(*(from_parts(*each) for each in values))), known, self.lanes)

    def dots(
        self, rows: Sequence[str], start: str | int, stop: str, factor: Callable[[str], Registers]
    ) -> list[Registers]:
        """Returns each row's sum of its elements from `start` to `stop`, times the factor for their column."""
        count = len(rows) * self.parts
        with self.carrying_loop(start, stop, 1, [self.vector] * count, self.zero * len(rows)) as (k, sums):
            shared = factor(k)
            for first, row in zip(range(0, count, self.parts), rows, strict=True):
                own = slice(first, first + self.parts)
                sums[own] = self.compute(arithmetic.fma, self.get(row, k), shared, sums[own])
        return [sums[first : first + self.parts] for first in range(0, count, self.parts)]

    def flag(self, test: Callable[[Number], ir.Value], number: Registers) -> None:
        """Sets the status flag if the test holds in any lane."""
        mask = self.emit(f"bitcast <{self.lanes} x i1> {self.compute(test, number)[0]} to i{self.lanes}")
        with self.when(self.emit(f"icmp ne i{self.lanes} {mask}, 0")):
            self.do(f"store i8 1, ptr {self.pointer(self.status)}")

    def prefetch_row(self, unit: str, i: str) -> None:
        """Asks for one row's share of a later unit's matrices, supposing that they lie end to end."""
        share = self.index("mul", self.order, self.parts * _VECTOR_BYTES)
        for matrix in (self.a, self.out):
            step = self.index("mul", matrix.batch, self.lanes)
            later = self.index("add", self.index("mul", unit, step), self.index("smax", step, _AHEAD))
            first = self.index("add", self.index("add", matrix.address, later), self.index("mul", i, share))
            with self.loop(first, self.index("add", first, share), CACHE_LINE) as address:
                self.prefetch(self.pointer(address))

    def starts(self, matrix: Matrices, unit: str) -> list[str]:
        """Returns each lane's address. Lanes past the end of the batch repeat its last matrix."""
        first, last = self.index("mul", unit, self.lanes), self.index("sub", self.count, 1)
        numbers = [self.index("smin", self.index("add", first, lane), last) for lane in range(self.lanes)]
        addresses = [self.index("add", matrix.address, self.index("mul", n, matrix.batch)) for n in numbers]
        return [self.pointer(address) for address in addresses]

    def _pointers(self, matrix: Matrices, starts: list[str], i: str, j: str) -> list[list[str]]:
        """Returns the address of each part of an element, in each lane."""
        offset = self.index("add", self.index("mul", i, matrix.row), self.index("mul", j, matrix.column))
        offsets = [self.index("add", offset, part * self.real.bits // 8) for part in range(self.parts)]
        return [[self.emit(f"getelementptr i8, ptr {start}, i64 {each}") for start in starts] for each in offsets]

    def gather(self, starts: list[str]) -> None:
        scalar = scalar_type(self.real)
        with self.loop(0, self.order) as i, self.loop(0, self.index("add", i, 1)) as j:
            number = self.zero.copy()
            for part, pointers in enumerate(self._pointers(self.a, starts, i, j)):
                for lane, pointer in enumerate(pointers):
                    x = self.emit(f"load {scalar}, ptr {pointer}, align 1")
                    number[part] = self.emit(f"insertelement {self.vector} {number[part]}, {scalar} {x}, i32 {lane}")
            self.put(self.row(i), j, number)

    def scatter(self, starts: list[str]) -> None:
        def write(i: str, j: str, number: Registers) -> None:
            for part, pointers in zip(number, self._pointers(self.out, starts, i, j), strict=True):
                for lane, pointer in enumerate(pointers):
                    x = self.emit(f"extractelement {self.vector} {part}, i32 {lane}")
                    self.do(f"store {scalar_type(self.real)} {x}, ptr {pointer}, align 1")

        with self.loop(0, self.order) as i:
            row, end = self.row(i), self.index("add", i, 1)
            with self.loop(0, end) as j:
                write(i, j, self.get(row, j))
            with self.loop(end, self.order) as j:
                write(i, j, self.zero)


def _root(a: Number, jitter: ir.Value, total: Number) -> Number:
    root = ir.sqrt(parts(a)[0] + jitter - parts(total)[0])
    return arithmetic.as_complex(root) if isinstance(a, arithmetic.Complex) else root


def _reciprocal(x: Number) -> Number:
    return arithmetic.div(parts(x)[0].lift(1.0), x)


def _scaled_difference(a: Number, total: Number, scale: Number) -> Number:
    return arithmetic.mul(arithmetic.sub(a, total), scale)


def _cholesky(loop: _Loop, unit: str) -> None:
    """Finishes a column at a time, from the dot products of the rows to its left."""
    last = loop.index("sub", loop.order, 1)
    with loop.loop(0, loop.order) as j:
        loop.prefetch_row(unit, j)
        own = loop.row(j)

        def conjugate(k: str) -> Registers:
            return loop.compute(arithmetic.conj, loop.get(own, k))

        root = loop.compute(_root, loop.get(own, j), loop.jitter, *loop.dots([own], 0, j, conjugate))
        loop.put(own, j, root)
        loop.flag(lambda x: elements.is_not_positive(x)[0], root)
        scale = loop.compute(_reciprocal, root[:1])
        with loop.loop(loop.index("add", j, 1), loop.order, _ROWS_AT_ONCE) as i:
            # Rows past the end repeat the last, so all are read before any is written.
            rows = [loop.row(loop.index("smin", loop.index("add", i, n), last)) for n in range(_ROWS_AT_ONCE)]
            pairs = zip(rows, loop.dots(rows, 0, j, conjugate), strict=True)
            for row, x in [(row, loop.compute(_scaled_difference, loop.get(row, j), s, scale)) for row, s in pairs]:
                loop.put(row, j, x)


def _inverse(loop: _Loop, unit: str) -> None:
    """Solves a X = I a row at a time. Each element of X takes the place of one of a that is no longer needed."""

    def finish(row: str, column: str, x: Registers) -> None:
        loop.flag(arithmetic.is_nan, x)  # the core then gives each NaN its usual bits
        loop.put(row, column, x)

    with loop.loop(0, loop.order) as i:
        loop.prefetch_row(unit, i)
        own = loop.row(i)
        loop.flag(lambda x: elements.is_zero(x)[0], loop.get(own, i))
        scale = loop.compute(_reciprocal, loop.get(own, i))
        with loop.loop(0, i) as j:
            (total,) = loop.dots([own], j, i, lambda k: loop.get(loop.row(k), j))
            finish(own, j, loop.compute(_scaled_difference, loop.zero, total, scale))
        finish(own, i, scale)


@cache
def source(processor: Processor, name: Literal["cholesky", "inverse"], working: DType) -> str:
    """Returns the LLVM IR of a loop over a range of units. It serves every order, and both views have its type."""
    loop = _Loop(processor, working)
    with loop.loop("%begin", "%end") as unit:
        loop.gather(loop.starts(loop.a, unit))
        (_cholesky if name == "cholesky" else _inverse)(loop, unit)
        loop.scatter(loop.starts(loop.out, unit))
    return loop.finish()
