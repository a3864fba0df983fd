"""The plain tables in which the tools show their findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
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
class WideOrNarrow:
    """The wide table is shown if the terminal has room for it. Otherwise the narrow form is, so no number is folded."""

    wide: Table
    narrow: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        needed = console.measure(self.wide, options=options.update_width(1 << 16)).maximum
        yield self.wide if needed <= options.max_width else self.narrow
