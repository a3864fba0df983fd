"""The fused multiply-add, which NumPy lacks, from error-free transformations."""

import numpy as np

from tilecli.reference.formats import Array

# Dekker's product neither overflows nor underflows on factors between these.
_SMALL, _LARGE = 2.0**-400, 2.0**400
# This many binades apart, the smaller term can only break a tie.
_FAR = 200
_LEAST_EXPONENT = -1074


def _sum_and_rest(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _halves(x: Array) -> tuple[Array, Array]:
    spread = x * (2.0**27 + 1)
    head = spread - (spread - x)
    return head, x - head


def _product_and_rest(a: Array, b: Array) -> tuple[Array, Array]:
    (a_head, a_tail), (b_head, b_tail), product = _halves(a), _halves(b), a * b
    return product, (((a_head * b_head - product) + a_head * b_tail) + a_tail * b_head) + a_tail * b_tail


def _sum_to_odd(a: Array, b: Array) -> Array:
    """An inexact sum goes to whichever f64 neighbour is odd, which keeps it off every coarser type's ties."""
    total, rest = _sum_and_rest(a, b)
    bits = total.view(np.int64)
    moves = (abs(rest) > 0) & (bits & 1 == 0)
    return (bits + moves * (((bits ^ rest.view(np.int64)) >> 63) | 1)).view(np.float64)


def fma_to_odd(a: Array, b: Array, c: Array) -> Array:
    """Returns a b + c of f32 values, as an f64 that rounds to f32 or narrower as the exact value does."""
    return _sum_to_odd(np.multiply(a, b, dtype=np.float64), c.astype(np.float64))


def _moderate_fma(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Two f64 whose rounded sum is the fma (Boldo and Melquiond, 2008)."""
    product, product_rest = _product_and_rest(a, b)
    head, sum_rest = _sum_and_rest(c, product)
    return head, _sum_to_odd(sum_rest, product_rest)


def _any_fma(a: Array, b: Array, c: Array) -> Array:
    """Works on the significands. A subnormal result is rounded twice, and the second rounding's ties are mended."""
    (a_digits, a_exponent), (b_digits, b_exponent), (c_digits, c_exponent) = map(np.frexp, (a, b, c))
    exponent = a_exponent + b_exponent
    apart = c_exponent - exponent
    scaled, rest = _sum_and_rest(*_moderate_fma(a_digits, b_digits, np.ldexp(c_digits, np.clip(apart, -_FAR, _FAR))))
    result = np.ldexp(scaled, exponent)
    dropped = scaled - np.ldexp(result, -exponent)
    was_tie = (dropped != 0) & (abs(dropped) == np.ldexp(0.5, _LEAST_EXPONENT - exponent))
    result = np.where(was_tie & (np.sign(rest) == np.sign(dropped)), np.nextafter(result, dropped * np.inf), result)
    result = np.where(~np.isfinite(c) | ((apart > _FAR) & (c != 0)), c, result)
    return np.where(np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0), result, a * b + c)


def fma(a: Array, b: Array, c: Array) -> Array:
    """Returns a b + c of arrays of one type, f32 or f64, rounded once to it."""
    if a.dtype == np.float32:
        return fma_to_odd(a, b, c).astype(np.float32)
    result = np.add(*_moderate_fma(a, b, c))
    sizes = abs(a), abs(b)
    extreme = ~((np.minimum(*sizes) > _SMALL) & (np.maximum(*sizes) < _LARGE) & (abs(c) < _LARGE**2))
    if extreme.any():
        result[extreme] = _any_fma(*(np.broadcast_to(x, result.shape)[extreme] for x in (a, b, c)))
    return result
