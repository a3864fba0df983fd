"""The `compare` command."""

import math
import numbers
import re
import struct
from collections.abc import Mapping
from typing import Annotated, Any

from tilecli.declaration.command import Memory, Takes, tool
from tilecli.declaration.parameter_types import (
    FLAG,
    INTEGER,
    OPERAND,
    REAL,
    Named,
    choice,
    parse_integer,
    parse_operand,
    parse_real,
)
from tilecli.errors import CheckError, InputError
from tilecli.host import HostBuffer
from tilecli.jobs.running import Session
from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import counted
from tilecli.tools.compare.comparison import Comparison, Rule
from tilecli.tools.scanning import Scanner
from tilecli.views import View
from tilecli_kernels import dtypes

# The limits of CUTLASS's BLAS 3 tests on the relative Frobenius error, by GOT's type.
_BLAS3_LIMITS = {dtypes.F64: 1e-15, dtypes.C128: 1e-14}
_BLAS3_OTHERWISE = 1e-7


class _LongInteger(float):
    """A whole number that f64 would round keeps its digits in `exact`. As a float, it passes for any other number."""

    exact: int

    def __repr__(self) -> str:
        return str(self.exact)


def _operand(given: Any) -> Any:
    """A whole number that is written out in digits is taken exactly, or refused."""
    written = re.fullmatch(r"([+-]?)0*([0-9]{1,308})(?:\.0*)?", given) if isinstance(given, str) else None
    whole = int(written[1] + written[2]) if written else int(given) if isinstance(given, numbers.Integral) else 0
    if abs(whole) >= 10**308 or float(whole) == whole:
        return parse_operand(given)
    if not -(1 << 63) <= whole < 1 << 64:
        raise InputError(f"no type holds {whole} exactly", f"for the nearest f64, write {float(whole)!r}")
    number = _LongInteger(whole)
    number.exact = whole
    return number


def _tolerance(given: Any) -> float:
    value = parse_real(given)
    if not value >= 0:
        raise InputError(f"`{given}` is not a tolerance", "give a number that is not negative, such as 1e-5")
    return value


def _ulps(given: Any) -> int:
    count = parse_integer(given)
    if count < 0:
        raise InputError(f"{count} is not a number of ULPs", "give a whole number that is not negative")
    return count


_OPERAND = OPERAND._replace(parse=_operand)
_TOLERANCE = REAL._replace(parse=_tolerance)


def _validate(arguments: Mapping[str, Any]) -> None:
    given = [f"--{name}" for name in ("ulp", "rtol", "atol", "norm", "preset") if arguments.get(name) is not None]
    if len(given) > 1 and given != ["--rtol", "--atol"]:
        hint = "choose one of --ulp, --rtol with --atol, --norm and --preset"
        raise InputError(f"{' and '.join(given)} cannot be combined", hint)


def _rule(dtype: dtypes.DType, **given: Any) -> Rule:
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


def _array(operand: Named | complex, other: object) -> Named:
    """A number stands for every element."""
    if isinstance(operand, Named):
        return operand
    shape = other.operand.shape if isinstance(other, Named) else ()
    memory = HostBuffer.allocate(16)
    if isinstance(operand, _LongInteger):
        dtype = dtypes.I64 if operand.exact < 1 << 63 else dtypes.U64
        struct.pack_into("=Q", memory.window(0, 16), 0, operand.exact % (1 << 64))
    else:
        dtype = dtypes.C128 if isinstance(operand, complex) else dtypes.F64
        struct.pack_into("=dd", memory.window(0, 16), 0, operand.real, operand.imag)
    return Named(str(operand), View(memory, dtype, shape, (0,) * len(shape)))


def _failure(rule: Rule, details: Mapping[str, Any]) -> str | None:
    """The text says why the arrays fail the rule. There is none if they pass."""
    if details["failures"]:
        worst, what = details["worst"][0], f"are not {rule.description}"
        if rule.criterion == "equal":
            what = "differ"
        elif rule.criterion in ("norm", "rounded norm"):
            what = "differ in an infinity or NaN"
        return (
            f"{details['failures']:,} of {counted(details['elements'], 'element')} {what}; "
            f"the worst, at {worst['index']}, is {worst['got']} for {worst['want']}"
        )
    error, against = details["frobenius"], ""
    if rule.criterion == "rounded norm":
        error, against = details["frobenius_rounded"], " against WANT rounded to GOT's type"
    if error > rule.norm:
        return f"the relative Frobenius error{against} is {error:.3g}, and the limit is {rule.norm:.3g}"
    return None


@tool(validate=_validate)
def compare(
    session: Session,
    got: Annotated[Any, Takes(_OPERAND, "The array to judge.")],
    want: Annotated[Any, Takes(_OPERAND, "What it should be: an array of the same shape, or a number.")],
    *,
    ulp: Annotated[
        int | None,
        Takes(INTEGER._replace(parse=_ulps), "Allow this many ULPs from WANT rounded to GOT's type."),
    ] = None,
    rtol: Annotated[float | None, Takes(_TOLERANCE, "Allow an error of atol + rtol * |want|.")] = None,
    atol: Annotated[float | None, Takes(_TOLERANCE, "As --rtol; each is 0 unless given.")] = None,
    norm: Annotated[float | None, Takes(_TOLERANCE, "Allow this relative error in the Frobenius norm.")] = None,
    preset: Annotated[str | None, Takes(choice("blas3"), "The --norm that suits `gen --dist grid`.")] = None,
    allow_overflow: Annotated[
        bool, Takes(FLAG, "Let a finite WANT match the infinity or NaN that it overflows to in GOT's type.")
    ] = False,
    memory: Memory = None,
) -> Outcome:
    """Compare two arrays, and exit 1 unless they agree; by default, on equal values.

    NaN matches only NaN, an infinity only itself, and -0 matches 0.
    """
    (got_name, a), (want_name, b) = _array(got, want), _array(want, got)
    rule = _rule(a.dtype, ulp=ulp, rtol=rtol, atol=atol, norm=norm, preset=preset)._replace(
        allows_overflow=allow_overflow
    )
    place = f"{got_name} against {want_name}"
    if a.shape != b.shape:
        hint = "is one of them transposed?" if a.shape[-2:] == b.shape[:-3:-1] else "`compare` does not broadcast"
        raise CheckError(f"the shapes differ: {a.shape} and {b.shape}", hint, place)
    record = Record("compare", dtype=a.dtype.name, shape=a.shape, bytes=a.nbytes + b.nbytes)
    scanner = Scanner(session, record, memory)
    found = Comparison(scanner, rule, a, b)
    scanner.scan([a, b], found.add)
    record.details = details = {
        "got": got_name,
        "want": want_name,
        "want_dtype": b.dtype.name,
        "rule": rule.description,
        "elements": a.size,
        "failures": found.counts["failures"],
        "nonfinite_mismatches": found.counts["mismatches"],
        "frobenius": found.frobenius(),
        **({"frobenius_rounded": found.frobenius("rounded error")} if rule.criterion == "rounded norm" else {}),
        **{f"max_{name}": most for name, most in found.greatest.items()},
        "histogram": found.histogram(),
        "worst": [element.details for element in found.worst],
    }
    if failure := _failure(rule, details):
        record.fail(CheckError(failure, None, place))

    def display() -> Any:
        from tilecli.tools.compare.display import comparison

        return comparison(record)

    return Outcome([record], display=display)
