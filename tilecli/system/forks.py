"""Makes a fork wait for the work that a child process could not inherit half done.

A child has only the thread that forked. A lock that another thread held, or an import that it had begun, would block
the child forever, and OpenBLAS hangs even the parent if it forks during a threaded call.
"""

import os
import sys
import time
from _thread import RLock, get_ident
from types import FrameType

# A fork keeps new work out for each of these spans in turn. It lets work in between them, in case the threads that it
# waits for are waiting for that work, and goes ahead after the last.
_WAITS_IN_SECONDS = (1, 2, 4, 8, 16, 32)


class _Postponement:
    """A block that any number of threads may be in at once, and that no other thread's fork interrupts."""

    def __init__(self) -> None:
        self.gate, self.threads = RLock(), list[int]()

    def __enter__(self) -> None:
        thread = get_ident()
        if thread in self.threads:
            self.threads.append(thread)
        else:
            with self.gate:
                self.threads.append(thread)

    def __exit__(self, *failure: object) -> None:
        self.threads.remove(get_ident())


postponed = _Postponement()


def _is_importing_for_tilecli(frame: FrameType | None) -> bool:
    """Tells whether a thread's stack has an import of tilecli's modules, or one that they began."""
    is_importing = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("tilecli") and (is_importing or frame.f_code.co_name == "<module>"):
            return True
        is_importing |= module in ("importlib._bootstrap", "_frozen_importlib")
        frame = frame.f_back
    return False


def _others_are_busy() -> bool:
    others = {thread: frame for thread, frame in sys._current_frames().items() if thread != get_ident()}
    return any(thread in postponed.threads or _is_importing_for_tilecli(frame) for thread, frame in others.items())


def _close_gate() -> None:
    postponed.gate.acquire()
    for seconds in _WAITS_IN_SECONDS:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if not _others_are_busy():
                return
            time.sleep(0.001)
        postponed.gate.release()
        time.sleep(0.01)
        postponed.gate.acquire()


def _open_gate_in_child() -> None:
    postponed.gate = RLock()
    postponed.threads = [thread for thread in postponed.threads if thread == get_ident()]


os.register_at_fork(
    before=_close_gate, after_in_parent=lambda: postponed.gate.release(), after_in_child=_open_gate_in_child
)
