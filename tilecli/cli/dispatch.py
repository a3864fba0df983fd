"""Runs the command that the words name, and shows its outcome."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TextIO

import tilecli
from tilecli.cli.progress import ProgressBar
from tilecli.declaration import commands
from tilecli.declaration.command import Command, Takes, parameters_of
from tilecli.declaration.parameter_types import FLAG, PATH
from tilecli.declaration.splitting import split
from tilecli.errors import TileError
from tilecli.files.atomic import inherited_descriptor
from tilecli.jobs.requests import files_named
from tilecli.jobs.running import Job, Session, run_job
from tilecli.reports.records import Interrupted, InterruptionError, Outcome, Record
from tilecli.reports.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

# In a log or a pipe there is no width to fit, and nothing should be cut.
_LOG_COLUMNS = 160
_STYLE_CODES = {"bold": 1, "dim": 2, "red": 31}
_MOST_ERRORS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """The options of every command line."""

    json: Annotated[bool, Takes(FLAG, "Print the record as JSON in place of the table.")] = False
    report: Annotated[str | None, Takes(PATH, "Write the record to a .json, .csv, .md or JUnit .xml file.")] = None
    quiet: Annotated[bool, Takes(FLAG, "Print nothing but errors.", "-q")] = False
    help: Annotated[bool, Takes(FLAG, "Show this page.", "-h")] = False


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
        _complain([Record(words[0]).fail(error)])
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
    session, report = Session(previews=not (shown.quiet or shown.json), is_alone=True), None
    if shown.report:
        from tilecli.reports.file import Report

        report = Report(shown.report)
        for word in (*positional, *named.values()):  # now, as a job that fails early never opens them all
            for path in files_named(word):
                report.guard(path)
        session.guard = report.guard
    outcome = _outcome(command, positional, named, session, watched=sys.stderr.isatty() and not shown.quiet)
    failures = [record for record in outcome.records if record.exit_code]
    try:
        if report:  # first, as standard output may be closed
            report.write(outcome)
    except TileError as error:
        failures.append(Record(command.name).fail(error))
    stream = sys.stderr if inherited_descriptor(named.get("output", "")) == 1 else sys.stdout
    is_interrupted = outcome.exit_code == InterruptionError.exit_code
    try:
        _present(outcome, shown, stream)
    except BrokenPipeError:
        if not is_interrupted:
            raise
        with suppress(OSError):  # the same Ctrl-C ended the pipe's reader
            stream.close()
    finally:
        _complain([record for record in failures if record.exit_code != InterruptionError.exit_code])
    if is_interrupted:
        raise KeyboardInterrupt
    return max((record.exit_code for record in failures), default=0)


def _outcome(
    command: Command, positional: Sequence[str], named: Mapping[str, str], session: Session, *, watched: bool
) -> Outcome:
    with ExitStack() as watching:
        if watched:
            bar = ProgressBar(command.name)
            watching.callback(bar.close)
            session.progress, session.announce = bar.update, bar.announce
        try:
            return run_job(Job(command.name, command.bind(positional, named)), session)
        except TileError as error:
            return Outcome([Record(command.name).fail(error)], seconds=0.0 if command.many_records else None)
        except Interrupted as interruption:
            return interruption.outcome


def _present(outcome: Outcome, shown: Presentation, stream: TextIO) -> None:
    if shown.json:
        from tilecli.reports.formats import as_json

        stream.write(as_json(outcome))
    elif not shown.quiet:
        if outcome.display:
            _show(outcome.display(), stream)
        if outcome.shows_table and (len(outcome.records) > 1 or outcome.exit_code == 0):
            _show_table(outcome, stream)
    stream.flush()


def _show_table(outcome: Outcome, stream: TextIO) -> None:
    from tilecli.reports.table import timing_table

    columns = (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else _LOG_COLUMNS
    is_styled = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [
        f"\x1b[{_STYLE_CODES[style]}m{text}\x1b[0m\n" if style and is_styled else f"{text}\n"
        for text, style in timing_table(outcome, columns)
    ]
    _write("".join(lines), stream)


def _show(renderable: "RenderableType", stream: TextIO) -> None:
    from rich.console import Console

    console = Console(file=stream, width=None if stream.isatty() else _LOG_COLUMNS, highlight=False)
    with console.capture() as shown:  # left to write by itself, rich would meet a closed pipe with a silent exit 1
        console.print(renderable)
    _write(shown.get(), stream)


def _write(text: str, stream: TextIO) -> None:
    stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))


def _complain(failures: Sequence[Record]) -> None:
    for record in failures[:_MOST_ERRORS_SHOWN]:
        print(f"error: {printable(record.message or '')}", file=sys.stderr)
        for line in (record.excerpt or "").splitlines():
            print(f"  {printable(line)}", file=sys.stderr)
        if record.hint:
            print(f"hint: {printable(record.hint)}", file=sys.stderr)
    if more := len(failures[_MOST_ERRORS_SHOWN:]):
        print(f"error: {more:,} more failed; --report lists them all", file=sys.stderr)
