"""The elementary functions on spans, from NumPy's in a wider type, with the error that a kernel is allowed."""

from collections.abc import Callable

import numpy as np

from tilecli.reference import formats, spans
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, corners

FUNCTION_ULPS = 2
COMPLEX_EXP_EPS = 4


def _allowing(true: Span, given: Span, least: float) -> Number:
    """Returns the span of the true values at `given`, widened by the error that is allowed."""
    form, like = formats.format_of(given.low), given.low.dtype
    # The wider type's own error, which matters only where long double is f64.
    ulps = FUNCTION_ULPS + 4 * float(np.finfo(true.low.dtype).eps) / form.eps
    ulps = ulps * ~(np.isinf(given.low) & (given.low == given.high))
    ends = [
        spans.around(end, ulps * formats.spacing(end.astype(like), form).astype(end.dtype), like) for end in true.ends
    ]
    return (Span(np.where(ends[0].low == -np.inf, -np.inf, np.maximum(ends[0].low, least)), ends[-1].high, true.nan),)


def monotonic(true_value: Callable[[Array], Array], x: Number, least: float = -np.inf) -> Number:
    (given,) = x
    return _allowing(corners(true_value, given.each_end(formats.widened)), given, least)


def rsqrt(x: Number) -> Number:
    (span,) = monotonic(lambda value: 1 / np.sqrt(value), x, 0)
    return (span if x[0].is_exact else span.opened(x[0].reaches_zero),)


def erf(x: Array) -> Array:
    """No library has it in long double, so there it is summed from a series of positive terms."""
    if x.dtype == np.float64:
        from scipy import special

        return special.erf(x)
    bounded = np.clip(x, -6.5, 6.5)
    twice_square, total = 2 * bounded * bounded, np.ones_like(x)
    for n in range(130, 0, -1):
        total = 1 + total * twice_square / (2 * n + 1)
    value = total * bounded * np.exp(-bounded * bounded) / np.sqrt(np.arctan(x.dtype.type(1)))
    return np.where(abs(x) >= 6.5, np.sign(x), value)


def _wave(value: Callable[[Array], Array], slope: Callable[[Array], Array], given: Span) -> Span:
    """An interval holds a crest or a trough if the slope changes sign in it, and may hold both if it is long."""
    wide = given.each_end(formats.widened)
    span = corners(value, wide)
    if span.is_exact:
        return span
    first, last, is_long = slope(wide.low), slope(wide.high), wide.high - wide.low > 3
    low = np.where(is_long | ((first < 0) & (last > 0)), -1, span.low)
    return Span(low, np.where(is_long | ((first > 0) & (last < 0)), 1, span.high), span.nan)


def _sine(given: Span) -> Span:
    return _wave(np.sin, np.cos, given)


def _cosine(given: Span) -> Span:
    return _wave(np.cos, lambda angle: -np.sin(angle), given)


def sin(x: Number) -> Number:
    return _allowing(_sine(x[0]), x[0], -1)


def cos(x: Number) -> Number:
    return _allowing(_cosine(x[0]), x[0], -1)


def exp(z: Number) -> Number:
    """Nothing is promised here of a complex argument with a part that is not finite."""
    if len(z) == 1:
        return monotonic(np.exp, z, 0)
    real, imag = z
    form, like = formats.format_of(real.low), real.low.dtype
    size = real.each_end(lambda end: np.exp(formats.widened(end)))
    size = size.each_end(lambda end: np.minimum(end, np.finfo(end.dtype).max))
    parts = []
    for factor in (_cosine(imag), _sine(imag)):
        true = corners(np.multiply, size, factor)
        errors = (COMPLEX_EXP_EPS * (form.eps * abs(end) + formats.least_subnormal(form)) for end in true[:2])
        low, high = (spans.around(end, error, like) for end, error in zip(true[:2], errors, strict=True))
        parts.append(Span(low.low, high.high, true.nan).opened(real.reaches_infinity | np.isnan(true.low)))
    return tuple(parts)


def remainder(a: Number, b: Number) -> Number:
    """Between jumps it is monotonic in each operand. Across one, it may be anything from zero to the divisor."""
    (x,), (y,) = a, b
    span = corners(np.remainder, x, y)
    if span.is_exact:
        return (span,)
    turns = corners(np.floor_divide, x.each_end(formats.widened), y.each_end(formats.widened))
    is_one_piece = (turns.low == turns.high) & (abs(turns.low) < 1 / formats.format_of(x.low).eps)
    jumps = ~is_one_piece & ((x.low < x.high) | (y.low < y.high)) & np.isfinite(span.low)
    low, high = np.where(jumps, np.minimum(y.low, 0), span.low), np.where(jumps, np.maximum(y.high, 0), span.high)
    return (Span(low, high, span.nan).opened(y.reaches_zero & (y.low < y.high) & ~np.isnan(x.low)),)
