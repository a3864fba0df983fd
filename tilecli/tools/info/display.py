"""What `info` shows a person."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from tilecli.reports.text import printable, three_digits
from tilecli.tools.tables import LongTable, Row, WideOrNarrow, table
from tilecli_kernels import dtypes

_CLASSES = ("NaN", "+inf", "-inf", "subnormal", "zero")
# In a narrow terminal, up to this many arrays are shown in a paragraph each.
_MOST_PARAGRAPHS = 20


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{three_digits(nbytes / 1024**power)} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def _row(array: Mapping[str, Any]) -> Row:
    is_inexact = dtypes.BY_NAME[array["dtype"]].is_inexact
    ends = ["-" if end is None else f"{end:.6g}" if is_inexact else str(end) for end in (array["min"], array["max"])]
    specials = array["nan"], array["positive_infinity"], array["negative_infinity"]
    return [
        array["name"],
        "x".join(map(str, array["shape"])) or "0-d",
        array["dtype"],
        "big-endian " * (array["byte_order"] == "big") + array["order"],
        _size(array["bytes"]),
        *ends,
        *(Text(f"{count:,}", style="red") if count else "0" for count in specials),
        f"{array['subnormal']:,}",
        f"{array['zero']:,}",
    ]


def _paragraph(row: Row) -> Text:
    name, shape, dtype, order, size, least, greatest, *counts = row
    tallies = (Text.assemble(count, f" {kind}") for count, kind in zip(counts, _CLASSES, strict=True))
    layout = f": {shape} {dtype}, {order} order, {size}\n  from {least} to {greatest}\n  "
    return Text.assemble((printable(str(name)), "bold"), layout, Text(", ").join(tallies))


def _totals(totals: Mapping[str, Mapping[str, int]]) -> RenderableType:
    every = {key: sum(total[key] for total in totals.values()) for key in ("arrays", "elements", "bytes")}
    listed = {**totals, "all": every} if len(totals) > 1 else totals
    rows = [
        [name, f"{each['arrays']:,}", f"{each['elements']:,}", _size(each["bytes"])] for name, each in listed.items()
    ]
    return table(("type", "arrays", "elements", "size"), rows)


def inventory(
    arrays: Sequence[Mapping[str, Any]], unreadable: Sequence[Mapping[str, Any]], totals: Mapping[str, Any]
) -> RenderableType:
    """Each array gets a row, then each type. Each member that could not be read gets a line below them."""
    left = (0, 1, 2, 3)
    headings = ("array", "shape", "type", "order", "size", "min", "max", *_CLASSES)
    listed: list[RenderableType] = []
    if len(arrays) > _MOST_PARAGRAPHS:
        listed.append(LongTable(headings, map(_row, arrays), left))
    elif rows := [*map(_row, arrays)]:
        listed.append(WideOrNarrow(table(headings, rows, left), Group(*map(_paragraph, rows))))
    if len(arrays) > 1:
        listed += ["", _totals(totals)]
    lines = "\n".join(printable(f"{member['name']}: not read: {member['reason']}") for member in unreadable)
    return Group(*listed, *[Text(lines, style="yellow")] * bool(lines))
