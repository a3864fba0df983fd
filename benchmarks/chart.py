"""Draws docs/speed.svg from the table under "At a glance" in docs/performance.md. It needs the extra `plot`."""

import argparse
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLUMNS = ["Work", "Peer", "Hardware", "Typical", "Worst"]
# The background is transparent, and these have a contrast of at least 3.5 on both white and near-black.
INK, FASTER, SLOWER = "#717b86", "#2f81f7", "#d9660f"
TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256)


class Row(NamedTuple):
    work: str
    peer: str
    hardware: str
    typical: float
    worst: float


def read_rows(page: str) -> list[Row]:
    """Returns the rows of the table in the page's section "At a glance"."""
    section = page.partition("## At a glance\n")[2].partition("\n## ")[0]
    lines = [line.strip().strip("|") for line in section.splitlines() if line.startswith("|")]
    table = [[cell.strip().replace("`", "") for cell in line.split("|")] for line in lines]
    if len(table) < 3 or table[0] != COLUMNS:
        raise SystemExit(f"the page needs a table under '## At a glance', with the columns {' | '.join(COLUMNS)}")
    return [Row(work, peer, where, float(typical), float(worst)) for work, peer, where, typical, worst in table[2:]]


def draw(rows: list[Row]) -> Figure:
    """Draws each typical ratio as a bar that starts at 1, and each worst one as a dot."""
    figure = Figure(figsize=(9, 0.9 + 0.44 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    beside = {"textcoords": "offset points", "va": "center", "color": INK}
    for y, row in enumerate(rows):
        color = FASTER if row.typical >= 1 else SLOWER
        axes.barh(y, row.typical - 1, left=1, height=0.56, color=color)
        axes.plot(row.worst, y, "o", color=FASTER if row.worst >= 1 else SLOWER, mfc="white", mew=1.5, zorder=3)
        figures = f"{row.typical:g}x" + f" (worst {row.worst:g}x)" * (row.worst != row.typical)
        axes.annotate(figures, (max(row.typical, 1), y), (8, 0), **beside)
        margin = {"xycoords": ("axes fraction", "data"), "ha": "right", **beside}
        axes.annotate(row.work, (0, y), (-6, 6), weight="bold", **margin)
        axes.annotate(f"vs {row.peer}, {row.hardware}", (0, y), (-6, -6), size=8.5, **margin)
    least, most = min(1, *(row.worst for row in rows)), max(1, *(row.typical for row in rows))
    ticks = [tick for tick in TICKS if least / 1.2 <= tick <= most * 2]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(xlim=(least / 1.2, most * (most / least) ** 0.3 * 1.2), ylim=(len(rows) - 0.4, -0.6), yticks=[])
    axes.minorticks_off()
    axes.tick_params(colors=INK, length=0)
    axes.spines[:].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=INK, alpha=0.2)
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xlabel("Speed-up over the peer, on a log scale. Bar: typical case. Dot: worst case.", color=INK)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=DOCS / "performance.md")
    parser.add_argument("-o", "--output", type=Path, default=DOCS / "speed.svg")
    arguments = parser.parse_args()
    # With a fixed salt and no date, the same table gives the same file.
    matplotlib.rcParams["svg.hashsalt"] = "tilecli"
    draw(read_rows(arguments.page.read_text())).savefig(arguments.output, transparent=True, metadata={"Date": None})
