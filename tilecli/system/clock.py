"""Measures the time that a job spends in each of its stages, and its matrix arithmetic on each route."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Literal, get_args

Stage = Literal["startup", "read", "upload", "compile", "kernel", "download", "write", "check"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Clock:
    """The seconds of each stage of one job. Time in a nested stage counts for that stage alone."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = dict.fromkeys(STAGES, 0.0)
        self.overlapped: set[Stage] = set()
        # The time so far of the stages inside the one that is open.
        self.nested = 0.0
        # The multiplications that each route took, and those of them that were then done again.
        self.routes, self.redone = defaultdict[str, float](float), defaultdict[str, float](float)
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator["Clock"]:
        token = _running.set(self)
        try:
            yield self
        finally:
            _running.reset(token)

    def absorb(self, worker: "Clock", workers: int) -> None:
        """Adds the times of one of several threads that worked side by side, so that their mean counts."""
        with self._lock:
            for name, seconds in worker.seconds.items():
                self.seconds[name] += seconds / workers
                self.nested += seconds / workers
                if seconds and workers > 1:
                    self.overlapped.add(name)
            for route, multiplications in worker.routes.items():
                self.routes[route] += multiplications
                self.redone[route] += worker.redone[route]

    def route_shares(self) -> list[dict[str, object]]:
        """Returns each route's share of the arithmetic, largest first, and the share of its own that was redone."""
        total, taken = sum(self.routes.values()), sorted(self.routes.items(), key=lambda item: -item[1])
        return [{"route": name, "share": own / total, "redone": self.redone[name] / own} for name, own in taken if own]


class _Stage:
    """Times one block. It is a class because every chunk enters several, and a generator is slower."""

    __slots__ = ("_began", "_clock", "_name", "_outer")

    def __init__(self, clock: Clock, name: Stage) -> None:
        self._clock, self._name = clock, name

    def __enter__(self) -> None:
        self._outer, self._clock.nested = self._clock.nested, 0.0
        self._began = time.perf_counter()

    def __exit__(self, *failure: object) -> None:
        clock, elapsed = self._clock, time.perf_counter() - self._began
        clock.seconds[self._name] += max(elapsed - clock.nested, 0.0)
        clock.nested = self._outer + elapsed


_running: ContextVar[Clock | None] = ContextVar("clock", default=None)
_UNTIMED = nullcontext()


def current() -> Clock | None:
    return _running.get()


def stage(name: Stage) -> AbstractContextManager[None]:
    """Charges a block to a stage of the running job, if one is being timed."""
    clock = _running.get()
    return _UNTIMED if clock is None else _Stage(clock, name)
