"""Exact division by a value that many elements share, in half the instructions of a GPU's own.

With the divisor's reciprocal rounded to nearest, one product and two fused corrections give the correctly rounded
quotient (Markstein, 1990), unless something underflows or overflows. Where that might happen, the plain one is used.
"""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from tilecli_kernels import ir
from tilecli_kernels.ir import Value, fma


class FastDivision(NamedTuple):
    """The fast forms of some divisions, and the tests that say where they may be wrong."""

    quotients: dict[Value, Value]
    # Where this is true, the divisions themselves must be computed instead.
    is_unsafe: Value
    # This test is quicker, and is true for a zero as well.
    may_be_unsafe: Value
    # The other values that the fast path needs, computed from the divisors alone.
    uniform: list[Value]


def fast_division(roots: Sequence[Value], uniform: Collection[Value], known: Collection[Value]) -> FastDivision | None:
    """Finds each division by a value that a row shares, or returns None if the roots have none."""
    replaced, exact_tests, quick_tests, extra = dict[Value, Value](), list[Value](), list[Value](), list[Value]()
    quotients: dict[Value, Value] = {}
    for value in ir.postorder(roots, lambda each: () if each in uniform or each in known else each.args):
        if value in uniform or value in known:
            replaced[value] = value
        elif value.op == "div" and value.type == ir.F32 and value.args[1] in uniform:
            top, bottom = replaced[value.args[0]], value.args[1]
            reciprocal = 1.0 / bottom
            # A negative divisor would lose the sign of a zero. Below `least`, the remainder could be inexact.
            unusual = ~((bottom >= 2.0**-100) & (bottom <= 2.0**100))
            least = ir.select(unusual, math.nan, ir.at_least(reciprocal * 2.0**-100, 2.0**-124))
            estimate = top * reciprocal
            replaced[value] = quotients[value] = fma(-fma(bottom, estimate, -top), reciprocal, estimate)
            quick_tests.append(~(abs(replaced[value]) >= least))
            # If it shared the quick test's comparison, the compiler would save each element's outcome for it.
            exact_tests.append(unusual | (top.differs(0.0) & ~(abs(replaced[value]) > least)))
            extra += [reciprocal, unusual, least]
        else:
            replaced[value] = ir.node(value.op, value.type, tuple(replaced[arg] for arg in value.args), value.attribute)
    if not exact_tests:
        return None
    return FastDivision(quotients, reduce(or_, exact_tests), reduce(or_, quick_tests), extra)
