"""Parts, reshapes and joins in the reference: views of known arrays, and stored spans of the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilecli.compiler.graph import Node
from tilecli.reference.reducer import Held
from tilecli.reference.spans import Number
from tilecli.reference.workspace import Workspace, write
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, View
from tilecli_kernels import dtypes

OPS = ("part", "reshape", "concat")


class Piece(NamedTuple):
    """How to evaluate one of a node's operands, and the extents of the boxes to do it in."""

    evaluate: Callable[[Box], Number]
    extents: Shape


def view_of(node: Node, operand: View) -> View | None:
    """Returns a node as a view of its operand's array, if it is one."""
    if node.op == "view":
        return operand.rearranged(node.attribute, node.shape)
    if node.op == "part":
        return node.attribute.of(operand)  # type: ignore[no-any-return]
    return operand.reshaped(node.shape) if node.op == "reshape" else None


def stored(workspace: Workspace, node: Node, pieces: Sequence[Piece]) -> list[Held]:
    """Evaluates a node's operands into arrays in C order, and returns the node's views of those."""
    shape = node.shape if node.op == "concat" else node.args[0].shape
    dtype = node.dtype if not node.dtype.is_inexact else dtypes.F64
    rooms = [
        [workspace.temporary(each, shape) for each in (dtype, dtype, dtypes.BOOL)] for _ in range(node.dtype.parts)
    ]
    inexact, start = set[int](), 0
    for arg, piece in zip(node.args, pieces, strict=True):
        corner = [start * (node.op == "concat" and axis == node.attribute) for axis in range(len(shape))]

        def fill(box: Box, piece: Piece = piece, corner: list[int] = corner) -> None:
            target = tuple(slice(span.start + by, span.stop + by) for span, by in zip(box, corner, strict=True))
            for number, (span, views) in enumerate(zip(piece.evaluate(box), rooms, strict=True)):
                inexact.update(() if span.is_exact else [number])
                for view, values in zip(views, span, strict=True):
                    write(view[target], np.asarray(values))

        workspace.each_box(arg.shape, piece.extents, fill)
        start += arg.shape[node.attribute] if node.op == "concat" else 0
    views = [[view_of(node, room) or room for room in part] for part in rooms]
    return [Held((low, high), nan) if n in inexact else Held((low,), None) for n, (low, high, nan) in enumerate(views)]
