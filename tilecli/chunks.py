"""Cuts an index space into boxes that fit a budget and that files can supply in long runs."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilecli.views import Shape, View

Box = tuple[slice, ...]

# What starting a run costs, as the bytes that could be copied in that time: a read took 1.1 µs and a write 30 to
# 60 µs, at 14 GB/s, as short writes make small pages. For a kernel that walks memory it is a cache miss.
READ, WRITE, WALK = 16 << 10, 640 << 10, 1 << 10
# Extents are kept to multiples of this where they can be, to suit vectors and tiles.
_GRAIN = 64


class Traffic(NamedTuple):
    """A view whose leading axes are cut. Its other axes are whole in every box."""

    view: View
    run_cost: int
    takes_room: bool = True

    def part(self, extents: Sequence[int]) -> View:
        """Its first box."""
        return self.view.laid_out((*extents, *self.view.shape[len(extents) :]), self.view.strides)

    def runs(self, extents: Sequence[int]) -> tuple[int, int | None]:
        """How many runs a box has, and the cut axis along which they would grow longer."""
        view, count, reach, open_axis = self.view, 1, 1, None
        for axis in reversed(view.storage_order):
            extent = extents[axis] if axis < len(extents) else view.shape[axis]
            if open_axis is None and view.strides[axis] == reach:
                reach *= extent
                open_axis = axis if extent < view.shape[axis] else None
            else:
                count, reach = count * extent, 0
        return count, open_axis


def box_bytes(traffic: Sequence[Traffic], extents: Sequence[int]) -> int:
    return sum(each.part(extents).nbytes for each in traffic if each.takes_room)


def overhead(traffic: Sequence[Traffic], extents: Sequence[int]) -> float:
    """The cost of starting runs, for each index of the space."""
    return sum(each.run_cost * each.runs(extents)[0] for each in traffic) / math.prod(extents)


def box_extents(shape: Shape, traffic: Sequence[Traffic], budget: int) -> Shape:
    """The box with the least overhead that doubling finds within the budget; one index if nothing larger fits."""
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
    """As `box_extents`, then stretched to use the budget that doubling left over."""
    extents = list(box_extents(shape, traffic, budget))
    for axis in sorted(range(len(shape)), key=extents.__getitem__):
        if _GRAIN <= extents[axis] < shape[axis]:
            most = extents[axis] * budget // box_bytes(traffic, extents) // _GRAIN * _GRAIN
            pieces = -(-shape[axis] // max(most, extents[axis]))
            extents[axis] = min(-(-shape[axis] // (pieces * _GRAIN)) * _GRAIN, shape[axis])
    return tuple(extents)


def parts(views: Sequence[View], box: Box) -> list[View]:
    """One of `boxes` from the leading axes of each view."""
    corner, extents = [span.start for span in box], tuple([span.stop - span.start for span in box])
    return [
        view.laid_out(extents + view.shape[len(box) :], view.strides, sum(map(operator.mul, corner, view.strides)))
        for view in views
    ]


def box_count(shape: Shape, extents: Shape) -> int:
    return math.prod(-(-whole // part) for whole, part in zip(shape, extents, strict=True))


def boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    """In C order. `itertools.product` would hold every start of every axis in memory."""
    if not shape:
        return iter([()])
    return itertools.chain.from_iterable(
        ((*outer, slice(start, min(start + extents[-1], shape[-1]))) for start in range(0, shape[-1], extents[-1]))
        for outer in boxes(shape[:-1], extents[:-1])
    )
