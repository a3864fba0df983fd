"""Strided views of elements, wherever they lie: on the host, on a device or in a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.kernel import Port

MOST_AXES = 32

Shape = tuple[int, ...]
# For each axis of a rearranged array, the original axis that it runs along, or None where values repeat.
Axes = tuple[int | None, ...]


def c_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


@dataclass(slots=True, eq=False)
class View:
    """Strides and the offset count elements. Without memory, each element's value is its own offset."""

    memory: Any
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    swapped: bool = False

    @classmethod
    def dense(cls, memory: Any, dtype: DType, shape: Shape) -> "View":
        return cls(memory, dtype, shape, c_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Returns the size of its distinct elements: a broadcast axis counts once."""
        if 0 not in self.strides:
            return math.prod(self.shape) * self.dtype.size
        counted = (extent for extent, stride in zip(self.shape, self.strides, strict=True) if stride or not extent)
        return math.prod(counted) * self.dtype.size

    @property
    def port(self) -> Port:
        return Port(self.dtype, self.swapped, "position" if self.memory is None else "memory")

    @property
    def storage_order(self) -> list[int]:
        """Returns the axes along which elements differ, the longest stride first."""
        moving = (axis for axis, stride in enumerate(self.strides) if stride and self.shape[axis] != 1)
        return sorted(moving, key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_packed(self) -> bool:
        """Tells whether the view's distinct elements are one run of memory."""
        packed = self.packed(None)
        return all(self.strides[axis] == packed.strides[axis] for axis in self.storage_order)

    @property
    def transposed(self) -> "View":
        """Returns the view with its last two axes exchanged."""
        rank = len(self.shape)
        return self.rearranged((*range(rank - 2), rank - 1, rank - 2))

    def laid_out(self, shape: Shape, strides: Shape, shift: int = 0) -> "View":
        return View(self.memory, self.dtype, shape, strides, self.offset + shift, self.swapped)

    def __getitem__(self, key: tuple[slice, ...]) -> "View":
        """Returns a box of the view, from unit-step slices of its last axes."""
        shape, shift = list(self.shape), 0
        for axis, span in enumerate(key, len(shape) - len(key)):
            start, stop, _ = span.indices(shape[axis])
            shape[axis] = max(stop - start, 0)
            shift += start * self.strides[axis]
        return self.laid_out(tuple(shape), self.strides, shift)

    def rearranged(self, axes: Axes, shape: Shape | None = None) -> "View":
        """Axes permuted and inserted; inserted ones repeat to fill `shape`. An axis left out stays at index 0."""
        if shape is None:
            shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return self.laid_out(shape, tuple(0 if axis is None else self.strides[axis] for axis in axes))

    def broadcast(self, shape: Shape) -> "View":
        return self.rearranged(broadcast_axes(self.shape, len(shape)), shape)

    def reshaped(self, shape: Shape) -> "View | None":
        """Returns the same elements, in C order, in another shape, if strides can describe that."""
        if shape == self.shape:
            return self
        if self.size <= 1:
            return self.laid_out(shape, c_strides(shape))
        merged = Geometry(self.shape, (self.strides,)).merged()
        runs, strides, left, step = list(zip(merged.shape, merged.strides[0], strict=True)), [], 1, 1
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, step = runs.pop()
            if left % extent:
                return None
            strides.append(step)
            left, step = left // extent, step * extent
        return self.laid_out(shape, tuple(reversed(strides)))

    def packed(self, memory: Any) -> "View":
        """Returns the same elements without gaps at the start of other memory, in the same storage order."""
        order = self.storage_order
        strides = dict(zip(order, c_strides([self.shape[axis] for axis in order]), strict=True))
        packed_strides = tuple(strides.get(axis, 0) for axis in range(len(self.shape)))
        return View(memory, self.dtype, self.shape, packed_strides, 0, self.swapped)


def broadcast_axes(shape: Shape, rank: int) -> Axes:
    """Returns how a shape lines up with the last axes of a larger one."""
    return (None,) * (rank - len(shape)) + tuple(None if extent == 1 else axis for axis, extent in enumerate(shape))


class Storage(Protocol):
    """Memory that the host reaches by copying. Calls may come from several threads at once."""

    def read(self, view: View, into: memoryview) -> None:
        """Fills `into`, which has `view.nbytes` bytes, in the layout of `view.packed`."""

    def write(self, view: View, data: memoryview) -> None:
        """Fills the view from `data`, which is in the layout of `view.packed`."""
