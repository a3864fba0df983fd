"""Help pages, from the commands' declarations."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

import tilecli
from tilecli.declaration import commands
from tilecli.declaration.command import REQUIRED, Command, Parameter
from tilecli.declaration.parameter_types import FLAG


def _section(title: str, rows: Iterable[tuple[str, str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    grid.add_column(style="cyan", max_width=32, overflow="fold")
    grid.add_column()
    for row in rows:
        grid.add_row(*map(Text, row))
    return Group(Text(f"\n{title}", style="bold"), grid) if grid.row_count else Group()


def overview() -> RenderableType:
    found = [commands.find(name) for name in commands.NAMES]
    summaries = [(command.is_operation, (command.name, command.description.partition("\n")[0])) for command in found]
    return Group(
        Text(f"usage: tilecli COMMAND [OPERANDS] [OPTIONS]\n\n{tilecli.__doc__}"),
        _section("Operations", (row for is_operation, row in summaries if is_operation)),
        _section("Other commands", (row for is_operation, row in summaries if not is_operation)),
        Text("\n`tilecli COMMAND --help` describes one, and `tilecli --version` prints the version."),
    )


def describe(parameter: Parameter) -> tuple[str, str]:
    """Its spellings with their value, and its help with its default."""
    spellings = ", ".join(filter(None, (parameter.short, parameter.spelling)))
    shows_default = parameter.default not in (None, REQUIRED, ()) and parameter.kind is not FLAG
    return (
        spellings if parameter.positional else f"{spellings} {parameter.kind.metavar}".strip(),
        parameter.help + (f" Default: {parameter.default}." if shows_default else ""),
    )


def command_help(command: Command, parameters: list[Parameter]) -> RenderableType:
    replaces = f"\n\n--in-place replaces {command.replaces.upper()}." if command.replaces else ""
    return Group(
        Text(f"usage: {command.usage}\n\n{command.description}{replaces}"),
        _section("Operands", (describe(each) for each in parameters if each.positional)),
        _section("Options", (describe(each) for each in parameters if not each.positional)),
    )
