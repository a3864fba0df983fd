"""Writes a checkpoint that is made from another, as one archive or as a folder. It appears whole or not at all.

The caller lists what each shard will hold: new arrays of any names, types and shapes, and members to copy.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

from tilecli.checkpoints.companions import companions_of
from tilecli.checkpoints.config import CONFIG, Config
from tilecli.checkpoints.copying import copy_tasks, copy_vector
from tilecli.checkpoints.reading import ArchiveFormat, Checkpoint, Member, Shard
from tilecli.checkpoints.tasks import Scheduler, Task
from tilecli.errors import DiskError, InputError
from tilecli.files import Destination, FileStorage, models
from tilecli.files.atomic import Target, inherited_descriptor
from tilecli.files.commits import commit
from tilecli.files.contents import Contents, Verbatim
from tilecli.files.failures import changed, placed
from tilecli.files.folder_drafts import FolderDraft, FolderTarget
from tilecli.files.foreign_outputs import has_foreign_suffix
from tilecli.files.inputs import open_source
from tilecli.files.layout import Layout, NamedArray, listing
from tilecli.files.outputs import OutputFile, index_to_replace
from tilecli.files.spelling import INDEX_SUFFIX, split_output
from tilecli.views import View
from tilecli_kernels import dtypes

# A new array, or a member that is copied bit for bit.
Content = NamedArray | Member
# Given one of the original's shards, and the result's views by name, it yields the tasks that fill the new arrays.
Filler = Callable[[Shard, Mapping[str, View]], Iterable[Task]]
# Sees the whole result before it takes its place, and may refuse it: a view in the archive, or the folder's path.
Inspector = Callable[[View | str], None]


class Rewrite(NamedTuple):
    """What a result holds, in terms of the checkpoint that it is made from."""

    original: Checkpoint
    # For each of the original's shards, what takes its place.
    contents: Mapping[Shard, Sequence[Content]]
    # The new config.json, or None to copy it.
    config: Config | None = None


def result_at(spelling: str | None, folder: str, rewrite: Rewrite) -> "Result":
    """Reads the value of `-o`, and raises every refusal that can be found without writing."""
    original = rewrite.original
    path, member = split_output(spelling or "", folder)
    if spelling and member is None:
        if path.endswith("/") or os.path.isdir(path):
            return _FolderResult(path, rewrite)
        if (form := Destination.parse(spelling, folder).form) != "npy":
            if len(original.shards) > 1 and os.path.realpath(path) in map(os.path.realpath, original.paths()):
                message = "it is one of the model's own shards, and would get every member"
                raise InputError(message, "give -o a folder, or a new file", path)
            return _ArchiveResult(path, form, rewrite)
        if path.endswith(INDEX_SUFFIX):
            raise InputError("an index is written with its shards", "give -o the folder for them", path)
        is_file = path.lower().endswith(".npy") or has_foreign_suffix(path) or os.path.exists(path)
        if original.kind != "archive" and not is_file and inherited_descriptor(path) is None:
            return _FolderResult(path, rewrite)
    names = original.members
    message = f"it holds {len(names):,} member{'s' * (len(names) > 1)}: {listing(names)}"
    whole = "a .safetensors or .npz file" if original.kind == "archive" else "a folder, as in `-o result/`"
    hint = f"name one, as in `{original.path}:{next(iter(names))}`, or write them all: give -o {whole}"
    raise InputError(message, hint, original.path)


class Result(ABC):
    """A checkpoint that is about to be written."""

    def __init__(self, path: str, form: ArchiveFormat, rewrite: Rewrite) -> None:
        self.path, self._rewrite = path, rewrite
        self._form: ArchiveFormat = form
        # The original's files that hold its weights in other formats.
        self.left_out: list[str] = []
        # What the tasks of copying count for.
        self.copied_bytes = sum(each.nbytes for each in self._all() if isinstance(each, Member))

    def _all(self) -> Iterable[Content]:
        return chain.from_iterable(self._rewrite.contents.values())

    @abstractmethod
    def paths(self) -> Iterable[str]:
        """Returns the files that it writes."""

    @abstractmethod
    def planned(self) -> Checkpoint:
        """Returns the members that it will have, for the later jobs of a batch to be checked against."""

    @abstractmethod
    def write(
        self, fill: Filler, scheduler: Scheduler, inputs: Sequence[Checkpoint | View], inspect: Inspector | None = None
    ) -> None:
        """Writes it shard by shard, and puts it in place if the inputs are still unchanged."""

    def replaces_any(self, inputs: Sequence[Checkpoint | View]) -> bool:
        """Tells whether it takes the place of a file that one of the inputs is read from."""
        inodes = {(status.st_dev, status.st_ino) for each in inputs for status in _statuses_of(each)}
        return any((each.st_dev, each.st_ino) in inodes for each in map(os.stat, filter(os.path.isfile, self.paths())))

    def _tasks(self, shard: Shard, views: Mapping[str, View], fill: Filler) -> Iterable[Task]:
        form = self._form
        copied = (each for each in self._rewrite.contents[shard] if isinstance(each, Member))
        pairs = ((each.stored_bytes() if each.shard.form == form else each.view(), views[each.name]) for each in copied)
        return chain(fill(shard, views), copy_tasks(pairs))


class _ArchiveResult(Result):
    def __init__(self, path: str, form: ArchiveFormat, rewrite: Rewrite) -> None:
        super().__init__(path, form, rewrite)
        found = [shard.metadata for shard in reversed(rewrite.original.shards) if isinstance(shard.metadata, dict)]
        metadata = {key: value for each in found for key, value in each.items()} if found else None
        if any(each.name.endswith("_scale_inv") for each in self._all()):
            metadata = self._with_block(metadata)
        self._file = OutputFile(Target(path), form, [_as_stored(each, form) for each in self._all()], metadata)

    def _with_block(self, metadata: dict[str, object] | None) -> dict[str, object] | None:
        """An archive has no config, so its metadata must state a size of fp8 blocks that the shapes do not imply."""
        from tilecli.checkpoints import quantization_config

        block = quantization_config.stated_block(self._rewrite.original)
        if not (block and quantization_config.is_ambiguous({each.name: each for each in self._all()}, block)):
            return metadata
        if self._form == "npz":
            raise quantization_config.unrecordable(block, self.path)
        return quantization_config.stating(block, metadata or None)

    def paths(self) -> Iterable[str]:
        return [self.path]

    def planned(self) -> Checkpoint:
        checkpoint = Checkpoint(self.path, "archive")
        checkpoint.add(_planned_shard(os.path.basename(self.path), self._form, self._all()))
        return checkpoint

    def write(
        self, fill: Filler, scheduler: Scheduler, inputs: Sequence[Checkpoint | View], inspect: Inspector | None = None
    ) -> None:
        file, is_update = self._file, self.replaces_any(inputs)

        def check() -> None:
            _verify_unchanged(inputs)
            if is_update and file.target.has_changed():
                raise changed(self.path)
            file.check_again()

        with closing(file.target.new_draft(durable=is_update)) as draft:
            draft.open()
            views = file.lay_out(draft, may_flow=False)
            for shard in self._rewrite.contents:
                scheduler.run(self._tasks(shard, views, fill))
            file.finish(draft)
            if inspect:
                inspect(View.dense(FileStorage(draft.source), dtypes.U8, (draft.source.size(),)))
            commit([draft], check)


class _FolderResult(Result):
    """Its weights are always .safetensors files, as no reader looks in a folder for others."""

    def __init__(self, path: str, rewrite: Rewrite) -> None:
        super().__init__(path, "safetensors", rewrite)
        original, self._target = rewrite.original, FolderTarget(path)
        self._companions, self.left_out = companions_of(original, path)
        self._sizes = {name: os.path.getsize(os.path.join(original.folder, name)) for name in self._companions}
        self.copied_bytes += sum(self._sizes.values())
        self._names = {shard: _file_name(shard, original) for shard in rewrite.contents}
        with placed(path):
            self._layouts = {
                shard: Contents(self._form, [_as_stored(each, self._form) for each in contents], shard.metadata)
                for shard, contents in rewrite.contents.items()
            }
        if original.is_written:
            self._require_replaceable()

    def _file_names(self) -> set[str]:
        others = [self._rewrite.original.index_name, None if self._rewrite.config is None else CONFIG]
        return {*map(os.path.normpath, self._names.values()), *self._companions, *filter(None, others)}

    def paths(self) -> Iterable[str]:
        return [os.path.join(self.path, name) for name in self._file_names()]

    def planned(self) -> Checkpoint:
        checkpoint = Checkpoint(self.path, "folder", self.path, self._rewrite.original.index_name)
        for shard, contents in self._rewrite.contents.items():
            checkpoint.add(_planned_shard(self._names[shard], self._form, contents))
        return checkpoint

    def _require_replaceable(self) -> None:
        """Refuses to replace a folder unless each of its files, and each member of those, is written again."""
        old, hint = set(self._target.old_files()), "write to a new folder"
        if lost := sorted(old - self._file_names()):
            raise InputError(f"replacing it would lose what it holds: {listing(lost)}", hint, self.path)
        for path in (os.path.join(self.path, name) for name in old):
            if not (os.path.islink(path) or os.access(path, os.W_OK)):
                raise DiskError("cannot write it: it is read-only", "allow that with `chmod u+w`, or " + hint, path)
        written = {each.name for each in self._all()} if old else set()
        for path in filter(os.path.isfile, (os.path.join(self.path, name) for name in self._names.values())):
            _, index = index_to_replace(path)
            if lost := [name for name in index.names if name not in written] if index else []:
                raise InputError(f"replacing it would lose what it holds: {listing(lost)}", hint, path)

    def write(
        self, fill: Filler, scheduler: Scheduler, inputs: Sequence[Checkpoint | View], inspect: Inspector | None = None
    ) -> None:
        def check() -> None:
            self._require_replaceable()
            _verify_unchanged(inputs)

        nbytes = sum(layout.nbytes for layout in self._layouts.values()) + sum(self._sizes.values())
        total_size = sum(sum(layout.sizes) for layout in self._layouts.values())
        original, _, config = self._rewrite
        with self._target.draft(nbytes, durable=self.replaces_any(inputs)) as draft:
            for shard, name in self._names.items():
                with draft.new_file(name) as file:
                    views = self._layouts.pop(shard).lay_out(file)
                    scheduler.run(self._tasks(shard, views, fill))
                    views.finish()
            copied = (name for name in self._companions if name != CONFIG or config is None)
            scheduler.run(Task(self._sizes[name], partial(self._copy_file, name, draft)) for name in copied)
            if config is not None:
                _write_json(draft, CONFIG, config)
            if original.index_name:
                _write_json(draft, original.index_name, self._index(original.index_name, total_size))
            if inspect:
                inspect(draft.path)
            draft.deliver(check)

    def _index(self, index_name: str, total_size: int) -> Config:
        """Returns the original's index, with the new members and their size."""
        original, contents, _ = self._rewrite
        index = models.read_json(os.path.join(original.folder, index_name))
        index["weight_map"] = None  # it is large, and about to be made again
        totals = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        shards = {each.name: self._names[shard] for shard in contents for each in contents[shard]}
        weight_map = {name: shards[name] for name in sorted(shards)}
        return index | {"metadata": totals | {"total_size": total_size}, "weight_map": weight_map}

    def _copy_file(self, name: str, draft: FolderDraft, progress: Callable[[float], None]) -> None:
        source = open_source(os.path.join(self._rewrite.original.folder, name))
        with draft.new_file(name) as file:
            old, new = (View.dense(FileStorage(each), dtypes.U8, (source.size(),)) for each in (source, file))
            copy_vector(old, new, progress)


def _write_json(draft: FolderDraft, name: str, document: Config) -> None:
    with draft.new_file(name) as file, open(file.descriptor(), "w", encoding="ascii", closefd=False) as text:
        json.dump(document, text, indent=2)
        text.write("\n")


def _file_name(shard: Shard, original: Checkpoint) -> str:
    """A lone archive may have come through a pipe, or have a name that would not be found in a folder."""
    is_fit = original.kind != "archive" or shard.name.endswith(".safetensors")
    return shard.name if is_fit else "model.safetensors"


def _as_stored(content: Content, form: ArchiveFormat) -> NamedArray | Verbatim:
    if isinstance(content, NamedArray):
        return content
    if content.shard.form != form:
        view = content.view()
        return NamedArray(content.name, view.dtype, view.shape)
    nbytes = content.stored_bytes().size if content.shard.directory else content.nbytes
    return Verbatim(content.name, content.layout.stored_type, content.shape, nbytes)


def _planned_shard(name: str, form: ArchiveFormat, contents: Iterable[Content]) -> Shard:
    shard = Shard(name, form)
    for each in contents:
        layout = each.layout if isinstance(each, Member) else Layout(each.dtype, each.dtype.size, each.shape)
        shard.members.append(Member(each.name, shard, layout, 0, prod(each.shape) * layout.width))
    return shard


def _statuses_of(operand: Checkpoint | View) -> list[os.stat_result]:
    """Returns the status of each file that holds an operand's data, even of one that came as standard input."""
    if isinstance(operand, Checkpoint):
        sources = [shard.source for shard in operand.shards if shard.source]
    else:
        sources = [operand.memory.source] if isinstance(operand.memory, FileStorage) else []
    return [file.status for source in sources if (file := source.disk_file)]


def _verify_unchanged(inputs: Sequence[Checkpoint | View]) -> None:
    for each in inputs:
        if isinstance(each, Checkpoint):
            each.verify_unchanged()
        elif isinstance(each.memory, FileStorage):
            each.memory.verify_unchanged()
