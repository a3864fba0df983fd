"""Triangles and transposes of the last two axes."""

from typing import Annotated

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import INTEGER, OPERAND, SCALAR
from tilecli.expressions import layout

Matrix = Annotated[Node, Takes(OPERAND, "A matrix, or a batch of them.")]
Diagonal = Annotated[int, Takes(INTEGER, "The last diagonal kept: 0 is the main one, and 1 is above it.", "-k")]
Fill = Annotated[complex, Takes(SCALAR, "The value of the other elements; -inf makes a causal mask.")]


@operation(replaces="x")
def tril(x: Matrix, *, k: Diagonal = 0, fill: Fill = 0) -> Node:
    """Keep the lower triangle."""
    return layout.tril(x, k, graph.scalar(fill))


@operation(replaces="x")
def triu(x: Matrix, *, k: Diagonal = 0, fill: Fill = 0) -> Node:
    """Keep the upper triangle."""
    return layout.triu(x, k, graph.scalar(fill))


@operation(replaces="x")
def transpose(x: Matrix) -> Node:
    """Exchange rows and columns."""
    return layout.transpose(x)
