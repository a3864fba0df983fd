"""Checks a whole batch from headers alone, and finds how its jobs depend on each other."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from tilecli import files
from tilecli.batch import document, entries, sweeps
from tilecli.batch.entries import BatchFile, Located
from tilecli.batch.history import replaces_a_match
from tilecli.batch.state import digest
from tilecli.batch.sweeps import ExpandedJob
from tilecli.batch.tasks import File, Link, Read, Task
from tilecli.declaration import commands
from tilecli.errors import InputError, TileError, suggestion
from tilecli.files import CheckpointError, Destination
from tilecli.files.atomic import Target, inherited_descriptor
from tilecli.files.models import find_shards
from tilecli.files.operands import part_of
from tilecli.files.sources import DiskFile
from tilecli.files.spelling import INDEX_SUFFIX, split_indexes, split_operand, split_output, split_type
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
# The most operands whose headers are remembered, for the jobs that share them.
_MOST_OPEN = 16


def checked(
    path: str, folder: str, flags: Mapping[str, str], overrides: Sequence[str], session: Session
) -> tuple[list[Task], dict[str, Any]]:
    """The tasks and the `vars` of a batch file. `flags` are the options of `run`, and `overrides` its --set words."""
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
        self._batch, self._folder, self._guard = batch, folder, guard
        self._real_folder, self._open = cache(os.path.realpath), lru_cache(_MOST_OPEN)(files.open_array)
        # The files so far, by their real paths and by each spelling.
        self._files: dict[str, File] = {}
        self._spelt: dict[str, File] = {}
        # The folders that hold outputs, by their real paths, each with the first job that writes there.
        self._folders: dict[str, Task] = {}
        # The real paths of the folders whose models the jobs read from the disk.
        self._models: set[str] = set()
        self._named: dict[str, list[Task]] = {}
        self._tasks: list[Task] = []
        # The index of the first task of the entry at hand, and the operand or key that is being checked.
        self._entry_start = 0
        # The .npy operands that have been opened, by spelling. Each holds until a job writes its file or its folder.
        self._unwritten: dict[str, tuple[File, View]] = {}
        self._culprit: str | None = None
        # The files that the entry's `each` matches and leaves out, with the names that it found them by.
        self._passed_over: dict[File, str] = {}
        self._itself = self._file(batch.path)

    def tasks(self, flags: Mapping[str, Any], announce: Callable[[str], None]) -> list[Task]:
        count = sum(entry.sweep_size for entry in self._batch.entries)
        existing: list[set[str]] = []
        for entry in self._batch.entries:  # first, so that too many jobs are refused before any is checked
            existing.append(sweeps.existing_files(entry.each, self._folder) if entry.each else set())
            count += entry.sweep_size * max(len(existing[-1]) - 1, 0)
            self._batch.limit_jobs(count, entry.each.line if entry.each else entry.line)
        for entry, on_disk in zip(self._batch.entries, existing, strict=True):
            self._entry_start, matched = len(self._tasks), []
            if entry.each:
                planned = (
                    each.output for task in self._tasks for each in task.with_saves if each.output and each.writes
                )
                paths = (split_output(output, self._folder)[0] for output in planned)
                relative = map(self._relative, paths)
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
        return self._tasks

    def _relative(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._folder, ""))

    def _file(self, path: str) -> File:
        if path not in self._spelt:
            if "\0" in path:
                raise InputError(f"{path!r} cannot be the name of a file", "remove the control character")
            self._guard(path)
            parent, name = os.path.split(path)
            # An index is often a link into a cache, and its shards lie beside the link.
            is_followed = name in ("", ".", "..") or (os.path.islink(path) and not name.endswith(INDEX_SUFFIX))
            real = os.path.realpath(path) if is_followed else os.path.join(self._real_folder(parent), name)
            self._spelt[path] = self._files.setdefault(real, File(real, self._relative(path)))
        return self._spelt[path]

    def _without_own_outputs(self, jobs: list[ExpandedJob]) -> list[ExpandedJob]:
        """Leaves out the jobs for files that the sweep itself writes, which `each` matches from the second run on.

        `History` later makes sure that each such file is that earlier result, and not an input that would be lost.
        """
        inputs = [self._file(os.path.join(self._folder, job.file)) for job in jobs]
        outputs: dict[File, set[File]] = {file: set() for file in inputs}
        for job, file in zip(jobs, inputs, strict=True):
            for spelling in filter(lambda text: "\0" not in text, output_spellings(job.job.arguments)):
                output = self._file(split_output(spelling, self._folder)[0])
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
            view = self._operand(task, self._culprit)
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
                self._use_path(task, task.job.arguments["plot"], is_read=False)
            if request.replaced is not None:
                self._replace(task, spellings[request.replaced])
            elif request.destination:
                self._culprit = "output"
                self._write(task, task.job.arguments["output"], request.destination.path)
            self._add_saves(task, request)
        elif command.plan:
            self._add_planned(task, command.plan, tool_arguments(command, task.job.arguments, opener))
        elif not command.is_operation:
            command.validate(task.job.arguments)
            tool_arguments(command, task.job.arguments, opener)
            for self._culprit, spelling in path_options(command, task.job.arguments).items():
                self._use_path(task, spelling, is_read=command.parameters[self._culprit].type == READ_PATH)
        self._name(task)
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
            self._write(task, arguments["output"], job.array.destination.path)

    def _write_checkpoint(self, task: Task, result: "Result") -> None:
        task.checkpoint, arguments = result.planned(), task.job.arguments
        self._culprit, folder = "output", self._file(result.path).real_path + "/"
        for file in self._files.values() if os.path.isdir(folder) else ():
            is_its_cache = folder.startswith(f"{file.real_path}/snapshots/")
            if (file.real_path.startswith(folder) or is_its_cache) and file.is_input:
                message = f"it would replace `{file.spelling}`, which a job reads by that name"
                raise InputError(message, f"let that job read `{arguments['output']}`, or write another folder")
        self._write(task, arguments["output"], result.path)

    def _add_saves(self, task: Task, request: Request) -> None:
        """Gives each further file a task, and each task the members of its file."""
        self._culprit, spellings = "save", dict(task.job.arguments.get("save", ()))
        writers = {self._file(task.path): task} if task.path else {}
        if task.result and task.output:
            task.members[Destination.parse(task.output, self._folder).member] = task.result
        for index, destination in enumerate(request.destinations[1:], 1):
            assert destination
            node, file = request.outputs[index], self._file(destination.path)
            view = View.dense(_UNMADE, node.dtype, node.shape)
            if file not in writers:
                writers[file] = replace(task, result=view, writes=None, saves=[], saved_by=task, members={})
                self._write(writers[file], spellings[request.program.names[index]], destination.path)
                task.saves.append(writers[file])
            elif writers[file] is task and request.destination:  # `$name` must say which member it is
                path = split_output(task.output or "", self._folder)[0]
                task.output = f"{self._relative(path)}:{request.destination.member}"
            writers[file].members[destination.member], writers[file].last_output = view, index
            task.work += view.nbytes

    def _name(self, task: Task) -> None:
        if task.name:
            self._culprit, namesakes = None, self._named.setdefault(task.name, [])
            if namesakes and namesakes[0].index < self._entry_start:
                raise InputError(f"the job at {namesakes[0].place} has that name too", "give each job its own")
            namesakes.append(task)

    def _operand(self, task: Task, spelling: str) -> View:
        name, indexes = split_indexes(spelling, lambda text: text[1:] in self._named)
        if indexes and name.startswith("$") and name[1:] in self._named:
            return part_of(self._operand(task, name), indexes)
        if spelling.startswith("$") and (
            spelling[1:] in self._named or not os.path.lexists(files.operand_path(spelling, self._folder))
        ):
            producer = self._result_named(spelling[1:])
            if producer.writes:
                self._read(task, producer.writes)
            if producer.checkpoint:
                return self._future_operand(task, spelling, producer, "")
            return self._link(task, spelling, producer)
        if (known := self._unwritten.get(spelling)) and not known[0].writers:
            self._read(task, known[0])
            return known[1]
        path, rest = split_operand(spelling, self._folder)
        file = self._file(path)
        if file.writers:
            self._read(task, file)
            return self._future_operand(task, spelling, file.writers[-1], rest)
        parent, name = os.path.split(file.real_path)
        if (folder := self._files.get(parent)) and folder.writers and folder.writers[-1].checkpoint:
            self._read(task, folder)
            return self._future_operand(task, spelling, folder.writers[-1], rest, name)
        if path.endswith(INDEX_SUFFIX) or os.path.isdir(path):
            self._require_no_new_shards(parent if path.endswith(INDEX_SUFFIX) else file.real_path)
        try:
            view = self._open(spelling, self._folder)
        except CheckpointError:
            self._read(task, file)
            raise
        except InputError as error:
            error.hint = (not os.path.lexists(path) and self._other_meaning(spelling)) or error.hint
            raise
        if _is_stream(path) and not isinstance(view.memory.source, DiskFile):
            task.streams[spelling] = view
        else:
            self._read(task, file)
            if path.endswith(".npy") and len(self._unwritten) < _MOST_OPEN:
                self._unwritten[spelling] = file, view
        return view

    def _require_no_new_shards(self, folder: str) -> None:
        """A model is checked as it is on the disk, so no earlier job may change its shards one by one."""
        self._models.add(folder)
        for file in self._files.values() if folder in self._folders else ():
            if file.writers and os.path.dirname(file.real_path) == folder and file.real_path.endswith(".safetensors"):
                message = f"the job at {file.writers[-1].place} writes `{file.spelling}`, a part of this model"
                raise InputError(message, "let one job write the whole folder, or read that file by its own name")

    def _other_meaning(self, spelling: str) -> str | None:
        """A hint for an operand that names no file."""
        if spelling in self._named:
            return f"the result of that job is `${spelling}`"
        if "*" in spelling:
            return f'for a job on each file that matches, write each: "{spelling}" and inputs: ["{{file}}"]'
        return "list several operands in brackets: [x.npy, y.npy]" if re.search(r"\.npy[, ]", spelling) else None

    def _result_named(self, name: str) -> Task:
        found = self._named.get(name)
        if not found:
            hint = suggestion(name, self._named) if self._named else f"give an earlier job `name: {name}`"
            raise InputError(f"`${name}` names no earlier job", hint)
        producer = found[0]
        if len(found) > 1:
            hint = f'give each its own name with a template, such as "{name}-{{dtype}}"'
            raise InputError(f"`${name}` could be any of the {len(found):,} jobs of a sweep", hint)
        if producer.path and not producer.writes:
            raise InputError(f"`${name}` goes to {producer.path}, which cannot be read back", "leave its `output` out")
        if producer.writes and (last := producer.writes.writers[-1]) is not producer:
            message = f"`${name}` is `{producer.output}`, which the job at {last.place} has replaced since"
            raise InputError(message, f"use `{producer.output}` for what it holds now, or give that job another output")
        return producer

    def _link(self, task: Task, spelling: str, producer: Task, *, needs_file: bool = False) -> View:
        if producer.result is None:
            raise InputError(
                f"`{spelling}` comes from `{producer.job.command}`, which gives no array", "name another job"
            )
        task.links[spelling], producer.is_used = Link(producer, needs_file), True
        return producer.result

    def _future_operand(self, task: Task, spelling: str, producer: Task, rest: str, inner_path: str = "") -> View:
        if producer.checkpoint:
            from tilecli.batch.checkpoints import planned_operand

            self._link(task, spelling, producer, needs_file=True)
            return planned_operand(producer.checkpoint, rest, inner_path)
        rest, indexes = split_indexes(rest, lambda text: text[1:] in producer.members)
        member, retyping = split_type(rest)
        is_shared = len(producer.members) > 1
        view = self._link(
            task, spelling, producer, needs_file=bool(retyping or indexes or is_shared or producer.saved_by)
        )
        destination = Destination.parse(producer.output or "", self._folder)
        if member is None and is_shared:
            hint = f"add one of {', '.join(f'`:{name}`' for name in producer.members)} to its name"
            raise InputError(f"`{destination.path}` will have several members", hint)
        if member is not None and (destination.form == "npy" or member not in producer.members):
            hint = suggestion(member, producer.members) if is_shared else f"name it as `{producer.output}`"
            raise InputError(f"`{destination.path}` will have no member `{member}`", hint)
        view = view if member is None else producer.members[member]
        if retyping and (retyping.shape is not None or retyping.dtype.size != view.dtype.size):
            message = f"`{destination.path}` will be a {view.dtype.name} array, which `{rest}` does not fit"
            raise InputError(message, "`@` reads the same bits as another type of the same width")
        return part_of(replace(view, dtype=retyping.dtype) if retyping else view, indexes)

    def _read(self, task: Task, file: File) -> None:
        task.reads.append(Read(file, len(file.writers)))
        file.readers.append(task)
        file.is_input |= not file.writers

    def _use_path(self, task: Task, spelling: str, *, is_read: bool) -> None:
        path = os.path.join(self._folder, spelling)
        file = self._file(path)
        if not is_read:
            Target(path)
            self._write(task, spelling, path)
        elif file.writers or os.path.exists(path):
            task.after += file.writers
            self._read(task, file)
        else:
            raise InputError("no such file", "paths are relative to the batch file", path)

    def _write(self, task: Task, spelling: str, path: str) -> None:
        if task.checkpoint:
            self._unwritten.clear()
        if inherited_descriptor(path) is not None:
            raise InputError(f"`{spelling}` is no file, and a batch's output is its table", "name a file")
        if spelling.startswith("$"):
            hint = f"a result gets its name from `name`; for a file that is so called, write `./{spelling}`"
            raise InputError(f"`{spelling}` is no path: a batch has no shell variables", hint)
        file = self._file(path)
        if file is self._itself:
            raise InputError("its output would replace the batch file", "write to another file")
        if file.writers:
            other = file.writers[-1]
            hint = "give each its own" + (
                ', as in "out/{stem}-{dtype}.npy"' if other.index >= self._entry_start else ""
            )
            if split_output(spelling, self._folder)[1]:
                hint = "a job writes an archive whole, so give each its own file"
            raise InputError(f"`{spelling}` is also the output of job `{other.label}`, at {other.place}", hint)
        self._require_no_shard(spelling, path)
        self._claim_folders(task, spelling, file)
        task.output, task.path = spelling, path
        if not _is_stream(path):
            self._claim(task, file)

    def _require_no_shard(self, spelling: str, path: str) -> None:
        """--resume follows a model as a whole, and would take it for a new input once a job had replaced a shard."""
        parent, name = os.path.split(path)
        is_in_model = name.endswith(".safetensors") and (folder := self._real_folder(parent)) in self._models
        if is_in_model and (shards := find_shards(folder)) and name in shards.names:
            message = f"`{spelling}` is a part of a model that this job or an earlier one reads"
            raise InputError(message, "write the whole folder, or read that file by its own name")

    def _claim_folders(self, task: Task, spelling: str, file: File) -> None:
        """No job's output may be a folder on the way to another's."""
        other, folder = self._folders.get(file.real_path), os.path.dirname(file.real_path)
        while not other and folder not in self._folders:
            other = next(iter(self._files[folder].writers), None) if folder in self._files else None
            self._folders[folder], folder = task, os.path.dirname(folder)
        if other:
            message = f"`{spelling}` and `{other.output}`, at {other.place}, need one name for a file and for a folder"
            raise InputError(message, "rename one of them")

    def _replace(self, task: Task, spelling: str) -> None:
        self._culprit = "in_place"
        if spelling.startswith("$") and spelling not in task.links and split_indexes(spelling)[1]:
            raise InputError(f"`in_place` replaces a .npy file, and `{spelling}` is a part of an array", "use `output`")
        if link := task.links.get(spelling):
            producer = link.producer
            is_part = link.needs_file and split_operand(spelling, self._folder)[1]
            if is_part or not producer.output or Destination.parse(producer.output, self._folder).form != "npy":
                raise InputError(f"`in_place` replaces a .npy file, and `{spelling}` is not one", "use `output`")
            task.links[spelling] = Link(producer, needs_file=True)
            task.output, task.path = producer.output, producer.path
        else:
            task.path, rest = split_operand(spelling, self._folder)
            task.output = spelling.removesuffix(rest)
        file = self._file(task.path or "")
        if file.writers and file.writers[-1].index >= self._entry_start:
            message = f"`{task.output}` is also replaced by job `{file.writers[-1].label}` of the same sweep"
            raise InputError(message, "give each job its own output, or list the jobs one by one")
        self._claim(task, file)

    def _claim(self, task: Task, file: File) -> None:
        task.writes = file
        model = self._files.get(os.path.dirname(file.real_path))  # whoever reads a folder reads this file too
        readers = [*file.readers, *(model.readers if model else ())]
        task.after += [reader for reader in readers if reader is not task.runner]
        file.writers.append(task)
        file.readers = []


def _is_stream(path: str) -> bool:
    return path == "-" or (not os.path.isfile(path) and os.path.exists(path) and not os.path.isdir(path))
