"""Carries arrays between files, the host and a device in chunks, with the stages of different chunks overlapped."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from tilecli import files
from tilecli.backend import tape
from tilecli.backend.protocol import Device
from tilecli.errors import DeviceMemoryError
from tilecli.host import HostBuffer
from tilecli.runtime.pipeline import Carrier, Pass, Step, Transfer
from tilecli.runtime.pipeline import Progress as Progress
from tilecli.system import clock
from tilecli.views import Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Kernel, Port, trace

ALARM = Port(dtypes.BOOL, role="alarm")
_LEAST_ROOM = 1 << 16
# Up to this size, cutting a transfer into chunks for threads takes longer than it saves.
_MOVED_AT_ONCE = 4 << 20


@dataclass
class Executor:
    """A device and the limits under which a job uses it."""

    device: Device
    memory: int | None = None
    progress: Progress | None = None
    # The bytes of `memory` that temporaries have taken.
    kept: int = 0
    # Sees each finished piece of a matrix routine's result, on the device and from any thread.
    on_result: Callable[[View], None] | None = None

    @property
    def room(self) -> int:
        """What is left of `memory`."""
        return max(self.memory - self.kept, self.memory // 2, 1) if self.memory else 1 << 62

    @property
    def budget(self) -> int:
        """The bytes that buffers may take."""
        return min(self.room, self.device.capacity())

    def holds(self, view: View) -> bool:
        return view.memory is None or self.device.holds(view.memory)

    def temporary(self, dtype: DType, shape: Shape) -> View:
        """Room for an intermediate result: on the device if it is a small part of the budget, else on disk."""
        nbytes = math.prod(shape) * dtype.size
        fits = not self.memory or self.kept + nbytes <= self.memory // 2
        if nbytes <= _LEAST_ROOM or (fits and nbytes <= min(self.budget // 4, self.device.largest_buffer())):
            with contextlib.suppress(DeviceMemoryError):
                view = self.device.empty(dtype, shape)
                self.kept += nbytes
                return view
        return files.scratch(dtype, shape)

    def stream(
        self, inputs: Sequence[View], outputs: Sequence[View], work: Callable[[list[View]], None], whole_axes: int = 0
    ) -> None:
        """Calls `work`, from several threads, on matching boxes of the inputs and outputs, brought to the device.

        The views share one shape but for their last `whole_axes` axes, which are never cut.
        """
        views = [*inputs, *outputs]
        shape = views[0].shape[: len(views[0].shape) - whole_axes]
        if 0 in shape:
            return
        if all(map(self.holds, views)):
            self._timed(work, views)
        else:
            tape.spoil()
            self.device.wait()  # other threads' work is not queued behind this one's
            self._prepare(views, len(inputs), shape).run(partial(self._timed, work), self.progress)

    def _prepare(self, views: Sequence[View], inputs: int, shape: Shape) -> Pass:
        """A device that has less room than it said gets smaller chunks."""
        room = self.room
        while True:
            attempt = Pass(self.device, views, inputs, shape, room)
            try:
                attempt.allocate()
            except DeviceMemoryError:
                room = min(room // 2, attempt.nbytes)
                if room < _LEAST_ROOM:
                    raise
            else:
                return attempt

    def _timed(self, work: Callable[[list[View]], None], views: list[View]) -> None:
        if clock.current() is None:
            work(views)
            return
        with clock.stage("kernel"):
            work(views)
            self.device.wait()

    def run(
        self,
        kernel: Kernel,
        inputs: Sequence[View],
        outputs: Sequence[View],
        scalars: Sequence[float] = (),
        *,
        whole_axes: int = 0,
        pieces: Callable[[list[View]], Iterable[list[View]]] = lambda views: [views],
    ) -> list[bool]:
        """Runs a kernel over views, wherever they lie. Its alarms come last; returns which were raised.

        Each box that `stream` brings is cut by `pieces` into the views of one launch or more.
        """

        def work(views: list[View]) -> None:
            for piece in pieces(views):
                self.device.run(kernel, piece, scalars)

        count = len(kernel.outputs) - len(outputs)
        if not count:
            self.stream(inputs, outputs, work, whole_axes)
            return []
        flags = self.device.zeros(dtypes.BOOL, (count,))
        shape = [*inputs, *outputs][-1].shape
        alarms = [flags.laid_out(shape, (0,) * len(shape), index) for index in range(count)]
        self.stream(inputs, [*outputs, *alarms], work, whole_axes)
        return [bool(flag) for flag in self.device.read_flags(flags)]

    def map(
        self,
        function: Callable[..., Sequence[Number]],
        inputs: Sequence[View],
        outputs: Sequence[View],
        scalars: Sequence[tuple[ir.Type, float]] = (),
        *,
        alarms: int = 0,
        saturate: bool = False,
    ) -> list[bool]:
        """Runs a function as `kernel.trace` takes it; after the outputs' elements it returns each alarm's condition.

        The function is traced once for each set of types, so it should be a lasting object.
        """
        ports = tuple([view.port for view in outputs]) + (ALARM,) * alarms
        kernel = trace(
            function, tuple([view.port for view in inputs]), ports, tuple([type for type, _ in scalars]), saturate
        )
        return self.run(kernel, inputs, outputs, [value for _, value in scalars])

    def copy(self, source: View, target: View, *, saturate: bool = False) -> None:
        """Copies between any two places and layouts, rounding to the target's floating-point type."""
        self.map(_unchanged, [source], [target], saturate=saturate)

    def fetch(self, view: View) -> View:
        """The view, or a copy of its bytes on the device, packed in the same storage order and byte order."""
        if self.holds(view):
            return view
        local = view.packed(self.device.allocate(view.nbytes))
        self._move(view, local, Carrier.fetch)
        return local

    def store(self, local: View, target: View) -> None:
        """The inverse of `fetch`: `local` is on the device, laid out as `target.packed`."""
        self._move(target, local, Carrier.store)

    def to_host(self, view: View) -> View:
        """The view, or a copy of its bytes in host memory."""
        if isinstance(view.memory, HostBuffer):
            return view
        tape.spoil()
        copy = view.packed(HostBuffer.allocate(view.nbytes))
        if not view.nbytes:
            return copy
        if not self.holds(view):
            view.memory.read(view, copy.memory.window(0, view.nbytes))
        elif view.is_packed:
            self.device.download(view.memory, view.offset * view.dtype.size, view.nbytes, copy.memory)
        else:
            self.copy(view, copy)
        return copy

    def _move(self, far: View, local: View, step: Step) -> None:
        tape.spoil()
        if 0 < far.nbytes <= min(_MOVED_AT_ONCE, self.room // 2):
            carrier = Carrier(self.device, 0 if isinstance(local.memory, HostBuffer) else far.nbytes, on_device=False)
            self.device.wait()
            step(carrier, far, local, carrier.window(local))
        elif far.size:
            Transfer(self.device, far, self.room // 2).run(far, local, step)


def _unchanged(x: Number) -> list[Number]:
    return [x]
