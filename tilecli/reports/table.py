"""The timing table. It is laid out here, as rich takes longer to import, and to set a row, than a small job runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import counted, duration, printable, three_digits, width
from tilecli.system.clock import STAGES

_OVERLAPPED = "*"
_HEADINGS = {"startup": "start-up"}
_SHORT_HEADINGS = {"start-up": "start", "upload": "up", "compile": "comp", "download": "down"}
# The headings come again after this many rows, so that they are on any screenful.
_ROWS_TO_A_HEADING = 40
_TIMES_IN_SECONDS_FROM = 100


class Line(NamedTuple):
    text: str
    style: Literal["bold", "dim", "red"] | None = None


class Grid(NamedTuple):
    """Cells of printable text. The first column is the job's, and the first `left` of them hold words."""

    headings: list[str]
    rows: list[list[str]]
    left: int

    @property
    def widths(self) -> list[int]:
        return [max(map(width, column)) for column in zip(self.headings, *self.rows, strict=True)]


def rate(record: Record) -> str:
    """Useful flops over the kernel's time, or the operands' and result's bytes over the whole job's."""
    kernel, total = record.seconds["kernel"], record.seconds["total"]
    if record.status != "ok":
        return record.status
    if "rate" in record.details:  # a benchmark's, whose total counts all its samples
        return f"{_figure(record.details['rate'])} {record.details['unit']}"
    if record.flops and kernel:
        return f"{_figure(record.flops / kernel / 1e9)} GFLOP/s"
    return f"{_figure(record.bytes / total / 1e9)} GB/s" if record.bytes and total else "ok"


def _figure(number: float) -> str:
    return three_digits(number, 2) if number >= 0.005 else "<0.01"


def timing_grid(records: Sequence[Record]) -> Grid:
    """A column for each stage that some job spent time in, and for backends and workers if there are several."""
    stages = [stage for stage in STAGES if any(record.seconds.get(stage) for record in records)] + ["total"]
    sums = {stage: sum(record.seconds.get(stage, 0.0) for record in records) for stage in stages}
    unit, scale = ("s", 1.0) if sums["total"] >= _TIMES_IN_SECONDS_FROM else ("ms", 1e3)
    marked = {stage for record in records for stage in record.overlapped}

    def times(seconds: dict[str, float], overlapped: Sequence[str] = ()) -> Iterator[str]:
        for stage in stages:
            figure = _figure(seconds[stage] * scale) if seconds.get(stage) else "-"
            yield figure + (_OVERLAPPED if stage in overlapped else " " * (stage in marked))

    def label(record: Record) -> str:
        line = record.place and namesakes[record.label] > 1 and not record.name and record.place.rpartition(":")[2]
        return f"{record.op} (line {line})" if line else record.label

    devices, namesakes = _device_labels(records), Counter(record.label for record in records)
    places = {"backend": [devices.get((record.backend, record.device)) for record in records]} if devices else {}
    if any(record.worker for record in records):
        places["worker"] = [record.worker for record in records]
    rows = [
        [*(printable(word or "-") for word in (label(r), *where)), *times(r.seconds, r.overlapped), rate(r)]
        for r, *where in zip(records, *places.values(), strict=True)
    ]
    if len(records) > 1:
        rows.append(["sum", *[""] * len(places), *times(sums), ""])
    headings = [_HEADINGS.get(stage, stage) + " " * (stage in marked) for stage in stages[:-1]]
    return Grid(["job", *places, *headings, f"total {unit}", "rate"], rows, 1 + len(places))


def _device_labels(records: Sequence[Record]) -> dict[tuple[str | None, str | None], str]:
    """A device goes by its backend's name, with a letter if that backend used several."""
    used = list(dict.fromkeys((record.backend, record.device) for record in records if record.backend))
    labels: dict[tuple[str | None, str | None], str] = {}
    for backend, device in used:
        siblings = [other for name, other in used if name == backend]
        labels[backend, device] = f"{backend}({chr(97 + siblings.index(device))})" if siblings[1:] else f"{backend}"
    return labels


def notes(outcome: Outcome) -> list[str]:
    """What stands below the table, once each: devices, why they were chosen, why jobs were skipped, and the count."""
    records, found = outcome.records, []
    for key, label in _device_labels(records).items():
        reasons = dict.fromkeys(r.reason for r in records if (r.backend, r.device) == key and r.reason)
        found += [f"{label}: {key[1]}", *(f"auto chose {label}: {reason}" for reason in reasons)]
    if any(record.overlapped for record in records):
        found.append(f"{_OVERLAPPED} overlapped: the mean of the threads that ran side by side")
    skipped = Counter(record.message for record in records if record.status == "skipped" and record.message)
    found += [f"{count:,} skipped: {message}" for message, count in skipped.most_common(8)]
    return [printable(note) for note in found]


def summary(outcome: Outcome) -> str:
    records = outcome.records
    checks = [record.details["check"] for record in records if record.status == "ok" and "check" in record.details]
    unjudged = sum(check.get("unjudged", 0) for check in checks)
    caveat = f"; {counted(unjudged, 'element')} could not be judged" if unjudged else ""
    if outcome.seconds is None:
        return _verdict(checks[0]) + caveat if checks else ""
    statuses = ", ".join(f"{count:,} {status}" for status, count in Counter(r.status for r in records).items())
    agreed = f"; {len(checks):,} checked against the reference" if checks else ""
    return f"{counted(len(records), 'job')} in {duration(outcome.seconds)}: {statuses}{agreed}{caveat}"


def _verdict(check: Mapping[str, Any]) -> str:
    if "error" in check:
        return f"the result agrees with the reference: error {check['error']:.3g} eps*G, of {check['limit']:g} allowed"
    return "the result matches the reference bit for bit" if check["exact"] else "the result agrees with the reference"


def timing_table(outcome: Outcome, columns: int) -> list[Line]:
    """Lines of at most `columns` cells where the figures allow it. No name or figure is ever cut."""
    grid, gap = _fitted(timing_grid(outcome.records), columns)
    widths = grid.widths
    room = columns - sum(widths[1:]) - gap * (len(widths) - 1)
    widths[0] = max((width(row[0]) for row in (grid.headings, *grid.rows) if width(row[0]) <= room), default=3)

    def laid_out(row: list[str]) -> list[str]:
        """As in `df`, a name too long for its column gets a line of its own."""
        alone = [row[0]] if width(row[0]) > widths[0] else []
        cells = [
            cell + " " * (size - width(cell)) if index < grid.left else cell.rjust(size)
            for index, (cell, size) in enumerate(zip(["" if alone else row[0], *row[1:]], widths, strict=True))
        ]
        return [*alone, (" " * gap).join(cells).rstrip()]

    lines = []
    for index, (record, row) in enumerate(zip(outcome.records, grid.rows, strict=False)):
        if index % _ROWS_TO_A_HEADING == 0:
            lines += [Line(text, "bold") for text in laid_out(grid.headings)]
        for text in laid_out(row):
            lines.append(Line(text, "red" if record.exit_code else "dim" if record.status == "skipped" else None))
    lines += [Line(text, "bold") for row in grid.rows[len(outcome.records) :] for text in laid_out(row)]
    lines += [Line(note, "dim") for note in notes(outcome)]
    return lines + [Line(text, "red" if outcome.exit_code else None) for text in [summary(outcome)] if text]


def _fitted(grid: Grid, columns: int) -> tuple[Grid, int]:
    """The roomiest form that fits, and the gap between its columns."""
    short = [_SHORT_HEADINGS.get(heading.strip(), heading.strip()) for heading in grid.headings]
    # A place that all jobs share is left to the notes. Others join the name, which can take a line of its own.
    places = [at for at in range(1, grid.left) if len({row[at] for row in grid.rows} - {"", "-"}) > 1]
    joined = [
        [" ".join([row[0], *(f"@{row[at]}" for at in places if row[at] not in ("", "-"))]), *row[grid.left :]]
        for row in grid.rows
    ]
    forms = [(grid, 2), (grid, 1), *[(grid._replace(headings=short), 1)] * bool(places)]
    forms += [(Grid(["job", *headings[grid.left :]], joined, 1), 1) for headings in (grid.headings, short)]
    for form, gap in forms:
        if sum(form.widths) + gap * (len(form.headings) - 1) <= columns:
            return form, gap
    return forms[-1]
