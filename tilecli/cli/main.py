"""The `tilecli` command: from words to an exit code."""

import gc
import os
import signal
import sys
import time
from collections.abc import Sequence

from tilecli.errors import ENDING_SIGNALS

INTERRUPTED = 130
ENDINGS = ENDING_SIGNALS


class _Interrupter:
    """`timeout` and wrappers send a signal twice. Within a second, the repeat would only cut the clearing up short."""

    _deaf_until = 0.0

    def __call__(self, number: int, frame: object) -> None:
        if (now := time.monotonic()) >= self._deaf_until:
            self._deaf_until = now + 1
            raise KeyboardInterrupt


def console() -> None:
    """The installed script. Collecting during imports and tearing modules down would be a fifth of a small job."""
    gc.set_threshold(100_000)
    # A result file must not get the descriptor of a stream that the caller closed. Output to it still fails.
    for name, flags, mode in (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))
    handler = _Interrupter()
    for ending in ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, handler)
    code = main(sys.argv[1:])
    for ending in ENDINGS:  # the outcome is settled
        signal.signal(ending, signal.SIG_IGN)
    gc.freeze()
    sys.exit(code)


def main(words: Sequence[str]) -> int:
    try:
        from tilecli.cli.dispatch import dispatch

        code = dispatch(words)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except OSError as error:
        # Standard output is closed or full. It is pointed elsewhere so that Python's last flush does not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"error: cannot write to standard output: {error.strerror}", file=sys.stderr)
        return 3
    return code
