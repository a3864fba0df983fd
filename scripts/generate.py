"""Rewrites the files that come from the commands' declarations. A test fails while one is out of date."""

import json
import textwrap
from pathlib import Path

from tilecli.api import functions
from tilecli.batch.schema import schema
from tilecli.cli import help
from tilecli.cli.invocation import Presentation
from tilecli.declaration import commands
from tilecli.declaration.command import REQUIRED, Settings, parameters_of
from tilecli.declaration.parameter_types import (
    PATH,
    parse_dtype,
    parse_flag,
    parse_integer,
    parse_real,
    parse_scalar,
    parse_shape,
    parse_size,
)

ROOT = Path(__file__).resolve().parent.parent

_STUB_HEAD = '''"""Written by scripts/generate.py from the commands' declarations."""
# fmt: off
# ruff: noqa: E501

from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack

from numpy.typing import ArrayLike, DTypeLike, NDArray

# An array of the operands' library; None where the result goes to a file.
_Result: TypeAlias = NDArray[Any] | Any
_Path: TypeAlias = str | PathLike[str]

class _SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _SupportsDLPack | _Path

__version__: str

def load(spelling: _Path) -> NDArray[Any]: ...
def save(path: _Path, array: ArrayLike | _SupportsDLPack) -> None: ...
'''
_PYTHON_TYPES = {
    parse_scalar: "complex",
    parse_real: "float",
    parse_integer: "int",
    parse_shape: "tuple[int, ...] | int | str",
    parse_size: "int | str",
    parse_dtype: "DTypeLike | Any",
    parse_flag: "bool",
}
_BY_METAVAR = {"N|NAME": "int | str", "N": "int", "NUMBER": "float"}


def _python_type(parameter):
    given = parameter.type
    if given.is_operand or given is PATH or parameter.name == "file":
        named = "_Operand" if given.is_operand else "_Path"
        named += " | dict[str, Any]" * (parameter.name == "weights")
    elif parameter.name in ("block", "dtype"):
        named = _PYTHON_TYPES[parse_shape if parameter.name == "block" else parse_dtype]
    elif given.metavar.split("|") == given.schema.get("examples"):
        named = f"Literal{given.schema['examples']}".replace("'", '"')
    else:
        named = _PYTHON_TYPES.get(given.parse) or _BY_METAVAR.get(given.metavar, "str")
    if given.is_repeatable:
        takes_mapping = "object" in given.schema["type"] or parameter.name == "set"
        named = f"{named} | list[{named}]" + " | dict[str, Any]" * takes_mapping
    return named + " | None" * (parameter.default is None)


def _declared(parameter):
    default = "" if parameter.default is REQUIRED or parameter.variadic else " = ..."
    return f"{'*' * parameter.variadic}{parameter.name}: {_python_type(parameter)}{default}"


def _stub(command):
    name = {declared: public for public, declared in functions.RENAMED.items()}.get(command.name, command.name)
    own = parameters_of(command.function)
    rest, returned = ("**settings: Unpack[_Settings]", "_Result") if command.is_operation else ("", "dict[str, Any]")
    returned = "Any" if command.plan else returned  # arrays for arrays, and a record for files
    if name in functions.RENAMED:
        own, rest = [parameter for parameter in own if not parameter.variadic], "**arrays_and_settings: Any"
    named = [_declared(p) for p in own if not p.positional]
    star = ["*"] * (bool(named) and not any(p.variadic for p in own))
    listed = [*(_declared(p) for p in own if p.positional), *star, *named, rest]
    summary = command.description.partition("\n")[0]
    return f'def {name}({", ".join(filter(None, listed))}) -> {returned}:\n    """{summary}"""\n'


def type_stub():
    settings = "".join(f"    {p.name}: {_python_type(p)}\n" for p in parameters_of(Settings))
    operations = map(commands.find, (*commands.OPERATIONS, *functions.TOOLS))
    return "\n".join([_STUB_HEAD, f"class _Settings(TypedDict, total=False):\n{settings}", *map(_stub, operations)])


def _spellings(parameter):
    spellings = ", ".join(filter(None, (parameter.short, parameter.spelling)))
    return spellings if parameter.positional else f"{spellings} {help.metavar(parameter)}".strip()


def _table(parameters):
    rows = [
        [cell.replace("|", "\\|") for cell in (_spellings(parameter), help.meaning(parameter))]
        for parameter in parameters
    ]
    lines = [f"| `{spelling}` | {meaning} |" for spelling, meaning in rows]
    return "\n".join(["| Parameter | Meaning |", "| --- | --- |", *lines]) if rows else ""


def command_reference():
    """Commands that differ only in their description share a section."""
    groups = {}
    for command in map(commands.find, commands.NAMES):
        groups.setdefault((_table(parameters_of(command.function)), command.replaces), []).append(command)
    sections = [
        "# Command reference",
        "`scripts/generate.py` writes this page from the same declarations as `tilecli COMMAND --help`.\n"
        "[Using the command](commands.md) explains operands, output and exit codes.",
        f"## Options of every command\n\n{_table(parameters_of(Presentation))}",
        f"## Options of every operation\n\n{_table(parameters_of(Settings))}",
    ]
    for (table, replaces), group in groups.items():
        usages = "\n".join(command.usage for command in group)
        summaries = [command.description.partition("\n\n") for command in group]
        named = [f"- `{c.name}`: {first}" for c, (first, _, _) in zip(group, summaries, strict=True)]
        notes = [textwrap.fill(rest, 120) for rest in dict.fromkeys(rest for _, _, rest in summaries) if rest]
        sections += [f"## {', '.join(command.name for command in group)}", f"```\n{usages}\n```"]
        sections += ["\n".join(named) if len(group) > 1 else summaries[0][0], *notes]
        sections += filter(None, [replaces and f"`--in-place` replaces {replaces.upper()}.", table])
    return "\n\n".join(sections) + "\n"


GENERATED = {
    "tilecli/__init__.pyi": type_stub,
    "docs/reference.md": command_reference,
    "configs/batch.schema.json": lambda: json.dumps(schema()) + "\n",
}

if __name__ == "__main__":
    for path, write in GENERATED.items():
        (ROOT / path).write_text(write())
