"""Names the likely cause of a failure, but only if imitating that fault gives the wrong values that were found."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tilecli.reference import allowances, formats, spans
from tilecli.reference.formats import Array
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# The side of the block that is looked at.
SAMPLE_SIDE = 64
# Chance explains fewer wrong elements in many ways.
_LEAST_EVIDENCE = 8


class Variant(NamedTuple):
    """A fault, with the values that it would give a block before their last rounding."""

    cause: str
    values: Array
    hint: str | None = None
    # Whether the smallest difference in its arithmetic changes some of them altogether.
    chaotic: bool = False


class Sample(NamedTuple):
    """A block of a result in f64 or c128, with each element's exact value and allowance."""

    got: Array
    centre: Array
    radius: Array
    # Gives the faults that are particular to the operation.
    variants: Callable[[], Iterable[Variant]] = tuple


def _rounded(values: Array, dtype: DType) -> Array:
    parts = [formats.rounded(part, dtype.real).astype(np.float64) for part in formats.parts_of(values)]
    return formats.joined(parts)


def _transposes(sample: Sample) -> Iterator[Variant]:
    """The sample starts at the region's corner, so a transposed square there holds its own transpose."""
    shape: list[int] = [1, *sample.centre.shape]
    *batch, rows, columns = shape
    for side in dict.fromkeys((min(rows, columns), 32, 16, 8, 4)):
        if side > 1 and rows % side == columns % side == 0:
            tiles = sample.centre.reshape(*batch, rows // side, side, columns // side, side)
            yield Variant("a tile is transposed", tiles.swapaxes(-1, -3).reshape(sample.centre.shape))


def _constant_factor(sample: Sample, dtype: DType, wrong: Array) -> Iterator[Variant]:
    got, centre = sample.got[wrong], sample.centre[wrong]
    factor = np.vdot(centre, got) / np.vdot(centre, centre)
    # Values that are all alike would fit any other fault as well.
    left, before = (np.linalg.norm(allowances.excess(got, each * centre, dtype)) for each in (factor, 1))
    is_varied = np.std(centre) > 0.01 * np.mean(abs(centre))
    if np.isfinite(factor) and factor != 0 and abs(factor - 1) > dtype.eps / 2 and is_varied and left < 0.05 * before:
        shown = factor.real if abs(factor.imag) < 1e-4 * abs(factor) else factor
        digits = int(np.clip(3 - np.log10(abs(factor - 1) + 1e-16), 4, 12))
        is_negated = abs(factor + 1) < dtype.eps / 2
        yield Variant(f"a constant factor of {-1 if is_negated else shown:.{digits}g}", factor * sample.centre)


def _truncation(got: Array, dtype: DType) -> Variant:
    return Variant(f"the last cast to {dtype.name} truncates, and should round to nearest", got)


def _last_casts(sample: Sample, dtype: DType, wrong: Array) -> Variant | None:
    """Looks for a fault in the last rounding, which leaves every element within a ULP."""
    got, centre, radius, _ = sample
    if dtype.is_complex:
        return None
    low, high = spans.around(centre, radius, np.float64)[:2]

    def explains(cast: Callable[[Array], Array]) -> bool:
        return bool((((cast(low) <= got) & (got <= cast(high))) | ~np.isfinite(centre)).all())

    def truncated(values: Array) -> Array:
        step = formats.spacing(values, dtype) if dtype.is_inexact else 1
        return np.trunc(values / step) * step

    def twice(first: DType, values: Array) -> Array:
        step = formats.spacing(values, first)
        return _rounded(np.rint(values / step) * step, dtype)

    for first in (dtypes.F32, dtypes.F16, allowances.TF32, dtypes.BF16) if dtype.is_inexact else ():
        if first.eps != dtype.eps and explains(partial(twice, first)):
            if first.eps > dtype.eps:
                return Variant(f"the result was rounded to {first.name} on its way", got)
            return Variant(f"rounding twice, through {first.name} to {dtype.name}", got)
    if dtype.is_inexact and not radius.any() and np.array_equal(_rounded(centre, dtype), centre, equal_nan=True):
        # All that is known is the rounded result, and the exact one lay within half a ULP of it.
        low, high = spans.around(centre, formats.spacing(centre, dtype) / 2, np.float64)[:2]
        is_about_half = 0.35 < wrong.mean() < 0.65
        return _truncation(got, dtype) if is_about_half and explains(truncated) else None
    # Truncation gets about half of the inexact elements wrong, and a slight bias far fewer.
    if explains(truncated) and wrong.sum() >= 0.25 * np.count_nonzero(abs(got - centre) > radius):
        return _truncation(got, dtype)
    return None


def likely(sample: Sample, dtype: DType) -> Variant | None:
    """Returns the fault that explains the sample, if one does."""
    got, centre, radius, variants = sample
    if not dtype.is_inexact:
        wrong = (abs(got - centre) > radius + 0.5) & np.isfinite(centre)
        return _last_casts(sample, dtype, wrong) if dtype.is_integer and wrong.sum() >= _LEAST_EVIDENCE else None
    known = np.isfinite(centre) & np.isfinite(radius)
    wrong = (allowances.excess(got, centre, dtype) > radius) & known
    if wrong.sum() < _LEAST_EVIDENCE:
        return None

    def explains(variant: Variant) -> bool:
        # A transposed element has another's allowance, and a scaled one a scaled allowance.
        scaled = radius * np.fmax(np.where(abs(centre) > radius, abs(variant.values / centre), 1), 1)
        reach = radius.max(where=known, initial=0) if "transposed" in variant.cause else scaled
        if "factor of" in variant.cause:  # which was fitted to rounded values
            reach = reach + abs(variant.values) * dtype.eps / 16
        # Short sums often land on a tie, which must not be taken to explain both of its neighbours.
        left, without = (
            np.count_nonzero((allowances.excess(got, np.broadcast_to(values, got.shape), dtype) > reach) & known)
            for values in (_rounded(variant.values, dtype) if variant.chaotic else variant.values, centre)
        )
        return bool(without >= _LEAST_EVIDENCE and left <= (0.3 if variant.chaotic else 0.02) * without)

    if found := _last_casts(sample, dtype, wrong):
        return found
    candidates = itertools.chain(_transposes(sample), variants(), _constant_factor(sample, dtype, wrong))
    return next(filter(explains, candidates), None) or _short_values(got[wrong], dtype)


def _short_values(got: Array, dtype: DType) -> Variant | None:
    """Wrong values that all fit in 16 bits were kept in them, unless they are so few that they could be fillers."""
    for short in (dtypes.BF16, dtypes.F16) if dtype.eps < dtypes.F16.eps else ():
        is_varied = len(np.unique(got)) >= 32 and (got != np.rint(got)).any()
        if is_varied and np.array_equal(_rounded(got, short), got):
            return Variant(f"the values were kept in {short.name}, as they have only its digits", got)
    return None
