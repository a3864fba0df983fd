"""Works out what a kernel's hidden matrices may be: a routine's computed operands, and its result if more follows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tilecli.compiler.graph import Node
from tilecli.errors import InputError
from tilecli.matrix import routines, structure
from tilecli.matrix.factoring import checks
from tilecli.matrix.factoring.routines import Factorization, Inversion, LinearSolve
from tilecli.reference import allowances, equations, formats, spans, variants
from tilecli.reference.allowances import Model
from tilecli.reference.arrays import OnHost, best_place
from tilecli.reference.causes import Sample, Variant
from tilecli.reference.equations import define, system_of
from tilecli.reference.estimates import Estimator
from tilecli.reference.factors import Definition, Matrix, Operand
from tilecli.reference.foreign import ForeignInterpreter
from tilecli.reference.formats import Array
from tilecli.reference.matrices import check_routine
from tilecli.reference.products import Carried
from tilecli.reference.verdicts import Terms, VerdictError
from tilecli.reference.workspace import Workspace, extents_of, read, write
from tilecli.runtime.chunks import Box
from tilecli.runtime.executor import Executor
from tilecli.system.blas_threads import limited_blas
from tilecli.views import View
from tilecli_kernels import dtypes, ir

# A solve's forward error takes about this many whole arrays in f64.
_ARRAYS_FOR_A_SOLVE = 16
# Up to this order and these flops, a solve's forward error takes about a second.
_QUICK_ORDER, _QUICK_FLOPS = 1024, 1 << 32

# A routine, its operands and its result.
_Equation = tuple[Any, list[Operand], View]


def _room(workspace: Workspace, node: Node) -> View:
    return workspace.temporary(dtypes.C128 if node.dtype.is_complex else dtypes.F64, node.shape)


def operand_of(interpreter: ForeignInterpreter, node: Node) -> Operand:
    """Returns a routine's operand: an input as it is, and anything else as the middle and radius of its spans."""
    if node.op == "view":
        return operand_of(interpreter, node.args[0]).changed(lambda view: view.rearranged(node.attribute, node.shape))
    if view := interpreter.view_of(node):
        return Operand(view)
    workspace, program, declared = interpreter.workspace, interpreter.program(node), interpreter.declared
    centres, radii, loose = _room(workspace, node), workspace.temporary(dtypes.F64, node.shape), list[Box]()

    def fill(box: Box) -> None:
        number = tuple(part.to(np.float64) for part in program.evaluate(box))
        centre, radius = spans.disc(number)
        radius = np.where(np.isnan(radius), np.inf, radius)
        if declared and not all(part.is_exact for part in number):
            radius = np.fmax(
                radius, np.where(np.isfinite(centre), allowances.operand_rounding(declared) * abs(centre), 0)
            )
        write(centres[box], np.where(radius < np.inf, centre, 0))
        write(radii[box], radius)
        loose.extend([box][: not loose and bool(radius.any())])

    workspace.each_box(node.shape, program.extents, fill)
    return Operand(centres, radii if loose else None)


def model_of(interpreter: ForeignInterpreter, node: Node, operands: list[Operand]) -> Model:
    """Returns what another program's kernel may do in a routine."""
    declared, factors = interpreter.declared, list(zip(node.args[:2], operands, strict=False))
    model = interpreter.model(dtypes.F64 if interpreter.wide else dtypes.F32)
    is_narrow = any(arg.dtype.is_narrow for arg, _ in factors)
    model = model._replace(tensor_cores=bool(is_narrow or declared) and not interpreter.wide)
    if not declared:
        return model
    # A syrk's one operand is both factors, and a solve's second factor is its result.
    rounded = [not (operand.radius or allowances.holds(declared, arg.dtype.real)) for arg, operand in factors]
    # The bound of one rounding is tight, but that of an earlier product has its own margin.
    earlier = sum(each.op == "routine" for each in ir.in_order(node.args))
    spread = allowances.ROUNDING_SPREAD / (1 if earlier < 2 else 2)
    return model._replace(spread=spread).rounding(*[declared] * (rounded[0] + rounded[-1]))


def require_structure(executor: Executor, routine: Any, operands: list[Operand]) -> None:
    """Refuses the operands that the routine itself would refuse: a triangle that is not one, for instance."""
    a, is_computed = operands[0].view, bool(operands[0].radius)
    place = structure.path_of(a)
    if getattr(routine, "uplo", None) or is_computed or not a.size:
        return
    if isinstance(routine, routines.TriangularProduct | routines.TriangularSolve):
        structure.is_lower(executor, a, place)
    elif isinstance(routine, routines.SymmetricProduct):
        structure.require_symmetric(executor, a, routine.hermitian and a.dtype.is_complex, "A", place)
    elif isinstance(routine, Factorization):
        checks.require_hermitian(executor, a, place)
    elif isinstance(routine, LinearSolve | Inversion):
        checks.triangle_of(executor, a, place, is_factor=routine.factor)


def _is_solve(routine: Any) -> bool:
    is_substitution = isinstance(routine, routines.TriangularSolve) and routine.alpha != 0
    return is_substitution or isinstance(routine, Factorization | LinearSolve | Inversion)


def is_quick_solve(routine: Any, operands: list[Operand]) -> bool:
    """Tells whether a routine is a solve, factorization or inverse of which `result_of` takes little time."""
    return _is_solve(routine) and operands[0].view.shape[-1] <= _QUICK_ORDER and routine.flops <= _QUICK_FLOPS


def _identity(workspace: Workspace, order: int) -> View:
    """Each row is a window on one line of zeros with a one in its middle."""
    line = workspace.temporary(dtypes.F32, (2 * order + 1,))
    write(line, np.arange(line.size) == order)
    return line.laid_out((order, order), (-1, 1), order)


def _other_equations(workspace: Workspace, routine: Inversion, a: Operand, x: View) -> Iterator[_Equation]:
    """A right inverse may have its small residual on the left. That of a graded matrix shows only as a solve's."""
    turned = a.changed(lambda view: view.transposed)
    yield routine, [turned], x.transposed
    solve = LinearSolve(flops=routine.flops, factor=routine.factor)
    identity = Operand(_identity(workspace, x.shape[-1]))
    yield solve, [a, identity], x
    yield solve, [turned, identity], x.transposed


def check_last(
    workspace: Workspace, routine: Any, operands: list[Operand], got: View, model: Model, terms: Terms
) -> dict[str, Any]:
    """Judges the routine that gave GOT, by any equation that a right kernel may have solved."""
    try:
        return check_routine(workspace, routine, operands, got, model, terms)
    except VerdictError:
        others = _other_equations(workspace, routine, operands[0], got) if isinstance(routine, Inversion) else ()
        for equation in others:
            with suppress(VerdictError):
                found = check_routine(workspace, *equation, model, terms._replace(plot=None))
                return check_routine(workspace, *equation, model, terms) if terms.plot else found
        raise


def has_blunt_residual(routine: Any, got: View) -> bool:
    """A narrow result's residual mixes the roundings of many unknowns, and an inverse's is held only in norm."""
    return got.dtype.is_narrow or isinstance(routine, Inversion)


def result_of(workspace: Workspace, node: Node, routine: Any, operands: list[Operand], model: Model) -> Operand:
    """Returns the exact result of a routine in the middle of a chain, and how far a right kernel's may be from it."""
    room = _room(workspace, node)
    if _is_solve(routine):
        return _solved(OnHost(workspace), routine, operands, room, model)
    with best_place(workspace, [each.view for each in operands], routine.flops) as on:
        radius = Estimator(define(on, routine, operands, room, model, False), model, on).stored().radius
    assert radius
    return Operand(room, View.dense(radius.memory, radius.dtype, room.shape))


def fingerprinted(
    workspace: Workspace,
    routine: Any,
    operands: list[Operand],
    model: Model,
    result: Operand,
    got: View,
    sample_of: Callable[[Box], Sample],
) -> Variant | None:
    """Seeks the trace of a faulty product in GOT, through what follows it. `result` is what `result_of` gave."""
    if _is_solve(routine) or result.view.shape != got.shape or not result.radius:
        return None
    on = OnHost(workspace)
    given = define(on, routine, operands, result.view, model, False)
    centres, radii = given.result, View.dense(result.radius.memory, result.radius.dtype, given.result.shape)

    def sample(box: Box, values: Array | None) -> Sample:
        along = iter(span for span, extent in zip(box, centres.shape, strict=True) if extent != 1)
        old = [(view, read(view).copy()) for view in (centres[box], radii[box])]
        if values is not None:
            write(centres[box], values)
            write(radii[box], np.zeros(1))
        *found, _ = sample_of(tuple(slice(0, 1) if extent == 1 else next(along) for extent in got.shape))
        got_here, centre, radius = (np.reshape(each, extents_of(box)).copy() for each in found)
        for view, held in old:
            write(view, held)
        return Sample(got_here, centre, radius)

    with limited_blas(1):
        return variants.fingerprinted(Estimator(given, model, on), variants.Epilogue(got.dtype, sample))


def _whole(on: OnHost, matrix: Matrix) -> Array:
    return matrix.block(tuple(slice(0, extent) for extent in matrix.view.shape), on)[0]


def _system(on: OnHost, routine: Any, operands: list[Operand], given: Definition, model: Model) -> Array:
    """Returns the matrix of a solve's equation, with its diagonal."""
    if isinstance(routine, LinearSolve | Inversion):
        return _whole(on, system_of(on, routine, operands[0].changed(on.prepared), model))
    (term,) = given.terms
    return _whole(on, (term.left if routine.side == "left" else term.right)._replace(form=routine.diag))


def _divided(a: Array, b: Array) -> Array:
    """Pivoting would harm a graded triangle. An upper one needs none, and a lower one is upper when read backwards."""
    b = np.broadcast_to(b, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    if np.triu(a, 1).any():
        return np.linalg.solve(a, b)
    return np.linalg.solve(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _solved(on: OnHost, routine: Any, operands: list[Operand], room: View, model: Model) -> Operand:
    """A solve's error is the inverse matrix times its residual, so these are worked out whole, in memory."""
    largest = max(room.size, operands[0].view.size) * room.dtype.size
    if largest * _ARRAYS_FOR_A_SOLVE > on.workspace.budget:
        hint = f"judge that step's own result, or raise --memory to {-(-largest * _ARRAYS_FOR_A_SOLVE >> 20)}M"
        raise InputError(
            "a solve or factor this large cannot be judged in the middle of an expression", hint, "--judge"
        )
    radii = on.workspace.temporary(dtypes.F64, room.shape)
    if not room.size:
        return Operand(room, radii)
    given = define(on, routine, operands, room, model, False)
    box = tuple(slice(0, extent) for extent in given.result.shape)
    addend: Array = Estimator(given, model, on).addend(box)
    known = np.broadcast_to(addend, given.result.shape)
    from_the_right = getattr(routine, "side", "left") == "right"
    try:
        if isinstance(routine, Factorization):
            system = values = np.linalg.cholesky(known, upper=given.side < 0)
        else:
            system = _system(on, routine, operands, given, model)
        inverse = _divided(system, np.eye(system.shape[-1]))
    except np.linalg.LinAlgError:
        raise InputError("a matrix in the expression is singular, or not positive definite", place="--judge") from None
    if not isinstance(routine, Factorization):
        axes = (-1, -2) if from_the_right else (-1, -1)
        values = _divided(system.swapaxes(*axes), given.beta * known.swapaxes(*axes)).swapaxes(*axes)
    write(given.result, values)

    def radius_under(definition: Definition) -> Array:
        estimator = Estimator(definition, model, on)
        estimate = estimator.estimate(box)
        residual = estimator.safe_radius(box, estimate) * estimate.modulus
        if isinstance(routine, Factorization):
            return _factor_radius(values, inverse, residual, given.side)
        carried = Carried(np, model.spread)
        carried.add(known, residual, inverse, 0.0, on_the_right=not from_the_right)
        return carried.radius()

    radius = radius_under(define(on, routine, operands, room, model, False))
    if isinstance(routine, Inversion):  # in norm, no method errs by more than solving for each column does
        a = system_of(on, routine, operands[0].changed(on.prepared), model)
        by_columns = radius_under(equations.solve(on, a, None, room, model, False))
        radius = np.fmin(radius, by_columns.max((-2, -1), keepdims=True))
    write(View.dense(radii.memory, radii.dtype, given.result.shape), radius + formats.least_subnormal(model.working))
    return Operand(room, radii)


def _factor_radius(factor: Array, inverse: Array, residual: Array, side: int) -> Array:
    """A change E in A moves its factor by L tril(L^-1 E L^-H). Independent errors add as the root of their squares."""
    factor, inverse, residual = (abs(x if side > 0 else x.swapaxes(-1, -2)) ** 2 for x in (factor, inverse, residual))
    residual = np.tril(residual) + np.tril(residual, -1).swapaxes(-1, -2)
    radius = np.sqrt(factor @ np.tril(inverse @ residual @ inverse.swapaxes(-1, -2)))
    return radius if side > 0 else radius.swapaxes(-1, -2)
