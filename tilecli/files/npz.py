"""Zip archives of .npy members. A stored member is read and written where it lies, at the speed of a plain file."""

import struct
import threading
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator

from zlib_ng import zlib_ng

from tilecli.errors import InputError, TileError
from tilecli.files import npy
from tilecli.files.failures import changed, disk_errors
from tilecli.files.inflating import inflated
from tilecli.files.layout import DAMAGED, Layout, require_size
from tilecli.files.runs import Runs
from tilecli.files.sources import PIECE, Cursor, Source, Spool, read_at, write_at
from tilecli.files.storage import FileStorage
from tilecli.views import Shape, View
from tilecli_kernels.dtypes import DType

# The records of PKWARE's APPNOTE, sections 4.3 and 4.5.3.
_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_ZIP64_SIZES = struct.Struct("<2H2Q")
_ZIP64_END = struct.Struct("<4sQ2H2L4Q")
_ZIP64_LOCATOR = struct.Struct("<4sLQL")
_END = struct.Struct("<4s4H2LH")
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_VERSION = 45
_UTF8_NAME = 0x800
_ENCRYPTED = 0x1
_FIRST_DAY = 0x21  # 1980-01-01: the same result is always the same bytes
_MAX_NAME = 0xFFFF


class Index:
    """The members of an archive."""

    metadata = None

    def __init__(self, source: Source) -> None:
        try:
            files = zipfile.ZipFile(Cursor(source)).infolist()
        except TileError:
            raise
        except (zipfile.BadZipFile, NotImplementedError, struct.error, OSError, ValueError) as error:
            raise InputError(f"the archive is cut short or damaged ({error})", DAMAGED) from None
        # macOS adds a folder of attributes to what it zips.
        files = [file for file in files if not (file.filename.endswith("/") or file.filename.startswith("__MACOSX/"))]
        self.names = [file.filename.removesuffix(".npy") for file in files]
        self._files = dict(zip(self.names, files, strict=True))
        self._counts = Counter(self.names)

    def open(self, source: Source, name: str) -> tuple[Layout, FileStorage]:
        file = self._files[name]
        if self._counts[name] > 1:
            raise InputError("the archive has several members of this name", "write it again with distinct names")
        if file.flag_bits & _ENCRYPTED:
            raise InputError("it is encrypted", "unzip it first")
        start = _data_start(source, file)
        if file.compress_type == zipfile.ZIP_STORED:
            require_size(file.file_size, min(file.compress_size, source.size() - start))
            read: Callable[[int], bytes] = Cursor(source, start).read
        else:
            read = _reader(inflated(source, start, file))  # apart from the spool, which needs a scratch file
            source, start = Spool(f"{source.path}:{name}", inflated(source, start, file), source), 0
        checksum = Checksum(start, start + file.file_size)

        def read_and_add(count: int) -> bytes:
            checksum.add(checksum.reached, memoryview(data := read(count)))
            return data

        layout, header_size = npy.read_header(read_and_add)
        require_size(layout.nbytes, file.file_size - header_size)
        return layout, _Member(source, start + header_size, checksum, file.CRC)


def _reader(pieces: Iterator[bytes]) -> Callable[[int], bytes]:
    waiting = bytearray()

    def read(count: int) -> bytes:
        while len(waiting) < count and (piece := next(pieces, None)):
            waiting.extend(piece)
        data, waiting[:count] = bytes(waiting[:count]), b""
        return data

    return read


def _data_start(source: Source, file: zipfile.ZipInfo) -> int:
    at = file.header_offset
    record = Cursor(source, at).read(_LOCAL.size) if 0 <= at < source.size() else b""
    if len(record) < _LOCAL.size or not record.startswith(b"PK\3\4"):
        raise InputError("it is not where the archive's directory says", DAMAGED)
    *_, name_size, extra_size = _LOCAL.unpack(record)
    return at + _LOCAL.size + int(name_size + extra_size)


class Checksum:
    """The CRC of a range of a file, joined from chunks as they pass, in any order, while they are in the cache."""

    def __init__(self, start: int, stop: int) -> None:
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
        runs = Runs.of(view, start)
        if not runs.loops:
            self.add(runs.start, data)

    def add_from(self, source: Source, stop: int) -> int:
        """Reads whatever has not passed before `stop`, and gives the value so far."""
        buffer = memoryview(bytearray(min(PIECE, stop - min(self.reached, stop))))
        while (position := self.reached) < stop:
            piece = buffer[: stop - position]
            with disk_errors("read it", source.path):
                if read_at(source.descriptor(position + len(piece)), piece, position) < len(piece):
                    raise changed(source.path)
            self.add(position, piece)
        return self.value


class _Member(FileStorage):
    def __init__(self, source: Source, start: int, checksum: Checksum, expected: int) -> None:
        super().__init__(source, start)
        self._checksum, self._expected = checksum, expected

    def read(self, view: View, into: memoryview) -> None:
        super().read(view, into)
        self._checksum.add_view(view, self.start, into)
        if self._checksum.reached == self._checksum.stop:
            self.verify_unchanged()

    def verify_unchanged(self) -> None:
        super().verify_unchanged()
        if self._checksum.add_from(self.source, self._checksum.stop) != self._expected:
            raise InputError("a member's data does not match its checksum", DAMAGED, self.path)


def header(name: str, dtype: DType, shape: Shape) -> bytes:
    """For an archive of one member, which `NewMember` completes."""
    if len(name.encode()) + len(".npy") > _MAX_NAME:
        raise InputError("the member's name is too long for an archive", "choose a shorter name")
    return _local_record(name, 0, 0) + npy.header(dtype, shape)


def _local_record(name: str, size: int, crc: int) -> bytes:
    return _record(_LOCAL, (b"PK\3\4",), name, size, crc, ())


def _record(form: struct.Struct, head: tuple[object, ...], name: str, size: int, crc: int, tail: Shape) -> bytes:
    spelt, sizes = f"{name}.npy".encode(), _ZIP64_SIZES.pack(1, 16, size, size)
    shared = (_ZIP64_VERSION, _UTF8_NAME, zipfile.ZIP_STORED, 0, _FIRST_DAY, crc, _SEE_ZIP64, _SEE_ZIP64)
    return form.pack(*head, *shared, len(spelt), len(sizes), *tail) + spelt + sizes


class NewMember(FileStorage):
    """The data behind a `header` that has been written."""

    def __init__(self, source: Source, start: int, name: str) -> None:
        super().__init__(source, start)
        self._name, self._begin = name, len(_local_record(name, 0, 0))
        self._checksum = Checksum(self._begin, source.size())
        self._checksum.add_from(source, start)
        self._written, self._lock = 0, threading.Lock()

    def write(self, view: View, data: memoryview) -> None:
        super().write(view, data)
        with self._lock:
            self._written += data.nbytes
        self._checksum.add_view(view, self.start, data)

    def finish(self) -> None:
        """Adds the checksum and the directory."""
        checksum, stop = self._checksum, self._checksum.stop
        if checksum.reached != stop or self._written != stop - self.start:  # some bytes may have been written twice
            checksum = Checksum(self._begin, stop)
        size, crc = stop - self._begin, checksum.add_from(self.source, stop)
        write_at(self.source.descriptor(), memoryview(_local_record(self._name, size, crc)), 0)
        write_at(self.source.descriptor(), memoryview(_directory(self._name, size, crc, stop)), stop)


def _directory(name: str, size: int, crc: int, at: int) -> bytes:
    made_on_unix, readable_file = 3 << 8 | _ZIP64_VERSION, 0o100644 << 16
    entry = _record(_CENTRAL, (b"PK\1\2", made_on_unix), name, size, crc, (0, 0, 0, readable_file, 0))
    versions = (_ZIP64_VERSION, _ZIP64_VERSION)
    return (
        entry
        + _ZIP64_END.pack(b"PK\6\6", _ZIP64_END.size - 12, *versions, 0, 0, 1, 1, len(entry), at)
        + _ZIP64_LOCATOR.pack(b"PK\6\7", 0, at + len(entry), 1)
        + _END.pack(b"PK\5\6", 0, 0, 1, 1, len(entry), min(at, _SEE_ZIP64), 0)
    )
