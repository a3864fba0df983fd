"""Carries arrays between files, the host and a device in chunks, with the stages of different chunks overlapped."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilecli import chunks, clock, files, threads
from tilecli.backend.protocol import Device
from tilecli.host import HostBuffer
from tilecli.views import Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Kernel, Port, trace

# Told the share of a pass that is done, from any thread.
Progress = Callable[[float], None]

ALARM = Port(dtypes.BOOL, role="alarm")


@dataclass
class Machine:
    """A device and the limits under which a job uses it."""

    device: Device
    memory: int | None = None
    progress: Progress | None = None

    @property
    def budget(self) -> int:
        """The bytes that buffers may take."""
        return min(self.memory or 1 << 62, self.device.capacity())

    def holds(self, view: View) -> bool:
        return view.memory is None or self.device.holds(view.memory)

    def temporary(self, dtype: DType, shape: Shape) -> View:
        """Room for an intermediate result: on the device if it is a small part of the budget, else on disk."""
        nbytes = math.prod(shape) * dtype.size
        if nbytes <= 1 << 16 or nbytes <= min(self.budget // 4, self.device.largest_buffer()):
            return self.device.empty(dtype, shape)
        return files.scratch(dtype, shape)

    def stream(
        self, inputs: Sequence[View], outputs: Sequence[View], work: Callable[[list[View]], None], whole_axes: int = 0
    ) -> None:
        """Calls `work`, from several threads, on matching boxes of the inputs and outputs, brought to the device.

        The views share one shape but for their last `whole_axes` axes, which are never cut.
        """
        views = [*inputs, *outputs]
        shape = views[0].shape[: len(views[0].shape) - whole_axes]
        moved = [view for view in views if not self.holds(view)]
        if 0 in shape:
            return
        if not moved:
            self._timed(work, views)
            return
        workers = self.device.workers
        extents = chunks.box_extents(shape, moved, min(self.device.chunk_bytes, (self.memory or 1 << 62) // workers))
        count, done = chunks.box_count(shape, extents), 0
        whole = (slice(None),) * whole_axes
        first = (*next(chunks.boxes(shape, extents)), *whole)

        def worker(boxes: Iterator[chunks.Box]) -> None:
            nonlocal done
            carriers: list[_Carrier | None] = []
            for box in boxes:
                carriers = carriers or [
                    None if self.holds(v) else _Carrier(self.device, v[first].nbytes) for v in views
                ]
                parts = [view[(*box, *whole)] for view in views]
                local = [
                    part if carrier is None else carrier.bring(part) if index < len(inputs) else carrier.room_for(part)
                    for index, (part, carrier) in enumerate(zip(parts, carriers, strict=True))
                ]
                self._timed(work, local)
                for part, carrier in zip(parts[len(inputs) :], carriers[len(inputs) :], strict=True):
                    if carrier:
                        carrier.deliver(part)
                done += 1
                if self.progress:
                    self.progress(done / count)
            self.device.wait()

        self.device.wait()
        threads.share(chunks.boxes(shape, extents), worker, min(workers, count))

    def _timed(self, work: Callable[[list[View]], None], views: list[View]) -> None:
        if clock.current() is None:
            work(views)
            return
        with clock.stage("kernel"):
            work(views)
            self.device.wait()

    def run(
        self, kernel: Kernel, inputs: Sequence[View], outputs: Sequence[View], scalars: Sequence[float] = ()
    ) -> list[bool]:
        """Runs a map over views of one shape, wherever they lie. Its alarms come last; returns which were raised."""
        count = len(kernel.outputs) - len(outputs)
        alarms = []
        if count:
            flags, shape = (
                self.fetch(View.dense(HostBuffer.allocate(count), dtypes.BOOL, (count,))),
                [*inputs, *outputs][0].shape,
            )
            alarms = [flags.laid_out(shape, (0,) * len(shape), index) for index in range(count)]
        self.stream(inputs, [*outputs, *alarms], lambda views: self.device.run(kernel, views, scalars))
        return [bool(flag) for flag in self.to_host(flags).memory.window(0, count)] if count else []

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
        self._move(view, local, _Carrier.fetch)
        return local

    def store(self, local: View, target: View) -> None:
        """The inverse of `fetch`: `local` is on the device, laid out as `target.packed`."""
        self._move(target, local, _Carrier.store)

    def to_host(self, view: View) -> View:
        """The view, or a copy of its bytes in host memory."""
        if isinstance(view.memory, HostBuffer):
            return view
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

    def _move(self, far: View, local: View, step: "Callable[[_Carrier, View, View], None]") -> None:
        if not far.size:
            return
        order = tuple(far.storage_order)
        far, local = far.rearranged(order), local.rearranged(order)
        budget = min(self.device.chunk_bytes, (self.memory or 1 << 62) // self.device.workers)
        extents = chunks.box_extents(far.shape, [far], budget)

        def worker(boxes: Iterator[chunks.Box]) -> None:
            carrier = _Carrier(self.device, math.prod(extents) * far.dtype.size, on_device=False)
            for box in boxes:
                step(carrier, far[box], local[box])

        self.device.wait()
        threads.share(
            chunks.boxes(far.shape, extents), worker, min(self.device.workers, chunks.box_count(far.shape, extents))
        )


def _unchanged(x: Number) -> list[Number]:
    return [x]


class _Carrier:
    """One thread's buffers for one view's boxes."""

    def __init__(self, device: Device, nbytes: int, *, on_device: bool = True) -> None:
        self._device = device
        self._staging = device.staging(nbytes)
        self._shares_memory = device.holds(self._staging)
        self._buffer = device.allocate(nbytes) if on_device and not self._shares_memory else self._staging
        self._holding: tuple[int, Shape] | None = None

    def room_for(self, part: View) -> View:
        return part.packed(self._buffer)

    def bring(self, part: View) -> View:
        local = self.room_for(part)
        if self._holding != (part.offset, part.shape):  # a broadcast operand is the same for many boxes
            self.fetch(part, local)
            self._holding = part.offset, part.shape
        return local

    def deliver(self, part: View) -> None:
        self.store(part, self.room_for(part))

    def fetch(self, far: View, local: View) -> None:
        with clock.stage("read"):
            far.memory.read(far, self._window(local))
        if not self._shares_memory:
            with clock.stage("upload"):
                self._device.upload(self._staging, local.memory, local.offset * local.dtype.size, local.nbytes)

    def store(self, far: View, local: View) -> None:
        if not self._shares_memory:
            with clock.stage("download"):
                self._device.download(local.memory, local.offset * local.dtype.size, local.nbytes, self._staging)
        with clock.stage("write"):
            far.memory.write(far, self._window(local))

    def _window(self, local: View) -> memoryview:
        buffer: HostBuffer = local.memory if self._shares_memory else self._staging
        return buffer.window(local.offset * local.dtype.size if self._shares_memory else 0, local.nbytes)
