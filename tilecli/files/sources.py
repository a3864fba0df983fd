"""Bytes that can be reached at any position, whether they began as a file, a pipe or a compressed stream."""

import errno
import io
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilecli.errors import TileError
from tilecli.files.failures import absolute, changed, disk_error, disk_errors
from tilecli.files.layout import require_size
from tilecli.system import threads
from tilecli.views import Storage

PIECE = 1 << 20
_SCRATCH_HINT = "point TMPDIR at a writable folder with enough free space"
# This much of a pipe is awaited when it is opened, so that a small broken stream is refused before any work starts.
_READ_AHEAD = 1 << 22


class Stamp(NamedTuple):
    """What `stat` says of a file, as far as it tells one version of the file from another."""

    device: int
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class _Descriptor(int):
    """A descriptor that is closed with its last reference, and so never under a thread that still uses it."""

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # bound now: `os` may be gone at exit
        close(self)


class ByteSource:
    """Bytes behind a descriptor, to be read or written at any position."""

    # The hint for a failure to write it, where the system's error would suggest the wrong disk.
    hint: str | None = None

    def __init__(self, path: str, descriptor: int = -1) -> None:
        """It takes over the descriptor, if one is given. `path` names it in messages."""
        self.path, self._descriptor = path, _Descriptor(descriptor) if descriptor >= 0 else -1
        self._lock = threading.Lock()

    def descriptor(self, stop: float = 0) -> int:
        """Returns a descriptor in which the bytes before `stop` are ready. It stays open while the caller holds it."""
        return self._descriptor

    def size(self) -> int:
        return os.fstat(self.descriptor()).st_size

    def expect(self, start: int, nbytes: int) -> None:
        """Requires the bytes to end exactly `nbytes` after `start`."""
        require_size(nbytes, self.size() - start)

    @property
    def disk_file(self) -> "DiskFile | None":
        """The regular file that the bytes come from, if there is one."""
        return None

    @property
    def is_busy(self) -> bool:
        """Whether a `rest` now would throw away work that a reader is still likely to need."""
        return False

    def flow(self, start: int) -> Storage | None:
        """Returns a quicker storage for the elements from byte `start`, if it has one for a single pass in order."""
        return None

    def rest(self) -> None:
        """Closes the descriptors that it can open again."""

    def verify(self) -> None:
        """Raises unless all that was read belongs to one whole, unchanged file."""


class DescriptorPool:
    """Bounds the sources that are open at once, by making those that were opened first `rest`."""

    _MOST_IDLE, _MOST_BUSY = 16, 96

    def __init__(self) -> None:
        # In the order of their opening. Each step on it is atomic, so neither threads nor a fork need a lock.
        self._sources: dict[weakref.ref[ByteSource], None] = {}

    def add(self, source: ByteSource) -> None:
        """Notes that a source has just opened a descriptor."""
        self._sources.pop(reference := weakref.ref(source), None)
        self._sources[reference] = None
        for reference in list(self._sources)[: -self._MOST_IDLE]:
            old = reference()
            if old is None or not old.is_busy or len(self._sources) > self._MOST_BUSY:
                self._sources.pop(reference, None)
                if old:
                    old.rest()


_reopened_files = DescriptorPool()


class Scratch(ByteSource):
    """A temporary file with no name, which not even a kill leaves behind."""

    hint = _SCRATCH_HINT

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptor = _nameless_file(path)


def _nameless_file(place: str) -> int:
    import tempfile

    with disk_errors("make a temporary file", place, _SCRATCH_HINT), tempfile.TemporaryFile(buffering=0) as file:
        return _Descriptor(os.dup(file.fileno()))


class DiskFile(ByteSource):
    """A regular file. One with a name is opened again on demand, so any number of them take few descriptors."""

    def __init__(self, path: str, descriptor: int, is_named: bool = True) -> None:
        super().__init__(path, descriptor)
        self.status = os.fstat(descriptor)
        self.stamp = Stamp.of(self.status)
        self.location = absolute(path) if is_named else None

    def descriptor(self, stop: float = 0) -> int:
        descriptor = self._descriptor
        if descriptor < 0 and self.location:
            self.verify()
            descriptor = self._descriptor = _Descriptor(os.open(self.location, os.O_RDONLY))
            _reopened_files.add(self)
        return descriptor

    def size(self) -> int:
        return self.stamp.size

    @property
    def disk_file(self) -> "DiskFile":
        return self

    def is_at(self, status: os.stat_result) -> bool:
        """Tells whether a status is that of this very file."""
        return os.path.samestat(self.status, status)

    def rest(self) -> None:
        if self.location:
            self._descriptor = -1

    def verify(self) -> None:
        try:
            now = Stamp.of(os.stat(self.location or self._descriptor))
        except OSError as error:
            raise changed(self.path) from error
        if now != self.stamp:
            raise changed(self.path)


class Spool(ByteSource):
    """A stream, copied to a scratch file only as far as it is needed, so that work overlaps its arrival."""

    def __init__(self, path: str, pieces: Iterator[bytes | memoryview]) -> None:
        super().__init__(path)
        self._pieces = pieces
        # The bytes taken from the stream so far.
        self.copied = 0
        self._has_ended = False
        self._expected: tuple[int, int] | None = None
        # The size that the file must have, if more than the start of the stream is ever copied to it.
        self._unreserved = 0
        self._failure: TileError | None = None

    def descriptor(self, stop: float = 0) -> int:
        if self._descriptor >= 0 and stop <= self.copied:
            return self._descriptor
        while not self._lock.acquire(timeout=threads.PATIENCE):
            threads.stop_if_abandoned()
        try:
            if not self._failure:
                self._copy(stop)
        except TileError as error:
            self._failure = type(error)(error.message, error.hint, error.place or self.path)
        finally:
            self._lock.release()
        if self._failure:
            raise self._failure
        return self._descriptor

    def _copy(self, stop: float) -> None:
        if self._descriptor < 0:
            self._descriptor = _nameless_file(self.path)
        while True:
            self._require_size()
            if self._has_ended or self.copied >= stop:
                return
            threads.stop_if_abandoned()
            with disk_errors("read it", self.path):
                piece = next(self._pieces, None)
            if piece is None:
                self._has_ended = True
                continue
            with disk_errors("copy it to a temporary file", self.path, _SCRATCH_HINT):
                if piece and self._unreserved:
                    reserve(self._descriptor, self._unreserved)
                    self._unreserved = 0
                write_at(self._descriptor, memoryview(piece), self.copied)
            self.copied += len(piece)

    def expect(self, start: int, nbytes: int) -> None:
        if self._expected:
            require_size(nbytes, sum(self._expected) - start)
        self._expected = (start, nbytes)
        self.descriptor(max(_READ_AHEAD, self.copied + 1))
        self._unreserved = 0 if self.copied >= start + nbytes else start + nbytes

    def _require_size(self) -> None:
        if self._expected and (self._has_ended or self.copied > sum(self._expected)):
            require_size(self._expected[1], self.copied - self._expected[0])

    def size(self) -> int:
        self.descriptor(math.inf)
        return self.copied

    def verify(self) -> None:
        self.descriptor(math.inf)


class Cursor(io.RawIOBase):
    """A source as a file object with a position of its own. A read is short only at the end."""

    def __init__(self, source: ByteSource, position: int = 0) -> None:
        self._source, self._position = source, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (self._source.size() if whence == os.SEEK_END else self._position if whence else 0)
        if not 0 <= position < 1 << 62:
            raise OSError(errno.EINVAL, "no such position")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        return super().read(size) or b""

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer)
        try:
            done = read_at(self._source.descriptor(self._position + into.nbytes), into, self._position)
        except OSError as error:  # as a DiskError, so that no parser takes it for a damaged file
            raise disk_error(error, "read it", self._source.path) from error
        self._position += done
        return done


def read_at(descriptor: int, into: memoryview, position: int) -> int:
    """Fills `into` unless the file ends first, and returns the count. A memory map would raise SIGBUS at that end."""
    total = 0
    while total < len(into) and (done := os.preadv(descriptor, (into[total:],), position + total)):
        total += done
    return total


def write_at(descriptor: int, data: memoryview, position: int) -> None:
    """Writes in pieces. Larger writes get huge pages, and on a virtual machine fresh ones took five times as long."""
    while data:
        done = os.pwrite(descriptor, data[:PIECE], position)
        data, position = data[done:], position + done


def reserve(descriptor: int, nbytes: int) -> None:
    """Sizes a new file. That finds a full disk before any work is done, and speeds up the writes."""
    if nbytes >= 1 << 63:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if nbytes >= PIECE:
        require_space(descriptor, nbytes)
    if nbytes and hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                raise
    return os.ftruncate(descriptor, nbytes)


def require_space(descriptor: int, nbytes: int) -> None:
    """Raises unless a descriptor's disk has room. An allocation that cannot succeed would first fill the disk."""
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks and nbytes > disk.f_bfree * disk.f_frsize:
        free = disk.f_bavail * disk.f_frsize
        raise OSError(errno.ENOSPC, f"it takes {nbytes:,} bytes, and the disk has space for {free:,}")
