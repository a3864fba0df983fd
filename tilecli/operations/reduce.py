"""Reductions over any axes."""

import math
from typing import Annotated, Any

from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import FLAG, OPERAND, REAL, ParameterType, choice, parse_integer
from tilecli.errors import InputError
from tilecli.expressions.reductions import KINDS, STATISTICS, axes_named, of_lines, over_axes


def _parse_axes(given: Any) -> tuple[int, ...]:
    items = given if isinstance(given, list | tuple) else [item.strip() for item in str(given).split(",")]
    return tuple(map(parse_integer, items))


_KIND = choice(*KINDS, *STATISTICS, amin="min", amax="max")
_AXES = ParameterType("N,...", _parse_axes, {"type": ["integer", "string", "array"]})
_BY = choice("row", "col", rows="row", cols="col", column="col", columns="col")


@operation()
def reduce(
    kind: Annotated[str, Takes(_KIND, "How the values are combined.")],
    x: Annotated[Node, Takes(OPERAND, "An array.")],
    *,
    axis: Annotated[tuple[int, ...] | None, Takes(_AXES, "The axes to reduce, such as 0 or 0,2 or -1.")] = None,
    keepdims: Annotated[bool, Takes(FLAG, "Keep the reduced axes, with extent 1.")] = False,
    by: Annotated[str | None, Takes(_BY, "One value for each row or each column, with that axis kept.")] = None,
    ddof: Annotated[
        float | None, Takes(REAL, "var and std divide by the count less this, which is 0 by default.")
    ] = None,
) -> Node:
    """Reduce some axes of an array, or all of it, to one value.

    Sums, products and statistics of types under 32 bits are f32. argmin and argmax give the first of equals, as int64.
    """
    if by and axis is not None:
        raise InputError("--by and --axis both name the axes to reduce", "give one of them")
    if ddof is not None and kind not in ("var", "std"):
        raise InputError(f"`{kind}` has no degrees of freedom", "only var and std take it", "--ddof")
    if not math.isfinite(ddof or 0):
        raise InputError("it must be a finite number", "1 gives the unbiased estimate", "--ddof")
    if by:
        return of_lines(kind, x, by, ddof or 0)
    return over_axes(kind, x, None if axis is None else axes_named(axis, x.shape), keepdims=keepdims, ddof=ddof or 0)
