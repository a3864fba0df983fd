"""The plain tables in which the tools show their findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import StyleType
from rich.table import Table
from rich.text import Text

from tilecli.reports.text import printable

Row = Sequence[str | Text]


def table(headings: Sequence[str], rows: Iterable[Row], left: Sequence[int] = (0,)) -> Table:
    """The columns numbered in `left` are aligned left, and the others right. No cell is read as markup."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        drawn.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return drawn


class LongTable:
    """A table of any number of rows, each on one line. rich's own takes a millisecond and kilobytes for each row."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Row], left: Sequence[int] = (0,)) -> None:
        self._headings, self._left, self._widths = headings, left, [*map(len, headings)]
        # Each row's style, and its cells with tabs between them. A printable cell has no tab.
        self._rows: list[tuple[StyleType, str]] = []
        for row in rows:
            cells = [printable(str(cell)) for cell in row]
            self._widths = [*map(max, self._widths, map(len, cells))]
            style = next((cell.style for cell in row if isinstance(cell, Text) and cell.style), "")
            self._rows.append((style, "\t".join(cells)))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        sides = (f"{'<' if index in self._left else '>'}{width}" for index, width in enumerate(self._widths))
        line = "  ".join(f"{{:{side}}}" for side in sides)
        yield Segment(line.format(*self._headings).rstrip() + "\n", console.get_style("table.header"))
        for style, rows in groupby(self._rows, key=itemgetter(0)):
            text = "".join(line.format(*cells.split("\t")).rstrip() + "\n" for _, cells in rows)
            yield Segment(text, console.get_style(style) if style else None)


@dataclass
class WideOrNarrow:
    """The wide table is shown if the terminal has room for it. Otherwise the narrow form is, so no number is folded."""

    wide: Table
    narrow: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        needed = console.measure(self.wide, options=options.update_width(1 << 16)).maximum
        yield self.wide if needed <= options.max_width else self.narrow
