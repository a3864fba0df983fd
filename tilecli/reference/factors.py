"""Each matrix routine is restated as the sum that BLAS defines, over the matrices that its operands stand for."""

from typing import Literal, NamedTuple

import numpy as np

from tilecli.matrix import routines
from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli.reference.workspace import Workspace, extents_of, indices, read
from tilecli.runtime.chunks import Box
from tilecli.views import View


def read_wide(view: View) -> Array:
    values = read(view)
    return values.astype(np.complex128 if view.dtype.is_complex else np.float64, copy=False)


def below_diagonal(box: Box) -> Array:
    """Each element of the box gets its row minus its column."""
    return indices(box[-2:], (1, -1))


class Matrix(NamedTuple):
    """A stored array stands for this matrix. The forms "non-unit", "unit" and "zero" are triangles' diagonals."""

    view: View
    conjugated: bool = False
    form: Literal["general", "non-unit", "unit", "zero", "symmetric", "hermitian"] = "general"
    # The sign of row minus column in the triangle that counts.
    side: int = 1
    # Whether its largest values may stand for larger ones.
    clamped: bool = False

    def op(self, trans: str) -> "Matrix":
        if trans == "n":
            return self
        return self._replace(view=self.view.transposed, conjugated=self.conjugated != (trans == "c"), side=-self.side)

    def _depths(self, box: Box) -> tuple[int, int]:
        """A block's elements lie from the first to the second of these distances into the triangle."""
        rows, columns = box[-2:]
        least, most = sorted((self.side * (rows.start - columns.stop + 1), self.side * (rows.stop - 1 - columns.start)))
        return least, most

    def is_empty(self, box: Box) -> bool:
        return self.form in ("non-unit", "unit", "zero") and self._depths(box)[1] < 0

    def block(self, box: Box) -> tuple[Array, Array]:
        """The block's values come in f64, with a mask of those that take part in a product."""
        values, counted = read_wide(self.view[box]), np.True_
        if self.form != "general" and self._depths(box)[0] <= 0:
            depth = self.side * below_diagonal(box)
            if self.form in ("symmetric", "hermitian"):
                mirror = read_wide(self.view.transposed[box])
                values = np.where(depth >= 0, values, mirror.conj() if self.form == "hermitian" else mirror)
                values = np.where(depth == 0, values.real, values) if self.form == "hermitian" else values
            else:
                counted = depth > 0 if self.form == "zero" else depth >= 0
                values = np.where(counted, np.where(depth == 0, 1, values) if self.form == "unit" else values, 0)
        if self.clamped:
            for part in formats.parts_of(values):
                values = np.where(abs(part) >= self.view.dtype.largest, np.nan, values)
        values = values.conj() if self.conjugated else values
        return np.broadcast_to(values, (*values.shape[:-2], *extents_of(box[-2:]))), counted


class Term(NamedTuple):
    scalar: complex
    left: Matrix
    right: Matrix


class Definition(NamedTuple):
    """result = (the terms + beta * addend) / divisor. Every view has the result's batch, and two more axes."""

    result: View
    terms: tuple[Term, ...]
    beta: complex = 0
    addend: View | None = None
    divisor: Matrix | None = None
    is_solve: bool = False
    # If only a triangle is computed, its side; and whether the other mirrors it, rather than keeping the addend.
    side: int = 0
    mirrored: bool = False
    hermitian: bool = False

    @property
    def depth(self) -> int:
        return max((term.left.view.shape[-1] for term in self.terms), default=0)


def _as_column(view: View) -> View:
    return view.rearranged((*range(len(view.shape)), None))


def _as_row(view: View) -> View:
    return _as_column(view).transposed


def _has_upper_elements(workspace: Workspace, a: View) -> bool:
    found: list[Box] = []

    def scan(box: Box) -> None:
        if not found and box[-1].stop - 1 > box[-2].start and ((read(a[box]) != 0) & (below_diagonal(box) < 0)).any():
            found.append(box)

    workspace.each_box(a.shape, workspace.extents(a.shape, [a], 32), scan)
    return bool(found)


def _sided(side: str, scalar: complex, a: Matrix, b: Matrix) -> Term:
    return Term(scalar, a, b) if side == "left" else Term(scalar, b, a)


def _beside(side: str, b: View, *others: View) -> list[View]:
    """If B is a vector, it and the other arrays of the result's shape become columns or rows."""
    lifted = _as_column if side == "left" else _as_row
    return [lifted(view) if len(b.shape) == 1 else view for view in (b, *others)]


def _triangular(
    routine: routines.TriangularProduct | routines.TriangularSolve, views: list[View], upper: bool, saturate: bool
) -> Definition:
    a = Matrix(views[0], form=routine.diag, side=-1 if upper else 1).op(routine.trans)
    b, result = _beside(routine.side, *views[1:])
    if isinstance(routine, routines.TriangularProduct) or routine.alpha == 0:
        return Definition(result, (_sided(routine.side, routine.alpha, a, Matrix(b)),))
    # Each unknown is what substitution makes of the others, as they were found.
    others = _sided(routine.side, -1, a._replace(form="zero"), Matrix(result, clamped=saturate))
    diagonal = a.view.laid_out(a.view.shape[:-1], (*a.view.strides[:-2], sum(a.view.strides[-2:])))
    divisor = Matrix((_as_column if routine.side == "left" else _as_row)(diagonal), a.conjugated)
    return Definition(result, (others,), routine.alpha, b, None if routine.diag == "unit" else divisor, is_solve=True)


def _symmetric(routine: routines.SymmetricProduct, views: list[View]) -> Definition:
    a = Matrix(views[0], side=-1 if routine.uplo == "upper" else 1)
    if routine.hermitian and a.view.dtype.is_complex:
        a = a._replace(form="hermitian")
    elif routine.uplo:
        a = a._replace(form="symmetric")
    b, *c, result = _beside(routine.side, views[1], *(view.broadcast(views[-1].shape) for view in views[2:]))
    return Definition(result, (_sided(routine.side, routine.alpha, a, Matrix(b)),), routine.beta, c[0] if c else None)


def _rank_update(routine: routines.RankUpdate, views: list[View]) -> Definition:
    adjoint, count = "c" if routine.hermitian else "t", 1 + routine.paired
    given = [Matrix(_as_column(view) if len(view.shape) == 1 else view) for view in views[:count]]
    p, q = (matrix.op("n" if routine.trans == "n" else adjoint) for matrix in (given[0], given[-1]))
    other_alpha = routine.alpha.conjugate() if routine.hermitian else routine.alpha
    terms = (Term(routine.alpha, p, q.op(adjoint)), Term(other_alpha, q, p.op(adjoint)))[:count]
    *c, result = views[count:]
    definition = Definition(result, terms, routine.beta, c[0] if c else None, hermitian=routine.hermitian)
    return definition._replace(side=-1 if routine.uplo == "upper" else 1, mirrored=routine.uplo is None)


def _general(routine: routines.GeneralProduct, views: list[View]) -> Definition:
    a, b, *others = views
    others = [view.broadcast(views[-1].shape) for view in others]
    if len(b.shape) == 1:
        right, others = Matrix(_as_column(b), routine.trans_b == "c"), [_as_column(view) for view in others]
    else:
        right = Matrix(b).op(routine.trans_b)
    if len(a.shape) == 1:
        left, others = Matrix(_as_row(a), routine.trans_a == "c"), [_as_row(view) for view in others]
    else:
        left = Matrix(a).op(routine.trans_a)
    return Definition(others[-1], (Term(routine.alpha, left, right),), routine.beta, others[0] if others[1:] else None)


def define(workspace: Workspace, routine: object, operands: list[View], result: View, *, saturate: bool) -> Definition:
    views = [*operands, result]
    if isinstance(routine, routines.TriangularProduct | routines.TriangularSolve):
        upper = routine.uplo == "upper" if routine.uplo else _has_upper_elements(workspace, operands[0])
        found = _triangular(routine, views, upper, saturate)
    elif isinstance(routine, routines.SymmetricProduct):
        found = _symmetric(routine, views)
    elif isinstance(routine, routines.RankUpdate):
        found = _rank_update(routine, views)
    elif isinstance(routine, routines.GeneralProduct):
        found = _general(routine, views)
    else:
        raise TypeError(f"the reference has no definition of {type(routine).__name__}")
    shape = found.result.shape

    def batched(matrix: Matrix) -> Matrix:
        return matrix._replace(view=matrix.view.broadcast((*shape[:-2], *matrix.view.shape[-2:])))

    return found._replace(
        terms=tuple(Term(scalar, batched(left), batched(right)) for scalar, left, right in found.terms if scalar != 0),
        addend=found.addend and found.addend.broadcast(shape),
        divisor=found.divisor and found.divisor._replace(view=found.divisor.view.broadcast(shape)),
    )
