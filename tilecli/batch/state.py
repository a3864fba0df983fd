"""What --resume goes by: a small file for each output, which says what job left it as it is.

An output's entry is written after the output. A job that destroys an input cannot be redone, so its entry is also
written before the result is renamed into place, with the result's checksum, beside the entry before it. Whenever a kill
comes, the file's own bytes then tell which of the two is true.
"""

import hashlib
import json
import os
from contextlib import suppress
from typing import NamedTuple

from tilecli.errors import InputError, TileError
from tilecli.files.atomic import Target
from tilecli.files.failures import disk_errors
from tilecli.files.sources import PIECE, write_at
from tilecli.views import View

VERSION = 1
_STAMPED_FROM = 1 << 20


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def stamp(path: str) -> str:
    """It changes with every write, even one that keeps the size and sets the time back."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _checksum(descriptor: int) -> str:
    from zlib_ng.zlib_ng import crc32

    value = position = 0
    while piece := os.pread(descriptor, PIECE, position):
        value, position = crc32(piece, value), position + len(piece)
    return f"{position}:{value:08x}"


class Entry(NamedTuple):
    """One version of a file."""

    # How many of the batch's jobs have written it.
    writes: int
    # Of all that made it.
    signature: str
    # The stamp of what the file held before the batch, if that is an input.
    origin: str = ""
    # Of a file that jobs change in place: the digests of their options so far, and of their other inputs.
    options: str = ""
    inputs: str = ""
    stamp: str = ""
    checksum: str = ""


class Ledger(NamedTuple):
    """The stored entries of one output."""

    path: str
    output: str

    def entries(self, *, may_be_lost: bool = False) -> list[Entry]:
        """A damaged ledger counts as empty if it `may_be_lost`: that is, if its output can safely be made again."""
        try:
            with open(self.path, "rb") as file:
                stored = json.load(file)
            version = int(stored["version"])
            entries = [Entry(**entry) for entry in stored["entries"]] if version == VERSION else []
            is_sound = all(type(e.writes) is int and e.writes > 0 and {*map(type, e[1:])} == {str} for e in entries)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError, KeyError, TypeError, RecursionError, OverflowError):
            version, is_sound = VERSION, False
        if version != VERSION:
            message = f"the state of {self.output} has version {version}, and this tilecli reads version {VERSION}"
            raise InputError(message, "resume with the tilecli that wrote it, or run without --resume", self.path)
        if not (is_sound or may_be_lost):
            hint = "if no job has changed that file yet, remove the state; else put the original file back first"
            raise InputError(f"the state of {self.output} is damaged or unreadable", hint, self.path)
        return entries if is_sound else []

    def current(self, among: list[Entry]) -> Entry | None:
        """The latest entry that is true of the output now. A checksum outlasts a kill, a copy and a `touch`."""
        now, checksum = stamp(self.output), None
        for entry in reversed(among if now else []):
            if entry.stamp != now and entry.checksum and checksum is None:
                with disk_errors("read it", self.output), open(self.output, "rb") as file:
                    checksum = _checksum(file.fileno())
            if entry.stamp == now or entry.checksum == checksum:
                return entry
        return None

    def _encoded(self, entries: list[Entry]) -> bytes:
        return json.dumps(
            {"version": VERSION, "output": self.output, "entries": [e._asdict() for e in entries]}
        ).encode()

    def note(self, entry: Entry) -> None:
        """For a ledger that may be lost, at a third of the cost of `store`."""
        with suppress(OSError):
            if not os.path.isdir(os.path.dirname(self.path)):
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
            # Emptying it first would make ext4 write it out at once.
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
                file.truncate(file.write(self._encoded([entry])))

    def store(self, entries: list[Entry]) -> None:
        """Whole or not at all, and on the disk: not even a power cut lets the result's rename overtake this one."""
        with Target(self.path).draft(durable=True) as draft, disk_errors("write it", self.path):
            write_at(draft.source.descriptor(), memoryview(self._encoded(entries)), 0)
            draft.settle()
        with suppress(OSError):  # some file systems cannot sync a folder
            folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


class Journal:
    """Keeps one job's ledger, in whichever process runs the job."""

    def __init__(self, ledger: Ledger, entry: Entry, previous: str | None, *, destroys_input: bool) -> None:
        """`previous` is the signature of the version that the job replaces."""
        self._ledger, self._entry, self._previous, self.destroys_input = ledger, entry, previous, destroys_input
        self._nbytes = 0

    def _stored(self, signature: str | None) -> list[Entry]:
        with suppress(InputError):  # --resume has refused a ledger that it cannot read; other runs start it afresh
            return [entry for entry in self._ledger.entries() if entry.signature == signature]
        return []

    def is_applied(self) -> bool:
        """Whether another attempt got there first: one on a worker that died, or that outlived an earlier run."""
        return self.destroys_input and self._ledger.current(self._stored(self._entry.signature)) is not None

    def before_commit(self, result: View) -> None:
        if self.is_applied():
            raise InputError("another run has just applied this job", "run one at a time", self._ledger.output)
        with disk_errors("write it", self._ledger.output):
            result.memory.finish()  # an archive's last bytes count too
            os.fsync(result.memory.source.descriptor())
            self._entry = self._entry._replace(checksum=_checksum(result.memory.source.descriptor()))
        self._nbytes = result.nbytes
        self._ledger.store([*self._stored(self._previous), self._entry])

    def after_commit(self) -> None:
        entry = self._entry._replace(stamp=stamp(self._ledger.output))
        if not self.destroys_input:
            self._ledger.note(entry)
            return
        # The stamp only saves reading the file for its checksum, which for a small one is quicker than storing it.
        if self._nbytes > _STAMPED_FROM:
            with suppress(TileError):
                self._ledger.store([entry])


class State:
    """The folder of a batch's ledgers: beside the batch file, or among the user's state if nothing can be put there."""

    def __init__(self, batch_path: str, folder: str) -> None:
        self._root = os.path.realpath(folder)
        self.folder = os.path.join(self._root, f".{os.path.basename(batch_path)[:100]}.state")
        if not os.path.isdir(self.folder) and not os.access(self._root, os.W_OK):
            home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
            self.folder = os.path.join(home, "tilecli", digest(self.folder))

    def ledger(self, real_path: str) -> Ledger:
        """Paths inside the batch's folder count from it, so that the folder can be moved."""
        return Ledger(os.path.join(self.folder, f"{digest(real_path.removeprefix(self._root + '/'))}.json"), real_path)

    def knows(self, real_path: str) -> bool:
        return os.path.exists(self.ledger(real_path).path)
