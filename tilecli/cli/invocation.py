"""Reads a command's words into a job, and into the options that say how its outcome is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from tilecli.declaration import commands
from tilecli.declaration.command import Command, Takes, parameters_of
from tilecli.declaration.parameter_types import FLAG, PATH, repeatable
from tilecli.declaration.splitting import split
from tilecli.errors import TileError
from tilecli.jobs.running import Job


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """The options that every command takes on the command line."""

    json: Annotated[bool, Takes(FLAG, "Print the record as JSON in place of the table.")] = False
    report: Annotated[
        tuple[str, ...], Takes(repeatable(PATH), "Write the record to a .json, .csv, .md or JUnit .xml file.")
    ] = ()
    quiet: Annotated[bool, Takes(FLAG, "Print nothing but errors.", "-q")] = False
    help: Annotated[bool, Takes(FLAG, "Show this message and exit.", "-h")] = False


class Invocation(NamedTuple):
    """All that one command line asks for."""

    command: Command
    # The job, or the error in its arguments. Such an error has a record too, for --json and --report.
    job: Job | TileError
    presentation: Presentation
    # The job's operands and option values as they were typed. Any of them may name a file.
    values: tuple[str, ...]


def parse(command: Command, words: Sequence[str]) -> Invocation:
    """Reads the words after a command's name. It raises if they cannot be split into operands and options."""
    common = parameters_of(Presentation)
    positional, named = split(command.name, words, [*command.parameters.values(), *common])
    presentation = Presentation(**{p.name: p.type.parse(named.pop(p.name)) for p in common if p.name in named})
    values = [*positional]
    for value in named.values():
        values += value if isinstance(value, list) else [value]
    job: Job | TileError
    try:
        job = Job(command.name, command.bind(positional, named))
    except TileError as error:
        job = error
    return Invocation(command, job, presentation, tuple(values))


def well_formed(words: Sequence[str]) -> Invocation | None:
    """Reads a whole command line that is a job with sound arguments. Any other line is the Typer app's to answer."""
    if not words or words[0] not in commands.NAMES:
        return None
    try:
        invocation = parse(commands.find(words[0]), words[1:])
    except TileError:
        return None
    return None if invocation.presentation.help or isinstance(invocation.job, TileError) else invocation
