"""What a reduction may give, in whatever order it combines its elements."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilecli.reference import formats, spans
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, exact
from tilecli_kernels.dtypes import DType

# Each is an array with the function that combines its elements.
Tallies = list[tuple[np.ufunc, Array]]


class Rule(NamedTuple):
    tallies: Callable[[Number], Tallies]
    # From the combined tallies, the elements in each, the working precision and the sums' allowance in eps * G.
    conclude: Callable[[list[Array], int, DType, float], Number]


def sum_limit(count: int) -> float:
    return 16 + math.log2(max(count, 1))


def _sum_tallies(x: Number) -> Tallies:
    tallies: Tallies = []
    for part in x:
        ends = part.each_end(formats.widened).ends
        gains, losses = np.maximum(part.high, 0, dtype=np.float64), np.minimum(part.low, 0, dtype=np.float64)
        tallies += [(np.add, each) for each in (ends[0], ends[-1], gains, losses)] + [(np.logical_or, part.nan)]
    return tallies


def _sum_span(low: Array, high: Array, gains: Array, losses: Array, nan: Array, form: DType, limit: float) -> Span:
    numpy_type = formats.float_type(form)
    radius = limit * form.eps * gains - limit * form.eps * losses if limit else 0.0
    # Some order of the terms overflows, upward or downward, although their sum may not.
    rises, falls = gains + radius > form.largest, losses - radius < -form.largest
    rises, falls = (
        np.where(np.isinf(losses), gains >= form.largest / 2, rises),
        np.where(np.isinf(gains), losses <= -form.largest / 2, falls),
    )
    lowest, highest = spans.around(low, radius, numpy_type).low, spans.around(high, radius, numpy_type).high
    lowest = np.where(falls & np.isfinite(low), -np.inf, lowest)
    highest = np.where(rises & np.isfinite(high), np.inf, highest)
    span = Span(lowest, highest, nan | (rises & falls))
    # Only one end met infinities of both signs.
    return span.opened(np.isnan(low) != np.isnan(high))


def _sum(tallies: list[Array], count: int, form: DType, limit: float) -> Number:
    parts = (tallies[start : start + 5] for start in range(0, len(tallies), 5))
    return tuple(_sum_span(low, high, gains, losses, nan, form, limit) for low, high, gains, losses, nan in parts)


def _product_tallies(x: Number) -> Tallies:
    centre, radius = spans.disc(x)
    most = abs(centre) + radius
    surely_nan = np.isnan(x[0].low) | np.isnan(x[-1].low)
    return [*((np.multiply, each) for each in (centre, most, np.maximum(most, 1))), (np.logical_or, surely_nan)]


def _product(tallies: list[Array], count: int, form: DType, limit: float) -> Number:
    """`peak` is the largest partial product in any order. It may overflow, and it multiplies any underflow."""
    centre, most, peak, surely_nan = tallies
    parts = formats.parts_of(centre)
    growth = math.expm1(min(count * len(parts) * form.eps, 700))
    radius = abs(most - abs(centre)) + growth * most + count * len(parts) * formats.least_subnormal(form) * peak
    undefined = ~(peak * (1 + growth) * len(parts) < form.largest) & ~(surely_nan & (len(parts) == 1))
    return tuple(spans.around(part, radius, formats.float_type(form)).opened(undefined) for part in parts)


def _ranks(bits: Array) -> Array:
    """Floats' bits as integers in the same order, with -0 below +0; and the same back."""
    return bits ^ ((bits >> (8 * bits.itemsize - 1)) & np.iinfo(bits.dtype).max)


def _extreme_tallies(choice: np.ufunc, x: Number) -> Tallies:
    (span,) = x
    ranks = [(choice, _ranks(end.view(f"i{end.itemsize}"))) for end in span.ends]
    return [(np.logical_or, np.isnan(span.low)), (np.logical_or, span.nan), *ranks]


def _extreme(tallies: list[Array], count: int, form: DType, limit: float) -> Number:
    surely_nan, nan, *ranks = tallies
    ends = [np.where(surely_nan, np.nan, _ranks(each).view(formats.float_type(form))) for each in ranks]
    return (exact(ends[0]) if len(ends) == 1 else Span(ends[0], ends[1], nan),)


RULES = {
    "sum": Rule(_sum_tallies, _sum),
    "prod": Rule(_product_tallies, _product),
    "min": Rule(lambda x: _extreme_tallies(np.minimum, x), _extreme),
    "max": Rule(lambda x: _extreme_tallies(np.maximum, x), _extreme),
}
