"""What devices that run generated C share: everything above compiling and launching C source."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilecli.backend import slots, tape
from tilecli.backend.protocol import Device
from tilecli.system import clock
from tilecli.views import View
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu.frame import Launch, Target
from tilecli_kernels.gpu.launches import plan_launch
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Kernel


class GpuDevice(Device):
    """A device that runs generated C. Its buffers have an `address`; if that is hidden, any multiple of 16 will do."""

    target: Target
    # How many groups it can run with none sharing a processor.
    processors: int = 1
    folds_blocks = True
    engine_class = "tilecli.matrix.tiled:TiledEngine"

    def __init__(self) -> None:
        self._kernels: dict[Source, Any] = {}
        self._building: dict[Source, threading.Lock] = {}

    @abstractmethod
    def build(self, source: Source, buffers: int, argument_bytes: int) -> Any:
        """Compiles a kernel that takes so many buffers, and a struct of so many bytes."""

    def built(self, source: Source, buffers: int, argument_bytes: int) -> Any:
        """Returns a source's compiled kernel. Each is built once, and different ones side by side."""
        if source not in self._kernels:
            with clock.stage("compile"), self._building.setdefault(source, threading.Lock()):
                if source not in self._kernels:
                    self._kernels[source] = self.build(source, buffers, argument_bytes)
        return self._kernels[source]

    @abstractmethod
    def launcher(self, source: Source, groups: int, buffers: int, argument_bytes: int) -> Callable[..., None]:
        """Returns a function that takes the struct's bytes, then the buffers, and starts what `built` gives."""

    def launching(self, source: Source, groups: int, buffers: Sequence[Any], arguments: bytes) -> Callable[[], None]:
        """Returns a launch, ready to start."""
        return partial(
            tape.perform, partial(self.launcher(source, groups, len(buffers), len(arguments)), arguments), *buffers
        )

    def launch(self, source: Source, groups: int, buffers: Sequence[Any], arguments: bytes) -> None:
        self.launching(source, groups, buffers, arguments)()

    def _plan(self, kernel: Kernel, views: Sequence[View]) -> tuple[Launch, list[int]]:
        starts = [view.offset * (1 if view.memory is None else view.dtype.size) for view in views]
        misalignments = [
            0 if view.memory is None else (view.memory.address + start) % VECTOR_BYTES
            for view, start in zip(views, starts, strict=True)
        ]
        geometry = Geometry(views[0].shape, tuple([view.strides for view in views]))
        return plan_launch(kernel, geometry, tuple(misalignments), self.target), starts

    def source(self, kernel: Kernel, views: Sequence[View]) -> str:
        return self._plan(kernel, views)[0].source.text

    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        launch, starts = self._plan(kernel, views)
        buffers = [view.memory for view in views if view.memory is not None]
        pack, fixed, (job, filled) = launch.varying.pack, launch.fixed, slots.unfilled(scalars)
        start = self.launcher(launch.source, launch.groups, len(buffers), launch.varying.size + len(fixed))
        tape.perform(lambda job, *buffers: start(pack(*starts, *filled(job)) + fixed, *buffers), job, *buffers)
