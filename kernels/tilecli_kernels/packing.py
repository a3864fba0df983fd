"""What block-scaled formats need: two e2m1 to a byte, and e8m0 exponents. A byte travels as a float from 0 to 255."""

import math
from functools import reduce

from tilecli_kernels import codecs, dtypes
from tilecli_kernels.arithmetic import float_format
from tilecli_kernels.ir import I16, I32, Value, at_most, fma, routine, select

# A sum with this is rounded to a whole number, which is then in its lowest bits.
_ROUNDER = 2.0**23


def _as_integer(byte: Value) -> Value:
    behind = codecs.byte_behind(byte)
    return byte.to(I32) if behind is None else behind


def _e2m1_magnitude(x: Value) -> Value:
    """Returns a word whose low three bits are the code of |x|, rounded and saturated.

    The codes lie on a concave curve of four straight pieces, so the least of the four lines, each rounded, is the code.
    """
    size = abs(x)
    lines = (fma(size, 2.0, _ROUNDER), size + (_ROUNDER + 2), fma(size, 0.5, _ROUNDER + 4), x.lift(_ROUNDER + 7))
    return reduce(at_most, (line.bits for line in lines))


@routine
def e2m1_pair(low: Value, high: Value) -> Value:
    """Returns a word whose low byte holds the codes of two values."""
    signs = ((low.bits >> 28) & 0x08) | ((high.bits >> 24) & 0x80)
    return (_e2m1_magnitude(low) + (_e2m1_magnitude(high) << 4)) | signs


def pack_e2m1(even: Value, odd: Value) -> Value:
    """Rounds and saturates two values, and puts the even one in the low four bits. Neither may be NaN."""
    return (e2m1_pair(*(codecs.to_carrier(x, dtypes.E2M1) for x in (even, odd))) & 0xFF).to(even.type)


def unpack_e2m1(byte: Value, *, odd: bool) -> Value:
    """An e2m1's fields, placed in an f16, give the value over 2**14, subnormals included."""
    half = (_as_integer(byte) << (24 if odd else 28)).shift_right_signed(19) & 0x8E00
    return (codecs.decode(half.to(I16), dtypes.F16) * 2.0**14).to(byte.type)


def pack_e8m0(scale: Value) -> Value:
    """Returns e + 127 for the scale 2**e. Zero, and any scale below 2**-127, gives 0."""
    code = codecs.encode(codecs.to_carrier(scale, dtypes.E8M0, saturate=True), dtypes.E8M0)
    return (code.to_unsigned(I32) & 0xFF).to(scale.type)


def unpack_e8m0(byte: Value) -> Value:
    return codecs.decode(_as_integer(byte).to(I16), dtypes.E8M0).to(byte.type)


def power_below(x: Value) -> Value:
    """Returns 2**floor(log2(|x|)) exactly. Zero, infinity and NaN stay as they are."""
    eps, is_small = float_format(x.type).eps, abs(x) < 1.0
    power = (select(is_small, x * (1 / eps), x).bits & x.lift(math.inf).attribute).as_float
    return select(is_small, power * eps, select(x.is_nan, x, power))


def power_above(x: Value) -> Value:
    """Returns 2**ceil(log2(|x|)) exactly."""
    below = power_below(x)
    return select(below < abs(x), below + below, below)
