"""The records of a zip file, from sections 4.3 and 4.5.3 of PKWARE's APPNOTE, and the CRC of a member."""

import struct
import threading

from zlib_ng import zlib_ng

from tilecli.files.failures import changed, disk_errors
from tilecli.files.runs import Runs
from tilecli.files.sources import PIECE, ByteSource, read_at
from tilecli.views import View

LOCAL = struct.Struct("<4s5H3L2H")
CENTRAL = struct.Struct("<4s6H3L5H2L")
ZIP64_END = struct.Struct("<4sQ2H2L4Q")
ZIP64_LOCATOR = struct.Struct("<4sLQL")
END = struct.Struct("<4s4H2LH")


class Checksum:
    """The CRC of a range of a file. It is joined from the chunks that a job moves anyway, in whatever order."""

    def __init__(self, start: int, stop: int) -> None:
        # `value` is the CRC of the bytes from `start` to `reached`.
        self.value, self.reached, self.stop = 0, start, stop
        self._ahead: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add(self, position: int, data: memoryview) -> None:
        if data.nbytes and position >= self.reached:
            value = zlib_ng.crc32(data)
            with self._lock:
                self._ahead[position] = (value, data.nbytes)
                while self.reached in self._ahead:
                    value, nbytes = self._ahead.pop(self.reached)
                    self.value = zlib_ng.crc32_combine(self.value, value, nbytes)
                    self.reached += nbytes

    def add_view(self, view: View, start: int, data: memoryview) -> None:
        """Adds a chunk of the array at byte `start`, if the chunk is one run of bytes."""
        runs = Runs.of(view, start)
        if not runs.loops:
            self.add(runs.start, data)

    def add_from(self, source: ByteSource, stop: int) -> int:
        """Reads the bytes before `stop` that have not been added, and returns the value so far."""
        buffer = memoryview(bytearray(min(PIECE, stop - min(self.reached, stop))))
        while (position := self.reached) < stop:
            piece = buffer[: stop - position]
            with disk_errors("read it", source.path):
                if read_at(source.descriptor(position + len(piece)), piece, position) < len(piece):
                    raise changed(source.path)
            self.add(position, piece)
        return self.value
