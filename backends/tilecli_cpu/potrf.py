"""A compiled Cholesky factorization of real matrices, which is faster than LAPACK's up to a few thousand rows.

It computes U = L' a panel of columns at a time, left-looking, in a packed buffer. Each register tile subtracts the
rows above it, and is then solved against its diagonal block. What lies below U's diagonal or past its edge is not used.
"""

import struct
from functools import cache
from typing import NamedTuple

from tilecli_cpu.microkernel import ZERO, Matrices, MatrixLoop, Tile
from tilecli_kernels.dtypes import DType
from tilecli_kernels.llvm.builder import CACHE_LINE, Processor, vector_type

# The address and strides of a and out; the addresses of the buffers, the counters and the status flag; the batch; the
# order; the matrices of a group; the units that share them; the bytes of the group's buffer; and the jitter.
ARGUMENTS = struct.Struct("16qd")
# A group counts its panels that are taken and those that are finished, from zero and in a cache line of its own.
COUNTER_BYTES = CACHE_LINE


class Variant(NamedTuple):
    """What is compiled in. Each of a and out has contiguous rows, or else contiguous columns."""

    working: DType
    tile: Tile
    a_by_rows: bool
    out_by_rows: bool


def tile_for(working: DType, vector_bytes: int) -> Tile:
    return Tile(vector_bytes // 8, 2, vector_bytes // working.size)


def buffer_elements(tile: Tile, order: int) -> int:
    """Returns the size of a group's buffer, which holds the pivots' reciprocals and then the panels."""
    panels = -(-order // tile.columns)
    return panels * tile.columns + tile.columns**2 * panels * (panels + 1) // 2


class _Factorization(MatrixLoop):
    def __init__(self, processor: Processor, variant: Variant) -> None:
        super().__init__(processor, variant.working, variant.tile.lanes)
        self.variant, self.tile, self.size = variant, variant.tile, variant.working.size
        self.a, self.out = self.matrices(), self.matrices()
        self.buffers, self.counters = self.aligned(self.argument()), self.pointer(self.argument())
        self.status, self.count, self.order, self.share, self.team = (self.argument() for _ in range(5))
        self.buffer_bytes = self.argument()
        self.jitter = self.emit(f"extractelement {self.vector} {self.number()}, i32 0")

    def unit(self, unit: str) -> None:
        """Takes its group's panels in order, so it only ever waits for a thread that is at work."""
        width, group = self.tile.columns, self.index("udiv", unit, self.team)
        first, panels = self.index("mul", group, self.share), self.pieces(self.order, width)
        self.reciprocals = self.moved(self.buffers, group, self.buffer_bytes)
        self.panels = self.moved(self.reciprocals, panels, width * self.size)
        taken = self.moved(self.counters, group, COUNTER_BYTES)
        finished = self.moved(taken, 1, 8)
        matrices = self.index("smin", self.share, self.index("sub", self.count, first))
        with self.polling(f"atomicrmw add ptr {taken}, i64 1 monotonic", self.index("mul", matrices, panels)) as turn:
            number, panel = self.index("add", first, self.index("udiv", turn, panels)), self.index("urem", turn, panels)
            left = self.index("mul", panel, width)
            end = self.index("smin", self.index("add", left, width), self.order)
            a, out = self.matrix(self.a, number), self.matrix(self.out, number)
            self._gather(a, out, left, end)
            with self.loop(0, left, self.tile.rows) as top:
                self._await(finished, self.index("udiv", top, width))
                self._solve(top, left, on_diagonal=False)
            with self.loop(left, end, self.tile.rows) as top:
                self._solve(top, left, on_diagonal=True)
            self.do(f"store atomic i64 {self.index('add', turn, 1)}, ptr {finished} release, align 8")
            self._scatter(out, left, end)

    def _await(self, finished: str, panel: str) -> None:
        """Waits for a panel. Units share a group only if it has one matrix, so its turn is its number."""
        with self.polling(f"load atomic i64, ptr {finished} acquire, align 8", self.index("add", panel, 1)):
            self.yield_core()

    def _column(self, j: str) -> str:
        """Returns a pointer to U[0, j]. Panel p has p + 1 square blocks."""
        width = self.tile.columns
        left = self.index("and", j, -width)
        before = self.index("lshr", self.index("mul", left, self.index("add", left, width)), 1)
        return self.moved(self.panels, self.index("add", before, self.index("sub", j, left)), self.size)

    def _down(self, pointer: str, rows: str | int) -> str:
        return self.moved(pointer, rows, self.tile.columns * self.size)

    def _vectors(self, row: str) -> list[str]:
        return [self.load(row, n * self.lanes, self.real, self.lanes) for n in range(self.tile.vectors)]

    def _put(self, row: str, vectors: list[str]) -> None:
        for n, vector in enumerate(vectors):
            self.store(row, n * self.lanes, self.real, self.lanes, vector)

    def _solve(self, top: str, left: str, *, on_diagonal: bool) -> None:
        """Finishes the tile whose first element is U[top, left]."""
        height, count = self.tile.rows, self.tile.vectors
        factor, panel = self._column(top), self._column(left)
        # The tiles that read one panel each prefetch a share of the next.
        after = self.index("add", self.index("and", top, -self.tile.columns), self.tile.columns)
        passed = self.index("mul", self.index("and", top, self.tile.columns - 1), after)
        ahead = self.moved(self._column(after), passed, self.size)

        def column(k: str) -> list[str]:
            return [self.moved(self._down(factor, k), r, self.size) for r in range(height)]

        def row_of_panel(k: str) -> list[str]:
            self.prefetch(self.moved(ahead, k, height * self.size))
            return self._vectors(self._down(panel, k))

        zeros = [ZERO] * (height * count)
        sums = self.long_outer_products("0", top, column, row_of_panel, zeros)
        for r in range(height):
            i = self.index("add", top, r)
            row, reciprocal, beside = self._down(panel, i), self.moved(self.reciprocals, i, self.size), column(i)
            pairs = zip(self._vectors(row), sums[r * count :], strict=False)
            rest = [self.emit(f"fsub {self.vector} {x}, {total}") for x, total in pairs]
            if on_diagonal:
                self._put(row, rest)
                root = self._root(beside[r], reciprocal, i)
            scale = self.broadcast(reciprocal)
            solved = [self.emit(f"fmul {self.vector} {x}, {scale}") for x in rest]
            self._put(row, solved)
            for below in range(r + 1, height):
                x, own = self.broadcast(beside[below]), slice(below * count, (below + 1) * count)
                sums[own] = [self.multiply_add(x, y, total) for y, total in zip(solved, sums[own], strict=True)]
            if on_diagonal:
                self.do(f"store {self.scalar} {root}, ptr {beside[r]}")

    def _root(self, pivot: str, reciprocal: str, i: str) -> str:
        """Returns a pivot's root and stores its reciprocal, and sets the status flag unless it is positive."""
        scalar = self.scalar
        root = self.intrinsic(scalar, f"sqrt.{self.real.name}", (scalar, self.emit(f"load {scalar}, ptr {pivot}")))
        self.do(f"store {scalar} {self.emit(f'fdiv {scalar} 1.0, {root}')}, ptr {reciprocal}")
        fails = self.emit(f"fcmp ule {scalar} {root}, 0.0")
        with self.when(self.emit(f"and i1 {fails}, {self.index('icmp slt', i, self.order)}")):
            self.do(f"store i8 1, ptr {self.pointer(self.status)}")
        return root

    def _element(self, matrix: str, strides: Matrices, i: str, j: str) -> str:
        return self.moved(self.moved(matrix, i, strides.row), j, strides.column)

    def _zero(self, pointer: str, count: str | int) -> None:
        self.clear(pointer, self.index("mul", count, self.size))

    def _copy_block(self, source: str, source_step: str | int, target: str, target_step: str | int, turn: bool) -> None:
        """Copies a square of the tile's height, whose lines lie so many bytes apart, and may transpose it."""
        count = self.tile.rows
        lines = [self.load(self.moved(source, n, source_step), 0, self.real, count) for n in range(count)]
        vector, half = vector_type(self.real, count), count // 2
        for _ in range(count.bit_length() - 1 if turn else 0):
            lines = [
                self.shuffle(vector, x, y, [lane + side for lane in range(first, first + half) for side in (0, count)])
                for x, y in zip(lines[:half], lines[half:], strict=True)
                for first in (0, half)
            ]
        for n, line in enumerate(lines):
            self.store(self.moved(target, n, target_step), 0, self.real, count, line)

    def _gather(self, a: str, out: str, left: str, end: str) -> None:
        """Copies rows of a into a panel's columns, and adds the jitter."""
        height, width, by_rows = self.tile.rows, self.tile.columns, self.variant.a_by_rows
        whole, step = self.index("and", end, -height), self.a.row if by_rows else self.a.column
        # Stale numbers in the unused places could be subnormal, which some processors multiply slowly.
        top = self.emit(f"select i1 {self.index('icmp eq', self.index('sub', end, left), width)}, i64 {left}, i64 0")
        rows = self.index("sub", self.index("add", left, width), top)
        self._zero(self._down(self._column(left), top), self.index("mul", rows, width))
        with self.loop(left, whole, height) as j, self.loop(0, self.index("add", j, 1), height) as k:
            source = self._element(a, self.a, j, k)
            self._copy_block(source, step, self._down(self._column(j), k), width * self.size, by_rows)
            ahead, target = self.moved(source, width, self.a.row), self._element(out, self.out, j, k)
            for n in range(height):
                self.prefetch(self.moved(ahead, n, step))
                self.prefetch(self.moved(target, n, self.out.row if self.variant.out_by_rows else self.out.column))
        with self.loop(whole, end) as j, self.loop(0, self.index("add", j, 1)) as k:
            x = self.load(self._element(a, self.a, j, k), 0, self.real, 1)
            self.store(self._down(self._column(j), k), 0, self.real, 1, x)
        with self.loop(left, end) as j:
            pivot = self._down(self._column(j), j)
            given = self.emit(f"load {self.scalar}, ptr {pivot}")
            self.do(f"store {self.scalar} {self.emit(f'fadd {self.scalar} {given}, {self.jitter}')}, ptr {pivot}")

    def _scatter(self, out: str, left: str, end: str) -> None:
        """Copies a panel's columns into rows of out, and writes as many lines of zeros above its diagonal."""
        height, by_rows = self.tile.rows, self.variant.out_by_rows
        whole, step = self.index("and", end, -height), self.out.row if by_rows else self.out.column
        with self.loop(left, whole, height) as j, self.loop(0, self.index("add", j, 1), height) as k:
            source, target = self._down(self._column(j), k), self._element(out, self.out, j, k)
            self._copy_block(source, self.tile.columns * self.size, target, step, by_rows)
        with self.loop(whole, end) as j, self.loop(0, self.index("add", j, 1)) as k:
            x = self.load(self._down(self._column(j), k), 0, self.real, 1)
            self.store(self._element(out, self.out, j, k), 0, self.real, 1, x)
        with self.loop(left, end) as j:
            if by_rows:
                after = self.index("add", j, 1)
                self._zero(self._element(out, self.out, j, after), self.index("sub", self.order, after))
            else:
                self._zero(self._element(out, self.out, "0", j), j)


@cache
def source(processor: Processor, variant: Variant) -> str:
    """Returns the LLVM IR of a loop whose groups of units each factor a share of the batch. It serves every order."""
    loop = _Factorization(processor, variant)
    with loop.loop("%begin", "%end") as unit:
        loop.unit(unit)
    return loop.finish()
