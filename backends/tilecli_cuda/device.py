"""One NVIDIA GPU. Kernels go on CuPy's current stream; each thread transfers on a stream of its own."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

import cupy
from cupy.cuda import driver, runtime

from tilecli.backend import tape
from tilecli.backend.gpu import GpuDevice
from tilecli.backend.protocol import ArrayLibrary, DeviceInfo, StatusFlag
from tilecli.errors import DeviceError, DeviceMemoryError
from tilecli.host import HostBuffer
from tilecli.system.threads import core_count
from tilecli.views import View
from tilecli_cuda import capabilities
from tilecli_cuda.compiler import compile_source, nearest_capability
from tilecli_kernels.gpu import dialects
from tilecli_kernels.gpu.frame import Target
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Kernel

if TYPE_CHECKING:
    from tilecli.backend.arrays import Arrays
    from tilecli.matrix.engine import Engine

Result = TypeVar("Result")
_FAILURES = (runtime.CUDARuntimeError, driver.CUDADriverError, MemoryError)


class _ClusterTooLargeError(DeviceError):
    pass


class CudaBuffer:
    """Device memory from a `cupy.cuda.MemoryPointer` on."""

    __slots__ = ("__weakref__", "address", "nbytes", "pointer")

    def __init__(self, pointer: Any, nbytes: int) -> None:
        self.address: int = pointer.ptr
        self.pointer, self.nbytes = pointer, nbytes


class Selected:
    """A block in which this GPU is the current one, and CUDA's errors become tilecli's."""

    def __init__(self, info: DeviceInfo) -> None:
        self._info, self._device = info, cupy.cuda.Device(info.number)
        self._thread = threading.local()
        self._context: int | None = None

    def call(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """Calls an action as if in the block. That takes one question to the driver if this GPU is current already."""
        try:
            if driver.ctxGetCurrent() == self._context:
                return action(*arguments)
        except _FAILURES as error:
            raise self._translated(error) from error
        with self:
            return action(*arguments)

    def __enter__(self) -> None:
        self._device.__enter__()
        if not hasattr(self._thread, "has_context"):
            try:
                runtime.free(0)  # gives this thread the context, without which the driver's own calls fail
                self._context = driver.ctxGetCurrent() or None
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
            self._thread.has_context = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._device.__exit__(None, None, None)
        if isinstance(error, _FAILURES):
            raise self._translated(error) from error

    def _translated(self, error: BaseException) -> Exception:
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            hint = "set --memory lower, free the GPU, or use --backend cpu"
            return DeviceMemoryError(f"{self._info.name} is out of memory: {error}", hint)
        return DeviceError(f"{self._info.name} failed: {error}", "check `nvidia-smi`, or use --backend cpu")


class CudaDevice(GpuDevice):
    # Pinning costs half a second a GiB, so a few small buffers are reused.
    chunk_bytes = 12 << 20
    replays = True

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__()
        self.info = info
        self.workers = min(core_count() + 1, 8)
        self.selected = Selected(info)
        with self.selected:
            self.capability = int(cupy.cuda.Device(info.number).compute_capability)
            self.processors = runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, info.number)
            self.has_fast_f64 = capabilities.has_fast_f64(info.number, info.name)
            clusters = capabilities.launches_clusters(info.number, self.capability)
        dialect = dialects.with_ptx(dialects.CUDA, nearest_capability(self.capability) or 0)
        self.target = Target(dialect if clusters == dialect.clusters else replace(dialect, clusters=False))
        self._resident_clusters: dict[Source, int] = {}
        self._thread = threading.local()

    def matrix_engine(self) -> "Engine":
        from tilecli_cuda.matrix.cublas_engine import CublasEngine
        from tilecli_cuda.matrix.engine import HopperEngine

        return (HopperEngine if self.capability == 90 else CublasEngine)(self)

    def status_flag(self) -> StatusFlag:
        from tilecli_cuda.status import PinnedStatus

        return PinnedStatus(self)

    def array_library(self) -> ArrayLibrary:
        def array_of(view: View) -> Any:
            size = view.dtype.size
            span = (1 + sum(abs(step) * max(n - 1, 0) for step, n in zip(view.strides, view.shape, strict=True))) * size
            # The buffer may be another library's, without a pointer of CuPy's.
            memory = cupy.cuda.UnownedMemory(
                view.memory.address + view.offset * size, span, view.memory, self.info.number
            )
            strides = tuple(step * size for step in view.strides)
            return cupy.ndarray(view.shape, view.dtype.numpy_name, cupy.cuda.MemoryPointer(memory, 0), strides)

        return ArrayLibrary(cupy, self.selected, array_of)

    def holds(self, memory: object) -> bool:
        return isinstance(memory, CudaBuffer) and memory.pointer.device_id == self.info.number

    def allocate(self, nbytes: int) -> CudaBuffer:
        return tape.produce(partial(self._allocate, nbytes))

    def _allocate(self, nbytes: int) -> CudaBuffer:
        return CudaBuffer(self.selected.call(cupy.cuda.alloc, nbytes or 1), nbytes)

    def capacity(self) -> int:
        with self.selected:
            free: int = runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
        return free * 9 // 10

    def staging(self, nbytes: int) -> HostBuffer:
        with self.selected:
            pinned = cupy.cuda.alloc_pinned_memory(nbytes or 1)
        return HostBuffer(pinned.ptr, nbytes, pinned)

    def upload(self, source: HostBuffer, target: CudaBuffer, start: int, nbytes: int) -> None:
        self._transfer(target.address + start, source.address, nbytes, runtime.memcpyHostToDevice)

    def download(self, source: CudaBuffer, start: int, nbytes: int, target: HostBuffer) -> None:
        self._transfer(target.address, source.address + start, nbytes, runtime.memcpyDeviceToHost)

    def clear(self, buffer: CudaBuffer, nbytes: int) -> None:
        self.selected.call(buffer.pointer.memset_async, 0, nbytes)

    def _first_bytes(self, buffer: CudaBuffer, nbytes: int) -> bytes:
        """The copy queues behind the kernels that set the flags, so one wait serves both."""
        copy = getattr(self._thread, "flags", None)
        if copy is None or copy.nbytes < nbytes:
            copy = self._thread.flags = self.staging(max(nbytes, 256))
        stream, call = cupy.cuda.get_current_stream(self.info.number), self.selected.call
        call(runtime.memcpyAsync, copy.address, buffer.address, nbytes, runtime.memcpyDeviceToHost, stream.ptr)
        call(stream.synchronize)
        return ctypes.string_at(copy.address, nbytes)

    def _transfer(self, target: int, source: int, nbytes: int, direction: int) -> None:
        tape.spoil()
        self.wait()
        with self.selected:
            if not hasattr(self._thread, "stream"):
                self._thread.stream = cupy.cuda.Stream(non_blocking=True)
            runtime.memcpyAsync(target, source, nbytes, direction, self._thread.stream.ptr)
            self._thread.stream.synchronize()

    def build(self, source: Source, buffers: int, argument_bytes: int) -> Any:
        cubin = compile_source(source.text, "90a" if self.capability == 90 else str(self.capability))
        with self.selected:
            module = cupy.cuda.Module()
            module.load(cubin)
            function = module.get_function(source.name)
            if source.dynamic_shared:
                limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, limit, source.dynamic_shared)
            if "__cluster_dims__" in source.text:
                count = capabilities.resident_clusters(function.ptr, source.threads, source.dynamic_shared)
                if count == 0:
                    raise _ClusterTooLargeError(f"{self.info.name} cannot run a kernel's clusters", "use --backend cpu")
                self._resident_clusters[source] = count or self.processors
        return function

    def resident_clusters(self, source: Source, buffers: int, argument_bytes: int) -> int:
        """Returns how many of the kernel's clusters run at once. A cluster cannot span two GPCs."""
        self.built(source, buffers, argument_bytes)
        return self._resident_clusters[source]

    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        try:
            super().run(kernel, views, scalars)
        except _ClusterTooLargeError:  # as on a small part of a GPU; every map has a form without clusters
            self.target = self.target._replace(dialect=replace(self.target.dialect, clusters=False))
            super().run(kernel, views, scalars)

    def launcher(self, source: Source, groups: int, buffers: int, argument_bytes: int) -> Callable[..., None]:
        """Launches through the driver, with the parameters laid out once, as CuPy's call takes twice as long."""
        layout, filling = struct.Struct(f"{buffers}Q{argument_bytes}s"), threading.Lock()
        values = ctypes.create_string_buffer(layout.size)
        first = ctypes.addressof(values)
        parameters = (ctypes.c_size_t * (buffers + 1))(*range(first, first + 8 * buffers + 1, 8))
        function = self.built(source, buffers, argument_bytes).ptr
        grid, block, shared = (groups, 1, 1), (source.threads, 1, 1), source.dynamic_shared
        launch = partial(self.selected.call, driver.launchKernel, function, *grid, *block, shared)
        current_stream, number = cupy.cuda.get_current_stream, self.info.number

        def start(arguments: bytes, *buffers: CudaBuffer) -> None:
            with filling:
                layout.pack_into(values, 0, *[buffer.address for buffer in buffers], arguments)
                launch(current_stream(number).ptr, ctypes.addressof(parameters), 0)

        return start

    def wait(self) -> None:
        self.selected.call(cupy.cuda.get_current_stream(self.info.number).synchronize)

    def time(self, work: Callable[[], object]) -> float:
        with self.selected:
            began, ended = cupy.cuda.Event(), cupy.cuda.Event()
            began.record()
            work()
            ended.record()
            ended.synchronize()
            return float(cupy.cuda.get_elapsed_time(began, ended)) / 1e3

    def arrays_like(self, array: Any) -> "Arrays | None":
        from tilecli_cuda.arrays import arrays_like

        return arrays_like(self, array)
