"""Tells formats apart by their first bytes, as a file's suffix may be wrong or missing."""

from typing import Literal

from tilecli.files import npy
from tilecli.files.sources import ByteSource, Cursor

Format = Literal["npy", "npz", "safetensors"]


def sniff(source: ByteSource) -> Format | None:
    """Returns the format of a source, or None if it is none that tilecli reads."""
    head = Cursor(source).read(16)
    if head and npy.MAGIC.startswith(head[: len(npy.MAGIC)]):
        return "npy"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "npz"
    return "safetensors" if head[5:8] == b"\0\0\0" and head[8:].lstrip().startswith(b"{") else None
