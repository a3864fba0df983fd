"""Tile arithmetic, axpby, fma and cast."""

from collections.abc import Callable
from typing import Annotated

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import OPERAND, SCALAR, SHAPE
from tilecli.errors import InputError
from tilecli.expressions.broadcasts import along_blocks, along_columns, along_rows, block_of
from tilecli.views import Shape
from tilecli_kernels.dtypes import DType

Operand = Annotated[Node, Takes(OPERAND, "An array or a number.")]


def _common(*operands: Node) -> list[Node]:
    """The operands under the one type that holds them all, so that no pair of them decides a type alone."""
    one_of_each = {(x.dtype, x.weak, x.by_default): x for x in operands}.values()  # there may be thousands
    return [graph.typed(operand, *one_of_each) for operand in operands]


def _chain(op: str, summary: str) -> Callable[..., Node]:
    @operation(replaces="a")
    def chain(
        a: Operand,
        *more: Annotated[Node, Takes(OPERAND, "Further arrays or numbers, taken left to right.")],
        per_row: Annotated[Node | None, Takes(OPERAND, "A last operand with one value for each row.")] = None,
        per_col: Annotated[Node | None, Takes(OPERAND, "A last operand with one value for each column.")] = None,
        per_block: Annotated[Node | None, Takes(OPERAND, "A last operand with one value for each block.")] = None,
        block: Annotated[Shape | None, Takes(SHAPE, "The blocks' rows and columns, like 128x128.")] = None,
        dtype: DType | None = None,
    ) -> Node:
        operands = [a, *more]
        shape = graph.broadcast(*(operand.shape for operand in operands))
        if sum(map(bool, (per_row, per_col, per_block))) > 1:
            raise InputError(
                "--per-row, --per-col and --per-block go one at a time", "combine them with `tilecli eval`"
            )
        if (per_block is None) != (block is None):
            raise InputError("--per-block and --block go together", "for example, --per-block s.npy --block 128x128")
        if per_block and block is not None:
            operands.append(along_blocks(per_block, block_of(block), shape))
        if per_row:
            operands.append(along_rows(per_row, shape))
        if per_col:
            operands.append(along_columns(per_col, shape))
        if len(operands) < 2:
            raise InputError(
                f"`{op}` needs a second operand", "give an array, a number, --per-row, --per-col or --per-block"
            )
        dtype = dtype or graph.common_type(*operands)
        first, *rest = _common(*operands)
        result = graph.typed(first, shape=shape)
        for operand in rest[:-1]:
            result = graph.apply(op, result, operand)
            if op in ("min", "max") and dtype.has_infinity:
                continue  # rounding keeps the order, so a value that is not chosen need not fit
            if dtype.is_integer or dtype.is_storage_only:
                continue  # nothing computes in these types, so only the last step is rounded to one
            result = graph.cast(result, dtype if result.dtype.is_complex else dtype.real)
        return graph.cast(graph.apply(op, result, rest[-1]), dtype)

    chain.__doc__ = f"{summary}\n\nOperands broadcast, and each step is rounded to the result's type."
    return chain


add = _chain("add", "Add arrays and numbers.")
sub = _chain("sub", "Subtract arrays and numbers from the first.")
mul = _chain("mul", "Multiply arrays and numbers, element by element.")
div = _chain("div", "Divide the first operand by the others, element by element.")
minimum = _chain("min", "Take the least of each element. NaN is passed on, and -0 is below +0.")
maximum = _chain("max", "Take the greatest of each element. NaN is passed on, and +0 is above -0.")


@operation(replaces="y")
def axpby(
    x: Operand,
    y: Annotated[Node | None, Takes(OPERAND, "An array or a number; without it, alpha*x.")] = None,
    *,
    alpha: Annotated[complex, Takes(SCALAR, "The factor of X.")] = 1,
    beta: Annotated[complex | None, Takes(SCALAR, "The factor of Y; 1 if Y is given.")] = None,
    mask: Annotated[Node | None, Takes(OPERAND, "Where this array is zero, the result is Y.")] = None,
) -> Node:
    """Compute alpha*x + beta*y.

    A zero beta leaves y's values out, so its NaNs do not spread; its type and shape still count.
    """
    if y is None and (mask or beta):
        raise InputError(f"{'--mask' if mask else 'a beta other than zero'} needs Y", "give Y as the second operand")
    beta = (0 if y is None else 1) if beta is None else beta
    y = y or graph.scalar(0)
    shape = graph.broadcast(x.shape, y.shape, mask.shape if mask else ())
    x, y, a, b = _common(x, y, graph.scalar(alpha), graph.scalar(beta))
    x = graph.typed(x, shape=shape)
    result = graph.like(a * x, y, b) if beta == 0 else a * x + b * y
    return graph.apply("where", mask, result, y) if mask else result


@operation(replaces="c")
def fma(a: Operand, b: Operand, c: Operand) -> Node:
    """Compute the exact a*b + c, rounded once.

    A, B, C and the result may be four different types.
    """
    return graph.apply("fma", a, b, c)


@operation(replaces="x")
def cast(x: Operand, *, dtype: DType | None = None) -> Node:
    """Convert an array to the type that --dtype names, with one rounding."""
    if dtype is None:
        raise InputError("`cast` needs --dtype", "for example, --dtype bf16")
    return graph.cast(x, dtype)
