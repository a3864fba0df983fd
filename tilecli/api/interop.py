"""The arrays that Python callers pass: NumPy's, device arrays that a backend takes, or what NumPy can convert."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilecli import files, host
from tilecli.backend import registry
from tilecli.backend.protocol import Device, DeviceArrays
from tilecli.declaration.parameter_types import is_array_type
from tilecli.errors import InputError, TileError
from tilecli.views import View

# DLPack's device types for plain and pinned host memory.
_DLPACK_HOST = (1, 3, 11)


class _Library(NamedTuple):
    backend: str
    locate: Callable[[Any], tuple[int, int]]


# The types of device array that have been seen, each with the backend that takes it.
libraries: dict[type, _Library] = {}


def is_array(value: object) -> bool:
    kind: type = type(value)
    return is_array_type(kind)


def on_gpu(value: Any) -> bool:
    """Tells whether a value is a device array that a backend takes."""
    return type(value) in libraries or (type(value) is not np.ndarray and _find_library(value, []))


def owner(array: Any) -> Device:
    """Returns the device that holds an array for which `on_gpu` holds."""
    backend, locate = libraries[type(array)]
    return registry.open_device(registry.devices(backend)[locate(array)[0]])


def _find_library(array: Any, failures: list[TileError]) -> bool:
    """Asks each backend's GPU with the array's DLPack device number whether it takes such arrays."""
    try:
        device_type, number = array.__dlpack_device__()
    except (AttributeError, BufferError, TypeError, ValueError):
        return False
    for name in () if device_type in _DLPACK_HOST else registry.plugins():
        try:
            for info in registry.devices(name)[number : number + 1]:
                if info.is_gpu and (arrays := registry.open_device(info).arrays_like(array)):
                    libraries[type(array)] = _Library(name, arrays.locate)
                    return True
        except TileError as failure:
            failures.append(failure)
    return False


def _arrays_like(array: Any) -> DeviceArrays:
    arrays = on_gpu(array) and owner(array).arrays_like(array)
    assert arrays
    return arrays


def makers(operands: Sequence[Any]) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """Returns the functions that make a result beside these operands, and that give an array's memory."""
    for array in filter(on_gpu, operands):
        arrays = _arrays_like(array)
        return arrays.empty, arrays.memory_of
    return np.empty, host.memory_of


def view_of(operand: Any) -> View:
    if type(operand) is np.ndarray:
        return host.from_numpy(operand)
    if on_gpu(operand):
        return _arrays_like(operand).view_of(operand)
    if isinstance(operand, str | os.PathLike):
        return files.open_array(os.fspath(operand))
    if isinstance(operand, np.ma.MaskedArray):
        raise InputError("a masked array's mask would be lost", "pass array.filled(value) instead")
    try:
        array = np.asarray(operand)
    except (TypeError, ValueError) as error:
        _find_library(operand, failures := list[TileError]())
        reasons = "; ".join(map(str, [error, *failures]))
        raise InputError(f"an operand is not an array: {reasons}", "pass an array, or a file's path") from error
    return host.from_numpy(array)


def _as_bits(array: Any) -> Any:
    """Views a narrow type as integers, as array libraries cannot all copy or convert such types."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 2 else array


def to_numpy(array: Any) -> Any:
    """Returns a device array's copy on the host."""
    return _arrays_like(array).to_numpy(_as_bits(array)).view(array.dtype)


def assign(target: Any, values: Any) -> None:
    """Fills an array from another of the same type and shape, which may be on the GPU if it is not."""
    values = to_numpy(values) if on_gpu(values) and not on_gpu(target) else values
    if target.dtype.isnative:
        target, values = _as_bits(target), _as_bits(values)
    target[...] = values


def clashes(a: View, b: View) -> range:
    """Returns the distances from a's address to b's at which the memory that the two views span overlaps."""
    (a_start, a_end), (b_start, b_end) = _reach(a), _reach(b)
    return range(a_start - b_end + 1, a_end - b_start)


def overlap(a: View, b: View) -> bool:
    return b.memory.address - a.memory.address in clashes(a, b)


def _reach(view: View) -> tuple[int, int]:
    reaches = [stride * (extent - 1) * view.dtype.size for stride, extent in zip(view.strides, view.shape, strict=True)]
    start = sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + view.dtype.size
