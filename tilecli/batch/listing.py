"""The list of jobs that --dry-run shows."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from tilecli.batch.resuming import Agenda
from tilecli.reports.records import Outcome
from tilecli.reports.text import counted, printable, width

_WIDEST_ALIGNED = 40


def _as_set(value: str | list[str]) -> str:
    """A variable's value, as --set would give it."""
    return value if isinstance(value, str) else ",".join(value)


def dry_run(agenda: Agenda, variables: Mapping[str, Any]) -> Outcome:
    records = [task.skipped(agenda.skipped.get(task, "dry run")) for task in agenda.tasks]
    rows = [("line", "job", "result", "")]
    for task in agenda.tasks:
        result = f"{task.result.dtype.name} {task.result.shape}" if task.result else ""
        result = counted(len(task.checkpoint.members), "member") if task.checkpoint else result
        paths = ", ".join(each.path for each in task.with_saves if each.path)
        fate = f"skipped: {agenda.skipped[task]}" if task in agenda.skipped else paths and f"-> {paths}"
        rows.append((task.place.rpartition(":")[2], printable(task.label), result, printable(fate)))
    widths = [min(max(map(width, column)), _WIDEST_ALIGNED) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(c + " " * (size - width(c)) for c, size in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
    if variables:
        lines.insert(0, printable("vars: " + ", ".join(f"{name}={_as_set(v)}" for name, v in variables.items())))
    lines.append(f"the batch is sound: {counted(len(agenda.due), 'job')} would run")
    return Outcome(records, display=lambda: Text("\n".join(lines)), shows_table=False)
