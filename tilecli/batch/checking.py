"""Checks a whole batch from headers alone, and finds how its jobs depend on each other."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from tilecli import files
from tilecli.batch import document, entries, sweeps
from tilecli.batch.entries import BatchFile, Entry, Given
from tilecli.batch.state import State
from tilecli.batch.steps import File, Link, Read, Step
from tilecli.batch.sweeps import Draft
from tilecli.declaration import commands
from tilecli.errors import InputError, TileError, suggestion
from tilecli.files import Destination
from tilecli.files.atomic import Target, inherited_descriptor
from tilecli.files.sources import DiskFile
from tilecli.files.spelling import split_operand, split_output, split_type
from tilecli.jobs.requests import READ_PATH, files_named, make_request, path_options, tool_arguments
from tilecli.jobs.running import Session
from tilecli.views import View

# The memory of a result that does not exist yet.
_UNMADE = object()


def checked(path: str, folder: str, flags: Mapping[str, str], state: State, session: Session) -> list[Step]:
    """The steps of the batch file at `path`. `flags` are the options given to `run`."""
    root = document.load(path)
    try:
        batch = entries.read(path, root)
        for name in ("backend", "device"):  # as defaults, they reach workers and --resume too
            if value := os.environ.get(f"TILECLI_{name.upper()}"):
                batch.defaults.setdefault(name, Given(value, 1))
        return _Checker(batch, folder, state, session.guard).steps(flags, session.announce)
    except TileError:
        # This failure goes into the report, which must not replace an operand of a job that was not reached.
        with suppress(InputError):
            for text in set(document.texts_in(root)):
                for named in files_named(text, folder):
                    session.guard(named)
        raise


class _Checker:
    def __init__(self, batch: BatchFile, folder: str, state: State, guard: Callable[[str], None]) -> None:
        self._batch, self._folder, self._state, self._guard = batch, folder, state, guard
        self._real_folder, self._open = cache(os.path.realpath), lru_cache(16)(files.open_array)
        # By their real paths, and by each spelling.
        self._files: dict[str, File] = {}
        self._spelt: dict[str, File] = {}
        # The folders that hold outputs, by their real paths, each with the first job that writes there.
        self._folders: dict[str, Step] = {}
        self._named: dict[str, list[Step]] = {}
        self._steps: list[Step] = []
        # The index of the first step of the entry at hand, and the operand or key that is being checked.
        self._entry_start = 0
        self._culprit: str | None = None
        self._itself = self._file(batch.path)

    def steps(self, flags: Mapping[str, Any], announce: Callable[[str], None]) -> list[Step]:
        count = sum(entry.sweep_size for entry in self._batch.entries)
        existing: list[set[str]] = []
        for entry in self._batch.entries:  # first, so that too many jobs are refused before any is checked
            existing.append(sweeps.existing_files(entry.each, self._folder) if entry.each else set())
            count += entry.sweep_size * max(len(existing[-1]) - 1, 0)
            self._batch.limit_jobs(count, entry.each.line if entry.each else entry.line)
        for entry, on_disk in zip(self._batch.entries, existing, strict=True):
            self._entry_start, matched = len(self._steps), []
            if entry.each:
                planned = (step.output for step in self._steps if step.output and step.writes)
                paths = (split_output(output, self._folder)[0] for output in planned)
                relative = (path.removeprefix(os.path.join(self._folder, "")) for path in paths)
                matched = sweeps.matching_files(self._batch, entry.each, self._folder, on_disk, relative)
                count += entry.sweep_size * (len(matched) - max(len(on_disk), 1))
                self._batch.limit_jobs(count, entry.each.line)
            drafts = sweeps.drafts(self._batch, entry, matched, flags, self._folder)
            for draft in self._without_own_outputs(entry, list(drafts)) if matched else drafts:
                announce(f"checking job {len(self._steps) + 1:,} of {count:,}")
                try:
                    self._add(draft)
                except TileError as error:
                    raise draft.placed(self._batch, error, self._culprit) from None
        return self._steps

    def _file(self, path: str) -> File:
        if path not in self._spelt:
            if "\0" in path:
                raise InputError(f"{path!r} cannot be the name of a file", "remove the control character")
            self._guard(path)
            parent, name = os.path.split(path)
            real = os.path.realpath(path) if os.path.islink(path) else os.path.join(self._real_folder(parent), name)
            self._spelt[path] = self._files.setdefault(real, File(real))
        return self._spelt[path]

    def _without_own_outputs(self, entry: Entry, drafts: list[Draft]) -> list[Draft]:
        """On a second run, `each` may match what the first wrote. Any other such file would be a lost input."""
        inputs = [self._file(os.path.join(self._folder, draft.file)) for draft in drafts]
        outputs = {
            written
            for draft, own in zip(drafts, inputs, strict=True)
            if "\0" not in (output := draft.job.arguments.get("output", "\0"))
            and (written := self._file(split_output(output, self._folder)[0])) is not own
        }
        for draft, file in zip(drafts, inputs, strict=True):
            if file in outputs and not self._state.knows(file.real_path):
                message = f"`each` matches `{draft.file}`, which the job for another file would replace"
                raise self._batch.error(entry.line, message, "write to another folder, or narrow the pattern")
        return [draft for draft, file in zip(drafts, inputs, strict=True) if file not in outputs]

    def _add(self, draft: Draft) -> None:
        step = Step(len(self._steps), draft.job, f"{self._batch.path}:{draft.line}", draft.name)
        command, spellings = commands.find(draft.job.command), list[str]()

        def opener(operand: Any) -> View:
            self._culprit = str(operand)
            spellings.append(self._culprit)
            view = self._operand(step, self._culprit)
            self._culprit = None
            return view

        self._culprit = None
        if command.is_operation:
            request = make_request(command, step.job.arguments, opener, self._folder)
            step.result = View.dense(_UNMADE, request.root.dtype, request.root.shape)
            step.work = sum(view.nbytes for view in (step.result, *request.arrays)) + request.plan.flops
            if request.replaced is not None:
                self._replace(step, spellings[request.replaced])
            elif request.destination:
                self._culprit = "output"
                self._write(step, step.job.arguments["output"], request.destination.path)
        else:
            command.validate(step.job.arguments)
            tool_arguments(command, step.job.arguments, opener, self._folder)
            for self._culprit, spelling in path_options(command, step.job.arguments).items():
                self._use_path(step, spelling, is_read=command.parameters[self._culprit].kind == READ_PATH)
        self._name(step)
        self._steps.append(step)

    def _name(self, step: Step) -> None:
        if step.name:
            self._culprit, namesakes = None, self._named.setdefault(step.name, [])
            if namesakes and namesakes[0].index < self._entry_start:
                raise InputError(f"the job at {namesakes[0].place} has that name too", "give each job its own")
            namesakes.append(step)

    def _operand(self, step: Step, spelling: str) -> View:
        if spelling.startswith("$") and (
            spelling[1:] in self._named or not os.path.lexists(files.operand_path(spelling, self._folder))
        ):
            source = self._result_named(spelling[1:])
            if source.writes:
                self._read(step, source.writes)
            return self._link(step, spelling, source)
        path, rest = split_operand(spelling, self._folder)
        file = self._file(path)
        if file.writers:
            self._read(step, file)
            return self._future_operand(step, spelling, file.writers[-1], rest)
        try:
            view = self._open(spelling, self._folder)
        except InputError as error:
            error.hint = (not os.path.lexists(path) and self._other_meaning(spelling)) or error.hint
            raise
        if _is_stream(path) and not isinstance(view.memory.source, DiskFile):
            step.streams[spelling] = view
        else:
            self._read(step, file)
        return view

    def _other_meaning(self, spelling: str) -> str | None:
        """A hint for an operand that names no file."""
        if spelling in self._named:
            return f"the result of that job is `${spelling}`"
        if "*" in spelling:
            return f'for a job on each file that matches, write each: "{spelling}" and inputs: ["{{file}}"]'
        return "list several operands in brackets: [x.npy, y.npy]" if re.search(r"\.npy[, ]", spelling) else None

    def _result_named(self, name: str) -> Step:
        found = self._named.get(name)
        if not found:
            hint = suggestion(name, self._named) if self._named else f"give an earlier job `name: {name}`"
            raise InputError(f"`${name}` names no earlier job", hint)
        source = found[0]
        if len(found) > 1:
            hint = f'give each its own name with a template, such as "{name}-{{dtype}}"'
            raise InputError(f"`${name}` could be any of the {len(found):,} jobs of a sweep", hint)
        if source.path and not source.writes:
            raise InputError(f"`${name}` goes to {source.path}, which cannot be read back", "leave its `output` out")
        if source.writes and (last := source.writes.writers[-1]) is not source:
            message = f"`${name}` is `{source.output}`, which the job at {last.place} has replaced since"
            raise InputError(message, f"use `{source.output}` for what it holds now, or give that job another output")
        return source

    def _link(self, step: Step, spelling: str, source: Step, *, needs_file: bool = False) -> View:
        if source.result is None:
            raise InputError(
                f"`{spelling}` comes from `{source.job.command}`, which gives no array", "name another job"
            )
        step.links[spelling], source.is_used = Link(source, needs_file), True
        return source.result

    def _future_operand(self, step: Step, spelling: str, source: Step, rest: str) -> View:
        member, retyping = split_type(rest)
        view = self._link(step, spelling, source, needs_file=retyping is not None)
        destination = Destination.parse(source.output or "", self._folder)
        if member is not None and (destination.form == "npy" or member != destination.member):
            raise InputError(f"`{destination.path}` will have no member `{member}`", f"name it as `{source.output}`")
        if retyping and (retyping.shape is not None or retyping.dtype.size != view.dtype.size):
            message = f"`{destination.path}` will be a {view.dtype.name} array, which `{rest}` does not fit"
            raise InputError(message, "`@` reads the same bits as another type of the same width")
        return replace(view, dtype=retyping.dtype) if retyping else view

    def _read(self, step: Step, file: File) -> None:
        step.reads.append(Read(file, len(file.writers)))
        file.readers.append(step)
        file.is_input |= not file.writers

    def _use_path(self, step: Step, spelling: str, *, is_read: bool) -> None:
        path = os.path.join(self._folder, spelling)
        file = self._file(path)
        if not is_read:
            Target(path)
            self._write(step, spelling, path)
        elif file.writers or os.path.exists(path):
            step.after += file.writers
            self._read(step, file)
        else:
            raise InputError("no such file", "paths are relative to the batch file", path)

    def _write(self, step: Step, spelling: str, path: str) -> None:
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
                hint = "a job writes an archive whole, with one member, so give each its own file"
            raise InputError(f"`{spelling}` is also the output of job `{other.label}`, at {other.place}", hint)
        self._claim_folders(step, spelling, file)
        step.output, step.path = spelling, path
        if not _is_stream(path):
            self._claim(step, file)

    def _claim_folders(self, step: Step, spelling: str, file: File) -> None:
        """No job's output may be a folder on the way to another's."""
        other, folder = self._folders.get(file.real_path), os.path.dirname(file.real_path)
        while not other and folder not in self._folders:
            other = next(iter(self._files[folder].writers), None) if folder in self._files else None
            self._folders[folder], folder = step, os.path.dirname(folder)
        if other:
            message = f"`{spelling}` and `{other.output}`, at {other.place}, need one name for a file and for a folder"
            raise InputError(message, "rename one of them")

    def _replace(self, step: Step, spelling: str) -> None:
        self._culprit = "in_place"
        if link := step.links.get(spelling):
            source = link.source
            if link.needs_file or not source.output or Destination.parse(source.output, self._folder).form != "npy":
                raise InputError(f"`in_place` replaces a .npy file, and `{spelling}` is not one", "use `output`")
            step.links[spelling] = Link(source, needs_file=True)
            step.output, step.path = source.output, source.path
        else:
            step.path, rest = split_operand(spelling, self._folder)
            step.output = spelling.removesuffix(rest)
        file = self._file(step.path or "")
        if file.writers and file.writers[-1].index >= self._entry_start:
            message = f"`{step.output}` is also replaced by job `{file.writers[-1].label}` of the same sweep"
            raise InputError(message, "give each job its own output, or list the jobs one by one")
        self._claim(step, file)

    def _claim(self, step: Step, file: File) -> None:
        step.writes = file
        step.after += [reader for reader in file.readers if reader is not step]
        file.writers.append(step)
        file.readers = []


def _is_stream(path: str) -> bool:
    return path == "-" or (not os.path.isfile(path) and os.path.exists(path))
