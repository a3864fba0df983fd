"""Draws the timing table with rich."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from tilecli.reports.records import Outcome
from tilecli.reports.table import Grid, notes, overflow_note, summary, timing_grid

_SHORT_HEADINGS = {"start-up": "start", "upload": "up", "compile": "comp", "download": "down"}
# The headings come again after this many rows, so that they are on any screenful.
_ROWS_TO_A_HEADING = 40
_STATUS_STYLES = {"failed": "red", "error": "red", "skipped": "dim"}


class TimingTable:
    """The timing table of an outcome, with its notes. It fits itself to the width, and cuts no name or figure."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        outcome = self._outcome
        grid, gap = _fitted(timing_grid(outcome.records), options.max_width)
        widths = _widths(grid)
        room = options.max_width - sum(widths[1:]) - gap * (len(widths) - 1)
        widths[0] = max(size for row in (grid.headings, *grid.rows) if (size := cell_len(row[0])) <= max(room, 3))
        styles = [_STATUS_STYLES.get(record.status, "") for record in outcome.records]
        for start in range(0, len(styles), _ROWS_TO_A_HEADING):
            yield _table(grid, widths, gap, has_headings=True)
            page = slice(start, start + _ROWS_TO_A_HEADING)
            # As in `df`, a name too long for its column gets a line of its own.
            for (style, long_name), rows in groupby(
                zip(styles[page], grid.rows[page], strict=False),
                lambda pair: (pair[0], pair[1][0] if cell_len(pair[1][0]) > widths[0] else None),
            ):
                if long_name:
                    yield _line(long_name, style or "cyan", console)
                yield _rows(grid, widths, gap, [["" if long_name else row[0], *row[1:]] for _, row in rows], style)
        if sums := grid.rows[len(styles) :]:
            yield _rows(grid, widths, gap, sums, "bold")
        warning = overflow_note(outcome.records)
        lines = [(note, "yellow" if note == warning else "dim") for note in notes(outcome)]
        for text, style in [*lines, (summary(outcome), "red" if outcome.exit_code else "green")]:
            if text:
                yield _line(text, style, console)


def _line(text: str, style: str, console: Console) -> Segments:
    """Returns text that rich does not wrap, so that it can be copied and searched for whole."""
    return Segments([Segment(text, console.get_style(style)), Segment.line()])


def _table(grid: Grid, widths: Sequence[int], gap: int, *, has_headings: bool) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        border_style="dim",
        show_header=has_headings,
        show_edge=False,
        pad_edge=False,
        padding=(0, gap - 1, 0, 0),
        width=sum(widths) + gap * (len(widths) - 1),
    )
    for index, (heading, width) in enumerate(zip(grid.headings, widths, strict=True)):
        table.add_column(heading, width=width, justify="left" if index < grid.left else "right", no_wrap=True)
    table.columns[0].style, table.columns[-2].style = "cyan", "bold"
    return table


def _rows(grid: Grid, widths: Sequence[int], gap: int, rows: Sequence[Sequence[str]], style: str) -> Table:
    """Returns rows of one style. Each column of them is one cell, which rich draws several times faster."""
    table = _table(grid, widths, gap, has_headings=False)
    table.add_row(*(Text("\n".join(column)) for column in zip(*rows, strict=True)), style=style)
    return table


def _widths(grid: Grid) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(grid.headings, *grid.rows, strict=True)]


def _fitted(grid: Grid, columns: int) -> tuple[Grid, int]:
    """Returns the roomiest form of the grid that fits, and the gap between its columns."""
    short = [_SHORT_HEADINGS.get(heading, heading) for heading in grid.headings]
    # A backend or worker that all jobs share is left to the notes. Others join the name, which can take its own line.
    places = [at for at in range(1, grid.left) if len({row[at] for row in grid.rows} - {"", "-"}) > 1]
    joined = [
        [" ".join([row[0], *(f"@{row[at]}" for at in places if row[at] not in ("", "-"))]), *row[grid.left :]]
        for row in grid.rows
    ]
    forms = [(grid, 2), (grid, 1), *[(grid._replace(headings=short), 1)] * bool(places)]
    forms += [(Grid(["job", *headings[grid.left :]], joined, 1), 1) for headings in (grid.headings, short)]
    for form, gap in forms:
        names, *others = _widths(form)
        if min(names, columns // 4) + sum(others) + gap * len(others) <= columns:  # one long name squeezes no column
            return form, gap
    return forms[-1]
