"""Unpacks a zip member in pieces of bounded size, which `zipfile` does only for deflate, and more slowly."""

import zipfile
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from tilecli.errors import InputError
from tilecli.files.layout import DAMAGED
from tilecli.files.sources import PIECE, Cursor, Source

_PACKED_PIECE = 1 << 18
_MOST_LZMA_MEMORY = 1 << 28


def inflated(source: Source, start: int, file: zipfile.ZipInfo) -> Iterator[bytes]:
    cursor, left = Cursor(source, start), file.file_size
    decoder, packed, damage = _decoder(file.compress_type, cursor)
    while left:
        try:
            piece = b"" if decoder.eof else decoder.decompress(packed, min(left, PIECE))
        except damage:
            break
        left -= len(piece)
        packed = getattr(decoder, "unconsumed_tail", b"")  # the other decoders keep theirs
        if piece:
            yield piece
        elif decoder.eof or not (packed := packed + cursor.read(min(_PACKED_PIECE, file.compress_size))):
            break
    if left:
        source.verify()
        raise InputError("its compressed data is cut short or damaged", DAMAGED)


def _decoder(method: int, cursor: Cursor) -> tuple[Any, bytes, Any]:
    """A decoder, its first input, and what it raises on bad data."""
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
