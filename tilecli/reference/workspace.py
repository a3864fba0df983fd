"""The reference reaches arrays as raw bytes, a box at a time, on every core, and never through a kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilecli import files, host
from tilecli.host import HostBuffer
from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli.runtime import chunks
from tilecli.runtime.chunks import Box
from tilecli.runtime.executor import Executor
from tilecli.system import limits, threads
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_DEFAULT_BUDGET, _MATRIX_BUDGET = 1 << 28, 1 << 30
# Fewer elements, and Python's own time for each call shows; more, and temporaries leave the cache.
_ELEMENTS_IN_A_BOX = 1 << 18
_LEAST_ELEMENTS = 1 << 10
# With a smaller share of the budget, a thread's boxes are so small that it mostly waits for the GIL.
_LEAST_FOR_A_THREAD = 8 << 20


def distinct(view: View) -> View:
    """Returns the view with extent 1 on each broadcast axis."""
    pairs = zip(view.shape, view.strides, strict=True)
    return replace(view, shape=tuple(extent if stride else min(extent, 1) for extent, stride in pairs))


def read_stored(view: View) -> Array:
    """A view of host memory or a file is read in native byte order. A broadcast axis gets extent 1."""
    view = replace(distinct(view), dtype=formats.stored_as(view.dtype))
    if not isinstance(view.memory, HostBuffer):
        space = np.empty(view.nbytes, np.uint8)
        if view.nbytes:
            view.memory.read(view, space.data)
        view = view.packed(HostBuffer(space.ctypes.data, space.nbytes, space))
    return host.as_numpy(view)


def read(view: View) -> Array:
    return formats.decoded(read_stored(view), view.dtype)


def write(view: View, values: Array) -> None:
    """The values fill a view of an array that `Workspace.temporary` gave."""
    if view.size:
        flat = np.ascontiguousarray(np.broadcast_to(values, view.shape or (1,)), view.dtype.numpy_name).reshape(-1)
        view.memory.write(view, flat.view(np.uint8).data)


def extents_of(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)


def indices(box: Box, steps: Sequence[int], start: int = 0) -> Array:
    """Each element of the box gets `start` plus the sum of its indices times the steps."""
    total = np.full((1,) * len(box), start, np.int64)
    for axis, (span, step) in enumerate(zip(box, steps, strict=True)):
        if step:
            total = total + (np.arange(span.start, span.stop) * step).reshape(-1, *(1,) * (len(box) - 1 - axis))
    return total


def clipped_boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    for box in chunks.boxes(shape, extents) if 0 not in shape else ():
        yield tuple(slice(span.start, min(span.stop, whole)) for span, whole in zip(box, shape, strict=True))


def box_around(index: Sequence[int], shape: Shape, side: int) -> Box:
    """Returns a box in one matrix that starts at the index, or as near to it as leaves room for the side."""
    starts = [*index[:-2], *(max(min(i, n - side), 0) for i, n in zip(index[-2:], shape[-2:], strict=True))]
    sides = [1] * (len(shape) - 2) + [side] * len(shape[-2:])
    return tuple(slice(i, min(i + count, n)) for i, count, n in zip(starts, sides, shape, strict=True))


def filling(shape: Shape, elements: int) -> Shape:
    """The extents are those of a box of at most so many elements, which fills the last axes first."""
    extents = []
    for whole in reversed(shape):
        extents.append(max(min(whole, elements), 1))
        elements //= extents[-1]
    return tuple(reversed(extents))


class Workspace:
    """A workspace shares one check's memory budget among its threads and temporary arrays."""

    def __init__(self, executor: Executor, *, for_matrices: bool) -> None:
        self.executor = executor
        self.budget = min(
            executor.memory or (_MATRIX_BUDGET if for_matrices else _DEFAULT_BUDGET), limits.memory_budget()
        )
        self.workers = max(min(threads.core_count(), self.budget // _LEAST_FOR_A_THREAD), 1)
        self._kept = 0
        self._copies: dict[View, View] = {}
        # Once a block this large has been freed, glibc keeps smaller ones for reuse. Faulting each temporary's pages in
        # afresh took as long as the arithmetic.
        np.empty(min(self.budget // 8, 1 << 24), np.uint8)

    def temporary(self, dtype: DType, shape: Shape) -> View:
        """The array lies in host memory while a quarter of the budget lasts, and then on disk."""
        nbytes = math.prod(shape) * dtype.size
        if self._kept + nbytes > self.budget // 4:
            return files.scratch(dtype, shape)
        self._kept += nbytes
        return View.dense(HostBuffer.allocate(nbytes), dtype, shape)

    def reachable(self, view: View) -> View:
        """A view that lies on a device becomes the same view of a copy of its bytes. Any other is unchanged."""
        if not view.size:
            return replace(view, memory=HostBuffer.allocate(0))
        if isinstance(view.memory, HostBuffer) or not self.executor.device.holds(view.memory):
            return view
        if view not in self._copies:
            self._copies[view] = self._copied(view)
        return self._copies[view]

    def _copied(self, view: View) -> View:
        reaches = [stride * (extent - 1) for stride, extent in zip(view.strides, view.shape, strict=True)]
        first, count = view.offset + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
        copy = self.temporary(dtypes.U8, (count * view.dtype.size,))
        self.executor.store(View(view.memory, dtypes.U8, copy.shape, (1,), first * view.dtype.size), copy)
        return replace(view, memory=copy.memory, offset=view.offset - first)

    def elements(self, bytes_for_each: int, most: int = _ELEMENTS_IN_A_BOX) -> int:
        """Returns the number of elements that one thread takes at a time."""
        return max(min(most, self.budget // 2 // self.workers // bytes_for_each), _LEAST_ELEMENTS)

    def extents(self, shape: Shape, views: Sequence[View], bytes_for_each: int) -> Shape:
        """A box with these extents fits the budget, and reads the views, which have that shape, in long runs."""
        elements = self.elements(bytes_for_each)
        if math.prod(shape) <= elements:
            return filling(shape, elements)
        traffic = [chunks.Traffic(View.dense(None, dtypes.U8, shape), chunks.WALK)]
        traffic += [chunks.Traffic(view, chunks.READ, takes_room=False) for view in views]
        return chunks.box_extents(shape, traffic, elements)

    def each_box(self, shape: Shape, extents: Shape, work: Callable[[Box], None]) -> None:
        count, done = chunks.box_count(shape, extents), 0

        def worker(boxes: Iterator[Box]) -> None:
            nonlocal done
            with np.errstate(all="ignore"):
                for box in boxes:
                    work(box)
                    done += 1
                    if self.executor.progress:
                        self.executor.progress(done / count)

        threads.share(clipped_boxes(shape, extents), worker, min(self.workers, count))
