"""A map of one reduction's results alone, such as a mean's division, runs at the end of that reduction's kernel."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

from tilecli.compiler import reducing
from tilecli.compiler.fusion import Placed
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows
from tilecli.compiler.steps import MapStep, ReduceStep, Scalars, Stored
from tilecli.runtime.executor import Executor
from tilecli_kernels import ir
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.kernel import Kernel, input_element, scalar_argument

Step = TypeVar("Step")


class EpilogueStep(NamedTuple):
    """Reductions that are never stored, and the map that follows them."""

    nodes: tuple[Node, ...]
    reads: tuple[Placed, ...]
    # Both kernels take the scalars of both. The epilogue has an input for each of the reduction's outputs.
    reduction: ReduceStep
    epilogue: Kernel

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        shape = self.reduction.nodes[0].shape
        outputs = [view for node in self.nodes if (view := stored[node].reshaped(shape))]
        self.reduction.run_with_epilogue(executor, stored, scalars, overflows, self.epilogue, outputs)


def with_epilogues(
    steps: Sequence[Step], reads: Sequence[Sequence[Placed]], needed: Collection[Node]
) -> "list[Step | EpilogueStep]":
    """Returns the steps with each such pair made one. `needed` holds the nodes that must be stored."""
    readers = Counter(node for each in reads for node in {placed.node for placed in each})
    reductions = {node: step for step in steps if isinstance(step, ReduceStep) for node in step.nodes}
    merged: dict[int, EpilogueStep | None] = {}
    for step in steps:
        if isinstance(step, MapStep) and step.reads and (reduction := reductions.get(step.reads[0].node)):
            is_private = all(readers[node] == 1 and node not in needed for node in reduction.nodes)
            if is_private and _can_follow(step, reduction):
                merged[id(reduction)], merged[id(step)] = None, _merged(step, reduction)
    return [found for step in steps if (found := merged.get(id(step), step)) is not None]


def _can_follow(step: MapStep, reduction: ReduceStep) -> bool:
    """Tells whether a map takes each result of a reduction over whole axes at its own place, and sets no flag."""
    extents = [n for n in reduction.nodes[0].shape if n != 1]
    return (
        {placed.node for placed in step.reads} == set(reduction.nodes)
        and all(_moving(placed.axes) == sorted(_moving(placed.axes)) for placed in step.reads)
        and [n for n in step.shape if n != 1] == extents
        and len(step.fused.kernel.outputs) == len(step.nodes)
        and not (reduction.sides or 0 in reduction.shape or reducing.multiplies(reduction.fused.kernel))
    )


def _moving(axes: Sequence[int | None]) -> list[int]:
    return [axis for axis in axes if axis is not None]


def _merged(step: MapStep, reduction: ReduceStep) -> EpilogueStep:
    first, last = reduction.fused.kernel, step.fused.kernel
    renamed = {
        scalar_argument(n, type): scalar_argument(len(first.scalars) + n, type) for n, type in enumerate(last.scalars)
    }
    for number, (placed, port) in enumerate(zip(step.reads, last.inputs, strict=True)):
        result = input_element(reduction.nodes.index(placed.node), port)
        renamed |= zip(parts(input_element(number, port)), parts(result), strict=True)
    types, results = first.scalars + last.scalars, tuple(ir.substituted(each, renamed) for each in last.results)
    recipe = reduction.fused.scalars + step.fused.scalars
    fused = reduction.fused._replace(kernel=first._replace(scalars=types), scalars=recipe)
    epilogue = Kernel(first.outputs[: len(reduction.nodes)], last.outputs, types, results)
    return EpilogueStep(step.nodes, reduction.reads, reduction._replace(fused=fused), epilogue)
