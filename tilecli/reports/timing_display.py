"""Draws the timing table with rich."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.table import Table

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
        headings, lines = list(console.render(_headings(grid, widths, gap), options)), list[Segment]()
        for index, row in enumerate(grid.rows):
            if index % _ROWS_TO_A_HEADING == 0 and index < len(styles):
                lines += headings
            style = styles[index] if index < len(styles) else "bold"  # the sums
            if cell_len(row[0]) > widths[0]:  # as in `df`, a name too long for its column gets a line of its own
                lines += _line(row[0], style or "cyan", console)
                row = ["", *row[1:]]
            lines += _row(row, widths, grid.left, gap, style, console)
        warning = overflow_note(outcome.records)
        remarks = [(note, "yellow" if note == warning else "dim") for note in notes(outcome)]
        for text, style in [*remarks, (summary(outcome), "red" if outcome.exit_code else "green")]:
            if text:
                lines += _line(text, style, console)
        yield Segments(lines)


def _line(text: str, style: str, console: Console) -> list[Segment]:
    """Returns text that rich does not wrap, so that it can be copied and searched for whole."""
    return [Segment(text, console.get_style(style)), Segment.line()]


def _headings(grid: Grid, widths: Sequence[int], gap: int) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        border_style="dim",
        show_edge=False,
        pad_edge=False,
        padding=(0, gap - 1, 0, 0),
        width=sum(widths) + gap * (len(widths) - 1),
    )
    for index, (heading, width) in enumerate(zip(grid.headings, widths, strict=True)):
        table.add_column(heading, width=width, justify="left" if index < grid.left else "right", no_wrap=True)
    return table


def _row(
    cells: Sequence[str], widths: Sequence[int], left: int, gap: int, style: str, console: Console
) -> Iterator[Segment]:
    """Yields one line under the headings. As a `Table`'s row it would take a fifth as long as a small job."""
    fills = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
    name, *middle, total, rate = [
        cell + fill if at < left else fill + cell for at, (cell, fill) in enumerate(zip(cells, fills, strict=True))
    ]
    space = " " * gap
    for text, own in ((name, "cyan"), (space.join(["", *middle, ""]), ""), (total, "bold"), (space + rate, "")):
        yield Segment(text, console.get_style(f"{own} {style}") if own or style else None)
    yield Segment.line()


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
