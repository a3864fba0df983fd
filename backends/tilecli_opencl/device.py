"""One OpenCL device. Kernels go on one in-order queue; each thread transfers on a queue of its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyopencl as cl

from tilecli import clock
from tilecli.backend.gpu import GpuDevice
from tilecli.backend.protocol import DeviceInfo
from tilecli.errors import DeviceError, DeviceMemoryError
from tilecli.host import HostBuffer
from tilecli.threads import core_count
from tilecli_kernels.gpu import dialects
from tilecli_kernels.gpu.frame import Target
from tilecli_kernels.gpu.unit import Source
from tilecli_opencl import compiler


class OpenClBuffer:
    __slots__ = ("context", "handle", "nbytes")
    # OpenCL hides addresses, but aligns every buffer for its widest vector.
    address = 0

    def __init__(self, context: cl.Context, handle: cl.MemoryObjectHolder, nbytes: int) -> None:
        self.context, self.handle, self.nbytes = context, handle, nbytes


class OpenClDevice(GpuDevice):
    chunk_bytes = 12 << 20

    def __init__(self, info: DeviceInfo, device: cl.Device) -> None:
        self.info, self._device = info, device
        self.workers = min(core_count() + 1, 8)
        with self._guarded():
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context)
        self.target = Target(dialects.OPENCL, device.max_work_group_size, device.local_mem_size)
        self._kernels: dict[Source, cl.Kernel] = {}
        self._compiling, self._launching = threading.Lock(), threading.Lock()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except cl.MemoryError as error:
            raise DeviceMemoryError(f"{self.info.name} is out of memory: {error}", "set --memory lower") from error
        except cl.Error as error:
            raise DeviceError(f"{self.info.name} failed: {error}", "check its driver, or use --backend cpu") from error

    def holds(self, memory: object) -> bool:
        return isinstance(memory, OpenClBuffer) and memory.context is self.context

    def allocate(self, nbytes: int) -> OpenClBuffer:
        with self._guarded():
            return OpenClBuffer(self.context, cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes or 1), nbytes)

    def largest_buffer(self) -> int:
        return self._device.max_mem_alloc_size

    def upload(self, source: HostBuffer, target: OpenClBuffer, start: int, nbytes: int) -> None:
        with self._guarded():
            cl.enqueue_copy(self.queue, target.handle, source.window(0, nbytes), dst_offset=start)

    def download(self, source: OpenClBuffer, start: int, nbytes: int, target: HostBuffer) -> None:
        with self._guarded():
            cl.enqueue_copy(self.queue, target.window(0, nbytes), source.handle, src_offset=start)

    def kernel(self, source: Source) -> cl.Kernel:
        if source not in self._kernels:
            with clock.stage("compile"), self._compiling:
                if source not in self._kernels:
                    self._kernels[source] = compiler.build(self.context, source)
        return self._kernels[source]

    def launch(self, source: Source, groups: int, buffers: Sequence[OpenClBuffer], words: bytes) -> None:
        kernel = self.kernel(source)
        with self._guarded(), self._launching:  # a kernel's arguments are state that the threads share
            for index, buffer in enumerate(buffers):
                kernel.set_arg(index, buffer.handle)
            kernel.set_arg(len(buffers), words)
            cl.enqueue_nd_range_kernel(self.queue, kernel, (groups * source.threads,), (source.threads,))

    def wait(self) -> None:
        with self._guarded():
            self.queue.finish()
