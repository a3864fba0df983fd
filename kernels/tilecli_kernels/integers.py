"""Rounding to whole numbers, and conversions to the integer types. A conversion clamps, and makes NaN 0."""

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import F32, F64, I32, I64, Value, at_least, at_most, routine, select


@routine
def nearest_whole(x: Value) -> Value:
    """Rounds to the nearest whole number, ties to even, by adding a power of two whose last place is 1."""
    size, rounder = abs(x), 2.0 ** (23 if x.type == F32 else 52)
    rounded = select(size < rounder, (size + rounder) - rounder, size)
    return (rounded.bits | (x.bits & (1 << (x.type.bits - 1)))).as_float


@routine
def floor(x: Value) -> Value:
    rounded = nearest_whole(x)
    return select(rounded > x, rounded - 1.0, rounded)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return (floor(abs(x)).bits | (x.bits & (1 << (x.type.bits - 1)))).as_float


def sign(x: Value) -> Value:
    """Is +0 for either zero, and NaN for NaN."""
    return select(x > 0.0, 1.0, select(x < 0.0, -1.0, abs(x)))


def overflows(x: Value, dtype: DType) -> Value:
    """Is true where a float is NaN, or rounds to a whole number outside the type."""
    if dtype.size <= 2:  # the midpoints are exact, and a tie goes to the even side
        return ~((x >= dtype.lowest - 0.5) & (x < dtype.largest + 0.5))
    rounded = nearest_whole(x)
    return ~((rounded >= float(dtype.lowest)) & (rounded < float(dtype.largest + 1)))


def from_float(x: Value, dtype: DType) -> Value:
    """Returns the type's nearest value. Those of uint64 from 2**63 on have the bits of negative numbers."""
    x = select(x.is_nan, 0.0, x.to(F64) if dtype.is_wide else x)
    if dtype.size <= 2 and x.type == F32:  # the sum's last place is 1, so its low bits are the rounded value
        rounder = x.lift(1.5 * 2.0**23)
        return (at_most(at_least(x, dtype.lowest), dtype.largest) + rounder).bits - rounder.bits
    if dtype.size < 8:
        return nearest_whole(at_most(at_least(x, dtype.lowest), dtype.largest)).to(I64 if dtype == dtypes.U32 else I32)
    is_beyond = x >= float(dtype.largest + 1)
    inside = select(is_beyond, 0.0, nearest_whole(at_least(x, float(dtype.lowest))))
    return select(is_beyond, dtype.largest, select(inside >= 2.0**63, inside - 2.0**64, inside).to(I64))


def from_integer(x: Value, source: DType, dtype: DType) -> Value:
    """Converts a 64-bit integer without passing through f64, which would round it."""
    largest = min(dtype.largest, dtypes.I64.largest)
    if source == dtypes.U64:
        return x if dtype == source else select(x < 0, largest, at_most(x, largest))
    return at_most(at_least(x, dtype.lowest), largest)


def watched(x: Value, source: DType, dtype: DType) -> Value:
    """Returns an f64 near a 64-bit integer, which `overflows` the type exactly where the integer does."""
    if source == dtypes.I64:
        return at_most(x.to(F64), 2.0**63 - 1024) if dtype == source else x.to(F64)
    # Rounding down keeps the value below the power of two at which a type ends.
    top_bits = (x >> 11).to(F64) * 2048.0
    return select((x >> 53).equals(0), x.to(F64), top_bits)
