"""The index space of a launch, reduced to as few axes as its operands allow."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilecli_kernels.ir import Type
from tilecli_kernels.kernel import Kernel

Strides = tuple[int, ...]

# Below this extent on either side, a transposing tile is mostly empty and plain gathers are faster.
_LEAST_TILED_EXTENT = 16


class Geometry(NamedTuple):
    """A geometry is a shape, and each port's strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[Strides, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reordered(self, axes: Sequence[int]) -> "Geometry":
        return Geometry(tuple(self.shape[a] for a in axes), tuple(tuple(s[a] for a in axes) for s in self.strides))

    def merged(self) -> "Geometry":
        """Drops the axes of extent 1, and joins neighbours where every port runs on from one to the next."""
        shape: list[int] = []
        steps: list[Strides] = []
        for extent, step in zip(self.shape, zip(*self.strides, strict=True), strict=True):
            if extent == 1:
                continue
            if shape and steps[-1] == tuple(stride * extent for stride in step):
                shape[-1], steps[-1] = shape[-1] * extent, step
            else:
                shape.append(extent)
                steps.append(step)
        if not shape:
            return Geometry((1,), ((1,),) * len(self.strides))
        return Geometry(tuple(shape), tuple(zip(*steps, strict=True)))

    def inner_step(self, port: int, axis: int = -1) -> int | None:
        """Returns a port's stride along the last axis, or another, where it is worth compiling for."""
        step = self.strides[port][axis]
        return step if step in (0, 1) else None

    def is_dense(self, port: int) -> bool:
        """Tells whether an element's offset is its index in C order."""
        return self.strides[port] == tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def fits_32_bits(self) -> bool:
        """Whether every offset fits an int, with room for the last thread block to run past the end."""
        spans = (sum(abs(s) * n for s, n in zip(strides, self.shape, strict=True)) for strides in self.strides)
        return max(self.size, *spans) < (1 << 31) - (1 << 20)


def in_output_order(kernel: Kernel, given: Geometry) -> Geometry:
    """Returns a map's geometry with its axes in the order of its first output."""
    in_memory = [index for index, port in enumerate(kernel.ports) if port.role == "memory"]
    lead = next((index for index in in_memory if index >= len(kernel.inputs)), in_memory[0] if in_memory else 0)
    order = sorted(range(len(given.shape)), key=lambda axis: -abs(given.strides[lead][axis]))
    return given.reordered(order).merged()


def map_geometry(kernel: Kernel, given: Geometry) -> tuple[Geometry, tuple[int, ...]]:
    """Returns what `in_output_order` does, and the inputs that are contiguous along the last axis but one."""
    geometry = in_output_order(kernel, given)
    in_memory = [index for index, port in enumerate(kernel.ports) if port.role == "memory"]
    # Short last axes, such as an image's channels, go outside the tiles.
    long = [axis for axis, extent in enumerate(geometry.shape) if extent >= _LEAST_TILED_EXTENT]
    for axis in long[:-1]:
        inputs = [(index, geometry.strides[index]) for index in in_memory if index < len(kernel.inputs)]
        if across := tuple(index for index, steps in inputs if steps[axis] == 1 and steps[long[-1]] not in (0, 1)):
            others = (other for other in range(len(geometry.shape)) if other not in (axis, long[-1]))
            return geometry.reordered([*others, axis, long[-1]]), across
    return geometry, ()


def leading_input(kernel: Kernel, geometry: Geometry) -> int:
    """Returns the input with the most bytes, whose layout a reduction follows."""

    def nbytes(index: int) -> int:
        extents = (extent for extent, stride in zip(geometry.shape, geometry.strides[index], strict=True) if stride)
        return math.prod(extents) * kernel.ports[index].dtype.size * (kernel.ports[index].role == "memory")

    return max(range(len(kernel.inputs)), key=nbytes, default=0)


def row_geometry(kernel: Kernel, given: Geometry) -> Geometry:
    """Returns a reduction's geometry: one or more axes in its leading input's order, then the last axis unchanged."""
    *outer, last = range(len(given.shape))
    lead = given.strides[leading_input(kernel, given)]
    rows = given.reordered(sorted(outer, key=lambda axis: -abs(lead[axis]))).merged()
    steps = [strides[last] if given.shape[last] > 1 else 0 for strides in given.strides]
    return Geometry(
        (*rows.shape, given.shape[last]), tuple((*s, step) for s, step in zip(rows.strides, steps, strict=True))
    )


def reduction_geometry(kernel: Kernel, given: Geometry) -> tuple[Geometry, int]:
    """Returns the `row_geometry` in which a block of several rows is one long row, and the length of its runs.

    That is 0 if each port runs straight through. Otherwise an axis of extent 1 comes first, whose strides lead from
    one run to the next.
    """
    if kernel.reduced_axes == 1:
        return row_geometry(kernel, given), 0
    *outer, runs, run = given.shape
    strides = tuple((*each[:-2], each[-1 if run > 1 else -2]) for each in given.strides)
    rows = row_geometry(kernel, Geometry((*outer, runs * run), strides))
    if runs == 1 or run == 1 or all(each[-2] == each[-1] * run for each in given.strides):
        return rows, 0
    pairs = zip(given.strides, rows.strides, strict=True)
    return Geometry((1, *rows.shape), tuple((own[-2], *rest) for own, rest in pairs)), run


def varying_ports(geometry: Geometry, run: int) -> tuple[bool, ...]:
    """Tells which ports of a `reduction_geometry` have more than one element for each reduction."""
    return tuple(bool(strides[-1] or (run and strides[0])) for strides in geometry.strides)


def floor_power_of_two(count: int) -> int:
    """Returns the greatest power of two that is no larger than the count, and at least 1."""
    return 1 << max(count.bit_length() - 1, 0)


def ceiling_power_of_two(count: int) -> int:
    """Returns the least power of two that is no smaller than the count."""
    return 1 << (count - 1).bit_length()


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def argument_format(ports: int, scalars: Iterable[Type]) -> struct.Struct:
    """Returns the layout of the kernel arguments that change between launches: each port's start, then the scalars."""
    codes = {"f32": "f4x", "f64": "d", "i32": "i4x", "i64": "q"}
    return struct.Struct(f"<{ports}q" + "".join(codes[type.name] for type in scalars))


def pack_arguments(integers: Iterable[int]) -> bytes:
    return b"".join((each % (1 << 64)).to_bytes(8, "little") for each in integers)
