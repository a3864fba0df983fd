"""A result that ends in a reshape or a concat is computed in the pieces' own shapes, straight into its own room."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilecli.compiler import layouts
from tilecli.compiler.fusion import Placed
from tilecli.compiler.graph import Node, Within
from tilecli.compiler.layouts import Part
from tilecli.compiler.overflow import Overflows
from tilecli.compiler.steps import Scalars, Stored, view_of
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.kernel import Kernel, Port, input_element

# Joins on different axes multiply the number of pieces. Deeper ones are stored.
_MOST_LEVELS = 3


def assembled(root: Node) -> Node:
    """Returns the root, or an equal tree of `join` nodes whose leaves are roots of their own."""
    if not any(node.op in ("reshape", "concat", "view") for node in layouts.maps_under(root)):
        return root

    def build(node: Node, place: View, levels: int) -> Node:
        for pieces in (_reshaped(node, place), _split(node)) if levels and node.shape else ():
            if pieces:
                join = Node("join", (), root.dtype, node.shape, tuple(taken for _, taken in pieces))
                rooms = [taken.of(place) if taken else place.reshaped(x.shape) for x, taken in pieces]
                args = (build(x, room, levels - 1) for (x, _), room in zip(pieces, rooms, strict=True) if room)
                return replace(join, args=tuple(args))
        return node if node is root else replace(node, attribute=Within(root, place.strides, place.offset))

    return build(root, View.dense(None, root.dtype, root.shape), _MOST_LEVELS)


def _reshaped(root: Node, place: View) -> list[tuple[Node, Part | None]]:
    """Returns the root in the shape that a computed value had before it was reshaped, or lost its reduced axes."""
    for node in layouts.maps_under(root):
        if node.shape == root.shape and layouts.is_reshape(node) and node.args[0].op not in layouts.STORED:
            shape = node.args[0].shape
            if (node.op == "reshape" or len(shape) > len(root.shape)) and place.reshaped(shape):
                pushed = layouts.pushed_reshape(root, shape)
                if pushed and _reshapes(pushed) < _reshapes(root):
                    return [(pushed, None)]
    return []


def _reshapes(root: Node) -> int:
    """Counts the reshapes of computed values among a map's operands."""
    found = filter(layouts.is_reshape, layouts.maps_under(root))
    return sum(node.args[0].op not in layouts.STORED for node in found)


def _split(root: Node) -> list[tuple[Node, Part | None]]:
    """Returns the root's part over each piece of a concat among its operands, so that the concat is never stored."""
    nodes = layouts.maps_under(root)
    join = next((node for node in nodes if node.op == "concat" and len(node.args) > 1), None)
    if not join or any(layouts.under_views(node).op in ("reduce", "spread") and node.shape for node in nodes):
        return []
    axis = join.attribute + len(root.shape) - len(join.shape)
    counts = [piece.shape[join.attribute] for piece in join.args]
    starts = itertools.accumulate(counts, initial=0)
    runs = [Part.along(root.shape, axis, start, count) for start, count in zip(starts, counts, strict=False)]
    pieces = [(piece, taken) for taken in runs if (piece := layouts.pushed_part(root, taken))]
    return [*pieces] if len(pieces) == len(runs) and 0 not in root.shape else []


def leaves(roots: Sequence[Node]) -> list[Node]:
    """Returns the roots that assembled results are made of."""
    nodes = ir.postorder(roots, lambda node: node.args if node.op == "join" else ())
    return [node for node in nodes if node.op != "join"]


class ViewStep(NamedTuple):
    """A part or a reshape of a stored node. It moves no data, unless no strides can describe the reshape."""

    nodes: tuple[Node, ...]
    reads: tuple[Placed, ...]

    def view(self, stored: Stored) -> View | None:
        (node,), source = self.nodes, self._operand(stored)
        return node.attribute.of(source) if node.op == "part" else source.reshaped(node.shape)

    def copy(self, executor: Executor, stored: Stored) -> View:
        source = self._operand(stored)
        room = replace(executor.temporary(source.dtype, source.shape, [source]), swapped=source.swapped)
        _copy_bits(executor, source, room)
        return replace(
            View.dense(room.memory, room.dtype, self.nodes[0].shape), offset=room.offset, swapped=room.swapped
        )

    def _operand(self, stored: Stored) -> View:
        return view_of(self.reads[0], stored, self.nodes[0].args[0].shape)


class JoinStep(NamedTuple):
    """A node whose pieces earlier steps have written into its room. Only a piece that had no place there is copied."""

    nodes: tuple[Node, ...]
    reads: tuple[Placed, ...]
    # Where each piece lies, or None if it is the whole node in another shape.
    places: tuple[Part | None, ...]

    def room_of(self, index: int, whole: View) -> View | None:
        taken = self.places[index]
        return (taken.of(whole) if taken else whole).reshaped(self.reads[index].node.shape)

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        whole = stored[self.nodes[0]]
        for placed, taken in zip(self.reads, self.places, strict=True):
            if (piece := stored[placed.node]).memory is not whole.memory:
                target = taken.of(whole) if taken else whole
                _copy_bits(executor, piece.reshaped(target.shape) or piece, target)


def places_in(node: Node) -> tuple[Part | None, ...]:
    """Returns where each piece of a `concat` or a `join` lies in it."""
    if node.op == "join":
        return tuple(node.attribute)
    counts = [piece.shape[node.attribute] for piece in node.args]
    starts = itertools.accumulate(counts, initial=0)
    return tuple(Part.along(node.shape, node.attribute, *run) for run in zip(starts, counts, strict=False))


def _copy_bits(executor: Executor, source: View, target: View) -> None:
    """Copies elements of any type and byte order as unsigned integers."""
    word = dtypes.BY_NAME[f"uint{8 * min(source.dtype.size, 8)}"]
    count, port = source.dtype.size // word.size, Port(word)

    def words(view: View) -> View:
        strides = (*(stride * count for stride in view.strides), 1)
        return View(view.memory, word, (*view.shape, count), strides, view.offset * count)

    executor.run(Kernel((port,), (port,), (), (parts(input_element(0, port)),)), [words(source)], [words(target)])
