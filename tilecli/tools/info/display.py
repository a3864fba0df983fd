"""What `info` shows a person."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from tilecli.reports.text import printable, three_digits
from tilecli.tools.tables import Row, WideOrNarrow, table
from tilecli_kernels import dtypes

_CLASSES = ("NaN", "+inf", "-inf", "subnormal", "zero")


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
        *(Text(f"{count:,}", style="red" if count else "") for count in specials),
        f"{array['subnormal']:,}",
        f"{array['zero']:,}",
    ]


def _paragraph(row: Row) -> Text:
    name, shape, dtype, order, size, least, greatest, *counts = row
    tallies = (Text.assemble(count, f" {kind}") for count, kind in zip(counts, _CLASSES, strict=True))
    layout = f": {shape} {dtype}, {order} order, {size}\n  from {least} to {greatest}\n  "
    return Text.assemble((printable(str(name)), "bold"), layout, Text(", ").join(tallies))


def inventory(arrays: Sequence[Mapping[str, Any]], unreadable: Sequence[Mapping[str, Any]] = ()) -> RenderableType:
    """Each array gets a row, and each member that could not be read gets a line below them."""
    rows = [_row(array) for array in arrays]
    wide = table(("array", "shape", "type", "order", "size", "min", "max", *_CLASSES), rows, left=(0, 1, 2, 3))
    lines = (printable(f"{member['name']}: not read: {member['reason']}") for member in unreadable)
    listed = [WideOrNarrow(wide, Group(*map(_paragraph, rows)))] if rows else []
    return Group(*listed, *(Text(line, style="yellow") for line in lines))
