"""Cuts an index space into boxes that fit a budget and that files can supply in long runs."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilecli.views import Shape, View

Box = tuple[slice, ...]

# What starting a run costs, as the bytes that could be copied in that time: a read took 1.1 µs at 14 GB/s. A write
# took 15 µs, as short ones make small pages, and other writers wait for it. For a kernel it is a cache miss.
READ, WRITE, WALK = 16 << 10, 448 << 10, 128
# Runs that lie a multiple of this many bytes apart compete for a few sets of a processor's caches.
_CLASHING, _CACHE_LINE = 2048, 64


class Traffic(NamedTuple):
    """A view whose leading axes are cut. Its other axes are whole in every box."""

    view: View
    run_cost: int
    takes_room: bool = True

    def part(self, extents: Sequence[int]) -> View:
        """Returns its first box."""
        return self.view.laid_out((*extents, *self.view.shape[len(extents) :]), self.view.strides)

    def runs(self, extents: Sequence[int]) -> tuple[int, int | None]:
        """Returns how many runs a box has, and the cut axis along which they would grow longer."""
        view, count, reach, open_axis = self.view, 1, 1, None
        for axis in reversed(view.storage_order):
            extent = extents[axis] if axis < len(extents) else view.shape[axis]
            if open_axis is None and view.strides[axis] == reach:
                reach *= extent
                open_axis = axis if extent < view.shape[axis] else None
            else:
                count, reach = count * extent, 0
        return count, open_axis

    def layers(self, cut_axes: int) -> int:
        """Returns how many runs even the least box has, as its whole axes lie across the others in memory."""
        return self.runs((1,) * cut_axes)[0]


def box_bytes(traffic: Sequence[Traffic], extents: Sequence[int]) -> int:
    return sum(each.part(extents).nbytes for each in traffic if each.takes_room)


def overhead(traffic: Sequence[Traffic], extents: Sequence[int]) -> float:
    """Returns the cost of starting runs, for each index of the space."""
    return sum(each.run_cost * each.runs(extents)[0] for each in traffic) / math.prod(extents)


def box_extents(shape: Shape, traffic: Sequence[Traffic], budget: int) -> Shape:
    """Returns the box with the least overhead that doubling finds within the budget, or else a single index."""
    if math.prod(shape) <= 1 or box_bytes(traffic, shape) <= budget:
        return shape
    extents = [1] * len(shape)
    while True:
        # Longer runs come first. Then any axis, from the last, makes the boxes fewer.
        costs = dict.fromkeys((axis for axis in reversed(range(len(shape))) if extents[axis] < shape[axis]), 0)
        for each in traffic:
            count, axis = each.runs(extents)
            if axis in costs:
                costs[axis] += each.run_cost * count
        axis = max(costs, key=costs.__getitem__)
        before, extents[axis] = extents[axis], min(2 * extents[axis], shape[axis])
        if box_bytes(traffic, extents) > budget:
            extents[axis] = before
            return tuple(extents)


def filled(shape: Shape, traffic: Sequence[Traffic], budget: int) -> Shape:
    """Returns `box_extents`, enlarged to use the budget that doubling left over, and evened out in cache lines."""
    extents = list(box_extents(shape, traffic, budget))
    for axis in sorted(range(len(shape)), key=extents.__getitem__, reverse=True):
        if extents[axis] < shape[axis]:
            lines = (_CACHE_LINE // each.view.dtype.size for each in traffic if each.view.strides[axis] == 1)
            grain = min(extents[axis], max(lines, default=1))
            most = extents[axis] * budget // (box_bytes(traffic, extents) or 1)
            pieces = 1 if most >= shape[axis] else -(-shape[axis] // max(most // grain * grain, extents[axis]))
            extents[axis] = min(-(-shape[axis] // (pieces * grain)) * grain, shape[axis])
    return tuple(extents)


def crossable(shape: Shape, traffic: Sequence[Traffic], budget: int) -> Shape:
    """Returns a `filled` box for a kernel that reads across its runs, padded so that they share no cache sets."""
    extents = list(filled(shape, traffic, budget - budget // 33))
    for each in traffic:
        count, axis = each.runs(extents)
        if each.takes_room and count > 1 and axis is not None and axis < len(each.view.shape) - 1:
            step = each.view.strides[axis] * each.view.dtype.size
            if extents[axis] * step % _CLASHING == 0:
                longer = extents.copy()
                longer[axis] = min(extents[axis] + -(-_CACHE_LINE // step), shape[axis])
                return tuple(longer if box_bytes(traffic, longer) <= budget else extents)
    return tuple(extents)


def parts(views: Sequence[View], box: Box) -> list[View]:
    """Returns one box of the leading axes of each view."""
    corner, extents = [span.start for span in box], tuple([span.stop - span.start for span in box])
    return [
        view.laid_out(extents + view.shape[len(box) :], view.strides, sum(map(operator.mul, corner, view.strides)))
        for view in views
    ]


def box_count(shape: Shape, extents: Shape) -> int:
    return math.prod(-(-whole // part) for whole, part in zip(shape, extents, strict=True))


def boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    """Yields the boxes in C order. `itertools.product` would hold every start of every axis in memory."""
    if not shape:
        return iter([()])
    return itertools.chain.from_iterable(
        ((*outer, slice(start, min(start + extents[-1], shape[-1]))) for start in range(0, shape[-1], extents[-1]))
        for outer in boxes(shape[:-1], extents[:-1])
    )
