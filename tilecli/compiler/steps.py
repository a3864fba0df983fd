"""The kinds of step in a plan. Each reads stored nodes, and fills the room that was made for its own."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilecli.backend import slots, tape
from tilecli.compiler import blocks, reducing
from tilecli.compiler.fusion import Fused, Placed, position_view
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows, Survey, run_watched
from tilecli.errors import InputError
from tilecli.files import FileStorage
from tilecli.files.sources import DiskFile
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import products
from tilecli_kernels.kernel import Kernel

Stored = Mapping[Node, View]
# What a job puts in its plan's slots.
Scalars = Sequence[complex]

# Shorter strided rows still share their cache lines with their neighbours, and smaller arrays stay in the cache.
_LONGEST_STRIDED_ROW, _LARGEST_CACHED = 32, 1 << 18


def view_of(placed: Placed, stored: Stored, shape: Shape) -> View:
    view = position_view(placed.node) if placed.node.op == "position" else stored[placed.node]
    return view.rearranged(placed.axes, shape)


class _KernelStep(NamedTuple):
    nodes: tuple[Node, ...]
    writes: tuple[Placed, ...]
    reads: tuple[Placed, ...]
    fused: Fused
    shape: Shape
    # The side of the blocks along each axis that has them.
    sides: dict[int, int]

    def _inputs(self, stored: Stored) -> list[View]:
        return [view_of(placed, stored, self.shape) for placed in self.reads]

    def _outputs(self, stored: Stored) -> list[View]:
        """Returns its nodes' views over its index space. One with a value for each row repeats along the row."""
        return [view_of(placed, stored, self.shape) for placed in self.writes]

    def _arguments(self, scalars: Scalars) -> list[float]:
        return slots.Arguments(self.fused.scalars, scalars)

    def _coarse_axes(self) -> list[set[int]]:
        return [{axis for axis, _ in placed.blocks} for placed in self.reads]

    def _has_overflowed(self, raised: Sequence[bool], stored: Stored) -> bool:
        """Reads a launch's status flags. Those of 64-bit integers are errors."""
        if not any(raised):
            return False
        tape.spoil()  # a replay would take the same flags for a sign that all is well
        if (flag := raised.index(True)) == len(self.fused.watched):
            return True
        node = self.fused.watched[flag]
        if node.exact_operands:
            hint = "if rounding is acceptable, choose a floating-point result, and write f64(x) for x in an expression"
            raise InputError("this arithmetic on integers reaches a number too large to be held exactly", hint)
        place = getattr(stored[node].memory, "path", None) if node in stored else None
        hint = "if rounding is acceptable, convert it first with NumPy's `.astype(float)`"
        if node.op != "input" and node in stored:
            hint += f"; a part alone keeps every bit under --dtype {node.dtype.name}"
        raise InputError("a 64-bit integer is too large for f64 to hold exactly", hint, place)

    def _survey(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        """Goes over the inputs again, to count the overflows and find the first."""
        if overflows is None:
            return
        surveys = [Survey(rounding) for rounding in self.fused.roundings]
        for survey in surveys:
            views, coarse = [*self._inputs(stored), survey.places(self.shape)], [*self._coarse_axes(), set()]
            for *inputs, places in blocks.regions(views, coarse, self.shape, self.sides):
                survey.scan(executor, self.fused.kernel, inputs, places, self._arguments(scalars))
        overflows.note(surveys)

    def _map(
        self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None, whole_axes: int
    ) -> None:
        """Runs the kernel in one pass over the step's index space."""
        kernel, inputs, arguments = self.fused.kernel, self._inputs(stored), self._arguments(scalars)
        outputs = self._outputs(stored)
        if self.fused.roundings and overflows and any(map(_is_read_once, inputs)):
            overflows.note(self._map_and_survey(executor, stored, [*inputs, *outputs], arguments, whole_axes))
            return
        is_in_place = len(kernel.outputs) > len(outputs) == 1 and any(
            view.memory is outputs[0].memory for view in inputs
        )
        # In place, the status flags get a pass of their own first, so that an error leaves the array as it was.
        first, written = (_with_outputs(kernel, slice(1, None)), []) if is_in_place else (kernel, outputs)
        if self._has_overflowed(executor.run(first, inputs, written, arguments, whole_axes=whole_axes), stored):
            self._survey(executor, stored, scalars, overflows)
        if is_in_place:
            executor.run(_with_outputs(kernel, slice(1)), inputs, outputs, arguments, whole_axes=whole_axes)

    def _map_and_survey(
        self, executor: Executor, stored: Stored, views: Sequence[View], arguments: Sequence[float], whole_axes: int
    ) -> list[Survey]:
        """Surveys each chunk that overflows while it is on the device, for inputs that cannot be read again."""
        kernel, count = self.fused.kernel, len(self.reads)
        surveys = [Survey(rounding) for rounding in self.fused.roundings]

        def work(chunk: list[View]) -> None:
            inputs, places, outputs = chunk[:count], chunk[count : -len(self.nodes)], chunk[-len(self.nodes) :]
            if self._has_overflowed(executor.run(kernel, inputs, outputs, arguments, whole_axes=whole_axes), stored):
                for survey, box in zip(surveys, places, strict=True):
                    survey.scan(executor, kernel, inputs, box, arguments)

        executor.stream(
            [*views[:count], *(each.places(self.shape) for each in surveys)], views[count:], work, whole_axes
        )
        return surveys


def _is_read_once(view: View) -> bool:
    """Tells whether a pass may take the view's bytes straight from a pipe or a decompressor."""
    memory = view.memory
    return isinstance(memory, FileStorage) and memory.may_flow and not isinstance(memory.source, DiskFile)


def _with_outputs(kernel: Kernel, which: slice) -> Kernel:
    return kernel._replace(outputs=kernel.outputs[which], results=kernel.results[which])


class MapStep(_KernelStep):
    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        self._map(executor, stored, scalars, overflows, whole_axes=0)

    def launch(
        self, executor: Executor, stored: Stored, scalars: Scalars, inputs: Sequence[View], outputs: Sequence[View]
    ) -> bool:
        """Runs the kernel on one chunk, and tells whether a rounding overflowed."""
        return self._has_overflowed(executor.run(self.fused.kernel, inputs, outputs, self._arguments(scalars)), stored)

    def report_overflows(
        self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None
    ) -> None:
        """Counts and places the overflows that a `launch` has noticed."""
        self._survey(executor, stored, scalars, overflows)


class BlockStep(_KernelStep):
    """A map that reads one value for each block."""

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        views, count = [*self._inputs(stored), *self._outputs(stored)], len(self.reads)
        coarse, sides = [*self._coarse_axes(), *(set[int]() for _ in self.nodes)], self.sides.copy()
        last, length = len(self.shape) - 1, self.shape[-1]
        # A file is read and written in whole rows, so their short last blocks are split off only on the device.
        late = length % sides.get(last, 1) != 0 and length <= reducing.longest_row(executor, views)
        side = sides.pop(last) if late else 1
        flags = [last in axes for axes in coarse] + [False] * (len(self.fused.kernel.outputs) - len(self.nodes))

        def pieces(rows: list[View]) -> list[list[View]]:
            return blocks.split(rows, flags, len(rows[0].shape) - 1, length, side) if late else [rows]

        views = [view[(slice(-(-length // side)),)] if flag else view for view, flag in zip(views, flags, strict=False)]
        overflowed = False
        for region in blocks.regions(views, coarse, self.shape, sides):
            inputs, outputs = region[:count], region[count:]
            raised = executor.run(
                self.fused.kernel, inputs, outputs, self._arguments(scalars), whole_axes=int(late), pieces=pieces
            )
            overflowed |= self._has_overflowed(raised, stored)
        if overflowed:
            self._survey(executor, stored, scalars, overflows)


class RowStep(_KernelStep):
    """A map with reductions along its rows. Each output has a value for each element, or one for each row."""

    def suits(self, executor: Executor, stored: Stored) -> bool:
        """Tells whether the step's rows fit in a chunk, and run along the arrays rather than across them."""
        views = [view_of(placed, stored, self.shape) for placed in self.reads if placed.node in stored]
        length, outputs = self.shape[-1], self.fused.kernel.outputs[: len(self.nodes)]
        if length > _LONGEST_STRIDED_ROW and math.prod(self.shape) > _LARGEST_CACHED:
            lead = max(views, key=lambda view: view.nbytes, default=None)
            if lead and abs(lead.strides[-1]) > 1 and 1 in lead.strides:
                return False
        return length <= reducing.longest_row(
            executor, [*views, *(View.dense(None, port.dtype, ()) for port in outputs)]
        )

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        self._map(executor, stored, scalars, overflows, whole_axes=1)


class ReduceStep(_KernelStep):
    """Reductions with the same boxes, fused with the maps below them."""

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        kernel, results = self.fused.kernel, [stored[node] for node in self.nodes]
        if not results[0].size:
            return
        outputs, count = results, len(results)
        if reducing.multiplies(kernel):
            sources, shape = self._inputs(stored), results[0].shape
            outputs = [executor.temporary(port.dtype, shape, sources) for port in kernel.outputs[: 2 * count]]
        if self._reduce(executor, stored, scalars, outputs):
            self._survey(executor, stored, scalars, overflows)
        for significand, exponent, result in zip(outputs, outputs[count:], results, strict=False):
            executor.map(products.joined, [significand, exponent], [result])

    def run_with_epilogue(
        self,
        executor: Executor,
        stored: Stored,
        scalars: Scalars,
        overflows: Overflows | None,
        epilogue: Kernel,
        outputs: list[View],
    ) -> None:
        """Fills the outputs of a map of its results, rather than its own nodes."""
        if self._reduce(executor, stored, scalars, outputs, epilogue):
            self._survey(executor, stored, scalars, overflows)

    def _reduce(
        self, executor: Executor, stored: Stored, scalars: Scalars, outputs: list[View], epilogue: Kernel | None = None
    ) -> bool:
        """Fills one view for each fold, and tells whether a rounding overflowed."""

        def reduce(inputs: list[View], outputs: list[View], axes: list[int], shape: Shape) -> bool:
            kernel, arguments = self.fused.kernel, self._arguments(scalars)
            raised = reducing.reduce_axes(
                executor, kernel, inputs, outputs, axes, arguments, shape=shape, epilogue=epilogue
            )
            return self._has_overflowed(raised, stored)

        inputs, box, overflowed = self._inputs(stored), self.nodes[0].attribute.box, False
        axes = [axis for axis, side in enumerate(box) if side != 1]
        if not self.sides or 0 in self.shape:
            return reduce(inputs, outputs, axes, self.shape)
        # A whole axis along which an operand has blocks is reduced within each block first.
        twice = [axis for axis in self.sides if box[axis] is None]
        shape = tuple(-(-self.shape[a] // self.sides[a]) if a in twice else n for a, n in enumerate(outputs[0].shape))
        firsts = [executor.temporary(view.dtype, shape, inputs) for view in outputs] if twice else outputs
        coarse, count = [*self._coarse_axes(), *[set(axes)] * len(outputs)], len(inputs)
        within = [blocks.within_block(axis, self.sides) for axis in axes]
        for *views, space in blocks.regions(
            [*inputs, *firsts, View.dense(None, outputs[0].dtype, self.shape)], [*coarse, set()], self.shape, self.sides
        ):
            overflowed |= reduce(views[:count], views[count:], within, space.shape)
        if twice:
            reducing.reduce_axes(executor, reducing.refolding(self.fused.kernel), firsts, outputs, twice)
        return overflowed


class RoutineStep(NamedTuple):
    nodes: tuple[Node, ...]
    reads: tuple[Placed, ...]
    saturate: bool
    watches: bool

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        (node,) = self.nodes
        operands = [view_of(placed, stored, arg.shape) for placed, arg in zip(self.reads, node.args, strict=True)]
        routine = slots.filled(node.attribute, scalars)
        if self.watches and operands:  # a generator draws values that its type holds
            run_watched(routine, node, executor, operands, stored[node], overflows)
        else:
            routine.run(executor, operands, stored[node], saturate=self.saturate)
