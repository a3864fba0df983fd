"""The functions whose options name axes and extents: reductions, softmax, and changes of layout."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilecli.compiler import graph, layouts
from tilecli.compiler.graph import Node
from tilecli.compiler.layouts import Part
from tilecli.errors import InputError
from tilecli.expressions.broadcasts import require_axes
from tilecli.expressions.reductions import KINDS, STATISTICS, axes_named, over_axes
from tilecli.files.indexing import Index, select
from tilecli.views import MOST_AXES, Shape

_MOST_ELEMENTS = 1 << 62


def whole_numbers(given: Any, name: str) -> tuple[int, ...]:
    """Reads an option that is a whole number, or several with or without brackets around them."""
    while isinstance(given, tuple) and len(given) == 1:
        (given,) = given
    numbers = given if isinstance(given, tuple) else (given,)
    if any(type(each) is not int for each in numbers):
        raise InputError(f"{name} must be a whole number" + ", or several" * isinstance(given, tuple))
    return numbers


def _one_number(given: Any, name: str) -> int:
    if type(given) is not int:
        raise InputError(f"{name} must be a whole number")
    return given


def indexed(x: Node, index: Index) -> Node:
    taken = select(index, x.shape)
    along = {source: (axis, taken.steps[axis]) for axis, source in enumerate(taken.axes)}
    found = [along.get(source, (None, 0)) for source in range(len(x.shape))]
    entries = [(axis, step, first) for (axis, step), first in zip(found, taken.first, strict=True)]
    return layouts.part(x, Part.made(taken.shape, entries))


def reversed_axes(x: Node) -> Node:
    return graph.rearranged(x, tuple(reversed(range(len(x.shape)))))


def permute(x: Node, *axes: Any) -> Node:
    order = axes_named(whole_numbers(axes, "an axis"), x.shape)
    if len(order) != len(x.shape):
        raise InputError(f"an array of shape {x.shape} has {len(x.shape)} axes to permute", "name each of them once")
    return graph.rearranged(x, order)


def reshape(x: Node, *extents: Any) -> Node:
    given, size = whole_numbers(extents, "an extent"), math.prod(x.shape)
    if given.count(-1) > 1 or min(given, default=0) < -1 or len(given) > MOST_AXES:
        raise InputError(f"{given} is not a shape", f"give up to {MOST_AXES} extents, of which one may be -1")
    known = math.prod(extent for extent in given if extent != -1)
    shape: Shape = tuple(size // (known or 1) if extent == -1 else extent for extent in given)
    if math.prod(shape) != size or (-1 in given and not known) or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        message = f"an array of shape {x.shape} has {size:,} elements, and cannot take the shape {given}"
        raise InputError(message, "the extents' product must be that number; one of them may be -1")
    return layouts.reshape(x, shape)


def concat(*arrays: Node, axis: Any = 0) -> Node:
    if not arrays or not all(x.shape for x in arrays):
        raise InputError("`concat` joins arrays that have axes", "give the axis by name, as in concat(a, b, axis=1)")
    (joined,) = axes_named((_one_number(axis, "the axis"),), arrays[0].shape)
    for x in arrays:
        if len({(len(each), each[:joined], each[joined + 1 :]) for each in (x.shape, arrays[0].shape)}) > 1:
            message = f"shapes {arrays[0].shape} and {x.shape} cannot be joined along axis {axis}"
            raise InputError(message, "they must be equal on every other axis")
    if sum(math.prod(filter(None, x.shape)) for x in arrays) > _MOST_ELEMENTS:
        raise InputError("the joined array would have more than 2**62 elements")
    return layouts.concat(arrays, joined)


def _on_diagonal(v: Node, k: int) -> Node:
    if k:  # zeros fill the columns that the diagonal does not cross
        zeros = graph.like(graph.scalar(0), layouts.part(v, Part.made((abs(k),), [(None, 0, 0)])))
        v = concat(zeros, v) if k > 0 else concat(v, zeros)
    square = v.shape * 2
    is_on = graph.apply("and", graph.half_plane(square, (1, -1), k), graph.half_plane(square, (-1, 1), -k))
    return graph.apply("where", is_on, v, graph.scalar(0))


def diag(x: Node, k: Any = 0) -> Node:
    """Returns a diagonal of each matrix or, as in NumPy, the matrix that has a vector on that diagonal."""
    k = _one_number(k, "k")
    if len(x.shape) == 1:
        return _on_diagonal(x, k)
    require_axes(x.shape, 2, "diagonals")
    *batch, rows, columns = x.shape
    first = max(-k, 0), max(k, 0)
    entries = [*((axis, 1, 0) for axis in range(len(batch))), *((len(batch), 1, start) for start in first)]
    return layouts.part(x, Part.made((*batch, max(min(rows - first[0], columns - first[1]), 0)), entries))


def softmax(x: Node, axis: Any = -1) -> Node:
    if x.dtype.is_complex:
        raise InputError("`softmax` does not take complex operands", "take abs(...) or real(...)")
    axes = None if axis is None else whole_numbers(axis, "the axis")
    over = partial(over_axes, axes=None if axes is None else axes_named(axes, x.shape), keepdims=True)
    powers = graph.apply("exp", x if 0 in x.shape else graph.apply("sub", x, over("max", x)))
    return graph.apply("div", powers, over("sum", powers))


def _reduction(kind: str) -> Callable[..., Node]:
    def with_ddof(x: Node, axis: Any = None, *, keepdims: Any = False, ddof: Any = 0) -> Node:
        if keepdims not in (0, 1):
            raise InputError("`keepdims` is True or False")
        if type(ddof) not in (int, float) or not math.isfinite(ddof):
            raise InputError("`ddof` must be a number", "1 gives the unbiased estimate")
        axes = None if axis is None else axes_named(whole_numbers(axis, "the axis"), x.shape)
        return over_axes(kind, x, axes, keepdims=bool(keepdims), ddof=ddof)

    def plain(x: Node, axis: Any = None, *, keepdims: Any = False) -> Node:
        return with_ddof(x, axis, keepdims=keepdims)

    # NumPy and PyTorch take a norm's order in the second place, so an axis there would silently mean another thing.
    def by_name(x: Node, *, axis: Any = None, keepdims: Any = False) -> Node:
        return with_ddof(x, axis, keepdims=keepdims)

    return with_ddof if kind in ("var", "std") else by_name if kind == "norm" else plain


# Each takes one array and then its options, except that `concat` takes several arrays.
FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{function.__name__: function for function in (permute, reshape, concat, diag, softmax)},
    **{f"a{kind}" if kind in ("min", "max") else kind: _reduction(kind) for kind in (*KINDS, *STATISTICS)},
}
