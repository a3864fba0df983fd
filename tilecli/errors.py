"""What can go wrong, by exit code. Each error gives the cause and, where it can, the place and a hint."""

import os
import signal
from collections.abc import Iterable

# The signals that stop a command as Ctrl-C does.
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class TileError(Exception):
    exit_code = 3
    # A printable line of the user's text, and a line of carets under the place in it.
    excerpt: tuple[str, str] | None = None

    def __init__(self, message: str, hint: str | None = None, place: str | None = None) -> None:
        super().__init__(message, hint, place)
        self.message, self.hint, self.place = message, hint, place

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class CheckError(TileError):
    """A check, a comparison or a baseline failed."""

    exit_code = 1


class InputError(TileError, ValueError):
    """Bad usage or bad input."""

    exit_code = 2


class DeviceError(TileError):
    """A backend or its device cannot do the work."""


class DeviceMemoryError(DeviceError):
    """The device has no room for a buffer."""


class DiskError(TileError):
    """Reading or writing failed although the request was sound."""


def as_tile_error(error: Exception) -> TileError:
    """Any failure, in a form that can be shown without a traceback. TILECLI_DEBUG lets an unforeseen one through."""
    if isinstance(error, TileError):
        return error
    if isinstance(error, MemoryError):
        return DeviceMemoryError("the host is out of memory", "set --memory lower")
    if os.environ.get("TILECLI_DEBUG"):
        raise error
    hint = "this is a fault in tilecli or a plugin; TILECLI_DEBUG=1 shows where"
    return TileError(f"unexpected {type(error).__name__}: {error}", hint)


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """A hint for a misspelt name: the nearest valid one, or all of them."""
    import difflib

    names = list(valid)
    nearest = difflib.get_close_matches(wrong[:200], names, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"choose from {', '.join(names)}"
