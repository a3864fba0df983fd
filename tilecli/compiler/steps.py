"""The kinds of step in a plan. Each reads stored nodes, and fills the room that was made for its own."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilecli.backend import slots
from tilecli.compiler import blocks, reducing
from tilecli.compiler.fusion import Fused, Placed, position_view
from tilecli.compiler.graph import Node
from tilecli.errors import InputError
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View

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
    reads: tuple[Placed, ...]
    fused: Fused
    shape: Shape
    # The side of the blocks along each axis that has them.
    sides: dict[int, int]

    def _inputs(self, stored: Stored) -> list[View]:
        return [view_of(placed, stored, self.shape) for placed in self.reads]

    def _arguments(self, scalars: Scalars) -> list[float]:
        return slots.Arguments(self.fused.scalars, scalars)

    def _coarse_axes(self) -> list[set[int]]:
        return [{axis for axis, _ in placed.blocks} for placed in self.reads]

    def _refuse_if_raised(self, raised: Sequence[bool], stored: Stored) -> None:
        if any(raised):
            place = getattr(stored[self.fused.watched[raised.index(True)]].memory, "path", None)
            hint = "convert it to floating point first if rounding is acceptable"
            raise InputError("a 64-bit integer is too large for f64 to hold exactly", hint, place)


class MapStep(_KernelStep):
    def run(self, executor: Executor, stored: Stored, scalars: Scalars) -> None:
        inputs = self._inputs(stored)
        raised = executor.run(self.fused.kernel, inputs, [stored[self.nodes[0]]], self._arguments(scalars))
        self._refuse_if_raised(raised, stored)


class BlockStep(_KernelStep):
    """A map that reads one value for each block."""

    def run(self, executor: Executor, stored: Stored, scalars: Scalars) -> None:
        views = [*self._inputs(stored), stored[self.nodes[0]]]
        coarse, sides = [*self._coarse_axes(), set()], self.sides.copy()
        last, length = len(self.shape) - 1, self.shape[-1]
        # A file is read and written in whole rows, so their short last blocks are split off only on the device.
        late = length % sides.get(last, 1) != 0 and length <= reducing.longest_row(executor, views)
        side = sides.pop(last) if late else 1
        flags = [last in axes for axes in coarse] + [False] * len(self.fused.watched)

        def pieces(rows: list[View]) -> list[list[View]]:
            return blocks.split(rows, flags, len(rows[0].shape) - 1, length, side) if late else [rows]

        views = [view[(slice(-(-length // side)),)] if flag else view for view, flag in zip(views, flags, strict=False)]
        for *inputs, output in blocks.regions(views, coarse, self.shape, sides):
            raised = executor.run(
                self.fused.kernel, inputs, [output], self._arguments(scalars), whole_axes=int(late), pieces=pieces
            )
            self._refuse_if_raised(raised, stored)


class RowStep(_KernelStep):
    """A map with reductions along its rows. Its result has a value for each element, or one for each row."""

    def suits(self, executor: Executor, stored: Stored) -> bool:
        """Whether its rows fit in a chunk, and run along the arrays rather than across them."""
        views = [view_of(placed, stored, self.shape) for placed in self.reads if placed.node in stored]
        length, widest = self.shape[-1], View.dense(None, self.fused.kernel.outputs[0].dtype, ())
        if length > _LONGEST_STRIDED_ROW and math.prod(self.shape) > _LARGEST_CACHED:
            lead = max(views, key=lambda view: view.nbytes, default=None)
            if lead and abs(lead.strides[-1]) > 1 and 1 in lead.strides:
                return False
        return length <= reducing.longest_row(executor, [*views, widest])

    def run(self, executor: Executor, stored: Stored, scalars: Scalars) -> None:
        inputs = self._inputs(stored)
        output = stored[self.nodes[0]].broadcast(self.shape)
        raised = executor.run(self.fused.kernel, inputs, [output], self._arguments(scalars), whole_axes=1)
        self._refuse_if_raised(raised, stored)


class ReduceStep(_KernelStep):
    """Reductions with the same boxes, fused with the maps below them."""

    def run(self, executor: Executor, stored: Stored, scalars: Scalars) -> None:
        def reduce(inputs: list[View], outputs: list[View], axes: list[int], shape: Shape) -> None:
            kernel, arguments = self.fused.kernel, self._arguments(scalars)
            raised = reducing.reduce_axes(executor, kernel, inputs, outputs, axes, arguments, shape=shape)
            self._refuse_if_raised(raised, stored)

        inputs = self._inputs(stored)
        outputs, box = [stored[node] for node in self.nodes], self.nodes[0].attribute.box
        axes = [axis for axis, side in enumerate(box) if side != 1]
        if not outputs[0].size:
            return
        if not self.sides or 0 in self.shape:
            reduce(inputs, outputs, axes, self.shape)
            return
        # A whole axis along which an operand has blocks is reduced within each block first.
        twice = [axis for axis in self.sides if box[axis] is None]
        shape = tuple(-(-self.shape[a] // self.sides[a]) if a in twice else n for a, n in enumerate(outputs[0].shape))
        firsts = [reducing.room_beside(executor, inputs, view.dtype, shape) for view in outputs] if twice else outputs
        coarse, count = [*self._coarse_axes(), *[set(axes)] * len(outputs)], len(inputs)
        within = [blocks.within_block(axis, self.sides) for axis in axes]
        for *views, space in blocks.regions(
            [*inputs, *firsts, View.dense(None, outputs[0].dtype, self.shape)], [*coarse, set()], self.shape, self.sides
        ):
            reduce(views[:count], views[count:], within, space.shape)
        if twice:
            reducing.reduce_axes(executor, reducing.refolding(self.fused.kernel), firsts, outputs, twice)


class RoutineStep(NamedTuple):
    nodes: tuple[Node, ...]
    reads: tuple[Placed, ...]
    saturate: bool

    def run(self, executor: Executor, stored: Stored, scalars: Scalars) -> None:
        (node,) = self.nodes
        operands = [view_of(placed, stored, arg.shape) for placed, arg in zip(self.reads, node.args, strict=True)]
        slots.filled(node.attribute, scalars).run(executor, operands, stored[node], saturate=self.saturate)


Step = MapStep | BlockStep | RowStep | ReduceStep | RoutineStep
