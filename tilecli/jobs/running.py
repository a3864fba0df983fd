"""Runs one job, whichever door it came in by, and records it."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tilecli import files
from tilecli.backend import registry
from tilecli.compiler.graph import Node
from tilecli.declaration import commands
from tilecli.declaration.command import Command
from tilecli.errors import InputError, as_tile_error
from tilecli.jobs.requests import Request, StrictRequest, make_request, path_options, tool_arguments
from tilecli.reports.preview import Corners, preview
from tilecli.reports.records import Display, Interrupted, Outcome, Record, stacked
from tilecli.runtime import residency
from tilecli.runtime.executor import Executor, Progress
from tilecli.system import clock
from tilecli.views import View

_WRITING = frozenset({"output", "in_place", "save"})


class Job(NamedTuple):
    command: str
    # As `Command.bind` gives them. An operand may also be a `View`.
    arguments: Mapping[str, Any]
    name: str | None = None
    # What its paths are relative to.
    folder: str = ""


@dataclass
class Session:
    """A session is what a door provides for a job: hooks, and ways to open operands and to receive results."""

    progress: Progress | None = None
    # Sees each path that a job is about to read or write, and may refuse it.
    guard: Callable[[str], None] = lambda path: None
    # Whether an operation's result is wanted afterwards. One with a file stays on the device too, if there is room.
    keeps_results: bool = False
    previews: bool = False
    # The bytes that earlier jobs' results still take.
    live_bytes: int = 0
    # Sees the whole file of each output that has one, just before they are committed, and may refuse them.
    # A folder is given as the path of its draft.
    before_commit: Callable[[Sequence[View | str | None]], None] | None = None
    # Whether the job's destination was found fit before, so that only writing need look at it again.
    is_checked: bool = False
    # Whether no other job follows, which might want a pipe's bytes again.
    is_alone: bool = False
    # Told what a command with many jobs is doing now.
    announce: Callable[[str], None] = lambda text: None
    # Takes the text of --print, piece by piece.
    printer: Callable[[Iterable[str]], None] = lambda pieces: sys.stdout.writelines(pieces)
    # Whether the result, or one made from it, replaces a file that an earlier job has read.
    reaches_input: bool = False
    # Whether `run_job` raises a failure, instead of noting it in the record.
    raises: bool = False

    def executor(self, record: Record, backend: str | None, device: str | None, memory: int | None) -> Executor:
        """Chooses a device for the record's flops, and notes it there."""
        return self.executor_on(registry.choose(backend, device, record.flops), record, memory)

    def executor_on(self, choice: registry.Choice, record: Record, memory: int | None) -> Executor:
        record.backend, record.device, record.reason = (
            choice.device.info.backend,
            choice.device.info.name,
            choice.reason,
        )
        return Executor(choice.device, memory, self.progress, self.live_bytes)

    def open(self, operand: Any, folder: str = "") -> View:
        if isinstance(operand, View):
            return operand
        view = files.open_array(str(operand), folder)
        self.guard(view.memory.path)
        return view

    def request(self, command: Command, job: Job) -> Request:
        """Opens an operation's operands, and finds its program."""
        opener = partial(self.open, folder=job.folder)
        request = make_request(command, job.arguments, opener, job.folder, validates=not self.is_checked)
        return StrictRequest(*request) if self.reaches_input else request

    def executor_for(self, request: Request, record: Record) -> Executor:
        settings, holder = request.settings, residency.holder(request.arrays)
        if holder and registry.requested(settings.backend, settings.device) == (registry.AUTO, None):
            return self.executor_on(registry.Choice(holder, "its operand is there already"), record, settings.memory)
        return self.executor(record, settings.backend, settings.device, settings.memory)

    def room_for(self, request: Request, executor: Executor, index: int, file: View | None) -> View:
        """Returns the view in which to compute an output."""
        dtype, shape = request.outputs[index].dtype, request.outputs[index].shape
        if self.keeps_results and index == 0:
            return executor.lasting(dtype, shape, file)
        if file:
            return file
        if request.settings.print and index == 0:
            return executor.temporary(dtype, shape, request.arrays)
        if request.settings.check or request.plan.flops:
            return executor.temporary(dtype, shape)
        return View.dense(Corners(dtype, shape), dtype, shape)


def run_job(job: Job, session: Session) -> Outcome:
    """Runs and times any command. A failure is in the outcome's record, not raised.

    An interruption is raised as `Interrupted`.
    """
    command = commands.find(job.command)
    record = Record(job.command, job.name)
    began, interruption = time.perf_counter(), None
    with clock.Clock().running() as stages:
        try:
            outcome = (run_operation if command.is_operation else _run_tool)(command, job, session, record)
        except Exception as error:
            if session.raises:
                raise as_tile_error(error) from error.__cause__
            outcome = Outcome([record.fail(as_tile_error(error))])
        except KeyboardInterrupt as signal:
            interruption = signal if isinstance(signal, Interrupted) else Interrupted.during(record)
            outcome = interruption.outcome
    seconds = time.perf_counter() - began
    if command.many_records:
        outcome.seconds = seconds
    else:
        for each in outcome.records:
            each.name = job.name
            each.seconds = {str(name): spent for name, spent in stages.seconds.items()} | {"total": seconds}
            each.overlapped = [name for name in clock.STAGES if name in stages.overlapped]
            if command.is_operation and (shares := stages.route_shares()):
                each.details["routes"] = shares
    if interruption:
        raise interruption
    return outcome


def _run_tool(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    command.validate(job.arguments)
    views: list[View] = []

    def opened(operand: Any) -> View:
        views.append(session.open(operand, job.folder))
        return views[-1]

    paths = {name: os.path.join(job.folder, path) for name, path in path_options(command, job.arguments).items()}
    for path in paths.values():
        session.guard(path)
    outcome: Outcome = command.call(tool_arguments(command, job.arguments, opened) | paths, session)
    if outcome.exit_code != InputError.exit_code:  # a damaged member is reported already, beside the others
        files.verify_unchanged(views)
    if not outcome.records:  # a report needs one
        record.details["result"] = outcome.document
        outcome.records, outcome.shows_table = [record], False
    return outcome


def run_operation(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    """Runs an operation for the command line, a batch or Python, and fills in its record. A failure is raised."""
    if job.arguments.get("include") or job.arguments.get("exclude"):
        return _run_on_checkpoints(command, job, session, record)
    try:
        if _WRITING.isdisjoint(job.arguments):  # it has no file to wait its turn for
            return _run_request(session.request(command, job), job, session, record)
        with files.in_turn(partial(session.request, command, job), lambda request: request.destinations) as request:
            return _run_request(request, job, session, record)
    except files.CheckpointError:  # while it is being handled, the pipes that were opened so far stay open
        return _run_on_checkpoints(command, job, session, record)


def _run_on_checkpoints(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    from tilecli.jobs import memberwise

    return memberwise.run(command, job, session, record)


def _run_request(request: Request, job: Job, session: Session, record: Record) -> Outcome:
    root, outputs, settings = request.root, request.files, request.settings
    for output in outputs:
        session.guard(output.destination.path)
    record.dtype, record.shape, record.flops = root.dtype.name, root.shape, request.plan.flops
    record.output = request.destination.path if request.destination else None
    executor = session.executor_for(request, record)
    request.arrays[:] = [residency.direct(array, executor.device) for array in request.arrays]
    displays = [_explain(request, executor, record)] if job.arguments.get("explain") else []
    if settings.plot:
        session.guard(settings.plot)
    if settings.judge is not None:
        _judge(request, session.open(settings.judge, job.folder), executor, record)
        return Outcome([record], display=stacked(displays))
    once = session.is_alone and not settings.check and request.plan.suited(executor, request.arrays).is_one_pass
    if once:
        files.allow_flow(request.arrays)
    # A Python call is not timed, and its record is not seen, so it does not wait for a GPU to give a 0-d value.
    is_recorded = clock.current() is not None
    reads_back = settings.print or (is_recorded and not root.shape)

    def fill(targets: Sequence[View | None]) -> View | None:
        """Computes the outputs, and returns the result if it is anywhere but in its file."""
        results = [session.room_for(request, executor, index, file) for index, file in enumerate(targets)]
        if is_recorded:
            inputs = [request.arrays[node.attribute] for node in request.plan.inputs]
            record.bytes = sum([view.nbytes for view in (*inputs, *results)])
        record.details |= execute(request, executor, *results)
        if settings.print or not outputs:
            files.verify_unchanged(request.arrays)
        if reads_back:
            displays.extend(_show_values(results[0], executor, session, record, prints=settings.print))
        for index, file in enumerate(targets):
            if file:
                executor.deliver(results[index], file)
        return None if results[0] is targets[0] else results[0]

    if outputs:
        # A pipe is fed early only if no other file has yet to succeed, and the result is not read back.
        flows = once and len(outputs) == 1 and not reads_back
        with clock.stage("write"), files.create_outputs(outputs, request.arrays, once=flows) as created:
            remaining = iter(created)
            targets = [next(remaining) if destination else None for destination in request.destinations]
            result = fill(targets)
            if session.before_commit:
                session.before_commit(targets)
    else:
        result = fill([None] * len(request.outputs))
    if result and session.previews and not (request.destination or reads_back):
        displays.append(preview(result, executor))
    return Outcome(
        [record], result and residency.portable(result, executor.device), stacked(displays) if displays else None
    )


def _show_values(result: View, executor: Executor, session: Session, record: Record, *, prints: bool) -> list[Display]:
    """Prints the values if it is asked to, notes a 0-d result's in the record, and returns what people see of that."""
    from tilecli.jobs import printing

    if not result.shape:
        record.details["value"] = printing.value_of(result, executor)
    if prints:
        session.printer(printing.text_of(result, executor))
    return [printing.display(result, executor)] if session.previews and not prints else []


def _judge(request: Request, got: View, executor: Executor, record: Record) -> None:
    from tilecli.jobs.checking import judge

    record.dtype, record.bytes = got.dtype.name, sum([view.nbytes for view in (*request.arrays, got)])
    try:
        with clock.stage("check"):
            record.details["judge"] = judge(request, executor, residency.direct(got, executor.device))
    finally:  # a verdict on files that changed meanwhile is none
        files.verify_unchanged([*request.arrays, got])


def _explain(request: Request, executor: Executor, record: Record) -> Display:
    from tilecli.compiler import explain

    record.details["plan"] = explain.describe(request.plan, executor, request.arrays, request.program.names[1:])
    return lambda: explain.display(record.details["plan"])


def execute(request: Request, executor: Executor, *results: View) -> dict[str, Any]:
    """Fills a view for each output, under the rules for overflow and --check. Returns details for the record."""
    intermediates: dict[Node, View] = {}
    overflows = request.overflows()
    with clock.stage("kernel"):
        request.run(executor, results, intermediates if request.settings.check else None, overflows)
        if clock.current():
            executor.device.wait()
    details: dict[str, Any] = {"overflows": overflows.count} if overflows.count else {}
    if len(results) > 1:
        named = zip(request.program.names[1:], request.destinations[1:], results[1:], strict=True)
        details["saved"] = [
            {"name": name, "output": file and file.path, "dtype": view.dtype.name, "shape": list(view.shape)}
            for name, file, view in named
        ]
    if request.settings.check:
        with clock.stage("check"):
            from tilecli.jobs.checking import check

            verdicts = check(request, executor, results, intermediates)
        for entry, verdict in zip([details, *details.get("saved", ())], verdicts, strict=True):
            entry["check"] = verdict
    return details
