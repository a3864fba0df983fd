"""The exact remainder of a floating-point division, with the divisor's sign, as in NumPy."""

import math

from tilecli_kernels import ir
from tilecli_kernels.arithmetic import copy_sign, float_format
from tilecli_kernels.ir import Value, fma, routine, select


def _short_remainder(size: Value, divisor: Value) -> Value:
    """Takes a quotient below 2**fraction_bits. The nearest whole one leaves a remainder that an fma gives exactly."""
    rounder = 2.0 ** float_format(size.type).fraction_bits
    rest = fma(-((size / divisor + rounder) - rounder), divisor, size)
    return select(rest < 0.0, rest + divisor, rest)


@routine
def long_division_step(size: Value, divisor: Value, significand: Value) -> Value:
    """Takes off multiples of the divisor times a power of two that keeps their number short."""
    power = (size.bits & size.lift(math.inf).attribute).as_float * (2 * float_format(size.type).eps)
    return _short_remainder(size, ir.at_least(significand * power, divisor))


def _long_remainder(size: Value, divisor: Value) -> Value:
    form = float_format(size.type)
    normal = select(divisor < 1.0, divisor / form.eps, divisor)
    significand = ((normal.bits & ((1 << form.fraction_bits) - 1)) | size.lift(1.0).attribute).as_float
    for _ in range((2 * form.bias + form.fraction_bits) // (form.fraction_bits - 1) + 2):
        size = long_division_step(size, divisor, significand)
    return size


@routine
def floored_remainder(a: Value, b: Value) -> Value:
    size, divisor = abs(a), abs(b)
    is_long = (size / divisor >= 1 / float_format(a.type).eps) & (divisor > 0.0)
    usual = select(size < divisor, size, _short_remainder(size, divisor))
    rest = ir.rarely(is_long, _long_remainder, [size, divisor], usual)
    signs_differ = (a.bits ^ b.bits) < 0
    return copy_sign(select(signs_differ & (rest > 0.0), divisor - rest, rest), b)
