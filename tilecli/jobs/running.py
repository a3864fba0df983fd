"""Runs one job, whichever door it came in by, and records it."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tilecli import files
from tilecli.backend import registry
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows
from tilecli.declaration import commands
from tilecli.declaration.command import Command
from tilecli.errors import DeviceMemoryError, InputError, as_tile_error
from tilecli.jobs.requests import Request, make_request, path_options, tool_arguments
from tilecli.reports.preview import Corners, preview
from tilecli.reports.records import Display, Interrupted, Outcome, Record, stacked
from tilecli.runtime import residency
from tilecli.runtime.executor import Executor, Progress
from tilecli.system import clock
from tilecli.views import View

# Up to these sizes, planning chunks takes longer than overlapping them saves.
_SMALL_OPERANDS, _SMALL_RESULT = 8 << 20, 4 << 20


class Job(NamedTuple):
    command: str
    # As `Command.bind` gives them. An operand may also be a `View`.
    arguments: Mapping[str, Any]
    name: str | None = None
    # What its paths are relative to.
    folder: str = ""


@dataclass
class Session:
    """What a job's caller provides."""

    progress: Progress | None = None
    # Sees each path that a job is about to read or write, and may refuse it.
    guard: Callable[[str], None] = lambda path: None
    # Whether an operation's result is wanted afterwards. One with a destination is kept too, if the device has room.
    keeps_results: bool = False
    previews: bool = False
    # The bytes that the caller's kept results already take.
    kept: int = 0
    # Sees a whole result just before it replaces its destination, and may refuse it.
    before_commit: Callable[[View], None] | None = None
    # Whether the job's destination was found fit before, so that only writing need look at it again.
    is_checked: bool = False
    # Whether no other job follows, which might want a pipe's bytes again.
    is_alone: bool = False
    # Told what a command with many jobs is doing now.
    announce: Callable[[str], None] = lambda text: None

    def executor(self, record: Record, backend: str | None, device: str | None, memory: int | None) -> Executor:
        """Chooses a device for the record's flops, and notes it there."""
        return self.executor_on(registry.choose(backend, device, record.flops), record, memory)

    def executor_on(self, choice: registry.Choice, record: Record, memory: int | None) -> Executor:
        record.backend, record.device, record.reason = (
            choice.device.info.backend,
            choice.device.info.name,
            choice.reason,
        )
        return Executor(choice.device, memory, self.progress, self.kept)

    def open(self, operand: Any, folder: str = "") -> View:
        if isinstance(operand, View):
            return operand
        view = files.open_array(str(operand), folder)
        self.guard(view.memory.path)
        return view


def run_job(job: Job, session: Session) -> Outcome:
    """A failure is in the outcome's record, not raised. An interruption is raised as `Interrupted`."""
    command = commands.find(job.command)
    record = Record(job.command, job.name)
    began, interruption = time.perf_counter(), None
    with clock.Clock().running() as stages:
        try:
            outcome = (_run_operation if command.is_operation else _run_tool)(command, job, session, record)
        except Exception as error:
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
    outcome: Outcome = command.call(tool_arguments(command, job.arguments, opened, job.folder) | paths, session)
    if outcome.exit_code != InputError.exit_code:  # a damaged member is reported already, beside the others
        files.verify_unchanged(views)
    if not outcome.records:  # a report needs one
        record.details["result"] = outcome.document
        outcome.records, outcome.shows_table = [record], False
    return outcome


def _run_operation(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    opener = partial(session.open, folder=job.folder)
    opening = partial(make_request, command, job.arguments, opener, job.folder, validates=not session.is_checked)
    with files.in_turn(opening) as request:
        return _run_request(request, job, session, record)


def _run_request(request: Request, job: Job, session: Session, record: Record) -> Outcome:
    root, destination = request.root, request.destination
    if destination:
        session.guard(destination.path)
    record.dtype, record.shape, record.flops = root.dtype.name, root.shape, request.plan.flops
    record.output = destination.path if destination else None
    executor = _executor_for(request, session, record)
    request = request._replace(arrays=[residency.direct(array, executor.device) for array in request.arrays])
    displays = [_explain(request, executor, record)] if job.arguments.get("explain") else []
    once = session.is_alone and not request.settings.check and request.plan.suited(executor, request.arrays).is_one_pass
    if once:
        files.allow_flow(request.arrays)
    creating = destination.create(root.dtype, root.shape, request.arrays, once=once) if destination else nullcontext()
    with clock.stage("write" if destination else "kernel"), creating as file:
        result = _room_for_result(request, executor, session, file)
        record.bytes = result.nbytes + sum(request.arrays[node.attribute].nbytes for node in request.plan.inputs)
        record.details |= execute(request, executor, result)
        if file and result is not file:
            executor.store(result, file)
        if file and session.before_commit:
            session.before_commit(file)
    if not file:
        files.verify_unchanged(request.arrays)
        displays += [preview(result, executor)] if session.previews else []
    return Outcome([record], None if result is file else residency.portable(result, executor.device), stacked(displays))


def _executor_for(request: Request, session: Session, record: Record) -> Executor:
    settings, holder = request.settings, residency.holder(request.arrays)
    if holder and registry.requested(settings.backend, settings.device) == (registry.AUTO, None):
        return session.executor_on(registry.Choice(holder, "its operand is there already"), record, settings.memory)
    return session.executor(record, settings.backend, settings.device, settings.memory)


def _explain(request: Request, executor: Executor, record: Record) -> Display:
    from tilecli.compiler import explain

    record.details["plan"] = explain.describe(request.plan, executor, request.arrays)
    return lambda: explain.display(record.details["plan"])


def execute(request: Request, executor: Executor, result: View) -> dict[str, Any]:
    """Fills the result and checks it if asked; returns details for the record."""
    intermediates: dict[Node, View] = {}
    overflows = request.overflows()
    with clock.stage("kernel"):
        run = _run_whole if _is_worth_moving(request, executor, result) else _run_as_it_lies
        run(request, executor, result, intermediates if request.settings.check else None, overflows)
        if clock.current():
            executor.device.wait()
    details: dict[str, Any] = {"overflows": overflows.count} if overflows.count else {}
    if not request.settings.check:
        return details
    with clock.stage("check"):
        from tilecli.reference import verify

        return details | {"check": verify(request, result, executor, intermediates)}


def _is_worth_moving(request: Request, executor: Executor, result: View) -> bool:
    if executor.memory or (executor.holds(result) and all(map(executor.holds, request.arrays))):
        return False
    return result.nbytes <= _SMALL_RESULT and sum([view.nbytes for view in request.arrays]) <= _SMALL_OPERANDS


def _run_as_it_lies(
    request: Request, executor: Executor, result: View, kept: dict[Node, View] | None, overflows: Overflows
) -> None:
    request.plan.run(executor, request.arrays, result, kept, overflows)


def _run_whole(
    request: Request, executor: Executor, result: View, kept: dict[Node, View] | None, overflows: Overflows
) -> None:
    """On copies on the device, where the job needs no chunks, and can be replayed."""
    try:
        room = result if executor.holds(result) else executor.device.empty(result.dtype, result.shape)
        request.plan.run(executor, [executor.fetch(view) for view in request.arrays], room, kept, overflows)
    except (InputError, DeviceMemoryError):  # on the files themselves, it names the one at fault, or takes less room
        _run_as_it_lies(request, executor, result, kept, overflows)
    else:
        if room is not result:
            executor.store(room, result)


def _room_for_result(request: Request, executor: Executor, session: Session, file: View | None) -> View:
    dtype, shape = request.root.dtype, request.root.shape
    if session.keeps_results:
        # Half of the device stays free for the jobs themselves. A file serves later jobs as well as a scratch copy.
        wanted = View.dense(None, dtype, shape).nbytes + session.kept
        if wanted > (executor.memory or executor.device.info.memory // 2) // 2:
            return file or files.scratch(dtype, shape)
        room = executor.temporary(dtype, shape)
        return file if file and not executor.holds(room) else room
    if file:
        return file
    if request.settings.check or request.plan.flops:
        return executor.temporary(dtype, shape)
    return View.dense(Corners(dtype, shape), dtype, shape)
