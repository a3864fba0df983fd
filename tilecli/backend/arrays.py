"""Shares memory with Python callers' arrays, without a copy. No array library but NumPy is ever imported.

The classes here serve host memory. A backend subclasses them for its device's memory and streams.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from tilecli import host
from tilecli.backend import dlpack
from tilecli.errors import InputError
from tilecli.host import HostBuffer
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# A `layout` includes the address modulo this, as launches depend on that.
ALIGNMENT = 16
# JAX copies host memory that is less aligned than this.
_EXPORT_ALIGNMENT = 64


class Arrays(ABC):
    """One library's arrays on one device, as operands and results. Every call pays for `layout` and `memory_of`."""

    def place(self, array: Any) -> Hashable:
        """Returns what tells the devices apart, for an array of this library on any of them."""
        place: Hashable = array.__dlpack_device__()
        return place

    def layout(self, array: Any) -> Hashable:
        """Returns all that launches depend on, for such an array on any device. None keeps a call off the fast path."""
        return None

    @abstractmethod
    def view_of(self, array: Any) -> View:
        """Returns an array as a view, or raises `InputError`."""

    def is_shared(self, array: Any) -> bool:
        """Tells whether that view is of the array's own memory, and not of a copy."""
        return True

    def memory_of(self, array: Any) -> Any:
        """Returns the memory of that view, for an array that has a `layout` or comes from `maker`."""
        return self.view_of(array).memory

    def borrowed(self, address: int, nbytes: int, owner: object) -> Any:
        """Returns the device's buffer for memory that stays valid while `owner` lives."""
        return HostBuffer(address, nbytes, owner)

    @abstractmethod
    def maker(self, dtype: DType, shape: Shape) -> Callable[[], Any]:
        """Returns a function that makes a new array, uninitialised and in C order."""

    def finished(self, array: Any) -> Any:
        """Returns what the caller gets for an array from `maker`, after `leave`. The fast path skips this."""
        return array

    def is_writable(self, array: Any) -> bool:
        return True

    def assign(self, target: Any, values: Any) -> None:
        """Fills an array from one that `maker` made, of the same type and shape."""
        target[...] = values

    def modified(self, array: Any) -> None:  # noqa: B027
        """Tells the library that an array's elements have been replaced."""

    def enter(self) -> Any:
        """Puts this thread's work in order with the library's current stream. Returns what `leave` needs, or None."""
        return None

    def leave(self, entered: Any) -> None:  # noqa: B027
        """Undoes an `enter` that did not return None. The call's operands are still alive."""


class DlpackArrays(Arrays):
    """Any library's arrays, through DLPack. Results come from its `from_dlpack`; without one, they are NumPy's."""

    def __init__(self, example: Any) -> None:
        library = sys.modules.get(type(example).__module__.partition(".")[0])
        namespace = example.__array_namespace__() if hasattr(example, "__array_namespace__") else library
        self._from_dlpack = getattr(namespace, "from_dlpack", None)
        self._place: dlpack.Place = dlpack.HOST

    def stream(self) -> int | None:
        """Returns the stream that the work goes on, as `__dlpack__` takes it."""
        return None

    def allocate(self, nbytes: int) -> Any:
        """Returns a buffer that the library may free at any time."""
        whole = HostBuffer.allocate(nbytes + _EXPORT_ALIGNMENT)
        return HostBuffer(whole.address + -whole.address % _EXPORT_ALIGNMENT, nbytes, whole)

    def native(self, view: View) -> Any:
        """Returns a result for a library that has no `from_dlpack`."""
        return host.as_numpy(view)

    def _imported(self, array: Any) -> dlpack.Imported:
        try:
            return dlpack.imported(array, self.stream())
        except InputError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"an operand cannot be shared through DLPack: {error}", "pass a plain array") from error

    def view_of(self, array: Any) -> View:
        try:
            found = self._imported(array)
        except InputError:
            if self._place == dlpack.HOST and hasattr(array, "__array__"):  # as for Arrow's arrays with gaps
                return host.from_numpy(array.__array__())
            raise
        memory = self.borrowed(found.address, math.prod(found.shape) * found.dtype.size, found.capsule)
        return _aligned(View(memory, found.dtype, found.shape, found.strides))

    def memory_of(self, array: Any) -> Any:
        return array.buffer

    def maker(self, dtype: DType, shape: Shape) -> Callable[[], Any]:
        return lambda: dlpack.Exported(self.allocate(math.prod(shape) * dtype.size), dtype, shape, self._place)

    def finished(self, array: Any) -> Any:
        if self._from_dlpack is None:
            return self.native(View.dense(array.buffer, array.dtype, array.shape))
        message = f"the operands' library cannot hold a result of type {array.dtype.name}"
        hint = "choose another with dtype=; JAX holds 64 bits only under jax_enable_x64"
        try:
            result = self._from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{message}: {error}", hint) from error
        if getattr(getattr(result, "dtype", None), "itemsize", array.dtype.size) != array.dtype.size:
            raise InputError(message, hint)
        return result

    def is_writable(self, array: Any) -> bool:
        return self._imported(array).is_writable

    def assign(self, target: Any, values: Any) -> None:
        source = View.dense(values.buffer, values.dtype, values.shape)
        host.as_numpy(self.view_of(target))[...] = host.as_numpy(source)


def is_tensor(array: object) -> bool:
    """Tells whether an array is PyTorch's."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


class TorchArrays(Arrays):
    """PyTorch's tensors, through their own methods: `__dlpack__` refuses parameters, and takes a whole call's time."""

    def __init__(self, example: Any) -> None:
        self._torch, self._device = sys.modules["torch"], example.device

    def place(self, array: Any) -> Hashable:
        device: Hashable = array.device
        return device

    def layout(self, array: Any) -> Hashable:
        try:
            if not (address := array.data_ptr()) or array.is_conj() or array.is_neg():
                return None
            return array.dtype, array.shape, array.stride(), array.device, address % ALIGNMENT
        except RuntimeError:
            return None

    def view_of(self, array: Any) -> View:
        dtype = dtypes.BY_NAME.get(str(array.dtype).removeprefix("torch."))
        if dtype is None:
            message = f"tensors of type {array.dtype} are not supported"
            raise InputError(message, "use a float, complex, integer or bool type")
        if not self.is_shared(array):
            array = array.detach().resolve_conj().resolve_neg()
        if array.layout != self._torch.strided or array.is_nested or not (self.layout(array) or 0 in array.shape):
            hint = "pass a dense tensor, as from to_dense() or full_tensor(), and not one that is being traced"
            raise InputError("a tensor has no elements of its own in memory", hint)
        return _aligned(View(self.memory_of(array), dtype, tuple(array.shape), array.stride()))

    def is_shared(self, array: Any) -> bool:
        return not (array.is_conj() or array.is_neg())

    def memory_of(self, array: Any) -> Any:
        return self.borrowed(array.data_ptr(), array.nbytes, array)

    def maker(self, dtype: DType, shape: Shape) -> Callable[[], Any]:
        empty, own, device = self._torch.empty, getattr(self._torch, dtype.numpy_name, None), self._device
        if own is None:
            raise InputError(f"PyTorch has no type for {dtype.name}", "use output=, or NumPy arrays")
        return lambda: empty(shape, dtype=own, device=device)

    def is_writable(self, array: Any) -> bool:
        """Autograd would not know of the change, and so give a computed tensor's history wrong gradients."""
        if array.grad_fn is not None and self._torch.is_grad_enabled():
            hint = "tilecli has no gradients: call it under torch.no_grad(), or on tensor.detach()"
            raise InputError("the tensor to replace is part of an autograd graph", hint, "in_place")
        return True

    def assign(self, target: Any, values: Any) -> None:
        with self._torch.inference_mode(target.is_inference()):
            target.detach().copy_(values)

    def modified(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)


def _aligned(view: View) -> View:
    if not isinstance(view.memory, HostBuffer) and view.memory.address % view.dtype.size:
        raise InputError("a device array's elements are not aligned", "pass a copy of it")
    return view
