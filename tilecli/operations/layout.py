"""Triangles and transposes of the last two axes."""

from typing import Annotated

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import INTEGER, OPERAND, SCALAR
from tilecli.operations.broadcasts import require_axes

Matrix = Annotated[Node, Takes(OPERAND, "A matrix, or a batch of them.")]
Diagonal = Annotated[int, Takes(INTEGER, "The last diagonal kept: 0 is the main one, and 1 is above it.", "-k")]
Fill = Annotated[complex | Node, Takes(SCALAR, "The value of the other elements; -inf makes a causal mask.")]


def _triangle(x: Node, k: int, fill: complex | Node, side: int) -> Node:
    require_axes(x.shape, 2, "triangles")
    rows, columns = x.shape[-2:]
    kept = graph.half_plane((rows, columns), (side, -side), side * max(-rows, min(k, columns)))
    return graph.apply("where", kept, x, fill if isinstance(fill, Node) else graph.scalar(fill))


@operation(replaces="x")
def tril(x: Matrix, *, k: Diagonal = 0, fill: Fill = 0) -> Node:
    """Keep the lower triangle."""
    return _triangle(x, k, fill, 1)


@operation(replaces="x")
def triu(x: Matrix, *, k: Diagonal = 0, fill: Fill = 0) -> Node:
    """Keep the upper triangle."""
    return _triangle(x, k, fill, -1)


@operation(replaces="x")
def transpose(x: Matrix) -> Node:
    """Exchange rows and columns."""
    require_axes(x.shape, 2, "rows and columns to exchange")
    rank = len(x.shape)
    return graph.rearranged(x, (*range(rank - 2), rank - 1, rank - 2))
