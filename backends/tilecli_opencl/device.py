"""One OpenCL device. Kernels and transfers share one in-order queue, as two queues may not write to one buffer."""

import threading
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl
from pyopencl.characterize import nv_compute_capability

from tilecli.backend import tape
from tilecli.backend.gpu import GpuDevice
from tilecli.backend.protocol import DeviceInfo
from tilecli.errors import DeviceError, DeviceMemoryError
from tilecli.host import HostBuffer
from tilecli.system.threads import core_count
from tilecli_kernels.gpu import dialects
from tilecli_kernels.gpu.frame import Target
from tilecli_kernels.gpu.unit import Source
from tilecli_opencl import compiler, probes
from tilecli_opencl.memory import Memory, OpenClBuffer

if TYPE_CHECKING:
    from tilecli.matrix.engine import Engine

_NO_ROOM = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_COPIED = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
_STRUCT_IN_A_BUFFER = "const Arguments p) {", "GLOBAL const Arguments* given) {\n    const Arguments p = *given;"


class _Translated:
    """A block in which OpenCL's errors become tilecli's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, cl.Error):
            if error.code in _NO_ROOM:
                hint = "set --memory lower, free the device, or use --backend cpu"
                raise DeviceMemoryError(f"{self._name} is out of memory: {error}", hint) from error
            raise DeviceError(f"{self._name} failed: {error}", "check its driver, or use --backend cpu") from error


class OpenClDevice(GpuDevice):
    chunk_bytes = 12 << 20
    replays = True

    def __init__(self, info: DeviceInfo, device: cl.Device) -> None:
        super().__init__()
        self.info = info
        self.workers = min(core_count() + 1, 8)
        self._translated = _Translated(info.name)
        # One thread at a time uses the queue: NVIDIA's driver 580 crashes if some upload while others wait.
        self._turn = threading.Lock()
        with self._translated:
            # It keeps no times: NVIDIA's driver would take 6 µs longer over each launch.
            self.queue = cl.CommandQueue(cl.Context([device]), device)
            self._memory = Memory(self.queue)
            self.processors, self.capability = device.max_compute_units, self._ptx_capability(device)
            dialect = dialects.with_ptx(dialects.OPENCL, self.capability) if self.capability else dialects.OPENCL
            threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
            # The skeletons divide their tiles among a power of two of threads.
            self.target = Target(dialect, 1 << threads.bit_length() - 1, device.local_mem_size)
            self._most_argument_bytes: int = device.max_parameter_size
        probes.check_arithmetic(self)

    def _ptx_capability(self, device: cl.Device) -> int | None:
        """Returns an NVIDIA GPU's capability (90 for 9.0) if its driver takes inline PTX, which it need not."""
        if not (version := nv_compute_capability(device)):
            return None
        capability: int = 10 * version[0] + version[1]
        try:
            source = probes.instructions_source(dialects.with_ptx(dialects.OPENCL, capability))
            compiler.build(self.queue.context, source)
        except DeviceError:
            return None
        return capability

    def matrix_engine(self) -> "Engine":
        from tilecli_opencl.engine import engine_for

        return engine_for(self)

    def holds(self, memory: object) -> bool:
        return isinstance(memory, OpenClBuffer) and memory.owner is self._memory

    def allocate(self, nbytes: int) -> OpenClBuffer:
        return tape.produce(partial(self._allocate, nbytes))

    def _allocate(self, nbytes: int) -> OpenClBuffer:
        with self._turn, self._translated:
            return self._memory.allocate(nbytes)

    def capacity(self) -> int:
        return self._memory.free

    def largest_buffer(self) -> int:
        return self._memory.largest

    def staging(self, nbytes: int) -> HostBuffer:
        with self._turn, self._translated:
            return self._memory.staging(nbytes)

    def upload(self, source: HostBuffer, target: OpenClBuffer, start: int, nbytes: int) -> None:
        tape.spoil()
        if nbytes:
            with self._turn, self._translated:
                cl.enqueue_copy(self.queue, target.handle, np.asarray(source.window(0, nbytes)), dst_offset=start)

    def download(self, source: OpenClBuffer, start: int, nbytes: int, target: HostBuffer) -> None:
        tape.spoil()
        if nbytes:
            with self._turn, self._translated:
                cl.enqueue_copy(self.queue, np.asarray(target.window(0, nbytes)), source.handle, src_offset=start)

    def clear(self, buffer: OpenClBuffer, nbytes: int) -> None:
        with self._turn, self._translated:
            cl.enqueue_fill_buffer(self.queue, buffer.handle, np.zeros(1, np.uint8), 0, nbytes)

    def _takes_by_value(self, buffers: int, argument_bytes: int) -> bool:
        """Tells whether the struct fits among a kernel's arguments, for which OpenCL promises only 1 KiB."""
        return 8 * buffers + argument_bytes <= self._most_argument_bytes

    def build(self, source: Source, buffers: int, argument_bytes: int) -> cl.Kernel:
        if 8 * (buffers + 1) > self._most_argument_bytes:
            message = (
                f"{self.info.name} passes a kernel at most {self._most_argument_bytes // 8 - 1} arrays, not {buffers}"
            )
            raise DeviceError(message, "split the expression, or use --backend cpu")
        by_value = self._takes_by_value(buffers, argument_bytes)
        text = source.text if by_value else source.text.replace(*_STRUCT_IN_A_BUFFER)
        kernel = compiler.build(self.queue.context, source._replace(text=text))
        # Without the types, PyOpenCL takes 10 µs to find them at each launch.
        kernel.set_arg_types([*[None] * buffers, np.dtype(f"V{argument_bytes}") if by_value else None])
        return kernel

    def launcher(self, source: Source, groups: int, buffers: int, argument_bytes: int) -> Callable[..., None]:
        kernel, sizes = self.built(source, buffers, argument_bytes), ((groups * source.threads,), (source.threads,))
        by_value = self._takes_by_value(buffers, argument_bytes)

        def start(arguments: bytes, *buffers: OpenClBuffer) -> None:
            with self._turn, self._translated:
                struct = arguments if by_value else cl.Buffer(self.queue.context, _COPIED, hostbuf=arguments)
                kernel(self.queue, *sizes, *[buffer.handle for buffer in buffers], struct)

        return start

    def wait(self) -> None:
        with self._turn, self._translated:
            self.queue.finish()
