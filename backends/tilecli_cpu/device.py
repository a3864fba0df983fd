"""Runs kernels in host memory."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from tilecli.backend import tape
from tilecli.backend.protocol import Device, DeviceInfo
from tilecli.host import HostBuffer
from tilecli.system import threads
from tilecli.views import View
from tilecli_cpu.jit import Jit
from tilecli_cpu.memory import Pool
from tilecli_cpu.thread_pool import ThreadPool
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm.frame import Launch
from tilecli_kernels.llvm.launches import plan_launch

if TYPE_CHECKING:
    from tilecli.matrix.engine import Engine


class CpuDevice(Device):
    replays = folds_blocks = True
    # Smaller chunks suit a cache better, but lose more than that to Python and to queueing for the GIL.
    chunk_bytes = 6 << 20

    def __init__(self, info: DeviceInfo, jit: Jit | None = None) -> None:
        self.info = info
        self.workers = threads.core_count()
        self.jit, self._pool = jit or Jit(), Pool()
        self.threads = ThreadPool(self.jit, self.workers)

    def allocate(self, nbytes: int) -> HostBuffer:
        return tape.produce(partial(self._pool.allocate, nbytes))

    def staging(self, nbytes: int) -> HostBuffer:
        tape.spoil()  # the host fills it
        return self._pool.allocate(nbytes)

    def clear(self, buffer: HostBuffer, nbytes: int) -> None:
        ctypes.memset(buffer.address, 0, nbytes)

    def _first_bytes(self, buffer: HostBuffer, nbytes: int) -> bytes:
        return ctypes.string_at(buffer.address, nbytes)

    def matrix_engine(self) -> "Engine":
        from tilecli_cpu.blas import BlasEngine

        return BlasEngine(self)

    def _plan(self, kernel: Kernel, views: Sequence[View]) -> Launch:
        return plan_launch(
            kernel, Geometry(views[0].shape, tuple([view.strides for view in views])), self.jit.processor
        )

    def source(self, kernel: Kernel, views: Sequence[View]) -> str:
        return self._plan(kernel, views).source

    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        launch = self._plan(kernel, views)
        pack, fixed, units = launch.varying.pack, launch.fixed, launch.units
        nbytes = views[0].size * sum(
            [view.dtype.size for view in views if view.memory is not None and any(view.strides)]
        )
        function = self.threads.sharing(self.jit.function(launch.source), units, nbytes)
        offsets = [view.offset * (1 if view.memory is None else view.dtype.size) for view in views]
        ports = [port for port, view in enumerate(views) if view.memory is not None]
        job, arguments = tape.unfilled(scalars)

        def start(job: Sequence[complex], *buffers: HostBuffer) -> None:
            starts = offsets.copy()
            for port, buffer in zip(ports, buffers):  # noqa: B905  (the keyword is a tenth of a small launch)
                starts[port] += buffer.address
            function(pack(*starts, *arguments(job)) + fixed, 0, units)

        tape.perform(start, job, *[views[port].memory for port in ports])
