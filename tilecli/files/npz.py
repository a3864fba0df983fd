"""Reads zip archives of .npy members. A stored member is read where it lies, at the speed of a plain file."""

import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from tilecli.errors import InputError, TileError
from tilecli.files import npy
from tilecli.files.inflating import InflatedMember, inflated
from tilecli.files.layout import DAMAGED, Layout, require_size
from tilecli.files.sources import ByteSource, Cursor
from tilecli.files.storage import FileStorage
from tilecli.files.zip_records import CENTRAL, LOCAL, Checksum
from tilecli.views import View
from tilecli_kernels import dtypes

_ENCRYPTED = 0x1
_HEADER_PIECE = 4096


class Index:
    """The directory of a zip archive."""

    metadata = None

    def __init__(self, source: ByteSource) -> None:
        try:
            files = zipfile.ZipFile(Cursor(source)).infolist()
        except TileError:
            raise
        except (zipfile.BadZipFile, NotImplementedError, struct.error, OSError, ValueError) as error:
            raise InputError(f"the archive is cut short or damaged ({error})", DAMAGED) from None
        # macOS adds a folder of attributes to what it zips.
        files = [file for file in files if not (file.filename.endswith("/") or file.filename.startswith("__MACOSX/"))]
        self._counts = Counter(file.filename.removesuffix(".npy") for file in files)
        self._files = {file.filename.removesuffix(".npy"): file for file in files}
        self.nbytes = sum(CENTRAL.size + len(file.filename) + len(file.extra) + len(file.comment) for file in files)

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def open(self, source: ByteSource, name: str) -> tuple[Layout, FileStorage]:
        size, storage, read = self._member(source, name)
        layout, header_size = npy.read_header(read)
        layout = layout.fitted_to(size - header_size)
        if not layout.refusal:
            require_size(layout.nbytes, size - header_size)
        storage.start += header_size
        return layout, storage

    def open_bytes(self, source: ByteSource, name: str) -> View:
        """Returns all of a member, its header included, as an array of bytes."""
        size, storage, _ = self._member(source, name)
        return View.dense(storage, dtypes.U8, (size,))

    def _member(self, source: ByteSource, name: str) -> tuple[int, FileStorage, Callable[[int], bytes]]:
        """Returns a member's size, its storage, and a function that reads its header."""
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
            read = _reader(inflated(source, start, file, _HEADER_PIECE))  # the header alone needs no scratch file
            source, start = InflatedMember(f"{source.path}:{name}", source, start, file), 0
        checksum = Checksum(start, start + file.file_size)

        def read_and_add(count: int) -> bytes:
            checksum.add(checksum.reached, memoryview(data := read(count)))
            return data

        return file.file_size, _MemberStorage(source, start, checksum, file.CRC), read_and_add


def _reader(pieces: Iterator[bytes]) -> Callable[[int], bytes]:
    """Returns a function that takes the next so many bytes from the pieces, or fewer at their end."""
    waiting = bytearray()

    def read(count: int) -> bytes:
        while len(waiting) < count and (piece := next(pieces, None)):
            waiting.extend(piece)
        data, waiting[:count] = bytes(waiting[:count]), b""
        return data

    return read


def _data_start(source: ByteSource, file: zipfile.ZipInfo) -> int:
    at = file.header_offset
    record = Cursor(source, at).read(LOCAL.size) if 0 <= at < source.size() else b""
    if len(record) < LOCAL.size or not record.startswith(b"PK\3\4"):
        raise InputError("it is not where the archive's directory says", DAMAGED)
    *_, name_size, extra_size = LOCAL.unpack(record)
    return at + LOCAL.size + int(name_size + extra_size)


class _MemberStorage(FileStorage):
    """A member's data, whose CRC is taken as it is read."""

    def __init__(self, source: ByteSource, start: int, checksum: Checksum, expected: int) -> None:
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
