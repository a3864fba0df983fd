"""Runs one function on several threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TypeVar

from tilecli.errors import InputError
from tilecli.system import clock

Item = TypeVar("Item")

# The seconds after which a wait looks up. An endless one misses a signal that comes just before it, or to another
# thread, as Python handles signals only when the main thread runs.
PATIENCE = 0.1

_Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]

_state = threading.local()
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def core_count() -> int:
    """The cores that this process may use, or `TILECLI_THREADS`."""
    if chosen := os.environ.get("TILECLI_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise InputError(f"TILECLI_THREADS is `{chosen}`", "set it to a positive whole number, or unset it")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_team() -> bool:
    """Whether this thread is one of several sharing work, so that it should not start more."""
    return getattr(_state, "in_team", False)


def stop_if_abandoned() -> None:
    """For long waits: raises once another thread of this one's team has failed or been interrupted."""
    if in_team() and _state.failures:
        raise _AbandonedError


class _AbandonedError(Exception):
    """It follows the failure that caused it, so no caller sees it."""


def share(items: Iterable[Item], worker: Callable[[Iterator[Item]], None], count: int) -> None:
    """Runs `count` workers, this thread among them, which draw from the items until none is left or one fails."""
    if count <= 1 or in_team():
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
        _state.in_team, _state.failures = True, failures
        try:
            with clock.Clock().running() as own:
                worker(draw())
            if job_clock:
                job_clock.absorb(own, count)
        except BaseException as failure:
            failures.append(failure)
        finally:
            _state.in_team = False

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
    """Hands work to a waiting thread, which is several times quicker than starting one."""
    try:
        inbox = _idle.pop()
    except IndexError:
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
