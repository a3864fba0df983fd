"""Calls cuBLAS through our own handle: CuPy binds too little of it, and its handle's modes are the user's."""

import ctypes
import os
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
from tilecli_cuda.matrix.rehearsal import Rehearsal
from tilecli_kernels import dtypes

_DATA_TYPES = {dtypes.F32: 0, dtypes.F64: 1, dtypes.F16: 2, dtypes.C64: 4, dtypes.C128: 5, dtypes.BF16: 14}
_OPERATIONS = {"N": 0, "T": 1, "C": 2}
_DEFAULT_ALGORITHM, _ALLOC_FAILED, _PEDANTIC_MATH = -1, 3, 2
# By whether the sums are in f64. The next number is each one's pedantic twin.
_COMPUTE_TYPES = {False: 68, True: 70}
# These make cuBLAS use TF32, or emulate with fewer bits, in every mode but the pedantic one.
_LOWERING_VARIABLES = "NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULAT", "CUBLAS_FIXEDPOINT"


class Cublas:
    """A handle, in pedantic mode only where the environment would lower the precision, as that slows f64 by 25%."""

    def __init__(self, device: CudaDevice) -> None:
        self._library = libraries.toolkit("cublas")
        self._device, self._handle, self._stream, self._lock = device, ctypes.c_void_p(), 0, threading.Lock()
        self._pedantic = any(name.startswith(_LOWERING_VARIABLES) for name in os.environ)
        with device.selected:
            self._checked("Create_v2", ctypes.byref(self._handle))
            if self._pedantic:
                self._checked("SetMathMode", self._handle, _PEDANTIC_MATH)

    def _checked(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublas{name}")(*arguments):
            failure = DeviceMemoryError if status == _ALLOC_FAILED else DeviceError
            raise failure(f"cublas{name} failed with status {status}", "free the GPU, or use --backend cpu")

    def call(self, name: str, *arguments: object) -> None:
        """Calls a routine on this thread's current stream. A view among the arguments stands for its address."""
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
            # Narrow factors are exact on the tensor cores, which a pedantic type would forbid.
            *(_COMPUTE_TYPES[working.is_wide] + (self._pedantic and not a.view.dtype.is_narrow), _DEFAULT_ALGORITHM),
        )

    def rank_update(
        self, name: str, extents: tuple[int, int], alpha: complex, a: Stored, beta: complex, out: Stored
    ) -> None:
        """Calls syrk or herk on one matrix."""
        working = out.view.dtype
        self.call(
            f"{PREFIXES[working].upper()}{name}_v2",
            *(int(not out.lower), _OPERATIONS[a.trans], *extents),
            *(scalar(alpha, working), a.view, a.leading),
            *(scalar(beta, working), out.view, out.leading),
        )

    def symmetric_product(self, name: str, alpha: complex, a: Stored, b: Stored, beta: complex, out: Stored) -> None:
        """Calls symm or hemm on one matrix."""
        working, from_right = out.view.dtype, out.trans != "N"
        self.call(
            f"{PREFIXES[working].upper()}{name}_v2",
            *(int(from_right), int(not a.lower), *(out.view.transposed if from_right else out.view).shape[1:]),
            *(scalar(alpha, working), a.view, a.leading, b.view, b.leading),
            *(scalar(beta, working), out.view, out.leading),
        )


class _Rehearsed(Cublas):
    _pedantic = False

    def __init__(self) -> None:
        pass

    def call(self, name: str, *arguments: object) -> None:
        pass


def cublas_of(device: CudaDevice) -> Cublas:
    return _Rehearsed() if isinstance(device, Rehearsal) else _started(device)


@cache
def _started(device: CudaDevice) -> Cublas:
    with clock.stage("startup"):
        return Cublas(device)
