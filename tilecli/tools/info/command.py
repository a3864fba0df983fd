"""The `info` command."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any

from tilecli.declaration.command import Memory, Takes, tool
from tilecli.declaration.parameter_types import OPERAND
from tilecli.errors import InputError
from tilecli.files import FileStorage, operand_path
from tilecli.files.layout import DAMAGED
from tilecli.jobs.running import Session
from tilecli.reports.records import Outcome, Record
from tilecli.tools.scanning import Chunk, Scanner, Tally, Terms, count_of
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Value, at_least, at_most, select

COUNTS = ("nan", "positive_infinity", "negative_infinity", "subnormal", "zero")


@cache
def _census(dtype: DType) -> Tally:
    """The tally finds the range and counts each class. A complex element is zero only if both its parts are."""

    def terms(x: Number) -> Terms:
        if not dtype.is_inexact:
            value = parts(x)[0].to(ir.F64 if dtype.is_wide else ir.F32)
            return {"min": ("min", value), "max": ("max", value), "zero": count_of(value.equals(0.0))}
        first, last = parts(x)[0], parts(x)[-1]

        def either(test: Callable[[Value], Value]) -> Value:
            return test(first) | test(last)

        def finite_or(other: float) -> list[Value]:
            return [select(abs(part) < math.inf, part, other) for part in (first, last)]

        least_normal = 2.0 ** (1 - dtype.bias)
        return {
            "min": ("min", at_most(*finite_or(math.inf))),
            "max": ("max", at_least(*finite_or(-math.inf))),
            "nan": count_of(either(lambda part: part.is_nan)),
            "positive_infinity": count_of(either(lambda part: part.equals(math.inf))),
            "negative_infinity": count_of(either(lambda part: part.equals(-math.inf))),
            "subnormal": count_of(either(lambda part: (abs(part) < least_normal) & part.differs(0.0))),
            "zero": count_of(~either(lambda part: part.differs(0.0))),
        }

    return terms


def _order(view: View) -> str:
    moving = view.storage_order
    return "C" if all(view.strides[axis] == c_strides(view.shape)[axis] for axis in moving) else "Fortran"


def _describe(scanner: Scanner, name: str, view: View) -> dict[str, Any]:
    counts, lock, dtype = Counter[str](), threading.Lock(), view.dtype
    ends: list[float] = []

    def add(chunk: Chunk) -> None:
        rows = scanner.rows(chunk)
        found = scanner.tally(_census(dtype), rows)
        least, greatest = found.pop("min"), found.pop("max")
        if not dtype.is_inexact and (max(-least, greatest) >= 2**53 or (dtype == dtypes.U64 and least < 0)):
            from tilecli.reference.workspace import read

            values = read(rows[0])  # the kernel's f64 may have rounded them
            least, greatest = int(values.min()), int(values.max())
        with lock:
            counts.update({key: int(count) for key, count in found.items()})
            seen = [*ends, least, greatest] if least <= greatest else ends
            ends[:] = [min(seen), max(seen)] if seen else []

    try:
        scanner.scan([view], add)
        if isinstance(view.memory, FileStorage):
            view.memory.verify_unchanged()
    finally:
        if isinstance(view.memory, FileStorage):
            view.memory.source.rest()  # there may be more arrays than descriptors
    least, greatest = [end + 0.0 if dtype.is_inexact else int(end) for end in ends] or (None, None)
    layout = {"order": _order(view), "byte_order": "big" if view.swapped else "little", "bytes": view.nbytes}
    described = {"name": name, "dtype": dtype.name, "shape": list(view.shape), "elements": view.size, **layout}
    return described | {"min": least, "max": greatest} | {key: counts[key] for key in COUNTS}


def _validate(arguments: Mapping[str, Any]) -> None:
    if not arguments.get("file"):
        raise InputError("`info` needs FILE", "usage: tilecli info FILE...")
    for operand in arguments["file"]:
        if isinstance(operand, float | complex):
            raise InputError(f"{operand:g} is a number, not an array", "for a file of that name, start with ./")


@tool(validate=_validate)
def info(
    session: Session,
    *file: Annotated[Any, Takes(OPERAND, "Arrays, or archives of them.")],
    memory: Memory = None,
) -> Outcome:
    """Show each array's shape, type, order, size and range, and count its NaNs, infinities, subnormals and zeros.

    The range is that of the finite values, or of a complex array's finite parts. Members of an archive that cannot
    be read are listed as such.
    """
    record = Record("info")
    scanner, arrays, unreadable = Scanner(session, record, memory), [], []

    def note_unreadable(name: str, error: InputError, *, is_damaged: bool) -> None:
        unreadable.append({"name": name, "reason": error.message, "hint": error.hint})
        if is_damaged and not record.exit_code:
            record.fail(error)

    for name, operand in file:
        session.announce(name)
        if isinstance(operand, InputError):  # a member of an archive that could not be opened
            session.guard(operand_path(name))  # a refusal of the whole file is no fault of this member
            note_unreadable(name, operand, is_damaged=operand.hint == DAMAGED)
            continue
        try:
            arrays.append(_describe(scanner, name, operand))
            record.bytes += operand.nbytes
        except InputError as error:
            note_unreadable(name, error, is_damaged=True)
    record.details |= {"arrays": arrays, "unreadable": unreadable}

    def display() -> Any:
        from tilecli.tools.info.display import inventory

        return inventory(arrays, unreadable)

    return Outcome([record], display=display, shows_table=False)
