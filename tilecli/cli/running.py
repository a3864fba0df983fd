"""Runs a command line's job, delivers its outcome to reports and the terminal, and settles the exit code."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tilecli.cli import terminal
from tilecli.cli.invocation import Invocation, Presentation
from tilecli.cli.progress import ProgressBar
from tilecli.errors import DiskError, TileError, as_tile_error
from tilecli.files.atomic import inherited_descriptor
from tilecli.jobs.requests import files_named, output_spellings
from tilecli.jobs.running import Job, Session, run_job
from tilecli.reports.records import Interrupted, InterruptionError, Outcome, Record

if TYPE_CHECKING:
    from tilecli.reports.file import Reports


class _Printer:
    """Writes the values of --print. If standard output fails, the job still goes on to write its files."""

    def __init__(self) -> None:
        self.is_used = False
        self.failure: DiskError | None = None
        self.bar: ProgressBar | None = None

    def __call__(self, pieces: Iterable[str]) -> None:
        self.is_used = True
        if self.bar and sys.stdout.isatty():
            self.bar.close()
        for piece in () if self.failure else pieces:
            try:
                terminal.write(piece, sys.stdout)
            except DiskError as error:
                self.failure = error
                return


def run(invocation: Invocation) -> int:
    """Returns the exit code. An interruption is raised again, once the reports are written."""
    try:
        reports = _reports(invocation)
    except TileError as error:
        terminal.show_errors([Record(invocation.command.name).fail(error)])
        return error.exit_code
    printer = _Printer()
    outcome = _outcome(invocation, reports, printer)
    undelivered = _deliver(invocation, outcome, reports, printer)
    failures = [record for record in outcome.records if record.exit_code]
    # Whoever sees a failure may run the job again, and so apply an update twice.
    if any(_has_written(record) and record.status == "ok" for record in outcome.records):
        for lost in undelivered:
            terminal.say(f"warning: {lost} (the result is in place)")
    else:
        failures += [Record(invocation.command.name).fail(lost) for lost in undelivered]
    terminal.show_errors([record for record in failures if record.exit_code != InterruptionError.exit_code])
    code = max((record.exit_code for record in failures), default=0)
    if code == InterruptionError.exit_code:
        raise KeyboardInterrupt
    return code


def _has_written(record: Record) -> bool:
    return bool(record.output or record.details.get("saved"))


def _reports(invocation: Invocation) -> "Reports | None":
    if not invocation.presentation.report:
        return None
    from tilecli.reports.file import Reports

    reports = Reports(invocation.presentation.report)
    for value in invocation.values:  # now, as a job that fails early never opens them all
        for path in files_named(value):
            reports.guard(path)
    return reports


def _outcome(invocation: Invocation, reports: "Reports | None", printer: _Printer) -> Outcome:
    command, job, presentation, _ = invocation
    if isinstance(job, TileError):
        return Outcome([Record(command.name).fail(job)], seconds=0.0 if command.many_records else None)
    previews = not (presentation.quiet or presentation.json or job.arguments.get("print"))
    session = Session(previews=previews, is_alone=True, printer=printer)
    if reports:
        session.guard = reports.guard
    with ExitStack() as stack:
        if session.previews:
            stack.enter_context(terminal.preloading_rich())
        if sys.stderr.isatty() and not presentation.quiet:
            printer.bar = bar = ProgressBar(command.name)
            stack.callback(bar.close)
            session.progress, session.announce = bar.update, bar.announce
        try:
            return run_job(job, session)
        except Interrupted as interruption:
            return interruption.outcome


def _deliver(invocation: Invocation, outcome: Outcome, reports: "Reports | None", printer: _Printer) -> list[TileError]:
    """Writes each report and prints the outcome, and returns what went wrong. One failure does not stop the rest."""
    errors: list[TileError] = []
    if reports:
        for path in reports.paths:
            with _noting_failure(errors):
                reports.write(path, outcome)
    arguments = invocation.job.arguments if isinstance(invocation.job, Job) else {}
    with _noting_failure(errors):
        try:
            outcome.shows_table &= not arguments.get("print")
            is_taken = printer.is_used or 1 in map(inherited_descriptor, output_spellings(arguments))
            _print(outcome, invocation.presentation, is_taken)
            if printer.failure:
                raise printer.failure
        except terminal.ClosedPipeError:
            # The reader has seen all that it wants. That matters only if showing values was all of the job.
            only_previews = invocation.command.is_operation and not (arguments.get("check") or "judge" in arguments)
            if only_previews and not any(_has_written(record) or record.exit_code for record in outcome.records):
                raise
    return errors


@contextmanager
def _noting_failure(errors: list[TileError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(as_tile_error(error))
    except KeyboardInterrupt:
        errors.append(InterruptionError("interrupted"))


def _print(outcome: Outcome, presentation: Presentation, result_is_on_stdout: bool) -> None:
    stream = sys.stderr if result_is_on_stdout else sys.stdout
    if presentation.json:
        from tilecli.reports.formats import as_json

        terminal.write(as_json(outcome), stream)
    elif not presentation.quiet:
        if outcome.display:
            terminal.draw(outcome.display(), stream)
        if outcome.shows_table and (len(outcome.records) > 1 or outcome.exit_code == 0):
            from tilecli.reports.timing_display import TimingTable

            terminal.draw(TimingTable(outcome), stream)
