"""What a backend plugin provides. docs/backends.md walks through writing one."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tilecli.backend import tape
from tilecli.host import HostBuffer
from tilecli.system import limits
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Kernel

if TYPE_CHECKING:
    from tilecli.backend.arrays import Arrays

PROTOCOL_VERSION = 1


class DeviceInfo(NamedTuple):
    backend: str
    number: int
    name: str
    is_gpu: bool
    memory: int
    # Why this device cannot keep tilecli's promises, if it cannot.
    problem: str | None = None


class ArrayLibrary(NamedTuple):
    """A NumPy-like library that computes on a device, and shares no arithmetic with the backend's kernels."""

    # Its module, such as `cupy`.
    namespace: Any
    # A block in which it computes on this device.
    selected: AbstractContextManager[None]
    # Gives a view of the device's memory as one of its arrays, without a copy.
    array_of: Callable[[View], Any]


class Device(ABC):
    """One device. Calls come from several threads at once; those of one thread take effect in order.

    The defaults are those of a device that computes in host memory and finishes each call before it returns.
    """

    info: DeviceInfo
    # How files stream through it: the threads that each move one chunk, and the bytes of a chunk's operands together.
    workers: int = 1
    chunk_bytes: int = 1 << 22
    # Whether it tells `tape` of each launch, allocation and transfer, so that a repeated job can be replayed.
    # Its launches must then take their scalars through `tape.unfilled`, as one tape serves any values.
    replays: bool = False
    # Whether its folds may run along the last two axes, as `Kernel.reduced_axes` then says. That saves a pass.
    folds_blocks: bool = False
    # The class of its matrix engines, spelt as an entry point is. Only a matrix routine imports it.
    engine_class: str = "tilecli.matrix.engine:Engine"

    @abstractmethod
    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        """Starts a kernel on one view for each of its ports. They have one shape, not empty, and lie on the device."""

    def source(self, kernel: Kernel, views: Sequence[View]) -> str:
        """Returns the text that `run` would compile."""
        return ""

    def matrix_engine(self) -> Any:
        """Returns a new `Engine` for one matrix routine. The default one works through `run`, slowly."""
        module, _, name = self.engine_class.partition(":")
        return getattr(import_module(module), name)(self)

    def arrays_like(self, array: Any) -> "Arrays | None":
        """Returns how it takes and returns arrays of this one's library, if it can. The array has DLPack's methods."""
        return None

    def array_library(self) -> ArrayLibrary | None:
        """Returns the library in which `--check` and `--judge` may work out large products. Else they use NumPy."""
        return None

    def holds(self, memory: object) -> bool:
        """Tells whether kernels reach this memory directly."""
        return isinstance(memory, HostBuffer)

    def allocate(self, nbytes: int) -> Any:
        """Returns uninitialised memory, freed with its last reference, or raises `DeviceMemoryError`."""
        return HostBuffer.allocate(nbytes)

    def capacity(self) -> int:
        """Returns the bytes that a job may allocate now; one buffer may take up to `largest_buffer` of them."""
        return min(self.info.memory // 2, limits.memory_budget())

    def largest_buffer(self) -> int:
        return self.info.memory

    def staging(self, nbytes: int) -> HostBuffer:
        """Returns host memory that transfers at full speed."""
        return HostBuffer.allocate(nbytes)

    def upload(self, source: HostBuffer, target: Any, start: int, nbytes: int) -> None:
        """Copies the first bytes of `source` to `target` from byte `start`, and waits for that."""
        target.window(start, nbytes)[:] = source.window(0, nbytes)

    def download(self, source: Any, start: int, nbytes: int, target: HostBuffer) -> None:
        """Copies bytes of `source`, from byte `start`, to the start of `target`, and waits for that."""
        target.window(0, nbytes)[:] = source.window(start, nbytes)

    def clear(self, buffer: Any, nbytes: int) -> None:
        """Starts setting a buffer's first bytes to zero."""
        self.upload(HostBuffer.allocate(nbytes), buffer, 0, nbytes)

    def wait(self) -> None:  # noqa: B027
        """Returns when all that this thread started has finished."""

    def time(self, work: Callable[[], object]) -> float:
        """Returns the seconds that the device spends on what `work` starts."""
        self.wait()
        began = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - began

    def empty(self, dtype: DType, shape: Shape) -> View:
        return View.dense(self.allocate(math.prod(shape) * dtype.size), dtype, shape)

    def zeros(self, dtype: DType, shape: Shape) -> View:
        view = self.empty(dtype, shape)
        tape.perform(partial(self.clear, nbytes=view.nbytes), view.memory)
        return view

    def status_flag(self) -> "StatusFlag":
        return StatusFlag(self)

    def read_flags(self, flags: View) -> bytes:
        """Returns the bytes of status flags from `zeros`, once all that this thread started has finished."""
        return tape.perform(partial(self._first_bytes, nbytes=flags.nbytes), flags.memory)

    def _first_bytes(self, buffer: Any, nbytes: int) -> bytes:
        copy = self.staging(nbytes)
        self.download(buffer, 0, nbytes, copy)
        return bytes(copy.window(0, nbytes))


class StatusFlag:
    """A flag that kernels may set, and seldom do."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._flag: View | None = None

    def arm(self) -> View:
        """Returns the flag, for a kernel that is about to start."""
        if self._flag is None:
            self._flag = self._lowered()
        return self._flag

    def seal(self) -> None:
        """Says that no later kernel sets it, so that `is_set` need not wait for those."""

    def is_set(self) -> bool:
        """Tells whether it was set since the last call. This waits for the device only if it was armed."""
        flag, self._flag = self._flag, None
        return flag is not None and self._is_raised(flag)

    def _lowered(self) -> View:
        return self._device.zeros(dtypes.BOOL, ())

    def _is_raised(self, flag: View) -> bool:
        return any(self._device.read_flags(flag))


class Backend(Protocol):
    """The module that a `tilecli.backends` entry point names. Its functions raise `DeviceError` with a hint."""

    PROTOCOL_VERSION: int

    def devices(self) -> list[DeviceInfo]: ...

    def open_device(self, info: DeviceInfo) -> Device: ...
