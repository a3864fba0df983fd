"""A graph as a list of steps. A plan holds no data, so it serves any arrays of the same types and shapes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from tilecli import graph
from tilecli.errors import InputError
from tilecli.graph import Node
from tilecli.planning.fusion import Fused, Fusion, Placed, position_view, whole
from tilecli.streaming import Machine
from tilecli.views import Shape, View
from tilecli_kernels import ir
from tilecli_kernels.kernel import Port

Stored = Mapping[Node, View]


class Step(Protocol):
    @property
    def node(self) -> Node:
        """What it computes and stores."""

    @property
    def reads(self) -> Sequence[Placed]: ...

    def run(self, machine: Machine, stored: Stored, result: View) -> None: ...


def view_of(placed: Placed, stored: Stored, shape: Shape) -> View:
    view = position_view(placed.node) if placed.node.op == "position" else stored[placed.node]
    return view.rearranged(placed.axes, shape)


class MapStep(NamedTuple):
    node: Node
    fused: Fused

    @property
    def reads(self) -> Sequence[Placed]:
        return self.fused.reads

    def run(self, machine: Machine, stored: Stored, result: View) -> None:
        inputs = [view_of(placed, stored, result.shape) for placed in self.fused.reads]
        raised = machine.run(self.fused.kernel, inputs, [result], self.fused.scalars)
        if any(raised):
            place = getattr(stored[self.fused.watched[raised.index(True)]].memory, "path", None)
            hint = "convert it to floating point first if rounding is acceptable"
            raise InputError("a 64-bit integer is too large for f64 to hold exactly", hint, place)


class RoutineStep(NamedTuple):
    node: Node
    routine: Node
    reads: tuple[Placed, ...]
    saturate: bool

    def run(self, machine: Machine, stored: Stored, result: View) -> None:
        operands = [
            view_of(placed, stored, arg.shape) for placed, arg in zip(self.reads, self.routine.args, strict=True)
        ]
        self.routine.attribute.run(machine, operands, result, saturate=self.saturate)


class Plan(NamedTuple):
    inputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    flops: float

    def run(self, machine: Machine, arrays: Sequence[View], result: View) -> None:
        stored = {node: arrays[node.attribute] for node in self.inputs}
        for index, step in enumerate(self.steps[:-1]):
            stored[step.node] = machine.temporary(step.node.dtype, step.node.shape)
            step.run(machine, stored, stored[step.node])
            needed = {placed.node for later in self.steps[index + 1 :] for placed in later.reads}
            stored = {node: view for node, view in stored.items() if node in needed}
        self.steps[-1].run(machine, stored, result)


def make_plan(root: Node, ports: Sequence[Port], *, saturate: bool = False) -> Plan:
    """`root` comes from `graph.finished`, and `ports` describe the job's arrays."""
    nodes = ir.in_order([root])
    inputs = tuple(node for node in nodes if node.op == "input")
    routines = [node for node in nodes if node.op == "routine"]
    stored = {node: ports[node.attribute] for node in inputs}
    wide = graph.works_in_f64(root)
    steps: list[Step] = []

    def add_map(cast: Node) -> None:
        steps.append(MapStep(cast, Fusion(stored, wide=wide, saturate=saturate).fuse(cast)))
        stored[cast] = Port(cast.dtype)

    def stored_operand(operand: Node) -> Placed:
        source = whole(operand).source
        if source.node in stored:
            return source
        rounded = graph.finished(source.node)
        add_map(rounded)
        return Placed(rounded, source.axes)

    for routine in routines:
        node = root if root.args == (routine,) else routine
        steps.append(RoutineStep(node, routine, tuple(map(stored_operand, routine.args)), saturate))
        stored[node] = Port(node.dtype)
    if root not in stored:
        add_map(root)
    return Plan(inputs, tuple(steps), sum(routine.attribute.flops for routine in routines))
