"""Imitates the usual faults of matrix kernels on a small block, to recognise one by the very errors that it makes."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tilecli.reference import formats
from tilecli.reference.allowances import MMA_K, TF32
from tilecli.reference.causes import Sample, Variant
from tilecli.reference.estimates import Estimator
from tilecli.reference.formats import Array
from tilecli.reference.products import panels
from tilecli.reference.workspace import box_around, extents_of
from tilecli.runtime.chunks import Box
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_SIDE = 32
# A fingerprint needs this many distinct errors, and must stand out from the others by this many standard errors.
_LEAST_EVIDENCE, _CERTAINTY = 48, 8
# Longer sums are not imitated step by step, which takes a call of NumPy for each.
_MOST_STEPS = 4096
_TAIL_MISSING = "one or more terms at the end of each sum are missing"
_DECLARE = "if that is meant, declare it with --intermediates"


def _to_digits(values: Array, dtype: DType, rounding: Callable[[Array], Array] = np.rint) -> Array:
    """Rounds to a type's digits, without regard to its largest value."""
    steps = [formats.spacing(part, dtype) for part in formats.parts_of(values)]
    return formats.joined([rounding(x / step) * step for x, step in zip(formats.parts_of(values), steps, strict=True)])


class _Imitator:
    """An imitator computes one block of one matrix, on the host, as faulty kernels would."""

    def __init__(self, estimator: Estimator, box: Box) -> None:
        self._estimator, self._box, self.k = estimator, box, estimator.given.k
        addend = estimator.addend(box)
        self._addend = 0.0 if addend is None else estimator.beta * estimator.on.to_host(addend)
        side = max(extents_of(box))
        self._step = max(estimator.on.area(estimator.given.result.dtype) // side // 64, 1) * 64
        self._cached = list(self._loaded()) if self.k <= self._step else None

    def _loaded(self) -> Iterator[tuple[complex, int, Array, Array]]:
        estimator, on = self._estimator, self._estimator.on
        for scalar, term in zip(estimator.scalars, estimator.given.terms, strict=True):
            for left, right in panels(term, self._box, self._step):
                a, b = term.left.block(left, on)[0], term.right.block(right, on)[0]
                yield scalar, left[-1].start, on.to_host(a), on.to_host(b)

    def _panels(self) -> Iterator[tuple[complex, int, Array, Array]]:
        return iter(self._cached or self._loaded())

    def with_factors(self, change: Callable[[Array], Array]) -> Array:
        return sum(scalar * (change(a) @ change(b)) for scalar, _, a, b in self._panels()) + self._addend

    def within(self, start: int, stop: int) -> Array:
        """Sums only these terms."""
        total = self._addend
        for scalar, first, a, b in self._panels():
            within = slice(max(start - first, 0), max(stop - first, 0))
            total = total + scalar * (a[..., within] @ b[..., within, :])
        return total

    def with_sums(self, dtype: DType, step: int) -> Array:
        """Rounds the running sum to the type after each so many terms."""
        totals: dict[complex, Array] = {}
        for scalar, _, a, b in self._panels():
            for start in range(0, a.shape[-1], step):
                total = totals.get(scalar, 0.0) + a[..., start : start + step] @ b[..., start : start + step, :]
                totals[scalar] = _to_digits(total, dtype)
        return sum(scalar * total for scalar, total in totals.items()) + self._addend

    @cached_property
    def one_by_one(self) -> Array:
        """What a right kernel gives that adds each term in turn, in f32."""
        single = np.complex64 if self._estimator.given.result.dtype.is_complex else np.float32
        total = np.zeros(extents_of(self._box), single)
        for scalar, _, a, b in self._panels():
            columns, rows = np.moveaxis(scalar * a, -1, 0).astype(single), np.moveaxis(b, -2, 0).astype(single)
            for column, row in zip(columns[..., None], rows[..., None, :], strict=True):
                total += column * row
        return total + self._addend


def _rounded_factors(estimator: Estimator, imitator: _Imitator) -> Iterator[Variant]:
    """Gives the roundings of the factors that would change some of them, and that were not declared."""
    declared = estimator.model.declared
    stored = [matrix.view.dtype.real for term in estimator.given.terms for matrix in term[1:]]
    for dtype, rounding, cause in (
        (TF32, np.rint, "the factors were rounded to TF32 or f16"),
        (TF32, np.trunc, "the factors were truncated to TF32"),
        (dtypes.BF16, np.rint, "the factors were rounded to bf16"),
        (dtypes.F32, np.rint, "the factors were rounded to f32"),
    ):
        is_allowed = dtype == estimator.model.working or (declared and declared.eps >= dtype.eps)
        if not is_allowed and any(each.eps < dtype.eps for each in stored):
            values = imitator.with_factors(partial(_to_digits, dtype=dtype, rounding=rounding))
            yield Variant(cause, values, None if dtype == dtypes.F32 else f"{_DECLARE} {dtype.name}")


def _without_last(imitator: _Imitator, count: int) -> Variant:
    terms = "term of each sum is" if count == 1 else f"{count} terms of each sum are"
    return Variant(f"the last {terms} missing", imitator.within(0, imitator.k - count))


def _without_tails(imitator: _Imitator) -> Iterator[Variant]:
    """Leaves out what a loop may miss: up to 8 terms, or the last of its tiles along K."""
    tails = {*range(1, 9), *(imitator.k % size or size for size in (16, 32, 64, 128))}
    return (_without_last(imitator, count) for count in sorted(tails) if count < imitator.k)


def _is_imitable(estimator: Estimator) -> bool:
    given = estimator.given
    is_exact = not any(matrix.radius for term in given.terms for matrix in term[1:])
    return bool(given.terms and given.k and given.result.size) and is_exact and not given.is_solve


def suspected(estimator: Estimator, box: Box) -> Iterator[Variant]:
    """Gives what each usual fault would make of a block, the cheapest to imitate first."""
    if not _is_imitable(estimator):
        return
    imitator = _Imitator(estimator, box)
    k = imitator.k
    yield from _rounded_factors(estimator, imitator)
    yield from _without_tails(imitator)
    if k > 1:
        yield Variant("the first term of each sum is missing", imitator.within(1, k))
    for parts in (2, 3, 4, 8, 16) if k >= 256 else ():
        edges = [k * part // parts for part in range(parts + 1)]
        partials = [imitator.within(*pair) for pair in itertools.pairwise(edges)]
        for dtype in (dtypes.F16, dtypes.BF16) if estimator.addend(box) is None else ():
            values = sum(_to_digits(each, dtype) for each in partials)
            cause = f"the partial sums of split-K were kept in {dtype.name}"
            yield Variant(cause, values, f"{_DECLARE} {dtype.name}", chaotic=True)
    for step, dtype in itertools.product((MMA_K, 64, 32, 8, 1), (dtypes.F16, dtypes.BF16)):
        if step < k <= step * _MOST_STEPS // (4 if step < MMA_K else 1):
            hint = f"{_DECLARE} {dtype.name}" if step >= MMA_K else None
            yield Variant(f"the sums were kept in {dtype.name}", imitator.with_sums(dtype, step), hint, chaotic=True)


class Epilogue(NamedTuple):
    """The work between a product and the array that is judged, which has this type."""

    dtype: DType
    # Gives a box of that array. With values, it is worked out as if the product's box held exactly those.
    sample: Callable[[Box, Array | None], Sample]


def _slope(errors: Array, pattern: Array) -> tuple[float, float]:
    """Returns how many times the pattern the errors hold, and that figure's standard error.

    What whole rows and columns share is taken out first, as any bias would look like any other.
    """
    for axis in (-1, -2):
        if errors.shape[axis] > 4:
            errors, pattern = (x - x.mean(axis, keepdims=True) for x in (errors, pattern))
    energy = float(np.vdot(pattern, pattern).real)
    if not energy > 0:
        return 0.0, math.inf
    slope = float(np.vdot(pattern, errors).real) / energy
    return slope, math.sqrt(float(np.mean(abs(errors - slope * pattern) ** 2)) / energy)


def _is_varied(pattern: Array) -> bool:
    """Repeated values are one piece of evidence, and so are a few that outweigh the others."""
    energies = abs(np.unique(pattern.astype(np.complex64)).astype(np.complex128)) ** 2
    is_spread = energies.sum() ** 2 >= _LEAST_EVIDENCE / 4 * (energies**2).sum()
    return len(energies) >= max(_LEAST_EVIDENCE, int(np.count_nonzero(pattern)) // 4) and bool(is_spread)


def _rounded_twice(got: Array, centre: Array, dtype: DType) -> Variant | None:
    """A right kernel's errors take a value across either kind of tie, and a second rounding only towards the even."""
    if not dtype.is_narrow or dtype.eps <= dtypes.F16.eps:
        return None
    once, twice = (_to_digits(values, dtype) for values in (centre, _to_digits(centre, dtypes.F16)))
    telling = once != twice
    up, down = (len(np.unique(centre[telling & (got == twice) & side])) for side in (twice > once, twice < once))
    if min(up, down) >= 12 and np.count_nonzero(got != twice) <= (up + down) // 2:
        return Variant(f"it was rounded twice, through f16 to {dtype.name}", twice)
    return None


def fingerprinted(estimator: Estimator, epilogue: Epilogue | None = None) -> Variant | None:
    """Returns the fault whose errors the result has although each is within its allowance, if there is one.

    In a long sum of one sign, TF32 errs no more than some order of f32 additions does. But its errors follow from the
    operands' last bits, with which a right kernel's have nothing to do.
    """
    given, model, on = estimator.given, estimator.model, estimator.on
    dtype, shape = (epilogue or given.result).dtype, given.result.shape
    if model.exact or model.working.is_wide or not _is_imitable(estimator) or dtype not in dtypes.FLOATS:
        return None
    if math.prod(shape[-2:]) < _LEAST_EVIDENCE or estimator.terms < 64:  # shorter sums leave a fault no room
        return None
    # The middle of a triangle's last rows or first columns has the longest sums.
    corner = (
        (shape[-2] // 2, shape[-1] // 2) if not given.side else (shape[-2], 0) if given.side > 0 else (0, shape[-1])
    )
    side = _SIDE if min(shape[-2:]) >= 8 else 8 * _SIDE
    box = box_around((*(0 for _ in shape[:-2]), *corner), shape, side)
    estimate, imitator = estimator.estimate(box), _Imitator(estimator, box)

    def finished(values: Array) -> Array:
        return epilogue.sample(box, values).centre if epilogue else values

    centre = finished(on.to_host(estimate.centre))
    if epilogue:
        got, _, size, _ = epilogue.sample(box, None)
    else:
        got, size = on.to_host(on.load(given.result[box])), on.to_host(estimate.sums.size)
    counted = np.isfinite(got) & np.isfinite(centre) & (size > 0) & (size < np.inf)
    counted &= given.side * on.to_host(on.below_diagonal(box)) >= 0

    def errors(values: Array, exact: Array = centre) -> Array:
        return np.where(counted, (values - exact) / size, 0)

    def distance(values: Array) -> float:
        return float(np.linalg.norm(errors(got, _to_digits(values, dtype.real))))

    candidates = list(_rounded_factors(estimator, imitator))
    if not model.narrow_sums:  # the trace of the last term does not tell how many went with it
        candidates.append(_without_last(imitator, 1)._replace(cause=_TAIL_MISSING))
    for variant in candidates:
        pattern = errors(values := finished(variant.values))
        slope, doubt = _slope(errors(got), pattern)
        if not (0.7 < slope < 1.3 and slope > _CERTAINTY * doubt and distance(values) < distance(centre)):
            continue
        if not _is_varied(pattern):
            continue
        # Adding to a large sum drops a term's last bits too, so a right kernel must not be seen to leave such a trace.
        slope, doubt = _slope(errors(finished(imitator.one_by_one)), pattern)
        if slope < 0.35 + 2 * doubt:
            tails = _without_tails(imitator) if variant.cause == _TAIL_MISSING else ()
            return next((each for each in tails if distance(finished(each.values)) < distance(centre) / 16), variant)
    if model.declared or epilogue:
        return None
    return _rounded_twice(np.broadcast_to(got, centre.shape)[counted], centre[counted], dtype)
