"""Writes to standard output and standard error, either of which may be closed or full."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, TextIO

from tilecli.errors import DiskError
from tilecli.reports.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tilecli.reports.records import Record

# A log or a pipe has no width to fit, and nothing should be cut.
_LOG_COLUMNS = 160
_MOST_ERRORS_SHOWN = 20
# A job begins with imports of its own, and two threads that import only slow each other.
_PRELOAD_AFTER_SECONDS = 0.1


class ClosedPipeError(DiskError):
    """The program that was reading the output has gone."""


def write(text: str, stream: TextIO) -> None:
    """Writes and flushes the text, or raises a `DiskError`."""
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError as error:
        raise failure_of(stream, error) from error


def failure_of(stream: TextIO, error: OSError) -> DiskError:
    """Describes a failed write. The stream is pointed at the null device, or Python's last flush would fail too."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())
    message = f"cannot write to standard {'error' if stream is sys.stderr else 'output'}: {error.strerror}"
    return ClosedPipeError(message) if isinstance(error, BrokenPipeError) else DiskError(message)


def flush() -> None:
    """Flushes what libraries and plugins have printed, so that a failure to do so cannot change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(DiskError):
            write("", stream)


def say(*lines: str) -> None:
    """Writes lines to standard error. If that fails, there is nowhere left to say so."""
    with suppress(DiskError):
        write("".join(f"{printable(line)}\n" for line in lines), sys.stderr)


def show_errors(failures: Sequence["Record"]) -> None:
    """Prints each failure's message and hint, unwrapped, so that a log can be searched for them."""
    for record in failures[:_MOST_ERRORS_SHOWN]:
        say(f"error: {record.message or ''}", *(f"  {line}" for line in (record.excerpt or "").splitlines()))
        if record.hint:
            say(f"hint: {record.hint}")
    if more := len(failures[_MOST_ERRORS_SHOWN:]):
        say(f"error: {more:,} more failed; --report lists them all")


def draw(renderable: "RenderableType", stream: TextIO) -> None:
    """Prints with rich, at the terminal's width."""
    from rich.console import Console

    console = Console(file=stream, width=None if stream.isatty() else _LOG_COLUMNS, highlight=False, emoji=False)
    try:
        with console.capture() as drawn:  # left to write by itself, rich would meet a closed pipe with a silent exit 1
            console.print(renderable, crop=False)
    except OSError as error:  # rich flushes the stream even so
        raise failure_of(stream, error) from error
    write(drawn.get(), stream)


@contextmanager
def preloading_rich() -> Iterator[None]:
    """Imports rich on another thread while a job runs, so that it is ready when there is something to show."""

    def load() -> None:
        with suppress(Exception):  # the import is tried again, where its failure can be reported
            import_module("tilecli.reports.timing_display")

    loader = threading.Timer(_PRELOAD_AFTER_SECONDS, load)
    with suppress(RuntimeError):  # there is no room for a thread
        loader.start()
    try:
        yield
    finally:
        loader.cancel()
