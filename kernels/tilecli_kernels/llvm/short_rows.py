"""The CPU's kernel that scales short rows by their extremes, such as the blocks of 16 or 32 of a block-scaled format.

It takes as many rows at once as a vector has lanes. Their elements are one run of whole vectors, a tree of shuffles
leaves each row's result in a lane, and what depends on that alone is computed once for them all.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

from tilecli_kernels import ir, passes
from tilecli_kernels.folds import Fold
from tilecli_kernels.geometry import Geometry, varying_ports
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm.builder import Processor, vector_type
from tilecli_kernels.llvm.frame import Frame, Launch, Row
from tilecli_kernels.passes import Pass

WIDTH = 16
_LENGTHS = (8, 16, 32, 64)


class Variant(NamedTuple):
    rank: int
    length: int
    varies: tuple[bool, ...]
    # Each port's stride from row to row, where it is compiled in.
    steps: tuple[int | None, ...]


def plan(kernel: Kernel, geometry: Geometry, processor: Processor) -> Launch | None:
    """Returns None unless the rows are short, follow each other in each array, and are reduced and then mapped."""
    (*batch, rows, length), varies = geometry.shape, varying_ports(geometry, 0)
    if length not in _LENGTHS or rows < WIDTH:
        return None
    if any(varies[port] and strides[-2:] != (length, 1) for port, strides in enumerate(geometry.strides)):
        return None
    *earlier, last = passes.schedule(kernel, varies, caching=False).passes
    # A sum here is added in another order than in `rows`, so no element may depend on one.
    only_extremes = all(reduction.kind in ("min", "max") for each in earlier for reduction in each.reductions)
    is_scaled = bool(earlier) and only_extremes and any(varies[port] for port in last.writes)
    if not is_scaled or any(reduction.kind == "prod" for reduction in last.reductions):
        return None
    steps = tuple(geometry.inner_step(port, -2) for port in range(len(kernel.ports)))
    source = _source(kernel, Variant(len(geometry.shape), length, varies, steps), processor)
    return Launch.of(source, math.prod(batch) * -(-rows // WIDTH), kernel, geometry)


@cache
def _source(kernel: Kernel, variant: Variant, processor: Processor) -> str:
    return _Writer(Frame(processor, kernel, variant.rank), variant).source()


class _Writer:
    def __init__(self, frame: Frame, variant: Variant) -> None:
        self._frame, self._variant = frame, variant
        self._schedule = passes.schedule(frame.kernel, variant.varies, caching=False)
        self._scalars = frame.scalars(WIDTH)
        # The values of the current rows, with a row in each lane.
        self._of_rows = dict(self._scalars)

    def source(self) -> str:
        """Returns the kernel, whose units of work are groups of rows. The last is moved back to end with the data."""
        frame, (*batch, rows, _) = self._frame, self._frame.shape
        groups = frame.pieces(rows, WIDTH)
        with frame.loop("%begin", "%end") as unit:
            *outer, group = frame.coordinates(unit, [*batch, groups])
            first = frame.index("smin", frame.index("mul", group, WIDTH), frame.index("sub", rows, WIDTH))
            self._starts = [frame.address(port, [*outer, first]) for port in range(len(frame.kernel.ports))]
            for port in self._schedule.row_inputs:
                self._of_rows |= frame.read(port, self._across(port), 0, WIDTH)
            for each in self._schedule.passes:
                self._emit_pass(each)
            for port in self._schedule.row_outputs:
                frame.write(port, self._across(port), 0, WIDTH, self._for_rows(passes.results_of(frame.kernel, port)))
        return frame.finish()

    def _across(self, port: int) -> Row:
        step = self._variant.steps[port]
        return Row(self._starts[port], self._frame.strides[port][-2] if step is None else step)

    def _for_rows(self, values: Sequence[Value]) -> list[str]:
        needed = ir.postorder(values, lambda each: () if each in self._of_rows else each.args)
        self._of_rows |= zip(needed, self._frame.evaluate(needed, self._of_rows, WIDTH), strict=True)
        return [self._of_rows[value] for value in values]

    def _emit_pass(self, row_pass: Pass) -> None:
        """Each turn takes one row, or one vector of shorter rows, and leaves a vector of terms for each reduction."""
        frame, length = self._frame, self._variant.length
        rows_in_a_turn, turns = max(WIDTH // length, 1), min(length, WIDTH)
        held = {value: self._hold(value) for value in row_pass.uniform if value not in self._scalars}
        terms = {reduction: frame.stack(reduction.type, turns * WIDTH) for reduction in row_pass.reductions}
        with frame.loop(0, turns) as turn:
            row = frame.index("mul", turn, rows_in_a_turn)
            known = self._scalars | {
                value: self._repeated(value, at, row, rows_in_a_turn) for value, at in held.items()
            }
            start = frame.index("mul", row, length)
            vectors = [self._elements(row_pass, frame.index("add", start, n), known) for n in range(0, length, WIDTH)]
            for reduction, space in terms.items():
                combined = self._combined(reduction, [each[reduction.terms[0]] for each in vectors])
                frame.store(space, frame.index("mul", turn, WIDTH), reduction.type, WIDTH, combined)
        for reduction, space in terms.items():
            partial = [frame.load(space, turn * WIDTH, reduction.type, WIDTH) for turn in range(turns)]
            self._of_rows[reduction.results[0]] = self._by_row(reduction, partial)

    def _hold(self, value: Value) -> str:
        """Puts a value of the rows on the stack. A condition goes there as a word."""
        stored = value.to(ir.I32) if value.type == ir.BOOL else value
        space = self._frame.stack(stored.type, WIDTH)
        self._frame.store(space, 0, stored.type, WIDTH, *self._for_rows([stored]))
        return space

    def _repeated(self, value: Value, space: str, row: str, count: int) -> str:
        """Returns a held value for each element of a vector that spans `count` rows."""
        frame, word = self._frame, ir.node("parameter", ir.I32 if value.type == ir.BOOL else value.type, (), "held")
        picks = [lane * count // WIDTH for lane in range(WIDTH)]
        lanes = frame.shuffle(vector_type(word.type, count), frame.load(space, row, word.type, count), "poison", picks)
        return frame.evaluate([word.differs(0) if value.type == ir.BOOL else word], {word: lanes}, WIDTH)[0]

    def _elements(self, row_pass: Pass, index: str, uniform: dict[Value, str]) -> dict[Value, str]:
        """Computes and writes one vector, and returns its values."""
        frame, known, roots = self._frame, dict(uniform), row_pass.roots(self._frame.kernel)
        for port in row_pass.reads:
            known |= frame.read(port, Row(self._starts[port], 1), index, WIDTH)
        known |= zip(roots, frame.evaluate(roots, known, WIDTH), strict=True)
        for port in row_pass.writes:
            values = [known[part] for part in passes.results_of(frame.kernel, port)]
            frame.write(port, Row(self._starts[port], 1), index, WIDTH, values)
        return known

    def _combined(self, reduction: Fold, vectors: Sequence[str]) -> str:
        operands = [reduction.placeholders(n) for n in range(len(vectors))]
        (joined,) = reduction.combined(operands)
        if reduction.kind == "max" and reduction.terms[0].op == "abs":
            # Without signs, numbers and NaN order as their bits do.
            joined = reduce(ir.at_least, (value.bits for (value,) in operands)).as_float
        known = {value: vector for (value,), vector in zip(operands, vectors, strict=True)}
        return self._frame.evaluate([joined], known, WIDTH)[0]

    def _by_row(self, reduction: Fold, vectors: list[str]) -> str:
        """Halves each row's terms, two vectors into one, until each row has a single lane."""
        frame, vector = self._frame, vector_type(reduction.type, WIDTH)
        while half := len(vectors) // 2:
            halves = [[lane for lane in range(2 * WIDTH) if lane // half % 2 == side] for side in range(2)]
            vectors = [
                self._combined(reduction, [frame.shuffle(vector, a, b, picks) for picks in halves])
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]
