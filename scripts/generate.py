"""Rewrites the files that come from the commands' declarations. A test fails while one is out of date."""

import json
import re
from pathlib import Path

from tilecli.api import functions
from tilecli.batch.schema import schema
from tilecli.cli import help
from tilecli.cli.invocation import Presentation
from tilecli.declaration import commands
from tilecli.declaration.command import REQUIRED, Settings, parameters_of
from tilecli.declaration.parameter_types import (
    DTYPE,
    PATH,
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
    DTYPE.parse: "DTypeLike | Any",
    parse_flag: "bool",
}
_BY_METAVAR = {"N|NAME": "int | str", "N": "int", "NUMBER": "float"}

# The reference's sections after the first, which takes every other command, each with the page that explains it.
_FAMILIES = {
    ("Expressions", "expressions.md"): "eval reduce",
    ("Matrices", "matrices.md"): "gemm trmm trsm symm hemm syrk herk syr2k her2k",
    ("Solving", "solving.md"): "cholesky solve inverse",
    ("Quantization", "quantization.md"): "quantize dequantize",
    ("Checking", "checking.md"): "gen info compare smoke",
    ("Batches", "batches.md"): "run",
    ("Timing", "bench.md"): "bench",
    ("Backends", "backends.md"): "backends",
}


def _python_type(parameter):
    given = parameter.type
    if given.is_operand or given is PATH or parameter.name == "file":
        named = "_Operand" if given.is_operand else "_Path"
        named += " | dict[str, Any]" * (parameter.name == "weights")
    elif parameter.name in ("block", "dtype"):
        named = _PYTHON_TYPES[parse_shape if parameter.name == "block" else DTYPE.parse]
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


def _option(parameter):
    """Returns a parameter's list item, without the long lists of types and operations that --help spells out."""
    meaning, choices = help.meaning(parameter), parameter.type.choices
    if {"c128", "axpby"} & set(choices):
        meaning = meaning.replace(f" Choices: {', '.join(choices)}.", "")
    return f"- `{_spellings(parameter)}`: {meaning}"


def _family(title, page, members, common):
    """Returns a section that lists some commands, and then each of their options once, under those that take it."""
    summaries, takers, groups = [], {}, {}
    for command in members:
        usage = command.usage.removeprefix("tilecli ").removesuffix(" [OPTIONS]")
        if command.replaces:
            usage = re.sub(rf"\b{command.replaces.upper()}\b", r"\g<0>*", usage)
        own = [each for each in parameters_of(command.function) if not each.positional or "Choices" in _option(each)]
        shared = [f"`{each.spelling}`" for each in own if _option(each) in common]
        summary = command.description.splitlines()[0] + f" It takes {', '.join(shared)}." * bool(shared)
        summaries.append(f"- `{usage}`: {summary}")
        for option in map(_option, own):
            if option not in common:
                takers.setdefault(option, []).append(command.name)
    for option, names in takers.items():
        groups.setdefault(", ".join(names), []).append(option)
    options = ["\n".join([f"Options of {names}:", *listed]) for names, listed in groups.items()]
    return [f"## [{title}]({page})", "\n".join(summaries), *options]


def command_reference():
    every, settings = ([*map(_option, parameters_of(group))] for group in (Presentation, Settings))
    tools = [f"`{name}`" for name in commands.NAMES if not commands.find(name).is_operation]
    sections = [
        "# Command reference",
        "`scripts/generate.py` writes this page. `tilecli COMMAND --help` adds notes and examples.\n"
        "A `*` marks the operand that `--in-place` replaces.",
        "## Options of every command",
        "\n".join(every),
        "## Options of every operation",
        f"The operations are all commands but {', '.join(tools)}.",
        "\n".join(settings),
    ]
    unlisted = [name for name in commands.NAMES if not any(name in names.split() for names in _FAMILIES.values())]
    families = {("Arithmetic", "numerics.md"): " ".join(unlisted), **_FAMILIES}
    for (title, page), names in families.items():
        sections += _family(title, page, map(commands.find, names.split()), settings)
    return "\n\n".join(sections) + "\n"


GENERATED = {
    "tilecli/__init__.pyi": type_stub,
    "docs/reference.md": command_reference,
    "configs/batch.schema.json": lambda: json.dumps(schema()) + "\n",
}

if __name__ == "__main__":
    for path, write in GENERATED.items():
        (ROOT / path).write_text(write())
