"""Where the reference does the heavy arithmetic of matrices: in NumPy, or in a device's own array library.

Both give blocks in f64 or c128, so that the logic is written once. Neither uses a kernel of tilecli's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tilecli.backend.protocol import ArrayLibrary
from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli.reference.workspace import Workspace, clipped_boxes, distinct, filling, read
from tilecli.runtime.chunks import Box, box_count
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_ELEMENTS_IN_A_BLOCK, _ELEMENTS_IN_A_DEVICE_BLOCK = 1 << 20, 1 << 24
_BYTES_FOR_EACH = 160
# Less work is done on the host before a device's library has loaded its kernels.
_LEAST_FLOPS_FOR_A_DEVICE = 1 << 32
# An f32's bits, moved to the places of an f64's, stand for its value over 2**896. The mask clears the extended sign.
_SHIFT, _MASK, _RESCALING = 29, ~(7 << 60), 2.0**896


class OnHost:
    """NumPy, on every core."""

    xp: Any = np
    is_device = False

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def area(self, dtype: DType) -> int:
        """Returns the most elements that one array of a block may have."""
        return self.workspace.elements(_BYTES_FOR_EACH * dtype.parts, _ELEMENTS_IN_A_BLOCK)

    def extents(self, view: View) -> Shape:
        """Returns the extents of a block in which to go through one array."""
        return filling(view.shape, self.area(view.dtype))

    def prepared(self, view: View) -> View:
        """Returns the view whose blocks `load` should be given."""
        return self.workspace.reachable(view)

    def load(self, view: View) -> Array:
        """Returns a block's values. A broadcast axis gets extent 1."""
        return read(view).astype(np.complex128 if view.dtype.is_complex else np.float64, copy=False)

    def to_host(self, values: Array) -> Array:
        return values

    def picked(self, values: Array, places: Array) -> Array:
        """Returns these places along the first axis, on the host."""
        return self.to_host(values.take(self.xp.asarray(places), 0))

    def below_diagonal(self, box: Box) -> Array:
        """Each element of the box gets its row minus its column."""
        rows, columns = (self.xp.arange(span.start, span.stop, dtype=np.float64) for span in box[-2:])
        return rows[:, None] - columns

    def each_box(self, shape: Shape, extents: Shape, work: Callable[[Box], None]) -> None:
        self.workspace.each_box(shape, extents, work)


class OnDevice(OnHost):
    """A device's array library, from one thread, which has selected the device."""

    is_device = True

    def __init__(self, workspace: Workspace, library: ArrayLibrary) -> None:
        super().__init__(workspace)
        self.xp, self._array_of = library.namespace, library.array_of
        self._executor: Executor = replace(workspace.executor, progress=None)
        self._room = self._budget = self._executor.budget // 2
        self._tables: dict[DType, Array] = {}
        self._fetched: dict[View, View] = {}

    def area(self, dtype: DType) -> int:
        return max(min(self._budget // (_BYTES_FOR_EACH * dtype.parts), _ELEMENTS_IN_A_DEVICE_BLOCK), 1 << 10)

    def prepared(self, view: View) -> View:
        """An array is brought over whole while half of the budget lasts. Later ones come block by block."""
        if view not in self._fetched and not self._executor.holds(view) and view.nbytes <= self._room:
            self._room -= view.nbytes
            self._fetched[view] = self._fetch(view)
        return self._fetched.get(view, view)

    def load(self, view: View) -> Array:
        dtype, view = view.dtype, self._fetch(distinct(view))
        if dtype.is_narrow:
            if dtype not in self._tables:
                codes = np.arange(1 << 8 * dtype.size, dtype=formats.stored_as(dtype).numpy_name)
                self._tables[dtype] = self.xp.asarray(formats.decoded(codes, dtype).astype(np.float64))
            return self._tables[dtype].take(self._array_of(replace(view, dtype=formats.stored_as(dtype))))
        if not dtype.is_complex:
            return self._widened(view)
        strides = (*(2 * stride for stride in view.strides), 1)
        pairs = self._widened(View(view.memory, dtype.real, (*view.shape, 2), strides, 2 * view.offset))
        return self.xp.ascontiguousarray(pairs).view(np.complex128)[..., 0]

    def _fetch(self, view: View) -> View:
        if not self._executor.holds(view):
            self._executor.device.wait()  # the room that it gets may be an array's that the library is still reading
        return self._executor.fetch(view)

    def _widened(self, view: View) -> Array:
        """CuPy converts an f32 subnormal to zero, so those are taken from their bits."""
        if view.dtype == dtypes.F64:
            return self._array_of(view)
        values = self._array_of(view).astype(np.float64)
        bits = self._array_of(replace(view, dtype=dtypes.I32)).astype(np.int64)
        return self.xp.where(values == 0.0, ((bits << _SHIFT) & _MASK).view(np.float64) * _RESCALING, values)

    def to_host(self, values: Array) -> Array:
        return self.xp.asnumpy(values)

    def each_box(self, shape: Shape, extents: Shape, work: Callable[[Box], None]) -> None:
        progress = self.workspace.executor.progress
        for done, box in enumerate(clipped_boxes(shape, extents), 1):
            work(box)
            if progress:
                progress(done / box_count(shape, extents))


def _works(library: ArrayLibrary) -> bool:
    """CuPy needs cuBLAS and CUDA's headers, which a machine that runs tilecli's own kernels may lack."""
    try:
        with library.selected:
            one = library.namespace.asarray(np.ones((2, 2)))
            return float(library.namespace.matmul(one + one, one).max()) == 4
    except Exception:
        return False


@contextmanager
def best_place(workspace: Workspace, views: Sequence[View], flops: float) -> Iterator[OnHost]:
    """Gives the device's arrays if it has any and the routine is large, and otherwise the host's."""
    library = workspace.executor.device.array_library() if flops >= _LEAST_FLOPS_FOR_A_DEVICE else None
    is_loadable = all(view.size and view.dtype in dtypes.FLOATS and not view.swapped for view in views)
    if library and is_loadable and _works(library):
        with library.selected:
            yield OnDevice(workspace, library)
    else:
        yield OnHost(workspace)
