"""From stored bits to the values that kernels compute with, and back."""

import math

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import BOOL, F32, F64, I16, I32, I64, Type, Value, at_least, at_most, call, routine, select


def raw_type(dtype: DType) -> Type:
    """The integer that carries one stored part, widened with zeros."""
    return {8: I16, 16: I16, 32: I32, 64: I64}[dtype.part_bits]


def carrier(dtype: DType) -> Type:
    """The type of one decoded part."""
    if dtype.is_inexact:
        return F64 if dtype.is_wide else F32
    if dtype == dtypes.BOOL:
        return BOOL
    return I64 if dtype.size == 8 or dtype == dtypes.U32 else I32


def decode(raw: Value, dtype: DType, *, swapped: bool = False) -> Value:
    if swapped and dtype.size > 1:
        raw = swap_bytes(raw)
    if dtype.is_narrow:
        return call(f"decode_{dtype.name}", _NARROW_DECODERS[dtype], raw)
    if dtype.is_inexact:
        return raw.as_float
    if dtype == dtypes.BOOL:
        return raw.differs(0)
    if dtype == dtypes.I8:
        raw = (raw << 8).shift_right_signed(8)
    return raw.to(carrier(dtype)) if dtype.kind == "int" else raw.to_unsigned(carrier(dtype))


def encode(value: Value, dtype: DType) -> Value:
    """The bits of a carrier value rounded to nearest even. Every NaN becomes the positive quiet one."""
    if dtype.is_narrow:
        return call(f"encode_{dtype.name}", _NARROW_ENCODERS[dtype], value)
    if dtype.is_inexact:
        return select(value.is_nan, quiet_nan(dtype), value.bits)
    return value.to(raw_type(dtype))


def to_carrier(value: Value, dtype: DType, *, saturate: bool = False) -> Value:
    """A value as the type's carrier, such that encoding it rounds the original once."""
    if dtype.is_wide:
        value = value.to(carrier(dtype))
    if saturate and dtype.is_inexact:
        value = clamp(value, value.lift(dtype.largest))
    return narrow_to_odd(value) if dtype.is_narrow and value.type == F64 else value.to(carrier(dtype))


def round_to(value: Value, dtype: DType, *, saturate: bool = False) -> Value:
    """The nearest value of the type, as its carrier."""
    value = to_carrier(value, dtype, saturate=saturate)
    return decode(encode(value, dtype), dtype) if dtype.is_narrow else value


def has_less_range(dtype: DType, precision: Type) -> bool:
    """Tells whether a finite value in this precision can be too large for a floating-point type."""
    return dtype.is_narrow or (precision == F64 and not dtype.is_wide)


def overflows(value: Value, dtype: DType) -> Value:
    """True where a finite value rounds past the largest of a type that `has_less_range`."""
    half_place = 2.0 ** (math.frexp(dtype.largest)[1] - dtype.fraction_bits - 2)
    # The midpoint goes to the even neighbour, which in e4m3 is the largest value.
    least = value.lift(dtype.largest + half_place).attribute + (not dtype.has_infinity)
    # Adding this makes the bits of infinities and NaN negative, so one comparison tests both ends of the range.
    shift = (1 << (value.type.bits - 1)) - value.lift(math.inf).attribute
    above: Value = abs(value).bits + shift > least + shift - 1
    return above


def quiet_nan(dtype: DType) -> int:
    set_bits = dtype.exponent_bits + 1 if dtype.has_infinity else dtype.part_bits - 1
    return ((1 << set_bits) - 1) << (dtype.part_bits - 1 - set_bits)


@routine
def clamp(x: Value, limit: Value) -> Value:
    return at_least(at_most(x, limit), -limit)


@routine
def narrow_to_odd(x: Value) -> Value:
    """f64 to f32, taking the odd neighbour when inexact.

    A later rounding to at least two bits fewer is then the same as a direct one (Boldo and Melquiond, 2008).
    """
    nearest = x.to(F32)
    back = nearest.to(F64)
    toward_zero = nearest.bits - (abs(back) > abs(x)).to(I32)
    return (toward_zero | back.differs(x).to(I32)).as_float


@routine
def swap_bytes(raw: Value) -> Value:
    top = raw.type.bits - 8
    swapped = raw >> top
    for shift in range(0, top, 8):
        swapped |= ((raw >> shift) & 0xFF) << (top - shift)
    return swapped


def _decode_bf16(raw: Value) -> Value:
    return (raw.to_unsigned(I32) << 16).as_float


def _decode_f16(raw: Value) -> Value:
    bits = raw.to_unsigned(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, magnitude.lift(224 << 23), 112 << 23)
    subnormal = (magnitude.to(F32) * 2.0**-24).bits
    return (select(magnitude < 0x0400, subnormal, normal) | ((bits & 0x8000) << 16)).as_float


def _decode_e5m2(raw: Value) -> Value:
    return decode(raw << 8, dtypes.F16)


def _decode_e4m3(raw: Value) -> Value:
    """Its fields, placed in an f16, give the value over 256, subnormals included."""
    moved = (raw << 8).shift_right_signed(1) & 0xBFFF
    carry_if_nan = (moved + 0x0080) & 0x4000
    return decode(moved | carry_if_nan, dtypes.F16) * 256.0


def round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _encode_bf16(x: Value) -> Value:
    return select(x.is_nan, quiet_nan(dtypes.BF16), round_off(x.bits, 16)).to(I16)


def _encode_f16(x: Value) -> Value:
    """Adding a power of two whose last place is the f16's makes the adder round, and leaves the significand."""
    least_normal = x.lift(2.0**-14).attribute
    magnitude = at_most(abs(x), 2.0**16)
    exponent = at_least(magnitude.bits & 0x7F800000, least_normal)
    rounder = exponent + (13 << 23)
    significand = (magnitude + rounder.as_float).bits - rounder
    code = (significand + ((exponent - least_normal) >> 13)) | ((x.bits >> 16) & 0x8000)
    return select(x.is_nan, quiet_nan(dtypes.F16), code).to(I16)


def seven_bits_to_odd(x: Value) -> Value:
    """Few enough bits to pass through f16 unharmed, and enough for fp8 to round as if directly."""
    dropped = (1 << 17) - 1
    return ((x.bits | ((x.bits & dropped) + dropped)) & ~dropped).as_float


def _encode_e5m2(x: Value) -> Value:
    return round_off(encode(seven_bits_to_odd(x), dtypes.F16), 8)


def _encode_e4m3(x: Value) -> Value:
    half = encode(seven_bits_to_odd(x) * 2.0**-8, dtypes.F16)
    code = round_off(half & 0x7FFF, 7)
    return select(code >= quiet_nan(dtypes.E4M3), quiet_nan(dtypes.E4M3), code | ((half >> 8) & 0x80))


# The fp8 codecs go through f16's, which most targets replace with an instruction.
_NARROW_DECODERS = {
    dtypes.BF16: _decode_bf16,
    dtypes.F16: _decode_f16,
    dtypes.E5M2: _decode_e5m2,
    dtypes.E4M3: _decode_e4m3,
}
_NARROW_ENCODERS = {
    dtypes.BF16: _encode_bf16,
    dtypes.F16: _encode_f16,
    dtypes.E5M2: _encode_e5m2,
    dtypes.E4M3: _encode_e4m3,
}
