"""A status flag that kernels write straight to host memory, so that clearing and reading it cost no transfer."""

import threading
from functools import partial

import cupy

from tilecli.backend import tape
from tilecli.backend.protocol import StatusFlag
from tilecli.views import View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_kernels import dtypes

_thread = threading.local()
# A flag has this many bytes, for kernels that each vote in their own.
_CLEARED = bytes(32)


class PinnedFlag(CudaBuffer):
    def __init__(self, device: CudaDevice) -> None:
        pinned = device.staging(len(_CLEARED))
        memory = cupy.cuda.UnownedMemory(pinned.address, pinned.nbytes, pinned, device.info.number)
        super().__init__(cupy.cuda.MemoryPointer(memory, 0), pinned.nbytes)
        self.votes = pinned.window(0, pinned.nbytes)
        with device.selected:
            self.sealed = cupy.cuda.Event(disable_timing=True)


def _own_flag(device: CudaDevice, purpose: str) -> PinnedFlag:
    """Returns this thread's flag for the purpose, cleared."""
    flags: dict[str, PinnedFlag] = vars(_thread)
    if (key := f"{purpose} {device.info.number}") not in flags:
        flags[key] = PinnedFlag(device)
    flags[key].votes[:] = _CLEARED
    return flags[key]


def _seal(device: CudaDevice, flag: PinnedFlag) -> None:
    device.selected.call(flag.sealed.record)


def _awaited(device: CudaDevice, quorum: int, is_sealed: bool, flag: PinnedFlag) -> bool:
    if is_sealed:
        device.selected.call(flag.sealed.synchronize)
    else:
        device.wait()
    return len(bytes(flag.votes).replace(b"\0", b"")) >= quorum


class PinnedStatus(StatusFlag):
    """A status flag in pinned memory. The flags that one thread has armed at once must differ in `purpose`.

    It is set once a `quorum` of its bytes are not zero.
    """

    _device: CudaDevice
    _is_sealed = False

    def __init__(self, device: CudaDevice, purpose: str = "fault", quorum: int = 1) -> None:
        super().__init__(device)
        self._purpose, self._quorum = purpose, quorum

    def seal(self) -> None:
        tape.perform(partial(_seal, self._device), self.arm().memory)
        self._is_sealed = True

    def _lowered(self) -> View:
        self._is_sealed = False
        return View.dense(tape.produce(partial(_own_flag, self._device, self._purpose)), dtypes.BOOL, ())

    def _is_raised(self, flag: View) -> bool:
        return tape.perform(partial(_awaited, self._device, self._quorum, self._is_sealed), flag.memory)
