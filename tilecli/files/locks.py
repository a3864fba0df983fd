"""Locks that make the writers of one file take turns, across processes and threads.

The lock is on the file itself. So no lock file is left behind, and the system frees the lock of a killed process.
A commit puts another file at the path, so whoever gets a lock checks that the path still leads to the locked file.
"""

import errno
import fcntl
import os
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tilecli.files.failures import disk_errors

# On Linux the lock covers one byte past any data. A `flock` would wait for ever under `flock x.npy tilecli ...`,
# and on SMB it would stop the job's own reads.
_LOCKED_BYTE = 1 << 62
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02

# The descriptor that holds each lock, by thread, device and inode.
_held: dict[tuple[int, int, int], int] = {}


class _BusyError(Exception):
    """Another writer has the lock, or has just replaced the file."""


@contextmanager
def locked(paths: Iterable[str]) -> Iterator[set[str]]:
    """Waits for the locks of the regular files at these paths, and yields the paths at which anything exists.

    It holds none of the locks while it waits, so two writers cannot deadlock. A thread may lock a file again.
    """
    paths, pause = sorted(paths), _FIRST_PAUSE
    while True:
        with ExitStack() as stack:
            try:
                existing = {path for path in paths if _try_path(path, stack)}
            except _BusyError:
                pass
            else:
                yield existing
                return
        time.sleep(pause)  # a blocking lock would miss a signal that went to another thread
        pause = min(2 * pause, _LONGEST_PAUSE)


def lock_new_file(descriptor: int, stack: ExitStack) -> None:
    """Locks a file that no other writer can reach yet, until the stack is closed."""
    _try_descriptor(os.dup(descriptor), stack)


def _try_path(path: str, stack: ExitStack) -> bool:
    """Locks the file at a path until the stack is closed. Returns False if there is none."""
    with disk_errors("write it", path):
        try:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and _key(status) not in _held:
                status = _try_descriptor(os.open(path, os.O_WRONLY | os.O_NONBLOCK), stack)
                if not os.path.samestat(status, os.stat(path)):
                    raise _BusyError
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            if error.errno in (errno.EWOULDBLOCK, errno.ESTALE):  # a file server's lease, or a rename on another host
                raise _BusyError from None
            raise
    return True


def _try_descriptor(descriptor: int, stack: ExitStack) -> os.stat_result:
    """Locks an open file, and leaves the unlocking and the closing to the stack."""
    stack.callback(os.close, descriptor)
    status = os.fstat(descriptor)
    _held[_key(status)] = descriptor
    stack.callback(_release, _key(status))
    try:
        _set_lock(descriptor, True)
    except OSError as error:
        if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
            raise _BusyError from None
        # This file system has no locks. The check for changed inputs, just before a commit, is all that is left.
    return status


def _key(status: os.stat_result) -> tuple[int, int, int]:
    return threading.get_ident(), status.st_dev, status.st_ino


def _release(key: tuple[int, int, int]) -> None:
    with suppress(OSError, KeyError):
        _set_lock(_held.pop(key), False)  # closing is not enough while a copy of the descriptor is open


def _set_lock(descriptor: int, is_locked: bool) -> None:
    if sys.platform == "linux":
        kind = fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, _LOCKED_BYTE, 1, 0))
        except OSError as error:
            if error.errno != errno.EINVAL:  # some sandboxes have only `flock`
                raise
        else:
            return
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)


def _forget_in_child() -> None:
    """A forked child shares its parent's locks, and would hold them if the parent were killed."""
    if _held:
        with open(os.devnull) as nothing:
            for descriptor in _held.values():
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        _held.clear()


os.register_at_fork(after_in_child=_forget_in_child)
