"""A quick way from a Python call's arguments to its program's capture, for a call that repeats an earlier one.

The arrays' contents may differ, and so may the scalars that the program has not pinned.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilecli.api import interop
from tilecli.api.session import ArraySession
from tilecli.backend import slots
from tilecli.backend.arrays import Arrays
from tilecli.compiler.program import Capture
from tilecli.declaration.command import Command
from tilecli.declaration.parameter_types import OPERAND, SCALAR
from tilecli.jobs.requests import Request

# Larger numbers go the long way, which refuses those that f32 or f64 cannot hold.
_LIMITS = dict.fromkeys((float, np.float64, np.float32), 1e38) | dict.fromkeys((int, np.int64, np.int32), 2.0**53)
# What stands for a real number of each type in a fingerprint.
_BLANKS = {kind: object() for kind in _LIMITS}
_MOST_CALLS = 1024
_NAMES = (str, bool, type(None), type, np.dtype)


class Repeat(Protocol):
    """A way to do one kind of call again."""

    def take(self, values: Sequence[Any]) -> Any:
        """Returns the call's result, or None if it must go the long way."""


class _FastCall(NamedTuple):
    """A fast call turns the values of one kind of call into the arguments of a capture."""

    capture: Capture
    # The result's library, and the function that makes a new result.
    arrays: Arrays
    new_array: Callable[[], Any]
    # Which of the call's values are its arrays, each with the function that gives its memory.
    picks: list[tuple[int, Callable[[Any], Any]]]
    scalars: Sequence[complex]
    # The scalars that each call gives anew: their indices, and their places among its values.
    fresh: list[tuple[int, int]]
    # In place, the array to replace; and for each other one, the distances from it at which the two overlap.
    replaced: int | None
    clashes: list[tuple[int, range]]
    # For arrays on the host, what the environment said of the device.
    environment: tuple[str | None, ...] | None

    def take(self, values: Sequence[Any]) -> Any:
        capture, arrays, new_array, picks, scalars, fresh, replaced, clashes, environment = self
        if environment and environment != device_settings():
            return None
        if fresh:
            scalars = list(scalars)
            for index, place in fresh:
                scalars[index] = float(values[place])
        buffers: list[Any] = [scalars]
        for pick, memory_of in picks:
            buffers.append(memory_of(values[pick]))
        if replaced is not None:
            array, own = values[picks[replaced][0]], buffers[1 + replaced]
            overlaps = any([buffers[1 + other].address - own.address in gaps for other, gaps in clashes])  # noqa: C419
            if overlaps or not arrays.is_writable(array):
                return None
            buffers.append(own)
        else:
            buffers.append(arrays.memory_of(array := new_array()))
        entered = None if environment else arrays.enter()
        try:
            if not capture.replay(buffers):
                return None
        finally:
            if entered is not None:
                arrays.leave(entered)
        if replaced is not None:
            arrays.modified(array)
        return array


def device_settings() -> tuple[str | None, ...]:
    return os.environ.get("TILECLI_BACKEND"), os.environ.get("TILECLI_DEVICE")


# All that a call's launches depend on, and its real numbers. The first is None if that is slow to find.
Fingerprint = tuple[Hashable, tuple[Any, ...]]

_calls: dict[Hashable, Repeat] = {}
# A forked child cannot use its parent's GPU.
os.register_at_fork(after_in_child=_calls.clear)


def remembered(key: Fingerprint) -> Repeat | None:
    return _calls.get(key)


def remember(key: Fingerprint, call: Repeat) -> None:
    if len(_calls) >= _MOST_CALLS:
        _calls.clear()
    _calls[key] = call


def result(key: Fingerprint, values: Sequence[Any]) -> Any:
    """Returns the call's result, or None if it must go the long way."""
    call = _calls.get(key) or (_calls.get(_for_any(*key)) if key[1] else None)
    return call.take(values) if call else None


def fingerprint(command: Command, options: Mapping[str, Any], values: Sequence[Any]) -> Fingerprint:
    """Returns the fingerprint of a call, whose `values` are its operands and then its options' values."""
    marks: list[Any] = [command, tuple(options)]
    reals: tuple[Any, ...] = ()
    seen: dict[int, int] = {}
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            marks += value.dtype, value.shape, value.strides, value.flags.aligned, seen.setdefault(id(value), len(seen))
        elif kind in _BLANKS and value and -_LIMITS[kind] < value < _LIMITS[kind]:
            marks.append(_BLANKS[kind])
            reals += (value,)
        elif isinstance(value, _NAMES):
            marks.append(value)
        elif kind in interop.seen and (layout := interop.seen[kind].layout(value)):
            marks += kind, layout, seen.setdefault(id(value), len(seen))
        elif isinstance(value, (float, complex, np.number)) or (kind is int and not value):
            marks.append((value, repr(value)))  # the text tells -0.0 from 0.0
        elif kind is tuple and all([type(each) is int for each in value]):  # noqa: C419  (axes, or a shape)
            marks.append((tuple, value))
        elif kind.__name__ == "dtype" and isinstance(value, Hashable):  # another library's
            marks.append(value)
        else:
            return None, ()
    return tuple(marks), reals


def _for_any(marks: Hashable, reals: Sequence[Any]) -> Hashable:
    """Returns the key of all calls that share this one's program, if that pins none of their numbers."""
    return marks, None, *map(slots.traits, map(float, reals))


def offer(
    key: Fingerprint, command: Command, options: Mapping[str, Any], values: Sequence[Any], session: ArraySession
) -> None:
    """Remembers a call that has run, if its launches have been captured."""
    if key[0] is None or not (repeatable := session.repeatable()):
        return
    request, capture = repeatable
    arrays, replaced = request.arrays, request.replaced
    places = {id(value): place for place, value in enumerate(values) if interop.is_array(value)}
    if places.keys() != set(map(id, session.given)):
        return
    # A 0-d array may also have served as an option's value. In `evaluate`, an array is an operand by any name.
    as_options = [value for name, value in options.items() if name not in command.operands]
    if command.name != "eval" and any(map(interop.is_array, as_options)):
        return
    library = session.home if replaced is None else session.libraries[replaced]
    call = _FastCall(
        capture,
        library.arrays,
        library.arrays.maker(request.root.dtype, request.root.shape),
        picks=[
            (places[id(array)], each.arrays.memory_of)
            for each, array in zip(session.libraries, session.given, strict=True)
        ],
        scalars=request.plan.scalars,
        fresh=[],
        environment=None if library.device else device_settings(),
        replaced=replaced,
        clashes=[
            (other, interop.clashes(arrays[replaced], view))
            for other, view in enumerate(arrays)
            if replaced is not None and other != replaced
        ],
    )
    remember(key, call)
    if request.plan.replays_any_scalars and (fresh := _fresh(command, options, values, request)):
        _calls[_for_any(*key)] = call._replace(fresh=fresh)


def _fresh(
    command: Command, options: Mapping[str, Any], values: Sequence[Any], request: Request
) -> list[tuple[int, int]] | None:
    """Finds each real number among the scalars by its value. None if one is missing, pinned, or there twice."""
    scalars, found = request.plan.scalars, []
    names = [""] * (len(values) - len(options)) + list(options)
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        if not fingerprint(command, {}, [value])[1] or abs(value) == 1:  # 1 and -1 have keys of their own
            continue
        kind = command.parameters[name].type if name in command.parameters else OPERAND
        indices = [index for index, scalar in enumerate(scalars) if scalar == float(value)]
        if not (kind.is_operand or kind is SCALAR) or len(indices) != 1 or indices[0] in request.program.pinned:
            return None
        found.append((indices[0], place))
    return found
