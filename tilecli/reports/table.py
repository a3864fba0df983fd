"""The timing table."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tilecli.clock import STAGES
from tilecli.records import Record
from tilecli.reports.text import duration, printable, three_digits

_OVERLAPPED = "*"


def rate(record: Record) -> str:
    """Useful flops over the kernel's time, or the operands' and result's bytes over the whole job's."""
    kernel, total = record.seconds["kernel"], record.seconds["total"]
    if record.status != "ok":
        return record.status
    if record.flops and kernel:
        return f"{three_digits(record.flops / kernel / 1e9)} GFLOP/s"
    return f"{three_digits(record.bytes / total / 1e9)} GB/s" if record.bytes and total else ""


def timing_table(records: Sequence[Record]) -> RenderableType:
    """A column for each stage that some job spent time in; devices and reasons stand below, once each."""
    stages = [stage for stage in STAGES if any(record.seconds.get(stage) for record in records)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    table.add_column("job", overflow="fold")
    table.add_column("backend")
    for heading in (*stages, "total", "rate"):
        table.add_column(heading.replace("startup", "start-up"), justify="right", no_wrap=True)
    for record in records:
        times = [
            duration(seconds) + _OVERLAPPED * (stage in record.overlapped)
            if (seconds := record.seconds.get(stage))
            else "-"
            for stage in (*stages, "total")
        ]
        cells = [record.name or record.op, record.backend or "-", *times, rate(record)]
        table.add_row(*(Text(printable(cell)) for cell in cells), style="red" if record.exit_code else None)
    notes = [f"{r.backend}: {r.device}" + (f" (auto: {r.reason})" if r.reason else "") for r in records if r.backend]
    if any(record.overlapped for record in records):
        notes.append(f"{_OVERLAPPED} overlapped: the mean of the threads that ran side by side")
    return Group(table, *(Text(printable(note), style="dim") for note in dict.fromkeys(notes)))
