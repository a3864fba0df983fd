"""Free expressions."""

import keyword
import unicodedata
from typing import Annotated, Any

from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import FLAG, OPERAND, TEXT, Kind, Named, parse_operand
from tilecli.errors import InputError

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


_NAMED = Kind("NAME=FILE", _parse_named, OPERAND.schema, is_operand=True)


@operation(replaces="inputs")
def evaluate(
    expr: Annotated[str, Takes(TEXT, "Statements in Python's syntax; the last one is the result.")],
    *inputs: Annotated[tuple[str, Node], Takes(_NAMED, "NAME=FILE or NAME=NUMBER, for each name that it uses.")],
    explain: Annotated[bool, Takes(FLAG, "Also show the plan and the generated source.")] = False,
) -> Node:
    """Compute an expression in as few passes over the data as it allows.

    For example: tilecli eval 'e = exp(x - row_max(x)); e / row_sum(e)' x=x.npy
    """
    from tilecli.expressions.reader import read

    given: dict[str, Node] = {}
    for name, operand in inputs:
        if name in given:
            raise InputError(f"`{name}` is given twice", "give each operand a name of its own")
        given[name] = operand
    if sum(operand.op == "input" for operand in given.values()) > MOST_ARRAYS:
        raise InputError(f"an expression takes at most {MOST_ARRAYS} arrays", "compute it in several jobs")
    return read(expr, given)
