"""What shell completion offers for a parameter's value. Where that is nothing, the shell offers files."""

import glob
import os
from collections.abc import Callable

from tilecli.declaration.command import Parameter


def completer(parameter: Parameter) -> Callable[[str], list[str]]:
    """Returns the function that Typer calls with the unfinished word, and whose offers it filters by that word."""

    def complete(incomplete: str) -> list[str]:
        if parameter.type.metavar.startswith("NAME=FILE"):
            return _named_files(incomplete)
        listed = incomplete[: incomplete.rfind(",") + 1] if parameter.type.metavar.endswith(",...") else ""
        return [listed + choice for choice in parameter.type.choices]

    return complete


def _named_files(incomplete: str) -> list[str]:
    """Completes the file in NAME=FILE, which zsh would take whole as a file's name."""
    name, has_name, start = incomplete.partition("=")
    paths = sorted(glob.glob(f"{glob.escape(start)}*")) if has_name else []
    return [f"{name}={path}{'/' * os.path.isdir(path)}" for path in paths]
