"""The state that --resume goes by: a ledger for each output, which says what job left the file as it is."""

import glob
import hashlib
import json
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tilecli.errors import InputError
from tilecli.files.atomic import Target
from tilecli.files.failures import disk_errors
from tilecli.files.models import model_files
from tilecli.files.sources import PIECE, write_at

FORMAT = 2
# The only release that wrote format 1.
FIRST_RELEASE = "0.1.0"
# The `sweep` of a version from format 1, which did not record it.
UNKNOWN_SWEEP = "?"
# The length of a shard's word in a model's checksum.
_SHARD_DIGITS = 16
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def stamp(path: str) -> str:
    """A file's stamp changes with every write, even one that keeps the size and sets the time back, and with a copy."""
    if (parts := model_files(path)) is not None:
        return digest([(name, _file_stamp(file)) for name, file in parts.items()])
    return _file_stamp(path)


def _file_stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def checksum(descriptor: int) -> str:
    """A file's checksum is `SIZE:CRC32`. Unlike its stamp, it outlasts a copy and a `touch`."""
    from zlib_ng.zlib_ng import crc32

    value = position = 0
    while piece := os.pread(descriptor, PIECE, position):
        value, position = crc32(piece, value), position + len(piece)
    return f"{position}:{value:08x}"


def checksum_of(path: str) -> str:
    """A model goes by its weights alone, or a new README would make an in-place job apply twice."""
    if (parts := model_files(path, only_shards=True)) is not None:
        return " ".join(digest(name, _file_checksum(file))[:_SHARD_DIGITS] for name, file in parts.items()) or "empty"
    return _file_checksum(path)


def _file_checksum(path: str) -> str:
    with disk_errors("read it", path), open(path, "rb") as file:
        return checksum(file.fileno())


class Version(NamedTuple):
    """The contents that one job leaves in a file, and where they come from."""

    # How many of the batch's jobs have written the file, this one included.
    writes: int
    # A digest of the job's options and of its operands' signatures.
    signature: str
    # The stamp of what the file held before the batch, if a job reads that.
    origin: str = ""
    # For a file that jobs change in place: the digests of their options so far, and of their other inputs.
    options: str = ""
    inputs: str = ""
    stamp: str = ""
    checksum: str = ""
    # The number of the run that asked for it, if it replaces an input; see `State.latest_runs`.
    run: int = 0
    # For the output of an `each` sweep: a digest of the command and of the file that it was made from.
    sweep: str = ""
    # The version of tilecli that made it.
    release: str = ""
    # For a model that replaced an input: the words of its checksum for the shards that the job changed.
    changed_shards: str = ""


_FIELD_TYPES = tuple(Version.__annotations__.values())


def _migrated(entry: Mapping[str, Any], stored_format: int) -> Version:
    return Version(**entry, sweep=UNKNOWN_SWEEP, release=FIRST_RELEASE) if stored_format == 1 else Version(**entry)


def _store(path: str, data: bytes) -> None:
    """Writes a file whole or not at all, and waits for the disk, so that no later rename can overtake this one."""
    with Target(path).draft(durable=True) as draft, disk_errors("write it", path):
        write_at(draft.source.descriptor(), memoryview(data), 0)
        draft.settle()
    with suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Ledger(NamedTuple):
    """The JSON file at `path` that lists the last versions of the file at `output`, oldest first."""

    path: str
    output: str
    # Where format 1 put this ledger, if elsewhere. It is read from there until it is next written.
    former_path: str | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def versions(self, *, may_be_lost: bool = False) -> list[Version]:
        """A ledger that cannot be read is an error, but counts as empty if it `may_be_lost`."""
        path = self.former_path if self.former_path and not os.path.exists(self.path) else self.path
        try:
            with open(path, "rb") as file:
                stored = json.load(file)
            stored_format = int(stored["version"])
            if 1 <= stored_format <= FORMAT:
                versions = [_migrated(entry, stored_format) for entry in stored["entries"]]
                if all(tuple(map(type, version)) == _FIELD_TYPES and version.writes > 0 for version in versions):
                    return versions
        except (FileNotFoundError, NotADirectoryError):
            return []
        except _DAMAGE:
            stored_format = FORMAT
        if may_be_lost:
            return []
        if not 1 <= stored_format <= FORMAT:
            message = f"the state of {self.output} has version {stored_format}, and this tilecli reads up to {FORMAT}"
            raise InputError(message, "resume with the tilecli that wrote it", path)
        hint = "if no job has changed that file yet, remove the state; else put the original file back first"
        raise InputError(f"the state of {self.output} is damaged or unreadable", hint, path)

    def current(self, among: list[Version]) -> Version | None:
        """Returns the latest of these versions that the file holds now."""
        stamp_now, checksum_now = stamp(self.output), None
        for version in reversed(among if stamp_now else []):
            if version.stamp != stamp_now and version.checksum and checksum_now is None:
                checksum_now = checksum_of(self.output)
            if version.stamp == stamp_now or version.checksum == checksum_now:
                return version
        return None

    def _encoded(self, versions: list[Version]) -> bytes:
        entries = [version._asdict() for version in versions]
        return json.dumps({"version": FORMAT, "output": self.output, "entries": entries}).encode()

    def note(self, versions: list[Version]) -> None:
        """Writes a ledger that may be lost, at a third of the cost of `store`."""
        with suppress(OSError):
            try:  # emptying it first would make ext4 write it out at once
                descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                if (written := os.write(descriptor, self._encoded(versions))) < os.lseek(descriptor, 0, os.SEEK_END):
                    os.ftruncate(descriptor, written)
            finally:
                os.close(descriptor)

    def store(self, versions: list[Version]) -> None:
        """Writes a ledger that must outlast a kill or a power cut."""
        _store(self.path, self._encoded(versions))


class State:
    """The folder of a batch's ledgers: beside the batch file, or among the user's state if nothing can be put there."""

    def __init__(self, batch_path: str, folder: str) -> None:
        self._root = os.path.realpath(folder)
        self._home = os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "tilecli")
        self.folder = os.path.join(self._root, _state_name(os.path.basename(batch_path)))
        if not os.path.isdir(self.folder) and not os.access(self._root, os.W_OK):
            self.folder = os.path.join(self._home, digest(self.folder))
        self._runs_path = os.path.join(self.folder, "runs.json")

    def ledger(self, real_path: str, spelling: str, *, prefix: str = "") -> Ledger:
        """A ledger is named for its file's path from the batch's folder, so that the two can be moved together.

        A file outside that folder goes by its absolute path, unless the batch reaches it with `..`.
        """
        key = real_path.removeprefix(self._root + "/")
        path = os.path.join(self.folder, f"{prefix}{digest(key)}.json")
        if key == real_path and os.path.normpath(spelling).startswith("../"):
            name = f"{prefix}{digest(os.path.relpath(real_path, self._root))}.json"
            return Ledger(os.path.join(self.folder, name), real_path, path)
        return Ledger(path, real_path)

    def stray_ledgers(self, claimed: Collection[str | None]) -> Iterator[Ledger]:
        """The ledgers whose paths are not `claimed`, which may be those of files that have moved since.

        A batch without state may itself have been renamed, or copied from a read-only folder, so other states count.
        """
        folders = [self.folder]
        if not os.path.isdir(self.folder):
            beside = set(glob.glob(".*.state", root_dir=self._root))
            beside -= {_state_name(name) for name in glob.glob("*", root_dir=self._root, include_hidden=True)}
            folders = [os.path.join(self._root, name) for name in sorted(beside)]
            folders += glob.glob(os.path.join(glob.escape(self._home), "*"))
        for folder in folders:
            for name in sorted(glob.glob("[0-9a-f]" * 32 + ".json", root_dir=folder)):
                if (path := os.path.join(folder, name)) not in claimed:
                    yield Ledger(path, "")

    def latest_runs(self, *, may_be_lost: bool) -> dict[str, int]:
        """Maps each ledger's name to the last run without --resume that set out to replace its file.

        A version with a lower number is what that run started from, so its jobs have yet to be applied to it.
        """
        try:
            with open(self._runs_path, "rb") as file:
                return {name: int(number) for name, number in json.load(file)["runs"].items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except _DAMAGE:
            if may_be_lost:
                return {}
            hint = "if the last run without --resume finished, remove this file; else put the original files back too"
            raise InputError("the list of the batch's runs is damaged or unreadable", hint, self._runs_path) from None

    def store_runs(self, runs: Mapping[str, int]) -> None:
        _store(self._runs_path, json.dumps({"version": FORMAT, "runs": runs}).encode())


def next_run(runs: Mapping[str, int]) -> int:
    """Numbers a new run. The clock keeps the number above those of earlier runs if their list has been lost."""
    return max(time.time_ns() // 1000, max(runs.values(), default=0) + 1)


def _state_name(batch_name: str) -> str:
    return f".{batch_name[:100]}.state"
