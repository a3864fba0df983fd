"""Reads a checkpoint's headers into a table of its members. The table holds no descriptor and no data."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from tilecli.errors import InputError
from tilecli.files import (
    CheckpointError,
    FileStorage,
    archives,
    foreign,
    formats,
    models,
    safetensors,
    verify_unchanged,
)
from tilecli.files.failures import placed
from tilecli.files.inputs import open_source
from tilecli.files.layout import DAMAGED, Layout
from tilecli.files.operands import reading, view_of
from tilecli.files.sources import ByteSource
from tilecli.files.spelling import INDEX_SUFFIX
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from tilecli.files import npz

ArchiveFormat = Literal["npz", "safetensors"]
# A smaller member gains nothing by reading ahead, and may be one of very many.
_READ_AHEAD_FROM = 1 << 22
_FINISH = "finish downloading or copying the model"


@dataclass(eq=False)
class Shard:
    """One file of a checkpoint."""

    # Its path from the checkpoint's folder.
    name: str
    form: ArchiveFormat
    metadata: object = None
    # None if a batch has yet to write it.
    source: ByteSource | None = None
    # A .npz file's directory. Its members' data cannot be found from their positions alone.
    directory: "npz.Index | None" = None
    # In the order of their data.
    members: list["Member"] = field(default_factory=list)


class Member(NamedTuple):
    """One array of a checkpoint, whether tilecli can read its elements or not."""

    name: str
    shard: Shard
    layout: Layout
    # The position and the size of its data in a .safetensors file.
    start: int = 0
    nbytes: int = 0

    @property
    def dtype(self) -> DType | None:
        """The type of its elements, or None if they cannot be read."""
        return None if self.layout.refusal else self.layout.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def place(self) -> str:
        return f"{self.shard.source.path if self.shard.source else self.shard.name}:{self.name}"

    def view(self) -> View:
        """Returns its elements, or raises `InputError` with the reason that they cannot be read."""
        source, directory, layout = self.shard.source, self.shard.directory, self.layout
        if source and layout.dtype and not (directory or layout.packed_bits) and self.nbytes < _READ_AHEAD_FROM:
            return View.dense(FileStorage(source, self.start), layout.dtype, layout.shape)
        with placed(self.place):
            if layout.refusal:
                raise InputError(*layout.refusal)
            if source and directory:
                return view_of(*directory.open(source, self.name), None, self.place)
            storage = safetensors.storage_at(source or ByteSource(self.shard.name), self.start, layout.stored_type)
            return view_of(layout, storage, None, self.place)

    def stored_bytes(self) -> View:
        """Returns its bytes as the file has them, whatever they mean. In a .npz file they begin with a header."""
        assert self.shard.source
        if not self.shard.directory:
            return View.dense(FileStorage(self.shard.source, self.start), dtypes.U8, (self.nbytes,))
        with placed(self.place):
            return self.shard.directory.open_bytes(self.shard.source, self.name)


@dataclass(eq=False)
class Checkpoint:
    """The members of an archive, of a sharded index or of a model's folder, by name."""

    path: str
    kind: Literal["archive", "index", "folder"]
    # The folder of the shards, and the name of their index in it.
    folder: str = ""
    index_name: str | None = None
    shards: list[Shard] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)
    # The members, or failing their names the shards, that are missing or damaged.
    damage: dict[str, InputError] = field(default_factory=dict)

    @property
    def is_written(self) -> bool:
        """Whether it exists, and is not just planned by an earlier job of a batch."""
        return all(shard.source for shard in self.shards)

    def add(self, shard: Shard) -> None:
        self.shards.append(shard)
        for member in shard.members:
            if (first := self.members.setdefault(member.name, member)) is not member:
                message = f"`{first.shard.name}` and `{shard.name}` both have a member `{member.name}`"
                raise InputError(message, f"name one file, as in `{os.path.join(self.folder, shard.name)}`", self.path)

    def whole(self) -> "Checkpoint":
        """Returns the checkpoint, unless part of it is missing or damaged."""
        for error in self.damage.values():
            raise error
        return self

    def paths(self) -> Iterator[str]:
        """Yields the files that hold or describe the members."""
        yield from (shard.source.path for shard in self.shards if shard.source)
        described_by = [self.index_name, "config.json" if self.kind == "folder" else None]
        yield from (os.path.join(self.folder, name) for name in described_by if name)

    def verify_unchanged(self) -> None:
        for shard in self.shards:
            if shard.source:
                shard.source.verify()


def verify_checksums(views: Iterable[View]) -> None:
    """Raises if a member of a .npz file among these is damaged. Whole shards are checked for changes at the end."""
    verify_unchanged(view for view in views if type(view.memory) is not FileStorage)


def as_checkpoint(operand: object) -> Checkpoint | None:
    """Reads the checkpoint that an operand names, given its view or the `CheckpointError` that opening it raised.

    An archive of one member counts too. Returns None for any other operand.
    """
    if isinstance(operand, View) and isinstance(storage := operand.memory, FileStorage) and storage.whole_archive:
        return _read_archive(storage.whole_archive)
    if not isinstance(operand, CheckpointError):
        return None
    if isinstance(operand.planned, Checkpoint):
        return operand.planned
    return _read_archive(operand.source) if operand.source else read_checkpoint(operand.place or "")


def read_checkpoint(path: str) -> Checkpoint:
    """Reads the headers of an archive, a sharded index or a model's folder. A damaged shard hides no other."""
    if not (os.path.isdir(path) or path.endswith(INDEX_SUFFIX)):
        return _read_archive(open_source(path))
    found = models.find_shards(path)
    if not found:
        raise foreign.folder_refusal(path)
    checkpoint = Checkpoint(path, "folder" if os.path.isdir(path) else "index", found.folder, found.index_name)
    broken: dict[str, InputError] = {}
    for name in found.names:
        try:
            shard = _read_shard(name, open_source(os.path.join(found.folder, name)), checkpoint.damage)
        except InputError as error:
            is_missing = error.message == "no such file"
            broken[name] = InputError(error.message, _FINISH if is_missing else error.hint, error.place)
        else:
            checkpoint.add(shard)
    for member, name in found.weight_map.items():
        if member not in checkpoint.members and member not in checkpoint.damage:
            message = f"its index gives `{name}` for the member `{member}`, which no shard has"
            checkpoint.damage[member] = broken.get(name) or InputError(message, DAMAGED, path)
    if not found.weight_map:
        checkpoint.damage |= broken
    return checkpoint


def _read_archive(source: ByteSource) -> Checkpoint:
    checkpoint = Checkpoint(source.path, "archive")
    checkpoint.add(_read_shard(os.path.basename(source.path), source, checkpoint.damage))
    return checkpoint


def _read_shard(name: str, source: ByteSource, damage: dict[str, InputError]) -> Shard:
    with reading(source):
        form = formats.sniff(source)
        if form is None:
            raise foreign.refusal(source, source.path)
        if form == "npy":
            raise InputError("it is a .npy file, not a shard of a model", DAMAGED)
        index = archives.parse_index(source, form)
        shard = Shard(name, form, index.metadata, source)
        if not isinstance(index, safetensors.Index):
            shard.directory = cast("npz.Index", index)
        for member in index.names:
            try:
                shard.members.append(_read_member(member, shard, index))
            except InputError as error:
                if error.hint == DAMAGED or "cut short" in error.message or not shard.directory:
                    damage[member] = InputError(error.message, error.hint, f"{source.path}:{member}")
                else:
                    unreadable = Layout(None, 0, (), refusal=(error.message, error.hint or ""))
                    shard.members.append(Member(member, shard, unreadable))
    shard.members.sort(key=attrgetter("start"))
    return shard


def _read_member(name: str, shard: Shard, index: archives.Index) -> Member:
    if isinstance(index, safetensors.Index):
        return Member(name, shard, *index.locate(name))
    assert shard.source
    layout, _ = index.open(shard.source, name)
    return Member(name, shard, layout, 0, layout.nbytes)
