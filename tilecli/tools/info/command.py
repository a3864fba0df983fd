"""The `info` command."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from tilecli.declaration.command import Memory, Takes, tool
from tilecli.declaration.parameter_types import OPERAND, Named
from tilecli.errors import InputError
from tilecli.files import CheckpointError
from tilecli.jobs.running import Session
from tilecli.reports.records import Outcome, Record
from tilecli.runtime.executor import Progress
from tilecli.tools.info.census import describe, describe_each
from tilecli.tools.scanning import Exclude, Include, Scanner

if TYPE_CHECKING:
    from tilecli.checkpoints.reading import Checkpoint, Member


class _Inventory:
    """An inventory gathers the description of each array, or else the reason that it cannot be read."""

    def __init__(self, session: Session, record: Record, memory: int | None) -> None:
        self._session, self._record, self._scanner = session, record, Scanner(session, record, memory)
        self.arrays: list[dict[str, Any]] = []
        self.unreadable: list[dict[str, Any]] = []

    def add_array(self, operand: Named) -> None:
        try:
            self.arrays.append(describe(self._scanner, *operand))
        except InputError as error:
            self._note_unreadable(operand.name, error, is_damaged=True)

    def add_checkpoint(self, spelling: str, checkpoint: "Checkpoint", selected: Sequence[str]) -> None:
        from tilecli.checkpoints.joining import joined, stacks, vectors_of
        from tilecli.checkpoints.reading import verify_checksums
        from tilecli.checkpoints.tasks import Scheduler, Task

        def add_members(members: Sequence["Member"], progress: Progress) -> None:
            names = [f"{spelling}:{member.name}" for member in members]
            found: list[dict[str, Any] | None] = [None] * len(members)
            if len(members) > 1:
                with suppress(InputError):  # one by one, a damaged member hides no other
                    views = vectors_of(members)
                    unverified = describe_each(self._scanner, names, members[0].view(), joined(views))
                    verify_checksums(views)
                    found = unverified
            for name, member, described in zip(names, members, found, strict=True):
                try:
                    row = described or describe(self._scanner, name, member.view(), progress)
                    self.arrays.append(row | {"member": member.name, "bytes": member.nbytes})
                except InputError as error:
                    self._note_unreadable(name, error, is_damaged=member.dtype is not None)

        for path in checkpoint.paths():
            self._session.guard(path)
        counts = len(self.arrays), len(self.unreadable)
        for name in filter(checkpoint.damage.__contains__, selected):
            self._note_unreadable(f"{spelling}:{name}", checkpoint.damage[name], is_damaged=True)
        members, is_free = checkpoint.members, not self._scanner.executor.memory
        names = [name for name in selected if name in members]
        groups = stacks(names, [checkpoint]) if is_free else ([name] for name in names)
        stacked = ([members[name] for name in group] for group in groups)
        scheduler = Scheduler(sum(members[name].nbytes for name in names), self._session.progress, side_by_side=is_free)
        scheduler.run(Task(sum(each.nbytes for each in stack), partial(add_members, stack)) for stack in stacked)
        for rows, count in zip((self.arrays, self.unreadable), counts, strict=True):
            rows[count:] = sorted(rows[count:], key=lambda row: _with_padded_numbers(row["name"]))

    def _note_unreadable(self, name: str, error: InputError, *, is_damaged: bool) -> None:
        self.unreadable.append({"name": name, "reason": error.message, "hint": error.hint})
        if is_damaged and not self._record.exit_code:
            self._record.fail(error)

    def totals(self) -> dict[str, dict[str, int]]:
        """The arrays, their elements and their bytes are counted by type, the largest first."""
        totals: dict[str, dict[str, int]] = {}
        for array in self.arrays:
            total = totals.setdefault(array["dtype"], {"arrays": 0, "elements": 0, "bytes": 0})
            for key in total:
                total[key] += array.get(key, 1)
        return dict(sorted(totals.items(), key=lambda item: -item[1]["bytes"]))


def _with_padded_numbers(name: str) -> str:
    """Names sort by this text, so that layer 2 comes before layer 10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def _add_checkpoints(inventory: _Inventory, operands: Sequence[Named], *globs: Sequence[str]) -> None:
    from tilecli.checkpoints.reading import as_checkpoint
    from tilecli.checkpoints.selection import Patterns, require_no_patterns

    patterns = Patterns(*globs)
    checkpoints = [as_checkpoint(operand) if patterns or _is_checkpoint(operand) else None for _, operand in operands]
    if not any(checkpoints):
        require_no_patterns(patterns)
    elif patterns:
        names = [name for each in checkpoints if each for name in (*each.members, *each.damage)]
        patterns.require_matches(names, names)
    for operand, checkpoint in zip(operands, checkpoints, strict=True):
        if checkpoint:
            selected = patterns.select([*checkpoint.members, *checkpoint.damage])
            inventory.add_checkpoint(operand.name, checkpoint, selected)
        else:
            inventory.add_array(operand)


def _is_checkpoint(operand: object) -> bool:
    return isinstance(operand, CheckpointError)


def _validate(arguments: Mapping[str, Any]) -> None:
    if not arguments.get("file"):
        raise InputError("`info` needs FILE", "usage: tilecli info FILE...")
    for operand in arguments["file"]:
        if isinstance(operand, float | complex):
            raise InputError(f"{operand:g} is a number, not an array", "for a file of that name, start with ./")


@tool(validate=_validate)
def info(
    session: Session,
    *file: Annotated[Any, Takes(OPERAND, "Arrays, or checkpoints of them.")],
    include: Include = (),
    exclude: Exclude = (),
    memory: Memory = None,
) -> Outcome:
    """Show each array's shape, type, order, size and range, and count its NaNs, infinities, subnormals and zeros.

    The range is that of the finite values, or of a complex array's finite parts. A checkpoint's members are sorted by
    name, and those that cannot be read are listed as such.
    """
    record = Record("info")
    found = _Inventory(session, record, memory)
    if include or exclude or any(_is_checkpoint(operand) for _, operand in file):
        _add_checkpoints(found, file, include, exclude)
    else:
        for operand in file:
            session.announce(operand.name)
            found.add_array(operand)
    record.bytes = sum(array["bytes"] for array in found.arrays)
    record.details |= {"arrays": found.arrays, "unreadable": found.unreadable, "totals": found.totals()}

    def display() -> Any:
        from tilecli.tools.info.display import inventory

        return inventory(**record.details)

    return Outcome([record], display=display, shows_table=False)
