"""The elementary functions, within 2 ULP. They use only exactly rounded primitives, so every target agrees."""

import math
from collections.abc import Mapping, Sequence

from tilecli_kernels import ir, polynomials
from tilecli_kernels.arithmetic import copy_sign, float_format
from tilecli_kernels.codecs import clamp
from tilecli_kernels.ir import F32, F64, Type, Value, fma, routine, select

# Constants as the nearest float and what that leaves over.
_LN2 = {F32: (0.6931471824645996, -1.904654299957768e-09), F64: (0.6931471805599453, 2.3190468138462996e-17)}
_LOG2_E = {F32: (1.4426950216293335, 1.925963033500011e-08), F64: (1.4426950408889634, 2.0355273740931033e-17)}
# Below this, tanh is a polynomial; above it, the formula with exp cancels little.
_TANH_CROSSOVER = 0.75
_TANH_IS_ONE = 20
_ERF_IS_ONE = {F32: 4.0, F64: 6.0}


def polynomial(x: Value, table: Mapping[Type, Sequence[float]]) -> Value:
    leading, *rest = table[x.type]
    total = x.lift(leading)
    for coefficient in rest:
        total = fma(total, x, coefficient)
    return total


def _rounder(type: Type) -> float:
    """Adding this rounds a small number to a whole one, which the sum's low bits then hold with twice the bias."""
    form = float_format(type)
    return 1.5 * 2.0**form.fraction_bits + 2 * form.bias


def _past_range(type: Type) -> int:
    """Two to this power overflows, and its reciprocal rounds to zero."""
    form = float_format(type)
    return form.bias + form.fraction_bits + 4


def _half_powers(whole: Value, rounded: Value) -> tuple[Value, Value]:
    """Returns two powers of two whose product is 2**whole. `rounded` is `whole` plus `_rounder`."""
    form = float_format(whole.type)
    half = fma(whole, 0.5, _rounder(whole.type) - form.bias).bits << form.fraction_bits
    return half.as_float, ((rounded.bits << form.fraction_bits) - half).as_float


def _scaled(x: Value, whole: Value, rounded: Value) -> Value:
    """Returns x * 2**whole, in two steps, so that only the last product rounds."""
    first, second = _half_powers(whole, rounded)
    return x * first * second


def _exp_unscaled(x: Value) -> tuple[Value, Value, Value]:
    """Returns exp(x) as the arguments of `_scaled`."""
    rounded = fma(x, _LOG2_E[x.type][0], _rounder(x.type))
    whole, (high, low) = rounded - _rounder(x.type), _LN2[x.type]
    rest = fma(whole, -low, fma(whole, -high, x))
    return fma(fma(polynomial(rest, polynomials.EXP), rest, 1.0), rest, 1.0), whole, rounded


@routine
def exp(x: Value) -> Value:
    return _scaled(*_exp_unscaled(clamp(x, x.lift(_past_range(x.type) * math.log(2)))))


def exp_times(x: Value, factor: Value) -> Value:
    """Returns exp(x) * factor, for a factor of at most 1. It overflows only if the product does."""
    form = float_format(x.type)
    limit = float(math.floor((2 * form.bias - 2) * math.log(2)))
    unscaled, whole, rounded = _exp_unscaled(clamp(x, x.lift(limit)))
    first, second = _half_powers(whole, rounded)
    return (factor * first) * (unscaled * second) * ir.rarely(x > limit, exp, [x - limit], x.lift(1.0))


@routine
def expm1(x: Value) -> Value:
    """With x = k ln 2 + r, this is 2**k (r + q) + 2**k - 1, where q is small. It is halved so that 2**k is finite."""
    form, (high, low) = float_format(x.type), _LN2[x.type]
    bounded = ir.at_least(ir.at_most(x, (form.bias + 1.25) * high), -40.0)
    rounded = fma(bounded, _LOG2_E[x.type][0], _rounder(x.type))
    whole = rounded - _rounder(x.type)
    head, tail = fma(whole, -high, bounded), whole * -low
    rest = head + tail
    small = fma(polynomial(rest, polynomials.EXPM1), rest * rest, tail)
    half_power = ((rounded.bits - (form.bias + 1)) << form.fraction_bits).as_float
    half = fma(half_power, small, fma(half_power, head, half_power - 0.5))
    return select(abs(x) < form.eps / 4, x, half + half)


@routine
def exp2(x: Value) -> Value:
    x = clamp(x, x.lift(_past_range(x.type)))
    rounded = x + _rounder(x.type)
    whole = rounded - _rounder(x.type)
    rest = x - whole
    return _scaled(fma(polynomial(rest, polynomials.EXP2), rest, 1.0), whole, rounded)


def exponent_and_rest(x: Value) -> tuple[Value, Value]:
    """Returns e and f such that x is 2**e * (1 + f), with 1 + f between the roots of a half and of two."""
    form = float_format(x.type)
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = select(subnormal, x * 2.0**form.fraction_bits, x).bits
    field = (bits + (x.lift(1.0).attribute - x.lift(math.sqrt(0.5)).attribute)) >> form.fraction_bits
    near_one = (bits - ((field - form.bias) << form.fraction_bits)).as_float
    # Most processors cannot convert a vector of 64-bit integers, so the field goes into a float's low bits.
    offset = _rounder(x.type) + form.bias
    exponent = (field + x.lift(_rounder(x.type)).attribute).as_float
    return exponent - select(subnormal, x.lift(offset + form.fraction_bits), offset), near_one - 1.0


def _logarithm_or_special(x: Value, ordinary: Value) -> Value:
    return select(x > 0.0, select(x < math.inf, ordinary, x), select(x.equals(0.0), x.lift(-math.inf), math.nan))


def _natural_logarithm(exponent: Value, f: Value) -> Value:
    """Returns the logarithm of 2**exponent * (1 + f)."""
    high, low = _LN2[f.type]
    small = fma(polynomial(f, polynomials.LOG) * f, f, exponent * low)
    return fma(exponent, high, f + small)


@routine
def log(x: Value) -> Value:
    return _logarithm_or_special(x, _natural_logarithm(*exponent_and_rest(x)))


@routine
def log1p(x: Value) -> Value:
    """The sum 1 + x gives only the exponent. The rest comes from x itself, so none of its low bits are lost."""
    form, total = float_format(x.type), 1.0 + x
    field = (total.bits + (x.lift(1.0).attribute - x.lift(math.sqrt(0.5)).attribute)) >> form.fraction_bits
    shift = (field - form.bias) << form.fraction_bits
    scaled_one = (x.lift(1.0).bits - ir.at_most(shift, 64 << form.fraction_bits)).as_float
    f = (x.bits - shift).as_float + (scaled_one - 1.0)
    exponent = (field + x.lift(_rounder(x.type)).attribute).as_float - (_rounder(x.type) + form.bias)
    return select(x.equals(0.0), x, _logarithm_or_special(total, _natural_logarithm(exponent, f)))


@routine
def log2(x: Value) -> Value:
    exponent, f = exponent_and_rest(x)
    high, low = _LOG2_E[x.type]
    return _logarithm_or_special(x, exponent + fma(f, high, fma(polynomial(f, polynomials.LOG2), f, low) * f))


@routine
def tanh(x: Value) -> Value:
    size, square = abs(x), x * x
    near_zero = fma(polynomial(square, polynomials.TANH) * square, size, size)
    form = float_format(x.type)
    unscaled, _, rounded = _exp_unscaled(2.0 * ir.at_most(size, _TANH_IS_ONE))
    power = ((rounded.bits - form.bias) << form.fraction_bits).as_float
    far = fma(1.0 / fma(unscaled, power, 1.0), -2.0, 1.0)
    return copy_sign(select(size >= _TANH_CROSSOVER, far, near_zero), x)


@routine
def sigmoid(x: Value) -> Value:
    """It is 1 or e over 1 + e, where e is exp(-|x|). A last step puts back what the sum and the quotient lost."""
    small = exp(-abs(x))
    top, bottom = select(x < 0.0, small, 1.0), 1.0 + small
    reciprocal = 1.0 / bottom
    quotient = top * reciprocal
    residual = fma(-quotient, (1.0 - bottom) + small, fma(-quotient, bottom, top))
    return fma(residual, reciprocal, quotient)


@routine
def erf(x: Value) -> Value:
    """Below 1 it is a polynomial. Above, it is 1 - erfc, and the logarithm of erfc is a polynomial."""
    size = ir.at_most(abs(x), _ERF_IS_ONE[x.type])
    near_zero = fma(polynomial(x * x, polynomials.ERF), size, size)
    logarithm = polynomial(size - 1.0, polynomials.LOG2_ERFC)
    rounded = logarithm + _rounder(x.type)
    rest, form = logarithm - (rounded - _rounder(x.type)), float_format(x.type)
    power = ((rounded.bits - form.bias) << form.fraction_bits).as_float
    far = fma(-fma(polynomial(rest, polynomials.EXP2), rest, 1.0), power, 1.0)
    return copy_sign(select(size >= 1.0, far, near_zero), x)


def rsqrt(x: Value) -> Value:
    return 1.0 / ir.sqrt(x)
