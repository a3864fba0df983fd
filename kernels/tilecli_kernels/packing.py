"""What block-scaled formats need: two e2m1 to a byte, and e8m0 exponents. A byte travels as a float from 0 to 255."""

import math

from tilecli_kernels import codecs, dtypes
from tilecli_kernels.arithmetic import float_format
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import I16, I32, Value, select


def _code(x: Value, dtype: DType) -> Value:
    return codecs.encode(codecs.to_carrier(x, dtype, saturate=True), dtype).to_unsigned(I32)


def pack_e2m1(even: Value, odd: Value) -> Value:
    """Rounds and saturates two values, and puts the even one in the low four bits."""
    return (_code(even, dtypes.E2M1) | (_code(odd, dtypes.E2M1) << 4)).to(even.type)


def unpack_e2m1(byte: Value, *, odd: bool) -> Value:
    return codecs.decode(((byte.to(I32) >> 4 * odd) & 15).to(I16), dtypes.E2M1).to(byte.type)


def pack_e8m0(scale: Value) -> Value:
    """Returns e + 127 for the scale 2**e. Zero, and any scale below 2**-127, gives 0."""
    return _code(scale, dtypes.E8M0).to(scale.type)


def unpack_e8m0(byte: Value) -> Value:
    return codecs.decode(byte.to(I32).to(I16), dtypes.E8M0).to(byte.type)


def power_below(x: Value) -> Value:
    """Returns 2**floor(log2(|x|)) exactly. Zero, infinity and NaN stay as they are."""
    eps, is_small = float_format(x.type).eps, abs(x) < 1.0
    power = (select(is_small, x * (1 / eps), x).bits & x.lift(math.inf).attribute).as_float
    return select(is_small, power * eps, select(x.is_nan, x, power))


def power_above(x: Value) -> Value:
    """Returns 2**ceil(log2(|x|)) exactly."""
    below = power_below(x)
    return select(below < abs(x), below + below, below)
