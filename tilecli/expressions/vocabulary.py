"""The functions of expressions, each a composition of graph nodes."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal, NamedTuple

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Position
from tilecli.errors import InputError
from tilecli.expressions import axes, broadcasts, layout
from tilecli.expressions.reductions import KINDS, of_blocks, of_lines
from tilecli.views import Shape
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType

MOST_EXPONENT = 64
_ZERO, _ONE = graph.scalar(0), graph.scalar(1)
_HALF, _ROOT_OF_HALF = graph.scalar(0.5), graph.scalar(math.sqrt(0.5))
_ON_NUMBERS: dict[str, Callable[..., complex]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "mod")},
    "div": operator.truediv,
    "sqrt": math.sqrt,
}


class Function(NamedTuple):
    build: Callable[..., Node]
    # "elements": it works element by element. "arrays": it needs whole operands. "frame": it first takes the shape of
    # what it is combined with. "axes": it needs whole operands, and takes its options as Python's own values.
    works_on: Literal["elements", "arrays", "frame", "axes"] = "elements"


def number_of(x: Node) -> complex | None:
    """Returns the value of a node that is plain arithmetic on numbers, and otherwise None."""
    if x.shape or not x.weak:
        return None
    values: dict[Node, complex] = {}
    try:
        for node in ir.in_order([x]):
            is_given, args = node.op == "scalar", map(values.get, node.args)
            values[node] = slots.pinned(node.attribute) if is_given else _ON_NUMBERS[node.op](*args)
    except (KeyError, ArithmeticError, ValueError, TypeError):
        return None
    return values[x]


def _integer(x: Node) -> int | None:
    number = number_of(x)
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) <= 2**53 else None


def whole(x: Node, name: str) -> int:
    if (number := _integer(x)) is None:
        raise InputError(f"{name} must be a whole number")
    return number


def _block(r: Node, c: Node) -> tuple[int, int]:
    return broadcasts.block_of((whole(r, "a block's side"), whole(c, "a block's side")))


def _offset(a: Node, b: Node, sign: int) -> Node | None:
    """Returns a + sign*b as one position, if each is an index or a whole number. A kernel keeps that in integers."""
    indices = [x for x in (a, b) if x.op == "position" and x.dtype != dtypes.BOOL]
    if not indices or any(x not in indices and _integer(x) is None for x in (a, b)):
        return None
    shape = graph.broadcast(a.shape, b.shape)
    if any(len(x.shape) != len(shape) for x in indices):
        return None
    first, second = (x.attribute if x in indices else Position((0,) * len(shape), _integer(x) or 0) for x in (a, b))
    steps = tuple(p + sign * q for p, q in zip(first.steps, second.steps, strict=True))
    start = first.start + sign * second.start
    return graph.position(shape, steps, start) if max(map(abs, steps)) < 1 << 10 and abs(start) <= 2**53 else None


def add(a: Node, b: Node) -> Node:
    return _offset(a, b, 1) or a + b


def subtract(a: Node, b: Node) -> Node:
    return _offset(a, b, -1) or graph.apply("sub", a, b)


def negate(x: Node) -> Node:
    return graph.scalar(-x.attribute) if x.op == "scalar" else graph.apply("neg", x)


def ordered(op: str, a: Node, b: Node) -> Node:
    """Compares a with b, where `op` is lt or le. A comparison of indices stays in integers."""
    if a.dtype.is_complex or b.dtype.is_complex:
        raise InputError("complex numbers have no order", "compare abs(...) or real(...)")
    if gap := _offset(b, a, -1):
        return graph.half_plane(gap.shape, gap.attribute.steps, gap.attribute.start - (op == "lt"))
    return graph.apply(op, a, b)


def equal(a: Node, b: Node) -> Node:
    if _offset(a, b, -1):
        return graph.apply("and", ordered("le", a, b), ordered("le", b, a))
    return graph.apply("eq", a, b)


def _is_integer_array(x: Node) -> bool:
    """Tells whether x is computed from integer arrays and conditions alone, so that NumPy would take its bits."""
    under = ir.postorder([x], lambda node: () if node.op == "cast" and node.asked else graph.values_of(node, x))
    kinds = {node.dtype.kind for node in under if node.op in ("input", "cast")}
    return x.dtype != dtypes.BOOL and not x.weak and not kinds & {"float", "complex"}


def logical(op: str, *conditions: Node) -> Node:
    if any(map(_is_integer_array, conditions)):
        hint = "compare with zero, and put each comparison in brackets: (x != 0) | (y != 0)"
        raise InputError("& | and ~ take conditions, and do not work on the bits of integers", hint)
    if any(x.weak for x in conditions):
        raise InputError("& | and ~ take conditions, not numbers", "put comparisons in brackets: (x > 0) & (y < 1)")
    return graph.apply(op, *conditions)


def power(x: Node, n: Node) -> Node:
    """Squares repeatedly, and takes a negative power as one over the positive one. 2**-100 just spells a number."""
    count = _integer(n)
    if count is not None and x.op == "scalar" and x.attribute and (x.whole or abs(count) > MOST_EXPONENT):
        try:
            if value := slots.pinned(x.attribute) ** count:
                return graph.scalar(value)
        except OverflowError:
            pass
        raise InputError("this power is out of range, even in f64")
    if count is None or abs(count) > MOST_EXPONENT:
        message = f"the exponent must be a whole number from -{MOST_EXPONENT} to {MOST_EXPONENT}"
        raise InputError(message, "use sqrt, rsqrt or exp2, or exp(y * log(x))")
    if count == 0:
        return _ONE if x.weak else graph.like(_ONE, x)
    result = x
    for bit in f"{abs(count):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return graph.apply("div", _ONE, result) if count < 0 else result


def row(frame: Shape) -> Node:
    if len(frame) < 2:
        raise InputError(f"an array of shape {frame} has no rows", "`col` is the index along the last axis")
    return graph.position((frame[-2], 1), (1, 0))


def col(frame: Shape) -> Node:
    if not frame:
        raise InputError("there is no array whose columns this could count", "give one as NAME=FILE")
    return graph.position((1, frame[-1]), (0, 1)) if len(frame) > 1 else graph.position(frame, (1,))


def _per_line(along: Callable[[Node, Shape], Node], axis: int) -> Function:
    def per_line(frame: Shape, v: Node) -> Node:
        """Where nothing else has that axis, as in an outer product, the vector's own length counts."""
        shape = [*(1,) * (-axis - len(frame)), *frame] if frame else [1, 1]
        if shape[axis] == 1 and v.shape:
            shape[axis] = v.shape[-2] if len(v.shape) > 1 and v.shape[-1] == 1 else v.shape[-1]
        return along(v, tuple(shape))

    return Function(per_line, "frame")


def _per_block(frame: Shape, s: Node, r: Node, c: Node) -> Node:
    block = _block(r, c)
    if not frame and len(s.shape) > 1:
        frame = s.reduced.shape if s.reduced else (*s.shape[:-2], s.shape[-2] * block[0], s.shape[-1] * block[1])
    return broadcasts.along_blocks(s, block, frame)


def _triangle(keep: Callable[..., Node]) -> Function:
    return Function(lambda x, k=_ZERO, fill=_ZERO: keep(x, k=whole(k, "k"), fill=fill), "arrays")


def _cast(dtype: DType) -> Function:
    # A matrix routine first rounds to its own type.
    return Function(lambda x: graph.cast(graph.typed(x) if x.op == "routine" else x, dtype, asked=True))


def _unary(op: str) -> Function:
    return Function(lambda x: graph.apply(op, x))


def _real(x: Node, function: str) -> Node:
    if x.dtype.is_complex:
        raise InputError(f"`{function}` does not take complex operands", "take abs(...) or real(...)")
    return x


def _gelu(x: Node) -> Node:
    """Builds PyTorch's default form, with erf."""
    return _real(x, "gelu") * _HALF * (_ONE + graph.apply("erf", x * _ROOT_OF_HALF))


def _extreme(op: str) -> Function:
    return Function(lambda a, b, *more: reduce(partial(graph.apply, op), [a, b, *more]))


def _reductions(kind: str) -> dict[str, Function]:
    return {
        f"row_{kind}": Function(lambda x: of_lines(kind, x, "row"), "arrays"),
        f"col_{kind}": Function(lambda x: of_lines(kind, x, "col"), "arrays"),
        f"block_{kind}": Function(lambda x, r, c: of_blocks(kind, x, _block(r, c)), "arrays"),
    }


FUNCTIONS: dict[str, Function] = {
    **{op: _unary(op) for op in ("abs", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "tanh", "sigmoid")},
    **{op: _unary(op) for op in ("conj", "real", "imag", "isnan", "isfinite")},
    **{op: _unary(op) for op in ("expm1", "log1p", "erf", "sin", "cos", "round", "floor", "ceil", "trunc", "sign")},
    "gelu": Function(_gelu),
    "silu": Function(lambda x: _real(x, "silu") * graph.apply("sigmoid", x)),
    "fma": Function(lambda a, b, c: graph.apply("fma", a, b, c)),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "clip": Function(lambda x, low, high: graph.apply("min", graph.apply("max", x, low), high)),
    "relu": Function(lambda x: graph.apply("max", x, _ZERO)),
    "where": Function(lambda condition, a, b: graph.apply("where", condition, a, b)),
    "per_row": _per_line(broadcasts.along_rows, -2),
    "per_col": _per_line(broadcasts.along_columns, -1),
    "per_block": Function(_per_block, "frame"),
    "tril": _triangle(layout.tril),
    "triu": _triangle(layout.triu),
    "transpose": Function(layout.transpose, "arrays"),
    **{name: function for kind in KINDS for name, function in _reductions(kind).items()},
    **{name: Function(build, "axes") for name, build in axes.FUNCTIONS.items()},
    **{dtype.name: _cast(dtype) for dtype in dtypes.RESULTS},
}
