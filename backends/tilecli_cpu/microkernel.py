"""What the compiled matrix loops share: strided batches, and a tile of sums that stays in vector registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilecli.views import View
from tilecli_kernels import codecs
from tilecli_kernels.dtypes import DType
from tilecli_kernels.llvm.builder import CACHE_LINE, Builder, Processor, scalar_type, vector_type

# Longer sums are made in parts of this length, as BLAS makes them, so that their error grows slowly.
PARTIAL_SUM = 256
ZERO = "zeroinitializer"

# For each k, a `Column` gives pointers to elements, and a `Row` loads vectors.
Column = Callable[[str], Sequence[str]]
Row = Callable[[str], Sequence[str]]


def layout(view: View) -> list[int]:
    """Returns a batch's offset and its three strides, in bytes."""
    return [each * view.dtype.size for each in (view.offset, *view.strides)]


class Matrices(NamedTuple):
    """The registers that hold a batch's address and its strides in bytes."""

    address: str
    batch: str
    row: str
    column: str


class Tile(NamedTuple):
    """A register tile has so many rows, each of `vectors` vectors of `lanes` elements."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class MatrixLoop(Builder):
    """Writes a kernel whose arguments are words of 8 bytes, which it reads in order."""

    def __init__(self, processor: Processor, working: DType, lanes: int) -> None:
        super().__init__(processor)
        self.real, self.lanes = codecs.carrier(working), lanes
        self.scalar, self.vector = scalar_type(self.real), vector_type(self.real, lanes)
        self._words = 0

    def argument(self, type: str = "i64") -> str:
        pointer = self.emit(f"getelementptr i64, ptr %arguments, i64 {self._words}")
        self._words += 1
        return self.emit(f"load {type}, ptr {pointer}, align 1")

    def matrices(self) -> Matrices:
        return Matrices(*(self.argument() for _ in Matrices._fields))

    def number(self) -> str:
        """Reads a double, and returns it in the working precision in every lane."""
        given = self.argument("<1 x double>")
        single = given if self.scalar == "double" else self.emit(f"fptrunc <1 x double> {given} to <1 x float>")
        return self.splat(single, self.real, self.lanes)

    def pointer(self, address: str) -> str:
        return self.emit(f"inttoptr i64 {address} to ptr")

    def aligned(self, address: str) -> str:
        """Returns a pointer to the first whole cache line from this address on."""
        return self.pointer(self.index("and", self.index("add", address, CACHE_LINE - 1), -CACHE_LINE))

    @contextmanager
    def polling(self, instruction: str, limit: str) -> Iterator[str]:
        """Yields the index of `while ((i = instruction) < limit)`."""
        label = f"poll{len(self._lines)}"
        self.do(f"br label %{label}")
        self._begin(label)
        seen = self.emit(instruction)
        self.do(f"br i1 {self.index('icmp slt', seen, limit)}, label %{label}.body, label %{label}.end")
        self._begin(f"{label}.body")
        yield seen
        self.do(f"br label %{label}")
        self._begin(f"{label}.end")

    def moved(self, pointer: str, count: str | int, stride: str | int) -> str:
        """Returns a pointer that lies `count` strides of so many bytes further on."""
        return self.emit(f"getelementptr i8, ptr {pointer}, i64 {self.index('mul', count, stride)}")

    def matrix(self, batch: Matrices, number: str) -> str:
        return self.moved(self.pointer(batch.address), number, batch.batch)

    def clear(self, pointer: str, nbytes: str) -> None:
        self._declarations["declare ptr @memset(ptr, i32, i64)"] = None
        self.emit(f"call ptr @memset(ptr {pointer}, i32 0, i64 {nbytes})")

    def yield_core(self) -> None:
        self._declarations["declare i32 @sched_yield()"] = None
        self.emit("call i32 @sched_yield()")

    def broadcast(self, pointer: str) -> str:
        return self.splat(self.load(pointer, 0, self.real, 1), self.real, self.lanes)

    def multiply_add(self, a: str, b: str, c: str, lanes: int | None = None) -> str:
        vector, name = vector_type(self.real, lanes or self.lanes), f"fmuladd.v{lanes or self.lanes}{self.real.name}"
        return self.intrinsic(vector, name, *((vector, each) for each in (a, b, c)))

    def outer_products(self, start: str, stop: str, column: Column, row: Row, sums: Sequence[str]) -> list[str]:
        """Adds a column times a row to a tile for each k."""
        with self.carrying_loop(start, stop, 1, [self.vector] * len(sums), sums) as (k, tile):
            vectors, before = row(k), iter(tile)
            tile[:] = [self.multiply_add(x, y, next(before)) for x in map(self.broadcast, column(k)) for y in vectors]
        return tile

    def long_outer_products(self, start: str, stop: str, column: Column, row: Row, sums: Sequence[str]) -> list[str]:
        """Does as `outer_products`, by partial sums."""
        with self.carrying_loop(start, stop, PARTIAL_SUM, [self.vector] * len(sums), sums) as (first, totals):
            last = self.index("smin", self.index("add", first, PARTIAL_SUM), stop)
            parts = self.outer_products(first, last, column, row, [ZERO] * len(sums))
            totals[:] = [self.emit(f"fadd {self.vector} {x}, {y}") for x, y in zip(totals, parts, strict=True)]
        return totals

    def finish(self) -> str:
        return self.module("ptr noalias %arguments, i64 %begin, i64 %end")
