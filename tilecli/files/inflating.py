"""Unpacks a compressed zip member in pieces of bounded size. `zipfile` does that only for deflate, and more slowly."""

import zipfile
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from tilecli.errors import InputError
from tilecli.files.layout import DAMAGED
from tilecli.files.sources import PIECE, ByteSource, Cursor, DescriptorPool, DiskFile, Spool

_PACKED_PIECE = 1 << 18
_MOST_LZMA_MEMORY = 1 << 28
# A pool of their own, so that the reading of other files never makes one inflate again.
_inflated_members = DescriptorPool()


class InflatedMember(ByteSource):
    """A compressed member, inflated into a scratch file as far as it is read. It starts anew after a `rest`."""

    def __init__(self, path: str, archive: ByteSource, start: int, file: zipfile.ZipInfo) -> None:
        super().__init__(path)
        self._archive, self._start, self._file = archive, start, file
        self._spool: Spool | None = None

    def descriptor(self, stop: float = 0) -> int:
        with self._lock:
            spool, is_new = self._spool, self._spool is None
            if spool is None:
                spool = self._spool = Spool(self.path, inflated(self._archive, self._start, self._file))
        if is_new:
            _inflated_members.add(self)
        return spool.descriptor(stop)

    def size(self) -> int:
        return self._file.file_size

    @property
    def disk_file(self) -> DiskFile | None:
        return self._archive.disk_file

    @property
    def is_busy(self) -> bool:
        spool = self._spool
        return spool is not None and spool.copied < self._file.file_size

    def rest(self) -> None:
        self._spool = None
        self._archive.rest()

    def verify(self) -> None:
        self._archive.verify()


def inflated(source: ByteSource, start: int, file: zipfile.ZipInfo, most: int = PIECE) -> Iterator[bytes]:
    """Yields a member's content in pieces of at most `most` bytes. Its compressed data begins at byte `start`."""
    cursor, left = Cursor(source, start), file.file_size
    decoder, packed, damage = _decoder(file.compress_type, cursor)
    while left:
        try:
            piece = b"" if decoder.eof else decoder.decompress(packed, min(left, most))
        except damage:
            break
        left -= len(piece)
        packed = getattr(decoder, "unconsumed_tail", b"")  # the other decoders hold on to theirs
        if piece:
            yield piece
        elif decoder.eof or not (packed := packed + cursor.read(min(_PACKED_PIECE, most, file.compress_size))):
            break
    if left:
        source.verify()
        raise InputError("its compressed data is cut short or damaged", DAMAGED)


def _decoder(method: int, cursor: Cursor) -> tuple[Any, bytes, Any]:
    """Returns a decoder, its first input, and the exception that it raises on bad data."""
    if method == zipfile.ZIP_DEFLATED:
        return zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), b"", zlib_ng.error
    if method == zipfile.ZIP_BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), b"", OSError
    if method == zipfile.ZIP_LZMA:
        import lzma

        # Zip's header is a version, a length and the properties; an .lzma file's is the properties and a size.
        properties, unknown_size = cursor.read(9)[4:], b"\xff" * 8
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MOST_LZMA_MEMORY), properties + unknown_size, lzma.LZMAError
    raise InputError(f"it is packed by zip method {method}, which tilecli cannot unpack", "unzip it first")
