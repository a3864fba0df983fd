"""A graph as a list of steps. A plan holds no data, so it serves any arrays of the same types and shapes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from tilecli.compiler import graph, partitioning, reducing, replays
from tilecli.compiler.fusion import Fused, Fusion, Placed, whole
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows
from tilecli.compiler.partitioning import Stretch
from tilecli.compiler.steps import BlockStep, MapStep, ReduceStep, RoutineStep, RowStep, Step
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Port


class Plan(NamedTuple):
    inputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    # How each stored node is stored, and the one that goes straight into the job's result.
    ports: Mapping[Node, Port]
    outlet: Node
    # For each step, the nodes that no later one reads.
    spent: tuple[tuple[Node, ...], ...]
    flops: float
    # The plan with rows reduced apart from the maps around them, if this one fuses any.
    apart: "Callable[[], Plan] | None"
    # Routines work with their scalars on the host, so their tapes serve only those values.
    tapes_any_scalars: bool
    # One job's values for the slots.
    scalars: Sequence[complex] = ()

    def given(self, scalars: Sequence[complex]) -> "Plan":
        return Plan(*self[:-1], scalars)

    def suited(self, executor: Executor, arrays: Sequence[View]) -> "Plan":
        """The plan for these arrays' layouts and the executor's memory."""
        if self.apart is None:
            return self
        stored = {node: arrays[node.attribute] for node in self.inputs}
        suits = all(step.suits(executor, stored) for step in self.steps if isinstance(step, RowStep))
        return self if suits else self.apart().given(self.scalars)

    @property
    def is_one_pass(self) -> bool:
        """Whether, once suited, it goes through its arrays and its result just once."""
        return len(self.steps) == 1 and isinstance(self.steps[0], MapStep | RowStep)

    def run(
        self,
        executor: Executor,
        arrays: Sequence[View],
        result: View,
        kept: dict[Node, View] | None = None,
        overflows: Overflows | None = None,
    ) -> replays.Recording | None:
        """`kept` receives each routine's result, and the arrays under its operands. `overflows` is told of overflow.

        Returns a recording, if the same work on other buffers can be replayed. It takes the scalars, then the buffers.
        """
        device, views = executor.device, [*arrays, result]
        buffers = [view.memory for view in views]
        if not device.replays or executor.memory or kept is not None or not all(map(device.holds, buffers)):
            self._run_steps(executor, arrays, result, kept, overflows)
            return None
        # The text tells -0.0 from 0.0.
        values = None if self.tapes_any_scalars else repr(self.scalars)
        recording = replays.recording_of((self.outlet, device, values), views)
        recording.run([self.scalars, *buffers], partial(self._run_steps, executor, arrays, result, None, overflows))
        return recording

    def _run_steps(
        self,
        executor: Executor,
        arrays: Sequence[View],
        result: View,
        kept: dict[Node, View] | None,
        overflows: Overflows | None,
    ) -> None:
        plan = self.suited(executor, arrays)
        stored = {node: arrays[node.attribute] for node in plan.inputs}
        stored[plan.outlet] = result if result.shape else result.broadcast(plan.outlet.shape)
        for step, spent in zip(plan.steps, plan.spent, strict=True):
            for node in step.nodes:
                if node not in stored:
                    # Matrix routines pass over their operands many times, so those stay in memory where they fit.
                    sources = () if plan.flops else arrays
                    stored[node] = reducing.room_beside(executor, sources, plan.ports[node].dtype, node.shape)
            step.run(executor, stored, self.scalars, overflows)
            if kept is not None and isinstance(step, RoutineStep):
                (node,) = step.nodes
                kept[node] = stored[node]
                kept |= {whole(x).source.node: stored[read.node] for x, read in zip(node.args, step.reads, strict=True)}
            for node in spent:
                del stored[node]


def make_plan(
    root: Node,
    ports: Sequence[Port],
    *,
    saturate: bool = False,
    watches: bool = False,
    fuse: bool = True,
    rows: bool = True,
) -> Plan:
    """`root` comes from `graph.finished`, and `ports` describe the job's arrays.

    With `watches`, its steps notice overflow. Without `fuse`, each node is a kernel of its own. Without `rows`, no
    reduction joins the map above it.
    """
    nodes, wide = ir.in_order([root]), graph.works_in_f64(root)
    inputs = tuple(node for node in nodes if node.op == "input")
    rounded = cache(lambda node: node if node.op in ("input", "routine") else graph.finished(node))
    operands = {
        node: tuple(Placed(rounded(source.node), source.axes) for source in (whole(arg).source for arg in node.args))
        for node in nodes
        if node.op == "routine"
    }
    cuts = partitioning.cut(root, operands, fuse=fuse, rows=rows)
    stored = {node: ports[node.attribute] for node in inputs}
    stored |= {node: Port(_stored_type(node, wide)) for node in (*operands, *cuts)}
    watches = watches and not saturate
    fusion = partial(Fusion, stored, guarded=set() if watches else None, wide=wide, saturate=saturate)
    made = {stretch: _step(stretch, fusion(stretch.nodes).fuse()) for stretch in dict.fromkeys(cuts.values())}
    writers: dict[Node, Step] = {node: made[stretch] for node, stretch in cuts.items()}
    writers |= {node: RoutineStep((node,), reads, saturate, watches) for node, reads in operands.items()}
    outlet = _outlet(root, writers, stored, saturate)
    for node in operands:
        node.attribute.validate(tuple(arg.dtype for arg in node.args), (root if node is outlet else node).dtype)

    def needs(first: Node) -> list[Node]:
        return [writers[placed.node].nodes[0] for placed in writers[first].reads if placed.node in writers]

    steps = tuple(writers[first] for first in ir.postorder([writers[outlet].nodes[0]], needs))
    last_read = {
        placed.node: index for index, step in enumerate(steps) for placed in step.reads if placed.node in writers
    }
    spent = tuple(tuple(node for node, last in last_read.items() if last == index) for index in range(len(steps)))
    apart = cache(partial(make_plan, root, ports, saturate=saturate, watches=watches, rows=False))
    return Plan(
        inputs,
        steps,
        stored,
        outlet,
        spent,
        flops=sum(node.attribute.flops for node in operands),
        apart=apart if any(isinstance(step, RowStep) for step in steps) else None,
        tapes_any_scalars=not operands,
    )


def _stored_type(node: Node, wide: bool) -> DType:
    """Storing a value does not round it."""
    if node.op in ("cast", "routine") or node.dtype == dtypes.BOOL:
        return node.dtype
    real = dtypes.F64 if graph.precision(node, wide) == ir.F64 else dtypes.F32
    return real.complex if node.dtype.is_complex else real


def _step(stretch: Stretch, fused: Fused) -> Step:
    nodes = tuple(stretch.nodes)
    common = nodes, fused.reads, fused, stretch.shape, stretch.blocks
    if nodes[0].op == "reduce":
        return ReduceStep(*common)
    if stretch.blocks:
        return BlockStep(*common)
    return RowStep(*common) if stretch.fused_reductions else MapStep(*common)


def _outlet(root: Node, writers: Mapping[Node, Step], stored: Mapping[Node, Port], saturate: bool) -> Node:
    """The root, or what it would only copy. A routine rounds to the result's type itself."""
    (below,) = root.args
    if below.op == "routine":
        return below
    if below.op == "view" and not below.shape:
        below = below.args[0]
    step = writers.get(below)
    written_whole = isinstance(step, ReduceStep) and not step.sides
    return below if written_whole and stored[below] == stored[root] and not saturate else root
