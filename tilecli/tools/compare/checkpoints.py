"""Compares two checkpoints member by member, or each member of one with a number."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from tilecli.checkpoints.joining import joined, stacks, vectors_of
from tilecli.checkpoints.reading import Checkpoint, Member, as_checkpoint, verify_checksums
from tilecli.checkpoints.selection import Patterns, require_no_patterns
from tilecli.checkpoints.tasks import Progress, Scheduler, Task
from tilecli.declaration.parameter_types import Named
from tilecli.errors import CheckError, InputError
from tilecli.files import CheckpointError
from tilecli.jobs.running import Session
from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import counted
from tilecli.tools.compare.arrays import failure_of, filled, rule_for
from tilecli.tools.compare.comparison import Comparison, Rule
from tilecli.tools.scanning import Scanner
from tilecli.views import View
from tilecli_kernels import dtypes

Row = dict[str, Any]
# A checkpoint, or the number that stands for every element of the other.
Side = Checkpoint | complex

# From the worst to the best.
_STATUSES = ("missing", "extra", "unreadable", "shape", "failed", "ok")
_SAME_BYTES = Rule("equal", "equal bytes")


def compare_checkpoints(
    session: Session,
    scanner: Scanner,
    record: Record,
    given: Mapping[str, Any],
    got: Named | complex,
    want: Named | complex,
    include: Sequence[str],
    exclude: Sequence[str],
) -> Outcome:
    """The record gets a row for each member, the worst first."""
    patterns = Patterns(include, exclude)
    sides = _sides(got, want, patterns)
    checkpoints = [side for side in sides if isinstance(side, Checkpoint)]
    for path in (path for checkpoint in checkpoints for path in checkpoint.paths()):
        session.guard(path)
    names = {name: None for checkpoint in checkpoints for name in checkpoint.members}
    patterns.require_matches(names, names)
    selected, rows = patterns.select(names), list[Row]()

    def nbytes(names: Sequence[str]) -> int:
        return sum([member.nbytes for each in checkpoints for member in map(each.members.get, names) if member])

    def alone(name: str, progress: Progress) -> Row:
        a, b = (side.members.get(name) if isinstance(side, Checkpoint) else side for side in sides)
        return _row(scanner, given, a, b, progress)

    def compare_members(names: Sequence[str], progress: Progress) -> None:
        found = _stacked_rows(scanner, given, checkpoints, names) if len(names) > 1 else [None]
        for name, row in zip(names, found, strict=True):
            rows.append({"name": name, **(row or alone(name, progress))})

    record.bytes, is_free = nbytes(selected), not scanner.executor.memory
    groups = stacks(selected, checkpoints) if is_free and len(checkpoints) == 2 else ([name] for name in selected)
    scheduler = Scheduler(record.bytes, session.progress, side_by_side=is_free)
    scheduler.run(Task(nbytes(names), partial(compare_members, names)) for names in groups)
    for checkpoint in checkpoints:
        checkpoint.verify_unchanged()
    totals = _totals(rows)  # first, as sorting scatters the rows in memory
    rows.sort(key=_rank)
    got_name, want_name = (each.name if isinstance(each, Named) else str(each) for each in (got, want))
    record.details = {"got": got_name, "want": want_name, "rule": _rules(rows, given), **totals, "members": rows}
    if failed := record.details["failed_members"]:
        message = f"{failed:,} of {counted(len(rows), 'member')} {'fails' if failed == 1 else 'fail'}"
        message += f"; the worst is `{rows[0]['name']}`: {rows[0]['reason']}"
        hint = "to pass over members, give --exclude"
        if rows[0]["status"] == "failed":
            operands = (f"{each.name}:{rows[0]['name']}" if isinstance(each, Named) else each for each in (got, want))
            hint = "for its worst elements, compare `{}` with `{}`".format(*operands)
        record.fail(CheckError(message, hint, f"{got_name} against {want_name}"))

    def display() -> Any:
        from tilecli.tools.compare.display import members

        return members(record)

    return Outcome([record], display=display)


def _sides(got: Named | complex, want: Named | complex, patterns: Patterns) -> list[Side]:
    sides: list[Side | None] = [
        as_checkpoint(each.operand) if isinstance(each, Named) else each for each in (got, want)
    ]
    whole = next((side for side in sides if isinstance(side, Checkpoint)), None)
    if whole is None:
        require_no_patterns(patterns)
    elif None in sides:
        listed = CheckpointError.listing(whole.members, whole.path, whole.path)
        raise InputError(f"{listed.message}, and the other operand is one array", listed.hint, listed.place)
    return [side.whole() if isinstance(side, Checkpoint) else side for side in sides if side is not None]


def _row(
    scanner: Scanner,
    given: Mapping[str, Any],
    got: Member | complex | None,
    want: Member | complex | None,
    progress: Progress,
) -> Row:
    if got is None or want is None:
        status, side = ("missing", "GOT") if got is None else ("extra", "WANT")
        return {"status": status, "reason": f"{side} lacks it"}
    members = [each for each in (got, want) if isinstance(each, Member)]
    if members[0].shape != members[-1].shape:
        return {"status": "shape", "reason": f"the shapes differ: {members[0].shape} and {members[-1].shape}"}
    if unreadable := [member for member in members if not member.dtype]:
        return _unreadable_row(scanner, members, unreadable[0])
    a, b = (each.view() if isinstance(each, Member) else filled(each, members[0].view()) for each in (got, want))
    rule = rule_for(a.dtype, given)
    return _judged(rule, a, b, _figures(scanner, rule, a, b, progress))


def _stacked_rows(
    scanner: Scanner, given: Mapping[str, Any], checkpoints: Sequence[Checkpoint], names: Sequence[str]
) -> list[Row | None]:
    """Small members of one type and shape are compared in one launch. Those that give None must be done alone."""
    got, want = (checkpoint.members[names[0]].view() for checkpoint in checkpoints)
    gots, wants = (vectors_of(map(checkpoint.members.__getitem__, names)) for checkpoint in checkpoints)
    rule = rule_for(got.dtype, given)
    if got.shape != want.shape:
        return [None] * len(names)
    comparison = Comparison(scanner, rule, got, want, is_detailed=False)
    found = comparison.figures_of_each([joined(gots), joined(wants)], len(names))
    verify_checksums([*gots, *wants])
    return [figures and _judged(rule, got, want, figures) for figures in found]


def _judged(rule: Rule, got: View, want: View, figures: Row) -> Row:
    reason = failure_of(rule, figures)
    return {
        "status": "failed" if reason else "ok",
        "reason": reason,
        "dtype": got.dtype.name,
        "want_dtype": want.dtype.name,
        "shape": got.shape,
        **figures,
    }


def _figures(scanner: Scanner, rule: Rule, got: View, want: View, progress: Progress) -> Row:
    found = Comparison(scanner, rule, got, want, is_detailed=False)
    scanner.scan([got, want], found.add, progress)
    verify_checksums([got, want])
    return found.figures()


def _unreadable_row(scanner: Scanner, members: Sequence[Member], unreadable: Member) -> Row:
    """Members such as text pass if they are stored alike, byte for byte."""
    stored = {(each.shard.form, each.layout.stored_type) for each in members}
    if len(members) == 2 and len(stored) == 1:
        a, b = (member.stored_bytes() for member in members)
        if a.shape == b.shape and not _figures(scanner, _SAME_BYTES, a, b, lambda share: None)["failures"]:
            return {"status": "ok", "reason": None, "shape": unreadable.shape}
    what = unreadable.layout.refusal[0] if unreadable.layout.refusal else f"its type is {unreadable.layout.stored_type}"
    return {"status": "unreadable", "reason": f"{what}, and the two are not the same bytes"}


def _rank(row: Row) -> tuple[Any, ...]:
    norm = row["frobenius_rounded"] if "frobenius_rounded" in row else row.get("frobenius", 0)
    error = math.inf if row.get("nonfinite_mismatches") else norm
    return _STATUSES.index(row["status"]), -error, -row.get("failures", 0), row["name"]


def _rules(rows: Sequence[Row], given: Mapping[str, Any]) -> str:
    types = dict.fromkeys([row["dtype"] for row in rows if "dtype" in row])
    return "; or ".join(dict.fromkeys(rule_for(dtypes.BY_NAME[name], given).description for name in types))


def _totals(rows: Sequence[Row]) -> Row:
    measured = [row for row in rows if "elements" in row]
    sums = {key: sum(map(itemgetter(key), measured)) for key in ("elements", "failures", "nonfinite_mismatches")}
    peaks = {key: max(map(itemgetter(key), measured), default=0.0) for key in ("max_ulps", "max_error", "max_relative")}
    return {"failed_members": sum([row["status"] != "ok" for row in rows]), **sums, **peaks}
