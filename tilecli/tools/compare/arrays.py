"""Compares two arrays under the rule that the options choose."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from tilecli.declaration.parameter_types import Named
from tilecli.errors import CheckError
from tilecli.host import HostBuffer
from tilecli.reports.records import Record
from tilecli.reports.text import counted
from tilecli.tools.compare.comparison import Comparison, Rule
from tilecli.tools.scanning import Scanner
from tilecli.views import View
from tilecli_kernels import dtypes

# The limits of CUTLASS's BLAS 3 tests on the relative Frobenius error, by GOT's type.
_BLAS3_LIMITS = {dtypes.F64: 1e-15, dtypes.C128: 1e-14}
_BLAS3_OTHERWISE = 1e-7


class LongInteger(float):
    """A whole number that f64 would round keeps its digits in `exact`. As a float, it passes for any other number."""

    exact: int
    # Whether it was written as a float is printed, which is then what it means beside floating-point values.
    spells_float: bool

    def __repr__(self) -> str:
        return super().__repr__() if self.spells_float else str(self.exact)


def rule_for(dtype: dtypes.DType, given: Mapping[str, Any]) -> Rule:
    """The rule depends on the options that are `given`, and on GOT's type."""
    return _rule(dtype, given)._replace(allows_overflow=given["allow_overflow"])


def _rule(dtype: dtypes.DType, given: Mapping[str, Any]) -> Rule:
    if given["ulp"] is not None:
        return Rule("ulp", f"within {given['ulp']:,} ULP", given["ulp"])
    if given["norm"] is not None:
        return Rule("norm", f"relative Frobenius error of at most {given['norm']:g}", norm=given["norm"])
    if given["preset"]:
        limit = _BLAS3_LIMITS.get(dtype, _BLAS3_OTHERWISE)
        rule = Rule("norm", f"relative Frobenius error under {limit:g}", norm=math.nextafter(limit, 0))
        if dtype.is_narrow:  # its own rounding is far beyond the limit
            description = f"{rule.description} against WANT rounded to {dtype.name}"
            return rule._replace(criterion="rounded norm", description=description)
        return rule
    if given["atol"] is None and given["rtol"] is None:
        return Rule("equal", "equal values")
    atol, rtol = given["atol"] or 0.0, given["rtol"] or 0.0
    return Rule("tolerance", f"within {atol:g} + {rtol:g} * |want|", atol, rtol)


def filled(number: complex, beside: View | None) -> View:
    """A number stands for every element of the array beside it."""
    memory, shape = HostBuffer.allocate(16), beside.shape if beside else ()
    if isinstance(number, LongInteger) and not (number.spells_float and beside and beside.dtype.is_inexact):
        dtype = dtypes.I64 if number.exact < 1 << 63 else dtypes.U64
        struct.pack_into("=Q", memory.window(0, 16), 0, number.exact % (1 << 64))
    else:
        dtype = dtypes.C128 if isinstance(number, complex) else dtypes.F64
        struct.pack_into("=dd", memory.window(0, 16), 0, number.real, number.imag)
    return View(memory, dtype, shape, (0,) * len(shape))


def failure_of(rule: Rule, details: Mapping[str, Any]) -> str | None:
    """The text says why the arrays fail the rule. There is none if they pass."""
    if details["failures"]:
        what = f"are not {rule.description}"
        if rule.criterion == "equal":
            what = "differ"
        elif rule.criterion in ("norm", "rounded norm"):
            what = "differ in an infinity or NaN"
        text = f"{details['failures']:,} of {counted(details['elements'], 'element')} {what}"
        for worst in details.get("worst", [])[:1]:
            text += f"; the worst, at {worst['index']}, is {worst['got']} for {worst['want']}"
        return text
    error, against = details["frobenius"], ""
    if rule.criterion == "rounded norm":
        error, against = details["frobenius_rounded"], " against WANT rounded to GOT's type"
    if error > rule.norm:
        return f"the relative Frobenius error{against} is {error:.3g}, and the limit is {rule.norm:.3g}"
    return None


def compare_arrays(scanner: Scanner, record: Record, given: Mapping[str, Any], got: Named, want: Named) -> None:
    """The record is filled with the figures and the verdict. Each operand holds a view."""
    (got_name, a), (want_name, b) = got, want
    rule, place = rule_for(a.dtype, given), f"{got_name} against {want_name}"
    if a.shape != b.shape:
        hint = "is one of them transposed?" if a.shape[-2:] == b.shape[:-3:-1] else "`compare` does not broadcast"
        raise CheckError(f"the shapes differ: {a.shape} and {b.shape}", hint, place)
    record.dtype, record.shape, record.bytes = a.dtype.name, a.shape, a.nbytes + b.nbytes
    found = Comparison(scanner, rule, a, b)
    scanner.scan([a, b], found.add)
    record.details = {
        "got": got_name,
        "want": want_name,
        "want_dtype": b.dtype.name,
        "rule": rule.description,
        **found.figures(),
        "histogram": found.histogram(),
        "worst": [element.details for element in found.worst],
    }
    if failure := failure_of(rule, record.details):
        if a.shape and (located := found.locate(a, b)):
            from tilecli.reports import error_map

            record.details |= located
            if not found.counts["failures"]:
                failure += f"; the larger errors lie {error_map.where(located)}"
            elif found.counts["failures"] > 1:
                failure += f"; they lie {error_map.where(located)}"
        record.fail(CheckError(failure, None, place))
