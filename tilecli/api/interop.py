"""The arrays that Python callers pass: NumPy's, CuPy's, or whatever NumPy can convert."""

import os
from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np

from tilecli import files, host
from tilecli.backend import registry
from tilecli.backend.protocol import Device
from tilecli.declaration.parameter_types import is_array_type
from tilecli.errors import InputError
from tilecli.views import Shape, View


class _CupyDevice(Protocol):
    """What the cuda backend's devices add to `Device`."""

    def adopt(self, array: Any) -> View:
        """An array as a view, without a copy."""

    def memory_of(self, array: Any) -> Any:
        """The memory of that view."""

    def new_array(self, shape: Shape, numpy_type: "np.dtype[Any]") -> Any:
        """In C order, and uninitialised."""


def is_array(value: object) -> bool:
    kind: type = type(value)
    return is_array_type(kind)


def on_gpu(value: object) -> bool:
    return type(value).__module__ == "cupy"


def owner(array: Any) -> Device:
    """The device that holds a CuPy array."""
    return registry.open_device(registry.devices("cuda")[array.data.device_id])


def arrays_of(gpu: Device | None) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """For a GPU or else the host: how to make an array from a shape and a NumPy type, and how to get its memory."""
    if gpu is None:
        return np.empty, host.memory_of
    maker = cast(_CupyDevice, gpu)
    return maker.new_array, maker.memory_of


def view_of(operand: Any) -> View:
    if type(operand) is np.ndarray:
        return host.from_numpy(operand)
    if on_gpu(operand):
        return cast(_CupyDevice, owner(operand)).adopt(operand)
    if isinstance(operand, str | os.PathLike):
        return files.open_array(os.fspath(operand))
    if isinstance(operand, np.ma.MaskedArray):
        raise InputError("a masked array's mask would be lost", "pass array.filled(value) instead")
    try:
        array = np.asarray(operand)
    except (TypeError, ValueError) as error:
        raise InputError(f"an operand is not an array: {error}", "pass a NumPy or CuPy array") from error
    return host.from_numpy(array)


def _as_bits(array: Any) -> Any:
    """Narrow types as integers: CuPy cannot copy fp8, nor NumPy convert to the types that `np.load` gives."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 2 else array


def to_numpy(array: Any) -> Any:
    """A CuPy array's copy on the host."""
    return _as_bits(array).get().view(array.dtype)


def assign(target: Any, values: Any) -> None:
    """Fills an array from another of the same type and shape, which may be on the GPU if it is not."""
    values = to_numpy(values) if on_gpu(values) and not on_gpu(target) else values
    if target.dtype.isnative:
        target, values = _as_bits(target), _as_bits(values)
    target[...] = values


def clashes(a: View, b: View) -> range:
    """The distances from a's address to b's at which the ranges of addresses that hold their elements meet."""
    (a_start, a_end), (b_start, b_end) = _reach(a), _reach(b)
    return range(a_start - b_end + 1, a_end - b_start)


def overlap(a: View, b: View) -> bool:
    return b.memory.address - a.memory.address in clashes(a, b)


def _reach(view: View) -> tuple[int, int]:
    reaches = [stride * (extent - 1) * view.dtype.size for stride, extent in zip(view.strides, view.shape, strict=True)]
    start = sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + view.dtype.size
