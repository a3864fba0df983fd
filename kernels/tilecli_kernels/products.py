"""Products that overflow or underflow only if the true one does.

Each factor is split into a significand near 1 and a power of two. The significands are multiplied, at most `LONGEST`
at a time, and the exponents are added. Scaling is exact, so it adds no error.
"""

import math

from tilecli_kernels import folds, ir
from tilecli_kernels.arithmetic import Complex, Number, copy_sign, float_format, from_parts, parts, scale
from tilecli_kernels.codecs import clamp
from tilecli_kernels.functions import exponent_and_rest
from tilecli_kernels.ir import Value, select

# A significand's modulus is within 2**0.75 of 1, so this many have a product that f32 holds with all its bits.
LONGEST = 128
# The exponents of this many f32 factors have a sum that f32 holds exactly.
MOST_EXPONENTS_IN_F32 = 1 << 16


def split(x: Number) -> tuple[Number, Value]:
    """Returns x's significand and its exponent, as a float. A zero, an infinity or a NaN is its own significand."""
    size = ir.at_least(abs(x.real).bits, abs(x.imag).bits).as_float if isinstance(x, Complex) else abs(x)
    is_regular = (size > 0.0) & (size < math.inf)
    exponent, rest = exponent_and_rest(size)
    if isinstance(x, Value):
        return select(is_regular, copy_sign(rest + 1.0, x), x), exponent
    # The modulus is up to sqrt(2) times the larger part, so that part is kept below 2**0.25.
    exponent = select(is_regular, exponent + (rest > 2**0.25 - 1).to(size.type), 0.0)
    return _scaled(x, -exponent), exponent


def folded(x: Number, carried: Value | None = None) -> tuple[Number, Value]:
    """Returns the product along a row of x * 2**carried, as a number within f32's range and an exponent."""
    significand, exponent = split(x)
    (total,) = parts(folds.fold("sum", exponent if carried is None else exponent.to(carried.type) + carried))
    return folds.fold("prod", significand), total


def joined(x: Number, carried: Value) -> list[Number]:
    """Returns x * 2**carried, rounded once."""
    significand, exponent = split(x)
    total = carried + exponent.to(carried.type)
    limit = 2 * (float_format(exponent.type).bias - 1)
    return [_scaled(significand, clamp(total, total.lift(limit)).to(exponent.type))]


def _scaled(x: Number, exponent: Value) -> Number:
    whole = exponent.to(exponent.bits.type)
    return from_parts(*(scale(part, whole) for part in parts(x)))
