"""Free expressions."""

import keyword
import os
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any

from tilecli.compiler.graph import Node
from tilecli.declaration.command import Saved, Settings, Takes, operation, parameters_of
from tilecli.declaration.parameter_types import FLAG, OPERAND, TEXT, Named, ParameterType, parse_operand
from tilecli.errors import InputError, nearest

MOST_ARRAYS = 64


def _parse_named(given: Any) -> Named:
    if isinstance(given, Named):
        name, operand = given
    else:
        name, _, operand = given.partition("=") if isinstance(given, str) else ("", "", "")
    name = unicodedata.normalize("NFKC", str(name))  # as Python's parser does to names
    if not name.isidentifier() or (isinstance(operand, str) and not operand):
        shown = f"`{given}`" if isinstance(given, str) else "an operand"
        raise InputError(
            f"{shown} has no name to use in the expression", "write it like x=x.npy, and quote the expression"
        )
    if keyword.iskeyword(name):
        raise InputError(f"`{name}` is a word of Python's syntax, and cannot name an operand", "choose another name")
    return Named(name, parse_operand(operand))


_NAMED = ParameterType("NAME=FILE", _parse_named, OPERAND.schema, is_operand=True)


def _parse_saved(given: Any) -> Saved:
    """Reads NAME=FILE, or a pair from a mapping."""
    name, path = given if isinstance(given, tuple) else (*str(given).split("=", 1), None)[:2]
    name = unicodedata.normalize("NFKC", str(name))
    if not name.isidentifier() or not (path is None or (path and isinstance(path, str | os.PathLike))):
        shown = f"{name}={path}" if isinstance(given, tuple) else given
        raise InputError(f"`{shown}` is not a value's name and a file", "write it like s=s.npy")
    return Saved(name, os.fspath(path) if path else None)


def _parse_save(given: Any) -> tuple[Saved, ...]:
    items = given.items() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    saved: dict[str, Saved] = {}
    for each in map(_parse_saved, items):
        if saved.setdefault(each.name, each) is not each:
            raise InputError(f"`{each.name}` is saved twice", "for a second copy, give the value another name too")
    return tuple(saved.values())


SAVE = ParameterType("NAME=FILE", _parse_save, {"type": ["string", "array", "object"]}, is_repeatable=True)


def _option_like(name: str) -> str | None:
    return nearest(name, [*(parameter.name for parameter in parameters_of(Settings)), "explain", "save"])


def _unused(name: str) -> InputError:
    message = f"the expression does not use `{name}`"
    if option := _option_like(name):
        hint = f"write --{option.replace('_', '-')} on the command line, and `{option}` in a batch or in Python"
        return InputError(f"{message}, which looks like the option `{option}`", hint)
    return InputError(message, "use it in the result, or leave it out along with any statement that names it")


def _refuse_misspelt_options(arguments: Mapping[str, Any]) -> None:
    from tilecli.expressions.reader import names_in

    mentioned = names_in(arguments["expr"])
    for name, _ in arguments.get("inputs", ()):
        if name not in mentioned and _option_like(name):
            raise _unused(name)


@operation(replaces="inputs", validate=_refuse_misspelt_options)
def evaluate(
    expr: Annotated[str, Takes(TEXT, "Statements in Python's syntax; the last one is the result.")],
    *inputs: Annotated[tuple[str, Node], Takes(_NAMED, "NAME=FILE or NAME=NUMBER, for each name that it uses.")],
    save: Annotated[tuple[Saved, ...], Takes(SAVE, "Write this named value too, in the same passes.")] = (),
    explain: Annotated[bool, Takes(FLAG, "Also show the plan and the generated source.")] = False,
) -> dict[str, Node]:
    """Compute an expression in as few passes over the data as it allows."""
    from tilecli.expressions.reader import read_several

    given: dict[str, Node] = {}
    for name, operand in inputs:
        if name in given:
            raise InputError(f"`{name}` is given twice", "give each operand a name of its own")
        given[name] = operand
    if sum(operand.op == "input" for operand in given.values()) > MOST_ARRAYS:
        raise InputError(f"an expression takes at most {MOST_ARRAYS} arrays", "compute it in several jobs")
    names = [each.name for each in save]
    outputs, used = read_several(expr, given, names)
    if unused := [name for name in given if name not in used]:
        raise _unused(unused[0])
    return dict(zip(("", *names), outputs, strict=True))
