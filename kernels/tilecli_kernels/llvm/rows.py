"""The CPU's kernels with reductions. A vector runs along one row, or across neighbouring rows if those are contiguous.

There is no scalar tail: the last vector is moved back to end with the data, and its repeated lanes count once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from tilecli_kernels import ir, passes
from tilecli_kernels.folds import Fold, Parts
from tilecli_kernels.geometry import Geometry, floor_power_of_two, leading_input, varying_ports
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm import short_rows
from tilecli_kernels.llvm.builder import Processor, vector_type
from tilecli_kernels.llvm.frame import Frame, Launch, Row, vector_width
from tilecli_kernels.passes import Pass

# Rows taken side by side; their running totals stay in the first-level cache.
TILE = 2048
# Vectors that are added plainly before their sum joins the total. Across rows each is a stream of its own, and more
# than the cache's ways would evict each other.
BATCH_ALONG, BATCH_ACROSS = 16, 8
MOST_CACHED_BYTES = 1 << 19


class Variant(NamedTuple):
    rank: int
    across: bool
    width: int
    caching: bool
    # The length of the runs that a row is made of, as `reduction_geometry` gives it.
    run: int
    varies: tuple[bool, ...]
    # Each port's stride from lane to lane, where it is compiled in.
    steps: tuple[int | None, ...]


def plan(kernel: Kernel, geometry: Geometry, run: int, processor: Processor) -> Launch:
    if not run and (launch := short_rows.plan(kernel, geometry, processor)):
        return launch
    *batch, rows, length = geometry.shape
    *_, row_stride, step = geometry.strides[leading_input(kernel, geometry)]
    width = vector_width(kernel)
    across = (step != 1 and row_stride == 1 and rows >= 8) or length < min(width, rows)
    if run:
        across, width = False, math.gcd(width, run)
    varies = varying_ports(geometry, run)
    cached = sum(value.type.bits // 8 for value in passes.schedule(kernel, varies, caching=True).cached)
    variant = Variant(
        rank=len(geometry.shape),
        across=across,
        width=min(width, floor_power_of_two(rows if across else length)),
        caching=not across and cached * length <= MOST_CACHED_BYTES,
        run=run,
        varies=varies,
        steps=tuple(geometry.inner_step(port, -2 if across else -1) for port in range(len(kernel.ports))),
    )
    units = math.prod(batch) * (-(-rows // TILE) if across else rows)
    return Launch.of(_source(kernel, variant, processor), units, kernel, geometry)


@cache
def _source(kernel: Kernel, variant: Variant, processor: Processor) -> str:
    return _RowWriter(Frame(processor, kernel, variant.rank), variant).source()


class Slot(NamedTuple):
    """A slot is the rows of one vector: the first row, and its place among the running totals."""

    row: str | int
    number: str | int


class _RowWriter:
    def __init__(self, frame: Frame, variant: Variant) -> None:
        self._frame, self._variant, self._width = frame, variant, variant.width
        self._schedule = passes.schedule(frame.kernel, variant.varies, caching=variant.caching)
        self._length, self._scalars = frame.shape[-1], frame.scalars(variant.width)
        rows = TILE if variant.across else variant.width
        self._totals = {
            reduction: [frame.stack(reduction.type, rows) for _ in reduction.start]
            for each in self._schedule.passes
            for reduction in each.reductions
        }
        padded = frame.index("add", self._length, variant.width)
        self._cached = {value: frame.stack(value.type, padded) for value in self._schedule.cached}

    def source(self) -> str:
        """Returns the kernel, whose units of work are rows, or tiles of rows."""
        frame, extents = self._frame, self._frame.shape[:-1]
        if self._variant.across:
            extents[-1] = frame.index("udiv", frame.index("add", extents[-1], TILE - 1), TILE)
        with frame.loop("%begin", "%end") as unit:
            coordinates = frame.coordinates(unit, extents)
            self._first = frame.index("mul", coordinates.pop(), TILE) if self._variant.across else "0"
            self._starts = [frame.address(port, coordinates) for port in range(len(frame.kernel.ports))]
            for each in self._schedule.passes:
                self._emit_pass(each)
            self._write_row_outputs()
        return frame.finish()

    @contextmanager
    def _slots(self) -> Iterator[Slot]:
        if not self._variant.across:
            yield Slot(0, 0)
            return
        frame, rows = self._frame, self._frame.shape[-2]
        count = frame.index("smin", frame.index("sub", rows, self._first), TILE)
        with frame.loop(0, count, self._width) as number:
            row = frame.index("add", self._first, number)
            yield Slot(frame.index("smin", row, frame.index("sub", rows, self._width)), number)

    def _vector_at(self, port: int, slot: Slot, column: str | int) -> tuple[Row, str | int]:
        frame, step = self._frame, self._variant.steps[port]
        if not self._variant.across:
            start = self._starts[port]
            if run := self._variant.run:
                start = frame.advance(port, start, frame.index("udiv", column, run), frame.strides[port][0])
                column = frame.index("urem", column, run)
            return Row(start, frame.strides[port][-1] if step is None else step), column
        start = frame.advance(port, self._starts[port], column, frame.strides[port][-1])
        return Row(start, frame.strides[port][-2] if step is None else step), slot.row

    def _evaluate(self, roots: Sequence[Value], known: Mapping[Value, str] | None = None) -> list[str]:
        return self._frame.evaluate(roots, known or {}, self._width)

    def _combine(self, reduction: Fold, a: Sequence[str], b: Sequence[str], *, of_terms: bool = False) -> list[str]:
        left, right = reduction.placeholders("left"), reduction.placeholders("right")
        joined = reduction.combined([left, right])
        if of_terms and reduction.kind == "max" and reduction.terms[0].op == "abs":
            # Without signs, numbers and NaN order as their bits do, which takes one instruction.
            joined = (ir.at_least(left[0].bits, right[0].bits).as_float,)
        return self._evaluate(joined, dict(zip(left + right, [*a, *b], strict=True)))

    def _load_total(self, reduction: Fold, slot: Slot, count: int) -> list[str]:
        return [
            self._frame.load(space, slot.number, reduction.type, self._width)
            for space in self._totals[reduction][:count]
        ]

    def _store_total(self, reduction: Fold, slot: Slot, values: Sequence[str]) -> None:
        for space, value in zip(self._totals[reduction], values, strict=False):
            self._frame.store(space, slot.number, reduction.type, self._width, value)

    def _row_values(self, wanted: Parts, slot: Slot) -> dict[Value, str]:
        known = dict(self._scalars)
        for value in ir.postorder(wanted, lambda each: () if each.op == "fold" else each.args):
            if value.op == "fold" and value not in known:
                reduction = Fold.behind(value)
                known |= zip(reduction.results, self._load_total(reduction, slot, len(reduction.terms)), strict=True)
            elif value.op == "input" and value not in known:
                port: int = value.attribute.port
                known |= self._frame.read(port, *self._vector_at(port, slot, 0), self._width)
        return dict(zip(wanted, self._evaluate(wanted, known), strict=True))

    def _emit_pass(self, row_pass: Pass) -> None:
        frame, across = self._frame, self._variant.across
        step, batch = (1, BATCH_ACROSS) if across else (self._width, BATCH_ALONG * self._width)
        with self._slots() as slot:
            for reduction in row_pass.reductions:
                self._store_total(reduction, slot, self._evaluate(reduction.start))
        with frame.loop(0, self._length, batch) as first, self._slots() as slot:
            known = self._row_values(row_pass.uniform, slot)
            last = frame.index("smin", frame.index("add", first, batch), self._length)
            identities = [part for reduction in row_pass.reductions for part in reduction.identity]
            types = [vector_type(part.type, self._width) for part in identities]
            with frame.carrying_loop(first, last, step, types, self._evaluate(identities)) as (index, carried):
                terms, before = self._elements(row_pass, slot, index, known), iter(carried)
                carried[:] = [
                    part
                    for reduction in row_pass.reductions
                    for part in self._combine(
                        reduction, [next(before) for _ in reduction.terms], terms[reduction], of_terms=True
                    )
                ]
            sums = iter(carried)
            for reduction in row_pass.reductions:
                state, added = reduction.placeholders("state", len(reduction.start)), reduction.placeholders("batch")
                values = [*self._load_total(reduction, slot, len(state)), *(next(sums) for _ in added)]
                bound = dict(zip(state + added, values, strict=True))
                self._store_total(reduction, slot, self._evaluate(reduction.accumulated(state, added), bound))
        for reduction in () if across else row_pass.reductions:
            self._join_lanes(reduction)

    def _elements(self, row_pass: Pass, slot: Slot, index: str, uniform: Mapping[Value, str]) -> dict[Fold, list[str]]:
        """Computes and writes one vector, and returns its terms."""
        frame, width, across = self._frame, self._width, self._variant.across
        column = index if across else frame.index("smin", index, frame.index("sub", self._length, width))
        known = {
            **uniform,
            **{value: frame.load(self._cached[value], index, value.type, width) for value in row_pass.reused},
        }
        for port in row_pass.reads:
            known |= frame.read(port, *self._vector_at(port, slot, column), width)
        roots = row_pass.roots(frame.kernel)
        known |= zip(roots, self._evaluate(roots, known), strict=True)
        for value in row_pass.caches:
            frame.store(self._cached[value], index, value.type, width, known[value])
        for port in row_pass.writes:
            values = [known[part] for part in passes.results_of(frame.kernel, port)]
            frame.write(port, *self._vector_at(port, slot, column), width, values)
        lane = ir.node("parameter", ir.I32, (), "lane")
        known[lane] = frame.ramp(frame.index("sub", column, index), 1, ir.I32, width)

        def counted_once(reduction: Fold) -> Sequence[Value]:
            if across or reduction.kind in ("min", "max"):
                return reduction.terms
            if reduction.kind == "sum":  # a select would become a masked load, which was three times slower
                bits = reduction.terms[0].bits
                return [(bits & ~lane.shift_right_signed(31).to(bits.type)).as_float]
            return [
                ir.select(lane < 0, none, term) for none, term in zip(reduction.identity, reduction.terms, strict=True)
            ]

        return {reduction: self._evaluate(counted_once(reduction), known) for reduction in row_pass.reductions}

    def _join_lanes(self, reduction: Fold) -> None:
        """Combines the lanes by a butterfly, which leaves the result in every lane."""
        values, vector = (
            self._load_total(reduction, Slot(0, 0), len(reduction.terms)),
            vector_type(reduction.type, self._width),
        )
        for bit in reversed(range(self._width.bit_length() - 1)):
            partners = [lane ^ (1 << bit) for lane in range(self._width)]
            values = self._combine(
                reduction, values, [self._frame.shuffle(vector, v, "poison", partners) for v in values]
            )
        self._store_total(reduction, Slot(0, 0), values)

    def _write_row_outputs(self) -> None:
        frame, width = self._frame, self._width if self._variant.across else 1
        for port in self._schedule.row_outputs:
            with self._slots() as slot:
                results = passes.results_of(frame.kernel, port)
                known = self._row_values(results, slot)
                values = [
                    frame.shuffle(vector_type(part.type, self._width), known[part], "poison", range(width))
                    for part in results
                ]
                frame.write(port, *self._vector_at(port, slot, 0), width, values)
