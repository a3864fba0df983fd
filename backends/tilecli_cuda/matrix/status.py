"""A status flag that kernels write straight to host memory, so that clearing and reading it cost no transfer."""

import threading
from functools import partial

import cupy

from tilecli.backend import tape
from tilecli.matrix.engine import StatusFlag
from tilecli.views import View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_kernels import dtypes

_thread = threading.local()


class PinnedFlag(CudaBuffer):
    def __init__(self, device: CudaDevice) -> None:
        pinned = device.staging(1)
        memory = cupy.cuda.UnownedMemory(pinned.address, 1, pinned, device.info.number)
        super().__init__(cupy.cuda.MemoryPointer(memory, 0), 1)
        self.byte = pinned.window(0, 1)


def _own_flag(device: CudaDevice, purpose: str) -> PinnedFlag:
    """Returns this thread's flag for the purpose, cleared."""
    flags: dict[str, PinnedFlag] = vars(_thread)
    if (key := f"{purpose} {device.info.number}") not in flags:
        flags[key] = PinnedFlag(device)
    flags[key].byte[0] = 0
    return flags[key]


def _awaited(device: CudaDevice, flag: PinnedFlag) -> bool:
    device.wait()
    return bool(flag.byte[0])


class PinnedStatus(StatusFlag):
    """A status flag in pinned memory. The flags that one thread has armed at once must differ in `purpose`."""

    _device: CudaDevice

    def __init__(self, device: CudaDevice, purpose: str = "fault") -> None:
        super().__init__(device)
        self._purpose = purpose

    def _lowered(self) -> View:
        return View.dense(tape.produce(partial(_own_flag, self._device, self._purpose)), dtypes.BOOL, ())

    def _is_raised(self, flag: View) -> bool:
        return tape.perform(partial(_awaited, self._device), flag.memory)
