"""Compiled kernels, kept on disk between runs."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from tilecli.errors import TileError
from tilecli.files import write_file


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for a key with the same repr. A damaged entry or a read-only cache only costs a rebuild."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilecli")
    path = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        digest, binary = entry[:32], entry[32:]
        if hashlib.sha256(binary).digest() == digest:
            return binary
    binary = build()
    with contextlib.suppress(TileError):
        write_file(str(path), hashlib.sha256(binary).digest() + binary)
    return binary
