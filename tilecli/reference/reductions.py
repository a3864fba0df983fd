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
    conclude: Callable[[list[Array], int, DType, Array], Number]


def sum_limit(count: int) -> float:
    return 16 + math.log2(max(count, 1))


def _sum_tallies(x: Number) -> Tallies:
    tallies: Tallies = []
    for part in x:
        ends = part.each_end(formats.widened).ends
        least_type = np.result_type(part.low, np.float64)
        gains, losses = np.maximum(part.high, 0, dtype=least_type), np.minimum(part.low, 0, dtype=least_type)
        tallies += [(np.add, each) for each in (ends[0], ends[-1], gains, losses)] + [(np.logical_or, part.nan)]
    return tallies


def _sum_span(low: Array, high: Array, gains: Array, losses: Array, nan: Array, form: DType, limit: float) -> Span:
    """A sum must be finite if its exact value is, although some order of its terms may overflow."""
    numpy_type = formats.float_type(form)
    rounds = np.any(limit)
    radius = limit * form.eps * gains - limit * form.eps * losses if rounds else 0.0
    lowest, highest = spans.around(low, radius, numpy_type).low, spans.around(high, radius, numpy_type).high
    if rounds:  # no rounding changes the sign of a sum whose terms have one
        lowest = np.where((losses == 0) & (lowest < 0) & (radius < np.inf), 0, lowest)
        highest = np.where((gains == 0) & (highest > 0) & (radius < np.inf), 0, highest)
    # Beside an infinite term, finite ones of the other sign may overflow first.
    clashes = ~np.isfinite(low + high) & (gains >= form.largest / 2) & (losses <= -form.largest / 2)
    # Only one end met infinities of both signs.
    return Span(lowest, highest, nan | clashes).opened(np.isnan(low) != np.isnan(high))


def _sum(tallies: list[Array], count: int, form: DType, limit: float) -> Number:
    if not count:
        return tuple(exact(zeros.astype(formats.float_type(form))) for zeros in tallies[::5])
    parts = (tallies[start : start + 5] for start in range(0, len(tallies), 5))
    return tuple(_sum_span(low, high, gains, losses, nan, form, limit) for low, high, gains, losses, nan in parts)


def _logarithms(size: Array) -> Tallies:
    """Each size's base-2 logarithm, as a whole part whose sums are exact, and a rest of at most a half."""
    _, exponent = np.frexp(size * size.dtype.type(0.5**0.5))
    return [(np.add, exponent.astype(np.float64)), (np.add, np.log2(np.ldexp(size, -exponent)))]


def _power(whole: Array, rest: Array, form: DType) -> Array:
    """Undoes `_logarithms`. It stops far beyond the working precision's range, and within the wider type's."""
    carried = np.rint(np.nan_to_num(rest, posinf=0, neginf=0))
    return np.ldexp(np.exp2(rest - carried), np.clip(whole + carried, -3 * form.bias, 3 * form.bias).astype(np.int32))


def _product_tallies(x: Number) -> Tallies:
    """Logarithms are added, so that no order of the factors overflows."""
    centre, radius = spans.disc(x)
    size = abs(centre)
    direction = np.copysign(1, centre) if len(x) == 1 else np.where(size == 0, 1, centre / size)
    least = _logarithms(size)
    most = least if all(part.is_exact for part in x) else _logarithms(size + radius)
    return [(np.multiply, direction), *least, *most, (np.logical_or, np.isnan(x[0].low) | np.isnan(x[-1].low))]


def _product(tallies: list[Array], count: int, form: DType, limit: float) -> Number:
    direction, whole, rest, most_whole, most_rest, surely_nan = tallies
    size, most = _power(whole, rest, form), _power(most_whole, most_rest, form)
    parts = [part * size for part in formats.parts_of(direction)]
    growth = math.expm1(min((count + 1) * len(parts) * form.eps, 700))
    radius = np.where(most == 0, 0, abs(most - size) + growth * most)
    # Nothing is promised of a complex product that is not finite, nor of factors that only may be.
    is_settled = (len(parts) == 1) & (surely_nan | (size == most) | np.isnan(size))
    undefined = ~np.isfinite(most) & ~is_settled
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
