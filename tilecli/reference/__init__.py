"""The independent reference behind `--check` and `smoke`: the typed graph, interpreted in NumPy.

It takes types and shapes from the graph, and no arithmetic from the kernels or the backends.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.jobs.requests import Request
from tilecli.operations.generate import Generator
from tilecli.reference import generated
from tilecli.reference.interpreter import Interpreter
from tilecli.reference.verdicts import Bound, Verdict
from tilecli.reference.workspace import Workspace
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import ir

_GENERATOR_BYTES = 160


def verify(
    request: Request, result: View, executor: Executor, kept: Mapping[Node, View] = {}, bound: Bound = "rigorous"
) -> dict[str, Any]:
    """A right result gives details for the record. A wrong one, or one that cannot be judged, raises `CheckError`.

    `kept` has the routines' operands and results from the run. Each routine is judged on the operands that it really
    got, and its result is then taken as given, so no bound is widened by the one before.
    """
    root, saturate, scalars = request.root, request.settings.saturate, request.plan.scalars
    workspace = Workspace(executor, for_matrices=request.plan.flops > 0)
    nodes = ir.in_order([root])
    known = {node: workspace.reachable(request.arrays[node.attribute]) for node in nodes if node.op == "input"}
    interpreter = Interpreter(
        workspace, known, scalars, wide=graph.works_in_f64(root), saturate=saturate, exact_sums=bound == "exact"
    )
    result, passes = workspace.reachable(result), []

    def operand_of(node: Node) -> View:
        """The array is returned as the routine read it. One that a kernel computed is judged first."""
        if node.op == "view":
            return operand_of(node.args[0]).rearranged(node.attribute, node.shape)
        if node not in known:
            view = workspace.reachable(kept[node])
            passes.append(_check_elements(interpreter, node, view, "a matrix operand"))
            return view
        return known[node]

    with np.errstate(all="ignore"):
        for node in nodes:
            if node.op == "routine":
                is_last = root.args == (node,)
                known[node] = result if is_last else workspace.reachable(kept[node])
                operands = [operand_of(arg) for arg in node.args]
                subject = "the result" if is_last else "a matrix operation's result"
                routine = slots.filled(node.attribute, scalars)
                passes.append(_check_routine(workspace, routine, operands, known[node], subject, saturate, bound))
        if root.args[0].op != "routine":
            passes.append(_check_elements(interpreter, root, result, "the result"))
    details = max(passes, key=lambda each: each.get("error", -1))
    return details | {
        "elements": result.size,
        "exact": all(each["exact"] for each in passes),
        "unjudged": sum(each["unjudged"] for each in passes),
    }


def _check_elements(interpreter: Interpreter, node: Node, view: View, subject: str) -> dict[str, Any]:
    program, verdict = interpreter.program(graph.finished(node, view.dtype)), Verdict(view, view.shape, subject)
    interpreter.workspace.each_box(view.shape, program.extents, lambda box: verdict.judge(box, program.evaluate(box)))
    return verdict.close()


def _check_routine(
    workspace: Workspace, routine: Any, operands: list[View], view: View, subject: str, saturate: bool, bound: Bound
) -> dict[str, Any]:
    if not isinstance(routine, Generator):
        from tilecli.reference.matrices import check_routine

        return check_routine(workspace, routine, operands, view, subject, saturate=saturate, bound=bound)
    lifted = view if view.shape else view.rearranged((None,))
    verdict = Verdict(lifted, view.shape)
    workspace.each_box(
        lifted.shape,
        workspace.extents(lifted.shape, [], _GENERATOR_BYTES),
        lambda box: verdict.judge(box, generated.expected(routine, view.dtype, lifted.shape, box)),
    )
    return verdict.close()
