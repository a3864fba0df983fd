"""A graph as a list of steps. A plan holds no data, so it serves any arrays of the same types and shapes."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tilecli.compiler import assembly, block_fusion, graph, partitioning
from tilecli.compiler.assembly import JoinStep, ViewStep
from tilecli.compiler.block_fusion import BlockPartition, FusedBlockStep
from tilecli.compiler.concatenation import ConcatStep, with_concatenations
from tilecli.compiler.epilogues import EpilogueStep, with_epilogues
from tilecli.compiler.fusion import Fused, Fusion, Placed, whole
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows
from tilecli.compiler.partitioning import Partition
from tilecli.compiler.steps import BlockStep, MapStep, ReduceStep, RoutineStep, RowStep
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Port

Step = MapStep | BlockStep | RowStep | ReduceStep | RoutineStep | ViewStep | JoinStep | EpilogueStep | ConcatStep


class Plan(NamedTuple):
    inputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    # How each stored node is stored, and those that go straight into the job's outputs.
    ports: Mapping[Node, Port]
    outlets: tuple[Node, ...]
    # For each node that is a piece of another, that one's step and the piece's number.
    pieces: Mapping[Node, tuple[JoinStep, int]]
    # For each step, the nodes that no later one reads.
    spent: tuple[tuple[Node, ...], ...]
    flops: float
    # The plan with rows reduced apart from the maps around them, if this one fuses any.
    apart: "Callable[[], Plan] | None"
    # Routines work with their scalars on the host, so their captures serve only those values.
    replays_any_scalars: bool
    # One job's values for the slots.
    scalars: Sequence[complex] = ()

    def given(self, scalars: Sequence[complex]) -> "Plan":
        return Plan(*self[:-1], scalars)

    def suited(self, executor: Executor, arrays: Sequence[View]) -> "Plan":
        """Returns this plan, or the one that reduces rows apart if these layouts or the memory call for that."""
        if self.apart is None:
            return self
        stored = {node: arrays[node.attribute] for node in self.inputs}
        for step in self.steps:
            if isinstance(step, ViewStep) and step.reads[0].node in stored and (view := step.view(stored)):
                stored[step.nodes[0]] = view
        suits = all(step.suits(executor, stored) for step in self.steps if isinstance(step, RowStep))
        return self if suits else self.apart().given(self.scalars)

    @property
    def is_one_pass(self) -> bool:
        """Tells whether the plan, once suited, goes through its inputs and outputs just once."""
        first, *others = self.steps
        only_reshape = all(isinstance(step, JoinStep) and step.places == (None,) for step in others)
        return only_reshape and type(first) in (MapStep, RowStep)

    def run(
        self,
        executor: Executor,
        arrays: Sequence[View],
        result: View,
        intermediates: dict[Node, View] | None = None,
        overflows: Overflows | None = None,
        saved: Sequence[View] = (),
    ) -> None:
        """Fills the result, and the further outputs in `saved`.

        `intermediates` receives each routine's result and operands, for a check. `overflows` is told of overflow.
        """
        plan = self.suited(executor, arrays)
        stored: dict[Node, View] = {node: arrays[node.attribute] for node in plan.inputs}
        for node, view in zip(plan.outlets, (result, *saved), strict=True):
            stored[node] = view if view.shape else view.broadcast(node.shape)
        # Matrix routines pass over their operands many times, so those stay in memory where they fit.
        beside = () if plan.flops else arrays
        for step, spent in zip(plan.steps, plan.spent, strict=True):
            if isinstance(step, ViewStep):
                stored[step.nodes[0]] = step.view(stored) or step.copy(executor, stored)
            else:
                for node in step.nodes:
                    plan._room_for(node, executor, stored, beside)
                step.run(executor, stored, self.scalars, overflows)
            if intermediates is not None and isinstance(step, RoutineStep):
                (node,) = step.nodes
                intermediates[node] = stored[node]
                for operand, read in zip(node.args, step.reads, strict=True):
                    intermediates[whole(operand).source.node] = stored[read.node]
            for node in spent:
                del stored[node]
        if overflows:
            overflows.note_pieces()

    def _room_for(self, node: Node, executor: Executor, stored: dict[Node, View], beside: Sequence[View]) -> View:
        """Gives a node its room, if it has none yet. That of a piece lies inside the room of the whole."""
        if node not in stored:
            join, index = self.pieces.get(node, (None, 0))
            inside = join and join.room_of(index, self._room_for(join.nodes[0], executor, stored, beside))
            stored[node] = inside or executor.temporary(self.ports[node].dtype, node.shape, beside)
        return stored[node]


def separated(roots: Sequence[Node]) -> list[Node]:
    """Returns a job's roots such that each is a node of its own, which no other node uses.

    A routine rounds straight to its output's type, so an output of another type shares it with no other.
    """
    if len(roots) == 1:
        return [*roots]
    used = Counter([*roots, *(arg for node in ir.in_order(roots) for arg in node.args)])

    def own(root: Node) -> Node:
        (below,) = root.args
        if below.op == "routine" and below.dtype != root.dtype and max(used[below], used[root]) > 1:
            return replace(root, args=(replace(below),))
        return graph.cast(root, root.dtype) if used[root] > 1 else root

    return [own(root) for root in roots]


def make_plan(
    root: Node,
    ports: Sequence[Port],
    saved: Sequence[Node] = (),
    *,
    saturate: bool = False,
    watches: bool = False,
    fuse: bool = True,
    rows: bool = True,
) -> Plan:
    """Plans the result `root` and any `saved` outputs, which come from `graph.finished` and `separated`.

    `ports` describe the job's arrays. With `watches`, the steps notice overflow. Without `fuse`, each node is a kernel
    of its own. Without `rows`, no reduction joins the map above it.
    """
    outputs = [assembly.assembled(each) for each in (root, *saved)]
    roots = assembly.leaves(outputs)
    nodes, wide = ir.in_order(roots), graph.works_in_f64(root)
    inputs = tuple(node for node in nodes if node.op == "input")
    routines = [node for node in nodes if node.op == "routine"]
    operands = _operands_apart(nodes)
    in_blocks = block_fusion.cut(roots, operands) if fuse and rows else None
    cuts = in_blocks or partitioning.cut(roots, operands, fuse=fuse, rows=rows)
    stored = {node: ports[node.attribute] for node in inputs}
    stored |= {node: Port(_stored_type(node, wide)) for node in (*routines, *cuts)}
    for node, reads in operands.items():
        stored.setdefault(node, stored[reads[0].node] if reads else Port(node.dtype))
    watches = watches and not saturate
    fusion = partial(Fusion, stored, guarded=set() if watches else None, wide=wide, saturate=saturate)
    made = {partition: _step(partition, fusion(partition.writes).fuse()) for partition in dict.fromkeys(cuts.values())}
    writers: dict[Node, Step] = {node: made[partition] for node, partition in cuts.items()}
    writers |= {node: _step_apart(node, reads, saturate, watches) for node, reads in operands.items()}
    owners = Counter(node for each in roots for node in ir.in_order([each]))
    outlets = {each: _outlet(each, writers, stored, owners, saturate) for each in roots}
    rounded_to = {outlet: each.dtype for each, outlet in outlets.items()}
    for node in routines:
        node.attribute.validate(tuple(arg.dtype for arg in node.args), rounded_to.get(node, node.dtype))
    for node in ir.postorder(outputs, lambda each: each.args if each.op == "join" else ()):
        if node.op == "join":
            outlets[node], stored[node] = node, Port(node.dtype)
            writers[node] = _step_apart(node, tuple(whole(outlets[arg]) for arg in node.args), saturate, watches)

    def needs(first: Node) -> list[Node]:
        return [writers[placed.node].nodes[0] for placed in writers[first].reads if placed.node in writers]

    last = tuple(outlets[each] for each in outputs)
    steps = tuple(writers[first] for first in ir.postorder([writers[outlet].nodes[0] for outlet in last], needs))
    steps = tuple(with_epilogues(steps, [step.reads for step in steps], last)) if fuse else steps
    steps = tuple(with_concatenations(steps, [step.reads for step in steps]))
    joins = [step for step in steps if isinstance(step, JoinStep)]
    last_read = {
        placed.node: index for index, step in enumerate(steps) for placed in step.reads if placed.node in writers
    }
    spent = tuple(tuple(node for node, at in last_read.items() if at == index) for index in range(len(steps)))
    apart = cache(partial(make_plan, root, ports, saved, saturate=saturate, watches=watches, rows=False))
    return Plan(
        inputs,
        steps,
        stored,
        last,
        {placed.node: (step, index) for step in joins for index, placed in enumerate(step.reads)},
        spent,
        flops=sum(node.attribute.flops for node in routines),
        apart=apart if any(isinstance(step, RowStep) for step in steps) else None,
        replays_any_scalars=not routines,
    )


def _operands_apart(nodes: Sequence[Node]) -> dict[Node, tuple[Placed, ...]]:
    """Returns what each node that is a step of its own reads. A routine's operands are first rounded to their types."""

    @cache
    def rounded(node: Node) -> Node:
        is_ready = node.op in ("input", *partitioning.APART) and graph.is_rounded(node)
        return node if is_ready else graph.finished(node)

    def read(node: Node, arg: Node) -> Placed:
        source = whole(arg).source
        return Placed(rounded(source.node), source.axes) if node.op == "routine" else source

    return {node: tuple(read(node, arg) for arg in node.args) for node in nodes if node.op in partitioning.APART}


def _step_apart(node: Node, reads: tuple[Placed, ...], saturate: bool, watches: bool) -> Step:
    if node.op == "routine":
        return RoutineStep((node,), reads, saturate, watches)
    return ViewStep((node,), reads) if node.op in graph.LAYOUTS else JoinStep((node,), reads, assembly.places_in(node))


def _stored_type(node: Node, wide: bool) -> DType:
    """Returns a type in which storing a node's value does not round it."""
    if node.op in ("cast", "routine") or node.dtype == dtypes.BOOL:
        return node.dtype
    real = dtypes.F64 if graph.precision(node, wide) == ir.F64 else dtypes.F32
    return real.complex if node.dtype.is_complex else real


def _step(partition: Partition, fused: Fused) -> Step:
    nodes = tuple(partition.nodes)
    common = nodes, tuple(partition.writes), fused.reads, fused, partition.shape, partition.blocks
    if isinstance(partition, BlockPartition):
        return FusedBlockStep(*common)
    if nodes[0].op == "reduce":
        return ReduceStep(*common)
    if partition.blocks:
        return BlockStep(*common)
    return RowStep(*common) if partition.fused_reductions else MapStep(*common)


def _outlet(
    root: Node, writers: Mapping[Node, Step], stored: Mapping[Node, Port], owners: Mapping[Node, int], saturate: bool
) -> Node:
    """Returns the root, or the node that it would only copy, if no other output needs that. A routine rounds itself."""
    (below,) = root.args
    if below.op == "routine":
        return below if owners[below] == 1 else root
    if below.op == "view" and not below.shape and math.prod(below.args[0].shape) == 1:
        below = below.args[0]
    step = writers.get(below)
    written_whole = isinstance(step, ReduceStep) and not step.sides and owners[below] == len(writers[root].nodes) == 1
    return below if written_whole and stored[below] == stored[root] and not saturate else root
