"""The keys of argmin and argmax. Each holds a value's rank among f32 numbers, and below that its index, inverted."""

import numpy as np

from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, exact

_INDICES = 1 << 30


def _key(values: Array, index: Array) -> Array:
    bits = abs(values).astype(np.float32).view(np.int32).astype(np.int64)
    rank = np.where(np.isnan(values), 2**32 - 1, 2**31 + np.where((values < 0) & (bits > 0), -1 - bits, bits))
    return (rank * _INDICES + (_INDICES - 1 - index.astype(np.int64))).view(np.float64)


def key(x: Number, index: Number, *, of_least: bool) -> Number:
    (span,), ((place, _, _),) = x, index
    if span.is_exact:
        return (exact(_key(-span.low if of_least else span.low, place)),)
    low, high = (-span.high, -span.low) if of_least else span.ends
    return (Span(_key(low, place), _key(np.where(span.nan, np.nan, high), place)),)


def index_in(keys: Array) -> Array:
    return (_INDICES - 1 - keys.view(np.int64) % _INDICES).astype(np.float64)


def candidate(keys: Number, greatest: Number, *, otherwise: float) -> Number:
    """Returns the index of each key that may be the greatest."""
    return (exact(np.where(keys[0].high >= greatest[0].low, index_in(keys[0].high), otherwise)),)
