"""Shows where an array's wrong elements lie: as a phrase, as a map in the terminal, and as a picture.

Each function takes what `Locator.summary` gives.
"""

import math
from collections.abc import Mapping
from typing import Any

from tilecli.reports import pictures
from tilecli.reports.text import counted

# Each mark stands for a tile with up to this share of wrong elements.
_MARKS = ((0, "."), (0.01, "-"), (0.1, "+"), (0.5, "*"), (1, "#"))
_LEGEND = ". none  - up to 1%  + 10%  * 50%  # more"

check_plot = pictures.check_path


def where(found: Mapping[str, Any]) -> str:
    """Returns a phrase such as `within [64:128, 0:64]: one tile, of 64x64`."""
    region = ", ".join(f"{start}:{stop}" for start, stop in found["region"])
    return f"within [{region}]" + (f": {found['pattern']}" if found["pattern"] else "")


def _shares(found: Mapping[str, Any]) -> list[list[float]]:
    (*batch, rows, columns), (height, width) = found["map"]["shape"], found["map"]["tile"]
    return [
        [
            count / max(math.prod(batch) * min(height, rows - i * height) * min(width, columns - j * width), 1)
            for j, count in enumerate(counts)
        ]
        for i, counts in enumerate(found["map"]["wrong"])
    ]


def _caption(found: Mapping[str, Any]) -> str:
    batch = math.prod(found["map"]["shape"][:-2])
    tile = "x".join(map(str, found["map"]["tile"]))
    return f"wrong elements in each tile of {tile}" + f", over {batch:,} matrices" * (batch > 1)


def lines(found: Mapping[str, Any]) -> list[str]:
    """Returns the map as plain text, with the first row of each line of tiles at its left."""
    shares, height = _shares(found), found["map"]["tile"][0]
    if sum(map(len, shares)) < 2:
        return []
    digits = len(str((len(shares) - 1) * height))
    marks = [[next(mark for most, mark in _MARKS if share <= most) for share in line] for line in shares]
    return [f"{_caption(found)}: {_LEGEND}", *(f"{i * height:>{digits}} {' '.join(m)}" for i, m in enumerate(marks))]


def save(found: Mapping[str, Any], path: str) -> None:
    """Writes the map as a picture, with the region outlined."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    shares, (height, width) = _shares(found), found["map"]["tile"]
    rows, columns = (max(extent, 1) for extent in found["map"]["shape"][-2:])
    shares = shares if shares and shares[0] else [[0.0]]
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    least = min([1e-3, *(share for line in shares for share in line if share)])
    image = axes.imshow(
        shares,
        colormaps["YlOrRd"].with_extremes(bad="#eef3f7"),
        LogNorm(least / 2, 1),
        aspect="auto",
        interpolation="nearest",
        extent=(0, len(shares[0]) * width, len(shares) * height, 0),
    )
    title = f"{counted(found['wrong'], 'element')} wrong"
    if found["wrong"]:
        (top, bottom), (left, right) = [[0, 1], [0, 1], *found["region"]][-2:]
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, linewidth=1.5, clip_on=False))
        title += f", {where(found)}" + (f"\nlikely cause: {found['cause']}" if found.get("cause") else "")
    axes.set(xlim=(0, columns), ylim=(rows, 0), xlabel="column", ylabel="row")
    axes.set_title(title, fontsize=10, wrap=True)
    figure.colorbar(image, label=f"share of {_caption(found)}")
    pictures.save(figure, path)
