"""Shows what a conversion lost and saved."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from tilecli.files.layout import listing
from tilecli.reports.records import Record
from tilecli.reports.text import counted, printable
from tilecli.tools.tables import LongTable

_HEADINGS = ("member", "shape", "relative error", "before", "after")


def summary(record: Record) -> RenderableType:
    """Returns each weight's row, worst first, then what was left as it is, and the totals."""
    details, parts = record.details, list[RenderableType]()
    rows = [
        (
            each["name"],
            "x".join(map(str, each["shape"])),
            f"{each['relative_error']:.4f}",
            *map(decimal, (each["bytes_before"], each["bytes_after"])),
        )
        for each in details.get("members", ())
    ]
    parts += [LongTable(_HEADINGS, rows)] if rows else []
    skipped = defaultdict[str, list[str]](list)
    for each in details.get("skipped", ()):
        skipped[each["reason"]].append(each["name"])
    parts += [Text(printable(f"left whole, as {why}: {listing(names)}"), "yellow") for why, names in skipped.items()]
    computed, copied, left_out = details["checkpoint"].values()
    done = f"quantised to {details['scheme']}" if rows else f"multiplied back to {record.dtype}"
    line = f"{record.output or 'nothing written'}: {counted(computed, 'weight')} {done}"
    line += f", and {copied:,} copied" if copied else ""
    line += f"; {decimal(details['bytes_before'])} became {decimal(details['bytes_after'])}"
    line += f"; relative error {details['relative_error']:.4f}" if rows else ""
    total = Text(printable(line))
    return Group(*parts, total.append(printable(f"; left out: {listing(left_out)}"), "yellow") if left_out else total)
