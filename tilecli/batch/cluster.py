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
from tilecli.batch.running import RunLog, WorkItem
from tilecli.batch.state import State
from tilecli.batch.tasks import Task
from tilecli.errors import DeviceError, InputError, TileError
from tilecli.reports.records import InterruptionError, Outcome, Record

# Enough that no worker waits for its next job; no more, as a failure or Ctrl-C cannot call them all back.
_TASKS_FOR_A_THREAD = 3
_LARGEST_BUNDLE, _WORK_IN_A_BUNDLE = 64, 64 << 20
# Dask moves a result in one piece, so larger ones go by the shared file system.
_LARGEST_MOVED = 256 << 20
_POLL_SECONDS = 1.0

Bundle = tuple[Task, ...]


def run_there(log: RunLog, state: State, count: int | None, address: str | None, say: Callable[[str], None]) -> None:
    """Runs the jobs on `count` new local workers, or on the scheduler at `address`."""
    for task in log.due:
        if task.streams:
            raise InputError("a worker cannot read this process's pipe", "save it to a file first", task.place)
        if task.job.arguments.get("print"):
            hint = "give it an output, or take a 0-d result from `details.value` in --json"
            raise InputError("a worker cannot print to this process's standard output", hint, task.place)
    say("connecting to the scheduler" if address else "starting the workers")
    passing = os.path.join(state.folder, f"passing-{os.urandom(8).hex()}")
    try:
        with connecting.connected(count, address) as client:
            run = _Run(client, log, passing, is_local=not address)
            try:
                connecting.thread_count(client)
                connecting.check_workers(client, log.due)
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
    """Submits each task once those that it waits for have finished, and logs the outcomes."""

    def __init__(self, client: Any, log: RunLog, passing: str, *, is_local: bool) -> None:
        self._client, self._log, self._is_local = client, log, is_local
        self._run_name = os.path.basename(passing).removeprefix("passing-")
        self._passed = {s: os.path.join(passing, f"{s.index}.npy") for s in log.due if _passes_by_file(s)}
        self._uses = Counter(producer for task in log.due for producer in task.producers if not producer.output)
        self._gates = OrderedDict.fromkeys(task for task in log.due if not (task.result or log.keeps_going))
        # The futures of results in memory, and of the records of each bundle of jobs that is under way.
        self._results: dict[Task, Any] = {}
        self._running: dict[Bundle, Any] = {}
        self._finished = queue.SimpleQueue[Bundle]()
        self._ready: list[tuple[int, Task]] = []
        due = set(log.due)
        self._order = graphlib.TopologicalSorter({s: due.intersection(s.prerequisites) for s in log.due})
        self._order.prepare()

    def to_the_end(self) -> None:
        room, counted = 0, -math.inf
        while self._order.is_active():
            if time.monotonic() - counted >= _POLL_SECONDS:  # workers come and go
                room, counted = _TASKS_FOR_A_THREAD * connecting.thread_count(self._client), time.monotonic()
            for task in self._order.get_ready():
                heapq.heappush(self._ready, (task.index, task))
            if len(self._running) < room and self._next():
                self._submit(self._bundle(min(len(self._ready) // room + 1, _LARGEST_BUNDLE)))
                continue
            with suppress(queue.Empty):
                bundle = self._finished.get(timeout=_POLL_SECONDS)
                for task, outcome in zip(bundle, self._outcomes(bundle), strict=True):
                    self._log.note(task, outcome)
                    self._retire(task)

    def abandon(self, error: TileError) -> None:
        for task in itertools.chain(*self._running):
            self._log.note(task, _failed(task, error))

    def _next(self) -> Task | None:
        """Picks the next task. As in one process, no file is written past a comparison that may yet fail."""
        task = self._ready[0][1] if self._ready else None
        is_gated = task and task.has_output and self._gates and next(iter(self._gates)).index < task.index
        return None if is_gated else task

    def _bundle(self, most: int) -> Bundle:
        """Returns the next job that may start, or several small ones, as a Dask task costs as much as ten of those."""
        tasks, work = list[Task](), 0.0
        while len(tasks) < most and (task := self._next()):
            is_alone = not task.result or self._keeps_result(task) or any(s in self._results for s in task.producers)
            work += math.inf if is_alone else task.work
            if tasks and work > _WORK_IN_A_BUNDLE:
                break
            heapq.heappop(self._ready)
            (tasks.append if self._log.may_start(task) else self._retire)(task)
        return tuple(tasks)

    def _keeps_result(self, task: Task) -> bool:
        return self._uses[task] > 0 and task not in self._passed

    def _work_item(self, task: Task) -> WorkItem:
        """Returns the task as a worker gets it, with paths that do not depend on this process's current folder."""
        item = self._log.work_item(task, keeps_result=self._keeps_result(task))
        passed = {
            name: self._passed[link.producer] for name, link in task.links.items() if link.producer in self._passed
        }
        arguments = dict(task.job.arguments) | ({"output": self._passed[task]} if task in self._passed else {})
        job = task.job._replace(arguments=arguments, folder=os.path.join(os.getcwd(), task.job.folder))
        return item._replace(job=job, spellings=item.spellings | passed)

    def _submit(self, bundle: Bundle) -> None:
        if not bundle:
            return
        first, key = bundle[0], f"{bundle[0].job.command}-{self._run_name}-{bundle[0].index}"
        held = {
            name: self._results[link.producer] for name, link in first.links.items() if link.producer in self._results
        }
        submission = workers.Submission(
            tilecli.__version__, list(map(self._work_item, bundle)), list(held), self._is_local
        )
        future = self._client.submit(workers.perform, submission, *held.values(), key=key)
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
                outcomes = [_failed(task, _task_error(failure)) for task in bundle]
            del self._running[bundle]
            return outcomes

    def _retire(self, task: Task) -> None:
        self._order.done(task)
        self._gates.pop(task, None)
        for producer in task.producers:
            self._uses[producer] -= 1
            if not self._uses[producer]:
                self._results.pop(producer, None)


def _failed(task: Task, error: TileError) -> Outcome:
    return Outcome([Record(task.job.command, task.job.name).fail(error)])


def _task_error(failure: Exception) -> DeviceError:
    if isinstance(failure, KilledWorker):
        message = f"{failure.allowed_failures + 1} workers in turn died while they had it"
        return DeviceError(message, "they may be out of memory: set --memory, or use fewer workers")
    return DeviceError(f"Dask could not run it: {failure!r}", "install the same tilecli and Dask everywhere")


def _passes_by_file(task: Task) -> bool:
    """Tells whether a result is too large to move, or cannot be made again as a later job replaces its input."""
    if task.output or not (task.is_used and task.result):
        return False
    return task.result.nbytes > _LARGEST_MOVED or any(len(file.writers) > version for file, version in task.reads)
