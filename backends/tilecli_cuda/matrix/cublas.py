"""cuBLAS through a handle of our own: CuPy binds too little of it, and its handle's modes are the user's."""

import ctypes
import threading
from functools import cache, partial

import cupy

from tilecli.errors import DeviceError, DeviceMemoryError
from tilecli.matrix import late_binding
from tilecli.matrix.column_major import PREFIXES, Stored
from tilecli.matrix.late_binding import scalar
from tilecli.system import clock
from tilecli_cuda import libraries
from tilecli_cuda.device import CudaDevice
from tilecli_kernels import dtypes

_DATA_TYPES = {dtypes.F32: 0, dtypes.F64: 1, dtypes.F16: 2, dtypes.C64: 4, dtypes.C128: 5, dtypes.BF16: 14}
_OPERATIONS = {"N": 0, "T": 1, "C": 2}
_COMPUTE_32F, _COMPUTE_64F, _DEFAULT_ALGORITHM, _ALLOC_FAILED = 68, 70, -1, 3
_PEDANTIC_MATH = 2


class Cublas:
    """Its handle is pedantic, so that no variable in the environment can turn on TF32 or emulation."""

    def __init__(self, device: CudaDevice, mode: int = _PEDANTIC_MATH) -> None:
        self._library = libraries.toolkit("cublas")
        self._device, self._handle, self._stream, self._lock = device, ctypes.c_void_p(), 0, threading.Lock()
        with device.selected:
            self._checked("Create_v2", ctypes.byref(self._handle))
            self._checked("SetMathMode", self._handle, mode)

    def _checked(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublas{name}")(*arguments):
            failure = DeviceMemoryError if status == _ALLOC_FAILED else DeviceError
            raise failure(f"cublas{name} failed with status {status}", "free the GPU, or use --backend cpu")

    def call(self, name: str, *arguments: object) -> None:
        """On this thread's current stream. A view among the arguments stands for its address."""
        late_binding.call(partial(self._on_current_stream, name), arguments)

    def _on_current_stream(self, name: str, *arguments: object) -> None:
        with self._lock, self._device.selected:
            if (stream := cupy.cuda.get_current_stream().ptr) != self._stream:
                self._checked("SetStream_v2", self._handle, ctypes.c_void_p(stream))
                self._stream = stream
            self._checked(name, self._handle, *arguments)

    def gemm(
        self, extents: tuple[int, int, int], alpha: complex, a: Stored, b: Stored, beta: complex, out: Stored
    ) -> None:
        batch, working = out.view.shape[0], out.view.dtype

        def matrix(each: Stored) -> tuple[object, ...]:
            step = [ctypes.c_int64(each.view.strides[0])] if batch > 1 else []
            return each.view, _DATA_TYPES[each.view.dtype], each.leading, *step

        self.call(
            "GemmStridedBatchedEx" if batch > 1 else "GemmEx",
            *(_OPERATIONS[a.trans], _OPERATIONS[b.trans], *extents),
            *(scalar(alpha, working), *matrix(a), *matrix(b), scalar(beta, working), *matrix(out)),
            *([batch] if batch > 1 else []),
            *(_COMPUTE_64F if working.is_wide else _COMPUTE_32F, _DEFAULT_ALGORITHM),
        )

    def rank_update(
        self, name: str, extents: tuple[int, int], alpha: complex, a: Stored, beta: complex, out: Stored
    ) -> None:
        """syrk or herk, on one matrix."""
        working = out.view.dtype
        self.call(
            f"{PREFIXES[working].upper()}{name}_v2",
            *(int(not out.lower), _OPERATIONS[a.trans], *extents),
            *(scalar(alpha, working), a.view, a.leading),
            *(scalar(beta, working), out.view, out.leading),
        )

    def symmetric_product(self, name: str, alpha: complex, a: Stored, b: Stored, beta: complex, out: Stored) -> None:
        """symm or hemm, on one matrix."""
        working, from_right = out.view.dtype, out.trans != "N"
        self.call(
            f"{PREFIXES[working].upper()}{name}_v2",
            *(int(from_right), int(not a.lower), *(out.view.transposed if from_right else out.view).shape[1:]),
            *(scalar(alpha, working), a.view, a.leading, b.view, b.leading),
            *(scalar(beta, working), out.view, out.leading),
        )


@cache
def cublas_of(device: CudaDevice) -> Cublas:
    with clock.stage("startup"):
        return Cublas(device)
