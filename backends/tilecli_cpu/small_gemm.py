"""Compiled products and solves for small and thin real matrices, on which BLAS spends more time packing than computing.

They read their operands where they lie, a register tile at a time. They never multiply by a triangle's zeros, divide by
its diagonal, and spell NaNs as they store them, so their results need no second pass. A tile at an edge repeats its
last row, and moves its last vector back.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from tilecli_cpu.microkernel import ZERO, MatrixLoop, Row, Tile
from tilecli_kernels import codecs, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.llvm.builder import Processor

# The address and strides of a, b and out; M, N and K; the columns of a panel; and alpha.
ARGUMENTS = struct.Struct("16qd")


class Variant(NamedTuple):
    """What is compiled in. `form` and `diagonal` are a's, of which any stored triangle is the lower one."""

    working: DType
    tile: Tile
    form: str
    diagonal: str
    is_long: bool
    solves: bool


def tile_for(rows: int, columns: int, lanes: int, vector_bytes: int) -> Tile:
    """Returns a tile that fits the registers, and divides the result with little left over."""
    lanes = min(lanes, columns) if columns <= lanes // 2 or columns >= lanes else lanes // 2
    vectors = _even_share(-(-columns // lanes), 5 if vector_bytes == 64 else 2)
    # LLVM loads a whole column of a and row of b first, so those need some of the 32 registers too.
    most_rows = (32 - vectors) // (vectors + 1) if vector_bytes == 64 else 12 // vectors
    return Tile(_even_share(rows, min(most_rows, 8)), vectors, lanes)


def _even_share(total: int, most: int) -> int:
    return -(-total // -(-total // most))


class TiledProduct(MatrixLoop):
    """A product, a register tile of sums at a time."""

    def __init__(self, processor: Processor, variant: Variant) -> None:
        super().__init__(processor, variant.working, variant.tile.lanes)
        self.variant, self.tile = variant, variant.tile
        self.a, self.b, self.out = (self.matrices() for _ in range(3))
        self.m, self.n, self.k, self.panel = (self.argument() for _ in range(4))
        self.alpha = self.number()
        self.zeros = [ZERO] * (self.tile.rows * self.tile.vectors)

    def run(self) -> None:
        """A unit is one tile's rows across a panel of b, which the next units then find in the cache."""
        strips = self.pieces(self.m, self.tile.rows)
        with self.loop(self.index("udiv", "%begin", strips), self.pieces("%end", strips)) as panel:
            a, b, out, left, right = self._panel(panel)
            before = self.index("mul", panel, strips)
            start = self.index("smax", self.index("sub", "%begin", before), 0)
            stop = self.index("smin", self.index("sub", "%end", before), strips)
            with self.loop(start, stop) as strip, self.loop(left, right, self.tile.columns) as first:
                rows = self._clamped(self.index("mul", strip, self.tile.rows), self.tile.rows, 1, self.m)
                columns = self._clamped(first, self.tile.vectors, self.lanes, self.n)
                sums = iter(self._tile(a, rows, self._starts(b, columns)))
                for i in rows:
                    self._write(out, columns, i, [self._scaled(next(sums)) for _ in columns])

    def _panel(self, panel: str) -> tuple[str, str, str, str, str]:
        """Returns the matrices a, b and out that a panel belongs to, and the start and the end of its columns."""
        panels = self.pieces(self.n, self.panel)
        number = self.index("udiv", panel, panels)
        left = self.index("mul", self.index("urem", panel, panels), self.panel)
        a, b, out = (self.matrix(each, number) for each in (self.a, self.b, self.out))
        return a, b, out, left, self.index("smin", self.index("add", left, self.panel), self.n)

    def _starts(self, matrix: str, columns: list[str]) -> list[str]:
        return [self.moved(matrix, j, self.variant.working.size) for j in columns]

    def _scaled(self, x: str) -> str:
        return self.emit(f"fmul {self.vector} {x}, {self.alpha}")

    def _clamped(self, first: str, count: int, step: int, extent: str) -> list[str]:
        last = self.index("sub", extent, step)
        return [self.index("smin", self.index("add", first, n * step), last) for n in range(count)]

    def _write(self, out: str, columns: list[str], i: str, vectors: list[str]) -> None:
        value, line = ir.node("parameter", self.real, (), 0), self.moved(out, i, self.out.row)
        bits = codecs.encode(value, self.variant.working)
        for j, vector in zip(columns, vectors, strict=True):
            self.store(line, j, bits.type, self.lanes, self.evaluate([bits], {value: vector}, self.lanes)[0])

    def _row(self, starts: Sequence[str], step: str, k: str) -> list[str]:
        return [self.load(self.moved(start, k, step), 0, self.real, self.lanes) for start in starts]

    def _element(self, a: str, i: str, k: str) -> str:
        return self.broadcast(self.moved(self.moved(a, i, self.a.row), k, self.a.column))

    def _tile(self, a: str, rows: list[str], b: list[str]) -> list[str]:
        lines, row = [self.moved(a, i, self.a.row) for i in rows], partial(self._row, b, self.b.row)
        if self.variant.form == "general":
            return self._span("0", self.k, lines, self.a.column, row, self.zeros)
        end = self.index("add", rows[-1], 1)
        sums = self._span("0", rows[0], lines, self.a.column, row, self.zeros)
        if self.variant.form == "symmetric":
            sums = self._span(end, self.k, [self.moved(a, i, self.a.column) for i in rows], self.a.row, row, sums)
        with self.carrying_loop(rows[0], end, 1, [self.vector] * len(sums), sums) as (k, tile):
            vectors, before = row(k), iter(tile)
            tile[:] = [x for i in rows for x in self._near_diagonal(a, i, k, [(y, next(before)) for y in vectors])]
        return tile

    def _span(self, start: str, stop: str, lines: list[str], step: str, row: Row, sums: list[str]) -> list[str]:
        def column(k: str) -> list[str]:
            return [self.moved(line, k, step) for line in lines]

        add = self.long_outer_products if self.variant.is_long else self.outer_products
        return add(start, stop, column, row, sums)

    def _near_diagonal(self, a: str, i: str, k: str, pairs: list[tuple[str, str]]) -> list[str]:
        """Adds a[i, k] times each vector to its sum, where that element may lie on or above the diagonal."""
        form, diagonal = self.variant.form, self.variant.diagonal
        x = self._element(a, self.index("smax", i, k), self.index("smin", i, k))
        if diagonal == "unit":
            x = self._select(self.index("icmp eq", i, k), f"splat ({self.scalar} 1.0)", x)
        if form == "symmetric":
            return [self.multiply_add(x, y, total) for y, total in pairs]
        counts = self.index("icmp slt" if diagonal == "zero" else "icmp sle", k, i)
        return [self._select(counts, self.multiply_add(x, y, total), total) for y, total in pairs]

    def _select(self, condition: str, chosen: str, other: str) -> str:
        return self.emit(f"select i1 {condition}, {self.vector} {chosen}, {self.vector} {other}")


class Substitution(TiledProduct):
    """Forward substitution, a register tile of unknowns at a time."""

    def run(self) -> None:
        """A unit is a panel of b, as each of its rows needs those above."""
        with self.loop("%begin", "%end") as panel:
            a, b, x, left, right = self._panel(panel)
            with self.loop(0, self.m, self.tile.rows) as top, self.loop(left, right, self.tile.columns) as first:
                columns = self._clamped(first, self.tile.vectors, self.lanes, self.n)
                known = partial(self._row, self._starts(x, columns), self.out.row)
                self._solve(a, partial(self._given, b, columns), known, "0", top, partial(self._write, x, columns))

    def _given(self, b: str, columns: list[str], i: str) -> list[str]:
        return [*map(self._scaled, self._row(self._starts(b, columns), self.b.row, i))]

    def _solve(self, a: str, b: Row, known: Row, start: str, top: str, keep: Callable[[str, list[str]], None]) -> None:
        """Solves for the tile at row `top`, and hands each row to `keep`. The unknowns above row `start` are zero."""
        rows, count = self._clamped(top, self.tile.rows, 1, self.m), self.tile.vectors
        sums = self._span(start, top, [self.moved(a, i, self.a.row) for i in rows], self.a.column, known, self.zeros)
        for r, i in enumerate(rows):
            pairs = zip(b(i), sums[r * count :], strict=False)
            solved = [self.emit(f"fsub {self.vector} {given}, {total}") for given, total in pairs]
            if self.variant.diagonal == "non-unit":
                pivot = self._element(a, i, i)
                solved = [self.emit(f"fdiv {self.vector} {each}, {pivot}") for each in solved]
            with self.when(self.index("icmp slt", self.index("add", top, r), self.m)):
                keep(i, solved)
            for below in range(r + 1, len(rows)):
                factor, own = self._element(a, rows[below], i), slice(below * count, (below + 1) * count)
                sums[own] = [self.multiply_add(factor, y, total) for y, total in zip(solved, sums[own], strict=True)]


@cache
def source(processor: Processor, variant: Variant) -> str:
    """Returns the LLVM IR of out = alpha a b, or of a out = alpha b. The rows of b and out must be contiguous."""
    loop = (Substitution if variant.solves else TiledProduct)(processor, variant)
    loop.run()
    return loop.finish()
