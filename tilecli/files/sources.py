"""Bytes that can be reached at any position, whether they began as a file, a pipe or a compressed stream."""

import errno
import io
import math
import os
import threading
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
    """Tells one state of a file from another."""

    device: int
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class Source:
    """An open file, closed with its last reference, so never under a thread that still uses it."""

    hint: str | None = None

    def __init__(self, path: str, descriptor: int = -1) -> None:
        self.path, self._descriptor = path, descriptor
        self._lock = threading.Lock()

    def close(self, close: Callable[[int], None] = os.close) -> None:  # bound now: `os` may be gone at exit
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            close(descriptor)

    __del__ = close

    def descriptor(self, stop: float = 0) -> int:
        """A descriptor in which the bytes before `stop` are ready, as far as there are any."""
        return self._descriptor

    def size(self) -> int:
        return os.fstat(self.descriptor()).st_size

    def expect(self, start: int, nbytes: int) -> None:
        """Requires it to end just that many bytes after `start`."""
        require_size(nbytes, self.size() - start)

    def comes_from(self, status: os.stat_result) -> bool:
        return False

    def flow(self, start: int) -> Storage | None:
        """A quicker way to the elements from byte `start`, if it has one for reading each just once and in order."""
        return None

    def rest(self) -> None:
        """Lets go of what it can open again."""

    def verify(self) -> None:
        """Raises unless all that was read belongs to one whole, unchanged file."""


class Scratch(Source):
    """A temporary file with no name, which not even a kill leaves behind."""

    hint = _SCRATCH_HINT

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptor = _nameless_file(path)


def _nameless_file(place: str) -> int:
    import tempfile

    with disk_errors("make a temporary file", place, _SCRATCH_HINT), tempfile.TemporaryFile(buffering=0) as file:
        return os.dup(file.fileno())


class DiskFile(Source):
    """A regular file. One with a name rests until it is read: a batch checks more files than may be open at once."""

    def __init__(self, path: str, descriptor: int, is_named: bool = True) -> None:
        super().__init__(path, descriptor)
        self.stamp = Stamp.of(os.fstat(descriptor))
        self.location = absolute(path) if is_named else None

    def descriptor(self, stop: float = 0) -> int:
        with self._lock:
            if self._descriptor < 0 and self.location:
                self.verify()
                self._descriptor = os.open(self.location, os.O_RDONLY)
            return self._descriptor

    def size(self) -> int:
        return self.stamp.size

    def comes_from(self, status: os.stat_result) -> bool:
        return self.stamp[:2] == Stamp.of(status)[:2]

    def rest(self) -> None:
        if self.location:
            self.close()

    def verify(self) -> None:
        try:
            now = Stamp.of(os.stat(self.location or self._descriptor))
        except OSError as error:
            raise changed(self.path) from error
        if now != self.stamp:
            raise changed(self.path)


class Spool(Source):
    """A stream, copied to a scratch file only as far as it is needed, so that work overlaps its arrival."""

    def __init__(self, path: str, pieces: Iterator[bytes | memoryview], origin: Source | None = None) -> None:
        super().__init__(path)
        self._pieces, self._origin = pieces, origin
        self._copied = 0
        self._has_ended = False
        self._expected: tuple[int, int] | None = None
        # The size that the file must have, if more than the start of the stream is ever copied to it.
        self._unreserved = 0
        self._failure: TileError | None = None

    def descriptor(self, stop: float = 0) -> int:
        if self._descriptor >= 0 and stop <= self._copied:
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
            if self._has_ended or self._copied >= stop:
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
                write_at(self._descriptor, memoryview(piece), self._copied)
            self._copied += len(piece)

    def expect(self, start: int, nbytes: int) -> None:
        if self._expected:
            require_size(nbytes, sum(self._expected) - start)
        self._expected = (start, nbytes)
        self.descriptor(max(_READ_AHEAD, self._copied + 1))
        self._unreserved = 0 if self._copied >= start + nbytes else start + nbytes

    def _require_size(self) -> None:
        if self._expected and (self._has_ended or self._copied > sum(self._expected)):
            require_size(self._expected[1], self._copied - self._expected[0])

    def size(self) -> int:
        self.descriptor(math.inf)
        return self._copied

    def comes_from(self, status: os.stat_result) -> bool:
        return self._origin is not None and self._origin.comes_from(status)

    def verify(self) -> None:
        if self._origin:
            self._origin.verify()
        self.descriptor(math.inf)


class Cursor(io.RawIOBase):
    """A source as a file object with a position of its own. A read is short only at the end."""

    def __init__(self, source: Source, position: int = 0) -> None:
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
    """The bytes read: all, unless the file ends first, where a memory map would raise SIGBUS."""
    total = 0
    while total < len(into) and (done := os.preadv(descriptor, (into[total:],), position + total)):
        total += done
    return total


def write_at(descriptor: int, data: memoryview, position: int) -> None:
    while data:
        done = os.pwrite(descriptor, data, position)
        data, position = data[done:], position + done


def reserve(descriptor: int, nbytes: int) -> None:
    """Sizes a new file. That finds a full disk before any work is done, and speeds up the writes."""
    if nbytes >= 1 << 63:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if nbytes >= PIECE:
        # An allocation that cannot succeed would first fill the disk, for every program that uses it.
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks and nbytes > disk.f_bfree * disk.f_frsize:
            free = disk.f_bavail * disk.f_frsize
            raise OSError(errno.ENOSPC, f"it takes {nbytes:,} bytes, and the disk has space for {free:,}")
    if nbytes and hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                raise
    return os.ftruncate(descriptor, nbytes)
