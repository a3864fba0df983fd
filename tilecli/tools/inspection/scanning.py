"""What `compare` and `info` share: one pass over arrays in chunks, each tallied by a compiled kernel on the CPU."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from tilecli.backend import registry
from tilecli.host import HostBuffer
from tilecli.jobs.running import Session
from tilecli.reports.records import Record
from tilecli.runtime import chunks
from tilecli.runtime.executor import Executor
from tilecli.system import threads
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes, folds, ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, Port, input_element, scalar_argument

# From an element of each array and some f64 scalars: by name, how to combine a term over the elements, and the term.
Terms = Mapping[str, tuple[folds.Kind, Value]]
Tally = Callable[..., Terms]

# Counts are summed in f32, which is exact up to 2**24.
_MOST_ELEMENTS = 1 << 20


class Chunk(NamedTuple):
    """Matching boxes in host memory, with their axes in the first's storage order."""

    views: list[View]
    # Each element's offset in C order, as a view without memory.
    offsets: View


def count_of(condition: Value) -> tuple[folds.Kind, Value]:
    return "sum", condition.to(ir.F32)


def peak_of(size: Value) -> tuple[folds.Kind, Value]:
    """Of values that are not negative. The `abs` says so, and makes the maximum one instruction."""
    return "max", abs(size)


@cache
def _kernel(tally: Tally, ports: tuple[Port, ...], scalars: int) -> tuple[Kernel, tuple[str, ...]]:
    elements: list[Number] = [input_element(index, port) for index, port in enumerate(ports)]
    terms = tally(*elements, *(scalar_argument(index, ir.F64) for index in range(scalars)))
    results = tuple((parts(folds.fold(kind, term))[0].to(ir.F64),) for kind, term in terms.values())
    return Kernel(ports, (Port(dtypes.F64),) * len(results), (ir.F64,) * scalars, results), tuple(terms)


class Scanner:
    """It runs on the CPU whatever the backend: a pass is bound by reading, and a device should not judge itself."""

    def __init__(self, session: Session, record: Record, memory: int | None) -> None:
        self.executor: Executor = session.executor_on(
            registry.Choice(registry.choose("cpu", "0").device), record, memory
        )
        self._thread = threading.local()

    def scan(self, views: Sequence[View], visit: Callable[[Chunk], None]) -> None:
        """Calls `visit` from several threads."""
        shape, executor = views[0].shape, self.executor
        # A chunk's copies, and the three f64 for each element that `compare` may ask for, fit beside it.
        most = max(min(_MOST_ELEMENTS, executor.room // executor.device.workers // 128), 1 << 10)
        order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(views[0].strides[axis])))

        def work(given: list[View]) -> None:
            *arrays, offsets = (view.rearranged(order) for view in given)
            extents = chunks.filled(
                offsets.shape, [chunks.Traffic(View.dense(None, dtypes.U8, offsets.shape), 1)], most
            )

            def worker(boxes: Iterator[chunks.Box]) -> None:
                for box in boxes:
                    visit(Chunk([array[box] for array in arrays], offsets[box]))

            count = chunks.box_count(offsets.shape, extents)
            threads.share(chunks.boxes(offsets.shape, extents), worker, min(executor.device.workers, count))

        executor.stream([*views, View(None, dtypes.I64, shape, c_strides(shape))], [], work)

    def room(self, purpose: object, nbytes: int) -> HostBuffer:
        """Memory that this thread reuses."""
        rooms: dict[object, HostBuffer] = vars(self._thread).setdefault("rooms", {})
        if purpose not in rooms or rooms[purpose].nbytes < nbytes:
            rooms[purpose] = HostBuffer.allocate(nbytes)
        return rooms[purpose]

    def rows(self, chunk: Chunk) -> list[View]:
        """Each of its views as one row. One that is laid out otherwise is copied, by the kernel that transposes."""
        rows = []
        for index, view in enumerate(chunk.views):
            moving, dense = view.storage_order, c_strides(view.shape)
            if moving and any(n > 1 and a != b for n, a, b in zip(view.shape, view.strides, dense, strict=True)):
                copy = View.dense(self.room(index, view.size * view.dtype.size), view.dtype, view.shape)
                self.executor.copy(view, copy)
                view = copy
            rows.append(view.laid_out((view.size,), (1 if moving else 0,)))
        return rows

    def tally(self, tally: Tally, rows: Sequence[View], scalars: Sequence[float] = ()) -> dict[str, float]:
        """The function is traced once for each set of types, so it should be a lasting object."""
        kernel, names = _kernel(tally, tuple([row.port for row in rows]), len(scalars))
        totals = self.room("totals", 8 * len(names))
        outputs = [View(totals, dtypes.F64, rows[0].shape, (0,), index) for index in range(len(names))]
        self.executor.device.run(kernel, [*rows, *outputs], scalars)
        return dict(zip(names, totals.window(0, 8 * len(names)).cast("d"), strict=True))
