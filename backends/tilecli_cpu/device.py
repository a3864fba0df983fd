"""Runs kernels in host memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tilecli import threads
from tilecli.backend import tape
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
    replays = True

    def __init__(self, info: DeviceInfo, jit: Jit | None = None) -> None:
        self.info = info
        self.workers = threads.core_count()
        # Small chunks stay in a core's cache, but more than eight threads would queue for the GIL between them.
        self.chunk_bytes = (3 if self.workers <= 8 else 6) << 20
        self._jit, self._pool = jit or Jit(), Pool()

    def allocate(self, nbytes: int) -> HostBuffer:
        return tape.produce(partial(self._pool.allocate, nbytes))

    def staging(self, nbytes: int) -> HostBuffer:
        tape.spoil()  # the host fills it
        return self._pool.allocate(nbytes)

    def matrix_engine(self) -> "Engine":
        from tilecli_cpu.blas import BlasEngine

        tape.spoil()
        return BlasEngine(self)

    def _plan(self, kernel: Kernel, views: Sequence[View]) -> Launch:
        return plan_launch(
            kernel, Geometry(views[0].shape, tuple([view.strides for view in views])), self._jit.processor
        )

    def source(self, kernel: Kernel, views: Sequence[View]) -> str:
        return self._plan(kernel, views).source

    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        launch = self._plan(kernel, views)
        function, size = self._jit.function(launch.source), views[0].size
        pack, fixed, units = launch.varying.pack, launch.fixed, launch.units
        offsets = [view.offset * (1 if view.memory is None else view.dtype.size) for view in views]
        ports = [port for port, view in enumerate(views) if view.memory is not None]
        team = min(self.workers, size // _ELEMENTS_FOR_A_THREAD, units)

        def start(*buffers: HostBuffer) -> None:
            starts = offsets.copy()
            for port, buffer in zip(ports, buffers):  # noqa: B905  (the keyword is a tenth of a small launch)
                starts[port] += buffer.address
            words = pack(*starts, *scalars) + fixed
            if team <= 1:
                function(words, 0, units)
            else:
                _share(partial(function, words), units, size, team)

        tape.perform(start, *[views[port].memory for port in ports])


def _share(function: Callable[[int, int], None], units: int, size: int, team: int) -> None:
    piece = -(-units // (team * -(-size // (team * _ELEMENTS_IN_A_PIECE))))

    def work(begins: Iterator[int]) -> None:
        for begin in begins:
            function(begin, min(begin + piece, units))

    threads.share(range(0, units, piece), work, team)
