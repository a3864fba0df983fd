"""Finds what each operand in a batch will be when its job runs: a file, or an earlier job's result."""

import os
import re
from dataclasses import replace
from functools import lru_cache

from tilecli import files
from tilecli.batch.file_graph import FileGraph, is_stream
from tilecli.batch.tasks import File, Link, Task
from tilecli.errors import InputError, suggestion
from tilecli.files import CheckpointError, Destination
from tilecli.files.operands import part_of
from tilecli.files.sources import DiskFile
from tilecli.files.spelling import INDEX_SUFFIX, split_indexes, split_operand, split_type
from tilecli.views import View

# The most operands whose headers are remembered, for the jobs that share them.
_MOST_OPEN = 16


class Operands:
    """Resolves spellings to views from headers alone, and links each job to the jobs whose results it takes."""

    def __init__(self, graph: FileGraph, folder: str) -> None:
        self._files, self._folder, self._open = graph, folder, lru_cache(_MOST_OPEN)(files.open_array)
        self._named: dict[str, list[Task]] = {}
        # The .npy operands that have been opened, by spelling. Each holds until a job writes its file or its folder.
        self._unwritten: dict[str, tuple[File, View]] = {}

    def forget_headers(self) -> None:
        self._unwritten.clear()

    def add_name(self, task: Task) -> None:
        if task.name:
            namesakes = self._named.setdefault(task.name, [])
            if namesakes and namesakes[0].index < self._files.entry_start:
                raise InputError(f"the job at {namesakes[0].place} has that name too", "give each job its own")
            namesakes.append(task)

    def view_of(self, task: Task, spelling: str) -> View:
        name, indexes = split_indexes(spelling, lambda text: text[1:] in self._named)
        if indexes and name.startswith("$") and name[1:] in self._named:
            return part_of(self.view_of(task, name), indexes)
        if spelling.startswith("$") and (
            spelling[1:] in self._named or not os.path.lexists(files.operand_path(spelling, self._folder))
        ):
            producer = self._result_named(spelling[1:])
            if producer.writes:
                self._files.read(task, producer.writes)
            if producer.checkpoint:
                return self._future_operand(task, spelling, producer, "")
            return self._link(task, spelling, producer)
        if (known := self._unwritten.get(spelling)) and not known[0].writers:
            self._files.read(task, known[0])
            return known[1]
        path, rest = split_operand(spelling, self._folder)
        file = self._files.file(path)
        if file.writers:
            self._files.read(task, file)
            return self._future_operand(task, spelling, file.writers[-1], rest)
        parent, name = os.path.split(file.real_path)
        if (folder := self._files.by_real_path.get(parent)) and folder.writers and folder.writers[-1].checkpoint:
            self._files.read(task, folder)
            return self._future_operand(task, spelling, folder.writers[-1], rest, name)
        if path.endswith(INDEX_SUFFIX) or os.path.isdir(path):
            self._files.require_no_new_shards(parent if path.endswith(INDEX_SUFFIX) else file.real_path)
        try:
            view = self._open(spelling, self._folder)
        except CheckpointError:
            self._files.read(task, file)
            raise
        except InputError as error:
            error.hint = (not os.path.lexists(path) and self._other_meaning(spelling)) or error.hint
            raise
        if is_stream(path) and not isinstance(view.memory.source, DiskFile):
            task.streams[spelling] = view
        else:
            self._files.read(task, file)
            if path.endswith(".npy") and len(self._unwritten) < _MOST_OPEN:
                self._unwritten[spelling] = file, view
        return view

    def _other_meaning(self, spelling: str) -> str | None:
        """Returns a hint for an operand that names no file."""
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
