"""Files that appear whole or not at all."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from tilecli.errors import DiskError, InputError
from tilecli.files.failures import absolute, disk_errors, require_file_name
from tilecli.files.sources import Source, Stamp, write_at

_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


def same_file(a: str, b: str) -> bool:
    """Whether two paths name one file, or will once it is written."""
    try:
        return os.path.samefile(a, b)
    except OSError:
        return os.path.realpath(absolute(a)) == os.path.realpath(absolute(b))
    except ValueError:
        return False


def inherited_descriptor(path: str) -> int | None:
    """The open descriptor that a path stands for. Even a regular file is written through it, not replaced."""
    numbered = path.startswith(("/dev/fd/", "/proc/self/fd/")) and re.fullmatch(r".*/fd/([0-9]{1,9})", path)
    return int(numbered[1]) if numbered else _STANDARD_STREAMS.get(path)


class Draft(NamedTuple):
    source: Source
    durable: bool

    def settle(self) -> None:
        """Waits for the writes, and raises if any has failed since. It is called after the last of them."""
        with disk_errors("write it", self.source.path, self.source.hint):
            if self.durable:
                os.fsync(self.source.descriptor())
            os.close(os.dup(self.source.descriptor()))  # a network file system reports failed writes on a close


class Target:
    """A path that may be written, as it is now. Making one raises every refusal that needs no writing."""

    def __init__(self, path: str) -> None:
        self.inherited = inherited_descriptor(path)
        self.path = path = "standard output" if path == "-" else path
        require_file_name(path)
        with disk_errors("write it", path):
            self.old = self._status()
        if os.path.basename(path) in ("", ".", "..") or (self.old and stat.S_ISDIR(self.old.st_mode)):
            raise InputError("it is a folder", f"name a file in it, such as {os.path.join(path, 'result.npy')}", path)
        self.is_stream = self.inherited is not None or bool(self.old and not stat.S_ISREG(self.old.st_mode))
        if self.inherited is None and self.old and not os.access(path, os.W_OK):
            raise DiskError("cannot write it: it is read-only", "allow that with `chmod u+w`, or write elsewhere", path)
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
        with disk_errors("write it", self.path):
            now = self._status()
        return not self.is_stream and (now and Stamp.of(now)) != (self.old and Stamp.of(self.old))

    def draft(self, durable: bool = False) -> AbstractContextManager[Draft]:
        """An empty file, which a clean exit delivers. If `durable`, it is on the disk before the old file goes."""
        return self._sent() if self.is_stream else self._renamed(durable)

    @contextmanager
    def _renamed(self, durable: bool) -> Iterator[Draft]:
        temporary = os.path.join(self.folder, f".tilecli-{os.urandom(8).hex()}.tmp")
        try:
            with disk_errors("write it", self.path):
                mode = 0o600 if self.old else 0o666
                nameless = _open_nameless(self.folder, mode)
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
                source = Source(self.path, os.open(temporary, flags, mode) if nameless is None else nameless)
                if self.old:
                    _keep_permissions(source.descriptor(), self.real_path, self.old)
            yield Draft(source, durable)
            with disk_errors("write it", self.path):
                if nameless is not None:
                    os.link(f"/proc/self/fd/{nameless}", temporary, src_dir_fd=nameless)
                if os.path.dirname(self.real_path) != self.folder:
                    os.makedirs(os.path.dirname(self.real_path), exist_ok=True)
                os.replace(temporary, self.real_path)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    @contextmanager
    def _sent(self) -> Iterator[Draft]:
        from tilecli.files.pipes import Outlet

        outlet = Outlet(self.path, self.inherited)
        try:
            yield Draft(outlet, False)
            with disk_errors("write it", self.path):
                outlet.deliver()
        finally:
            outlet.let_go()


def _open_nameless(folder: str, mode: int) -> int | None:
    """Where the system has them, a file that gets its name when it is whole: then a kill leaves nothing either."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _keep_permissions(descriptor: int, old_path: str, old: os.stat_result) -> None:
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
    with Target(path).draft() as draft, disk_errors("write it", path, draft.source.hint):
        write_at(draft.source.descriptor(), memoryview(data), 0)
        draft.settle()
