"""Each matrix routine is restated as the sum that BLAS defines, over the matrices that its operands stand for."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from tilecli.matrix import routines
from tilecli.matrix.problems import diagonal_of
from tilecli.reference import formats
from tilecli.reference.arrays import OnHost
from tilecli.reference.formats import Array
from tilecli.reference.workspace import extents_of
from tilecli.runtime.chunks import Box
from tilecli.views import View


class Operand(NamedTuple):
    """A routine's operand. If the kernel computed it out of sight, `radius` says how far each element may be off."""

    view: View
    radius: View | None = None

    def changed(self, change: Callable[[View], View]) -> "Operand":
        return Operand(change(self.view), self.radius and change(self.radius))


class Matrix(NamedTuple):
    """A stored array stands for this matrix. The forms "non-unit", "unit" and "zero" are triangles' diagonals."""

    stored: Operand
    conjugated: bool = False
    form: Literal["general", "non-unit", "unit", "zero", "symmetric", "hermitian"] = "general"
    # The sign of row minus column in the triangle that counts.
    side: int = 1
    # Whether its largest values may stand for larger ones.
    clamped: bool = False
    # Whether a symmetric or Hermitian matrix has zeros in place of its diagonal.
    hollow: bool = False

    @property
    def view(self) -> View:
        return self.stored.view

    @property
    def radius(self) -> "Matrix | None":
        radius, form = self.stored.radius, "zero" if self.form == "unit" else self.form
        return Matrix(Operand(radius), False, form, self.side, hollow=self.hollow) if radius else None

    def op(self, trans: str) -> "Matrix":
        if trans == "n":
            return self
        stored = self.stored.changed(lambda view: view.transposed)
        return self._replace(stored=stored, conjugated=self.conjugated != (trans == "c"), side=-self.side)

    def _distances(self, box: Box) -> tuple[int, int]:
        """A block's elements lie from the first to the second of these distances into the triangle."""
        rows, columns = box[-2:]
        least, most = sorted((self.side * (rows.start - columns.stop + 1), self.side * (rows.stop - 1 - columns.start)))
        return least, most

    def is_empty(self, box: Box) -> bool:
        return self.form in ("non-unit", "unit", "zero") and self._distances(box)[1] < 0

    def block(self, box: Box, on: OnHost) -> tuple[Array, Array]:
        """The block's values come in f64, with a mask of those that take part in a product."""
        xp, values, counted = on.xp, on.load(self.view[box]), True
        if self.form != "general" and self._distances(box)[0] <= 0:
            distance = float(self.side) * on.below_diagonal(box)
            if self.form in ("symmetric", "hermitian"):
                mirror = on.load(self.view.transposed[box])
                values = xp.where(distance >= 0.0, values, mirror.conj() if self.form == "hermitian" else mirror)
                if self.hollow or self.form == "hermitian":
                    values = xp.where(distance == 0.0, 0.0 if self.hollow else values.real, values)
            else:
                counted = distance > 0.0 if self.form == "zero" else distance >= 0.0
                values = xp.where(
                    counted, xp.where(distance == 0.0, 1.0, values) if self.form == "unit" else values, 0.0
                )
        if self.clamped:
            for part in formats.parts_of(values):
                values = xp.where(abs(part) >= float(self.view.dtype.largest), math.nan, values)
        values = values.conj() if self.conjugated else values
        return xp.broadcast_to(values, (*values.shape[:-2], *extents_of(box[-2:]))), counted


class Term(NamedTuple):
    scalar: complex
    left: Matrix
    right: Matrix


class Definition(NamedTuple):
    """result = (the terms + beta * addend + shift * I) / divisor. Every view has the result's batch, and two more axes.

    A solve is defined by the residual of its equation: each unknown is what the others, as they were found, make it.
    """

    result: View
    terms: tuple[Term, ...]
    beta: complex = 0
    addend: Operand | None = None
    divisor: Matrix | None = None
    is_solve: bool = False
    # If only a triangle is computed, its side; and what the other one holds.
    side: int = 0
    other: Literal["addend", "mirror", "zeros"] = "addend"
    hermitian: bool = False
    shift: float = 0.0
    # Whether the result is a Cholesky factor, whose diagonal is positive.
    is_factor: bool = False
    # Where an algorithm is stable only in norm: a column and a row whose product, times eps, each residual may add.
    normwise: tuple[Array, Array] | None = None
    # Unknowns that all depend on one another would each excuse the others' NaNs. If this row is given, they must be
    # finite, except in the columns that it marks, which cannot be judged.
    non_finite: Array | None = None

    @property
    def k(self) -> int:
        return max((term.left.view.shape[-1] for term in self.terms), default=0)

    def batched(self) -> "Definition":
        """Returns it with every operand broadcast over the result's batch, and without terms that are zero."""
        shape = self.result.shape

        def spread(matrix: Matrix) -> Matrix:
            return matrix._replace(stored=matrix.stored.changed(lambda v: v.broadcast((*shape[:-2], *v.shape[-2:]))))

        def whole(operand: Operand) -> Operand:
            return operand.changed(lambda view: view.broadcast(shape))

        return self._replace(
            terms=tuple(Term(scalar, spread(left), spread(right)) for scalar, left, right in self.terms if scalar != 0),
            addend=self.addend and whole(self.addend),
            divisor=self.divisor and self.divisor._replace(stored=whole(self.divisor.stored)),
        )


def as_column(view: View) -> View:
    return view.rearranged((*range(len(view.shape)), None))


def as_row(view: View) -> View:
    return as_column(view).transposed


def diagonal(a: Operand, lifted: Callable[[View], View]) -> Operand:
    """Returns a matrix's diagonal as a column or a row."""
    return a.changed(lambda view: lifted(diagonal_of(view)))


def has_elements(on: OnHost, a: View, side: int) -> bool:
    """Tells whether any element is not zero where row minus column has this sign."""
    found, beyond = list[Box](), Matrix(Operand(a), form="zero", side=side)

    def scan(box: Box) -> None:
        if not found and not beyond.is_empty(box) and not abs(beyond.block(box, on)[0]).max() == 0.0:  # noqa: SIM201
            found.append(box)

    on.each_box(a.shape, on.extents(a), scan)
    return bool(found)


def _sided(side: str, scalar: complex, a: Matrix, b: Matrix) -> Term:
    return Term(scalar, a, b) if side == "left" else Term(scalar, b, a)


def beside(side: str, b: Operand, *others: Operand) -> list[Operand]:
    """If B is a vector, it and the other arrays of the result's shape become columns or rows."""
    lifted = as_column if side == "left" else as_row
    return [each.changed(lifted) if len(b.view.shape) == 1 else each for each in (b, *others)]


def substitution(a: Matrix, side: str, alpha: complex, b: Operand | None, x: View, saturate: bool) -> Definition:
    """Defines a solve with a triangle."""
    others = _sided(side, -1, a._replace(form="zero"), Matrix(Operand(x), clamped=saturate))
    divisor = Matrix(diagonal(a.stored, as_column if side == "left" else as_row), a.conjugated)
    return Definition(x, (others,), alpha, b, None if a.form == "unit" else divisor, is_solve=True)


def _triangular(
    routine: routines.TriangularProduct | routines.TriangularSolve, arrays: list[Operand], on: OnHost, saturate: bool
) -> Definition:
    upper = routine.uplo == "upper" if routine.uplo else has_elements(on, arrays[0].view, -1)
    a = Matrix(arrays[0], form=routine.diag, side=-1 if upper else 1).op(routine.trans)
    b, (result, _) = beside(routine.side, *arrays[1:])
    if isinstance(routine, routines.TriangularProduct) or routine.alpha == 0:
        return Definition(result, (_sided(routine.side, routine.alpha, a, Matrix(b)),))
    return substitution(a, routine.side, routine.alpha, b, result, saturate)


def _like_result(arrays: list[Operand]) -> list[Operand]:
    return [each.changed(lambda view: view.broadcast(arrays[-1].view.shape)) for each in arrays]


def _symmetric(routine: routines.SymmetricProduct, arrays: list[Operand]) -> Definition:
    a = Matrix(arrays[0], side=-1 if routine.uplo == "upper" else 1)
    if routine.hermitian and a.view.dtype.is_complex:
        a = a._replace(form="hermitian")
    elif routine.uplo:
        a = a._replace(form="symmetric")
    b, *c, (result, _) = beside(routine.side, arrays[1], *_like_result(arrays[2:]))
    return Definition(result, (_sided(routine.side, routine.alpha, a, Matrix(b)),), routine.beta, c[0] if c else None)


def _rank_update(routine: routines.RankUpdate, arrays: list[Operand]) -> Definition:
    adjoint, count = "c" if routine.hermitian else "t", 1 + routine.paired
    given = [Matrix(each.changed(as_column) if len(each.view.shape) == 1 else each) for each in arrays[:count]]
    p, q = (matrix.op("n" if routine.trans == "n" else adjoint) for matrix in (given[0], given[-1]))
    other_alpha = routine.alpha.conjugate() if routine.hermitian else routine.alpha
    terms = (Term(routine.alpha, p, q.op(adjoint)), Term(other_alpha, q, p.op(adjoint)))[:count]
    *c, (result, _) = arrays[count:]
    definition = Definition(result, terms, routine.beta, c[0] if c else None, hermitian=routine.hermitian)
    return definition._replace(side=-1 if routine.uplo == "upper" else 1, other="addend" if routine.uplo else "mirror")


def _general(routine: routines.GeneralProduct, arrays: list[Operand]) -> Definition:
    a, b, others = arrays[0], arrays[1], _like_result(arrays[2:])
    if len(b.view.shape) == 1:
        right, others = Matrix(b.changed(as_column), routine.trans_b == "c"), [x.changed(as_column) for x in others]
    else:
        right = Matrix(b).op(routine.trans_b)
    if len(a.view.shape) == 1:
        left, others = Matrix(a.changed(as_row), routine.trans_a == "c"), [x.changed(as_row) for x in others]
    else:
        left = Matrix(a).op(routine.trans_a)
    *c, (result, _) = others
    return Definition(result, (Term(routine.alpha, left, right),), routine.beta, c[0] if c else None)


def define_blas(on: OnHost, routine: object, arrays: list[Operand], saturate: bool) -> Definition:
    """The arrays are the operands, and then the result."""
    if isinstance(routine, routines.TriangularProduct | routines.TriangularSolve):
        return _triangular(routine, arrays, on, saturate)
    if isinstance(routine, routines.SymmetricProduct):
        return _symmetric(routine, arrays)
    if isinstance(routine, routines.RankUpdate):
        return _rank_update(routine, arrays)
    if isinstance(routine, routines.GeneralProduct):
        return _general(routine, arrays)
    raise TypeError(f"the reference has no definition of {type(routine).__name__}")
