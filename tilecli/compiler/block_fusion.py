"""Fuses reductions of blocks with the maps around them, so that `x / block_absmax(x, 1, 32)` reads x once."""

import math
from collections.abc import Mapping, Sequence

from tilecli.compiler import blocks, partitioning, reducing
from tilecli.compiler.fusion import Placed, whole
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows, Survey
from tilecli.compiler.partitioning import Partition
from tilecli.compiler.steps import RowStep, Scalars, Stored, view_of
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import ir
from tilecli_kernels.kernel import Kernel

# The rows of a block are read in vectors, so narrower ones are better served by a pass across the matrix.
_VECTOR = 8
_MOST_REDUCTIONS = _MOST_OUTPUTS = 8
# A kernel may count the offsets within a block in 32 bits.
_WIDEST_BLOCK = 1 << 29


class BlockPartition(Partition):
    """A partition that reduces its own blocks. Each of its nodes has a value for each element, or for each block."""


def cut(roots: Sequence[Node], operands: Mapping[Node, tuple[Placed, ...]]) -> dict[Node, Partition] | None:
    """Does what `partitioning.cut` does, if one kernel can reduce the blocks and write all the roots."""
    shape = max((root.shape for root in roots), key=math.prod)
    spread = next((node for node in ir.in_order(roots) if node.op == "spread"), None)
    if spread is None or len(shape) < 2 or 0 in shape or len(roots) > _MOST_OUTPUTS:
        return None
    rows, columns = block = spread.attribute
    if columns % (_VECTOR if rows > 1 else 1) or columns == 1 or rows * columns > partitioning.LONGEST_FUSED_ROW:
        return None
    box = (*(1,) * (len(shape) - 2), *block)
    compact = tuple(-(-extent // side) for extent, side in zip(shape, box, strict=True))
    if any(root.shape not in (shape, compact) or root.args[0].op == "routine" for root in roots):
        return None

    def is_fused(node: Node) -> bool:
        return node.attribute.box == box and node.attribute.kind != "prod" and node.args[0].shape == shape

    def children(placed: Placed) -> list[Placed]:
        node = placed.node
        if node.op == "reduce":
            return [whole(node.args[0]).source] if is_fused(node) else []
        return [] if node.op in partitioning.APART else [operand.source for operand in placed.operands]

    def is_in_place(placed: Placed) -> bool:
        """Tells whether a node's blocks are the kernel's own, and not transposed or of another size."""
        node = placed.node
        is_alike = node.op == "reduce" or (node.attribute == block and node.shape[-2:] == shape[-2:])
        return is_alike and placed.axes[-len(node.shape) :] == whole(node).axes

    inside = ir.postorder([whole(root) for root in roots], children)
    reductions = [placed for placed in inside if placed.node.op == "reduce" and is_fused(placed.node)]
    spreads = [placed for placed in inside if placed.node.op == "spread"]
    apart = [each.node for each in inside if each.node.op in ("reduce", *partitioning.APART) and each not in reductions]
    if not (spreads and 0 < len(reductions) <= _MOST_REDUCTIONS and all(map(is_in_place, [*reductions, *spreads]))):
        return None
    if not partitioning.fits_one_kernel([placed.node for placed in inside]):
        return None
    earlier = partitioning.cut_below(apart, operands)
    if any(placed.node in earlier for placed in (*reductions, *spreads)):
        return None
    sides = {axis: side for axis, side in enumerate(box) if side > 1}
    return earlier | dict.fromkeys(roots, BlockPartition([*roots], shape, sides))


class FusedBlockStep(RowStep):
    """A map with reductions of its blocks. To the kernel, a block is the last axis, or the last two."""

    def suits(self, executor: Executor, stored: Stored) -> bool:
        """Tells whether a block fits in a chunk, and its rows run along the arrays rather than across them."""
        if len(self.sides) > 1 and not executor.device.folds_blocks:
            return False
        views = [view_of(placed, stored, self.shape) for placed in self.reads if placed.node in stored]
        lead = max(views, key=lambda view: view.nbytes, default=None)
        written = [View.dense(None, port.dtype, ()) for port in self.fused.kernel.outputs]
        is_across = lead is not None and abs(lead.strides[-1]) > 1 and 1 in lead.strides
        reach = max((abs(view.strides[-2]) for view in views), default=0) + self.shape[-1]
        if is_across or reach * self.sides.get(len(self.shape) - 2, 0) > _WIDEST_BLOCK:
            return False
        return math.prod(self.sides.values()) <= reducing.longest_row(executor, [*views, *written])

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        views, count = [*self._inputs(stored), *self._outputs(stored)], len(self.reads)
        coarse = [self._coarse(placed) for placed in (*self.reads, *self.writes)]
        last, length, sides = len(self.shape) - 1, self.shape[-1], self.sides.copy()
        band = length * sides.get(last - 1, 1)
        # A file is read and written in whole rows, so their short last blocks are split off only on the device.
        late = length % sides[last] != 0 and band <= reducing.longest_row(executor, views)
        side, flags = sides.pop(last) if late else 1, [last in axes for axes in coarse]
        views = [view[(slice(-(-length // side)),)] if flag else view for view, flag in zip(views, flags, strict=True)]
        flags += [False] * (len(self.fused.kernel.outputs) - len(self.nodes))

        def pieces(rows: list[View]) -> list[list[View]]:
            if not late:
                return [rows]
            return [*map(self._blocks_last, blocks.split(rows, flags, len(rows[0].shape) - 1, length, side))]

        overflowed, kernel, whole_axes = False, self._kernel, len(self.sides)
        for region in blocks.regions(views, coarse, self.shape, sides):
            region = region if late else self._blocks_last(region)
            raised = executor.run(
                kernel, region[:count], region[count:], self._arguments(scalars), whole_axes=whole_axes, pieces=pieces
            )
            overflowed |= self._has_overflowed(raised, stored)
        if overflowed:
            self._survey(executor, stored, scalars, overflows)

    @property
    def _kernel(self) -> Kernel:
        return self.fused.kernel._replace(reduced_axes=len(self.sides))

    def _coarse(self, placed: Placed) -> set[int]:
        """Returns the axes along which a node has one value for each block."""
        extents = (None if axis is None else placed.node.shape[axis] for axis in placed.axes)
        return {index for index, extent in enumerate(extents) if extent not in (None, self.shape[index])}

    def _blocks_last(self, views: list[View]) -> list[View]:
        """Turns the axes (band, row, block, column) of split views into (band, block, row, column)."""
        if len(self.sides) == 1:
            return views
        *outer, row, block, column = range(len(views[0].shape))
        return [view.rearranged((*outer, block, row, column)) for view in views]

    def _survey(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        if overflows is None:
            return
        surveys = [Survey(rounding) for rounding in self.fused.roundings]
        for survey in surveys:
            views = [*self._inputs(stored), survey.places(self.shape)]
            coarse = [*map(self._coarse, (*self.reads, Placed(survey.rounding.node, survey.rounding.axes)))]
            for region in blocks.regions(views, coarse, self.shape, self.sides):
                *inputs, places = self._blocks_last(region)
                survey.scan(executor, self._kernel, inputs, places, self._arguments(scalars))
        overflows.note(surveys)
