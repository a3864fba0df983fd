"""Follows which jobs of a batch read and write each file, and refuses outputs that collide."""

import os
from collections.abc import Callable
from functools import cache

from tilecli.batch.tasks import File, Link, Read, Task
from tilecli.errors import InputError
from tilecli.files import Destination
from tilecli.files.atomic import Target, inherited_descriptor
from tilecli.files.models import find_shards
from tilecli.files.spelling import INDEX_SUFFIX, split_indexes, split_operand, split_output


class FileGraph:
    """The files that the jobs so far use, each with its readers and writers."""

    def __init__(self, batch_path: str, folder: str, guard: Callable[[str], None]) -> None:
        self._folder, self._guard, self._real_folder = folder, guard, cache(os.path.realpath)
        self.by_real_path: dict[str, File] = {}
        self._spelt: dict[str, File] = {}
        # The folders that hold outputs, by their real paths, each with the first job that writes there.
        self._folders: dict[str, Task] = {}
        # The real paths of the folders whose models the jobs read from the disk.
        self._models: set[str] = set()
        # The index of the first task of the entry that is being checked.
        self.entry_start = 0
        self._itself = self.file(batch_path)

    def relative(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._folder, ""))

    def file(self, path: str) -> File:
        if path not in self._spelt:
            if "\0" in path:
                raise InputError(f"{path!r} cannot be the name of a file", "remove the control character")
            self._guard(path)
            parent, name = os.path.split(path)
            # An index is often a link into a cache, and its shards lie beside the link.
            is_followed = name in ("", ".", "..") or (os.path.islink(path) and not name.endswith(INDEX_SUFFIX))
            real = os.path.realpath(path) if is_followed else os.path.join(self._real_folder(parent), name)
            self._spelt[path] = self.by_real_path.setdefault(real, File(real, self.relative(path)))
        return self._spelt[path]

    def read(self, task: Task, file: File) -> None:
        task.reads.append(Read(file, len(file.writers)))
        file.readers.append(task)
        file.is_input |= not file.writers

    def use_path(self, task: Task, spelling: str, *, is_read: bool) -> None:
        path = os.path.join(self._folder, spelling)
        file = self.file(path)
        if not is_read:
            Target(path)
            self.write(task, spelling, path)
        elif file.writers or os.path.exists(path):
            task.after += file.writers
            self.read(task, file)
        else:
            raise InputError("no such file", "paths are relative to the batch file", path)

    def write(self, task: Task, spelling: str, path: str) -> None:
        if inherited_descriptor(path) is not None:
            raise InputError(f"`{spelling}` is no file, and a batch's output is its table", "name a file")
        if spelling.startswith("$"):
            hint = f"a result gets its name from `name`; for a file that is so called, write `./{spelling}`"
            raise InputError(f"`{spelling}` is no path: a batch has no shell variables", hint)
        file = self.file(path)
        if file is self._itself:
            raise InputError("its output would replace the batch file", "write to another file")
        if file.writers:
            other = file.writers[-1]
            hint = "give each its own"
            if other.index >= self.entry_start:
                hint += ": put `{parent}/{stem}` in the path under `each`, and `{KEY}` for each key of a `matrix`"
            if split_output(spelling, self._folder)[1]:
                hint = "a job writes an archive whole, so give each its own file"
            raise InputError(f"`{spelling}` is also the output of job `{other.label}`, at {other.place}", hint)
        self._require_no_shard(spelling, path)
        self._claim_folders(task, spelling, file)
        task.output, task.path = spelling, path
        if not is_stream(path):
            self._claim(task, file)

    def replace(self, task: Task, spelling: str) -> None:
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
        file = self.file(task.path or "")
        if file.writers and file.writers[-1].index >= self.entry_start:
            message = f"`{task.output}` is also replaced by job `{file.writers[-1].label}` of the same sweep"
            raise InputError(message, "give each job its own output, or list the jobs one by one")
        self._claim(task, file)

    def require_no_new_shards(self, folder: str) -> None:
        """A model is checked as it is on the disk, so no earlier job may change its shards one by one."""
        self._models.add(folder)
        for file in self.by_real_path.values() if folder in self._folders else ():
            if file.writers and os.path.dirname(file.real_path) == folder and file.real_path.endswith(".safetensors"):
                message = f"the job at {file.writers[-1].place} writes `{file.spelling}`, a part of this model"
                raise InputError(message, "let one job write the whole folder, or read that file by its own name")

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
            other = next(iter(self.by_real_path[folder].writers), None) if folder in self.by_real_path else None
            self._folders[folder], folder = task, os.path.dirname(folder)
        if other:
            message = f"`{spelling}` and `{other.output}`, at {other.place}, need one name for a file and for a folder"
            raise InputError(message, "rename one of them")

    def _claim(self, task: Task, file: File) -> None:
        task.writes = file
        model = self.by_real_path.get(os.path.dirname(file.real_path))  # whoever reads a folder reads this file too
        readers = [*file.readers, *(model.readers if model else ())]
        task.after += [reader for reader in readers if reader is not task.runner]
        file.writers.append(task)
        file.readers = []


def is_stream(path: str) -> bool:
    return path == "-" or (not os.path.isfile(path) and os.path.exists(path) and not os.path.isdir(path))
