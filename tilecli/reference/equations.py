"""Any routine's definition. Cholesky, `solve` and `inverse` are restated here, by the residuals of their equations."""

import math
import threading
from collections.abc import Callable

import numpy as np

from tilecli.matrix.factoring.routines import Factorization, Inversion, LinearSolve
from tilecli.reference import factors
from tilecli.reference.allowances import Model
from tilecli.reference.arrays import OnHost
from tilecli.reference.estimates import Estimator
from tilecli.reference.factors import Definition, Matrix, Operand, Term, as_column, as_row, diagonal, has_elements
from tilecli.reference.formats import Array
from tilecli.runtime.chunks import Box
from tilecli.views import View
from tilecli_kernels import dtypes

# LAPACK accepts an inverse whose residual is under this many times n eps |A| |X|, in 1-norms.
_LAPACK_THRESHOLD = 30
# A factorization and two substitutions each err as a product does.
_PRODUCTS_IN_AN_INVERSE = 3


def _cholesky(routine: Factorization, a: Operand, result: View) -> Definition:
    """A factor solves a triangular system with itself: L L' = A from the right, or U' U = A from the left."""
    side = -1 if routine.uplo == "upper" else 1
    factor = Matrix(Operand(result), form="non-unit", side=side)
    strict = factor._replace(form="zero").op("c")
    term = Term(-1, factor, strict) if side == 1 else Term(-1, strict, factor)
    divisor = Matrix(diagonal(factor.stored, as_row if side == 1 else as_column))
    return Definition(
        result, (term,), 1, a, divisor, True, side, "zeros", True, routine.jitter, is_factor=True, non_finite=np.False_
    )


def _column_sums(on: OnHost, view: View, values: Callable[[Box], Array]) -> Array:
    """Returns the sums down the columns of an array of the view's shape, as a row on the host."""
    sums, lock = np.zeros((*view.shape[:-2], 1, view.shape[-1])), threading.Lock()

    def add(box: Box) -> None:
        found = on.to_host(values(box).sum(-2, keepdims=True))
        with lock:
            sums[(*box[:-2], slice(None), box[-1])] += found

    on.each_box(view.shape, on.extents(view), add)
    return sums


def _magnitudes(on: OnHost, matrix: Matrix) -> Array:
    return _column_sums(on, matrix.view, lambda box: abs(matrix.block(box, on)[0]))


def _column_norms(on: OnHost, view: View, magnitudes: Callable[[Box], Array]) -> Array:
    """Returns the columns' 2-norms. Their sums scale them first, so that the squares stay in range."""
    scales = _column_sums(on, view, magnitudes) + 1e-300

    def squares(box: Box) -> Array:
        scaled = magnitudes(box) / on.xp.asarray(scales[(*box[:-2], slice(None), box[-1])])
        return scaled * scaled

    return scales * np.sqrt(_column_sums(on, view, squares))


def system_of(on: OnHost, routine: LinearSolve | Inversion, a: Operand, model: Model) -> Matrix:
    """Returns the triangular or Hermitian matrix that A stands for."""
    is_upper = has_elements(on, a.view, -1)
    if is_upper and has_elements(on, a.view, 1):
        return Matrix(a, form="hermitian")
    triangle = Matrix(a, form="non-unit", side=-1 if is_upper else 1)
    if not routine.factor:
        return triangle
    term = Term(1, triangle.op("c"), triangle) if is_upper else Term(1, triangle, triangle.op("c"))
    room = on.workspace.temporary(dtypes.C128 if a.view.dtype.is_complex else dtypes.F64, a.view.shape)
    product = Estimator(Definition(room, (term,)), Model(model.working, spread=model.spread), on).stored()
    return Matrix(Operand(product.view, a.radius and product.radius).changed(on.prepared), form="hermitian")


def _equation(a: Matrix, b: Operand | None, x: View, saturate: bool) -> Definition:
    """Describes a solve as A X = B, and an inverse as A X = I."""
    if a.form != "hermitian":
        given = factors.substitution(a, "left", 1, b, x, saturate)
    else:
        term = Term(-1, a._replace(hollow=True), Matrix(Operand(x)))
        given = Definition(x, (term,), 1, b, Matrix(diagonal(a.stored, as_column)), is_solve=True)
    return given._replace(shift=0.0 if b else 1.0).batched()


def _overflowed_columns(on: OnHost, x: View) -> Array:
    """A narrow result's rounding may overflow, and that column's residual then tells nothing."""
    return np.isinf(_magnitudes(on, Matrix(Operand(x)))) if x.dtype.is_narrow else np.False_


def solve(on: OnHost, a: Matrix, b: Operand | None, x: View, model: Model, saturate: bool) -> Definition:
    """Cholesky and two substitutions err as if each element of A were off in proportion to sqrt(a_ii a_jj)."""
    given = _equation(a, b, x, saturate)
    if a.form != "hermitian":
        return given
    assert given.divisor
    pivots = given.divisor.view[:, :1].transposed
    roots = np.sqrt(_magnitudes(on, Matrix(Operand(pivots)))).swapaxes(-1, -2)
    unknowns = Matrix(Operand(x))
    norms = _column_norms(on, x, lambda box: abs(unknowns.block(box, on)[0]) * on.xp.asarray(roots[box[:-1]]))
    non_finite = ~np.isfinite(_magnitudes(on, Matrix(given.addend))) if given.addend else np.False_
    non_finite = non_finite | _overflowed_columns(on, x)
    return given._replace(normwise=(model.limit(given.k) * roots, norms), non_finite=non_finite)


def _inverse(on: OnHost, a: Matrix, x: View, model: Model, saturate: bool) -> Definition:
    """No element's residual may exceed its share of what LAPACK's test allows.

    That admits any multiple of a large, dense inverse, so another program's is also held to 2-norms.
    """

    def largest(norms: Array) -> Array:
        return norms.max(-1, keepdims=True, initial=0)

    def longest_column(matrix: Matrix) -> Array:
        return largest(_column_norms(on, matrix.view, lambda box: abs(matrix.block(box, on)[0])))

    given, unknowns = _equation(a, None, x, saturate), Matrix(Operand(x))
    a_norm, x_norm = (largest(_magnitudes(on, each)) for each in (a, unknowns))
    factor, overflowed = _LAPACK_THRESHOLD * a_norm, x.dtype.is_narrow & np.isinf(x_norm)
    if model.is_foreign:
        in_2_norms = model.limit(given.k) * longest_column(a.op("c")) * (longest_column(unknowns) / x_norm)
        factor = np.fmin(factor, _PRODUCTS_IN_AN_INVERSE * in_2_norms)
    given = given._replace(normwise=(factor, x_norm), non_finite=~(a_norm < math.inf) | overflowed)
    if a.form == "hermitian":
        return given._replace(side=1, other="mirror", hermitian=True)
    return given._replace(side=a.side, other="zeros")


def define(
    on: OnHost, routine: object, operands: list[Operand], result: View, model: Model, saturate: bool
) -> Definition:
    """Returns what a routine's result must satisfy, over views that `on` can load."""
    arrays = [each.changed(on.prepared) for each in operands]
    if isinstance(routine, Factorization):
        return _cholesky(routine, arrays[0], result).batched()
    if isinstance(routine, Inversion):
        return _inverse(on, system_of(on, routine, arrays[0], model), result, model, saturate)
    if isinstance(routine, LinearSolve):
        b, (x, _) = factors.beside("left", arrays[1], Operand(result))
        return solve(on, system_of(on, routine, arrays[0], model), b, x, model, saturate)
    return factors.define_blas(on, routine, [*arrays, Operand(result)], saturate).batched()
