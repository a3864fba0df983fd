"""Cuts an index space into boxes that fit a budget and that files can supply in long runs."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tilecli.views import Shape, View

Box = tuple[slice, ...]


def box_extents(shape: Shape, moved: Sequence[View], budget: int) -> Shape:
    """The extents of a box of `shape`, the views' leading axes, whose parts of the views together fit the budget."""
    extents = [1] * len(shape)

    def cost() -> int:
        return sum(view.laid_out((*extents, *view.shape[len(shape) :]), view.strides).nbytes for view in moved)

    def next_axis(view: View) -> tuple[int, int] | None:
        """The bytes in one of a view's runs, and the axis that would lengthen them."""
        run = view.dtype.size
        for axis in reversed(view.storage_order):
            run *= extents[axis] if axis < len(shape) else view.shape[axis]
            if axis < len(shape) and extents[axis] < shape[axis]:
                return run, axis
        return None

    largest = max(view.nbytes for view in moved)
    while growing := [found for view in moved if view.nbytes * 16 >= largest and (found := next_axis(view))]:
        _, axis = min(growing)
        before, extents[axis] = extents[axis], min(2 * extents[axis], shape[axis])
        if cost() > budget:
            extents[axis] = before
            return tuple(extents)
    for axis in reversed(range(len(shape))):
        before, extents[axis] = extents[axis], shape[axis]
        if cost() > budget:
            extents[axis] = before
    return tuple(extents)


def box_count(shape: Shape, extents: Shape) -> int:
    return math.prod(-(-whole // part) for whole, part in zip(shape, extents, strict=True))


def boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    starts = itertools.product(*(range(0, whole, part) for whole, part in zip(shape, extents, strict=True)))
    for corner in starts:
        yield tuple(slice(start, start + part) for start, part in zip(corner, extents, strict=True))
