"""Writes a .npz file of stored members. Each is filled where it lies, at the speed of a plain file."""

import re
import struct
import threading
import zipfile
from collections.abc import Sequence

from tilecli.errors import InputError
from tilecli.files.layout import brief
from tilecli.files.sources import ByteSource, write_at
from tilecli.files.storage import FileStorage
from tilecli.files.zip_records import CENTRAL, END, LOCAL, ZIP64_END, ZIP64_LOCATOR, Checksum
from tilecli.views import View

_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_VERSION = 45
_UTF8_NAME = 0x800
_FIRST_DAY = 0x21  # 1980-01-01: the same result is always the same bytes
_MAX_NAME = _MAX_COUNT = 0xFFFF


def blank_record(name: str) -> bytes:
    """Returns the bytes before the file of this name, with blanks for the size and the CRC, for `ArchiveWriter`."""
    if re.search("[\0\ud800-\udfff]", name):  # readers end a name at NUL, and UTF-8 has no surrogates
        raise InputError(f"a zip archive cannot hold the name {brief(ascii(name))}", "write a .safetensors file")
    if len(name.encode()) > _MAX_NAME:
        raise InputError("the member's name is too long for an archive", "choose a shorter name")
    return _local_record(name, 0, 0)


class ArchiveWriter:
    """Completes an archive whose members lie end to end, each behind its `blank_record`."""

    def __init__(self, source: ByteSource, names: Sequence[str]) -> None:
        self._source, self._names = source, names
        self._members: list[_Entry] = []
        self._end = 0

    def next_member(self, start: int, nbytes: int) -> FileStorage:
        """Returns the storage of the next member's data. Its header must have been written."""
        entry = _Entry(self._source, self._names[len(self._members)], self._end, start, start + nbytes)
        self._members.append(entry)
        self._end = start + nbytes
        return _NewMember(self._source, start, entry, self)

    def finish(self) -> None:
        """Writes the members' checksums and the directory."""
        entries = b"".join([member.finish() for member in self._members])
        count, size, at = len(self._members), len(entries), self._end
        ending = (
            ZIP64_END.pack(b"PK\6\6", ZIP64_END.size - 12, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, at)
            + ZIP64_LOCATOR.pack(b"PK\6\7", 0, at + size, 1)
            + END.pack(b"PK\5\6", 0, 0, *[min(count, _MAX_COUNT)] * 2, min(size, _SEE_ZIP64), min(at, _SEE_ZIP64), 0)
        )
        write_at(self._source.descriptor(), memoryview(entries + ending), at)


class _NewMember(FileStorage):
    """A member's data, whose CRC is taken as it is written."""

    def __init__(self, source: ByteSource, start: int, entry: "_Entry", archive: ArchiveWriter) -> None:
        super().__init__(source, start)
        self._entry, self._archive = entry, archive

    def write(self, view: View, data: memoryview) -> None:
        super().write(view, data)
        self._entry.add(view, data)

    def finish(self) -> None:
        self._archive.finish()


class _Entry:
    """What the archive must record of one member: its name, its position, its size and its CRC."""

    def __init__(self, source: ByteSource, name: str, record_start: int, start: int, stop: int) -> None:
        self._source, self._name, self._record_start, self._start = source, name, record_start, start
        self._npy_start = record_start + len(_local_record(name, 0, 0))
        self._checksum = Checksum(self._npy_start, stop)
        self._checksum.add_from(source, start)
        self._written, self._lock = 0, threading.Lock()

    def add(self, view: View, data: memoryview) -> None:
        with self._lock:
            self._written += data.nbytes
        self._checksum.add_view(view, self._start, data)

    def finish(self) -> bytes:
        """Fills the blanks of the member's header, and returns its entry for the directory."""
        checksum, stop = self._checksum, self._checksum.stop
        if checksum.reached != stop or self._written != stop - self._start:  # some bytes may have been written twice
            checksum = Checksum(self._npy_start, stop)
        size, crc = stop - self._npy_start, checksum.add_from(self._source, stop)
        write_at(self._source.descriptor(), memoryview(_local_record(self._name, size, crc)), self._record_start)
        return _directory_entry(self._name, size, crc, self._record_start)


def _local_record(name: str, size: int, crc: int) -> bytes:
    return _record(LOCAL, [b"PK\3\4"], name, crc, [size, size], [])


def _directory_entry(name: str, size: int, crc: int, position: int) -> bytes:
    made_on_unix, readable_file = 3 << 8 | _ZIP64_VERSION, 0o100644 << 16
    wide_fields = [size, size, position] if position else [size, size]
    tail = [0, 0, 0, readable_file, _SEE_ZIP64 if position else 0]
    return _record(CENTRAL, [b"PK\1\2", made_on_unix], name, crc, wide_fields, tail)


def _record(
    record: struct.Struct, head: Sequence[object], name: str, crc: int, wide_fields: Sequence[int], tail: Sequence[int]
) -> bytes:
    """Packs the fields that both records share between `head` and `tail`. Zip64's extra field holds `wide_fields`."""
    file_name = name.encode()
    extra = struct.pack(f"<2H{len(wide_fields)}Q", 1, 8 * len(wide_fields), *wide_fields)
    shared = (_ZIP64_VERSION, _UTF8_NAME, zipfile.ZIP_STORED, 0, _FIRST_DAY, crc, _SEE_ZIP64, _SEE_ZIP64)
    return record.pack(*head, *shared, len(file_name), len(extra), *tail) + file_name + extra
