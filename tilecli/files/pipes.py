"""Pipes and devices. Their bytes wait in a scratch file, unless a job goes through them just once and in order."""

import fcntl
import math
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from tilecli.files.failures import disk_errors, placed
from tilecli.files.sources import PIECE, ByteSource, Scratch, Spool, read_at, reserve
from tilecli.files.storage import FileStorage
from tilecli.system import threads
from tilecli.views import Storage, View


class _Turns:
    """Makes the threads that share a stream take turns, in the order of their bytes."""

    def __init__(self, position: int) -> None:
        self._position, self._moved = position, threading.Condition()

    @contextmanager
    def at(self, position: int, nbytes: int) -> Iterator[None]:
        with self._moved:
            while not self._moved.wait_for(lambda: self._position >= position, threads.PATIENCE):
                threads.stop_if_abandoned()
        if self._position != position:
            raise RuntimeError("a pipe cannot go back")
        yield
        with self._moved:
            self._position += nbytes
            self._moved.notify_all()


class Inlet(Spool):
    """A pipe that an operand comes from."""

    def __init__(self, pipe: ByteSource) -> None:
        _widen(pipe.descriptor())
        super().__init__(pipe.path, _pieces(pipe))
        self._pipe, self._spooled = pipe, math.inf

    def descriptor(self, stop: float = 0) -> int:
        if self._spooled < stop < math.inf:
            raise RuntimeError("a pipe cannot go back")
        return super().descriptor(stop)

    def flow(self, start: int) -> Storage | None:
        if start > self.copied:
            return None
        self._spooled, self._unreserved = self.copied, 0
        return _Inflow(self, start, self.copied)

    def take(self, into: memoryview) -> None:
        """Reads the pipe's next bytes straight into memory, past the scratch file."""
        while into:
            threads.stop_if_abandoned()
            count, self._has_ended = _read_some(self._pipe, into)
            self.copied, into = self.copied + count, into[count:]
            self._require_size()


class _Inflow(FileStorage):
    """An operand that is read from its pipe in one pass. Only its first bytes come from the scratch file."""

    def __init__(self, inlet: Inlet, start: int, spooled: int) -> None:
        super().__init__(inlet, start)
        self._inlet, self._spooled, self._turns = inlet, spooled, _Turns(spooled)

    def read(self, view: View, into: memoryview) -> None:
        position = self.start + view.offset * view.dtype.size
        early = max(self._spooled - position, 0)
        with placed(self.path), disk_errors("read it", self.path):
            read_at(self._inlet.descriptor(), into[:early], position)
            if rest := into[early:]:
                with self._turns.at(position + early, len(rest)):
                    self._inlet.take(rest)


def _pieces(pipe: ByteSource) -> Iterator[memoryview]:
    buffer, has_ended = memoryview(bytearray(PIECE)), False
    while not has_ended:
        count, has_ended = _read_some(pipe, buffer)
        yield buffer[:count]


def _read_some(pipe: ByteSource, into: memoryview) -> tuple[int, bool]:
    """Returns the count of bytes read, and whether the pipe has ended.

    The count may be zero, because a thread that waits must be able to give up.
    """
    waiting, filled = select.poll(), 0
    waiting.register(pipe.descriptor(), select.POLLIN)
    while filled < len(into) and waiting.poll(1 if filled else 1000 * threads.PATIENCE):
        if not (count := os.readv(pipe.descriptor(), [into[filled:]])):
            return filled, True
        filled += count
    return filled, False


class Outlet(Scratch):
    """A scratch file whose content `deliver` sends to a pipe or a device."""

    def __init__(self, path: str, inherited: int | None) -> None:
        super().__init__(path)
        self._inherited, self._sink = inherited, ByteSource(path)
        # The result's last byte, once all the others have been sent.
        self.last_byte: bytes | None = None

    def open(self) -> bool:
        """Opens the stream, which waits for a named pipe's reader. Returns whether it is one of Linux's pipes."""
        if self._inherited == 1:
            sys.stdout.flush()
        descriptor = os.open(self.path, os.O_WRONLY) if self._inherited is None else os.dup(self._inherited)
        self._sink = ByteSource(self.path, descriptor)
        return _widen(descriptor)

    def send(self, data: bytes | memoryview) -> None:
        sink, rest = self._sink, memoryview(data)
        while rest:
            rest = rest[_when_ready(sink, partial(os.write, sink.descriptor(), rest)) :]

    def deliver(self) -> None:
        if self.last_byte is not None:
            self.send(self.last_byte)
            return
        lends_pages, position, size = self.open(), 0, self.size()
        while position < size:
            if lends_pages:
                lend = partial(os.sendfile, self._sink.descriptor(), self.descriptor(), position, PIECE)
                position += _when_ready(self._sink, lend)
            else:
                self.send(os.pread(self.descriptor(), PIECE, position))
                position += PIECE

    def end_stream(self) -> None:
        """Closes the stream, as soon as no thread is writing to it."""
        self._sink = ByteSource(self.path)


class PipedResult(FileStorage):
    """A result that may be sent to a pipe as it is made.

    Its last byte waits for the commit, so that no reader takes a failed job's result for a whole one.
    """

    def __init__(self, outlet: Outlet, start: int, nbytes: int) -> None:
        super().__init__(outlet, start)
        self._outlet, self._nbytes, self.may_flow = outlet, nbytes, True
        self._reserve = cache(partial(reserve, outlet.descriptor(), start + nbytes))

    def write(self, view: View, data: memoryview) -> None:
        with disk_errors("write it", self.path, self.source.hint):
            self._reserve()
        super().write(view, data)

    def flow(self) -> Storage:
        with disk_errors("write it", self.path):
            self._outlet.open()
            self._outlet.send(os.pread(self._outlet.descriptor(), self.start, 0))
        return _Outflow(self._outlet, self._nbytes)


class _Outflow(FileStorage):
    """A result that is written to its pipe in one pass, all but the last byte."""

    def __init__(self, outlet: Outlet, nbytes: int) -> None:
        super().__init__(outlet)
        self._outlet, self._nbytes, self._turns = outlet, nbytes, _Turns(0)

    def write(self, view: View, data: memoryview) -> None:
        position = view.offset * view.dtype.size
        with self._turns.at(position, len(data)), disk_errors("write it", self.path):
            if position + len(data) == self._nbytes:
                data, self._outlet.last_byte = data[:-1], bytes(data[-1:])
            _abandonably(partial(self._outlet.send, data))


def _abandonably(call: Callable[[], None]) -> None:
    """A write to a full pipe cannot time out, so a spare thread makes it, which an interrupted job leaves behind."""
    failures: list[OSError] = []

    def attempt() -> None:
        try:
            call()
        except OSError as error:
            failures.append(error)

    try:
        finish = threads.start(attempt)
    except RuntimeError:  # at a limit on threads
        call()
        return
    while not finish.wait(threads.PATIENCE):
        threads.stop_if_abandoned()
    if failures:
        raise failures[0]


def _when_ready(sink: ByteSource, write: Callable[[], int]) -> int:
    """Writes, or else waits for room and returns zero: a parent process may leave its pipe non-blocking."""
    try:
        return write()
    except BlockingIOError:
        waiting = select.poll()
        waiting.register(sink.descriptor(), select.POLLOUT)
        waiting.poll()
        return 0


def _widen(descriptor: int) -> bool:
    """Enlarges a pipe's buffer, which spares both ends most of their waits. Returns whether it is a Linux pipe."""
    with suppress(OSError, AttributeError):
        return fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIECE) > 0
    return False
