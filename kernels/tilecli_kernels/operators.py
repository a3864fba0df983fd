"""The elementwise operators of the graph: what each computes on one element, and its typing rule."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tilecli_kernels import arithmetic, functions, integers, ir, packing, remainders, search_keys, trigonometry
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
    "exp": Operator(trigonometry.exp, takes_complex=True),
    "exp2": Operator(functions.exp2),
    "log": Operator(functions.log),
    "log2": Operator(functions.log2),
    "tanh": Operator(functions.tanh),
    "sigmoid": Operator(functions.sigmoid),
    "expm1": Operator(functions.expm1),
    "log1p": Operator(functions.log1p),
    "erf": Operator(functions.erf),
    "sin": Operator(trigonometry.sine),
    "cos": Operator(trigonometry.cosine),
    "round": Operator(integers.nearest_whole),
    "floor": Operator(integers.floor),
    "ceil": Operator(integers.ceil),
    "trunc": Operator(integers.trunc),
    "sign": Operator(integers.sign),
    "mod": Operator(remainders.floored_remainder),
    "pair": Operator(arithmetic.from_parts),
    "pack_e2m1": Operator(packing.pack_e2m1),
    "unpack_e2m1_even": Operator(lambda byte: packing.unpack_e2m1(byte, odd=False)),
    "unpack_e2m1_odd": Operator(lambda byte: packing.unpack_e2m1(byte, odd=True)),
    "pack_e8m0": Operator(packing.pack_e8m0),
    "unpack_e8m0": Operator(packing.unpack_e8m0),
    "power_below": Operator(packing.power_below),
    "power_above": Operator(packing.power_above),
    "key_of_least": Operator(lambda x, index: search_keys.key(x, index, of_least=True)),
    "key_of_greatest": Operator(lambda x, index: search_keys.key(x, index, of_least=False)),
    "index_in_key": Operator(search_keys.index_in),
    "lt": Operator(lambda a, b: a < b, "bool"),
    "le": Operator(lambda a, b: a <= b, "bool"),
    "eq": Operator(arithmetic.equal, "bool", takes_complex=True),
    "isnan": Operator(arithmetic.is_nan, "bool", takes_complex=True),
    "isfinite": Operator(arithmetic.is_finite, "bool", takes_complex=True),
    "and": Operator(lambda a, b: a & b, "bool", conditions=2),
    "or": Operator(lambda a, b: a | b, "bool", conditions=2),
    "not": Operator(lambda a: ~a, "bool", conditions=1),
}
