"""Finds the library and the device of each array that a Python caller passes."""

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilecli import files, host
from tilecli.backend import dlpack, registry
from tilecli.backend.arrays import Arrays, DlpackArrays, TorchArrays, is_tensor
from tilecli.backend.protocol import Device
from tilecli.declaration.parameter_types import is_array_type, rounded_whole
from tilecli.errors import InputError, TileError
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_BITS = {1: dtypes.U8, 2: dtypes.U16}


def _exact_array(given: Any) -> Any:
    """NumPy makes floats of a list that has no one integer type, which may round its whole numbers."""
    array = np.asarray(given)
    if isinstance(given, list | tuple) and array.dtype.kind in "fc" and (is_large := abs(array) >= 2**53).any():
        for each in np.asarray(given, object)[is_large]:
            if isinstance(each, int | np.integer) and rounded_whole(int(each)):
                raise InputError(f"a list holds {each}, which f64 would round", "pass an array of the type you mean")
    return array


class NumpyArrays(Arrays):
    """NumPy's arrays, and every operand that no other library claims: paths, lists and what NumPy can convert."""

    memory_of = staticmethod(host.memory_of)

    def view_of(self, array: Any) -> View:
        if type(array) is np.ndarray:
            return host.from_numpy(array)
        if isinstance(array, str | os.PathLike):
            return files.open_array(os.fspath(array))
        if isinstance(array, np.ma.MaskedArray):
            raise InputError("a masked array's mask would be lost", "pass array.filled(value) instead")
        try:
            return host.from_numpy(_exact_array(array))
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            if place := _dlpack_place(array):
                _on_device(array, place[1], failures := list[TileError]())
                reasons = "; ".join(
                    [f"no backend takes arrays on {getattr(array, 'device', place)}", *map(str, failures)]
                )
                raise InputError(reasons, "see `tilecli backends`, or move the array to the CPU") from error
            raise InputError(f"an operand is not an array: {error}", "pass an array, or a file's path") from error

    def is_shared(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and host.element_layout(array.dtype, array.strides)[1] is not None

    def maker(self, dtype: DType, shape: Shape) -> Callable[[], Any]:
        return partial(np.empty, shape, host.numpy_dtype(dtype))

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.writeable

    def assign(self, target: Any, values: Any) -> None:
        if target.dtype.isnative and target.itemsize <= 2:  # NumPy cannot convert between spellings of narrow types
            target, values = target.view(f"u{target.itemsize}"), values.view(f"u{target.itemsize}")
        target[...] = values


class Library(NamedTuple):
    """One library's arrays, and the GPU that holds them. It is None for host memory."""

    arrays: Arrays
    device: Device | None = None


NUMPY = Library(NumpyArrays())
# For each type of array that has been seen, its library on one of the devices; and then on each of them.
seen: dict[type, Arrays] = {}
_libraries: dict[tuple[type, Hashable], Library] = {}
# A forked child cannot use its parent's GPU.
os.register_at_fork(after_in_child=_libraries.clear)


def is_array(value: object) -> bool:
    kind: type = type(value)
    return is_array_type(kind)


def library_of(operand: Any) -> Library:
    kind = type(operand)
    if kind is np.ndarray or not hasattr(kind, "__dlpack__") or isinstance(operand, np.ndarray | np.generic):
        return NUMPY
    try:
        return _libraries[kind, seen[kind].place(operand)]
    except (KeyError, BufferError, RuntimeError, TypeError, ValueError):
        pass
    if (place := _dlpack_place(operand)) is None:
        return NUMPY
    if place[0] in dlpack.HOST_TYPES:
        found = Library((TorchArrays if is_tensor(operand) else DlpackArrays)(operand))
    elif (found := _on_device(operand, place[1], [])) is NUMPY:
        return NUMPY
    seen[kind], _libraries[kind, found.arrays.place(operand)] = found.arrays, found
    return found


def _dlpack_place(array: Any) -> dlpack.Place | None:
    """Returns None for an array that is on no one device, such as a sharded or a traced one."""
    try:
        device_type, number = array.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None
    return int(getattr(device_type, "value", device_type)), int(number)


def _on_device(array: Any, number: int, failures: list[TileError]) -> Library:
    """Asks each backend's GPU with this number whether it takes such arrays."""
    for name in registry.plugins():
        try:
            for info in registry.devices(name)[number : number + 1]:
                if info.is_gpu and (arrays := (device := registry.open_device(info)).arrays_like(array)):
                    return Library(arrays, device)
        except TileError as failure:
            failures.append(failure)
    return NUMPY


def to_numpy(operand: Any) -> Any:
    """Returns any operand's elements, bit for bit, as a NumPy array in native byte order."""
    arrays, device = library_of(operand)
    entered = arrays.enter()
    try:
        view = arrays.view_of(operand)
        # A kernel that gathers a narrow type would give each NaN the same bits.
        bits = replace(view, dtype=_BITS.get(view.dtype.size, view.dtype)) if device else view
        copy = replace(Executor(device or registry.host_device()).to_host(bits), dtype=view.dtype)
    finally:
        if entered is not None:
            arrays.leave(entered)
    files.verify_unchanged([view])
    return host.as_numpy(copy)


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
