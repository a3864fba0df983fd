"""`smoke` shows a grid of operations and types for each device."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tilecli.reports.records import Record
from tilecli.reports.text import duration, printable
from tilecli_kernels import dtypes

_STYLES = {"ok": "green", "failed": "bold red", "error": "bold red"}


def _grid(records: Sequence[Record]) -> Table:
    types = [dtype.name for dtype in dtypes.FLOATS if any(record.dtype == dtype.name for record in records)]
    table = Table("", *types, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for op in dict.fromkeys(record.op for record in records):
        cells = {each.dtype: Text(each.status, style=_STYLES[each.status]) for each in records if each.op == op}
        table.add_row(op, *(cells.get(name, "-") for name in types))
    return table


def summary(records: Sequence[Record], seconds: float) -> RenderableType:
    shown: list[RenderableType] = []
    cases = [record for record in records if record.dtype]
    for (backend, device, _), group in groupby(cases, lambda r: (r.backend, r.device, r.details["device_number"])):
        shown += [Text(printable(f"{backend}: {device}"), style="bold"), _grid(list(group)), ""]
    for record in records:
        if record.status == "skipped":
            hint = f" ({record.hint})" if record.hint else ""
            shown.append(Text(printable(f"not run: {record.message}{hint}"), style="yellow"))
    passed = sum(record.status == "ok" for record in cases)
    return Group(*shown, Text(f"{passed:,} of {len(cases):,} cases passed in {duration(seconds)}"))
