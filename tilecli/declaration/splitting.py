"""Splits the words of a command line into operands and options, by a command's declaration.

A word with one dash is an option only if it is exactly a declared short one, so `-1e-3`, `-inf` and `-log(x)` are
operands. Typer's own parser would read the last as `-l -o 'g(x)'`, so the Typer app splits its words here too.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from tilecli.declaration.command import Parameter
from tilecli.declaration.parameter_types import FLAG
from tilecli.errors import InputError, suggestion


def split(command: str, words: Sequence[str], parameters: Iterable[Parameter]) -> tuple[list[str], dict[str, Any]]:
    """Returns the positional words, and each option's text by parameter name: a list of them if it is repeatable."""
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
                value = "true" if option.type is FLAG else next(rest, "--")
            if not has_value and (value.startswith("--") or value in options):
                raise InputError(f"{spelling} needs a value", f"write {spelling} {option.type.metavar}")
            if option.type.is_repeatable:
                named.setdefault(option.name, []).append(value)
            elif option.name in named and option.type is not FLAG:
                raise InputError(f"{spelling} is given twice", _instead_of_repeating(option, named[option.name], value))
            else:
                named[option.name] = value
        elif word.startswith("--"):
            raise InputError(f"`{command}` has no option {spelling}", suggestion(spelling, options))
        else:
            positional.append(word)
    return positional, named


def _instead_of_repeating(option: Parameter, first: str, second: str) -> str:
    if option.type.is_operand:
        return "give one, or combine them with `tilecli eval`"
    if option.type.metavar.endswith(",..."):
        return f"list the values in one word: {option.spelling} {first},{second}"
    return "give it once" if first == second else f"it takes one value: keep `{first}` or `{second}`"
