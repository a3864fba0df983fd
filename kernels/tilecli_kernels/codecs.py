"""From stored bits to the values that kernels compute with, and back."""

import math
from collections.abc import Callable
from functools import partial

from tilecli_kernels import dtypes, integers
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import BOOL, F32, F64, I16, I32, I64, Type, Value, at_least, at_most, call, routine, select


def raw_type(dtype: DType) -> Type:
    """Returns the integer type that carries one stored part, widened with zeros."""
    return {8: I16, 16: I16, 32: I32, 64: I64}[dtype.part_bits]


def carrier(dtype: DType) -> Type:
    """Returns the type of one decoded part."""
    if dtype.is_inexact:
        return F64 if dtype.is_wide else F32
    if dtype == dtypes.BOOL:
        return BOOL
    return I64 if dtype.size == 8 or dtype == dtypes.U32 else I32


def decode(raw: Value, dtype: DType, *, swapped: bool = False) -> Value:
    dtype = dtype.part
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
    """Returns the bits of a carrier value rounded to nearest even. Every NaN becomes the positive quiet one."""
    dtype = dtype.part
    if dtype.is_narrow:
        return call(f"encode_{dtype.name}", _NARROW_ENCODERS[dtype], value)
    if dtype.is_inexact:
        return select(value.is_nan, quiet_nan(dtype), value.bits)
    return value.to(raw_type(dtype))


def to_carrier(value: Value, dtype: DType, *, saturate: bool = False) -> Value:
    """Returns a value as the type's carrier, such that encoding it rounds the original once."""
    dtype = dtype.part
    if dtype == dtypes.U8 and (byte := byte_behind(value)) is not None:
        return byte
    if dtype.is_integer and value.type.is_float:
        return integers.from_float(value, dtype).to(carrier(dtype))
    if dtype.is_wide:
        value = value.to(carrier(dtype))
    if saturate and dtype.is_inexact:
        value = clamp(value, value.lift(dtype.largest))
        value = at_least(value, dtype.lowest) if dtype == dtypes.E8M0 else value
    return narrow_to_odd(value) if dtype.is_narrow and value.type == F64 else value.to(carrier(dtype))


def byte_behind(value: Value) -> Value | None:
    """Returns the integer from 0 to 255 that a float was converted from, if it plainly was."""
    source = value.args[0] if value.op == "convert" else value
    is_masked = source.op == "and" and source.args[1].op == "constant" and source.args[1].attribute == 0xFF
    is_read = source.op == "input" and source.attribute.dtype == dtypes.U8
    return source if source.type == I32 and (is_masked or is_read) else None


def round_to(value: Value, dtype: DType, *, saturate: bool = False) -> Value:
    """Returns the nearest value of the type, as its carrier."""
    value = to_carrier(value, dtype, saturate=saturate)
    return decode(encode(value, dtype), dtype) if dtype.is_narrow else value


def has_less_range(dtype: DType, precision: Type) -> bool:
    """Tells whether a value in this precision can overflow the type."""
    return dtype.part.is_narrow or dtype.is_integer or (precision == F64 and not dtype.is_wide)


def overflows(value: Value, dtype: DType) -> Value:
    """Is true where a finite value rounds past the ends of a type that `has_less_range`.

    Where the type has no NaN to show them by, NaN and infinities count too.
    """
    dtype = dtype.part
    if dtype.is_integer:
        return integers.overflows(value, dtype)
    midpoint = dtype.largest + 2.0 ** (math.frexp(dtype.largest)[1] - dtype.fraction_bits - 2)
    if not dtype.has_nan:
        return ~(abs(value) < midpoint)
    if dtype == dtypes.E8M0:
        return ((value <= 0.0) | (value >= midpoint)) & (abs(value) < math.inf)
    # The midpoint goes to the even neighbour, which in e4m3 is the largest value.
    least = value.lift(midpoint).attribute + (dtype == dtypes.E4M3)
    # Adding this makes the bits of infinities and NaN negative, so one comparison tests both ends of the range.
    shift = (1 << (value.type.bits - 1)) - value.lift(math.inf).attribute
    above: Value = abs(value).bits + shift > least + shift - 1
    return above


def quiet_nan(dtype: DType) -> int:
    """Returns the bits that NaN is stored as. A type that has no NaN takes -0 for it, as in ml_dtypes."""
    if dtype.encoding in ("fnuz", "finite"):
        return 1 << (dtype.code_bits - 1)
    return dtype.largest_code + 1 + (1 << (dtype.fraction_bits - 1) if dtype.has_infinity else 0)


@routine
def clamp(x: Value, limit: Value) -> Value:
    return at_least(at_most(x, limit), -limit)


@routine
def narrow_to_odd(x: Value) -> Value:
    """Narrows f64 to f32, taking the odd neighbour when inexact.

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
    """An e4m3's fields, placed in an f16, give the value over 256, subnormals included."""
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
    """Keeps few enough bits to pass through f16 unharmed, and enough for fp8 to round as if directly."""
    dropped = (1 << 17) - 1
    return ((x.bits | ((x.bits & dropped) + dropped)) & ~dropped).as_float


def _encode_e5m2(x: Value) -> Value:
    return round_off(encode(seven_bits_to_odd(x), dtypes.F16), 8)


def _encode_e4m3(x: Value) -> Value:
    half = encode(seven_bits_to_odd(x) * 2.0**-8, dtypes.F16)
    code = round_off(half & 0x7FFF, 7)
    return select(code >= quiet_nan(dtypes.E4M3), quiet_nan(dtypes.E4M3), code | ((half >> 8) & 0x80))


def _decode_minifloat(dtype: DType, raw: Value) -> Value:
    """Decodes a signed type without infinities. As in ml_dtypes, any bit above the magnitude is a sign."""
    bits, sign = raw.to_unsigned(I32), 1 << (dtype.code_bits - 1)
    code = bits & (sign - 1)
    normal = ((code << (23 - dtype.fraction_bits)) + ((127 - dtype.bias) << 23)).as_float
    subnormal = code.to(F32) * (2.0 ** (1 - dtype.bias) * dtype.eps)
    magnitude = select(code < 1 << dtype.fraction_bits, subnormal, normal)
    value = select(bits >= sign, -magnitude, magnitude)
    return select(bits.equals(sign), math.nan, value) if dtype.has_nan else value


def _encode_minifloat(dtype: DType, x: Value) -> Value:
    """Rounds as `_encode_f16` does. What is too large becomes NaN, or the largest value if the type has no NaN."""
    dropped, sign = 23 - dtype.fraction_bits, 1 << (dtype.code_bits - 1)
    least_normal = x.lift(2.0 ** (1 - dtype.bias)).attribute
    magnitude = at_most(abs(x), dtype.largest * (1 + dtype.has_nan))
    exponent = at_least(magnitude.bits & 0x7F800000, least_normal)
    rounder = exponent + (dropped << 23)
    code = (magnitude + rounder.as_float).bits - rounder + ((exponent - least_normal) >> dropped)
    signed = code | ((x.bits >> (32 - dtype.code_bits)) & sign)
    if dtype.has_nan:
        signed = select(code >= sign, sign, select(code.equals(0), 0, signed))
    return select(x.is_nan, quiet_nan(dtype), signed).to(I16)


def _decode_e8m0(raw: Value) -> Value:
    """The least value, 2**-127, is subnormal in f32."""
    bits = raw.to_unsigned(I32)
    return select(bits.equals(0xFF), math.nan, at_least(bits << 23, 1 << 22).as_float)


def _encode_e8m0(x: Value) -> Value:
    """Ties go up, and zero and negative numbers become NaN."""
    code = select(x < 1.5 * 2.0**-127, 0, (x.bits + (1 << 22)) >> 23)
    return select(x > 0.0, code, quiet_nan(dtypes.E8M0)).to(I16)


_MINIFLOATS = [dtype for dtype in dtypes.STORAGE_ONLY if dtype != dtypes.E8M0]
# The codecs of e4m3 and e5m2 go through f16's, which most targets replace with an instruction.
_NARROW_DECODERS: dict[DType, Callable[[Value], Value]] = {
    dtypes.BF16: _decode_bf16,
    dtypes.F16: _decode_f16,
    dtypes.E5M2: _decode_e5m2,
    dtypes.E4M3: _decode_e4m3,
    dtypes.E8M0: _decode_e8m0,
    **{dtype: partial(_decode_minifloat, dtype) for dtype in _MINIFLOATS},
}
_NARROW_ENCODERS: dict[DType, Callable[[Value], Value]] = {
    dtypes.BF16: _encode_bf16,
    dtypes.F16: _encode_f16,
    dtypes.E5M2: _encode_e5m2,
    dtypes.E4M3: _encode_e4m3,
    dtypes.E8M0: _encode_e8m0,
    **{dtype: partial(_encode_minifloat, dtype) for dtype in _MINIFLOATS},
}
