"""Splits a command line by a command's declaration.

Only a declared short option, standing alone, is one: `-1e-3`, `-inf` and `-log(x)` are operands. That rule is not
argparse's or typer's, and typer would add 100 ms to every start.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from tilecli.declaration.command import Parameter
from tilecli.declaration.parameter_types import FLAG
from tilecli.errors import InputError, suggestion


def split(command: str, words: Sequence[str], parameters: Iterable[Parameter]) -> tuple[list[str], dict[str, Any]]:
    """The positional words, and each option's text by parameter name."""
    options = {p.spelling: p for p in parameters if not p.positional}
    options |= {p.short: p for p in options.values() if p.short}
    positional, named, rest = list[str](), dict[str, Any](), iter(words)
    for word in rest:
        spelling, has_value, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if word == "--":
            positional += rest
        elif spelling in options:
            option = options[spelling]
            if not has_value:
                value = "true" if option.kind is FLAG else next(rest, "--")
            if not has_value and (value.startswith("--") or value in options):
                raise InputError(f"{spelling} needs a value", f"write {spelling} {option.kind.metavar}")
            if option.kind.is_operand and option.name in named:
                raise InputError(f"{spelling} is given twice", "give one, or combine them with `tilecli eval`")
            named[option.name] = value
        elif word.startswith("--"):
            raise InputError(f"`{command}` has no option {spelling}", suggestion(spelling, options))
        else:
            positional.append(word)
    return positional, named
