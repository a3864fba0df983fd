"""Turns the operating system's errors into tilecli's, each with a place and a hint."""

import errno
import os

from tilecli.errors import DiskError, InputError

_HINTS = {
    errno.ENOSPC: "free some space, or write to another disk",
    errno.EDQUOT: "free some of your quota, or write to another disk",
    errno.EFBIG: "raise the limit on file size (`ulimit -f`), or use a file system without one",
    errno.EACCES: "check the permissions of the file and of its folder",
    errno.EPERM: "check the owner and permissions of the file and of its folder",
    errno.EROFS: "write to another disk",
    errno.EPIPE: "the program at the other end of the pipe stopped reading",
    errno.EBADF: "it is closed, or not open for this; check the shell's redirections",
    errno.ENOENT: "check the path",
    errno.EBUSY: "a file that is mounted by itself cannot be replaced; mount its folder",
    errno.EMFILE: "raise the limit on open files (`ulimit -n`)",
}


def disk_error(error: OSError, action: str, place: str, hint: str | None = None) -> DiskError:
    hint = (error.errno != errno.EMFILE and hint) or _HINTS.get(error.errno or 0, "check the disk, then run again")
    return DiskError(f"cannot {action}: {error.strerror or error}", hint, place)


# These two are classes because generators are slower, and a small job enters a dozen.
class disk_errors:
    """Raises any OSError as a DiskError that says "cannot `action`"."""

    __slots__ = ("_details",)

    def __init__(self, action: str, place: str, hint: str | None = None) -> None:
        self._details = action, place, hint

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise disk_error(error, *self._details) from error


class placed:
    """Adds a file's name to any refusal that has no place yet, such as a header parser's."""

    __slots__ = ("_place",)

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError) and not error.place:
            raise InputError(error.message, error.hint, self._place) from None


def absolute(path: str) -> str:
    """Unlike `os.path.abspath`, this leaves `..` alone, which may follow a symbolic link."""
    if os.path.isabs(path):
        return path
    try:
        return os.path.join(os.getcwd(), path)
    except FileNotFoundError:
        raise InputError("the current folder has been removed", "change to one that exists", path) from None


def as_written(path: str) -> str:
    """Returns a path by which to see what a result replaces. It may pass through a missing folder: `new/../x.npy`."""
    folder = os.path.dirname(path.rstrip("/"))
    if os.pardir not in folder or "\0" in path or os.path.isdir(folder):
        return path
    return os.path.realpath(absolute(path)) + "/" * path.endswith("/")


def require_file_name(path: str) -> None:
    try:
        is_name = path and b"\0" not in os.fsencode(path)
    except UnicodeEncodeError:
        is_name = False
    if not is_name:
        raise InputError(f"{path!r} cannot be the name of a file", "check the path")
    if path.endswith("\r") and not os.path.lexists(path):
        raise InputError(f"{path!r} ends in a carriage return", "save the script with Unix line endings")


def changed(place: str) -> DiskError:
    """Returns the error for an input that was written, replaced or removed during a job."""
    return DiskError("the file changed while it was in use", "run again when nothing else is writing to it", place)
