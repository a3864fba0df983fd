"""Where a job's time goes, by stage."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal, get_args

Stage = Literal["startup", "read", "upload", "compile", "kernel", "download", "write", "check"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Clock:
    """Time in a nested stage counts for that stage alone. Threads that work side by side count their mean."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(STAGES, 0.0)
        self.overlapped: set[Stage] = set()
        self._nested = 0.0
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator["Clock"]:
        token = _running.set(self)
        try:
            yield self
        finally:
            _running.reset(token)

    @contextmanager
    def stage(self, name: Stage) -> Iterator[None]:
        outer, self._nested = self._nested, 0.0
        began = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - began
            self.seconds[name] += max(elapsed - self._nested, 0.0)
            self._nested = outer + elapsed

    def absorb(self, worker: "Clock", workers: int) -> None:
        with self._lock:
            for name, seconds in worker.seconds.items():
                self.seconds[name] += seconds / workers
                self._nested += seconds / workers
                if seconds and workers > 1:
                    self.overlapped.add(name)


_running: ContextVar[Clock | None] = ContextVar("clock", default=None)
_UNTIMED = nullcontext()


def current() -> Clock | None:
    return _running.get()


def stage(name: Stage) -> AbstractContextManager[None]:
    """Charges a block to a stage of the running job, if one is being timed."""
    clock = _running.get()
    return _UNTIMED if clock is None else clock.stage(name)
