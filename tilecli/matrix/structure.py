"""Checks that a matrix is what the operation takes it for: triangular, symmetric, or not singular."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import dropwhile
from typing import NoReturn

from tilecli.errors import InputError
from tilecli.matrix.elements import Function, conjugated, depths, is_zero, precision_of
from tilecli.matrix.problems import ALL, Factor, diagonal_of
from tilecli.matrix.search import first_index
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.ir import Value

# A check of a larger matrix reads one triangle of it, in blocks.
_READ_WHOLE = 256
# A corner of this order shows most full matrices to be full.
_CORNER = 16


def path_of(view: View) -> str | None:
    return getattr(view.memory, "path", None)


def _occupied(depth: Value, x: Number) -> list[Value]:
    nonzero = ~is_zero(x)[0]
    return [nonzero & (depth < 0), nonzero & (depth > 0)]


def _is_nonzero(x: Number) -> list[Value]:
    return [~is_zero(x)[0]]


def _is_cheap_to_read(executor: Executor, a: View) -> bool:
    """On a GPU, or in a file, further launches, shorter reads and second passes cost more than they save."""
    return not executor.device.info.is_gpu and executor.holds(a)


def _pays_to_halve(executor: Executor, a: View) -> bool:
    return a.shape[-1] > _READ_WHOLE and _is_cheap_to_read(executor, a)


def _halved(a: View) -> tuple[View, View]:
    """Returns the block above the diagonal, and the two on it along a new axis. At an odd order they overlap."""
    *batch, order, _ = a.shape
    *steps, down, across = a.strides
    half, rest = order // 2, (order + 1) // 2
    diagonal = a.laid_out((*batch, 2, rest, rest), (*steps, half * (down + across), down, across))
    return a[:half, rest:], diagonal


def _triangle_in_blocks(executor: Executor, a: View) -> Iterator[tuple[View, View, bool]]:
    """Covers the upper triangle. Each block comes with its mirror image, and whether it lies on the diagonal."""
    image = a.transposed
    while _pays_to_halve(executor, a):
        (above, a), (below, image) = _halved(a), _halved(image)
        yield above, below, False
    yield a, image, True


def _occupied_sides(executor: Executor, a: View) -> list[bool]:
    """Tells whether there are values above the diagonal, and whether there are any below it."""
    return executor.map(_occupied, [depths(a.shape), a], [], alarms=2)


def _has_values_above(executor: Executor, a: View) -> bool:
    return any(
        _occupied_sides(executor, block)[0] if on_diagonal else executor.map(_is_nonzero, [block], [], alarms=1)[0]
        for block, _, on_diagonal in _triangle_in_blocks(executor, a)
    )


def is_lower(executor: Executor, a: View, place: str | None) -> bool:
    """Tells whether a matrix is lower rather than upper triangular, or refuses one that is neither."""
    if not _pays_to_halve(executor, a):
        above, below = _occupied_sides(executor, a)
    elif all(_occupied_sides(executor, a[:_CORNER, :_CORNER])):
        above = below = True
    else:
        above = _has_values_above(executor, a)
        below = above and _has_values_above(executor, a.transposed)
    if above and below:
        hint = "name the triangle that counts with --uplo lower or --uplo upper"
        hint += "; a batch of both kinds must be split" * (math.prod(a.shape[:-2]) > 1)
        raise InputError("A is not triangular: it has values on both sides of the diagonal", hint, place)
    return not above


def _size(x: Number) -> Value:
    """Returns the magnitude of a number's larger part, or 0 if that is not finite."""
    size = ir.at_least(abs(parts(x)[0]), abs(parts(x)[-1]))
    return ir.select(size < math.inf, size, 0.0)


def _larger(x: Number, y: Number) -> list[Value]:
    return [ir.at_least(_size(x), _size(y))]


@cache
def _unequal(hermitian: bool) -> Function:
    def unequal(x: Number, image: Number) -> list[Value]:
        equal = [p.equals(q) for p, q in zip(parts(x), parts(conjugated(image, hermitian)), strict=True)]
        return [~(equal[0] & equal[-1])]

    return unequal


@cache
def _differing(hermitian: bool, scaled: bool) -> Function:
    def differs(x: Number, image: Number, depth: Value, *rest: Value) -> list[Value]:
        allowed = rest[-2] * _larger(x, image)[0]
        if scaled:
            allowed += rest[-1] * ir.sqrt(rest[0]) * ir.sqrt(rest[1])
        pairs = zip(parts(x), parts(conjugated(image, hermitian)), strict=True)
        close = [p.equals(q) | (abs(p - q) <= allowed) | (p.is_nan & q.is_nan) for p, q in pairs]
        return [~(close[0] & close[-1]) & depth.differs(0)]

    return differs


def _column_peaks(executor: Executor, a: View) -> View:
    """Returns the largest magnitude in each element's column, by halving the rows until one is left."""
    rows = a.shape[-2]
    peaks = executor.temporary(dtypes.F64 if a.dtype.is_wide else dtypes.F32, a[: (rows + 1) // 2, ALL].shape)
    source = a
    while rows > 1:
        half = (rows + 1) // 2
        executor.map(_larger, [source[:half, ALL], source[rows - half : rows, ALL]], [peaks[:half, ALL]])
        source, rows = peaks, half
    return peaks[:1, ALL].broadcast(a.shape)


def require_symmetric(executor: Executor, a: View, hermitian: bool, name: str, place: str | None) -> None:
    """Opposite elements may differ by a rounding of their own, plus a sum's error at their lines' scale."""
    precision = precision_of(a.dtype)
    sum_error = max(16, 2 * math.sqrt(a.shape[-1])) * (dtypes.F64 if a.dtype.is_wide else dtypes.F32).eps
    scalars, inputs = [(precision, a.dtype.eps), (precision, sum_error)], [a, a.transposed, depths(a.shape)]

    def differs(block: View, image: View, on_diagonal: bool) -> bool:
        places = depths(block.shape)
        places = places if on_diagonal else places.laid_out(block.shape, (0,) * len(block.shape), 1)
        return executor.map(_differing(hermitian, False), [block, image, places], [], scalars, alarms=1)[0]

    def is_exact(each: tuple[View, View, bool]) -> bool:
        return not executor.map(_unequal(hermitian), each[:2], [], alarms=1)[0]

    blocks = _triangle_in_blocks(executor, a)
    if _is_cheap_to_read(executor, a):  # most matrices are exactly symmetric, which takes half as long to see
        blocks = dropwhile(is_exact, blocks)
    if not any(differs(*each) for each in blocks):
        return
    peaks = _column_peaks(executor, a)
    if executor.map(_differing(hermitian, True), [*inputs, peaks, peaks.transposed], [], scalars, alarms=1)[0]:
        hint = "name the triangle that counts with --uplo lower or --uplo upper"
        raise InputError(
            f"{name} is not {'Hermitian' if hermitian and a.dtype.is_complex else 'symmetric'}", hint, place
        )


def _has_zero(executor: Executor, view: View) -> bool:
    return executor.map(is_zero, [view], [], alarms=1)[0]


def has_zero_pivot(executor: Executor, a: Factor) -> bool:
    return a.diagonal == "non-unit" and _has_zero(executor, diagonal_of(a.view))


def refuse_singular(executor: Executor, a: View, place: str | None, option: str = "--diag unit") -> NoReturn:
    """Names the first zero on the diagonal."""
    *batch, index = first_index(executor, is_zero, diagonal_of(a)) or ()
    element = ", ".join(map(str, [*batch, index, index]))
    hint = f"if the diagonal is meant to be all ones, use {option}"
    raise InputError(f"A is singular: its diagonal is zero at index {index} (A[{element}])", hint, place)
