"""The graph's elementwise operators on spans, written from their definitions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilecli.reference import formats, functions, fused, search_keys, spans
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, corners, exact
from tilecli_kernels import dtypes

MODULUS_EPS = 4


def as_complex(x: Number) -> Number:
    return x if len(x) == 2 else (x[0], exact(np.zeros(1, x[0].low.dtype)))


def _paired(a: Number, b: Number) -> list[tuple[Span, Span]]:
    return [(a[0], b[0])] if len(a) == len(b) == 1 else list(zip(as_complex(a), as_complex(b), strict=True))


def _partwise(function: Callable[..., Array], a: Number, b: Number) -> Number:
    return tuple(corners(function, x, y) for x, y in _paired(a, b))


def _negated(x: Span) -> Span:
    return exact(-x.low) if x.is_exact else Span(-x.high, -x.low, x.nan)


def _product(x: Span, y: Span, *addend: Span, function: Callable[..., Array] = np.multiply) -> Span:
    span = corners(function, x, y, *addend)
    if span.is_exact or (np.isfinite(span.low).all() and np.isfinite(span.high).all()):
        return span
    invalid = (x.reaches_zero & y.reaches_infinity) | (y.reaches_zero & x.reaches_infinity)
    return span._replace(nan=span.nan | invalid)


def _quotient(x: Span, y: Span) -> Span:
    span = corners(np.divide, x, y)
    if span.is_exact:
        return span
    return span.opened(y.reaches_zero & ~np.isnan(x.low) & (x.reaches_zero | (not y.is_exact)))


def _multiply(a: Number, b: Number) -> Number:
    if len(a) == len(b) == 2:
        real = corners(np.subtract, _product(a[0], b[0]), _product(a[1], b[1]))
        return real, corners(np.add, _product(a[0], b[1]), _product(a[1], b[0]))
    return tuple(_product(x, y) for x in a for y in b)


def _fma(a: Number, b: Number, c: Number, function: Callable[..., Array] = fused.fma) -> Number:
    step = partial(_product, function=function)
    if len(a) == len(b) == 1:
        return step(a[0], b[0], c[0]), *c[1:]
    c = as_complex(c)
    if len(a) == len(b):
        return step(_negated(a[1]), b[1], step(a[0], b[0], c[0])), step(a[1], b[0], step(a[0], b[1], c[1]))
    return step(a[0], b[0], c[0]), step(a[-1], b[-1], c[1])


def _fma_for_narrowing(a: Number, b: Number, c: Number) -> Number:
    return _fma(a, b, c, fused.fma_to_odd if a[0].low.dtype == np.float32 else fused.fma)


def _modulus_allowance(modulus: Array, like: Array) -> Array:
    form = formats.format_of(like)
    return MODULUS_EPS * (form.eps * modulus + formats.least_subnormal(form))


def _divide(a: Number, b: Number) -> Number:
    """Nothing is promised of a complex quotient with a zero divisor or a part that is not finite."""
    if len(b) == 1:
        return tuple(_quotient(x, b[0]) for x in a)
    (top, top_radius), (bottom, bottom_radius) = spans.disc(a), spans.disc(b)
    quotient, least_divisor = top / bottom, abs(bottom) - bottom_radius
    modulus = abs(quotient)
    carried = (top_radius + modulus * bottom_radius) / least_divisor
    radius = carried + _modulus_allowance(modulus + carried, b[0].low)
    undefined = ~((least_divisor > 0) & np.isfinite(least_divisor) & np.isfinite(radius))
    return tuple(spans.around(part, radius, b[0].low.dtype).opened(undefined) for part in formats.parts_of(quotient))


def _abs(x: Number) -> Number:
    sizes = [spans.magnitude(part) for part in x]
    if len(x) == 1:
        return (sizes[0],)
    like = sizes[0].low
    modulus = corners(np.hypot, *(size.each_end(formats.widened) for size in sizes))
    low, high = (spans.around(end, _modulus_allowance(end, like), like.dtype) for end in modulus[:2])
    # An infinity beside a NaN may give either.
    nan = modulus.nan | np.isnan(sizes[0].low) | np.isnan(sizes[1].low)
    span = Span(np.maximum(low.low, 0), high.high, nan)
    return (span.opened(nan & (sizes[0].reaches_infinity | sizes[1].reaches_infinity) & np.isnan(span.low)),)


def _codes(x: Span, dtype: dtypes.DType) -> Array:
    return formats.encoded(formats.rounded(x.low, dtype, saturate=True), dtype).astype(x.low.dtype)


def _byte(codes: Array, *operands: Span) -> Number:
    """Codes are not in their values' order, so nothing is said of a byte whose operands are uncertain."""
    span = exact(codes)
    for operand in operands:
        span = span.opened(np.broadcast_to(operand.low < operand.high, codes.shape))
    return (span,)


def _unpacked(dtype: dtypes.DType, shift: int, x: Number) -> Number:
    codes = (x[0].low.astype(np.uint8) >> shift) & ((1 << dtype.code_bits) - 1)
    return _byte(formats.decoded(codes, dtype).astype(x[0].low.dtype), *x)


def _power_of_two(x: Number, *, above: bool) -> Number:
    def power(size: Array) -> Array:
        fraction, exponent = np.frexp(size)
        rounded = np.ldexp(np.ones_like(size), exponent - 1 + (above & (fraction > 0.5)))
        return np.where(np.isfinite(size) & (size > 0), rounded, size)

    return (spans.magnitude(x[0]).each_end(power),)


def _stepwise(function: Callable[[Array], Array], x: Number) -> Number:
    return (x[0].each_end(function),)


def _least(a: Array, b: Array) -> Array:
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b)))


def _greatest(a: Array, b: Array) -> Array:
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def _truth_between(surely: Array, possibly: Array, *operands: Span) -> Span:
    return exact(surely) if all(operand.is_exact for operand in operands) else Span(surely, possibly)


def _ordered(comparison: Callable[[Array, Array], Array], a: Number, b: Number) -> Number:
    (x,), (y,) = a, b
    return (_truth_between(comparison(x.high, y.low) & ~(x.nan | y.nan), comparison(x.low, y.high), x, y),)


def _equal(x: Span, y: Span) -> Span:
    surely = (x.low == y.high) & (x.high == y.low) & ~(x.nan | y.nan)
    return _truth_between(surely, (x.low <= y.high) & (y.low <= x.high), x, y)


def _is_nan(x: Span) -> Span:
    return _truth_between(np.isnan(x.low), np.isnan(x.low) | x.nan, x)


def _is_finite(x: Span) -> Span:
    return _truth_between(spans.is_finite(x), np.isfinite(x.low) | (x.low < x.high), x)


def _not(x: Span) -> Span:
    return _truth_between(~x.high, ~x.low, x)


def _all(*truths: Span) -> Number:
    """Returns the conjunction of one or two truth values."""
    first, last = truths[0], truths[-1]
    return (_truth_between(first.low & last.low, first.high & last.high, first, last),)


def _any(*truths: Span) -> Number:
    return (_not(_all(*map(_not, truths))[0]),)


def truth(x: Number) -> Number:
    """Returns where a number is not zero."""
    if x[0].low.dtype == bool:
        return x
    return _any(*(_not(_equal(part, exact(np.zeros(1, part.low.dtype)))) for part in x))


# Conditions arrive as `truth` gives them, and the other operands in the working precision.
OPERATORS: dict[str, Callable[..., Number]] = {
    "add": partial(_partwise, np.add),
    "sub": partial(_partwise, np.subtract),
    "mul": _multiply,
    "div": _divide,
    "min": partial(_partwise, _least),
    "max": partial(_partwise, _greatest),
    "fma": _fma,
    "fma_for_narrowing": _fma_for_narrowing,
    "where": lambda condition, a, b: tuple(spans.choose(condition[0], x, y) for x, y in _paired(a, b)),
    "neg": lambda x: tuple(map(_negated, x)),
    "conj": lambda x: (x[0], *map(_negated, x[1:])),
    "abs": _abs,
    "real": lambda x: x[:1],
    "imag": lambda x: as_complex(x)[1:],
    "sqrt": lambda x: (corners(np.sqrt, *x),),
    "rsqrt": functions.rsqrt,
    "exp": functions.exp,
    "exp2": partial(functions.monotonic, np.exp2, least=0),
    "log": partial(functions.monotonic, np.log),
    "log2": partial(functions.monotonic, np.log2),
    "tanh": partial(functions.monotonic, np.tanh),
    "sigmoid": partial(functions.monotonic, lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), least=0),
    "expm1": partial(functions.monotonic, np.expm1, least=-1),
    "log1p": partial(functions.monotonic, np.log1p),
    "erf": partial(functions.monotonic, functions.erf, least=-1),
    "sin": functions.sin,
    "cos": functions.cos,
    **{name: partial(_stepwise, getattr(np, name)) for name in ("round", "floor", "ceil", "trunc", "sign")},
    "mod": functions.remainder,
    "pair": lambda a, b: (*a, *b),
    "pack_e2m1": lambda a, b: _byte(_codes(a[0], dtypes.E2M1) + 16 * _codes(b[0], dtypes.E2M1), *a, *b),
    "unpack_e2m1_even": partial(_unpacked, dtypes.E2M1, 0),
    "unpack_e2m1_odd": partial(_unpacked, dtypes.E2M1, 4),
    "pack_e8m0": lambda x: _byte(_codes(x[0], dtypes.E8M0), *x),
    "unpack_e8m0": partial(_unpacked, dtypes.E8M0, 0),
    "power_below": partial(_power_of_two, above=False),
    "power_above": partial(_power_of_two, above=True),
    "key_of_least": partial(search_keys.key, of_least=True),
    "key_of_greatest": partial(search_keys.key, of_least=False),
    "index_in_key": lambda key: (exact(search_keys.index_in(key[0].low)),),
    "lt": partial(_ordered, np.less),
    "le": partial(_ordered, np.less_equal),
    "eq": lambda a, b: _all(*(_equal(x, y) for x, y in _paired(a, b))),
    "isnan": lambda x: _any(*map(_is_nan, x)),
    "isfinite": lambda x: _all(*map(_is_finite, x)),
    "and": lambda a, b: _all(*a, *b),
    "or": lambda a, b: _any(*a, *b),
    "not": lambda a: (_not(*a),),
}
