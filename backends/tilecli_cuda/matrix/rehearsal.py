"""Compiles a routine's kernels side by side, by first going through it on a stand-in for the GPU."""

import contextlib
import threading
from collections.abc import Callable

from tilecli.errors import TileError
from tilecli_cuda.device import CudaDevice
from tilecli_kernels.gpu.unit import Source


class Rehearsal(CudaDevice):
    """A stand-in for a GPU that launches nothing, but has a thread compile each kernel for the real one."""

    def __init__(self, device: CudaDevice) -> None:
        vars(self).update(vars(device))
        self._device, self._started = device, set[Source]()

    def resident_clusters(self, source: Source, buffers: int, argument_bytes: int) -> int:
        return self.processors // 2

    def launcher(self, source: Source, groups: int, buffers: int, argument_bytes: int) -> Callable[..., None]:
        if source not in self._started:
            self._started.add(source)
            with contextlib.suppress(RuntimeError):  # at a limit on threads, the real run builds it
                threading.Thread(target=self._build, args=(source, buffers, argument_bytes)).start()
        return lambda *_: None

    def _build(self, source: Source, buffers: int, argument_bytes: int) -> None:
        with contextlib.suppress(TileError):  # the real run meets it again, and reports it
            self._device.built(source, buffers, argument_bytes)
