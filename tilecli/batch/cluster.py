"""Runs a batch on Dask, which places the jobs, moves `$name` results, and redoes what a dead worker had.

Dask recomputes any task whose result is lost while others still depend on it. So only results in memory are its
dependencies. A job that follows another through a file is submitted once that one's record is here.
"""

import graphlib
import heapq
import operator
import os
import queue
import shutil
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from distributed import KilledWorker

import tilecli
from tilecli.batch import connecting, workers
from tilecli.batch.running import Tally, Task
from tilecli.batch.state import State
from tilecli.batch.steps import Step
from tilecli.errors import DeviceError, InputError, TileError
from tilecli.records import InterruptionError, Outcome, Record

# Enough that no worker waits for its next job; no more, as a failure or Ctrl-C cannot call them all back.
_JOBS_FOR_A_THREAD = 4
# Dask moves a result in one piece, so larger ones go by the shared file system.
_LARGEST_MOVED = 256 << 20
_POLL_SECONDS = 1.0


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
        self._results: dict[Step, Any] = {}
        self._running: dict[Step, Any] = {}
        self._finished = queue.SimpleQueue[Step]()
        self._gates = OrderedDict.fromkeys(step for step in tally.due if not (step.result or tally.keeps_going))
        due = set(tally.due)
        self._order = graphlib.TopologicalSorter({s: due.intersection((*s.sources, *s.after)) for s in tally.due})
        self._order.prepare()

    def to_the_end(self) -> None:
        ready: list[tuple[int, Step]] = []
        threads = connecting.thread_count(self._client)
        while self._order.is_active():
            for step in self._order.get_ready():
                heapq.heappush(ready, (step.index, step))
            if ready and len(self._running) < _JOBS_FOR_A_THREAD * threads and not self._is_gated(ready[0][1]):
                _, step = heapq.heappop(ready)
                (self._submit if self._tally.may_start(step) else self._retire)(step)
                continue
            try:
                step = self._finished.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                threads = connecting.thread_count(self._client)
                continue
            self._tally.note(step, self._outcome(step))
            self._retire(step)
            if self._tally.count_finished % 100 == 0:  # workers may have joined
                threads = connecting.thread_count(self._client)

    def _is_gated(self, step: Step) -> bool:
        """As in one process, no file is written past a comparison that may yet fail and stop the batch."""
        return bool(step.output and self._gates) and next(iter(self._gates)).index < step.index

    def abandon(self, error: TileError) -> None:
        for step in self._running:
            self._tally.note(step, Outcome([Record(step.job.command, step.job.name).fail(error)]))

    def _task(self, step: Step) -> Task:
        """With nothing left to this process's folder or environment."""
        task = self._tally.task(step, keeps_result=self._uses[step] > 0 and step not in self._passed)
        passed = {name: self._passed[link.source] for name, link in step.links.items() if link.source in self._passed}
        arguments = dict(step.job.arguments) | ({"output": self._passed[step]} if step in self._passed else {})
        job = step.job._replace(arguments=arguments, folder=os.path.join(os.getcwd(), step.job.folder))
        return task._replace(job=job, spellings=task.spellings | passed)

    def _submit(self, step: Step) -> None:
        task, key = self._task(step), f"{step.job.command}-{self._run_name}-{step.index}"
        held = {name: self._results[link.source] for name, link in step.links.items() if link.source in self._results}
        order = workers.Order(tilecli.__version__, task, list(held), self._is_local)
        future = self._client.submit(workers.perform, order, *held.values(), key=key)
        if task.keeps_result:  # the record is fetched apart from it
            self._results[step] = future
            future = self._client.submit(operator.itemgetter(0), future, key=f"record-{key}", priority=1)
        self._running[step] = future
        future.add_done_callback(lambda _: self._finished.put(step))

    def _outcome(self, step: Step) -> Outcome:
        future = self._running[step]
        while True:
            try:
                found = future.result(timeout=connecting.patience())
                return found if isinstance(found, Outcome) else found[0]
            except TimeoutError:
                connecting.thread_count(self._client)  # if the scheduler lives, it is having a lost result made again
                continue
            except (OSError, CancelledError) as failure:
                raise _lost(failure) from None
            except KilledWorker as death:
                message = f"{death.allowed_failures + 1} workers in turn died while they had it"
                error = DeviceError(message, "they may be out of memory: set --memory, or use fewer workers")
            except Exception as failure:
                error = DeviceError(
                    f"Dask could not run it: {failure!r}", "install the same tilecli and Dask everywhere"
                )
            return Outcome([Record(step.job.command, step.job.name).fail(error)])

    def _retire(self, step: Step) -> None:
        self._order.done(step)
        self._running.pop(step, None)
        self._gates.pop(step, None)
        for source in step.sources:
            self._uses[source] -= 1
            if not self._uses[source]:
                self._results.pop(source, None)


def _passes_by_file(step: Step) -> bool:
    """Whether a result is too large to move, or could not be made again because a later job replaces its input."""
    if step.output or not (step.is_used and step.result):
        return False
    return step.result.nbytes > _LARGEST_MOVED or any(len(file.writers) > version for file, version in step.reads)
