"""What the timing table says: its cells, notes and summary, as text for the terminal and for reports."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import counted, duration, printable, three_digits
from tilecli.reports.verdicts import sentence, verdict
from tilecli.system.clock import STAGES

_OVERLAPPED = "*"
_HEADINGS = {"startup": "start-up"}
_TIMES_IN_SECONDS_FROM = 100


class Grid(NamedTuple):
    """A table's cells, as printable text. The first `left` columns hold words, and the others figures."""

    headings: list[str]
    rows: list[list[str]]
    left: int


def rate(record: Record) -> str:
    """Returns a verdict, or useful flops over the kernel's time, or else the bytes moved over the whole job's."""
    kernel, total = record.seconds["kernel"], record.seconds["total"]
    if figure := verdict(record):
        return figure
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
    """Returns a row for each job, with a column for each stage that some job spent time in."""
    stages = [stage for stage in STAGES if any(record.seconds.get(stage) for record in records)] + ["total"]
    sums = {stage: sum(record.seconds.get(stage, 0.0) for record in records) for stage in stages}
    unit, scale = ("s", 1.0) if sums["total"] >= _TIMES_IN_SECONDS_FROM else ("ms", 1e3)

    def times(seconds: dict[str, float], overlapped: Sequence[str] = ()) -> Iterator[str]:
        for stage in stages:
            figure = _figure(seconds[stage] * scale) if seconds.get(stage) else "-"
            yield _OVERLAPPED * (stage in overlapped) + figure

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
    judged = [bool(verdict(record)) for record in records]
    last = "verdict" if all(judged) else "rate or verdict" if any(judged) else "rate"
    headings = [_HEADINGS.get(stage, stage) for stage in stages[:-1]]
    return Grid(["job", *places, *headings, f"total {unit}", last], rows, 1 + len(places))


def _device_labels(records: Sequence[Record]) -> dict[tuple[str | None, str | None], str]:
    """Labels each device with its backend's name, with a letter if that backend used several."""
    used = list(dict.fromkeys((record.backend, record.device) for record in records if record.backend))
    labels: dict[tuple[str | None, str | None], str] = {}
    for backend, device in used:
        siblings = [other for name, other in used if name == backend]
        labels[backend, device] = f"{backend}({chr(97 + siblings.index(device))})" if siblings[1:] else f"{backend}"
    return labels


def notes(outcome: Outcome) -> list[str]:
    """Returns the lines below the table: the devices and their reasons, routes, values, skipped jobs and overflows."""
    records, found = outcome.records, []
    for key, label in _device_labels(records).items():
        reasons = dict.fromkeys(r.reason for r in records if (r.backend, r.device) == key and r.reason)
        found += [f"{label}: {key[1]}", *(f"auto chose {label}: {reason}" for reason in reasons)]
    if any(record.overlapped for record in records):
        found.append(f"{_OVERLAPPED} overlapped: the mean of the threads that ran side by side")
    found.append(_route_note(records))
    if outcome.seconds is not None:  # a single job shows its value above the table
        valued = [record for record in records if "value" in record.details and record.output]
        found += [f"{record.label} = {record.details['value']}" for record in valued[:8]]
    skipped = Counter(record.message for record in records if record.status == "skipped" and record.message)
    found += [f"{count:,} skipped: {message}" for message, count in skipped.most_common(8)]
    return [printable(note) for note in (*found, overflow_note(records)) if note]


def overflow_note(records: Sequence[Record]) -> str:
    """Says how many elements overflowed, and in which jobs if there are several. It is empty if none did."""
    affected = [record for record in records if record.details.get("overflows")]
    if not affected:
        return ""
    count = counted(sum(record.details["overflows"] for record in affected), "element")
    more = f" and {len(affected) - 3:,} more" if affected[3:] else ""
    where = f" in {', '.join(record.label for record in affected[:3])}{more}" if records[1:] else ""
    return printable(f"{count} overflowed{where}; a wider --dtype may hold {'it' if count == '1 element' else 'them'}")


def _route_note(records: Sequence[Record]) -> str:
    """Says which routes did the arithmetic of matrix products. Each job counts by its flops."""
    done, redone = defaultdict[str, float](float), defaultdict[str, float](float)
    for record in records:
        for route in record.details.get("routes", ()):
            flops = route["share"] * (record.flops or 1.0)
            done[route["route"]] += flops
            redone[route["route"]] += flops * route.get("redone", 0.0)
    parts = [
        f"{name} {_percent(flops / sum(done.values()))}"
        + (f" ({_percent(redone[name] / flops)} of its tiles redone)" if redone[name] else "")
        for name, flops in sorted(done.items(), key=lambda pair: -pair[1])
        if flops
    ]
    return f"arithmetic: {', '.join(parts)}" if parts else ""


def _percent(share: float) -> str:
    return "<1%" if share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def summary(outcome: Outcome) -> str:
    """Returns the last line: what a check found, and for many jobs how many ended in each way."""
    records = outcome.records
    passes = [r.details[kind] for r in records for kind in ("check", "judge") if r.status == "ok" and kind in r.details]
    unjudged = sum(check.get("unjudged", 0) for check in passes)
    caveat = f"; {counted(unjudged, 'element')} could not be judged" if unjudged else ""
    if outcome.seconds is None:
        return sentence(records[0]) + caveat if passes else ""
    statuses = ", ".join(f"{count:,} {status}" for status, count in Counter(r.status for r in records).items())
    agreed = f"; {len(passes):,} checked against the reference" if passes else ""
    return f"{counted(len(records), 'job')} in {duration(outcome.seconds)}: {statuses}{agreed}{caveat}"
