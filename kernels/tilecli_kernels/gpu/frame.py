"""What every generated GPU kernel has: its arguments, its index arithmetic, and the computation of a vector."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilecli_kernels.arithmetic import parts
from tilecli_kernels.geometry import Geometry, argument_format, pack_arguments
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source, Unit, block, c_type, unrolled, value_type
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, input_element, scalar_argument


class Target(NamedTuple):
    dialect: Dialect
    max_threads: int = 1024
    shared_bytes: int = 48 << 10


class Launch(NamedTuple):
    """A launch passes a buffer for each port with memory, then `varying` packed and `fixed` as one struct."""

    source: Source
    # The number of thread blocks, which OpenCL calls work-groups.
    groups: int
    varying: struct.Struct
    fixed: bytes

    @classmethod
    def of(cls, source: Source, groups: int, kernel: Kernel, geometry: Geometry, extents: Sequence[int]) -> "Launch":
        """`extents` are what `Frame.coordinates` splits an index by."""
        bits = 32 if geometry.fits_32_bits else 64
        divisors = [_reciprocal(extent, bits) for extent in extents]
        arguments = [
            geometry.size,
            *geometry.shape,
            *extents,
            *(number for column in zip(*divisors, strict=True) for number in column),
        ]
        arguments += [stride for strides in geometry.strides for stride in strides]
        return cls(source, groups, argument_format(len(kernel.ports), kernel.scalars), pack_arguments(arguments))


def _reciprocal(divisor: int, bits: int) -> tuple[int, int]:
    """Below 2**(bits - 1), n // divisor is (high half of n * magic + n) >> shift (Granlund and Montgomery, 1994)."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << bits) // divisor + 1, shift


def vector_lanes(kernel: Kernel, moving: Iterable[int]) -> int:
    """Returns enough lanes for 16 bytes of the widest port, and for a word of the narrowest if that is not far more."""
    sizes = [kernel.ports[index].dtype.size for index in moving] or [4]
    return min(max(VECTOR_BYTES // max(sizes), 4 // min(sizes)), 2 * VECTOR_BYTES // max(sizes))


def is_aligned(size: int, lanes: int, misalignment: int, strides: Iterable[int]) -> bool:
    """Tells whether vectors of elements of this size stay aligned along these strides."""
    width = min(size * lanes, VECTOR_BYTES)
    return misalignment % width == 0 and all(stride * size % width == 0 for stride in strides)


def shifts_with(geometry: Geometry, misalignments: Sequence[int], port: int, other: int, lanes: int) -> bool:
    """Tells whether a port's vectors along the last axis are aligned wherever the other's are."""
    apart = (a - b for a, b in zip(geometry.strides[port], geometry.strides[other], strict=True))
    starts_alike = misalignments[port] == misalignments[other] == 0
    return geometry.inner_step(port) == 1 and starts_alike and all(difference % lanes == 0 for difference in apart)


class Frame(Unit):
    """In the skeleton, `p` is the arguments, `a0` port 0's first element, and `x0` the values of its vector."""

    def __init__(self, dialect: Dialect, kernel: Kernel, rank: int, narrow_index: bool) -> None:
        super().__init__(dialect)
        self.kernel, self.rank = kernel, rank
        self.inputs = range(len(kernel.inputs))
        self.outputs = range(len(kernel.inputs), len(kernel.ports))
        self._bits = 32 if narrow_index else 64
        fields = [f"i64 start[{len(kernel.ports)}];"]
        for index, type in enumerate(kernel.scalars):
            fields.append(f"{c_type(type)} scalar{index}{f', padding{index}' * (type.bits == 32)};")
        fields += [f"i64 size, shape[{rank}], extent[{rank}], magic[{rank}], shift[{rank}];"]
        fields += [f"i64 stride[{len(kernel.ports)}][{rank}];"]
        self.define("Index", f"typedef i{self._bits} Index;")
        self.define("Arguments", f"{block('typedef struct', fields)} Arguments;")

    def coordinates(self, index: str) -> list[str]:
        """Declares `c`, the index split by the launch's extents."""
        unsigned = f"u{self._bits}"
        quotient = (
            f"(mul_hi_{unsigned}(({unsigned})rest, ({unsigned})p.magic[axis]) + ({unsigned})rest) >> (u32)p.shift[axis]"
        )
        split = [f"const Index above = {quotient};", "c[axis] = rest - above * (Index)p.extent[axis];", "rest = above;"]
        loop = block(f"UNROLL for (int axis = {self.rank - 1}; axis > 0; axis--)", split)
        return [f"Index c[{self.rank}], rest = {index};", *[loop] * (self.rank > 1), "c[0] = rest;"]

    def stride(self, port: int, axis: int, known: int | None = None) -> str:
        return f"(Index)p.stride[{port}][{axis % self.rank}]" if known is None else str(known)

    def offset(self, port: int, step: int | None) -> str:
        """Returns the offset of the element at `c`, given the port's inner step if it is compiled in."""
        last = self.rank - 1
        terms = (f"c[{axis}] * {self.stride(port, axis, step if axis == last else None)}" for axis in range(self.rank))
        return " + ".join(terms)

    def declare(self, port: int, lanes: int, name: str = "x") -> str:
        dtype = self.kernel.ports[port].dtype
        return f"{value_type(dtype)} {name}{port}[{lanes * dtype.parts}];"

    def lane(self, port: int, name: str = "x") -> str:
        return f"{name}{port} + {self.kernel.ports[port].dtype.parts} * lane"

    def read_lane(self, port: int, at: str, name: str = "x") -> str:
        """Reads one element into the vector's current lane."""
        given = self.kernel.ports[port]
        if given.role == "position":
            return f"{name}{port}[lane] = ({value_type(given.dtype)})p.start[{port}] + ({at});"
        return self.read(given, 1, f"a{port}", at, self.lane(port, name))

    def gather(self, port: int, lanes: int, step: int | None) -> str:
        """Reads a vector that starts at `c` and stays in its row, an element at a time."""
        at = f"{self.offset(port, step)} + lane * {self.stride(port, -1, step)}"
        return unrolled("lane", lanes, [self.read_lane(port, at)])

    def compute(self, lanes: int) -> list[str]:
        """Returns the statements that compute the outputs' values from the inputs'."""
        kernel, known = self.kernel, dict[Value, str]()
        for index, port in enumerate(kernel.inputs):
            known |= {value: f"x{index}[{part}]" for part, value in enumerate(parts(input_element(index, port)))}
        known |= {scalar_argument(index, type): f"s{index}" for index, type in enumerate(kernel.scalars)}
        targets = [f"x{index}[{part}]" for index in self.outputs for part in range(kernel.ports[index].dtype.parts)]
        lines = self.assign(targets, kernel.roots, known)
        parameters = [f"{value_type(port.dtype)}* x{index}" for index, port in enumerate(kernel.ports)]
        parameters += [f"{c_type(type)} s{index}" for index, type in enumerate(kernel.scalars)]
        args = [*map(self.lane, range(len(kernel.ports))), *(f"p.scalar{n}" for n in range(len(kernel.scalars)))]
        element = f"{self.function('void', 'element', parameters, lines)}({', '.join(args)});"
        return [*(self.declare(port, lanes) for port in self.outputs), unrolled("lane", lanes, [element])]

    def write(self, port: int, lanes: int, at: str) -> str:
        given = self.kernel.ports[port]
        if given.role == "alarm":
            return unrolled("lane", lanes, [f"flag{port} |= x{port}[lane];"])
        return f"{self.store(given.dtype, lanes)}(a{port}, {at}, x{port});"

    def finish(self, name: str, threads: int, body: Iterable[str], head: str = "") -> Source:
        ports = self.kernel.ports
        pointers = {
            n: f"GLOBAL {'const ' * (n in self.inputs)}u8*" for n, port in enumerate(ports) if port.role != "position"
        }
        flags = [n for n, port in enumerate(ports) if port.role == "alarm"]
        lines = [f"{pointer} a{n} = buffer{n} + p.start[{n}];" for n, pointer in pointers.items()]
        # Stores to one byte take turns, so a flag that is set already is only read.
        setting = (f"if (flag{n} && !*a{n}) *a{n} = 1;" for n in flags)
        lines += [*(f"bool flag{n} = false;" for n in flags), *body, *setting]
        parameters = [*(f"{pointer} buffer{n}" for n, pointer in pointers.items()), "const Arguments p"]
        return self.source(name, threads, parameters, lines, head)
