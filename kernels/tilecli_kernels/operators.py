"""The elementwise operators of the graph: what each computes on one element, and its typing rule."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tilecli_kernels import arithmetic, functions, ir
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
    "neg": Operator(arithmetic.neg, takes_complex=True),
    "conj": Operator(arithmetic.conj, takes_complex=True),
    "abs": Operator(arithmetic.magnitude, "real", takes_complex=True),
    "real": Operator(lambda x: arithmetic.as_complex(x).real, "real", takes_complex=True),
    "imag": Operator(lambda x: arithmetic.as_complex(x).imag, "real", takes_complex=True),
    "sqrt": Operator(ir.sqrt),
    "rsqrt": Operator(functions.rsqrt),
    "exp": Operator(functions.exp),
    "exp2": Operator(functions.exp2),
    "log": Operator(functions.log),
    "log2": Operator(functions.log2),
    "tanh": Operator(functions.tanh),
    "sigmoid": Operator(functions.sigmoid),
    "lt": Operator(lambda a, b: a < b, "bool"),
    "le": Operator(lambda a, b: a <= b, "bool"),
    "eq": Operator(arithmetic.equal, "bool", takes_complex=True),
    "isnan": Operator(arithmetic.is_nan, "bool", takes_complex=True),
    "isfinite": Operator(arithmetic.is_finite, "bool", takes_complex=True),
    "and": Operator(lambda a, b: a & b, "bool", conditions=2),
    "or": Operator(lambda a, b: a | b, "bool", conditions=2),
    "not": Operator(lambda a: ~a, "bool", conditions=1),
}
