"""An axis of blocks is two axes to a kernel: which block, and where in it. A short last block is a region apart."""

from collections.abc import Collection, Mapping, Sequence

from tilecli.views import Shape, View


def regions(
    views: Sequence[View], coarse: Sequence[Collection[int]], shape: Shape, sides: Mapping[int, int]
) -> list[list[View]]:
    """Splits the views along each axis of `sides`. Along its `coarse` axes, a view has one element for each block."""
    found = [list(views)]
    for axis in sorted(sides, reverse=True):
        flags = [axis in axes for axes in coarse]
        found = [piece for region in found for piece in split(region, flags, axis, shape[axis], sides[axis])]
    return found


def split(views: Sequence[View], coarse: Sequence[bool], axis: int, extent: int, side: int) -> list[list[View]]:
    def piece(view: View, is_coarse: bool, first: int, count: int, size: int) -> View:
        stride = view.strides[axis]
        between, within = (stride, 0) if is_coarse else (stride * side, stride)
        shape = (*view.shape[:axis], count, size, *view.shape[axis + 1 :])
        return view.laid_out(shape, (*view.strides[:axis], between, within, *view.strides[axis + 1 :]), first * between)

    full, rest = divmod(extent, side)
    spans = [(first, count, size) for first, count, size in ((0, full, side), (full, 1, rest)) if count and size]
    return [[piece(view, flag, *span) for view, flag in zip(views, coarse, strict=True)] for span in spans]


def within_block(axis: int, sides: Collection[int]) -> int:
    """Returns an axis's number once the axes of `sides` are split; for one of those, the axis within a block."""
    return axis + sum(other <= axis for other in sides)
