"""Runs the command that the words name, and shows its outcome."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TextIO

import tilecli
from tilecli import commands, kinds
from tilecli.cli.parsing import split
from tilecli.cli.progress import ProgressBar
from tilecli.declaration import Command, Takes, parameters_of
from tilecli.errors import TileError
from tilecli.jobs import Job, Session, run_job
from tilecli.records import Outcome, Record
from tilecli.reports.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """The options of every command line."""

    json: Annotated[bool, Takes(kinds.FLAG, "Print the record as JSON in place of the table.")] = False
    quiet: Annotated[bool, Takes(kinds.FLAG, "Print nothing but errors.", "-q")] = False
    help: Annotated[bool, Takes(kinds.FLAG, "Show this page.", "-h")] = False


def dispatch(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        from tilecli.cli.help import overview

        _show(overview(), sys.stdout if words else sys.stderr)
        return 0 if words else 2
    if words[0] == "--version":
        print(f"tilecli {tilecli.__version__}")
        return 0
    try:
        return _run(commands.find(words[0]), words[1:])
    except TileError as error:
        _complain(str(error), error.hint)
        return error.exit_code


def _run(command: Command, words: Sequence[str]) -> int:
    parameters = [*command.parameters.values(), *parameters_of(Presentation)]
    positional, named = split(command.name, words, parameters)
    shown = Presentation(
        **{p.name: p.kind.parse(named.pop(p.name)) for p in parameters_of(Presentation) if p.name in named}
    )
    if shown.help:
        from tilecli.cli.help import command_help

        _show(command_help(command, parameters), sys.stdout)
        return 0
    try:
        job = Job(command.name, command.bind(positional, named))
    except TileError as error:
        outcome = Outcome([Record(command.name)])
        outcome.records[0].fail(error)
    else:
        with closing(ProgressBar(command.name)) as bar:
            watched = sys.stderr.isatty() and not shown.quiet
            outcome = run_job(job, Session(bar.update if watched else None, previews=not (shown.quiet or shown.json)))
    _present(outcome, command, shown, sys.stderr if named.get("output") in ("-", "/dev/stdout") else sys.stdout)
    return outcome.exit_code


def _present(outcome: Outcome, command: Command, shown: Presentation, stream: TextIO) -> None:
    if shown.json:
        from tilecli.reports.formats import as_json

        stream.write(as_json(outcome, many_records=command.many_records))
    elif not shown.quiet:
        if outcome.display:
            _show(outcome.display(), stream)
        if any(record.status == "ok" for record in outcome.records):
            from tilecli.reports.table import timing_table

            _show(timing_table(outcome.records), stream)
    for record in outcome.records:
        if record.exit_code:
            _complain(record.message or "", record.hint)


def _show(renderable: "RenderableType", stream: TextIO) -> None:
    from rich.console import Console

    # In a log or a pipe there is no width to fit, and nothing should be cut.
    Console(file=stream, width=None if stream.isatty() else 160, highlight=False).print(renderable)


def _complain(message: str, hint: str | None) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    if hint:
        print(f"hint: {printable(hint)}", file=sys.stderr)
