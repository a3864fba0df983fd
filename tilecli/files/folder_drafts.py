"""Folders that appear whole or not at all: each is filled under another name, then renamed over its path."""

import ctypes
import errno
import fcntl
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tilecli.errors import DiskError, InputError
from tilecli.files.atomic import copy_permissions, temporary_path
from tilecli.files.failures import absolute, disk_errors, require_file_name
from tilecli.files.sources import ByteSource, require_space

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PAUSE, _MOST_WAIT = 0.02, 5.0


class FolderTarget:
    """A folder to write. The constructor refuses a path that cannot be written."""

    def __init__(self, path: str) -> None:
        require_file_name(path)
        self.path, self.real_path = path, os.path.realpath(absolute(path))
        # Missing folders are made last, so that a failure leaves none. They will be on the disk of this one.
        self.parent = os.path.dirname(self.real_path)
        while not os.path.exists(self.parent):
            self.parent = os.path.dirname(self.parent)
        self.exists = os.path.exists(self.real_path)
        if not os.path.isdir(nearest := self.real_path if self.exists else self.parent):
            raise InputError(f"the result is a folder, and {nearest} is a file", "choose another name", path)
        inside = f"name a folder in it, such as {os.path.join(path, 'result')}"
        if self.exists and (os.path.ismount(self.real_path) or os.path.samefile(self.real_path, ".")):
            what = "is mounted by itself" if os.path.ismount(self.real_path) else "is the current one"
            raise InputError(f"a result takes the place of its folder, and this one {what}", inside, path)
        for folder in (self.parent, *[self.real_path] * self.exists):
            if not os.access(folder, os.W_OK | os.X_OK):
                hint = "a result is written beside its destination first; allow that, or write elsewhere"
                raise DiskError(f"cannot write it: the folder {folder} is read-only", hint, path)

    def old_files(self) -> Iterator[str]:
        """Yields the path from the folder of all that it holds now, but for folders. Links are not followed."""

        def refuse(error: OSError) -> None:
            if error.errno != errno.ENOENT:
                raise error

        with disk_errors("see what it holds", self.path):
            for folder, folders, names in os.walk(self.real_path, onerror=refuse):
                links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
                yield from (os.path.relpath(os.path.join(folder, name), self.real_path) for name in (*names, *links))

    @contextmanager
    def draft(self, nbytes: int, *, durable: bool) -> Iterator["FolderDraft"]:
        """Yields an empty draft with room for so many bytes. What is not delivered is removed."""
        with ExitStack() as stack:
            with disk_errors("write it", self.path):
                _remove_abandoned_drafts(self.parent)
                draft = FolderDraft(self, durable)
                stack.callback(draft.close)
                draft.open(nbytes)
            yield draft


class FolderDraft:
    """A folder beside its target. It is locked while it is in use, so a later run can tell one that a kill has left.

    A `durable` draft is on the disk before the old folder goes.
    """

    def __init__(self, target: FolderTarget, durable: bool) -> None:
        self._target, self._durable, self._descriptor = target, durable, -1
        self._unlocked_path = temporary_path(target.parent)
        self.path = self._unlocked_path.removesuffix(".tmp") + _draft_suffix()

    def open(self, nbytes: int) -> None:
        os.mkdir(self._unlocked_path)
        self._descriptor = os.open(self._unlocked_path, os.O_RDONLY)
        _try_lock(self._descriptor)
        os.rename(self._unlocked_path, self.path)
        if self._target.exists:
            copy_permissions(self._descriptor, self._target.real_path, os.stat(self._target.real_path))
        require_space(self._descriptor, nbytes)

    @contextmanager
    def new_file(self, name: str) -> Iterator[ByteSource]:
        """Yields a new, empty file in the draft, with the permissions of the one that it will replace."""
        path, old, place = (os.path.join(each, name) for each in (self.path, self._target.real_path, self._target.path))
        with disk_errors("write it", place):
            self._make_folder(os.path.dirname(name))
            source = ByteSource(place, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
            if os.path.isfile(old):
                copy_permissions(source.descriptor(), old, os.stat(old))
            yield source
            if self._durable:
                os.fsync(source.descriptor())
            os.close(os.dup(source.descriptor()))  # a network file system reports failed writes on a close

    def _make_folder(self, name: str) -> None:
        """Makes a folder in the draft, with the permissions of the one that it will replace."""
        path, old = os.path.join(self.path, name), os.path.join(self._target.real_path, name)
        if name:
            self._make_folder(os.path.dirname(name))
            with suppress(FileExistsError), ExitStack() as stack:
                os.mkdir(path)
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                if os.path.isdir(old) and os.access(old, os.W_OK):
                    copy_permissions(descriptor, old, os.stat(old))

    def deliver(self, check: Callable[[], None]) -> None:
        """Puts the draft in place. `check` may refuse by raising; no other run replaces the folder after it."""
        path = self._target.real_path
        with disk_errors("write it", self._target.path):
            if self._durable:
                with suppress(OSError):  # some file systems cannot sync a folder
                    os.fsync(self._descriptor)
            while True:
                with _turn_at(path) as exists:
                    check()
                    if exists:
                        return _exchange(self.path, path)
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    try:
                        return os.rename(self.path, path)
                    except OSError as error:
                        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # else another run was first
                            raise

    def close(self) -> None:
        """Removes the draft, or after `deliver` the old folder, which then has the draft's name."""
        for path in (self.path, self._unlocked_path):
            shutil.rmtree(path, ignore_errors=True)
        if self._descriptor >= 0:
            os.close(self._descriptor)


def _draft_suffix() -> str:
    """It names the host, because a lock on a folder is not seen from another."""
    return f".{zlib.crc32(os.fsencode(os.uname().nodename)):08x}.draft"


def _try_lock(descriptor: int) -> bool | None:
    """Returns whether it got the lock, or None on a file system without locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno == errno.EWOULDBLOCK else None
    return True


def _remove_abandoned_drafts(parent: str) -> None:
    with suppress(OSError), os.scandir(parent) as entries:
        suffix = _draft_suffix()
        for path in [each.path for each in entries if each.name.startswith(".tilecli-") and each.name.endswith(suffix)]:
            with suppress(OSError), ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NOFOLLOW))
                if _try_lock(descriptor):
                    shutil.rmtree(path)


@contextmanager
def _turn_at(path: str) -> Iterator[bool]:
    """Locks the folder at a path, and yields whether there is one. Another run holds the lock only for a moment.

    So after some seconds the holder is some other program, as in `flock model/ tilecli ...`, and is not waited for.
    """
    deadline = time.monotonic() + _MOST_WAIT
    while os.path.exists(path):
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            is_free = _try_lock(descriptor) is not False or time.monotonic() > deadline
            if is_free and os.path.samestat(os.fstat(descriptor), os.stat(path)):
                yield True
                return
        time.sleep(_PAUSE)
    yield False


def _exchange(draft: str, path: str) -> None:
    """Swaps two folders: in one step where Linux and the file system can, and else in renames that a signal undoes."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and not swap(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(path), _RENAME_EXCHANGE):
        return
    aside = temporary_path(os.path.dirname(path))
    try:
        os.rename(path, aside)
        os.rename(draft, path)
    finally:
        if os.path.exists(aside):
            os.rename(aside, path if os.path.exists(draft) else draft)
