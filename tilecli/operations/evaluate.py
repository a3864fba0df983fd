"""Free expressions."""

import keyword
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any

from tilecli.compiler.graph import Node
from tilecli.declaration.command import Settings, Takes, operation, parameters_of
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


def _option_like(name: str) -> str | None:
    return nearest(name, [*(parameter.name for parameter in parameters_of(Settings)), "explain"])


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
    explain: Annotated[bool, Takes(FLAG, "Also show the plan and the generated source.")] = False,
) -> Node:
    """Compute an expression in as few passes over the data as it allows."""
    from tilecli.expressions.reader import read

    given: dict[str, Node] = {}
    for name, operand in inputs:
        if name in given:
            raise InputError(f"`{name}` is given twice", "give each operand a name of its own")
        given[name] = operand
    if sum(operand.op == "input" for operand in given.values()) > MOST_ARRAYS:
        raise InputError(f"an expression takes at most {MOST_ARRAYS} arrays", "compute it in several jobs")
    root, used = read(expr, given)
    if unused := [name for name in given if name not in used]:
        raise _unused(unused[0])
    return root
