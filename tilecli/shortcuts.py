"""A Python call that repeats an earlier one, but for its arrays' contents, goes straight to that one's tape."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilecli import foreign, host
from tilecli.backend.protocol import Device
from tilecli.planning import replays
from tilecli.requests import Request
from tilecli.views import Shape, View
from tilecli_kernels.dtypes import DType

_NUMBERS = (float, complex, np.number)
_NAMES = (str, type(None), type, DType, np.dtype)


def fingerprint(name: str, keywords: Sequence[str], values: Sequence[Any]) -> Hashable | None:
    """All that a call's launches depend on; None where that takes more than a glance."""
    marks: list[Hashable] = [name, keywords]
    seen: dict[int, int] = {}
    on_host = True
    for value in values:
        if type(value) is np.ndarray:
            marks.append((value.dtype, value.shape, value.strides, seen.setdefault(id(value), len(seen))))
        elif isinstance(value, _NAMES):
            marks.append(value)
        elif foreign.on_gpu(value):
            on_host, data = False, value.data
            place = data.device_id, data.ptr % replays.ALIGNMENT, seen.setdefault(id(value), len(seen))
            marks.append((value.dtype, value.shape, value.strides, place))
        elif isinstance(value, int):
            marks.append((value, type(value) is bool))
        elif isinstance(value, _NUMBERS):
            marks.append((value, repr(value)))  # the text tells -0.0 from 0.0
        else:
            return None
    if on_host:
        marks += os.environ.get("TILECLI_BACKEND"), os.environ.get("TILECLI_DEVICE")
    return tuple(marks)


class Shortcut(NamedTuple):
    recording: replays.Recording
    # The GPU that holds the arrays, if one does.
    gpu: Device | None
    # Which of the call's values are its arrays.
    picks: list[int]
    dtype: DType
    shape: Shape
    strides: Shape
    nbytes: int

    def take(self, values: Sequence[Any]) -> Any:
        """The call's result, or None if it must go the long way."""
        recording, gpu, picks, dtype, shape, strides, nbytes = self
        if gpu:
            buffers = [*[gpu.adopt(values[pick]).memory for pick in picks], gpu.allocate(nbytes)]
            return gpu.export(View(buffers[-1], dtype, shape, strides)) if recording.replay(buffers) else None
        result = np.empty(shape, host.numpy_dtype(dtype))
        buffers = [*[host.memory_of(values[pick]) for pick in picks], host.memory_of(result)]
        return result if recording.replay(buffers) else None


def offer(
    key: Hashable, values: Sequence[Any], given: Sequence[Any], request: Request, recording: replays.Recording
) -> None:
    """After a call that gave a new array. `given` has its arrays in the request's order."""
    picks = {id(value): index for index, value in enumerate(values) if foreign.is_array(value)}
    # A 0-d array may also have served as an option's value, and an array with odd strides was copied.
    is_plain = all(array.ndim and host.element_layout(array.dtype, array.strides)[1] for array in given)
    if is_plain and picks.keys() == set(map(id, given)):
        gpu = foreign.owner(given[0]) if any(map(foreign.on_gpu, given)) else None
        result = View.dense(None, request.root.dtype, request.root.shape)
        layout = result.dtype, result.shape, result.strides, result.nbytes
        replays.remember(key, Shortcut(recording, gpu, [picks[id(array)] for array in given], *layout))
