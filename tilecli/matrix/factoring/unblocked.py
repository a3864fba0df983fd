"""The leaves for an engine that has none of its own. Each step is a fused kernel over the whole batch."""

from functools import cache

from tilecli.matrix import blocks, elements
from tilecli.matrix.elements import Function, conjugated, depths, widened
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Cholesky, Inverse, Solve, diagonal_of
from tilecli.views import View
from tilecli_kernels import arithmetic, ir
from tilecli_kernels.arithmetic import Number, from_parts, parts, where
from tilecli_kernels.ir import Type, Value


def is_bad_pivot(x: Number) -> list[Value]:
    """Tests whether an element of a factor's diagonal is NaN or not positive."""
    return [~(parts(x)[0] > 0.0)]


def flag_bad_pivots(engine: Engine, factor: View) -> None:
    """Sets the engine's status flag if the factor's diagonal shows that a pivot was NaN or not positive."""
    elements.detect(engine.device, is_bad_pivot, [diagonal_of(factor)], engine.alarm.arm())


@cache
def _loading(precision: Type) -> Function:
    def loaded(depth: Value, x: Number, jitter: Value) -> list[Number]:
        x = widened(x, precision)
        return [where(depth > 0, x, ir.select(depth.equals(0), parts(x)[0] + jitter, 0.0))]

    return loaded


def load_lower(engine: Engine, problem: Cholesky) -> None:
    """Copies a's lower triangle to out, with zeros above it, and with a real diagonal to which the jitter is added."""
    a, out, working, jitter = problem
    precision = elements.precision_of(working)
    elements.apply(engine.device, _loading(precision), [depths(a.shape), a], out, [jitter], precision)


def _root(pivot: Number) -> list[Number]:
    return [ir.sqrt(parts(pivot)[0])]


def _divided(x: Number, root: Number) -> list[Number]:
    return [from_parts(*(part / parts(root)[0] for part in parts(x)))]


def _updated(depth: Value, x: Number, left: Number, right: Number) -> list[Number]:
    return [where(depth >= 0, arithmetic.fma(from_parts(*(-part for part in parts(left))), conjugated(right), x), x)]


def cholesky(engine: Engine, problem: Cholesky) -> None:
    """Factors a column at a time, and subtracts each from the triangle to its right."""
    device, out = engine.device, problem.out
    load_lower(engine, problem)
    for k in range(out.shape[-1]):
        at, below = slice(k, k + 1), slice(k + 1, None)
        pivot, column, rest = out[at, at], out[below, at], out[below, below]
        elements.apply(device, _root, [pivot], pivot)
        elements.apply(device, _divided, [column, pivot.broadcast(column.shape)], column)
        outer = [column.broadcast(rest.shape), column.transposed.broadcast(rest.shape)]
        elements.apply(device, _updated, [depths(rest.shape), rest, *outer], rest)
    flag_bad_pivots(engine, out)


def _identity(depth: Value) -> list[Number]:
    return [depth.equals(0).to(ir.F32)]


def lower_part(depth: Value, x: Number) -> list[Number]:
    """Keeps an element that lies on or below the diagonal, and gives zero for any other."""
    return [where(depth >= 0, x, parts(x)[0].lift(0.0))]


def invert(engine: Engine, problem: Inverse) -> None:
    """Solves for the identity. The zeros are written last, as an infinity in a would turn them into NaNs."""
    a, out, working, left = problem
    elements.apply(engine.device, _identity, [depths(out.shape)], out)
    x = out.transposed if left else out
    blocks.solve(engine, Solve(a.transposed if left else a, x, x, working))
    elements.apply(engine.device, lower_part, [depths(out.shape), out], out)
