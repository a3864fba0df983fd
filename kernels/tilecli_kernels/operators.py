"""The elementwise operators of the graph: what each computes on one element, and its typing rule."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tilecli_kernels import arithmetic
from tilecli_kernels.arithmetic import Number


class Operator(NamedTuple):
    function: Callable[..., Number]
    # "common" is the operands' promoted type, and "real" that type's real counterpart.
    result: Literal["common", "real", "bool"] = "common"
    takes_complex: bool = False
    # This many leading operands are conditions: they arrive as booleans, and take no part in the type.
    conditions: int = 0


OPERATORS: dict[str, Operator] = {
    "add": Operator(arithmetic.add, takes_complex=True),
    "sub": Operator(arithmetic.sub, takes_complex=True),
    "mul": Operator(arithmetic.mul, takes_complex=True),
    "div": Operator(arithmetic.div, takes_complex=True),
    "min": Operator(arithmetic.minimum),
    "max": Operator(arithmetic.maximum),
    "fma": Operator(arithmetic.fma, takes_complex=True),
    "fma_for_narrowing": Operator(arithmetic.fma_for_narrowing),
    "where": Operator(arithmetic.where, takes_complex=True, conditions=1),
}
