"""What --dry-run shows."""

from rich.text import Text

from tilecli.batch.resuming import Agenda
from tilecli.reports.records import Outcome
from tilecli.reports.text import counted, printable, width

_WIDEST_ALIGNED = 40


def dry_run(agenda: Agenda) -> Outcome:
    records = [step.skipped(agenda.skipped.get(step, "dry run")) for step in agenda.steps]
    rows = [("line", "job", "result", "")]
    for step in agenda.steps:
        result = f"{step.result.dtype.name} {step.result.shape}" if step.result else ""
        fate = f"skipped: {agenda.skipped[step]}" if step in agenda.skipped else f"-> {step.path}" if step.path else ""
        rows.append((step.place.rpartition(":")[2], printable(step.label), result, printable(fate)))
    widths = [min(max(map(width, column)), _WIDEST_ALIGNED) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(c + " " * (size - width(c)) for c, size in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
    lines.append(f"the batch is sound: {counted(len(agenda.due), 'job')} would run")
    return Outcome(records, display=lambda: Text("\n".join(lines)), shows_table=False)
