"""Judges a job's result: tilecli's own with `verify`, and another program's with `judge`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.errors import InputError
from tilecli.operations.generate import Generator
from tilecli.reference import allowances, generated, spans
from tilecli.reference.allowances import Model
from tilecli.reference.causes import Sample, Variant
from tilecli.reference.interpreter import Interpreter
from tilecli.reference.spans import Number
from tilecli.reference.verdicts import Bound, Terms, Verdict, VerdictError
from tilecli.reference.workspace import Workspace, extents_of, read
from tilecli.runtime.chunks import Box
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType

_GENERATOR_BYTES = 160
# Looks for a fault that GOT's errors show only together, given a way to sample GOT.
_Tracer = Callable[[Callable[[Box], Sample]], Variant | None]


class Subject(NamedTuple):
    """What a result is meant to be: a graph, with its arrays and scalars."""

    root: Node
    arrays: Sequence[View]
    scalars: Sequence[complex]
    saturate: bool = False

    def inputs(self) -> dict[Node, View]:
        return {node: self.arrays[node.attribute] for node in ir.in_order([self.root]) if node.op == "input"}

    def routines(self) -> list[Node]:
        return [node for node in ir.in_order([self.root]) if node.op == "routine"]


def verify(
    subject: Subject,
    result: View,
    executor: Executor,
    intermediates: Mapping[Node, View] = {},
    bound: Bound = "random",
    plot: str | None = None,
) -> dict[str, Any]:
    """Returns the details of tilecli's own result if it is right, and otherwise raises `VerdictError`.

    `intermediates` has the routines' operands and results from the run. Each routine is judged on the operands that
    it really got, and its result is then taken as given, so no allowance is widened by the one before.
    """
    root, known, terms = subject.root, subject.inputs(), Terms(subject.saturate, plot=plot)
    workspace, passes = Workspace(executor, for_matrices=bool(subject.routines())), []
    wide, exact = graph.works_in_f64(root), bound == "exact"
    interpreter = Interpreter(workspace, known, subject.scalars, wide=wide, saturate=terms.saturate, exact_sums=exact)

    def operand_of(node: Node) -> View:
        """The array is returned as the routine read it. One that a kernel computed is judged first."""
        if node.op == "view":
            return operand_of(node.args[0]).rearranged(node.attribute, node.shape)
        if view := interpreter.view_of(node):
            return view
        last = graph.finished(node, intermediates[node].dtype)
        passes.append(
            _check_elements(interpreter, last, intermediates[node], terms._replace(subject="a matrix operand"))
        )
        return intermediates[node]

    with np.errstate(all="ignore"):
        for node in subject.routines():
            is_last = root.args == (node,)
            known[node] = view = result if is_last else intermediates[node]
            own_terms = terms if is_last else terms._replace(subject="a matrix operation's result")
            routine, views = slots.filled(node.attribute, subject.scalars), [operand_of(arg) for arg in node.args]
            if isinstance(routine, Generator):
                passes.append(_check_generated(workspace, routine, view, own_terms))
                continue
            from tilecli.reference.factors import Operand
            from tilecli.reference.matrices import check_routine

            is_wide = any(each.dtype.is_wide for each in (*views, view))
            is_narrow = any(each.dtype.is_narrow for each in views[:2]) and not is_wide
            model = Model(dtypes.F64 if is_wide else dtypes.F32, tensor_cores=is_narrow, exact=exact)
            passes.append(check_routine(workspace, routine, [*map(Operand, views)], view, model, own_terms))
        if root.args[0].op != "routine":
            passes.append(_check_elements(interpreter, root, result, terms))
    return max(passes, key=lambda each: each.get("share", -1)) | {
        "elements": result.size,
        "exact": all(each["exact"] for each in passes),
        "unjudged": sum(each["unjudged"] for each in passes),
    }


def judge(
    subject: Subject, got: View, executor: Executor, intermediates: str | None = None, plot: str | None = None
) -> dict[str, Any]:
    """Returns the details of another program's result if a right kernel could have given it, or raises `VerdictError`.

    None of that kernel's intermediate values is known, so each one's allowance is carried into the next.
    """
    terms = Terms(subject.saturate, is_foreign=True, subject="GOT", plot=plot)
    subject = subject._replace(root=_rounded_to(subject.root, got, terms))
    types = [node.dtype for node in graph.values_under(subject.root) if node.op == "input"]
    wide = any(dtype.is_wide for dtype in types) or (got.dtype.is_wide and not any(t.is_inexact for t in types))
    declared = allowances.INTERMEDIATES[intermediates] if intermediates else None
    try:
        return _judge_in(subject, got, executor, terms, declared, wide=wide)
    except VerdictError as error:
        found = error.details["judge"]
        is_unexplained = found.get("wrong") and not (found["cause"] or found["pattern"] or declared or error.hint)
        if is_unexplained and got.dtype.name in ("bf16", "f16") and subject.root.args[0].op != "routine":
            with suppress(VerdictError):
                _judge_in(subject, got, executor, terms._replace(plot=None), got.dtype, wide=wide)
                error.hint = f"if the kernel rounds each step, declare --intermediates {got.dtype.name}, and it passes"
        if wide or not got.dtype.is_wide:
            raise
        # A kernel that widened its operands first has other scalars, and neither overflows nor underflows.
        with suppress(VerdictError):
            details = _judge_in(subject, got, executor, terms._replace(plot=None), declared, wide=True)
            return _judge_in(subject, got, executor, terms, declared, wide=True) if plot else details
        raise


def _judge_in(
    subject: Subject, got: View, executor: Executor, terms: Terms, declared: DType | None, *, wide: bool
) -> dict[str, Any]:
    from tilecli.reference import chains
    from tilecli.reference.factors import Operand
    from tilecli.reference.foreign import ForeignInterpreter

    root, known, workspace = subject.root, subject.inputs(), Workspace(executor, for_matrices=bool(subject.routines()))
    interpreter = ForeignInterpreter(
        workspace, root, known, subject.scalars, wide=wide, saturate=subject.saturate, declared=declared
    )
    tracers: list[_Tracer] = []

    def work_out(node: Node, routine: Any, operands: list[Operand], model: Model) -> None:
        known[node], radius = result = chains.result_of(workspace, node, routine, operands, model)
        assert radius
        interpreter.radii[node] = radius
        if getattr(routine, "is_sum_of_products", False):
            interpreter.limits[node] = model.limit(round(routine.flops / 2 / max(result.view.size, 1)))
        tracers.append(partial(chains.fingerprinted, workspace, routine, operands, model, result, got))

    def require_the_solution(node: Node, routine: Any, operands: list[Operand], model: Model) -> None:
        """Fails an unknown that is far from its exact value, if that is quick to find and fits in memory."""
        if chains.is_quick_solve(routine, operands):
            with suppress(InputError):
                work_out(node, routine, operands, model)
                if _has_wrong_elements(interpreter, root, got, terms):
                    _check_elements(interpreter, root, got, terms)

    with np.errstate(all="ignore"):
        for node in subject.routines():
            routine = slots.filled(node.attribute, subject.scalars)
            if isinstance(routine, Generator):
                return _check_generated(workspace, routine, got, terms)
            operands = [chains.operand_of(interpreter, arg) for arg in node.args]
            chains.require_structure(executor, routine, operands)
            model = chains.model_of(interpreter, node, operands)
            if root.args != (node,):
                work_out(node, routine, operands, model)
                continue
            try:
                found = chains.check_last(workspace, routine, operands, got, model, terms)
            except VerdictError:
                # One wrong unknown spoils many residuals, so this locates it better.
                require_the_solution(node, routine, operands, model)
                raise
            if chains.has_blunt_residual(routine, got):
                require_the_solution(node, routine, operands, model)
            return found
        return _check_elements(interpreter, root, got, terms, tracers)


def _has_wrong_elements(interpreter: Interpreter, last: Node, view: View, terms: Terms) -> bool:
    try:
        _check_elements(interpreter, last, view, terms._replace(plot=None))
    except VerdictError as error:
        return bool(error.details[terms.kind]["wrong"])
    return False


def _rounded_to(root: Node, got: View, terms: Terms) -> Node:
    """Returns the graph with a last cast to GOT's type in place of its own, unless an expression spells that out."""
    if got.shape != root.shape:
        is_transposed = len(got.shape) > 1 and got.transposed.shape == root.shape
        hint = "GOT may be transposed" if is_transposed else "check the operands, and the shape that GOT was saved with"
        raise terms.refusal(f"GOT has shape {got.shape}, and should have {root.shape}", hint, {})
    if root.dtype.is_complex and not got.dtype.is_complex:
        raise terms.refusal(f"GOT is {got.dtype.name}, and should be complex", None, {})
    if root.dtype == got.dtype:
        return root
    source = root if root.asked or root.dtype == dtypes.BOOL else root.args[0]
    if source.op == "routine" and isinstance(source.attribute, Generator):
        raise InputError(f"GOT is {got.dtype.name}, and `gen` would make {root.dtype.name}", "give its --dtype")
    return graph.cast(source, got.dtype)


def _widely(values: Any, dtype: DType) -> Any:
    return values.astype(np.complex128 if dtype.is_complex else np.float64)


def _check_elements(
    interpreter: Interpreter, last: Node, view: View, terms: Terms, tracers: Sequence[_Tracer] = ()
) -> dict[str, Any]:
    """Judges an array that is the value of a graph's last cast."""
    view, program = interpreter.workspace.reachable(view), interpreter.program(last)
    verdict, dtype = Verdict(view, view.shape, terms), view.dtype

    def sample_of(box: Box, unrounded: Number) -> Sample:
        centre, radius = spans.disc(tuple(part.to(np.float64) for part in unrounded))
        arrays = _widely(read(view[box]), dtype), _widely(centre, dtype), np.asarray(radius, np.float64)
        got, centre, radius = (np.broadcast_to(each, extents_of(box) or (1,)) for each in arrays)
        return Sample(got, centre, radius)

    def check(box: Box) -> None:
        want, unrounded = program.with_operands(box)
        verdict.judge(box, want)
        if terms.is_foreign and dtype in dtypes.FLOATS and not unrounded[0].is_exact:
            got, centre, radius, _ = sample_of(box, unrounded)
            shares = allowances.shares(allowances.excess(got, centre, dtype), radius)
            verdict.note_share(float(shares.max(where=np.isfinite(shares) & (abs(got) < dtype.largest), initial=0)))

    interpreter.workspace.each_box(view.shape, program.extents, check)

    def sample(box: Box) -> Sample:
        return sample_of(box, program.with_operands(box)[1])

    if trace := next(filter(None, (tracer(sample) for tracer in tracers)), None):
        verdict.condemn(trace)
    return verdict.close(sample)


def _check_generated(workspace: Workspace, generator: Generator, view: View, terms: Terms) -> dict[str, Any]:
    view = workspace.reachable(view)
    lifted = view if view.shape else view.rearranged((None,))
    verdict = Verdict(lifted, view.shape, terms)
    workspace.each_box(
        lifted.shape,
        workspace.extents(lifted.shape, [], _GENERATOR_BYTES),
        lambda box: verdict.judge(box, generated.expected(generator, view.dtype, lifted.shape, box)),
    )
    return verdict.close()
