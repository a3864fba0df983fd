"""The graphs of reductions over axes and over blocks."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Reduction
from tilecli.errors import InputError
from tilecli.expressions.broadcasts import require_axes
from tilecli.views import Shape
from tilecli_kernels import dtypes

KINDS = ("sum", "prod", "mean", "min", "max", "absmax")
# These are over whole axes only.
STATISTICS = ("var", "std", "norm", "argmin", "argmax")


def _reduced(kind: str, x: Node, box: tuple[int | None, ...]) -> Node:
    """Returns the reduction of each box. For a mean that is the sum, which the caller divides."""
    combining: Any = {"mean": "sum", "absmax": "max"}.get(kind, kind)
    return graph.reduce(graph.apply("abs", x) if kind == "absmax" else x, Reduction(combining, box))


def axes_named(given: Sequence[int], shape: Shape) -> tuple[int, ...]:
    """Returns the axes that these numbers stand for. A negative one counts from the last."""
    rank = len(shape)
    for axis in given:
        if not -rank <= axis < rank:
            hint = f"its axes are 0 to {rank - 1}, or -{rank} to -1" if rank else "it has none"
            raise InputError(f"an array of shape {shape} has no axis {axis}", hint)
    axes = tuple(axis % rank for axis in given)
    if len(set(axes)) < len(axes):
        raise InputError(f"the axes {tuple(given)} name one axis twice", "name each once")
    return axes


def over_axes(kind: str, x: Node, axes: Collection[int] | None, *, keepdims: bool, ddof: float = 0) -> Node:
    """Reduces these axes, or all if there are none named."""
    box = tuple(None if axes is None or axis in axes else 1 for axis in range(len(x.shape)))
    if kind in STATISTICS:
        from tilecli.expressions import statistics

        if kind in ("var", "std"):
            result = statistics.variance(x, box, ddof, root=kind == "std")
        elif kind == "norm":
            result = statistics.norm(x, box)
        else:
            result = statistics.place_of_extreme(x, box, least=kind == "argmin")
    else:
        result = _reduced(kind, x, box)
    if not keepdims:
        result = graph.rearranged(result, tuple(axis for axis, side in enumerate(box) if side))
    count = math.prod(extent for extent, side in zip(x.shape, box, strict=True) if side is None)
    return graph.apply("div", result, graph.scalar(count)) if kind == "mean" else result


def of_lines(kind: str, x: Node, by: str, ddof: float = 0) -> Node:
    """The result is (..., M, 1) by row, and (..., 1, N) by column. A vector is one row."""
    from_last = 1 if by == "row" else 2
    require_axes(x.shape, from_last, "rows" if by == "row" else "columns to reduce")
    return over_axes(kind, x, [len(x.shape) - from_last], keepdims=True, ddof=ddof)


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
