"""Brings a file that is not cached into the cache in order, just ahead of the threads that want it.

The system reads ahead only for one reader that goes in order. From an SSD, chunks read by several threads took 1.4
times as long as this, and the short runs of a Fortran-order file three times. A cached file is left alone.
"""

import errno
import os
import threading

from tilecli.files.runs import Runs
from tilecli.files.sources import PIECE, read_at

# A smaller read, such as that of a diagonal, says nothing of what will be wanted next.
_LEAST_READ = 1 << 17
# Threads do not fall this far out of order, so a reader that jumps further has skipped what lies between.
_MOST_GAP = 1 << 28
_PROBES = 8


class ReadAhead:
    """Reads ahead for one array, which lies between bytes `start` and `stop` of its file."""

    def __init__(self, start: int, stop: int) -> None:
        self._reached, self._stop = start, stop
        self._is_wanted: bool | None = None if stop - start > 4 * PIECE else False
        self._lock = threading.Lock()

    def cover(self, descriptor: int, runs: Runs, nbytes: int) -> None:
        """Brings the file into the cache up to the end of the runs that are about to be read, where that helps."""
        if self._is_wanted is False or nbytes < _LEAST_READ or (runs.loops and runs.length >= _LEAST_READ):
            return
        if runs.stop <= self._reached:
            return
        with self._lock:
            if self._is_wanted is None:
                probes = range(self._stop - 1, self._reached, (self._reached - self._stop) // _PROBES)
                self._is_wanted = not all(_is_cached(descriptor, position) for position in probes)
                self._buffer = memoryview(bytearray(PIECE * self._is_wanted))
            if runs.start - self._reached > _MOST_GAP:
                self._reached = runs.start
            while self._is_wanted and self._reached < runs.stop:
                read_at(descriptor, self._buffer, self._reached)
                self._reached += PIECE


def _is_cached(descriptor: int, position: int) -> bool:
    """Tells whether a byte is in the page cache. The answer is yes where the system cannot tell."""
    try:
        os.preadv(descriptor, (bytearray(1),), position, getattr(os, "RWF_NOWAIT", 0))
    except OSError as error:
        return error.errno != errno.EAGAIN
    return True
