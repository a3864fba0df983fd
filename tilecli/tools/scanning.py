"""`compare` and `info` make one pass over their arrays in chunks, and reduce each with a compiled CPU kernel."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, NamedTuple, cast

from tilecli.backend import registry
from tilecli.declaration.command import Takes
from tilecli.declaration.parameter_types import TEXT, repeatable
from tilecli.host import HostBuffer
from tilecli.jobs.running import Session
from tilecli.reports.records import Record
from tilecli.runtime import chunks
from tilecli.runtime.executor import Executor, Progress
from tilecli.system import clock, threads
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes, folds, ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, Port, input_element, scalar_argument

# For each name, the kind of reduction and the term that one element adds to it.
Terms = Mapping[str, tuple[folds.Kind, Value]]
# A tally takes an element of each array, then some f64 scalars, and gives that element's terms.
Tally = Callable[..., Terms]

_GLOBS = repeatable(TEXT._replace(metavar="GLOB"))
Include = Annotated[tuple[str, ...], Takes(_GLOBS, "Of a checkpoint, take only the members that match.")]
Exclude = Annotated[tuple[str, ...], Takes(_GLOBS, "Of a checkpoint, pass over the members that match.")]

# Counts are summed in f32, which is exact up to 2**24.
_MOST_ELEMENTS = 1 << 20


class Chunk(NamedTuple):
    """A chunk is the same box of each array, in host memory, with its axes in the first array's storage order."""

    views: list[View]
    # Each element's offset in C order, as a view without memory.
    offsets: View
    # The arrays' axis that each of its own runs along.
    axes: tuple[int, ...]


def count_of(condition: Value) -> tuple[folds.Kind, Value]:
    return "sum", condition.to(ir.F32)


def peak_of(size: Value) -> tuple[folds.Kind, Value]:
    """The term is reduced to its maximum. It is never negative; `abs` says so, which makes that one instruction."""
    return "max", abs(size)


@cache
def _kernel(tally: Tally, ports: tuple[Port, ...], scalars: int) -> tuple[Kernel, tuple[str, ...]]:
    elements: list[Number] = [input_element(index, port) for index, port in enumerate(ports)]
    terms = tally(*elements, *(scalar_argument(index, ir.F64) for index in range(scalars)))
    results = tuple((parts(folds.fold(kind, term))[0].to(ir.F64),) for kind, term in terms.values())
    return Kernel(ports, (Port(dtypes.F64),) * len(results), (ir.F64,) * scalars, results), tuple(terms)


def _is_dense(view: View) -> bool:
    return view.strides == c_strides(view.shape)


class Scanner:
    """A scanner always runs on the CPU: a pass is bound by reading, and a device should not judge itself."""

    def __init__(self, session: Session, record: Record, memory: int | None) -> None:
        self.executor: Executor = session.executor_on(registry.Choice(registry.host_device()), record, memory)
        self._thread = threading.local()

    def scan(self, views: Sequence[View], visit: Callable[[Chunk], None], progress: Progress | None = None) -> None:
        """The views have one shape. `visit` sees each chunk of them once, from any of several threads."""
        shape, executor = views[0].shape, replace(self.executor, progress=progress or self.executor.progress)
        # A chunk's copies, and the three f64 for each element that `compare` may ask for, fit beside it.
        most = max(min(_MOST_ELEMENTS, executor.room // executor.device.workers // 128), 1 << 10)
        if 0 < views[0].size <= most and all(map(_is_dense, views)):  # planning a pass would take longer than making it
            offsets, axes = View(None, dtypes.I64, shape, c_strides(shape)), tuple(range(len(shape)))
            visit(Chunk([self._in_memory(view, index) for index, view in enumerate(views)], offsets, axes))
            return
        order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(views[0].strides[axis])))

        def work(given: list[View]) -> None:
            *arrays, offsets = (view.rearranged(order) for view in given)
            extents = chunks.filled(
                offsets.shape, [chunks.Traffic(View.dense(None, dtypes.U8, offsets.shape), 1)], most
            )

            def worker(boxes: Iterator[chunks.Box]) -> None:
                for box in boxes:
                    visit(Chunk([array[box] for array in arrays], offsets[box], order))

            count = chunks.box_count(offsets.shape, extents)
            threads.share(chunks.boxes(offsets.shape, extents), worker, min(executor.device.workers, count))

        executor.stream([*views, View(None, dtypes.I64, shape, c_strides(shape))], [], work)

    def _in_memory(self, view: View, index: int) -> View:
        if self.executor.holds(view):
            return view
        local = replace(view, memory=self.scratch(("whole", index), view.nbytes), offset=0)
        with clock.stage("read"):
            view.memory.read(view, local.memory.window(0, view.nbytes))
        return local

    def scratch(self, purpose: object, nbytes: int) -> HostBuffer:
        """Each thread has one buffer for each purpose, which its next call returns again."""
        buffers: dict[object, HostBuffer] = vars(self._thread).setdefault("buffers", {})
        if purpose not in buffers or buffers[purpose].nbytes < nbytes:
            buffers[purpose] = HostBuffer.allocate(nbytes)
        return buffers[purpose]

    def rows(self, chunk: Chunk) -> list[View]:
        """Each of the chunk's views becomes one row. A view that is not contiguous is copied first."""
        rows = []
        for index, view in enumerate(chunk.views):
            moving, dense = view.storage_order, c_strides(view.shape)
            if moving and any(n > 1 and a != b for n, a, b in zip(view.shape, view.strides, dense, strict=True)):
                copy = View.dense(self.scratch(index, view.size * view.dtype.size), view.dtype, view.shape)
                self.executor.copy(view, copy)
                view = copy
            rows.append(view.laid_out((view.size,), (1 if moving else 0,)))
        return rows

    def tally(self, tally: Tally, rows: Sequence[View], scalars: Sequence[float] = ()) -> dict[str, float]:
        """The rows are reduced to one total for each term. Kernels are cached by `tally`, so reuse that object."""
        kernel, names = _kernel(tally, tuple([row.port for row in rows]), len(scalars))
        totals = self.scratch("totals", 8 * len(names))
        outputs = [View(totals, dtypes.F64, rows[0].shape, (0,), index) for index in range(len(names))]
        self.executor.device.run(kernel, [*rows, *outputs], scalars)
        return dict(zip(names, totals.window(0, 8 * len(names)).cast("d"), strict=True))

    def tally_each(
        self, tally: Tally, vectors: Sequence[View], count: int, scalars: Sequence[float] = ()
    ) -> list[dict[str, float]]:
        """The vectors hold `count` small arrays of one size, end to end. One launch gives the totals of each."""
        shape = (count, vectors[0].size // count)
        rows = [self._in_memory(view, index).laid_out(shape, (shape[1], 1)) for index, view in enumerate(vectors)]
        kernel, names = _kernel(tally, tuple([row.port for row in rows]), len(scalars))
        totals = self.scratch("totals", nbytes := 8 * len(names) * count)
        outputs = [View(totals, dtypes.F64, shape, (len(names), 0), index) for index in range(len(names))]
        self.executor.device.run(kernel, [*rows, *outputs], scalars)
        values = totals.window(0, nbytes).cast("d", (count, len(names))).tolist()
        return [dict(zip(names, each, strict=True)) for each in cast(list[list[float]], values)]
