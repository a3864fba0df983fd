"""Triangles and transposes of the last two axes."""

from typing import Annotated

from tilecli import graph
from tilecli.declaration import Takes, operation
from tilecli.errors import InputError
from tilecli.graph import Node
from tilecli.kinds import INTEGER, OPERAND, SCALAR

Matrix = Annotated[Node, Takes(OPERAND, "A matrix, or a batch of them.")]
Diagonal = Annotated[int, Takes(INTEGER, "The last diagonal kept: 0 is the main one, and 1 is above it.", "-k")]
Fill = Annotated[complex | Node, Takes(SCALAR, "The value of the other elements; -inf makes a causal mask.")]


def _matrix_shape(x: Node) -> tuple[int, int]:
    if len(x.shape) < 2:
        raise InputError(f"an array of shape {x.shape} is not a matrix", "it needs at least two axes")
    return x.shape[-2], x.shape[-1]


def _triangle(x: Node, k: int, fill: complex | Node, side: int) -> Node:
    rows, columns = _matrix_shape(x)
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
    _matrix_shape(x)
    rank = len(x.shape)
    return graph.rearranged(x, (*range(rank - 2), rank - 1, rank - 2))
