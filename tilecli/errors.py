"""What can go wrong, by exit code. Each error gives the cause and, where it can, the place and a hint."""

import errno
import os
import signal
from collections.abc import Iterable

# The signals that stop a command as Ctrl-C does.
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

RAISE_THE_LIMIT = "raise the limit on memory (`ulimit -v`, `ulimit -d`, or the container's)"

_MOST_CHOICES_SHOWN = 100


class TileError(Exception):
    """A failure that tilecli can explain. Every other error here is one of these."""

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
    """The usage or the input is bad."""

    exit_code = 2


class DeviceError(TileError):
    """A backend or its device cannot do the work."""


class DeviceMemoryError(DeviceError):
    """The device has no room for a buffer."""


class DiskError(TileError):
    """Reading or writing failed although the request was sound."""


def as_tile_error(error: Exception) -> TileError:
    """Turns any failure into one that is shown without a traceback. TILECLI_DEBUG lets an unforeseen one through."""
    if isinstance(error, TileError):
        return error
    if is_out_of_memory(error):
        return DeviceMemoryError("the host is out of memory", f"set --memory lower, or {RAISE_THE_LIMIT}")
    if os.environ.get("TILECLI_DEBUG"):
        raise error
    hint = "this is a fault in tilecli or a plugin; TILECLI_DEBUG=1 shows where"
    return TileError(f"unexpected {type(error).__name__}: {error}", hint)


def is_out_of_memory(error: Exception) -> bool:
    """Tells whether an error is one of the forms in which a lack of host memory shows."""
    # CPython drops a MemoryError if it has no room for the traceback's frames either, and then finds no error set.
    if isinstance(error, SystemError):
        return any(words in str(error) for words in ("NULL without setting an exception", "without exception set"))
    # The dynamic loader gives no error number when a library does not fit, only these words.
    cannot_map = "failed to map segment" in str(error) or "cannot map zero-fill pages" in str(error)
    is_unloadable = isinstance(error, ImportError | OSError) and cannot_map
    return is_unloadable or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def suggestion(wrong: str, valid: Iterable[str]) -> str:
    """Returns the hint for an unknown name: the valid name that it is a slip for, or else the valid names."""
    names = list(valid)
    if meant := nearest(wrong, names):
        return f"did you mean `{meant}`?"
    more = len(names[_MOST_CHOICES_SHOWN:])
    return f"choose from {', '.join(names[:_MOST_CHOICES_SHOWN])}" + f" and {more:,} more" * bool(more)


def nearest(wrong: str, valid: Iterable[str]) -> str | None:
    """Returns the valid name that `wrong` is a plausible slip for, if there is one.

    A name that is merely alike is not offered: whoever takes `min` for `sin` gets a wrong result without an error.
    """
    typed = _plain(wrong)
    names = {name: _plain(name) for name in valid}
    if wrong in names:
        return wrong
    for edits in range(3):
        for name, plain in names.items():
            if _is_slip(typed, plain, edits):
                return name
    # One more letter often names another function, as in tan and tanh, so an abbreviation lacks at least two.
    longer = [name for name, plain in names.items() if plain.startswith(typed)]
    is_abbreviation = len(typed) >= 3 and len(longer) == 1 and len(names[longer[0]]) >= len(typed) + 2
    return longer[0] if is_abbreviation else None


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _is_slip(typed: str, name: str, edits: int) -> bool:
    """Tells whether so few edits turn the typed word into the name. Only long names may need two."""
    shorter = min(len(typed), len(name))
    if abs(len(typed) - len(name)) > edits or (edits > 1 and shorter < 8):
        return False
    if typed == name or not edits:
        return typed == name
    at = next((index for index in range(shorter) if typed[index] != name[index]), shorter)
    a, b = typed[at:], name[at:]
    rests = [(a[2:], b[2:])] if a[:2] == b[:2][::-1] else []  # two letters changed places
    # A changed first letter, or any in a short name, makes another word. A doubled letter or a plural does not.
    is_roomy, before = at > 0 and shorter >= 4, typed[at - 1 : at]
    if is_roomy or (a and a[0] == before):
        rests.append((a[1:], b))
    if is_roomy or (b and b[0] == before) or (a, b) == ("", "s"):
        rests.append((a, b[1:]))
    if is_roomy and a[:1].isdigit() == b[:1].isdigit():
        rests.append((a[1:], b[1:]))
    return any(x == y or _is_slip(name[:at] + x, name[:at] + y, edits - 1) for x, y in rests)
