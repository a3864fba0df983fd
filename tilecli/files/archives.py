"""Archives, which are files with named members: their indexes, a cache of those, and the choice of a member."""

import os
import time
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple, Protocol

from tilecli.errors import InputError, nearest
from tilecli.files.formats import Format
from tilecli.files.layout import Layout, listing
from tilecli.files.sources import ByteSource, DiskFile, Stamp
from tilecli.files.spelling import plausible_slips
from tilecli.files.storage import CheckpointError, FileStorage


class Index(Protocol):
    """An archive's table of members. It holds no descriptor, and a member that cannot be read does not spoil it."""

    # The size of the table in the file.
    nbytes: int

    @property
    def names(self) -> Collection[str]:
        """The members' names, in the file's order."""

    @property
    def metadata(self) -> object: ...

    def open(self, source: ByteSource, name: str) -> tuple[Layout, FileStorage]:
        """Reads one member's header from the archive that this index was read from."""


class _Cached(NamedTuple):
    # A program can set a file's modification time back, but not its change time.
    version: tuple[Stamp, int]
    members: Index


# A batch takes many members from each file, and would otherwise parse a whole index for each. The keys are inodes.
_cache: dict[tuple[int, int], _Cached] = {}
_MOST_CACHED_FILES, _MOST_CACHED_BYTES = 1024, 16 << 20
_LEAST_CACHED_MEMBERS = 16
# The longest that a file's change time may stand still, in nanoseconds: on most disks, and on those that count seconds.
_CLOCK_TICK, _COARSE_CLOCK_TICK = 20_000_000, 2_020_000_000


def read_index(source: ByteSource, form: Format) -> Index:
    """Returns an archive's index, from the cache if the file has not been touched since that was read."""
    if not isinstance(source, DiskFile):
        return parse_index(source, form)
    change_time = source.status.st_ctime_ns
    inode, version = (source.stamp.device, source.stamp.inode), (source.stamp, change_time)
    if (cached := _cache.get(inode)) and cached.version == version:
        return cached.members
    # A second write within one tick of the disk's clock would leave the same version, with another index.
    is_settled = abs(time.time_ns() - change_time) > (_CLOCK_TICK if change_time % 10**9 else _COARSE_CLOCK_TICK)
    index = parse_index(source, form)
    _cache.pop(inode, None)
    if is_settled and len(index.names) >= _LEAST_CACHED_MEMBERS:
        _make_room(index.nbytes)
        _cache[inode] = _Cached(version, index)
    return index


def parse_index(source: ByteSource, form: Format) -> Index:
    """Reads an archive's index, past the cache."""
    if form == "npz":
        from tilecli.files import npz

        return npz.Index(source)
    from tilecli.files import safetensors

    return safetensors.Index(source)


def _make_room(nbytes: int) -> None:
    """Evicts at random. When shards are read in turn, the least recently used is the very next to be wanted."""
    entries = list(_cache.copy().items())
    nbytes += sum(cached.members.nbytes for _, cached in entries)
    while entries and (nbytes > _MOST_CACHED_BYTES or len(entries) >= _MOST_CACHED_FILES):
        inode, cached = entries.pop(int.from_bytes(os.urandom(4), "little") % len(entries))
        _cache.pop(inode, None)
        nbytes -= cached.members.nbytes


def choose(index: Index, name: str | None, source: ByteSource, spelling: str) -> str:
    """Returns the member that `name` means, or the only one if it is None. `spelling` is the archive's, for hints."""
    names = index.names
    if name is not None:
        for candidate in (name, name.removesuffix(".npy")):
            if candidate in names:
                return candidate
    from tilecli.files import foreign

    if refusal := foreign.archive_refusal(names, source) or foreign.sparse_refusal(names, source):
        raise refusal
    if not names:
        raise InputError("it holds no arrays", "check the program that wrote it")
    if name is not None:
        raise no_such_member(name, names)
    first = next(iter(names))
    if len(names) > 1:
        raise CheckpointError.listing(names, spelling, source.path, source)
    return first


def no_such_member(name: str, names: Collection[str]) -> InputError:
    meant = nearest(name[:200], islice(plausible_slips(name, names), 5000))
    hint = f"did you mean `{meant}`?" if meant else f"it holds {listing(names)}"
    return InputError(f"it has no member `{name}`", hint)
