"""Checks that a matrix is one that can be factored or inverted, and words the errors for one that is not."""

import math

from tilecli.errors import InputError
from tilecli.matrix import structure
from tilecli.matrix.elements import depths, precision_of
from tilecli.matrix.problems import ALL, diagonal_of
from tilecli.matrix.routines import Uplo
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels.arithmetic import Number, is_finite, parts
from tilecli_kernels.ir import Value

_NAME_THE_TRIANGLE = "name the triangle that counts with --uplo lower or --uplo upper"


def _is_not_real(x: Number, tolerance: Value) -> list[Value]:
    real, imaginary = parts(x)
    return [~(abs(imaginary) <= tolerance * abs(real)) & ~real.is_nan]


def require_hermitian(executor: Executor, a: View, place: str | None) -> None:
    """Refuses a matrix that is not symmetric or Hermitian to rounding. Unlike hemm's, its diagonal must be real."""
    structure.require_symmetric(executor, a, True, "A", place)
    if a.dtype.is_complex:
        tolerance = precision_of(a.dtype), max(16, 2 * math.sqrt(a.shape[-1])) * a.dtype.eps
        if executor.map(_is_not_real, [diagonal_of(a)], [], [tolerance], alarms=1)[0]:
            hint = f"to ignore its imaginary parts, {_NAME_THE_TRIANGLE}"
            raise InputError("A is not Hermitian: its diagonal is not real", hint, place)


def triangle_of(executor: Executor, a: View, place: str | None, *, is_factor: bool) -> Uplo:
    """Returns the triangle that A occupies, or None for a symmetric or Hermitian A. Any other is refused."""
    try:
        return "lower" if structure.is_lower(executor, a, place) else "upper"
    except InputError as error:
        if is_factor:
            hint = "leave --factor out if A is the matrix itself; if one triangle is the factor, take tril or triu"
            raise InputError(error.message, hint, place) from None
    try:
        require_hermitian(executor, a, place)
    except InputError:
        kind = "Hermitian" if a.dtype.is_complex else "symmetric"
        message = f"A is neither triangular nor {kind}, and must be triangular or {kind} positive definite"
        message += ", in the same way throughout the batch" * (math.prod(a.shape[:-2]) > 1)
        hint = (
            f"if one triangle stands for a {kind} matrix, use `cholesky --uplo`, then --factor; "
            "a general matrix needs LU, as in numpy.linalg"
        )
        raise InputError(message, hint, place) from None
    return None


def _element(*index: int) -> str:
    return f"A[{', '.join(map(str, index))}]"


def _spoils_pivot(depth: Value, x: Number) -> list[Value]:
    return [((depth > 0) & ~is_finite(x)) | (depth.equals(0) & ~is_finite(parts(x)[0]))]


def not_definite(executor: Executor, a: View, index: Shape, remedy: str, place: str | None) -> InputError:
    """Returns the error for the pivot at this index. `remedy` says how the command can be given jitter."""
    *batch, pivot = index
    matrix = f" of matrix {batch[0] if len(batch) == 1 else tuple(batch)}" if batch else ""
    message = f"A is not positive definite: pivot {pivot}{matrix} ({_element(*index, pivot)}) is"
    row = (*(slice(i, i + 1) for i in index), ALL)
    if executor.map(_spoils_pivot, [depths(a.shape)[row], a[row]], [], alarms=1)[0]:
        hint = "--jitter cannot mend that; find where the value came from, or replace it"
        return InputError(f"{message} spoilt by a NaN or an infinity in its row or column", hint, place)
    return InputError(f"{message} not positive", f"if A is singular, or definite but for rounding, use {remedy}", place)
