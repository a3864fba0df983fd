"""The entry point of the `tilecli` command, which turns words into an exit code."""

import gc
import os
import signal
import sys
import time
from collections.abc import Sequence

from tilecli.cli import terminal
from tilecli.errors import ENDING_SIGNALS, as_tile_error
from tilecli.system import libraries

INTERRUPTED = 130


class _Interrupter:
    """A signal handler that ignores repeats for a second, as `timeout` sends two, and clean-up must not be cut."""

    _deaf_until = 0.0

    def __call__(self, number: int, frame: object) -> None:
        if (now := time.monotonic()) >= self._deaf_until:
            self._deaf_until = now + 1
            raise KeyboardInterrupt

    def retry_if_dropped(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finalizer, so a timer raises it again once that is over."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._deaf_until = 0.0
            signal.signal(signal.SIGALRM, self)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        else:
            sys.__unraisablehook__(unraisable)


def console() -> None:
    """Runs the installed script, and exits."""
    # Collecting garbage during imports and at exit would be a fifth of a small job.
    gc.set_threshold(100_000)
    # A result file must not get the descriptor of a stream that the caller closed. Output to it still fails.
    for name, flags, mode in (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))
    handler = _Interrupter()
    for ending in ENDING_SIGNALS:
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, handler)
    sys.unraisablehook = handler.retry_if_dropped
    libraries.obey_limits()
    code = main(sys.argv[1:], owns_process=True)
    for ending in (*ENDING_SIGNALS, signal.SIGALRM):  # the outcome is settled
        signal.signal(ending, signal.SIG_IGN)
    terminal.flush()
    gc.freeze()
    sys.exit(code)


def main(words: Sequence[str], *, owns_process: bool = False) -> int:
    """Runs one command line, and returns its exit code. A well-formed job does not wait for Typer to be imported."""
    try:
        from tilecli.backend import registry
        from tilecli.cli import invocation, running

        registry.owns_process = owns_process
        if job := invocation.well_formed(words):
            return running.run(job)
        from tilecli.cli import typer_app

        return typer_app.run(words)
    except KeyboardInterrupt:
        terminal.say("interrupted")
        return INTERRUPTED
    except Exception as error:  # such as a module that does not fit under a limit on memory
        failure = as_tile_error(error)
        terminal.say(f"error: {failure}", *([f"hint: {failure.hint}"] if failure.hint else []))
        return failure.exit_code
