"""The number formats are decoded, rounded and encoded in NumPy, straight from their definitions."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# A NumPy array or scalar.
Array: TypeAlias = Any


def least_normal(dtype: DType) -> float:
    return dtype.lowest if dtype == dtypes.E8M0 else 2.0 ** (1 - dtype.bias)


def least_subnormal(dtype: DType) -> float:
    return least_normal(dtype) * dtype.eps


def float_type(dtype: DType) -> Any:
    """Returns the NumPy type that holds one decoded part of an element."""
    return np.float64 if dtype.is_wide else np.float32


def format_of(values: Array) -> DType:
    return dtypes.F32 if values.dtype == np.float32 else dtypes.F64


def widened(values: Array) -> Array:
    """The values move to a type with more digits. For f64 that is the platform's long double."""
    return values.astype(np.float64 if values.dtype == np.float32 else np.longdouble)


def stored_as(dtype: DType) -> DType:
    """NumPy reads the type's bytes as this type, which is an unsigned integer where it has none of its own."""
    return {1: dtypes.U8, 2: dtypes.U16}[dtype.size] if dtype.is_narrow or dtype == dtypes.BOOL else dtype


@cache
def _byte_values(dtype: DType) -> Array:
    """The table has each byte's value. NaNs keep their sign and payload, so only one decodes to NumPy's."""
    if dtype == dtypes.E8M0:
        return np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
    codes = np.arange(1 << (dtype.code_bits - 1))
    field, fraction = codes >> dtype.fraction_bits, codes % (1 << dtype.fraction_bits)
    values = np.ldexp(fraction * dtype.eps + (field > 0), np.maximum(field, 1) - dtype.bias).astype(np.float32)
    beyond = values > dtype.largest
    payload = fraction[beyond] << (23 - dtype.fraction_bits) if dtype.has_infinity else 1 << 22
    values.view(np.uint32)[beyond] = 0x7F800000 | payload
    table = np.concatenate([values, np.resize(-values, 256 - len(values))])
    if dtype.encoding == "fnuz":
        table[128] = np.nan
    return table


def decoded(stored: Array, dtype: DType) -> Array:
    """Narrow floats become f32, and the other types stay as they are."""
    if dtype == dtypes.BOOL:
        return stored != 0
    if dtype == dtypes.BF16:
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    if dtype == dtypes.F16:
        return stored.view(np.float16).astype(np.float32)
    return _byte_values(dtype).take(stored, mode="wrap") if dtype.is_narrow else stored


def encoded(values: Array, dtype: DType) -> Array:
    """The values are rounded to the type, and returned as it stores them."""
    if not dtype.is_narrow:
        return values.astype(dtype.numpy_name)
    values = quiet(rounded(values, dtype))
    if dtype == dtypes.BF16:
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    if dtype == dtypes.F16:
        return values.astype(np.float16).view(np.uint16)
    sign = 256 if dtype == dtypes.E8M0 else 1 << (dtype.code_bits - 1)
    ascending = _byte_values(dtype)[:sign].view(np.uint32)
    return (ascending.searchsorted(abs(values).view(np.uint32)) + sign * np.signbit(values)).astype(np.uint8)


def bits_of(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def quiet(values: Array) -> Array:
    """Every NaN becomes the positive quiet one."""
    missing = np.isnan(values)
    return np.where(missing, np.nan, values) if missing.any() else values


def spacing(values: Array, dtype: DType) -> Array:
    """Each f32 or f64 value gets the size of the type's ULP there, or at the end of the range if it lies beyond."""
    binade = (bits_of(values) & bits_of(values.dtype.type(np.inf))).view(values.dtype)
    return (
        np.clip(binade, least_normal(dtype), 2.0 ** ((dtype.largest_code >> dtype.fraction_bits) - dtype.bias))
        * dtype.eps
    )


def _nearest_integers(values: Array, dtype: DType) -> Array:
    """The values are rounded and clamped to an integer type, in which NaN is 0."""
    if values.dtype.kind in "iu":
        own = np.iinfo(values.dtype)
        return np.clip(values, max(dtype.lowest, own.min), min(dtype.largest, own.max)).astype(dtype.numpy_name)
    whole = np.rint(np.where(np.isnan(values), 0, values).astype(np.result_type(values, np.float64)))
    beyond = whole >= float(dtype.largest + 1)
    inside = np.where(beyond, 0, np.maximum(whole, float(dtype.lowest))).astype(dtype.numpy_name)
    return np.where(beyond, np.array(dtype.largest, dtype.numpy_name), inside)


def rounded(values: Array, dtype: DType, *, saturate: bool = False) -> Array:
    """Real values are rounded once, to nearest even, to the type or its parts."""
    if dtype.is_integer:
        return _nearest_integers(values, dtype)
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    if saturate or not dtype.has_nan:
        values = np.clip(values.astype(np.result_type(values, float_type(dtype))), dtype.lowest, dtype.largest)
    if not dtype.has_nan:
        values = np.where(np.isnan(values), -0.0, values)
    if dtype == dtypes.E8M0:
        values = np.where(values > 0, np.maximum(values, dtype.lowest), np.nan)
    if dtype.is_narrow:
        step = spacing(values, dtype)
        values = np.rint(values / step) * step
        if dtype.encoding == "fnuz":
            values = values + 0.0  # it has no -0
        beyond = abs(values) > dtype.largest
        if beyond.any():
            values = np.where(beyond, values * np.inf if dtype.has_infinity else np.nan, values)
    return values.astype(float_type(dtype), copy=False)


def parts_of(values: Array) -> tuple[Array, ...]:
    return (values.real, values.imag) if values.dtype.kind == "c" else (values,)


def joined(parts: "tuple[Array, ...] | list[Array]") -> Array:
    """The parts become one real or complex array. Multiplying by 1j would turn infinities into NaN."""
    if len(parts) == 1:
        return parts[0]
    values = np.empty(np.broadcast(*parts).shape, np.result_type(*parts, np.complex64))
    values.real, values.imag = parts
    return values


def shown(value: Array, dtype: DType) -> str:
    """Writes one decoded element with enough digits to tell it from its neighbours."""
    if not dtype.is_inexact:
        return str(value)
    real, *imaginary = (str(float_type(dtype)(part)) for part in parts_of(value))
    return real + "".join(f"{'' if part.startswith('-') else '+'}{part}j" for part in imaginary)


def shown_bits(stored: Array) -> str:
    """Writes one stored element in hexadecimal, part by part."""
    return " ".join(f"0x{int(bits_of(part)):0{2 * part.itemsize}x}" for part in parts_of(stored))
