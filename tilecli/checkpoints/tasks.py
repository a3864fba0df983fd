"""Runs the pieces of work on a checkpoint under one progress bar, the small ones side by side."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tilecli.system import threads

# Told the share of some work that is done.
Progress = Callable[[float], None]

# A larger task has enough chunks to keep the threads busy by itself.
_LARGEST_SHARED = 32 << 20
# More threads would only queue for the GIL, and each has its own buffers.
_MOST_THREADS = 8


class Task(NamedTuple):
    """Some work, which reports its own progress, and the bytes that it counts for."""

    nbytes: int
    run: Callable[[Progress], None]


class Scheduler:
    """Runs tasks whose bytes add up to `total`. Unless they may run `side_by_side`, each has all the threads."""

    def __init__(self, total: int, progress: Progress | None, *, side_by_side: bool = True) -> None:
        self._total, self._progress, self._done = max(total, 1), progress, 0.0
        self._threads = min(threads.core_count(), _MOST_THREADS) if side_by_side else 1
        self._lock = threading.Lock()

    def run(self, tasks: Iterable[Task]) -> None:
        large: list[Task] = []

        def small() -> Iterator[Task]:
            for task in tasks:
                if task.nbytes > _LARGEST_SHARED:
                    large.append(task)
                else:
                    yield task

        threads.share(small(), self._run_each, self._threads)
        self._run_each(iter(large))

    def _run_each(self, tasks: Iterator[Task]) -> None:
        for task in tasks:
            self._run(task)

    def _run(self, task: Task) -> None:
        reached = 0.0

        def advance(share: float) -> None:
            nonlocal reached
            with self._lock:
                if self._progress and share > reached:  # a task of several passes begins again at 0
                    self._done, reached = self._done + (share - reached) * task.nbytes, share
                    self._progress(min(self._done / self._total, 1.0))

        task.run(advance)
        advance(1.0)
