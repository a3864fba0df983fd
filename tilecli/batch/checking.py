"""Checks a whole batch from headers alone, and finds how its jobs depend on each other."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilecli.batch import document, entries, sweeps
from tilecli.batch.entries import BatchFile, Located
from tilecli.batch.file_graph import FileGraph
from tilecli.batch.history import replaces_a_match
from tilecli.batch.operands import Operands
from tilecli.batch.state import digest
from tilecli.batch.sweeps import ExpandedJob
from tilecli.batch.tasks import File, Task
from tilecli.declaration import commands
from tilecli.errors import InputError, TileError
from tilecli.files import CheckpointError, Destination
from tilecli.files.spelling import split_output
from tilecli.jobs.requests import (
    READ_PATH,
    Opener,
    Request,
    files_named,
    make_request,
    output_spellings,
    path_options,
    tool_arguments,
)
from tilecli.jobs.running import Session
from tilecli.views import View

if TYPE_CHECKING:
    from tilecli.checkpoints.writing import Result

# The memory of a result that does not exist yet.
_UNMADE = object()


def checked(
    path: str, folder: str, flags: Mapping[str, str], overrides: Sequence[str], session: Session
) -> tuple[list[Task], dict[str, Any]]:
    """Returns a batch file's tasks and `vars`. `flags` are the options of `run`, and `overrides` those of --set."""
    root = document.load(path)
    try:
        batch = entries.read(path, root, overrides)
        for name in ("backend", "device"):  # as defaults, they reach workers and --resume too
            if value := os.environ.get(f"TILECLI_{name.upper()}"):
                batch.defaults.setdefault(name, Located(value, 1))
        return _Checker(batch, folder, session.guard).tasks(flags, session.announce), batch.variables
    except TileError:
        # This failure goes into the report, which must not replace an operand of a job that was not reached.
        with suppress(InputError):
            for text in set(document.texts_in(root)):
                for named in files_named(text, folder):
                    session.guard(named)
        raise


class _Checker:
    """Turns entries into tasks in order, following what each file and `$name` will hold by then."""

    def __init__(self, batch: BatchFile, folder: str, guard: Callable[[str], None]) -> None:
        self._batch, self._folder = batch, folder
        self._files = FileGraph(batch.path, folder, guard)
        self._operands = Operands(self._files, folder)
        self._tasks: list[Task] = []
        # The operand or key that is being checked, for an error to point at.
        self._culprit: str | None = None
        # The files that the entry's `each` matches and leaves out, with the names that it found them by.
        self._passed_over: dict[File, str] = {}

    def tasks(self, flags: Mapping[str, Any], announce: Callable[[str], None]) -> list[Task]:
        count = sum(entry.sweep_size for entry in self._batch.entries)
        existing: list[set[str]] = []
        for entry in self._batch.entries:  # first, so that too many jobs are refused before any is checked
            existing.append(sweeps.existing_files(entry.each, self._folder) if entry.each else set())
            count += entry.sweep_size * max(len(existing[-1]) - 1, 0)
            self._batch.limit_jobs(count, entry.each.line if entry.each else entry.line)
        for entry, on_disk in zip(self._batch.entries, existing, strict=True):
            self._files.entry_start, matched = len(self._tasks), []
            if entry.each:
                planned = (
                    each.output for task in self._tasks for each in task.with_saves if each.output and each.writes
                )
                paths = (split_output(output, self._folder)[0] for output in planned)
                relative = map(self._files.relative, paths)
                matched = sweeps.matching_files(self._batch, entry.each, self._folder, on_disk, relative)
                count += entry.sweep_size * (len(matched) - max(len(on_disk), 1))
                self._batch.limit_jobs(count, entry.each.line)
            jobs = sweeps.expand(self._batch, entry, matched, flags, self._folder)
            self._passed_over = {}
            for expanded in self._without_own_outputs(list(jobs)) if matched else jobs:
                announce(f"checking job {len(self._tasks) + 1:,} of {count:,}")
                try:
                    task = self._add(expanded)
                except TileError as error:
                    raise expanded.placed(self._batch, error, self._culprit) from None
                for writer in task.with_saves if "output" in task.job.arguments else task.saves:
                    if entry.each and (file := writer.writes):
                        writer.sweep = digest(task.job.command, expanded.file)
                        writer.passed_over = self._passed_over.get(file, "")
                        writer.is_own_match = bool(writer.passed_over) or sweeps.matches(entry.each, file.spelling)
        self._mark_results_that_reach_inputs()
        return self._tasks

    def _mark_results_that_reach_inputs(self) -> None:
        """Marks the jobs that replace an input, and those before them, whose infinities they would take as given."""
        for task in reversed(self._tasks):
            task.reaches_input |= any(each.writes and each.writes.is_input for each in task.with_saves)
            is_allowed = task.job.arguments.get("allow_overflow") or task.job.arguments.get("saturate")
            for producer in task.producers if task.reaches_input and not is_allowed else ():
                producer.runner.reaches_input = True

    def _without_own_outputs(self, jobs: list[ExpandedJob]) -> list[ExpandedJob]:
        """Leaves out the jobs for files that the sweep itself writes, which `each` matches from the second run on.

        `History` later makes sure that each such file is that earlier result, and not an input that would be lost.
        """
        inputs = [self._files.file(os.path.join(self._folder, job.file)) for job in jobs]
        outputs: dict[File, set[File]] = {file: set() for file in inputs}
        for job, file in zip(jobs, inputs, strict=True):
            for spelling in filter(lambda text: "\0" not in text, output_spellings(job.job.arguments)):
                output = self._files.file(split_output(spelling, self._folder)[0])
                if output in outputs and output is not file:
                    outputs[file].add(output)
        # A file that no job replaces is an input. Its outputs are then no inputs, so theirs may be.
        undecided, replaced = set(inputs), set[File]()
        while sure := undecided.difference(*(outputs[file] for file in undecided)):
            replaced.update(*(outputs[file] for file in sure))
            undecided -= sure | replaced
        for job, file in zip(jobs, inputs, strict=True):
            if file in undecided:
                raise replaces_a_match(job.file, f"{self._batch.path}:{job.line}")
            if file in replaced:
                self._passed_over[file] = job.file
        return [job for job, file in zip(jobs, inputs, strict=True) if file not in replaced]

    def _add(self, expanded: ExpandedJob) -> Task:
        task = Task(len(self._tasks), expanded.job, f"{self._batch.path}:{expanded.line}", expanded.name)
        command, spellings = commands.find(expanded.job.command), list[str]()

        def opener(operand: Any) -> View:
            self._culprit = str(operand)
            spellings.append(self._culprit)
            view = self._operands.view_of(task, self._culprit)
            self._culprit = None
            return view

        self._culprit = None
        if command.is_operation and (request := self._request(task, opener)):
            task.result = View.dense(_UNMADE, request.root.dtype, request.root.shape)
            task.work = sum(view.nbytes for view in (task.result, *request.arrays)) + request.plan.flops
            if request.settings.judge is not None:
                task.result = None
                opener(request.settings.judge)
            if request.settings.plot:
                self._culprit = "plot"
                self._files.use_path(task, task.job.arguments["plot"], is_read=False)
            if request.replaced is not None:
                self._culprit = "in_place"
                self._files.replace(task, spellings[request.replaced])
            elif request.destination:
                self._culprit = "output"
                self._files.write(task, task.job.arguments["output"], request.destination.path)
            self._add_saves(task, request)
        elif command.plan:
            self._add_planned(task, command.plan, tool_arguments(command, task.job.arguments, opener))
        elif not command.is_operation:
            command.validate(task.job.arguments)
            tool_arguments(command, task.job.arguments, opener)
            for self._culprit, spelling in path_options(command, task.job.arguments).items():
                self._files.use_path(task, spelling, is_read=command.parameters[self._culprit].type == READ_PATH)
        self._culprit = None
        self._operands.add_name(task)
        self._tasks.append(task)
        return task

    def _request(self, task: Task, opener: Opener) -> Request | None:
        """Returns an operation's request, or else adds it as a job on checkpoints."""
        command, arguments = commands.find(task.job.command), task.job.arguments
        if not (arguments.get("include") or arguments.get("exclude")):
            with suppress(CheckpointError):
                return make_request(command, arguments, opener, self._folder)
        from tilecli.jobs.checkpoints import CheckpointJob

        job = CheckpointJob(command, arguments, opener, self._folder)
        task.result = View.dense(_UNMADE, job.main_type, ())
        task.work = sum(plan.nbytes + plan.flops for plan in job.plans.values()) + job.result.copied_bytes
        self._write_checkpoint(task, job.result)
        return None

    def _add_planned(self, task: Task, plan: Callable[[Mapping[str, Any]], Any], arguments: Mapping[str, Any]) -> None:
        """Adds a tool that writes a checkpoint or one array, as `quantize` and `dequantize` do."""
        output = arguments.get("output")
        job = plan({**arguments, "output": output and os.path.join(self._folder, output)})
        first, *others = job.weights[0].new
        task.work = job.work
        if job.result or not others:
            task.result = View.dense(_UNMADE, first.dtype, () if job.result else first.shape)
        if job.result:
            self._write_checkpoint(task, job.result)
        elif job.array:
            self._culprit = "output"
            self._files.write(task, arguments["output"], job.array.destination.path)

    def _write_checkpoint(self, task: Task, result: "Result") -> None:
        task.checkpoint, arguments = result.planned(), task.job.arguments
        self._culprit, folder = "output", self._files.file(result.path).real_path + "/"
        for file in self._files.by_real_path.values() if os.path.isdir(folder) else ():
            is_its_cache = folder.startswith(f"{file.real_path}/snapshots/")
            if (file.real_path.startswith(folder) or is_its_cache) and file.is_input:
                message = f"it would replace `{file.spelling}`, which a job reads by that name"
                raise InputError(message, f"let that job read `{arguments['output']}`, or write another folder")
        self._operands.forget_headers()
        self._files.write(task, arguments["output"], result.path)

    def _add_saves(self, task: Task, request: Request) -> None:
        """Gives each further file a task, and each task the members of its file."""
        self._culprit, spellings = "save", dict(task.job.arguments.get("save", ()))
        writers = {self._files.file(task.path): task} if task.path else {}
        if task.result and task.output:
            task.members[Destination.parse(task.output, self._folder).member] = task.result
        for index, destination in enumerate(request.destinations[1:], 1):
            assert destination
            node, file = request.outputs[index], self._files.file(destination.path)
            view = View.dense(_UNMADE, node.dtype, node.shape)
            if file not in writers:
                writers[file] = replace(task, result=view, writes=None, saves=[], saved_by=task, members={})
                self._files.write(writers[file], spellings[request.program.names[index]], destination.path)
                task.saves.append(writers[file])
            elif writers[file] is task and request.destination:  # `$name` must say which member it is
                path = split_output(task.output or "", self._folder)[0]
                task.output = f"{self._files.relative(path)}:{request.destination.member}"
            writers[file].members[destination.member], writers[file].last_output = view, index
            task.work += view.nbytes
