"""Captures a job's launches on a tape, so that the same job on other buffers needs no planning.

A device that `replays` does all that it does through `perform` and `produce`, and calls `spoil`, which aborts the
capture, for anything else.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tilecli.backend.slots import unfilled as unfilled
from tilecli.errors import DeviceMemoryError

Result = TypeVar("Result")

# A replay holds this much of its temporaries to its end. It frees further ones where the recorded run did.
_MOST_HELD_BYTES = 256 << 20
_NEW_BUFFER, _FREED = object(), object()


class _Entry(NamedTuple):
    action: Callable[..., object]
    slots: list[int]
    # What it returned; a replay that gets anything else has taken a wrong turn.
    outcome: object


class Tape(NamedTuple):
    """A list of captured calls. Slots count the given buffers and then the new ones; negative ones are `persistent`."""

    entries: list[_Entry]
    # Buffers that outlive the job, such as tables.
    persistent: list[Any]

    def replay(self, given: Sequence[Any]) -> bool:
        """Repeats the work on buffers laid out and aligned as before. After False, the job must run as usual."""
        buffers, count = [*given, *self.persistent], len(given)
        try:
            for action, slots, outcome in self.entries:
                if outcome is _FREED:
                    buffers[slots[0]] = result = None
                    continue
                result = action(*[buffers[slot] for slot in slots])
                if outcome is _NEW_BUFFER:
                    buffers.insert(count, result)
                    count += 1
                elif result != outcome:
                    return False
        except DeviceMemoryError:
            return False
        return True


class _Recorder:
    def __init__(self, given: Sequence[Any]) -> None:
        self.tape = Tape([], [])
        # For each slot, its buffer or a weak reference to it, so that no other buffer is taken for it.
        self.buffers, self._produced = list(given), 0
        self._slots = {id(buffer): slot for slot, buffer in enumerate(given)}
        # The place of a read that moves down to the next wait. In place, flags guard the input, so none does.
        self._postponed: int | None = None
        self._is_in_place = len(self._slots) < len(given)

    def postpone_reading(self, flags: Any) -> None:
        entries = self.tape.entries
        if entries and entries[-1].slots == [self._slots.get(id(flags))] and not self._is_in_place:
            self._postponed = len(entries) - 1

    def note(self, action: Callable[..., object], buffers: Sequence[Any], outcome: object) -> None:
        for buffer in buffers:
            if id(buffer) not in self._slots:
                self.tape.persistent.insert(0, buffer)
                self._slots[id(buffer)] = -len(self.tape.persistent)
        entries = self.tape.entries
        if outcome is not None and self._postponed is not None:
            entries.append(entries.pop(self._postponed))
            self._postponed = None
        entries.append(_Entry(action, [self._slots[id(buffer)] for buffer in buffers], outcome))

    def note_new(self, action: Callable[[], object], buffer: Any) -> None:
        slot = self._slots[id(buffer)] = len(self.buffers)
        self.tape.entries.append(_Entry(action, [], _NEW_BUFFER))
        self._produced += buffer.nbytes
        if self._produced <= _MOST_HELD_BYTES:
            self.buffers.append(buffer)
        elif hasattr(buffer, "__weakref__"):
            self.buffers.append(weakref.ref(buffer, partial(self._note_freed, id(buffer), slot)))
        else:
            spoil()

    def _note_freed(self, identity: int, slot: int, reference: object) -> None:
        self._slots.pop(identity, None)
        self._postponed = None
        self.tape.entries.append(_Entry(object, [slot], _FREED))


class _State(threading.local):
    recorder: _Recorder | None = None


_state = _State()


def record(given: Sequence[Any], work: Callable[[], object]) -> Tape | None:
    """Runs `work` and returns its tape, or None if it was aborted. Work that reads flags must not change its inputs."""
    recorder = _state.recorder = _Recorder(given)
    try:
        work()
        return _state.recorder.tape if _state.recorder else None
    finally:
        spoil()
        recorder.buffers.clear()


def postpone_reading(flags: Any) -> None:
    """Lets a replay check the flags that were just read at its next wait, if it has one, and keep the device busy.

    Nothing may write these flags again. A replay that they fail has then done some work in vain.
    """
    if _state.recorder:
        _state.recorder.postpone_reading(flags)


def is_recording() -> bool:
    return _state.recorder is not None


def spoil() -> None:
    """Aborts this thread's capture, if there is one."""
    _state.recorder = None


def perform(action: Callable[..., Result], *buffers: Any) -> Result:
    """Calls and captures `action(*buffers)`, which may use no other buffer of the job, as one entry."""
    recorder = _state.recorder
    if recorder is None:
        return action(*buffers)
    spoil()
    outcome = action(*buffers)
    _state.recorder = recorder
    recorder.note(action, buffers, outcome)
    return outcome


def produce(action: Callable[[], Result]) -> Result:
    """Calls and captures an action that returns a new buffer, which has `nbytes`."""
    recorder = _state.recorder
    if recorder is None:
        return action()
    spoil()
    buffer = action()
    _state.recorder = recorder
    recorder.note_new(action, buffer)
    return buffer
