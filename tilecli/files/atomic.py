"""Files that appear whole or not at all: each is written as a draft, then renamed over its path."""

import errno
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from tilecli.errors import DiskError, InputError
from tilecli.files.failures import absolute, as_written, disk_errors, require_file_name
from tilecli.files.sources import ByteSource, Stamp, write_at

if TYPE_CHECKING:
    from tilecli.files.pipes import Outlet

_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


def same_file(a: str, b: str) -> bool:
    """Tells whether two paths name one file, or will once it is written."""
    try:
        return os.path.samefile(a, b)
    except OSError:
        return os.path.realpath(absolute(a)) == os.path.realpath(absolute(b))
    except ValueError:
        return False


def inherited_descriptor(path: str) -> int | None:
    """Returns the open descriptor that a path such as `-` or `/dev/fd/3` stands for, if any.

    Even a regular file is written through that descriptor, and not replaced.
    """
    numbered = path.startswith(("/dev/fd/", "/proc/self/fd/")) and re.fullmatch(r".*/fd/([0-9]{1,9})", path)
    return int(numbered[1]) if numbered else _STANDARD_STREAMS.get(path)


class Target:
    """A path to write, and the status of what is there now. The constructor refuses a path that cannot be written."""

    def __init__(self, path: str) -> None:
        self.inherited = inherited_descriptor(path)
        self.path = path = "standard output" if path == "-" else path
        require_file_name(path)
        self.path = path = as_written(path)
        with disk_errors("write it", path):
            self.old = self._status()
        if os.path.basename(path) in ("", ".", "..") or (self.old and stat.S_ISDIR(self.old.st_mode)):
            raise InputError("it is a folder", f"name a file in it, such as {os.path.join(path, 'result.npy')}", path)
        self.is_stream = self.inherited is not None or bool(self.old and not stat.S_ISREG(self.old.st_mode))
        if self.inherited is None and self.old and not os.access(path, os.W_OK):
            may_allow = self.old.st_uid == os.geteuid() and not self.old.st_mode & stat.S_IWUSR
            hint = "allow that with `chmod u+w`, or write elsewhere" if may_allow else "write elsewhere"
            raise DiskError("cannot write it: it is read-only", hint, path)
        if not self.is_stream:
            self.real_path = os.path.realpath(absolute(path))
            # Missing folders are made last, so that a failure leaves none. They will be on the disk of this one.
            self.folder = os.path.dirname(self.real_path)
            while not os.path.exists(self.folder):
                self.folder = os.path.dirname(self.folder)
            if not os.access(self.folder, os.W_OK | os.X_OK):
                hint = "a result is written beside its destination first; allow that, or write elsewhere"
                raise DiskError(f"cannot write it: the folder {self.folder} is read-only", hint, path)

    def _status(self) -> os.stat_result | None:
        try:
            return os.stat(self.path if self.inherited is None else self.inherited)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
                raise InputError(f"cannot write it: {error.strerror}", "check the path", self.path) from error
            raise

    @property
    def is_pipe(self) -> bool:
        return bool(self.old and (stat.S_ISFIFO(self.old.st_mode) or stat.S_ISSOCK(self.old.st_mode)))

    def has_changed(self) -> bool:
        """Tells whether the file has been made, written, replaced or removed since this object was made."""
        with disk_errors("write it", self.path):
            now = self._status()
        return not self.is_stream and (now and Stamp.of(now)) != (self.old and Stamp.of(self.old))

    def new_draft(self, durable: bool = False) -> "Draft":
        """Returns an empty draft, which the caller opens, and closes whatever happens.

        A `durable` draft is on the disk before the old file goes.
        """
        return StreamDraft(self) if self.is_stream else FileDraft(self, durable)

    @contextmanager
    def draft(self, durable: bool = False) -> Iterator["Draft"]:
        """Yields an open draft, and delivers it on a clean exit. It takes no lock, so the last writer wins."""
        draft = self.new_draft(durable)
        try:
            draft.open()
            yield draft
            draft.deliver()
        finally:
            draft.close()


class Draft(ABC):
    """A temporary file that holds a target's new content until that is whole."""

    source: ByteSource

    def __init__(self, target: Target, durable: bool = False) -> None:
        self.target, self.durable = target, durable

    @abstractmethod
    def open(self) -> None:
        """Makes the temporary file, which is `source` from then on."""

    def settle(self) -> None:
        """Waits for the writes, and raises if any has failed since. It is called after the last of them."""
        with disk_errors("write it", self.source.path, self.source.hint):
            if self.durable:
                os.fsync(self.source.descriptor())
            os.close(os.dup(self.source.descriptor()))  # a network file system reports failed writes on a close

    @abstractmethod
    def deliver(self) -> None:
        """Makes the content reach the target."""

    @abstractmethod
    def close(self) -> None:
        """Removes what is left of the draft, whether it was delivered or not."""


class FileDraft(Draft):
    """A draft on the target's own disk, which is delivered by a rename."""

    def __init__(self, target: Target, durable: bool) -> None:
        super().__init__(target, durable)
        self.temporary = temporary_path(target.folder)
        self._is_nameless = False
        self._new_folders: list[str] = []

    def open(self) -> None:
        target = self.target
        with disk_errors("write it", target.path):
            mode = 0o600 if target.old else 0o666
            descriptor = _open_nameless(target.folder, mode)
            self._is_nameless = descriptor is not None
            if descriptor is None:
                descriptor = os.open(self.temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            self.source = ByteSource(target.path, descriptor)
            if target.old:
                copy_permissions(descriptor, target.real_path, target.old)

    def link(self, path: str) -> None:
        """Gives the draft one more name, which must be free."""
        if self._is_nameless:
            descriptor = self.source.descriptor()
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        else:
            os.link(self.temporary, path)

    def take_name(self) -> None:
        """Gives the draft its temporary name, if it has none."""
        if self._is_nameless:
            self.link(self.temporary)
            self._is_nameless = False

    def make_folders(self) -> None:
        """Makes the target's missing folders."""
        folder = os.path.dirname(self.target.real_path)
        while folder != self.target.folder and not os.path.exists(folder):
            self._new_folders.append(folder)
            folder = os.path.dirname(folder)
        if self._new_folders:
            os.makedirs(self._new_folders[0], exist_ok=True)

    def remove_new_folders(self) -> None:
        """Removes the folders that `make_folders` made, if they are empty."""
        while self._new_folders:
            with suppress(OSError):
                os.rmdir(self._new_folders.pop(0))

    def deliver(self) -> None:
        with disk_errors("write it", self.target.path):
            self.take_name()
            self.make_folders()
            os.replace(self.temporary, self.target.real_path)

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self.temporary)


class StreamDraft(Draft):
    """A draft in a scratch file, which is delivered by sending its bytes to a pipe or a device."""

    outlet: "Outlet | None" = None

    def open(self) -> None:
        from tilecli.files.pipes import Outlet

        self.source = self.outlet = Outlet(self.target.path, self.target.inherited)

    def deliver(self) -> None:
        assert self.outlet
        with disk_errors("write it", self.target.path):
            self.outlet.deliver()

    def close(self) -> None:
        if self.outlet:
            self.outlet.end_stream()


def temporary_path(folder: str) -> str:
    return os.path.join(folder, f".tilecli-{os.urandom(8).hex()}.tmp")


@cache
def _has_proc() -> bool:
    return os.path.isdir("/proc/self/fd")


def _open_nameless(folder: str, mode: int) -> int | None:
    """Opens a file with no name, which not even a kill leaves behind. Returns None if the system has no such files."""
    if hasattr(os, "O_TMPFILE") and _has_proc():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def copy_permissions(descriptor: int, old_path: str, old: os.stat_result) -> None:
    """Gives a draft the old file's owner, mode and extended attributes, as far as that is allowed."""
    mode = stat.S_IMODE(old.st_mode)
    with suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        mode &= ~0o070 | (mode & 0o007) << 3  # our own group gets no more than everyone had
    with suppress(OSError, AttributeError):  # the folder's default list may let in more than the old file did
        os.removexattr(descriptor, "system.posix_acl_access")
    with suppress(OSError, AttributeError):  # access control lists are among these, on the systems that have them
        for name in os.listxattr(old_path):
            with suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(old_path, name))
    with suppress(PermissionError):  # FAT and some network disks have one mode for all files
        os.fchmod(descriptor, mode)


def write_file(path: str, data: bytes) -> None:
    """Writes a small file, such as a report, whole or not at all."""
    with Target(path).draft() as draft, disk_errors("write it", path, draft.source.hint):
        write_at(draft.source.descriptor(), memoryview(data), 0)
        draft.settle()
