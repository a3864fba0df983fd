"""The matrix routines as graph nodes carry them. Each folds its cases away, leaving a `Product` or a `Solve`.

Operands come in the order of the command line. Leading axes broadcast, C broadcasts to the result, and a 1-D operand
is a row or a column as in NumPy's `matmul`. `trans` is "n", "t" or "c". A zero alpha leaves A's and B's values out.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

from tilecli.backend.slots import held_in
from tilecli.matrix import elements, panels, resident, structure
from tilecli.matrix.problems import ALL, Diagonal, Factor, Problem, Product, Solve
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

Side = Literal["left", "right"]
Uplo = Literal["lower", "upper"] | None
Trans = Literal["n", "t", "c"]


@dataclass(frozen=True, kw_only=True)
class _Routine:
    flops: float
    alpha: complex
    beta: complex = 0
    is_sum_of_products: ClassVar[bool] = True

    def validate(self, operands: tuple[DType, ...], result: DType) -> None:
        _type_holding(result, operands, (self.alpha, self.beta))

    def _working_type(self, operands: list[View], result: View) -> DType:
        return _type_holding(result.dtype, tuple([view.dtype for view in operands]), (self.alpha, self.beta))


@dataclass(frozen=True, kw_only=True)
class _Triangular(_Routine):
    """Without `uplo`, A must be triangular in fact."""

    side: Side
    uplo: Uplo
    trans: Trans
    diag: Diagonal

    def _from_the_left(self, executor: Executor, a: View, b: View, result: View) -> tuple[Factor, View, View]:
        lower = self.uplo == "lower"
        if self.uplo is None:
            place, a = structure.path_of(a), executor.fetch_if_room(a)
            lower = structure.is_lower(executor, a, place)
        return _left(self.side, _op(Factor(a, False, "triangular", lower, self.diag), self.trans), b, result)


@dataclass(frozen=True, kw_only=True)
class TriangularProduct(_Triangular):
    """trmm: alpha op(A) B, or alpha B op(A) from the right."""

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        working = self._working_type(operands, result)
        a, b, out = self._from_the_left(executor, operands[0], operands[1], result)
        _multiply(executor, Product(a, Factor(b), out, working, self.alpha, saturate=saturate))


@dataclass(frozen=True, kw_only=True)
class TriangularSolve(_Triangular):
    """trsm: the X of op(A) X = alpha B, or of X op(A) = alpha B from the right."""

    is_sum_of_products: ClassVar[bool] = False

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        working = self._working_type(operands, result)
        a, b, x = self._from_the_left(executor, operands[0], operands[1], result)
        try:
            if x.size and self.alpha != 0:
                panels.solve(executor, _lined_up(Solve(a, b, x, working, self.alpha, saturate)))
            elif structure.has_zero_pivot(executor, a):
                raise resident.ZeroPivotError
            else:
                _multiply(executor, Product(a, Factor(b), x, working, 0))
            return
        except resident.ZeroPivotError:
            pass
        structure.refuse_singular(executor, a.view, structure.path_of(operands[0]))


@dataclass(frozen=True, kw_only=True)
class SymmetricProduct(_Routine):
    """symm and hemm: alpha A B + beta C, or alpha B A + beta C from the right.

    Without `uplo`, A must be symmetric or Hermitian to rounding. A symmetric one is then used as it is stored, and a
    complex Hermitian one through its lower triangle.
    """

    hermitian: bool
    side: Side
    uplo: Uplo

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        working = self._working_type(operands, result)
        a, b, *c = operands
        hermitian = self.hermitian and a.dtype.is_complex
        if self.uplo is None:
            a = executor.fetch_if_room(a)
            structure.require_symmetric(executor, a, hermitian, "A", structure.path_of(operands[0]))
        form: Literal["general", "symmetric"] = "symmetric" if self.uplo else "general"
        given = Factor(a, False, "hermitian" if hermitian else form, self.uplo != "upper")
        factor, left_b, out = _left(self.side, given, b, result)
        addend = _left(self.side, given, b, c[0].broadcast(result.shape))[2] if c else None
        _multiply(
            executor, Product(factor, Factor(left_b), out, working, self.alpha, self.beta, addend, saturate=saturate)
        )


@dataclass(frozen=True, kw_only=True)
class RankUpdate(_Routine):
    """syrk and herk: alpha P P' + beta C, where P is op(A), and ' transposes and, if `hermitian`, conjugates.

    `paired`, it is syr2k or her2k: alpha P Q' + (alpha P Q')' + beta C, where Q is op(B). With `uplo`, the other
    triangle is C's, or zero. Without, the result is mirrored from its lower triangle, and C must be symmetric or
    Hermitian to rounding unless beta is zero. A 1-D operand is a column before `trans` applies.
    """

    hermitian: bool
    paired: bool
    uplo: Uplo
    trans: Trans

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        working = self._working_type(operands, result)
        hermitian, count = self.hermitian and working.is_complex, 1 + self.paired
        trans: Trans = "n" if self.trans == "n" else "c" if hermitian else "t"
        given = [_op(Factor(_as_column(view)), trans) for view in operands[:count]]
        a, b = given[0], _op(given[-1], "c" if hermitian else "t")
        c = operands[count].broadcast(result.shape) if len(operands) > count else None
        if self.uplo is None and c and self.beta != 0:
            c = executor.fetch_if_room(c)
            structure.require_symmetric(executor, c, hermitian, "C", structure.path_of(operands[count]))
        if self.uplo == "upper":
            a, b, result, c = b.transposed, a.transposed, result.transposed, c and c.transposed
        upper: Literal["kept", "mirrored"] = "kept" if self.uplo else "mirrored"
        product = Product(a, b, result, working, self.alpha, self.beta, c, upper, hermitian, saturate)
        _multiply(executor, product, paired=self.paired)


@dataclass(frozen=True, kw_only=True)
class GeneralProduct(_Routine):
    """gemm: alpha op(A) op(B) + beta C. Transposing a 1-D operand changes nothing; conjugating it does."""

    trans_a: Trans
    trans_b: Trans

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        working = self._working_type(operands, result)
        a, b, *c = operands
        results = [result, *(view.broadcast(result.shape) for view in c)]
        if len(b.shape) == 1:
            b, results = _with_axis(b, -1 if self.trans_b == "n" else -2), [_with_axis(view, -1) for view in results]
        if len(a.shape) == 1:
            a, results = _with_axis(a, -2 if self.trans_a == "n" else -1), [_with_axis(view, -2) for view in results]
        factors = _op(Factor(a), self.trans_a), _op(Factor(b), self.trans_b)
        addend = results[1] if c else None
        _multiply(executor, Product(*factors, results[0], working, self.alpha, self.beta, addend, saturate=saturate))


@lru_cache(maxsize=256)
def _type_holding(result: DType, operands: tuple[DType, ...], scalars: tuple[complex, ...]) -> DType:
    """Returns the working type. It refuses a scalar that it cannot hold."""
    real = dtypes.F64 if any(dtype.is_wide for dtype in (result, *operands)) else dtypes.F32
    for scalar in scalars:
        for part in elements.scalar_parts(scalar):
            held_in(elements.precision_of(real), part)
    is_complex = any(dtype.is_complex for dtype in operands) or any(scalar.imag for scalar in scalars)
    return real.complex if is_complex else real


def _op(factor: Factor, trans: Trans) -> Factor:
    return factor if trans == "n" else factor.transposed if trans == "t" else factor.transposed.conjugate


def _with_axis(view: View, position: int) -> View:
    """Returns the view with an axis of length 1 at this place from the end."""
    axes: list[int | None] = list(range(len(view.shape)))
    axes.insert(len(axes) + 1 + position, None)
    return view.rearranged(tuple(axes))


def _as_column(view: View) -> View:
    return _with_axis(view, -1) if len(view.shape) == 1 else view


def _left(side: Side, a: Factor, b: View, result: View) -> tuple[Factor, View, View]:
    """B A is the transpose of A' B'."""
    a = a if side == "left" else a.transposed
    if len(b.shape) == 1:
        return a, _with_axis(b, -1), _with_axis(result, -1)
    return (a, b, result) if side == "left" else (a, b.transposed, result.transposed)


def _lined_up(problem: Problem) -> Problem:
    """Returns the problem with its factors repeated over the result's batch."""
    a, b, out, *c = problem.views
    batch = out.shape[:-2]
    if a.shape[:-2] == batch == b.shape[:-2]:
        return problem
    return problem.over(a.broadcast((*batch, *a.shape[-2:])), b.broadcast((*batch, *b.shape[-2:])), out, *c)


def _multiply(executor: Executor, product: Product, *, paired: bool = False) -> None:
    if not product.out.size:
        return
    if product.alpha == 0:
        product = product._replace(a=Factor(product.a.view[ALL, :0]), b=Factor(product.b.view[:0, ALL]))
    if product.c and product.beta == 0 and product.upper != "kept":
        product = product._replace(c=None)
    panels.multiply(executor, _lined_up(product), paired=paired)
