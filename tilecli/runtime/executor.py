"""Decides where a job's data lives, moves it there whole or in chunks, and retries in less memory."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tilecli import files
from tilecli.backend import tape
from tilecli.backend.protocol import Device
from tilecli.errors import DeviceMemoryError, InputError
from tilecli.host import HostBuffer
from tilecli.runtime.pipeline import Lane, Move, Pass, Transfer
from tilecli.runtime.pipeline import Progress as Progress
from tilecli.system import clock
from tilecli.views import Shape, View, c_strides
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Kernel, Port, trace

Result = TypeVar("Result")
Elementwise = Callable[..., Sequence[Number]]

# The port of a status flag, which a kernel sets if a condition holds for any element.
ALARM = Port(dtypes.BOOL, role="alarm")
# Smaller pieces would spend all their time in Python.
_LEAST_ROOM = 1 << 16
# Up to these sizes, planning a job's chunks takes longer than overlapping them saves.
_SMALL_INPUTS, _SMALL_OUTPUTS = 8 << 20, 4 << 20
# With files for inputs, a larger intermediate result goes to a file too.
_MOST_BYTES_BESIDE_FILES = 32 << 20
# Up to this size, cutting a transfer into chunks for threads takes longer than it saves.
_MOVED_AT_ONCE = 4 << 20


@dataclass
class Executor:
    """An executor runs a job's work on one device, within a limit on memory."""

    device: Device
    memory: int | None = None
    progress: Progress | None = None
    # The bytes of `memory` that temporaries and earlier jobs' results have taken.
    reserved: int = 0
    # Sees each finished piece of a matrix routine's result, on the device and from any thread.
    on_result: Callable[[View], None] | None = None

    @property
    def room(self) -> int:
        """Returns the bytes of `memory` that are left for transfers and kernels."""
        return max(self.memory - self.reserved, self.memory // 2, 1) if self.memory else 1 << 62

    @property
    def budget(self) -> int:
        """Returns the bytes that buffers may take."""
        return min(self.room, self.device.capacity())

    def holds(self, view: View) -> bool:
        return view.memory is None or self.device.holds(view.memory)

    def can_replay(self, views: Sequence[View]) -> bool:
        """Tells whether work on these views is made of launches alone, which the device can capture."""
        return self.device.replays and not self.memory and all([self.device.holds(view.memory) for view in views])  # noqa: C419

    def temporary(self, dtype: DType, shape: Shape, beside: Sequence[View] = ()) -> View:
        """Returns room for an intermediate result: on the device if it is a small part of the budget, else on disk.

        The host's memory does not grow with the inputs `beside` it that stream from files.
        """
        nbytes = math.prod(shape) * dtype.size
        if nbytes > _MOST_BYTES_BESIDE_FILES and not self.device.info.is_gpu and not all(map(self.holds, beside)):
            return files.scratch(dtype, shape)
        fits = not self.memory or self.reserved + nbytes <= self.memory // 2
        if nbytes <= _LEAST_ROOM or (fits and self.is_small(nbytes)):
            with contextlib.suppress(DeviceMemoryError):
                view = self.device.empty(dtype, shape)
                self.reserved += nbytes
                return view
        return files.scratch(dtype, shape)

    def lasting(self, dtype: DType, shape: Shape, file: View | None) -> View:
        """Returns room for a result that later jobs take: on the device while half of it stays free, else in a file."""
        if math.prod(shape) * dtype.size + self.reserved > (self.memory or self.device.info.memory // 2) // 2:
            return file or files.scratch(dtype, shape)
        room = self.temporary(dtype, shape)
        return file if file and not self.holds(room) else room

    def stage(
        self, inputs: Sequence[View], outputs: Sequence[View], work: Callable[[Sequence[View], Sequence[View]], None]
    ) -> None:
        """Calls `work` on a job's inputs and outputs. A small job gets copies on the device, so it can be replayed."""
        if (
            not (self.memory or all(map(self.holds, [*inputs, *outputs])))
            and sum([view.nbytes for view in inputs]) <= _SMALL_INPUTS
            and sum([view.nbytes for view in outputs]) <= _SMALL_OUTPUTS
        ):
            try:
                local = [self.room_for(view) for view in outputs]
                work([self.fetch(view) for view in inputs], local)
            except (InputError, DeviceMemoryError):
                pass  # on the files themselves, the job names the one at fault, or takes less room
            else:
                for room, target in zip(local, outputs, strict=True):
                    self.deliver(room, target)
                return
        work(inputs, outputs)

    def fit(
        self,
        views: Sequence[View],
        resident: Callable[[], None] | None,
        in_pieces: Callable[[int], None],
        footprint: int,
    ) -> None:
        """Runs a matrix routine: `resident` if its views are on the device and it fits, else `in_pieces` on a budget.

        `footprint` is the most bytes that the routine could use.
        """
        if resident and self.memory is None and all(map(self.holds, views)):
            with contextlib.suppress(DeviceMemoryError):
                return resident()
        return _retrying(in_pieces, max(self.budget, _LEAST_ROOM), lambda budget: footprint)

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
            planned = partial(Pass, self.device, views, len(inputs), shape)
            # A pass takes half of its room.
            ready = _retrying(lambda room: planned(room).allocated(), self.room, lambda room: 2 * planned(room).nbytes)
            ready.run(partial(self._timed, work), self.progress)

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
        """Runs a kernel over views, wherever they lie. Its status flags come last; returns which were set.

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
        raised = self.device.read_flags(flags)
        if self.device.info.is_gpu:
            tape.postpone_reading(flags.memory)
        return [bool(flag) for flag in raised]

    def map(
        self,
        function: Elementwise,
        inputs: Sequence[View],
        outputs: Sequence[View],
        scalars: Sequence[tuple[ir.Type, float]] = (),
        *,
        alarms: int = 0,
        saturate: bool = False,
    ) -> list[bool]:
        """Runs a function, as `kernel_of` takes it, over views wherever they lie. Returns which flags were set."""
        kernel = kernel_of(function, inputs, outputs, [type for type, _ in scalars], alarms=alarms, saturate=saturate)
        return self.run(kernel, inputs, outputs, [value for _, value in scalars])

    def copy(self, source: View, target: View, *, saturate: bool = False) -> None:
        """Copies between any two places and layouts, rounding to the target's floating-point type."""
        self.map(_unchanged, [source], [target], saturate=saturate)

    def fetch(self, view: View) -> View:
        """Returns the view, or a copy of its bytes on the device, packed in the same storage order and byte order."""
        if self.holds(view):
            return view
        local = view.packed(self.device.allocate(view.nbytes))
        self._move(view, local, Lane.fetch)
        return local

    def fetch_if_room(self, view: View) -> View:
        """Fetches a view that will be read several times, if the device has plenty of room for it."""
        return self.fetch(view) if not (self.holds(view) or self.memory) and self.is_small(view.nbytes) else view

    def is_small(self, nbytes: int, budget: int | None = None) -> bool:
        """Tells whether so many bytes may stay on the device, leaving most of the budget for the work."""
        return nbytes <= min((budget or self.budget) // 4, self.device.largest_buffer())

    def room_for(self, target: View) -> View:
        """Returns the view if it is on the device, or else room there from which to `deliver` it."""
        if self.holds(target):
            return target
        memory = self.device.allocate(target.nbytes)
        is_dense = target.strides == c_strides(target.shape)
        return View.dense(memory, target.dtype, target.shape) if is_dense else target.packed(memory)

    def deliver(self, local: View, target: View) -> None:
        if local is not target:
            self.store(local, target)

    def store(self, local: View, target: View) -> None:
        """Copies a view on the device, which is laid out as `target.packed`, to its target."""
        self._move(target, local, Lane.store)

    def to_host(self, view: View) -> View:
        """Returns the view, or a copy of its bytes in host memory."""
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

    def _move(self, far: View, local: View, move: Move) -> None:
        tape.spoil()
        if 0 < far.nbytes <= min(_MOVED_AT_ONCE, self.room // 2):
            lane = Lane(self.device, 0 if isinstance(local.memory, HostBuffer) else far.nbytes, on_device=False)
            self.device.wait()
            move(lane, far, local, lane.window(local))
        elif far.size:
            Transfer(self.device, far, self.room // 2).run(far, local, move)


def kernel_of(
    function: Elementwise,
    inputs: Sequence[View],
    outputs: Sequence[View],
    scalars: Sequence[ir.Type] = (),
    *,
    alarms: int = 0,
    saturate: bool = False,
) -> Kernel:
    """Traces a function, once for each set of types, so it should be a lasting object.

    The function takes an element of each input and then the scalars. It returns an element of each output, and then
    the condition of each status flag.
    """
    ports = tuple([view.port for view in outputs]) + (ALARM,) * alarms
    return trace(function, tuple([view.port for view in inputs]), ports, tuple(scalars), saturate)


def _retrying(attempt: Callable[[int], Result], budget: int, footprint: Callable[[int], int]) -> Result:
    """Halves the budget until an attempt fits, as a device may have less room than it said."""
    while True:
        try:
            return attempt(budget)
        except DeviceMemoryError:
            budget = min(budget, footprint(budget)) // 2
            if budget < _LEAST_ROOM:
                raise


def _unchanged(x: Number) -> list[Number]:
    return [x]
