"""The graphs of reductions over rows, columns, blocks and whole arrays."""

import math
from dataclasses import replace
from typing import Any

from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Reduction
from tilecli.expressions.broadcasts import require_axes
from tilecli_kernels import dtypes

KINDS = ("sum", "prod", "mean", "min", "max", "absmax")


def _reduced(kind: str, x: Node, box: tuple[int | None, ...]) -> Node:
    """Returns the reduction of each box. For a mean that is the sum, which the caller divides."""
    combining: Any = {"mean": "sum", "absmax": "max"}.get(kind, kind)
    return graph.reduce(graph.apply("abs", x) if kind == "absmax" else x, Reduction(combining, box))


def of_lines(kind: str, x: Node, by: str | None) -> Node:
    """The result is (..., M, 1) by row, (..., 1, N) by column, and otherwise 0-d. A vector is one row."""
    rank = len(x.shape)
    axes = range(rank) if by is None else [rank - 1 if by == "row" else rank - 2]
    if by:
        require_axes(x.shape, rank - axes[0], "rows" if by == "row" else "columns to reduce")
    result = _reduced(kind, x, tuple(None if axis in axes else 1 for axis in range(rank)))
    if by is None:
        result = graph.rearranged(result, ())
    count = math.prod(x.shape[axis] for axis in axes)
    return graph.apply("div", result, graph.scalar(count)) if kind == "mean" else result


def of_blocks(kind: str, x: Node, block: tuple[int, int]) -> Node:
    """The result has one value for each block. The blocks at the edges may be short."""
    require_axes(x.shape, 2, "blocks")
    result = _reduced(kind, x, (*(1,) * (len(x.shape) - 2), *block))
    result = replace(result, reduced=result.reduced and result.reduced._replace(block=block))
    if kind != "mean":
        return result

    def side(axis: int) -> Node:
        extent, full = x.shape[axis - 2], graph.scalar(block[axis])
        if extent % block[axis] == 0:
            return full
        shape = tuple(count if n == axis else 1 for n, count in enumerate(result.shape[-2:]))
        left = graph.position(shape, tuple(-block[axis] * (n == axis) for n in range(2)), extent)
        return graph.apply("min", replace(left, dtype=dtypes.F32), full)

    return graph.apply("div", result, side(0) * side(1))
