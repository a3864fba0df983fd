"""The plain tables in which the tools show their findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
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


@dataclass
class LongTable:
    """A table of any number of rows, each on one line. rich's own takes a millisecond to lay out each row."""

    headings: Sequence[str]
    rows: Sequence[Row]
    left: Sequence[int] = (0,)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        texts = [self.headings, *([printable(str(cell)) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        line = "  ".join(f"{{:{'<' if index in self.left else '>'}{width}}}" for index, width in enumerate(widths))
        yield Segment(line.format(*self.headings).rstrip() + "\n", console.get_style("table.header"))
        for row, cells in zip(self.rows, texts[1:], strict=True):
            style = next((cell.style for cell in row if isinstance(cell, Text) and cell.style), None)
            yield Segment(line.format(*cells).rstrip() + "\n", console.get_style(style) if style else None)


@dataclass
class WideOrNarrow:
    """The wide table is shown if the terminal has room for it. Otherwise the narrow form is, so no number is folded."""

    wide: Table
    narrow: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        needed = console.measure(self.wide, options=options.update_width(1 << 16)).maximum
        yield self.wide if needed <= options.max_width else self.narrow
