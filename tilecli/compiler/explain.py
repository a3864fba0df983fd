"""What `--explain` shows: each step of a plan, what it computes, and the source generated for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilecli.backend import slots
from tilecli.compiler.assembly import JoinStep, ViewStep
from tilecli.compiler.block_fusion import FusedBlockStep
from tilecli.compiler.concatenation import ConcatStep
from tilecli.compiler.epilogues import EpilogueStep
from tilecli.compiler.graph import Node
from tilecli.compiler.plan import Plan, Step
from tilecli.compiler.steps import BlockStep, MapStep, ReduceStep, RoutineStep, RowStep, Scalars
from tilecli.reports.text import printable
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Kernel

if TYPE_CHECKING:
    from rich.console import RenderableType

_KINDS = {
    MapStep: "map",
    BlockStep: "map over blocks",
    RowStep: "map with row reductions",
    FusedBlockStep: "map with block reductions",
    ReduceStep: "reduction",
    RoutineStep: "matrix routine",
    EpilogueStep: "reduction with a map of its results",
    ConcatStep: "maps of the pieces of a join",
    ViewStep: "view",
    JoinStep: "join of pieces written in place",
}


class _Rehearsal(Executor):
    """Notes each launch's source, and runs none. That depends on layouts alone, so each array has one byte."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.device, executor.memory)
        self.sources: list[str] = []

    def temporary(self, dtype: DType, shape: Shape, beside: Sequence[View] = ()) -> View:
        return View.dense(self.device.allocate(1), dtype, shape)

    def run(
        self,
        kernel: Kernel,
        inputs: Sequence[View],
        outputs: Sequence[View],
        scalars: Sequence[float] = (),
        *,
        whole_axes: int = 0,
        pieces: Callable[[list[View]], Iterable[list[View]]] = lambda views: [views],
    ) -> list[bool]:
        shape = outputs[-1].shape
        flags = [self.temporary(dtypes.BOOL, ()).broadcast(shape) for _ in kernel.outputs[len(outputs) :]]
        if 0 not in shape:
            self.sources += [self.device.source(kernel, views) for views in pieces([*inputs, *outputs, *flags])]
        return []


def describe(plan: Plan, executor: Executor, arrays: Sequence[View], saved: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Returns one JSON object for each step. `saved` names the outputs after the result."""
    plan, rehearsal = plan.suited(executor, arrays), _Rehearsal(executor)
    stored = {node: rehearsal.temporary(port.dtype, node.shape) for node, port in plan.ports.items()}
    stored |= {node: arrays[node.attribute].packed(executor.device.allocate(1)) for node in plan.inputs}
    names = {node: getattr(arrays[node.attribute].memory, "path", f"array{node.attribute}") for node in plan.inputs}
    numbered = enumerate(node for step in plan.steps for node in step.nodes)
    names |= {node: f"stored{number}" for number, node in numbered}
    names |= zip(plan.outlets, ("result", *saved), strict=True)
    described = []
    for step in plan.steps:
        rehearsal.sources = []
        if isinstance(step, ViewStep):
            stored[step.nodes[0]] = step.view(stored) or step.copy(rehearsal, stored)
        elif not isinstance(step, RoutineStep | JoinStep):
            step.run(rehearsal, stored, plan.scalars, None)
        described.append(
            {
                "kind": _KINDS[type(step)],
                "reads": [*dict.fromkeys(names[placed.node] for placed in step.reads if placed.node in names)],
                "writes": [f"{names[node]} {stored[node].dtype.name} {node.shape}" for node in step.nodes],
                "computes": _statements(step, names, plan.scalars),
                "sources": [*dict.fromkeys(rehearsal.sources)],
            }
        )
    return described


def _statements(step: Step, stored: Mapping[Node, str], scalars: Scalars) -> list[str]:
    if isinstance(step, RoutineStep):
        operands = ", ".join(stored[placed.node] for placed in step.reads)
        return [f"{stored[step.nodes[0]]} = {slots.filled(step.nodes[0].attribute, scalars)}({operands})"]
    if isinstance(step, JoinStep):
        return [f"{stored[step.nodes[0]]} = join({', '.join(stored[placed.node] for placed in step.reads)})"]
    names, lines = {node: name for node, name in stored.items() if node not in step.nodes}, list[str]()
    for node in ir.postorder(
        step.nodes, lambda node: () if node in names else node.args[: 1 if node.op == "typed" else None]
    ):
        if node.op in ("scalar", "typed") and node not in stored:
            names[node] = names[node.args[0]] if node.args else repr(slots.filled(node.attribute, scalars))
        elif node not in names:
            names[node] = stored.get(node, f"t{len(lines)}")
            lines.append(f"{names[node]} = {_call(node, [names[arg] for arg in node.args if arg in names])}")
    return lines


def _call(node: Node, args: list[str]) -> str:
    name, options = node.dtype.name if node.op == "cast" else node.op, []
    if node.op == "reduce":
        sides = zip(node.attribute.box, node.args[0].shape, strict=True)
        name, options = node.attribute.kind, [f"over={tuple(side or extent for side, extent in sides)}"]
    elif node.op == "position":
        options = [f"start={node.attribute.start}", f"steps={node.attribute.steps}"]
    elif node.attribute is not None and node.op not in ("cast", "typed"):
        options = [str(node.attribute)]
    return f"{name}({', '.join([*args, *options])})"


def display(steps: Sequence[Mapping[str, Any]]) -> "RenderableType":
    """Draws the steps. The sources come first, so that the plan is what stays on the screen."""
    from rich.text import Text

    text = Text(overflow="fold")
    for number, step in enumerate(steps, 1):
        for source in step["sources"]:
            text.append(f"Source of step {number}\n", "bold").append(f"{source}\n")
    for number, step in enumerate(steps, 1):
        flow = f"{', '.join(step['reads']) or 'nothing'} -> {', '.join(step['writes'])}"
        text.append(f"Step {number}: {step['kind']}", "bold").append(f", {printable(flow)}\n")
        text.append("".join(f"    {printable(line)}\n" for line in step["computes"]))
    return text
