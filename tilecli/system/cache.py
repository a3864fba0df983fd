"""Keeps what is slow to make, such as compiled kernels, on disk between runs."""

import contextlib
import hashlib
import os
import stat
from _thread import get_ident
from collections.abc import Callable

_DIGEST_BYTES = 32
# Beyond this size the oldest entries go. One write in 256 looks, as that takes a pass over the folder.
_MOST_BYTES = 512 << 20


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` gave for a key with the same repr. A damaged or unwritable cache only costs a rebuild."""
    homes = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
    home = next(filter(os.path.isabs, homes), None)
    if home is None:
        return build()
    folder, name = os.path.join(home, "tilecli"), hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        if (content := _read(folder, name)) is not None:
            return content
    content = build()
    with contextlib.suppress(OSError):
        _write(folder, name, content)
        if name.startswith("00"):
            _trim(folder)
    return content


def _digest(name: str, content: bytes) -> bytes:
    """The digest covers the name too, so that one key's entry never passes for another's."""
    return hashlib.sha256(name.encode() + content).digest()


def _read(folder: str, name: str) -> bytes | None:
    """Entries hold code that will be run, so only a file that no other user could have written is trusted."""
    with open(
        os.path.join(folder, name), "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
    ) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
            return None
        digest, content = file.read(_DIGEST_BYTES), file.read()
    return content if digest == _digest(name, content) else None


def _write(folder: str, name: str, content: bytes) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    draft = os.path.join(folder, f"{name}.{os.getpid()}.{get_ident()}")
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_digest(name, content) + content)
        os.replace(draft, os.path.join(folder, name))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _trim(folder: str) -> None:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if len(entry.name.partition(".")[0]) == 2 * _DIGEST_BYTES]
    total = 0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > _MOST_BYTES:
            os.unlink(entry.path)
