"""Runs one job, whichever door it came in by, and records it."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilecli import clock, commands, files
from tilecli.backend import registry
from tilecli.declaration import Command
from tilecli.errors import as_tile_error
from tilecli.records import Outcome, Record
from tilecli.reports.preview import Corners, preview
from tilecli.requests import Request, make_request, map_operands
from tilecli.streaming import Machine, Progress
from tilecli.views import View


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
    # What becomes of a result with no destination.
    keeps_results: bool = False
    previews: bool = False

    def machine(self, record: Record, backend: str | None, device: str | None, memory: int | None) -> Machine:
        """Chooses a device for the record's flops, and notes it there."""
        chosen, record.reason = registry.choose(backend, device, record.flops)
        record.backend, record.device = chosen.info.backend, chosen.info.name
        return Machine(chosen, memory, self.progress)

    def open(self, operand: Any, folder: str = "") -> View:
        if isinstance(operand, View):
            return operand
        view = files.open_array(str(operand), folder)
        self.guard(view.memory.path)
        return view


def run_job(job: Job, session: Session) -> Outcome:
    """A failure is in the outcome's record, not raised."""
    command = commands.find(job.command)
    record = Record(job.command, job.name)
    began = time.perf_counter()
    with clock.Clock().running() as stages:
        try:
            outcome = (_run_operation if command.is_operation else _run_tool)(command, job, session, record)
        except Exception as error:
            record.fail(as_tile_error(error))
            outcome = Outcome([record])
    if not command.many_records:
        for each in outcome.records:
            each.name = job.name
            each.seconds = {str(name): seconds for name, seconds in stages.seconds.items()}
            each.seconds["total"] = time.perf_counter() - began
            each.overlapped = [name for name in clock.STAGES if name in stages.overlapped]
    return outcome


def _run_tool(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    outcome: Outcome = command.call(
        map_operands(command, job.arguments, lambda o: session.open(o, job.folder)), session
    )
    return outcome


def _run_operation(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    request = make_request(command, job.arguments, lambda operand: session.open(operand, job.folder), job.folder)
    root, arrays, plan, settings, destination, _ = request
    if destination:
        session.guard(destination.path)
    record.dtype, record.shape, record.flops = root.dtype.name, root.shape, plan.flops
    record.output = destination.path if destination else None
    machine = session.machine(record, settings.backend, settings.device, settings.memory)
    with clock.stage("write"), ExitStack() as committing:
        result = committing.enter_context(_room_for_result(request, machine, session))
        record.bytes = result.nbytes + sum(arrays[node.attribute].nbytes for node in plan.inputs)
        record.details |= execute(request, machine, result)
    if destination:
        return Outcome([record])
    return Outcome([record], result, preview(result, machine) if session.previews else None)


def execute(request: Request, machine: Machine, result: View) -> dict[str, Any]:
    """Fills the result and checks it if asked; returns details for the record."""
    with clock.stage("kernel"):
        request.plan.run(machine, request.arrays, result)
        if clock.current():
            machine.device.wait()
    if not request.settings.check:
        return {}
    from tilecli.reference import verify

    with clock.stage("check"):
        return {"check": verify(request, result, machine)}


def _room_for_result(request: Request, machine: Machine, session: Session) -> AbstractContextManager[View]:
    root = request.root
    if request.destination:
        return request.destination.create(root.dtype, root.shape, request.arrays)
    if session.keeps_results or request.settings.check or request.plan.flops:
        return nullcontext(machine.temporary(root.dtype, root.shape))
    return nullcontext(View.dense(Corners(root.dtype, root.shape), root.dtype, root.shape))
