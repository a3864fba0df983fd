"""A sweep is shown as a table, and can be drawn as a plot."""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tilecli.errors import InputError
from tilecli.files import write_file
from tilecli.reports.records import Record
from tilecli.reports.text import duration, printable, three_digits
from tilecli.tools.bench.timing import Timing

_PICTURES = (".png", ".svg", ".pdf")


def sweep_table(records: Sequence[Record]) -> RenderableType:
    gated = any("baseline" in record.details for record in records)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("case", overflow="fold")
    table.add_column("backend")
    for heading in ("median", "spread", "rate", "of peak", *["baseline"] * gated):
        table.add_column(heading, justify="right", no_wrap=True)
    notes: dict[str, dict[str, None]] = {}
    for record in records:
        found, cells = record.details, [str(record.status)]
        if "spread" in found:
            median = record.seconds["kernel"]
            cells = [duration(median), f"{found['spread']:.1%}", f"{three_digits(found['rate'])} {found['unit']}"]
            cells.append(f"{found['rate'] / found['peak']:.0%}")
            cells += [f"{median / found['baseline'] - 1:+.0%}" if found["baseline"] else "none"] if gated else []
            if found.get("verdict") == "inconclusive":
                cells[-1] += " inconclusive"
            peak = f"{found['peak_of']} at {three_digits(found['peak'])} {found['unit']}"
            notes.setdefault(f"{record.backend}: {record.device}", {})[peak] = None
        row = (Text(printable(cell)) for cell in (record.label, record.backend or "-", *cells))
        table.add_row(*row, style="red" if record.exit_code else None)
    lines = (f"{device}; peak: {', '.join(peaks)}" for device, peaks in notes.items())
    return Group(table, *(Text(printable(line), style="dim") for line in lines))


def check_plot_path(path: str) -> None:
    if not path.lower().endswith(_PICTURES):
        raise InputError("a plot's name must end in .png, .svg or .pdf", place=path)
    if not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib", 'in the tilecli checkout, run `pip install ".[plot]"`')


def bar_of(record: Record) -> tuple[float, float]:
    """The middle half of the samples reaches this far below and above the rate."""
    rate, (fast, median, slow) = record.details["rate"], Timing(record.details["samples"]).quartiles
    return rate * (1 - median / slow), rate * (median / (fast or median) - 1)


def plot(records: Sequence[Record], path: str) -> None:
    """Each unit gets a panel, with a line across the shapes for each operation, type and backend."""
    from matplotlib.figure import Figure

    panels: defaultdict[str, defaultdict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if "spread" in record.details:
            panels[record.details["unit"]][f"{record.op} {record.dtype} {record.backend}"].append(record)
    if not panels:
        return
    shapes = list(dict.fromkeys(record.shape or () for record in records))
    figure = Figure(figsize=(max(8, 3 + 0.9 * len(shapes)), 4.5 * len(panels)), layout="constrained")
    for axes, (unit, lines) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        peaks = set()
        for number, (label, line) in enumerate(lines.items()):
            places = [shapes.index(record.shape or ()) for record in line]
            rates = [record.details["rate"] for record in line]
            errors = list(zip(*map(bar_of, line), strict=True))
            drawn = axes.errorbar(places, rates, errors, marker="osD^v"[number // 10 % 5], capsize=3, label=label)
            peak = (line[0].details["peak"], f"{line[0].details['peak_of']}, {line[0].backend}")
            if peak not in peaks:
                peaks.add(peak)
                axes.axhline(peak[0], linestyle=":", color=drawn.lines[0].get_color(), label=peak[1])
        axes.set_xticks(range(len(shapes)), ["x".join(map(str, shape)) for shape in shapes], rotation=20)
        axes.set(xlabel="shape", ylabel=f"{unit} (median; bars span the middle half)", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    devices = dict.fromkeys(printable(record.device) for record in records if record.device)
    figure.suptitle("; ".join(devices), parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=os.path.splitext(path)[1][1:].lower(), dpi=120)
    write_file(path, picture.getvalue())
