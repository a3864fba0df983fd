"""Runs a batch on Dask, which places the jobs, moves `$name` results, and redoes what a dead worker had.

Dask recomputes any task whose result is lost while others still depend on it. So only results in memory are its
dependencies. A job that follows another through a file is submitted once that one's record is here.
"""

import graphlib
import heapq
import itertools
import math
import os
import queue
import shutil
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from distributed import KilledWorker

import tilecli
from tilecli.batch import connecting, workers
from tilecli.batch.running import Tally, Task
from tilecli.batch.state import State
from tilecli.batch.steps import Step
from tilecli.errors import DeviceError, InputError, TileError
from tilecli.reports.records import InterruptionError, Outcome, Record

# Enough that no worker waits for its next job; no more, as a failure or Ctrl-C cannot call them all back.
_TASKS_FOR_A_THREAD = 3
_LARGEST_BUNDLE, _WORK_IN_A_BUNDLE = 64, 64 << 20
# Dask moves a result in one piece, so larger ones go by the shared file system.
_LARGEST_MOVED = 256 << 20
_POLL_SECONDS = 1.0

Bundle = tuple[Step, ...]


def run_there(tally: Tally, state: State, count: int | None, address: str | None, say: Callable[[str], None]) -> None:
    for step in tally.due:
        if step.streams:
            raise InputError("a worker cannot read this process's pipe", "save it to a file first", step.place)
    say("connecting to the scheduler" if address else "starting the workers")
    passing = os.path.join(state.folder, f"passing-{os.urandom(8).hex()}")
    try:
        with connecting.connected(count, address) as client:
            run = _Run(client, tally, passing, is_local=not address)
            try:
                connecting.thread_count(client)
                connecting.check_workers(client, tally.due)
                run.to_the_end()
            except OSError as error:
                raise _lost(error) from None
            except KeyboardInterrupt:
                run.abandon(InterruptionError("interrupted"))
                raise
    finally:
        shutil.rmtree(passing, ignore_errors=True)


def _lost(cause: BaseException) -> DeviceError:
    how = "stopped answering" if isinstance(cause, TimeoutError) else "went away, or cancelled the jobs"
    return DeviceError(f"the scheduler {how}", "see that it runs, and go on with --resume")


class _Run:
    def __init__(self, client: Any, tally: Tally, passing: str, *, is_local: bool) -> None:
        self._client, self._tally, self._is_local = client, tally, is_local
        self._run_name = os.path.basename(passing).removeprefix("passing-")
        self._passed = {s: os.path.join(passing, f"{s.index}.npy") for s in tally.due if _passes_by_file(s)}
        self._uses = Counter(source for step in tally.due for source in step.sources if not source.output)
        self._gates = OrderedDict.fromkeys(step for step in tally.due if not (step.result or tally.keeps_going))
        # The futures of results in memory, and of the records of each bundle of jobs that is under way.
        self._results: dict[Step, Any] = {}
        self._running: dict[Bundle, Any] = {}
        self._finished = queue.SimpleQueue[Bundle]()
        self._ready: list[tuple[int, Step]] = []
        due = set(tally.due)
        self._order = graphlib.TopologicalSorter({s: due.intersection((*s.sources, *s.after)) for s in tally.due})
        self._order.prepare()

    def to_the_end(self) -> None:
        room, counted = 0, -math.inf
        while self._order.is_active():
            if time.monotonic() - counted >= _POLL_SECONDS:  # workers come and go
                room, counted = _TASKS_FOR_A_THREAD * connecting.thread_count(self._client), time.monotonic()
            for step in self._order.get_ready():
                heapq.heappush(self._ready, (step.index, step))
            if len(self._running) < room and self._next():
                self._submit(self._bundle(min(len(self._ready) // room + 1, _LARGEST_BUNDLE)))
                continue
            with suppress(queue.Empty):
                bundle = self._finished.get(timeout=_POLL_SECONDS)
                for step, outcome in zip(bundle, self._outcomes(bundle), strict=True):
                    self._tally.note(step, outcome)
                    self._retire(step)

    def abandon(self, error: TileError) -> None:
        for step in itertools.chain(*self._running):
            self._tally.note(step, _failed(step, error))

    def _next(self) -> Step | None:
        """As in one process, no file is written past a comparison that may yet fail and stop the batch."""
        step = self._ready[0][1] if self._ready else None
        is_gated = step and step.output and self._gates and next(iter(self._gates)).index < step.index
        return None if is_gated else step

    def _bundle(self, most: int) -> Bundle:
        """The next jobs that may start: one, or several small ones, as a Dask task costs as much as ten of those."""
        steps, work = list[Step](), 0.0
        while len(steps) < most and (step := self._next()):
            is_alone = not step.result or self._keeps_result(step) or any(s in self._results for s in step.sources)
            work += math.inf if is_alone else step.work
            if steps and work > _WORK_IN_A_BUNDLE:
                break
            heapq.heappop(self._ready)
            (steps.append if self._tally.may_start(step) else self._retire)(step)
        return tuple(steps)

    def _keeps_result(self, step: Step) -> bool:
        return self._uses[step] > 0 and step not in self._passed

    def _task(self, step: Step) -> Task:
        """With nothing left to this process's folder."""
        task = self._tally.task(step, keeps_result=self._keeps_result(step))
        passed = {name: self._passed[link.source] for name, link in step.links.items() if link.source in self._passed}
        arguments = dict(step.job.arguments) | ({"output": self._passed[step]} if step in self._passed else {})
        job = step.job._replace(arguments=arguments, folder=os.path.join(os.getcwd(), step.job.folder))
        return task._replace(job=job, spellings=task.spellings | passed)

    def _submit(self, bundle: Bundle) -> None:
        if not bundle:
            return
        first, key = bundle[0], f"{bundle[0].job.command}-{self._run_name}-{bundle[0].index}"
        held = {name: self._results[link.source] for name, link in first.links.items() if link.source in self._results}
        order = workers.Order(tilecli.__version__, list(map(self._task, bundle)), list(held), self._is_local)
        future = self._client.submit(workers.perform, order, *held.values(), key=key)
        if self._keeps_result(first):  # its record is fetched apart from it
            self._results[first] = future
            future = self._client.submit(workers.without_result, future, key=f"record-{key}", priority=1)
        self._running[bundle] = future
        future.add_done_callback(lambda _: self._finished.put(bundle))

    def _outcomes(self, bundle: Bundle) -> list[Outcome]:
        while True:
            try:
                outcomes: list[Outcome] = self._running[bundle].result(timeout=connecting.patience()).outcomes
            except TimeoutError:
                connecting.thread_count(self._client)  # if the scheduler lives, it is having a lost result made again
                continue
            except (OSError, CancelledError) as failure:
                raise _lost(failure) from None
            except Exception as failure:
                outcomes = [_failed(step, _task_error(failure)) for step in bundle]
            del self._running[bundle]
            return outcomes

    def _retire(self, step: Step) -> None:
        self._order.done(step)
        self._gates.pop(step, None)
        for source in step.sources:
            self._uses[source] -= 1
            if not self._uses[source]:
                self._results.pop(source, None)


def _failed(step: Step, error: TileError) -> Outcome:
    return Outcome([Record(step.job.command, step.job.name).fail(error)])


def _task_error(failure: Exception) -> DeviceError:
    if isinstance(failure, KilledWorker):
        message = f"{failure.allowed_failures + 1} workers in turn died while they had it"
        return DeviceError(message, "they may be out of memory: set --memory, or use fewer workers")
    return DeviceError(f"Dask could not run it: {failure!r}", "install the same tilecli and Dask everywhere")


def _passes_by_file(step: Step) -> bool:
    """Whether a result is too large to move, or could not be made again because a later job replaces its input."""
    if step.output or not (step.is_used and step.result):
        return False
    return step.result.nbytes > _LARGEST_MOVED or any(len(file.writers) > version for file, version in step.reads)
