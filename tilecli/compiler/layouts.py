"""Parts, reshapes and joins. Each is pushed down to the operands where it can be, so that only its own bytes move.

What remains is a `part` or `reshape` node, which is a view of a stored array, or a `concat`, whose pieces are written
straight into their places.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Position
from tilecli.views import Axes, Shape, View, broadcast_axes
from tilecli_kernels import dtypes, ir
from tilecli_kernels.operators import OPERATORS

# These nodes' values lie in memory whatever the plan, so a view of one costs nothing.
STORED = ("input", "routine", "part", "reshape")
# Pushing a part down copies the nodes that it passes, and a stencil in a loop would double them at each turn.
_MOST_COPIED = 64


class Part(NamedTuple):
    """Index i of a part of this shape is, on each axis of the array, `first + step * i[axis]`, or `first` alone.

    Two of the array's axes may follow one of the part's, which makes a diagonal.
    """

    shape: Shape
    axes: Axes
    steps: Shape
    first: Shape

    @classmethod
    def made(cls, shape: Shape, entries: Sequence[tuple[int | None, int, int]]) -> "Part":
        """Takes (axis, step, first) for each of the array's axes."""
        entries = [(None, 0, each[2]) if each[0] is None or shape[each[0]] == 1 else each for each in entries]
        return cls(shape, *(tuple(each[field] for each in entries) for field in range(3)))  # type: ignore[arg-type]

    @classmethod
    def along(cls, shape: Shape, axis: int, start: int, count: int) -> "Part":
        """Returns a run of indices on one axis of an array of this shape."""
        entries = [(each, 1, start * (each == axis)) for each in range(len(shape))]
        return cls.made((*shape[:axis], count, *shape[axis + 1 :]), entries)

    @property
    def entries(self) -> list[tuple[int | None, int, int]]:
        return list(zip(self.axes, self.steps, self.first, strict=True))

    def of(self, view: View) -> View:
        strides, shift = [0] * len(self.shape), 0
        for (axis, step, first), stride in zip(self.entries, view.strides, strict=True):
            shift += first * stride
            if axis is not None:
                strides[axis] += step * stride
        return view.laid_out(self.shape, tuple(strides), shift)

    def within(self, shape: Shape, sources: Axes) -> "Part":
        """Returns what this takes from an operand of that shape, each of whose axes runs along one of the array's."""
        own = self.entries
        entries = [
            (None, 0, 0) if axis is None or n == 1 else own[axis] for axis, n in zip(sources, shape, strict=True)
        ]
        used = {axis for axis, _, _ in entries}
        return Part.made(tuple(n if axis in used else 1 for axis, n in enumerate(self.shape)), entries)

    def as_view(self, shape: Shape) -> Axes | None:
        """Returns this part of an array of that shape as the axes of a `view` node, if it leaves out nothing."""
        moving = {axis: own for own, axis in enumerate(self.axes) if axis is not None}
        is_whole = all(
            n == 1 if axis is None else (moving[axis], step, n) == (own, 1, self.shape[axis])
            for own, (n, (axis, step, _)) in enumerate(zip(shape, self.entries, strict=True))
        )
        return tuple(map(moving.get, range(len(self.shape)))) if is_whole else None


# A node, and what is wanted of it.
_Wanted = tuple[Node, Part]


def is_map(node: Node) -> bool:
    return node.op in OPERATORS or node.op in ("typed", "cast")


def under_views(node: Node) -> Node:
    while node.op == "view":
        (node,) = node.args
    return node


def part(x: Node, taken: Part) -> Node:
    if 0 in taken.shape:
        return _empty(x, taken.shape)
    return pushed_part(x, taken) or _alias("part", x, taken.shape, taken)


def _empty(x: Node, shape: Shape) -> Node:
    return graph.rearranged(x, (None,) * len(shape), shape)


@lru_cache(maxsize=256)
def _alias(op: str, x: Node, shape: Shape, attribute: Part | None = None) -> Node:
    """Returns a view of x as it will be stored. Equal ones are one node, so a kernel reads them once."""
    if under_views(x).op in ("position", "scalar"):  # these lie nowhere, so a map must store them
        x = graph.placed("typed", x, x.shape, None)
    return graph.placed(op, x, shape, attribute)


def pushed_part(x: Node, taken: Part) -> Node | None:
    """Returns the part as computed from parts of x's operands, unless that would copy too many nodes."""
    order = ir.postorder([(x, taken)], lambda wanted: _operands(*wanted))
    if sum(node.op in OPERATORS and bool(_operands(node, each)) for node, each in order) > _MOST_COPIED:
        return None
    made: dict[_Wanted, Node] = {}
    for wanted in order:
        made[wanted] = _rebuilt(*wanted, [made[each] for each in _operands(*wanted)])
    return made[x, taken]


def _operands(node: Node, taken: Part) -> list[_Wanted]:
    """Returns the parts of its operands from which a node's part follows, or none if it is a view of the node."""
    if taken.as_view(node.shape) is not None:
        return []
    rank = len(node.shape)
    if is_map(node):
        whole = Part((), (), (), ())
        return [
            (arg, taken.within(arg.shape, tuple(range(rank - len(arg.shape), rank))) if arg.shape else whole)
            for arg in node.args
        ]
    if node.op == "view":
        (arg,), axes = node.args, {source: axis for axis, source in enumerate(node.attribute)}
        return [(arg, taken.within(arg.shape, tuple(map(axes.get, range(len(arg.shape))))))]
    if node.op == "concat":
        return list(_in_pieces(node, taken))
    moving = [axis for axis in taken.axes if axis is not None]
    if node.op == "reduce" and set(node.attribute.box) <= {None, 1} and len(set(moving)) == len(moving):
        (arg,), box = node.args, node.attribute.box
        shape = [1 if axis is None else taken.shape[axis] for axis in taken.axes]
        shape = [n if side else extent for n, side, extent in zip(shape, box, arg.shape, strict=True)]
        entries = [(own, step or 1, first) for own, (_, step, first) in enumerate(taken.entries)]
        return [(arg, Part.made(tuple(shape), entries))] if 0 not in shape else []
    return []


def _in_pieces(node: Node, taken: Part) -> Iterator[_Wanted]:
    """Yields what a part takes from each piece of a concat, in the part's order."""
    joined: int = node.attribute
    axis, step, first = taken.entries[joined]
    indices = range(first, first + 1) if axis is None else range(first, first + step * taken.shape[axis], step)
    starts = itertools.accumulate((piece.shape[joined] for piece in node.args), initial=0)
    for piece, start in list(zip(node.args, starts, strict=False))[:: -1 if step < 0 else 1]:
        stop = start + piece.shape[joined]
        ends = (start - 1, stop - 1)[::-1] if step < 0 else (start, stop)
        skipped, reached = (min(len(range(first, end, indices.step)), len(indices)) for end in ends)
        if reached > skipped:
            entries = [
                (along, by, at + by * skipped - start * (own == joined) if along == axis else at)
                for own, (along, by, at) in enumerate(taken.entries)
            ]
            shape = tuple(reached - skipped if own == axis else n for own, n in enumerate(taken.shape))
            yield piece, Part.made(shape, entries)


def _rebuilt(node: Node, taken: Part, operands: Sequence[Node]) -> Node:
    shape = taken.shape
    if (axes := taken.as_view(node.shape)) is not None:
        is_same = shape == node.shape and axes == broadcast_axes(shape, len(shape))
        return node if is_same and not (node.reduced and node.reduced.block) else graph.rearranged(node, axes, shape)
    if node.op == "position":
        return _position(node, taken.of(_position_view(node)))
    if node.op == "part":
        inner, own = node.attribute.entries, taken.entries
        entries = [
            (None, 0, first) if axis is None else (own[axis][0], step * own[axis][1], first + step * own[axis][2])
            for axis, step, first in inner
        ]
        return _alias("part", node.args[0], shape, Part.made(shape, entries))
    if not operands:
        return _alias("part", node, shape, taken)
    if node.op == "concat":
        axis = taken.axes[node.attribute]
        return operands[0] if axis is None or len(operands) == 1 else _joined(operands, axis)
    if node.op == "view":
        (x,) = operands
        return x if x.shape == shape else graph.rearranged(x, broadcast_axes(x.shape, len(shape)), shape)
    if node.op == "reduce":
        extents = tuple(1 if side is None else n for side, n in zip(node.attribute.box, operands[0].shape, strict=True))
        along = {axis: own for own, axis in enumerate(taken.axes)}
        reduction = replace(node, args=tuple(operands), shape=extents)
        return graph.rearranged(reduction, tuple(map(along.get, range(len(shape)))), shape)
    return _moved(node, operands, shape)


def _moved(node: Node, operands: Sequence[Node], shape: Shape) -> Node:
    """Returns the same map on other operands."""
    return replace(node, args=tuple(operands), shape=shape, reduced=node.reduced and node.reduced._replace(block=None))


def _position_view(node: Node) -> View:
    return View(None, node.dtype, node.shape, node.attribute.steps, node.attribute.start)


def _position(node: Node, view: View) -> Node:
    return replace(node, shape=view.shape, attribute=Position(view.strides, view.offset))


def is_reshape(node: Node) -> bool:
    """Tells whether a node has its operand's elements in the same order."""
    if node.op != "view":
        return node.op == "reshape"
    (x,) = node.args
    moving = [axis for axis in node.attribute if axis is not None and x.shape[axis] != 1]
    return math.prod(node.shape) == math.prod(x.shape) > 0 and moving == sorted(moving)


def reshape(x: Node, shape: Shape) -> Node:
    """Returns x's elements, in C order, in a shape of the same size."""
    if 0 in shape:
        return _empty(x, shape)
    order = maps_under(x)
    leaves = [under_views(node) for node in order if not is_map(node) and math.prod(node.shape) > 1]
    if len(order) <= _MOST_COPIED and all(node.op in (*STORED, "position") for node in leaves):
        return pushed_reshape(x, shape) or _reshaped(x, shape)
    return _reshaped(x, shape)


def _reshaped(x: Node, shape: Shape) -> Node:
    while is_reshape(x) and x.reduced == x.args[0].reduced:
        (x,) = x.args
    if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        return _alias("reshape", x, shape)
    moving = (axis for axis, n in enumerate(x.shape) if n != 1)
    return x if x.shape == shape else graph.rearranged(x, tuple(None if n == 1 else next(moving) for n in shape))


def maps_under(x: Node) -> list[Node]:
    """Returns x, the maps that it is computed by, and their operands, each after its own."""
    return ir.postorder([x], lambda node: node.args if is_map(node) else ())


def pushed_reshape(x: Node, shape: Shape) -> Node | None:
    """Returns x computed in another shape, unless that merges an axis that an operand has with one that it lacks."""
    made: dict[Node, Node] = {}
    for node in maps_under(x):
        is_position = node.op == "position"
        own = _position_view(node) if is_position else View.dense(None, node.dtype, node.shape)
        if not (view := own.broadcast(x.shape).reshaped(shape)):
            return None
        extents = (
            shape if node.shape == x.shape else tuple(n if s else 1 for n, s in zip(shape, view.strides, strict=True))
        )
        if not node.shape and node is not x:
            made[node] = node
        elif is_position:
            made[node] = _position(node, view.laid_out(extents, view.strides))
        elif is_map(node):
            made[node] = _moved(node, [made[arg] for arg in node.args], extents)
        else:
            made[node] = _reshaped(node, extents)
    return made[x]


def concat(arrays: Sequence[Node], axis: int) -> Node:
    """Joins arrays whose shapes differ on this axis alone. Values that lie in memory in one type stay in it."""
    dtype = arrays[0].dtype
    if all(x.dtype == dtype and (dtype == dtypes.BOOL or graph.is_rounded(x)) for x in arrays):
        pieces = [Node("cast", (x,), dtype, x.shape) for x in arrays]
    else:
        model = graph.typed(*arrays)
        pieces = [replace(model, args=(x,), dtype=graph.common_type(*arrays), shape=x.shape) for x in arrays]
    pieces = [piece for piece in pieces if 0 not in piece.shape]
    if pieces:
        return _joined(pieces, axis)
    shape = arrays[0].shape
    x = arrays[0] if all(x.dtype == dtype for x in arrays) else replace(model, dtype=graph.common_type(*arrays))
    return _empty(x, (*shape[:axis], sum(x.shape[axis] for x in arrays), *shape[axis + 1 :]))


def _joined(pieces: Sequence[Node], axis: int) -> Node:
    """Each piece becomes a map that nothing else uses, as its room is a part of the result's."""
    model = under_views(pieces[0])
    own = [replace(piece) if is_map(piece) else replace(model, args=(piece,), shape=piece.shape) for piece in pieces]
    shape = (*pieces[0].shape[:axis], sum(x.shape[axis] for x in own), *pieces[0].shape[axis + 1 :])
    return Node("concat", tuple(own), model.dtype, shape, axis, by_default=model.by_default)
