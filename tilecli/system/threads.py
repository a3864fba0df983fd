"""A pool of threads that run one function side by side, and are used again by later jobs."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TypeVar

from tilecli import host
from tilecli.errors import DeviceMemoryError, InputError
from tilecli.system import clock, limits

Item = TypeVar("Item")

# The seconds after which a wait is begun again. An endless one misses a signal that comes just before it, or to another
# thread, as Python handles signals only when the main thread runs.
PATIENCE = 0.1

_Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]

_state = threading.local()
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def core_count() -> int:
    """Returns the count of threads to compute on: `TILECLI_THREADS`, or what the process's limits allow."""
    if chosen := os.environ.get("TILECLI_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise InputError(f"TILECLI_THREADS is `{chosen}`", "set it to a positive whole number, or unset it")
        return int(chosen)
    return min(limits.visible_cores(), limits.most_threads())


def is_worker() -> bool:
    """Tells whether this thread is one of several that `share` runs, and so should not start more."""
    return getattr(_state, "is_worker", False)


def stop_if_abandoned() -> None:
    """Raises if another worker of the same `share` has failed or been interrupted. Long waits call it."""
    if is_worker() and _state.failures:
        raise _AbandonedError


class _AbandonedError(Exception):
    """Ends a worker after another has failed. `share` raises that first failure, so no caller sees this one."""


def share(items: Iterable[Item], worker: Callable[[Iterator[Item]], None], count: int) -> None:
    """Runs `count` workers, this thread among them, which draw from the items until none is left or one fails."""
    if count <= 1 or is_worker():
        worker(iter(items))
        return
    source, lock, failures, job_clock = iter(items), threading.Lock(), list[BaseException](), clock.current()

    def draw() -> Iterator[Item]:
        while not failures:
            with lock:
                try:
                    item = next(source)
                except StopIteration:
                    return
            yield item

    def work() -> None:
        _state.is_worker, _state.failures = True, failures
        try:
            with clock.Clock().running() as own:
                worker(draw())
            if job_clock:
                job_clock.absorb(own, count)
        except BaseException as failure:
            failures.append(failure)
        finally:
            _state.is_worker = False

    finishes: list[threading.Event] = []
    try:
        with contextlib.suppress(RuntimeError):  # at a limit on threads or memory, those that started do it all
            for _ in range(count - 1):
                finishes.append(start(work))
        work()
        for finish in finishes:
            while not finish.wait(PATIENCE):
                pass
    except BaseException as interruption:
        # The others still use the caller's buffers and files, so they stop before it goes on.
        failures.insert(0, interruption)
        for finish in finishes:
            finish.wait()
    if failures:
        raise failures[0]


def start(work: Callable[[], None]) -> threading.Event:
    """Hands work to an idle thread, or else a new one. Raises `RuntimeError` if a limit allows no more threads."""
    try:
        inbox = _idle.pop()
    except IndexError:
        try:  # Python waits forever for a thread that runs out of memory as it starts
            host.require_room("a thread", limits.stack_bytes())
        except DeviceMemoryError as error:
            raise RuntimeError(error.message) from error
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    finish = threading.Event()
    inbox.put((work, finish))
    return finish


def _serve(inbox: _Inbox) -> None:
    while True:
        work, finish = inbox.get()
        work()
        del work  # it holds the job's buffers and files
        _idle.append(inbox)
        finish.set()
