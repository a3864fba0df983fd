"""What `compare` and `info` show a person."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from tilecli.reports.records import Record
from tilecli.reports.text import counted, printable, three_digits
from tilecli_kernels import dtypes

_BAR_CELLS = 30


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], left: Sequence[int] = (0,)) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return table


@dataclass
class _Fitting:
    """The table if it fits, as numbers must not be folded; else the narrower form."""

    table: Table
    narrower: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        needed = console.measure(self.table, options=options.update_width(1 << 16)).maximum
        yield self.table if needed <= options.max_width else self.narrower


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

    return _table(("ULPs apart", "elements", "share", ""), (cells(*row) for row in rows), left=(0, 3))


def _worst(elements: Sequence[Mapping[str, Any]]) -> RenderableType:
    wide: list[list[str | Text]] = []
    stacked: list[list[str | Text]] = []
    for each in elements:
        index, got, want = str(each["index"]), each["got"], each["want"]
        measures = ["-", "-"] if each["ulps"] is None else [f"{each['error']:.3g}", _ulps(each["ulps"])]
        got_bits, want_bits = (Text(each[f"{side}_bits"], style="dim") for side in ("got", "want"))
        wide.append([index, got, got_bits, want, want_bits, *measures])
        stacked += [[index, got, want, *measures], ["", got_bits, want_bits]]
    return _Fitting(
        _table(("worst at", "got", "bits", "want", "bits", "error", "ULPs"), wide),
        _table(("worst at", "got", "want", "error", "ULPs"), stacked),
    )


def comparison(record: Record) -> RenderableType:
    details = record.details
    verdict = Text("ok", style="bold green") if record.status == "ok" else Text("failed", style="bold red")
    subject = f"{details['got']} ({record.dtype}) against {details['want']} ({details['want_dtype']})"
    heading = Text.assemble(verdict, f": {printable(subject)}, shape {record.shape}; rule: {details['rule']}")
    if not details["worst"]:
        return Group(heading, Text(f"{counted(details['elements'], 'element')}, and no difference\n"))
    errors = Text(
        f"relative Frobenius error {details['frobenius']:.3g}; largest error {details['max_error']:.3g} absolute, "
        f"{details['max_relative']:.3g} relative, {_ulps(details['max_ulps'])} ULP"
    )
    return Group(heading, errors, "", _histogram(details), "", _worst(details["worst"]), "")


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{three_digits(nbytes / 1024**power)} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def inventory(arrays: Sequence[Mapping[str, Any]]) -> RenderableType:
    def cells(each: Mapping[str, Any]) -> list[str | Text]:
        is_inexact = dtypes.BY_NAME[each["dtype"]].is_inexact
        ends = ["-" if end is None else f"{end:.6g}" if is_inexact else str(end) for end in (each["min"], each["max"])]
        specials = each["nan"], each["positive_infinity"], each["negative_infinity"]
        return [
            each["name"],
            "x".join(map(str, each["shape"])) or "0-d",
            each["dtype"],
            "big-endian " * (each["byte_order"] == "big") + each["order"],
            _size(each["bytes"]),
            *ends,
            *(Text(f"{count:,}", style="red" if count else "") for count in specials),
            f"{each['subnormal']:,}",
            f"{each['zero']:,}",
        ]

    def paragraph(row: Sequence[str | Text]) -> Text:
        name, shape, dtype, order, size, least, greatest, *counts = row
        tallies = (Text.assemble(count, f" {kind}") for count, kind in zip(counts, kinds, strict=True))
        layout = f": {shape} {dtype}, {order} order, {size}\n  from {least} to {greatest}\n  "
        return Text.assemble((printable(str(name)), "bold"), layout, Text(", ").join(tallies))

    kinds, rows = ("NaN", "+inf", "-inf", "subnormal", "zero"), [cells(each) for each in arrays]
    table = _table(("array", "shape", "type", "order", "size", "min", "max", *kinds), rows, left=(0, 1, 2, 3))
    return _Fitting(table, Group(*map(paragraph, rows)))
