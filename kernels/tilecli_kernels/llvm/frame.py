"""What every generated CPU kernel has: its arguments, and reading and writing vectors of elements."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from tilecli_kernels import codecs, ir
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.folds import has_folds
from tilecli_kernels.geometry import Geometry, argument_format, pack_arguments
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, input_element, scalar_argument
from tilecli_kernels.llvm.builder import Builder, Processor, scalar_type, vector_type


class Launch(NamedTuple):
    """`kernel(arguments, begin, end)` does any range of the `units`; `arguments` is `varying` packed, then `fixed`."""

    source: str
    units: int
    varying: struct.Struct
    fixed: bytes

    @classmethod
    def of(cls, source: str, units: int, kernel: Kernel, geometry: Geometry) -> "Launch":
        arguments = [*geometry.shape, *(stride for strides in geometry.strides for stride in strides)]
        return cls(source, units, argument_format(len(kernel.ports), kernel.scalars), pack_arguments(arguments))


class Row(NamedTuple):
    """A row is a port's elements along the last axis: the address of the first (a position's value), and the stride."""

    start: str
    step: str | int
    # Whether a position's values were written to memory, so that `start` is an address after all.
    is_staged: bool = False


def vector_width(kernel: Kernel) -> int:
    """Returns the lanes of two AVX2 registers, which also fill one with the 16-bit lanes of the narrow codecs."""
    ports = kernel.inputs if has_folds(kernel) else kernel.ports  # a reduction writes few results
    return 8 if any(port.dtype.is_wide or port.dtype.is_complex for port in ports) else 16


class Frame(Builder):
    def __init__(self, processor: Processor, kernel: Kernel, rank: int) -> None:
        super().__init__(processor)
        self.kernel = kernel
        self._argument_count = 0
        self.starts = [self._next_argument("i64") for _ in kernel.ports]
        self._scalars = [self._next_argument(vector_type(type, 1)) for type in kernel.scalars]
        self.shape = [self._next_argument("i64") for _ in range(rank)]
        self.strides = [[self._next_argument("i64") for _ in range(rank)] for _ in kernel.ports]
        self.width = vector_width(kernel)

    def finish(self) -> str:
        return self.module("ptr noalias %arguments, i64 %begin, i64 %end")

    def _next_argument(self, type: str) -> str:
        address = self.emit(f"getelementptr i64, ptr %arguments, i64 {self._argument_count}")
        self._argument_count += 1
        return self.emit(f"load {type}, ptr {address}, align 1")

    def coordinates(self, index: str, extents: Sequence[str]) -> list[str]:
        found = []
        for extent in reversed(extents[1:]):
            found.append(self.index("urem", index, extent))
            index = self.index("udiv", index, extent)
        return [index, *reversed(found)] if extents else []

    def advance(self, port: int, start: str, count: str | int, stride: str | int) -> str:
        given = self.kernel.ports[port]
        size = 1 if given.role == "position" else given.dtype.size
        return self.index("add", start, self.index("mul", count, self.index("mul", stride, size)))

    def along(self, port: int, row: Row, count: str | int) -> str:
        """Returns the start of the rest of a row, after so many elements."""
        size = self.kernel.ports[port].dtype.size if row.is_staged else 1
        return self.advance(port, row.start, count, self.index("mul", row.step, size))

    def address(self, port: int, coordinates: Sequence[str]) -> str:
        """Returns the address of the element at these leading coordinates."""
        address = self.starts[port]
        for coordinate, stride in zip(coordinates, self.strides[port], strict=False):
            address = self.advance(port, address, coordinate, stride)
        return address

    def pointer(self, address: str) -> str:
        return self.emit(f"inttoptr i64 {address} to ptr")

    def scalars(self, width: int) -> dict[Value, str]:
        pairs = enumerate(zip(self.kernel.scalars, self._scalars, strict=True))
        return {scalar_argument(index, type): self.splat(argument, type, width) for index, (type, argument) in pairs}

    def read(self, port: int, row: Row, column: str | int, width: int) -> dict[Value, str]:
        """Returns the decoded parts of `width` elements from this column on."""
        given = self.kernel.ports[port]
        dtype, carrier = given.dtype, codecs.carrier(given.dtype)
        element = parts(input_element(port, given))
        if row.is_staged:
            return {element[0]: self.load(self.pointer(row.start), column, carrier, width)}
        if row.step == 0 and width > 1:
            return {value: self.splat(one, carrier, width) for value, one in self.read(port, row, 0, 1).items()}
        start = self.advance(port, row.start, column, row.step)
        if given.role == "position":
            return {element[0]: self.ramp(start, row.step, carrier, width)}
        raw = ir.node("parameter", codecs.raw_type(dtype), (), 0)
        stored = f"i{dtype.part_bits}"
        vector = f"<{width * dtype.parts} x {stored}>"
        loaded = "poison"
        if row.step == 1 or width == 1:
            loaded = self.emit(f"load {vector}, ptr {self.pointer(start)}, align 1")
        else:
            for index, pointer in enumerate(self._part_pointers(port, start, row.step, width)):
                one = self.emit(f"load {stored}, ptr {pointer}, align 1")
                loaded = self.emit(f"insertelement {vector} {loaded}, {stored} {one}, i32 {index}")
        if dtype.size == 1:
            loaded = self.emit(f"zext {vector} {loaded} to <{width} x i16>")
        decoded = {}
        for part, value in enumerate(element):
            bits = self.shuffle(vector, loaded, "poison", range(part, 2 * width, 2)) if dtype.is_complex else loaded
            decoded[value] = self.evaluate([codecs.decode(raw, dtype, swapped=given.swapped)], {raw: bits}, width)[0]
        return decoded

    def write(self, port: int, row: Row, column: str | int, width: int, values: Sequence[str]) -> None:
        """Rounds, encodes and stores the parts of `width` elements."""
        given = self.kernel.ports[port]
        dtype = given.dtype
        if given.role == "alarm":
            with self.when(self.intrinsic("i1", f"vector.reduce.or.v{width}i1", (f"<{width} x i1>", values[0]))):
                self.do(f"store i8 1, ptr {self.pointer(row.start)}")
            return
        value = ir.node("parameter", codecs.carrier(dtype), (), 0)
        encoded = [self.evaluate([codecs.encode(value, dtype)], {value: part}, width)[0] for part in values]
        stored = f"i{dtype.part_bits}"
        vector, bits = f"<{width * dtype.parts} x {stored}>", encoded[0]
        if dtype.is_complex:
            bits = self.interleave(f"<{width} x {stored}>", encoded[0], encoded[1], range(width), width)
        if dtype.size == 1:
            bits = self.emit(f"trunc <{width} x i16> {bits} to {vector}")
        start = self.advance(port, row.start, column, row.step)
        if row.step == 1 or width == 1:
            self.do(f"store {vector} {bits}, ptr {self.pointer(start)}, align 1")
            return
        for index, pointer in enumerate(self._part_pointers(port, start, row.step, width)):
            self.do(
                f"store {stored} {self.emit(f'extractelement {vector} {bits}, i32 {index}')}, ptr {pointer}, align 1"
            )

    def interleave(self, vector: str, a: str, b: str, lanes: range, width: int) -> str:
        return self.shuffle(vector, a, b, [lane + side for lane in lanes for side in (0, width)])

    def _part_pointers(self, port: int, start: str, step: str | int, width: int) -> list[str]:
        dtype = self.kernel.ports[port].dtype
        elements = [self.advance(port, start, lane, step) for lane in range(width)]
        return [
            self.pointer(self.index("add", at, part * dtype.part_bits // 8))
            for at in elements
            for part in range(dtype.parts)
        ]

    def ramp(self, start: str, step: str | int, type: ir.Type, width: int) -> str:
        def repeated(number: str | int) -> str:
            single = self.emit(f"bitcast i64 {number} to <1 x i64>")
            narrowed = single if type == ir.I64 else self.emit(f"trunc <1 x i64> {single} to {vector_type(type, 1)}")
            return self.splat(narrowed, type, width)

        vector, lanes = vector_type(type, width), ", ".join(f"{scalar_type(type)} {lane}" for lane in range(width))
        return self.emit(f"add {vector} {repeated(start)}, {self.emit(f'mul {vector} {repeated(step)}, <{lanes}>')}")
