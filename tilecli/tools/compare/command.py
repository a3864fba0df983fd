"""The `compare` command."""

from collections.abc import Mapping
from typing import Annotated, Any

from tilecli.declaration.command import Memory, Takes, tool
from tilecli.declaration.parameter_types import (
    FLAG,
    INTEGER,
    OPERAND,
    PATH,
    REAL,
    Named,
    choice,
    parse_integer,
    parse_operand,
    parse_real,
    rounded_whole,
    spells_float,
)
from tilecli.errors import InputError
from tilecli.files import CheckpointError
from tilecli.jobs.running import Session
from tilecli.reports.records import Outcome, Record
from tilecli.tools.compare.arrays import LongInteger, compare_arrays, filled
from tilecli.tools.scanning import Exclude, Include, Scanner


def _operand(given: Any) -> Any:
    """A whole number is taken exactly, or refused, however it is spelt."""
    if not (whole := rounded_whole(given)):
        return parse_operand(given)
    if not -(1 << 63) <= whole < 1 << 64:
        if spells_float(given):
            return parse_operand(given)
        raise InputError(f"no type holds {whole} exactly", f"for the nearest f64, write {float(whole)!r}")
    number = LongInteger(whole)
    number.exact, number.spells_float = whole, spells_float(given)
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
    if plot := arguments.get("plot"):
        from tilecli.reports import error_map

        error_map.check_plot(plot)


@tool(validate=_validate)
def compare(
    session: Session,
    got: Annotated[Any, Takes(_OPERAND, "The array or checkpoint to judge.")],
    want: Annotated[Any, Takes(_OPERAND, "What it should be: one of the same shape or members, or a number.")],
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
    plot: Annotated[str | None, Takes(PATH, "If they disagree, save a map of the errors as this picture.")] = None,
    include: Include = (),
    exclude: Exclude = (),
    memory: Memory = None,
) -> Outcome:
    """Compare two arrays or checkpoints, and exit 1 unless they agree; by default, on equal values.

    NaN matches only NaN, an infinity only itself, and -0 matches 0. Checkpoints are compared member by member.
    """
    given = {"ulp": ulp, "rtol": rtol, "atol": atol, "norm": norm, "preset": preset, "allow_overflow": allow_overflow}
    record = Record("compare")
    scanner, operands = Scanner(session, record, memory), [each for each in (got, want) if isinstance(each, Named)]
    if include or exclude or any(isinstance(each.operand, CheckpointError) for each in operands):
        from tilecli.tools.compare.checkpoints import compare_checkpoints

        if plot:
            raise InputError("it maps one array, not a checkpoint", "name a member, as in `model/:NAME`", "--plot")
        return compare_checkpoints(session, scanner, record, given, got, want, include, exclude)
    beside = operands[0].operand if operands else None
    got, want = (each if isinstance(each, Named) else Named(str(each), filled(each, beside)) for each in (got, want))
    compare_arrays(scanner, record, given, got, want)
    if plot and "map" in record.details:
        from tilecli.reports import error_map

        error_map.save(record.details, plot)

    def display() -> Any:
        from tilecli.tools.compare.display import comparison

        return comparison(record)

    return Outcome([record], display=display)
