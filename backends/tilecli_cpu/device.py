"""Runs kernels in host memory."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tilecli import threads
from tilecli.backend.protocol import Device, DeviceInfo
from tilecli.host import HostBuffer
from tilecli.views import View
from tilecli_cpu.jit import Jit
from tilecli_cpu.memory import Pool
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm.frame import Launch
from tilecli_kernels.llvm.launches import plan_launch

if TYPE_CHECKING:
    from tilecli.matrix.engine import Engine

# Bringing in a thread takes about 100 µs, in which one core gets through this many elements.
_ELEMENTS_FOR_A_THREAD = 1 << 19
# Several pieces to a thread even out cores of different speed, and let Ctrl-C in.
_ELEMENTS_IN_A_PIECE = 1 << 22


class CpuDevice(Device):
    def __init__(self, info: DeviceInfo, jit: Jit | None = None) -> None:
        self.info = info
        self.workers = threads.core_count()
        # Small chunks stay in a core's cache, but more than eight threads would queue for the GIL between them.
        self.chunk_bytes = (3 if self.workers <= 8 else 6) << 20
        self._jit, self._pool = jit or Jit(), Pool()

    def allocate(self, nbytes: int) -> HostBuffer:
        return self._pool.allocate(nbytes)

    staging = allocate

    def matrix_engine(self) -> "Engine":
        from tilecli_cpu.blas import BlasEngine

        return BlasEngine(self)

    def _plan(self, kernel: Kernel, views: Sequence[View]) -> Launch:
        return plan_launch(
            kernel, Geometry(views[0].shape, tuple([view.strides for view in views])), self._jit.processor
        )

    def source(self, kernel: Kernel, views: Sequence[View]) -> str:
        return self._plan(kernel, views).source

    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        launch = self._plan(kernel, views)
        function = self._jit.function(launch.source)
        starts = [v.offset if v.memory is None else v.memory.address + v.offset * v.dtype.size for v in views]
        words = launch.varying.pack(*starts, *scalars) + launch.fixed
        size = views[0].size
        team = min(self.workers, size // _ELEMENTS_FOR_A_THREAD, launch.units)
        if team <= 1:
            function(words, 0, launch.units)
            return
        piece = -(-launch.units // (team * -(-size // (team * _ELEMENTS_IN_A_PIECE))))

        def work(begins: Iterator[int]) -> None:
            for begin in begins:
                function(words, begin, min(begin + piece, launch.units))

        threads.share(range(0, launch.units, piece), work, team)
