"""What `compare` shows a person."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tilecli.reports import error_map
from tilecli.reports.records import Record
from tilecli.reports.text import counted, printable
from tilecli.tools.tables import LongTable, Row, WideOrNarrow, table

_BAR_CELLS = 30


def _ulps(count: float) -> str:
    return f"{count:,.0f}" if count < 1e7 and count == int(count) else f"{count:.3g}"


def _histogram(details: Mapping[str, Any]) -> Table:
    """Any bin that is not empty has a bar, however small its share."""
    bins = list(details["histogram"])
    while bins and not bins[-1]["count"]:
        bins.pop()
    rows = []
    for low, high, count in (each.values() for each in bins):
        label = f"over {low - 1:,}" if high is None else f"{low:,}" if low == high else f"{low:,} to {high:,}"
        rows.append((label, count, "cyan"))
    if details["nonfinite_mismatches"]:
        rows.append(("inf or NaN", details["nonfinite_mismatches"], "red"))

    def cells(label: str, count: int, style: str) -> list[str | Text]:
        share = count / details["elements"]
        percent = "<0.01%" if 0 < share < 1e-4 else ">99.99%" if 1 - 1e-4 < share < 1 else f"{share:.2%}"
        return [label, f"{count:,}", percent, Text("#" * math.ceil(share * _BAR_CELLS), style=style)]

    return table(("ULPs apart", "elements", "share", ""), (cells(*row) for row in rows), left=(0, 3))


def _worst(elements: Sequence[Mapping[str, Any]]) -> RenderableType:
    wide: list[list[str | Text]] = []
    stacked: list[list[str | Text]] = []
    for each in elements:
        index, got, want = str(each["index"]), each["got"], each["want"]
        measures = ["-", "-"] if each["ulps"] is None else [f"{each['error']:.3g}", _ulps(each["ulps"])]
        got_bits, want_bits = (Text(each[f"{side}_bits"], style="dim") for side in ("got", "want"))
        wide.append([index, got, got_bits, want, want_bits, *measures])
        stacked += [[index, got, want, *measures], ["", got_bits, want_bits]]
    return WideOrNarrow(
        table(("worst at", "got", "bits", "want", "bits", "error", "ULPs"), wide),
        table(("worst at", "got", "want", "error", "ULPs"), stacked),
    )


def _verdict(record: Record) -> Text:
    return Text("ok", style="bold green") if record.status == "ok" else Text("failed", style="bold red")


def _member(row: Mapping[str, Any]) -> Row:
    status = "ok" if row["status"] == "ok" else Text(row["status"], style="red")
    if "frobenius" not in row:
        return [row["name"], status, *"----"]
    errors = f"{row['frobenius']:.3g}", f"{row['max_error']:.3g}", _ulps(row["max_ulps"])
    return [row["name"], status, *errors, f"{row['failures']:,}"]


def members(record: Record) -> RenderableType:
    """Each member of two checkpoints gets a row."""
    details = record.details
    subject = printable(f"{details['got']} against {details['want']}")
    count = counted(len(details["members"]), "member")
    rule = f"; rule: {details['rule']}" if details["rule"] else ""
    heading = Text.assemble(_verdict(record), f": {subject}, {count}{rule}")
    headings = ("member", "verdict", "Frobenius", "largest", "ULPs", "failures")
    return Group(heading, LongTable(headings, map(_member, details["members"]), left=(0, 1)), "")


def comparison(record: Record) -> RenderableType:
    details = record.details
    subject = f"{details['got']} ({record.dtype}) against {details['want']} ({details['want_dtype']})"
    heading = Text.assemble(_verdict(record), f": {printable(subject)}, shape {record.shape}; rule: {details['rule']}")
    if not (details["worst"] or details["max_error"]):
        return Group(heading, Text(f"{counted(details['elements'], 'element')}, and no difference\n"))
    errors = Text(
        f"relative Frobenius error {details['frobenius']:.3g}; largest error {details['max_error']:.3g} absolute, "
        f"{details['max_relative']:.3g} relative, {_ulps(details['max_ulps'])} ULP"
    )
    if "frobenius_rounded" in details:
        errors.append(
            f"\nrelative Frobenius error against WANT rounded to {record.dtype}: {details['frobenius_rounded']:.3g}"
        )
    worst = [_worst(details["worst"]), ""] if details["worst"] else []
    drawn = error_map.lines(details) if "map" in details else []
    tiles: list[RenderableType] = [Text("\n".join(drawn), no_wrap=True), ""] if drawn else []
    return Group(heading, errors, "", _histogram(details), "", *worst, *tiles)
