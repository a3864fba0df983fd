"""The transfer pipeline: threads that each read, upload, compute, download and write one chunk after another."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilecli.backend.protocol import Device
from tilecli.files import FileStorage
from tilecli.host import HostBuffer
from tilecli.runtime import chunks
from tilecli.runtime.chunks import Box, Traffic
from tilecli.system import clock, threads
from tilecli.views import Shape, View

# Told the share of a pass that is done, from any thread.
Progress = Callable[[float], None]

# With these and the interpreter, a job on the CPU stays under 400 MiB on any number of cores.
_MOST_IN_CHUNKS = 96 << 20
# A plain transfer gains nothing from more, and a GPU's staging buffers take time to pin.
_MOST_IN_TRANSFER = 32 << 20
_HOST_BAND, _MOST_BESIDE_BAND = 268 << 20, 26 << 20
_GPU_BAND = 1 << 30
# Below this, a thread spends more time in Python than in moving bytes, so fewer threads get larger chunks.
_LEAST_CHUNK = 1 << 20
# A chunk whose views cross needs long runs along two axes, but should still fit in a cache.
_LEAST_CROSSING, _MOST_CROSSING = 4224 << 10, 13 << 20
# A chunk of short runs grows up to this size, while doubling it saves this share of the time that copying it takes.
_MOST_IN_SHORT_RUNS, _LEAST_SAVING = 18 << 20, 0.2
# A band fits in no cache. Its fresh pages and its trip through memory cost as much as copying it this many times.
_BAND_COST = 3


class Lane:
    """A lane is the staging buffer and the device buffer through which one thread moves one view's chunks."""

    def __init__(self, device: Device, nbytes: int, *, on_device: bool = True) -> None:
        self._device = device
        self._staging = device.staging(nbytes)
        self._shares_memory = device.holds(self._staging)
        self._buffer = device.allocate(nbytes) if on_device and not self._shares_memory else self._staging
        self._holding: tuple[int, Shape] | None = None
        self._rooms: dict[Shape, tuple[View, memoryview]] = {}

    def _room(self, part: View) -> tuple[View, memoryview]:
        """The views are cached by shape, as the time that a chunk holds the GIL limits the number of threads."""
        if part.shape not in self._rooms:
            self._rooms[part.shape] = part.packed(self._buffer), self._staging.window(0, part.nbytes)
        return self._rooms[part.shape]

    def room_for(self, part: View) -> View:
        return self._room(part)[0]

    def bring(self, part: View) -> View:
        local, window = self._room(part)
        if self._holding != (part.offset, part.shape):  # a broadcast operand is the same for many boxes
            self.fetch(part, local, window)
            self._holding = part.offset, part.shape
        return local

    def deliver(self, part: View) -> None:
        self.store(part, *self._room(part))

    def window(self, local: View) -> memoryview:
        """Returns the host memory through which one run on the device passes."""
        buffer: HostBuffer = local.memory if self._shares_memory else self._staging
        return buffer.window(local.offset * local.dtype.size if self._shares_memory else 0, local.nbytes)

    def fetch(self, far: View, local: View, window: memoryview) -> None:
        with clock.stage("read"):
            far.memory.read(far, window)
        if not self._shares_memory:
            with clock.stage("upload"):
                self._device.upload(self._staging, local.memory, local.offset * local.dtype.size, len(window))

    def store(self, far: View, local: View, window: memoryview) -> None:
        if not self._shares_memory:
            with clock.stage("download"):
                self._device.download(local.memory, local.offset * local.dtype.size, len(window), self._staging)
        with clock.stage("write"):
            far.memory.write(far, window)


# `Lane.fetch` or `Lane.store`.
Move = Callable[[Lane, View, View, memoryview], None]


def _crossing_chunk(shape: Shape, traffic: Sequence[Traffic], *budgets: int) -> Shape:
    """Chooses between two budgets. The larger strains the cache, so it must save as much as a copy would cost."""
    small, large = (chunks.crossable(shape, traffic, budget) for budget in budgets)
    saved = chunks.overhead(traffic, small) - chunks.overhead(traffic, large)
    return large if saved > chunks.box_bytes(traffic, large) / math.prod(large) else small


def _chunk_of_long_runs(shape: Shape, traffic: Sequence[Traffic], budget: int, most: int) -> Shape:
    """Outgrows the budget where that saves many reads, as when a chunk takes a little of each frame in a stack."""
    extents = chunks.box_extents(shape, traffic, budget)
    stacks = [each for each in traffic if each.layers(len(shape)) > 1]
    while stacks and extents != shape and budget < most:
        larger = chunks.box_extents(shape, traffic, budget := min(2 * budget, most))
        saved = chunks.overhead(stacks, extents) - chunks.overhead(stacks, larger)
        if saved < _LEAST_SAVING * chunks.box_bytes(traffic, extents) / math.prod(extents):
            break
        extents = larger
    return extents


def _cut(
    device: Device, shape: Shape, traffic: Sequence[Traffic], room: int, *, crossing: bool = False
) -> tuple[Shape, int]:
    """Returns the extents of a chunk, and how many threads may each have one."""
    room = min(room, _MOST_IN_CHUNKS)
    share, largest = room // device.workers, min(device.largest_buffer(), room)
    if crossing:
        small = min(_LEAST_CROSSING, room // 2, largest)
        extents = _crossing_chunk(shape, traffic, small, min(_MOST_CROSSING, max(share, small), largest))
    else:
        most = min(max(share, _LEAST_CHUNK), largest)
        extents = _chunk_of_long_runs(shape, traffic, min(device.chunk_bytes, most), min(_MOST_IN_SHORT_RUNS, most))
    if extents == shape:
        return extents, 1
    most = room // (chunks.box_bytes(traffic, extents) or 1)
    return extents, max(min(device.workers, chunks.box_count(shape, extents), most), 1)


class Transfer:
    """Moves parts of a view, as they are, to or from packed memory on the device."""

    def __init__(self, device: Device, largest: View, room: int) -> None:
        self._device, self._order = device, tuple(largest.storage_order)
        ordered, room = largest.rearranged(self._order), min(room, _MOST_IN_TRANSFER)
        # As if it had no gaps, so that each chunk is one run on the device.
        self._extents, count = _cut(device, ordered.shape, [Traffic(ordered.packed(None), chunks.READ)], room)
        nbytes = math.prod(self._extents) * largest.dtype.size
        self._lanes = [Lane(device, nbytes, on_device=False) for _ in range(count)]

    def run(self, far: View, local: View, move: Move) -> None:
        far, local, idle = far.rearranged(self._order), local.rearranged(self._order), self._lanes.copy()

        def worker(boxes: Iterator[Box]) -> None:
            lane = idle.pop()
            for box in boxes:
                far_part, local_part = chunks.parts((far, local), box)
                move(lane, far_part, local_part, lane.window(local_part))

        self._device.wait()
        threads.share(chunks.boxes(far.shape, self._extents), worker, len(idle))


class Pass:
    """Making a pass plans it; `allocated` takes all its buffers, so a device that lacks room fails early.

    An input that lies across the output, such as one in Fortran order, would give a chunk only short runs. It is
    fetched to the device a large band at a time instead, and the other views stream past that.
    """

    def __init__(self, device: Device, views: Sequence[View], inputs: int, shape: Shape, room: int) -> None:
        self._device, self._views, self._inputs, self._shape, self._room = device, views, inputs, shape, room
        self._traffic = {
            index: Traffic(view, chunks.READ if index < inputs else chunks.WRITE)
            for index, view in enumerate(views)
            if view.memory is not None and not device.holds(view.memory)
        }
        self._band, self._banded = shape, list[int]()
        self._chunk, self._workers = self._cut_band(shape, [])
        if self._chunk != shape and len(self._traffic) > 1:
            self._plan_crossing()
        self._chunked = [index for index in self._traffic if index not in self._banded]

    def _cut_band(self, band: Shape, banded: Sequence[int], *, crossing: bool = False) -> tuple[Shape, int]:
        traffic = [each for index, each in self._traffic.items() if index not in banded]
        walked = [view for index, view in enumerate(self._views) if view.memory and index not in self._traffic]
        walked += [self._traffic[index].part(band).packed(None) for index in banded]
        traffic += [Traffic(view, chunks.WALK, takes_room=False) for view in walked]
        # The other half is for a band, or for what the work itself allocates.
        room = min(self._room // 2, _MOST_BESIDE_BAND) if banded else self._room // 2
        return _cut(self._device, band, traffic, room, crossing=crossing)

    def _plan_crossing(self) -> None:
        """Chooses larger chunks, or bands where those cost less, for inputs that lie across the output."""
        traffic = self._traffic
        lead = max(traffic.values(), key=lambda each: (each.run_cost, each.view.nbytes))
        natural, _ = _cut(self._device, self._shape, [lead], self._room // 2)
        most_runs = 2 * lead.runs(natural)[0]
        inputs = {index: each for index, each in traffic.items() if index < self._inputs}
        banded = [n for n, each in inputs.items() if each.runs(natural)[0] > most_runs * each.layers(len(natural))]
        if not banded:
            return
        self._chunk, self._workers = self._cut_band(self._shape, [], crossing=True)
        most = _GPU_BAND if self._device.info.is_gpu else _HOST_BAND
        budget = min(most, self._room // 2, self._device.capacity() // 2, self._device.largest_buffer())
        weighed = [each._replace(takes_room=index in banded) for index, each in traffic.items()]
        least, shape = chunks.overhead(weighed, self._chunk), self._shape
        # Writes join up once a band has whole rows, which growing it step by step does not foresee.
        for axes in range(len(shape), max(len(shape) - 3, 0), -1):
            band = chunks.crossable(shape[:axes], weighed, budget) + shape[axes:]
            if (nbytes := chunks.box_bytes(weighed, band)) > budget:
                break
            chunk, workers = self._cut_band(band, banded, crossing=True)
            cost = sum(chunks.overhead([each], band if each.takes_room else chunk) for each in weighed)
            if (cost := cost + _BAND_COST * nbytes / math.prod(band)) < least:
                least, self._band, self._banded, self._chunk, self._workers = cost, band, banded, chunk, workers

    @property
    def nbytes(self) -> int:
        in_chunks = chunks.box_bytes([self._traffic[index] for index in self._chunked], self._chunk)
        return self._workers * in_chunks + chunks.box_bytes([self._traffic[i] for i in self._banded], self._band)

    def allocated(self) -> "Pass":
        device = self._device
        bands = {index: self._traffic[index].part(self._band) for index in self._banded}
        self._bands = {
            index: (device.allocate(band.nbytes), Transfer(device, band, self._room // 4 // len(bands)))
            for index, band in bands.items()
        }
        sizes = {index: self._traffic[index].part(self._chunk).nbytes for index in self._chunked}
        self._lanes = [{index: Lane(device, size) for index, size in sizes.items()} for _ in range(self._workers)]
        return self

    def run(self, work: Callable[[list[View]], None], progress: Progress | None) -> None:
        bands = chunks.box_count(self._shape, self._band)
        whole = [self._flowing(view) for view in self._views]
        for number, band in enumerate(chunks.boxes(self._shape, self._band)):
            views = chunks.parts(whole, band)
            for index, (memory, transfer) in self._bands.items():
                far, views[index] = views[index], views[index].packed(memory)
                transfer.run(far, views[index], Lane.fetch)
            self._run_band(views, work, progress and _within(progress, number, bands))

    def _flowing(self, view: View) -> View:
        """Returns a view of a pipe itself, in place of a copy of it, if each chunk takes the pipe's next bytes."""
        memory = view.memory
        if self._banded or self._chunk == self._shape or not (isinstance(memory, FileStorage) and memory.may_flow):
            return view
        order, cut = view.storage_order, [axis for axis, n in enumerate(self._chunk) if n < self._shape[axis]]
        is_in_order = not view.offset and view.is_packed and order == sorted(order) and set(cut) <= set(order)
        is_alone = sum(other.memory is memory for other in self._views) == 1
        if is_in_order and is_alone and Traffic(view, 0).runs(self._chunk)[0] == 1:
            return replace(view, memory=memory.flow() or memory)
        return view

    def _run_band(self, views: Sequence[View], work: Callable[[list[View]], None], progress: Progress | None) -> None:
        shape, idle = views[0].shape[: len(self._shape)], self._lanes.copy()
        count, done = chunks.box_count(shape, self._chunk), itertools.count(1)

        def worker(boxes: Iterator[Box]) -> None:
            lanes = idle.pop()
            for box in boxes:
                parts = chunks.parts(views, box)
                local = parts.copy()
                for index, lane in lanes.items():
                    local[index] = (lane.bring if index < self._inputs else lane.room_for)(parts[index])
                work(local)
                for index, lane in lanes.items():
                    if index >= self._inputs:
                        lane.deliver(parts[index])
                if progress:
                    progress(next(done) / count)
            self._device.wait()

        self._device.wait()
        threads.share(chunks.boxes(shape, self._chunk), worker, min(len(idle), count))


def _within(progress: Progress, number: int, count: int) -> Progress:
    return lambda share: progress((number + share) / count)
