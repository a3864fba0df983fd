"""The leaves for an engine that has none of its own. Each step is a fused kernel over the whole batch."""

from tilecli.matrix import blocks, elements
from tilecli.matrix.elements import conjugated, depths
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Cholesky, Inverse, Solve, diagonal_of
from tilecli_kernels import arithmetic, ir
from tilecli_kernels.arithmetic import Number, parts, where
from tilecli_kernels.ir import Value


def _root(pivot: Number) -> list[Number]:
    return [ir.sqrt(parts(pivot)[0])]


def _divided(x: Number, root: Number) -> list[Number]:
    return [arithmetic.div(x, parts(root)[0])]


def _updated(depth: Value, x: Number, left: Number, right: Number) -> list[Number]:
    return [where(depth >= 0, arithmetic.fma(arithmetic.neg(left), conjugated(right), x), x)]


def cholesky(engine: Engine, problem: Cholesky) -> None:
    """Factors a column at a time, and subtracts each from the triangle to its right."""
    device, out = engine.device, problem.out
    elements.load_lower(device, problem.a, out, problem.jitter)
    for k in range(out.shape[-1]):
        at, below = slice(k, k + 1), slice(k + 1, None)
        pivot, column, rest = out[at, at], out[below, at], out[below, below]
        elements.apply(device, _root, [pivot], pivot)
        elements.apply(device, _divided, [column, pivot.broadcast(column.shape)], column)
        outer = [column.broadcast(rest.shape), column.transposed.broadcast(rest.shape)]
        elements.apply(device, _updated, [depths(rest.shape), rest, *outer], rest)
    elements.detect(device, elements.is_not_positive, [diagonal_of(out)], engine.alarm.arm())


def _identity(depth: Value) -> list[Number]:
    return [depth.equals(0).to(ir.F32)]


def invert(engine: Engine, problem: Inverse) -> None:
    """Solves for the identity. The zeros are written last, as an infinity in a would turn them into NaNs."""
    a, out, working, left = problem
    elements.apply(engine.device, _identity, [depths(out.shape)], out)
    x = out.transposed if left else out
    blocks.solve(engine, Solve(a.transposed if left else a, x, x, working))
    elements.copy_lower(engine.device, out, out)
