"""Checks and writes the picture that --plot names."""

import io
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tilecli import files
from tilecli.errors import InputError
from tilecli.reports.file import check_replaceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_path(path: str) -> None:
    """Refuses, before any work, a picture that could not be drawn or written."""
    if not path.lower().endswith((".png", ".svg", ".pdf")):
        raise InputError("a plot's name must end in .png, .svg or .pdf", place=path)
    if not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib", 'in the tilecli checkout, run `pip install ".[plot]"`')
    check_replaceable(path, "plot")


def save(figure: "Figure", path: str) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=os.path.splitext(path)[1][1:].lower(), dpi=120)
    files.write_file(path, picture.getvalue())
