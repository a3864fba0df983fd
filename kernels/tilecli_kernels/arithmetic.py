"""Real and complex arithmetic in the working precision."""

import math
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from tilecli_kernels import dtypes, ir
from tilecli_kernels.codecs import narrow_to_odd
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import F32, F64, Type, Value, at_least, at_most, routine, select


class Complex(NamedTuple):
    real: Value
    imag: Value


Number = Value | Complex


def parts(x: Number) -> tuple[Value, ...]:
    return tuple(x) if isinstance(x, Complex) else (x,)


def from_parts(*values: Value) -> Number:
    return values[0] if len(values) == 1 else Complex(*values)


def as_complex(x: Number) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, x.lift(0.0))


def _paired(a: Number, b: Number) -> list[tuple[Value, Value]]:
    if isinstance(a, Value) and isinstance(b, Value):
        return [(a, b)]
    return list(zip(as_complex(a), as_complex(b), strict=True))


def add(a: Number, b: Number) -> Number:
    return from_parts(*(x + y for x, y in _paired(a, b)))


def sub(a: Number, b: Number) -> Number:
    return from_parts(*(x - y for x, y in _paired(a, b)))


def neg(x: Number) -> Number:
    return from_parts(*(-part for part in parts(x)))


def conj(x: Number) -> Number:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def equal(a: Number, b: Number) -> Value:
    return reduce(and_, (x.equals(y) for x, y in _paired(a, b)))


def is_nan(x: Number) -> Value:
    return reduce(or_, (part.is_nan for part in parts(x)))


def is_finite(x: Number) -> Value:
    return reduce(and_, (abs(part) < math.inf for part in parts(x)))


def where(condition: Value, a: Number, b: Number) -> Number:
    return from_parts(*(select(condition, x, y) for x, y in _paired(a, b)))


def mul(a: Number, b: Number) -> Number:
    if isinstance(a, Complex) and isinstance(b, Complex):
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    return from_parts(*(x * y for x in parts(a) for y in parts(b)))


def div(a: Number, b: Number) -> Number:
    if isinstance(b, Complex):
        return _complex_quotient(as_complex(a), b)
    return from_parts(*(x / b for x in parts(a)))


def fma(a: Number, b: Number, c: Number) -> Number:
    if isinstance(a, Complex) and isinstance(b, Complex):
        c = as_complex(c)
        return Complex(
            ir.fma(-a.imag, b.imag, ir.fma(a.real, b.real, c.real)),
            ir.fma(a.imag, b.real, ir.fma(a.real, b.imag, c.imag)),
        )
    factors = [(x, y) for x in parts(a) for y in parts(b)]
    addends = as_complex(c) if len(factors) == 2 else parts(c)
    fused = [ir.fma(x, y, addend) for (x, y), addend in zip(factors, addends, strict=False)]
    return from_parts(*fused, *addends[len(fused) :])


def fma_for_narrowing(a: Value, b: Value, c: Value) -> Value:
    """Returns a*b + c such that rounding it to a narrow type rounds the exact value once. In f64 it is a plain fma."""
    if a.type == F64:
        return ir.fma(a, b, c)
    return (short_fma_to_odd if _fits_f16(a) and _fits_f16(b) else fma_to_odd)(a, b, c)


def _fits_f16(x: Value) -> bool:
    return x.op == "input" and x.attribute.dtype in (dtypes.E4M3, dtypes.E5M2, dtypes.F16)


@routine
def short_fma_to_odd(a: Value, b: Value, c: Value) -> Value:
    """The product of two f16 is exact in f32."""
    return _sum_to_odd(a * b, c)


@routine
def fma_to_odd(a: Value, b: Value, c: Value) -> Value:
    """The product of two f32 is exact in f64."""
    return narrow_to_odd(_sum_to_odd(a.to(F64) * b.to(F64), c.to(F64)))


def _sum_to_odd(a: Value, b: Value) -> Value:
    """Knuth's two-sum gives what the addition lost, and so on which side of the rounded sum the exact one lies."""
    total = a + b
    share = total - a
    lost = (a - (total - share)) + (b - share)
    toward_zero = total.bits - ((lost.bits ^ total.bits) >> (total.type.bits - 1))
    return select(abs(lost) > 0.0, (toward_zero | 1).as_float, total)


@routine
def minimum(a: Value, b: Value) -> Value:
    """Passes NaN on, and orders -0 below +0: each operand wins a tie once, and their bits are merged."""
    return (select(a < b, a, b).bits | select(b < a, b, a).bits).as_float


@routine
def maximum(a: Value, b: Value) -> Value:
    """Works as `minimum` does, but merging keeps the bits that both have, which could lose a NaN."""
    merged = select(a > b, a, b).bits & select(b > a, b, a).bits
    return (merged | -(a.is_nan | b.is_nan).to(merged.type)).as_float


def copy_sign(size: Value, sign: Value) -> Value:
    return (abs(size).bits | (sign.bits & (1 << (sign.type.bits - 1)))).as_float


def float_format(type: Type) -> DType:
    return dtypes.F32 if type == F32 else dtypes.F64


def power_of_two(exponent: Value) -> Value:
    """Returns 2**exponent as the float of the integer's width; it must be a normal number."""
    form = dtypes.F32 if exponent.type.bits == 32 else dtypes.F64
    return ((exponent + form.bias) << form.fraction_bits).as_float


def scale(x: Value, exponent: Value) -> Value:
    """Returns x * 2**exponent, for exponents of up to twice the normal range."""
    half = exponent.shift_right_signed(1)
    return x * power_of_two(half) * power_of_two(exponent - half)


def normalised(z: Complex) -> tuple[Complex, Value]:
    """Returns z over a power of two that brings its larger part near 1, and that power's exponent."""
    form = float_format(z.real.type)
    field = at_least(abs(z.real).bits, abs(z.imag).bits) >> form.fraction_bits
    exponent = at_most(at_least(field, 1), 2 * form.bias - 1) - form.bias
    factor = power_of_two(-exponent)
    return Complex(z.real * factor, z.imag * factor), exponent


def magnitude(x: Number) -> Value:
    """Returns the absolute value. An infinite part makes it infinite, even beside a NaN."""
    if isinstance(x, Value):
        return abs(x)
    (real, imag), exponent = normalised(x)
    modulus = scale(ir.sqrt(ir.fma(real, real, imag * imag)), exponent)
    return select(abs(x.real).equals(math.inf) | abs(x.imag).equals(math.inf), math.inf, modulus)


def _complex_quotient(a: Complex, b: Complex) -> Number:
    """Uses the textbook formula on normalised operands, so nothing overflows or underflows before the result does."""
    top, top_exponent = normalised(a)
    bottom, bottom_exponent = normalised(b)
    infinite = [abs(part).equals(math.inf) for part in b]
    unbounded = infinite[0] | infinite[1]
    direction = Complex(*(copy_sign(flag.to(part.type), part) for flag, part in zip(infinite, b, strict=True)))
    x, y = as_complex(where(unbounded, direction, bottom))
    norm = select(unbounded, math.inf, ir.fma(x, x, y * y))
    numerators = ir.fma(top.real, x, top.imag * y), ir.fma(top.imag, x, -(top.real * y))
    quotient = Complex(*(scale(part / norm, top_exponent - bottom_exponent) for part in numerators))
    return where(norm.equals(0.0), mul(a, norm.lift(math.inf)), quotient)


def exact_f64(integer: Value, *, signed: bool) -> tuple[Value, Value]:
    """Returns a 64-bit integer as f64, and whether that lost anything. Each half converts exactly."""
    high = (integer.shift_right_signed(32) if signed else integer >> 32).to(F64) * 2.0**32
    low = (integer & 0xFFFFFFFF).to(F64)
    total = high + low
    return total, (total - high).differs(low)
