"""cuBLAS through a handle of our own: CuPy binds too little of it, and its handle's modes are the user's."""

import ctypes
import threading
from functools import cache

import cupy

from tilecli.backend import tape
from tilecli.errors import DeviceError, DeviceMemoryError
from tilecli.matrix.column_major import PREFIXES, Stored
from tilecli.system import clock
from tilecli.views import View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_DATA_TYPES = {dtypes.F32: 0, dtypes.F64: 1, dtypes.F16: 2, dtypes.C64: 4, dtypes.C128: 5, dtypes.BF16: 14}
_OPERATIONS = {"N": 0, "T": 1, "C": 2}
_COMPUTE_32F, _COMPUTE_64F, _DEFAULT_ALGORITHM, _ALLOC_FAILED = 68, 70, -1, 3


def _scalar(value: complex, dtype: DType) -> object:
    return ((ctypes.c_double if dtype.is_wide else ctypes.c_float) * 2)(value.real, value.imag)


class Cublas:
    def __init__(self, device: CudaDevice) -> None:
        from cuda import pathfinder

        try:
            self._library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        except (pathfinder.DynamicLibNotFoundError, OSError) as error:
            raise DeviceError(
                "cuBLAS cannot be loaded", "install CuPy with its `ctk` extra, or use --backend cpu"
            ) from error
        self._device, self._handle, self._stream, self._lock = device, ctypes.c_void_p(), 0, threading.Lock()
        with device.selected:
            self._checked("Create_v2", ctypes.byref(self._handle))

    def _checked(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublas{name}")(*arguments):
            failure = DeviceMemoryError if status == _ALLOC_FAILED else DeviceError
            raise failure(f"cublas{name} failed with status {status}", "free the GPU, or use --backend cpu")

    def call(self, name: str, *arguments: object) -> None:
        """On this thread's current stream. A view among the arguments stands for its address."""
        views = {place: each for place, each in enumerate(arguments) if isinstance(each, View)}
        starts = [(place, view.offset * view.dtype.size) for place, view in views.items()]
        others = [None if place in views else each for place, each in enumerate(arguments)]

        def start(*buffers: CudaBuffer) -> None:
            bound = others.copy()
            for (place, offset), buffer in zip(starts, buffers, strict=True):
                bound[place] = ctypes.c_void_p(buffer.address + offset)
            with self._lock, self._device.selected:
                if (stream := cupy.cuda.get_current_stream().ptr) != self._stream:
                    self._checked("SetStream_v2", self._handle, ctypes.c_void_p(stream))
                    self._stream = stream
                self._checked(name, self._handle, *bound)

        tape.perform(start, *[view.memory for view in views.values()])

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
            *(_scalar(alpha, working), *matrix(a), *matrix(b), _scalar(beta, working), *matrix(out)),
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
            *(_scalar(alpha, working), a.view, a.leading),
            *(_scalar(beta, working), out.view, out.leading),
        )

    def symmetric_product(self, name: str, alpha: complex, a: Stored, b: Stored, beta: complex, out: Stored) -> None:
        """symm or hemm, on one matrix."""
        working, from_right = out.view.dtype, out.trans != "N"
        self.call(
            f"{PREFIXES[working].upper()}{name}_v2",
            *(int(from_right), int(not a.lower), *(out.view.transposed if from_right else out.view).shape[1:]),
            *(_scalar(alpha, working), a.view, a.leading, b.view, b.leading),
            *(_scalar(beta, working), out.view, out.leading),
        )


@cache
def cublas_of(device: CudaDevice) -> Cublas:
    with clock.stage("startup"):
        return Cublas(device)
