"""Bytes that can be reached at any position, whether they began as a file, a pipe or a compressed stream."""

import os
import threading
from collections.abc import Generator
from typing import NamedTuple

from tilecli.errors import TileError
from tilecli.files.failures import changed, disk_errors

SCRATCH_HINT = "point TMPDIR at a writable folder with enough free space"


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

    def __del__(self, close: object = os.close) -> None:
        if self._descriptor >= 0 and callable(close):
            close(self._descriptor)

    def descriptor(self, stop: int = 0) -> int:
        """A descriptor in which the bytes before `stop` are ready."""
        return self._descriptor

    def verify(self) -> None:
        """Raises unless all that was read belongs to one whole, unchanged file."""


class Scratch(Source):
    """A temporary file with no name, which not even a kill leaves behind."""

    hint = SCRATCH_HINT

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptor = _unnamed_file(path)


def _unnamed_file(place: str) -> int:
    import tempfile

    with disk_errors("make a temporary file", place, SCRATCH_HINT), tempfile.TemporaryFile(buffering=0) as file:
        return os.dup(file.fileno())


class DiskFile(Source):
    """Opened at its first read: a batch checks more files at once than a process may have open."""

    def __init__(self, path: str, stamp: Stamp, descriptor: int = -1) -> None:
        super().__init__(path, descriptor)
        self.stamp = stamp
        self._location = os.path.join(os.getcwd(), path) if descriptor < 0 and not os.path.isabs(path) else path
        self._is_named = descriptor < 0

    def descriptor(self, stop: int = 0) -> int:
        with self._lock:
            if self._descriptor < 0:
                self.verify()
                self._descriptor = os.open(self._location, os.O_RDONLY)
            return self._descriptor

    def verify(self) -> None:
        try:
            now = Stamp.of(os.stat(self._location if self._is_named else self._descriptor))
        except OSError as error:
            raise changed(self.path) from error
        if now != self.stamp:
            raise changed(self.path)


class Spool(Source):
    """A stream, copied to a scratch file only as far as it is needed, so that work overlaps its arrival."""

    hint = SCRATCH_HINT

    def __init__(self, path: str, pieces: Generator[bytes, None, None]) -> None:
        super().__init__(path)
        self._pieces = pieces
        self._failure: TileError | None = None
        self.size = 0

    def descriptor(self, stop: float = 0) -> int:
        if self._descriptor >= 0 and stop <= self.size:
            return self._descriptor
        with self._lock:
            if self._failure:
                raise self._failure
            if self._descriptor < 0:
                self._descriptor = _unnamed_file(self.path)
            try:
                while self.size < stop and (piece := next(self._pieces, None)) is not None:
                    with disk_errors("copy it to a temporary file", self.path, SCRATCH_HINT):
                        write_at(self._descriptor, memoryview(piece), self.size)
                    self.size += len(piece)
            except TileError as error:
                error.place = error.place or self.path
                self._failure = error  # for the other threads that wait on this stream
                raise
            return self._descriptor

    def verify(self) -> None:
        self.descriptor(float("inf"))


def write_at(descriptor: int, data: memoryview, position: int) -> None:
    while data:
        done = os.pwrite(descriptor, data, position)
        data, position = data[done:], position + done


def read_at(descriptor: int, into: memoryview, position: int) -> None:
    """Raises EOFError where the file ends first. A memory map would raise SIGBUS."""
    while into:
        done = os.preadv(descriptor, (into,), position)
        if not done:
            raise EOFError
        into, position = into[done:], position + done


def reserve(descriptor: int, nbytes: int) -> None:
    """Finds a full disk before any work is done, and speeds up the writes."""
    if nbytes >= 1 << 20 and hasattr(os, "posix_fallocate"):
        import errno

        try:
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                raise
    os.ftruncate(descriptor, nbytes)
