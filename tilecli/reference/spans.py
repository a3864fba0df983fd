"""Interval arithmetic in the working precision.

Rounding never reorders numbers, so an operator's own rounding, applied to the ends of its operands, gives the ends of
its results. An allowance that enters at one node is thus carried through every later one, casts and choices included.
"""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli_kernels.dtypes import DType


class Span(NamedTuple):
    """A span is an interval for each element: from `low` to `high`, or NaN where `nan` is true or the ends are NaN.

    An exact span has one array for both ends, and only then does the sign of a zero count.
    """

    low: Array
    high: Array
    nan: Array = np.False_

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.is_exact else (self.low, self.high)

    @property
    def reaches_zero(self) -> Array:
        return (self.low <= 0) & (self.high >= 0)

    @property
    def reaches_infinity(self) -> Array:
        return np.isinf(self.low) | np.isinf(self.high)

    def each_end(self, function: Callable[[Array], Array]) -> "Span":
        """The function is applied to both ends, so it must never decrease, nor make a NaN."""
        return exact(function(self.low)) if self.is_exact else Span(function(self.low), function(self.high), self.nan)

    def to(self, numpy_type: type) -> "Span":
        return self.each_end(lambda end: end.astype(numpy_type, copy=False))

    def admits(self, values: Array) -> Array:
        """Each value is tested against its interval, without regard to the sign of a zero or the bits of a NaN."""
        return ((self.low <= values) & (values <= self.high)) | (np.isnan(values) & (self.nan | np.isnan(self.low)))

    def finite(self, where: Array, largest: float) -> "Span":
        """Infinities and NaN are ruled out in these places."""
        where = where & (self.reaches_infinity | self.nan)
        if not where.any():
            return self
        low, high = (np.where(where, np.clip(end, -largest, largest), end) for end in (self.low, self.high))
        return Span(low, high, self.nan & ~where)

    def opened(self, where: Array) -> "Span":
        """Anything at all may stand in these places."""
        if not where.any():
            return self
        return Span(np.where(where, -np.inf, self.low), np.where(where, np.inf, self.high), self.nan | where)


# One span for a real or a bool, and two for a complex number.
Number = tuple[Span, ...]


def exact(values: Array) -> Span:
    return Span(values, values)


def is_finite(x: Span) -> Array:
    """Tells where a span admits neither an infinity nor NaN."""
    return np.isfinite(x.low) & np.isfinite(x.high) & ~x.nan


def around(centre: Array, radius: Array, numpy_type: type) -> Span:
    """The span reaches `radius` each way from `centre`, unless that is an infinity or NaN."""
    radius = np.where(np.isfinite(centre), radius, 0)
    return Span((centre - radius).astype(numpy_type), (centre + radius).astype(numpy_type))


def corners(function: Callable[..., Array], *operands: Span) -> Span:
    """The function is tried at each corner, so it must be monotonic in each operand, and NaN where one is."""
    results = [function(*corner) for corner in itertools.product(*(operand.ends for operand in operands))]
    if len(results) == 1:
        return exact(results[0])
    low, high = reduce(np.minimum, results), reduce(np.maximum, results)
    span = Span(low, high, reduce(np.logical_or, (operand.nan for operand in operands)))
    invalid = np.isnan(low)
    if not invalid.any():
        return span
    # Some corner is invalid, as inf - inf is, and says nothing about the points near it.
    uncertain = reduce(np.logical_or, (operand.low < operand.high for operand in operands))
    return span.opened(invalid & uncertain & ~reduce(np.logical_or, (np.isnan(operand.low) for operand in operands)))


def choose(condition: Span, a: Span, b: Span) -> Span:
    if condition.is_exact and a.is_exact and b.is_exact:
        return exact(np.where(condition.low, a.low, b.low))
    low, high, nan = (np.where(condition.low, x, y) for x, y in zip(a, b, strict=True))
    undecided = condition.high & ~condition.low
    if not undecided.any():
        return Span(low, high, nan)
    either_nan = a.nan | b.nan | np.isnan(a.low) | np.isnan(b.low)
    return Span(
        np.where(undecided, np.fmin(a.low, b.low), low),
        np.where(undecided, np.fmax(a.high, b.high), high),
        np.where(undecided, either_nan, nan),
    )


def rounded(x: Span, dtype: DType, *, saturate: bool) -> Span:
    span = x.each_end(lambda end: formats.rounded(end, dtype, saturate=saturate))
    if span.is_exact or dtype.has_infinity or saturate or not dtype.has_nan:
        return span
    # An end that overflows is NaN in this type, while the numbers up to the largest remain possible.
    overflows = np.isnan(span.low) | np.isnan(span.high)
    remains = (x.low <= dtype.largest) & (x.high >= -dtype.largest) | (np.isnan(span.low) != np.isnan(span.high))
    low = np.where(remains & np.isnan(span.low), -dtype.largest, span.low)
    return Span(low, np.where(remains & np.isnan(span.high), dtype.largest, span.high), x.nan | overflows)


def magnitude(x: Span) -> Span:
    if x.is_exact:
        return exact(abs(x.low))
    return Span(np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(abs(x.low), abs(x.high)), x.nan)


def disc(z: Number) -> tuple[Array, Array]:
    """A centre, in a wider type, and a radius cover every value. The radius is NaN where a value may be NaN."""
    centres = []
    radius: Array = 0.0
    for part in z:
        low = formats.widened(part.low)
        half = 0.0 if part.is_exact else np.where(part.nan, np.nan, np.where(part.high > low, (part.high - low) / 2, 0))
        centres.append(low + half if not part.is_exact else low)
        radius = radius + half
    return formats.joined(centres), radius
