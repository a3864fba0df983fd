"""The graphs of triangles and transposes of the last two axes."""

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.expressions.broadcasts import require_axes


def _triangle(x: Node, k: int, fill: Node, side: int) -> Node:
    require_axes(x.shape, 2, "triangles")
    rows, columns = x.shape[-2:]
    inside = graph.half_plane((rows, columns), (side, -side), side * max(-rows, min(k, columns)))
    return graph.apply("where", inside, x, fill)


def tril(x: Node, k: int, fill: Node) -> Node:
    return _triangle(x, k, fill, 1)


def triu(x: Node, k: int, fill: Node) -> Node:
    return _triangle(x, k, fill, -1)


def transpose(x: Node) -> Node:
    require_axes(x.shape, 2, "rows and columns to exchange")
    rank = len(x.shape)
    return graph.rearranged(x, (*range(rank - 2), rank - 1, rank - 2))
