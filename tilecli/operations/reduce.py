"""Reductions of rows, columns, blocks and whole arrays."""

from typing import Annotated

from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import OPERAND, choice
from tilecli.expressions.reductions import KINDS, of_lines

_BY = choice("row", "col", rows="row", cols="col", column="col", columns="col")


@operation()
def reduce(
    kind: Annotated[str, Takes(choice(*KINDS, amin="min", amax="max"), "How the values are combined.")],
    x: Annotated[Node, Takes(OPERAND, "An array.")],
    *,
    by: Annotated[str | None, Takes(_BY, "One value for each row, or each column; without it, one in all.")] = None,
) -> Node:
    """Reduce each row, each column or a whole array to one value.

    Sums, products and means of types under 32 bits are f32. The reduced axis is kept, so the result broadcasts back.
    """
    return of_lines(kind, x, by)
