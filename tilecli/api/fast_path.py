"""A quick way from a Python call's arguments to its program's capture, for a call that repeats an earlier one.

The arrays' contents may differ, and so may the scalars that the program has not pinned.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilecli import host
from tilecli.api import interop
from tilecli.backend import slots
from tilecli.compiler.program import ALIGNMENT, Capture
from tilecli.declaration.command import Command
from tilecli.declaration.parameter_types import OPERAND, SCALAR
from tilecli.jobs.requests import Request
from tilecli.views import Shape

# Larger numbers go the long way, which refuses those that f32 or f64 cannot hold.
_LIMITS = dict.fromkeys((float, np.float64, np.float32), 1e38) | dict.fromkeys((int, np.int64, np.int32), 2.0**53)
# What stands for a real number of each type in a fingerprint.
_BLANKS = {kind: object() for kind in _LIMITS}
_MOST_CALLS = 1024
_NAMES = (str, bool, type(None), type, np.dtype)


class _FastCall(NamedTuple):
    """A fast call turns the values of one kind of call into the arguments of a capture."""

    capture: Capture
    new_array: Callable[..., Any]
    memory_of: Callable[[Any], Any]
    # Which of the call's values are its arrays.
    picks: list[int]
    scalars: Sequence[complex]
    # The scalars that each call gives anew: their indices, and their places among its values.
    fresh: list[tuple[int, int]]
    shape: Shape
    numpy_type: "np.dtype[Any]"
    # In place, the array to replace; and for each other one, the distances from it at which the two overlap.
    replaced: int | None
    clashes: list[tuple[int, range]]

    def take(self, values: Sequence[Any]) -> Any:
        """Returns the call's result, or None if it must go the long way."""
        capture, new_array, memory_of, picks, scalars, fresh, shape, numpy_type, replaced, clashes = self
        if fresh:
            scalars = list(scalars)
            for index, place in fresh:
                scalars[index] = float(values[place])
        buffers: list[Any] = [scalars]
        for pick in picks:
            buffers.append(memory_of(values[pick]))
        if replaced is not None:
            array, own = values[picks[replaced]], buffers[1 + replaced]
            overlaps = any([buffers[1 + other].address - own.address in gaps for other, gaps in clashes])  # noqa: C419
            if overlaps or not getattr(array.flags, "writeable", True):
                return None
            buffers.append(own)
        else:
            buffers.append(memory_of(array := new_array(shape, numpy_type)))
        return array if capture.replay(buffers) else None


_calls: dict[Hashable, _FastCall] = {}


def result(command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """Returns the call's result, or None if it must go the long way."""
    values = (*operands, *options.values())
    marks, reals = key = _fingerprint(command, options, values)
    call = _calls.get(key) or (_calls.get(_for_any(marks, reals)) if reals else None)
    return call.take(values) if call else None


def _fingerprint(
    command: Command, options: Mapping[str, Any], values: Sequence[Any]
) -> tuple[Hashable, tuple[Any, ...]]:
    """Returns all that a call's launches depend on, and its real numbers; or None if that is slow to find."""
    marks: list[Any] = [command, tuple(options)]
    reals: tuple[Any, ...] = ()
    seen: dict[int, int] = {}
    on_host = True
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            marks += value.dtype, value.shape, value.strides, value.flags.aligned, seen.setdefault(id(value), len(seen))
        elif kind in _BLANKS and value and -_LIMITS[kind] < value < _LIMITS[kind]:
            marks.append(_BLANKS[kind])
            reals += (value,)
        elif isinstance(value, _NAMES):
            marks.append(value)
        elif kind in interop.libraries:
            on_host, (number, address) = False, interop.libraries[kind].locate(value)
            place = kind, number, address % ALIGNMENT
            marks += value.dtype, value.shape, value.strides, place, seen.setdefault(id(value), len(seen))
        elif isinstance(value, (float, complex, np.number)) or (kind is int and not value):
            marks.append((value, repr(value)))  # the text tells -0.0 from 0.0
        else:
            return None, ()
    if on_host:
        marks += os.environ.get("TILECLI_BACKEND"), os.environ.get("TILECLI_DEVICE")
    return tuple(marks), reals


def _for_any(marks: Hashable, reals: Sequence[Any]) -> Hashable:
    """Returns the key of all calls that share this one's program, if that pins none of their numbers."""
    return marks, None, *map(slots.traits, map(float, reals))


def offer(
    command: Command,
    operands: tuple[Any, ...],
    options: Mapping[str, Any],
    given: Sequence[Any],
    request: Request,
    capture: Capture,
) -> None:
    """Remembers a call whose launches have been captured. `given` has its arrays in the request's order."""
    values, arrays, replaced = (*operands, *options.values()), request.arrays, request.replaced
    marks, reals = key = _fingerprint(command, options, values)
    places = {id(value): place for place, value in enumerate(values) if interop.is_array(value)}
    # A 0-d array may also have served as an option's value, and an array with odd strides was copied.
    if marks is None or places.keys() != set(map(id, given)):
        return
    if not all(array.ndim and host.element_layout(array.dtype, array.strides)[1] for array in given):
        return
    new_array, memory_of = interop.makers(given)
    call = _FastCall(
        capture,
        new_array,
        memory_of,
        picks=[places[id(array)] for array in given],
        scalars=request.plan.scalars,
        fresh=[],
        shape=request.root.shape,
        numpy_type=host.numpy_dtype(request.root.dtype),
        replaced=replaced,
        clashes=[
            (other, interop.clashes(arrays[replaced], view))
            for other, view in enumerate(arrays)
            if replaced is not None and other != replaced
        ],
    )
    if len(_calls) >= _MOST_CALLS:
        _calls.clear()
    _calls[key] = call
    if request.plan.replays_any_scalars and (fresh := _fresh(command, options, values, request)):
        _calls[_for_any(marks, reals)] = call._replace(fresh=fresh)


def _fresh(
    command: Command, options: Mapping[str, Any], values: Sequence[Any], request: Request
) -> list[tuple[int, int]] | None:
    """Finds each real number among the scalars by its value. None if one is missing, pinned, or there twice."""
    scalars, found = request.plan.scalars, []
    names = [""] * (len(values) - len(options)) + list(options)
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        if not _fingerprint(command, {}, [value])[1] or abs(value) == 1:  # 1 and -1 have keys of their own
            continue
        kind = command.parameters[name].type if name in command.parameters else OPERAND
        indices = [index for index, scalar in enumerate(scalars) if scalar == float(value)]
        if not (kind.is_operand or kind is SCALAR) or len(indices) != 1 or indices[0] in request.program.pinned:
            return None
        found.append((indices[0], place))
    return found
