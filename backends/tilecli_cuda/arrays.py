"""Other libraries' arrays on one GPU: CuPy's, PyTorch's, and any that DLPack shares."""

import math
from collections.abc import Callable, Hashable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import cupy

from tilecli import host
from tilecli.backend.arrays import ALIGNMENT, Arrays, DlpackArrays, TorchArrays, is_tensor
from tilecli.errors import InputError
from tilecli.views import Shape, View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_kernels.dtypes import DType

# DLPack's device types for a GPU's own memory and for managed memory, and its name for the legacy default stream.
_DLPACK_CUDA, _DLPACK_MANAGED, _DLPACK_DEFAULT_STREAM = 2, 13, 1


def arrays_like(device: CudaDevice, array: Any) -> Arrays | None:
    if isinstance(array, cupy.ndarray):
        return CupyArrays(device)
    if array.__dlpack_device__()[0] not in (_DLPACK_CUDA, _DLPACK_MANAGED):
        return None
    return (CudaTorchArrays if is_tensor(array) else CudaDlpackArrays)(device, array)


class CupyArrays(Arrays):
    """CuPy's arrays. The device works on CuPy's current stream anyway."""

    def __init__(self, device: CudaDevice) -> None:
        self._selected = device.selected

    def place(self, array: Any) -> Hashable:
        number: int = array.data.device_id
        return number

    def layout(self, array: Any) -> Hashable:
        data = array.data
        return array.dtype, array.shape, array.strides, data.device_id, data.ptr % ALIGNMENT

    def view_of(self, array: Any) -> View:
        dtype, strides = host.element_layout(array.dtype, array.strides)
        if strides is None or array.data.ptr % dtype.size:
            raise InputError("a CuPy array's elements are not aligned", "pass a copy of it")
        return View(self.memory_of(array), dtype, array.shape, strides)

    def memory_of(self, array: Any) -> CudaBuffer:
        return CudaBuffer(array.data, array.nbytes)

    def maker(self, dtype: DType, shape: Shape) -> Callable[[], Any]:
        numpy_type, nbytes = host.numpy_dtype(dtype), math.prod(shape) * dtype.size

        def empty() -> Any:
            """CuPy holds fp8 only in memory that it is given."""
            return cupy.ndarray(shape, numpy_type, cupy.cuda.alloc(nbytes or 1))

        return partial(self._selected.call, empty)

    def assign(self, target: Any, values: Any) -> None:
        if target.itemsize <= 2:  # CuPy cannot copy fp8
            target, values = target.view(f"u{target.itemsize}"), values.view(f"u{target.itemsize}")
        with self._selected:
            target[...] = values


class _ForeignPointer:
    """What a `CudaBuffer` needs of a CuPy pointer, for memory that another library owns. It is quicker to make."""

    __slots__ = ("device_id", "owner", "ptr")

    def __init__(self, ptr: int, device_id: int, owner: object) -> None:
        self.ptr, self.device_id, self.owner = ptr, device_id, owner


class _ForeignStream(cupy.cuda.Stream):  # type: ignore[misc]
    def __del__(self) -> None:
        """The stream is its own library's to destroy."""


@cache
def _foreign_stream(number: int, handle: int) -> Any:
    """Returns a stream of the GPU with this number, which must be the current one."""
    return _ForeignStream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class CudaTorchArrays(TorchArrays):
    """PyTorch's tensors. For the length of a call, PyTorch's current stream is CuPy's too.

    So launches and cuBLAS go there, and CuPy's pool hands a freed temporary only to later work on that stream.
    """

    def __init__(self, device: CudaDevice, example: Any) -> None:
        super().__init__(example)
        self._selected, self._number = device.selected, device.info.number
        # torch.compile's launches use this too, as `torch.cuda.current_stream` takes several microseconds.
        self._current_stream = self._torch._C._cuda_getCurrentRawStream

    def memory_of(self, array: Any) -> CudaBuffer:
        return CudaBuffer(_ForeignPointer(array.data_ptr(), self._number, array), array.nbytes)

    def enter(self) -> Any:
        handle, previous = self._current_stream(self._number), cupy.cuda.get_current_stream(self._number)
        if previous.ptr == handle:
            return None
        self._selected.call(lambda: _foreign_stream(self._number, handle).use())
        return previous

    def leave(self, entered: Any) -> None:
        self._selected.call(entered.use)


class CudaDlpackArrays(DlpackArrays):
    """Arrays of a library whose streams are hidden, such as JAX. A call waits for its own work before it returns."""

    def __init__(self, device: CudaDevice, example: Any) -> None:
        super().__init__(example)
        self._device, self._number, self._place = device, device.info.number, (_DLPACK_CUDA, device.info.number)

    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self._number).ptr or _DLPACK_DEFAULT_STREAM

    def borrowed(self, address: int, nbytes: int, owner: object) -> CudaBuffer:
        return CudaBuffer(_ForeignPointer(address, self._number, owner), nbytes)

    def allocate(self, nbytes: int) -> CudaBuffer:
        """The pool would hand it out again while the library's stream still reads it. `cudaFree` waits for that."""
        with self._device.selected:
            return CudaBuffer(cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes or 1), 0), nbytes)

    def native(self, view: View) -> Any:
        return cupy.ndarray(view.shape, host.numpy_dtype(view.dtype), view.memory.pointer)

    def assign(self, target: Any, values: Any) -> None:
        target[...] = self.finished(values)

    def enter(self) -> Any:
        return self._device

    def leave(self, entered: Any) -> None:
        entered.wait()
