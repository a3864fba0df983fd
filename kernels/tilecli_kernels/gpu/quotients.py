"""Exact division by a value that many elements share, in half the instructions of a GPU's own.

With the divisor's reciprocal rounded to nearest, one product and two fused corrections give the correctly rounded
quotient (Markstein, 1990), unless something underflows or overflows. An element for which it might raises a doubt.
"""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from tilecli_kernels import ir
from tilecli_kernels.ir import Value, fma


class Shortcut(NamedTuple):
    roots: list[Value]
    # Where this is true, the original roots must be computed instead.
    doubt: Value
    # Quicker to tell, and true for a zero as well.
    suspicion: Value
    # What it needs beside them, computed from the divisors alone.
    steady: list[Value]


def shortcut(roots: Sequence[Value], steady: Collection[Value], known: Collection[Value]) -> Shortcut | None:
    """The roots with their divisions by steady values replaced, if there are any above the known values."""
    replaced, doubts, suspicions, extra = dict[Value, Value](), list[Value](), list[Value](), list[Value]()
    for value in ir.postorder(roots, lambda each: () if each in steady or each in known else each.args):
        if value in steady or value in known:
            replaced[value] = value
        elif value.op == "div" and value.type == ir.F32 and value.args[1] in steady:
            top, bottom = replaced[value.args[0]], value.args[1]
            reciprocal = 1.0 / bottom
            # A negative divisor would lose the sign of a zero. Below `least`, the remainder could be inexact.
            unusual = ~((bottom >= 2.0**-100) & (bottom <= 2.0**100))
            least = ir.select(unusual, math.nan, ir.at_least(reciprocal * 2.0**-100, 2.0**-124))
            estimate = top * reciprocal
            replaced[value] = fma(-fma(bottom, estimate, -top), reciprocal, estimate)
            suspicions.append(~(abs(replaced[value]) >= least))
            doubts.append(unusual | (top.differs(0.0) & suspicions[-1]))
            extra += [reciprocal, unusual, least]
        else:
            replaced[value] = ir.node(value.op, value.type, tuple(replaced[arg] for arg in value.args), value.attribute)
    if not doubts:
        return None
    return Shortcut([replaced[root] for root in roots], reduce(or_, doubts), reduce(or_, suspicions), extra)
