"""cholesky, solve and inverse as graph nodes carry them. Each checks what A is, and reduces it to lower triangles.

An upper factor U of A is the transpose of the lower factor of A's transpose, so no case needs a conjugated copy.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilecli.backend.slots import held_in
from tilecli.errors import InputError
from tilecli.matrix import elements
from tilecli.matrix import panels as products
from tilecli.matrix.factoring import checks, panels
from tilecli.matrix.factoring.panels import stage
from tilecli.matrix.factoring.resident import NotDefiniteError
from tilecli.matrix.problems import Factor, Solve
from tilecli.matrix.resident import ZeroPivotError
from tilecli.matrix.routines import Uplo
from tilecli.matrix.structure import has_zero_pivot, path_of, refuse_singular
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


def _working_type(operand: DType, *others: DType) -> DType:
    """Returns the type in which an operand is worked on, beside the job's other arrays."""
    real = dtypes.F64 if any(dtype.is_wide for dtype in (operand, *others)) else dtypes.F32
    return real.complex if operand.is_complex else real


def _read_once(executor: Executor, a: View) -> View:
    """Keeps a matrix on the device between its check and its use. The CPU does better to stream a batch twice."""
    streams = math.prod(a.shape[:-2]) > 1 and not executor.device.info.is_gpu
    return a if streams else executor.fetch_if_room(a)


@dataclass(frozen=True, kw_only=True)
class Factorization:
    """cholesky: the L of A + jitter I = L L' or, from the upper triangle, the U of U' U."""

    flops: float
    uplo: Uplo
    jitter: float

    def validate(self, operands: tuple[DType, ...], result: DType) -> None:
        held_in(elements.precision_of(_working_type(*operands, result)), self.jitter)

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        (a,), place = operands, path_of(operands[0])
        if not math.isfinite(self.jitter):
            raise InputError(f"--jitter is {self.jitter}, and must be finite", "give a small number, such as 1e-6")
        if self.uplo is None:
            a = _read_once(executor, a)
            checks.require_hermitian(replace(executor, progress=None), a, place)
        elif self.uplo == "upper":
            a, result = a.transposed, result.transposed
        try:
            panels.cholesky(executor, a, result, _working_type(a.dtype, result.dtype), self.jitter, saturate)
        except NotDefiniteError as error:
            hint = f"{'a larger ' * (self.jitter > 0)}--jitter J, which adds J to the diagonal"
            raise checks.not_definite(executor, a, error.index, hint, place) from None


@dataclass(frozen=True, kw_only=True)
class _Division:
    """A routine that applies A's inverse. With `factor`, A is a Cholesky factor and stands for what it factors."""

    flops: float
    factor: bool

    def validate(self, operands: tuple[DType, ...], result: DType) -> None:
        """Every type will do."""

    @contextmanager
    def _triangle(self, executor: Executor, a: View, working: DType) -> Iterator[tuple[Factor, bool]]:
        """Gives A if it is a triangle and else its Cholesky factor, and whether that stands for a product of two.

        A zero pivot in the block becomes an error that names it.
        """
        place, quiet = path_of(a), replace(executor, progress=None)
        a = _read_once(executor, a)
        uplo = checks.triangle_of(quiet, a, place, is_factor=self.factor)
        if uplo is None:
            factor = executor.temporary(working, a.shape)
            try:
                panels.cholesky(stage(executor, 0, _FACTORING), a, factor, working)
            except NotDefiniteError as error:
                hint = "`cholesky --jitter J`, which adds J to the diagonal, and pass its result here with --factor"
                raise checks.not_definite(executor, a, error.index, hint, place) from None
            a = factor
        try:
            yield Factor(a, False, "triangular", uplo != "upper"), self.factor or uplo is None
        except ZeroPivotError:
            refuse_singular(quiet, a, place, "`trsm --diag unit`")


# The shares of the progress bar at which the factor is ready, and at which the first of two steps with it is done.
_FACTORING, _HALFWAY = 1 / 3, 2 / 3


@dataclass(frozen=True, kw_only=True)
class LinearSolve(_Division):
    """solve: the X of A X = B."""

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        (a, b), executor = operands, replace(executor)  # the temporaries' room is free again afterwards
        if len(b.shape) == 1:
            b, result = (view.rearranged((*range(len(view.shape)), None)) for view in (b, result))
        working = _working_type(a.dtype if a.dtype.is_complex else b.dtype, a.dtype, b.dtype, result.dtype)
        with self._triangle(executor, a, _working_type(a.dtype, working)) as (triangle, is_factor):
            if not result.size:
                if has_zero_pivot(executor, triangle):
                    raise ZeroPivotError
                return
            triangle = triangle.over(triangle.view.broadcast((*result.shape[:-2], *a.shape[-2:])))
            b = b.broadcast(result.shape)
            if is_factor:
                low = triangle if triangle.lower else triangle.transposed.conjugate
                y = executor.temporary(working, result.shape)
                products.solve(stage(executor, _FACTORING, _HALFWAY), Solve(low, b, y, working))  # L Y = B
                triangle, b = low.transposed.conjugate, y  # L' X = Y
            last = stage(executor, _HALFWAY * is_factor, 1, is_last=True)
            products.solve(last, Solve(triangle, b, result, working, saturate=saturate))


@dataclass(frozen=True, kw_only=True)
class Inversion(_Division):
    """inverse: triangular for a triangle, and otherwise exactly symmetric or Hermitian."""

    def run(self, executor: Executor, operands: list[View], result: View, *, saturate: bool) -> None:
        working, executor = _working_type(operands[0].dtype, result.dtype), replace(executor)
        with self._triangle(executor, operands[0], working) as (triangle, is_factor):
            low, out = (triangle.view, result) if triangle.lower else (triangle.view.transposed, result.transposed)
            if not is_factor:
                return panels.invert(executor, low, out, working, left=not triangle.lower, saturate=saturate)
            x = executor.temporary(working, low.shape)
            if not executor.device.info.is_gpu:
                x = x.transposed  # LAPACK's inverse is the left one of a column-major matrix
            # A X' X is near I only if X L is.
            panels.invert(stage(executor, _FACTORING, _HALFWAY), low, x, working, left=True)
            return panels.gram(stage(executor, _HALFWAY, 1, is_last=True), x, out, saturate)  # (L L')^-1 = X' X
