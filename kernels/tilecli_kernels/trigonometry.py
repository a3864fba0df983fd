"""Sine and cosine, within 2 ULP for any argument, and the complex exponential."""

import math

from tilecli_kernels import functions, ir, polynomials
from tilecli_kernels.arithmetic import Complex, Number, float_format
from tilecli_kernels.functions import polynomial
from tilecli_kernels.ir import F32, F64, I64, Value, fma, routine, select

# pi/2 as the nearest float, and twice over what that leaves.
_HALF_PI = {
    F32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    F64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
# Up to here, those three parts reduce an argument accurately (Cody and Waite).
_MODERATE = {F32: 2.0**17, F64: 2.0**31}
# 2/pi in words of 64 bits, after one word of zeros.
_WORDS = [(polynomials.TWO_OVER_PI >> shift) % 2**64 for shift in range(1216, -1, -64)]


def _sine_in_quadrant(rest: Value, quadrant: Value) -> Value:
    """Returns sin(rest + quadrant * pi/2), where the rest is within about pi/4 of zero."""
    square = rest * rest
    sine = fma(polynomial(square, polynomials.SIN) * square, rest, rest)
    cosine = fma(fma(polynomial(square, polynomials.COS), square, -0.5), square, 1.0)
    chosen = select((quadrant & 1).equals(0), sine, cosine)
    return (chosen.bits ^ ((quadrant & 2) << (rest.type.bits - 2))).as_float


def _high_product(a: Value, b: Value) -> Value:
    """Returns the upper half of the product of two unsigned 64-bit integers."""
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    first = a_high * b_low + ((a_low * b_low) >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _window(offset: Value, most_offset: int) -> list[Value]:
    """Returns the three words of `_WORDS` that start at this bit."""
    index, shift = offset >> 6, offset & 63
    words = [offset.lift(word) for word in _WORDS[:4]]
    for start in range(1, most_offset // 64 + 1):
        words = [select(index.equals(start), _WORDS[start + n], word) for n, word in enumerate(words)]
    return [(words[n] << shift) | ((words[n + 1] >> 1) >> (63 - shift)) for n in range(3)]


def _sine_of_huge(size: Value, quarter_turns: Value) -> Value:
    """Reduces as Payne and Hanek do: the significand times 192 bits of 2/pi gives the quadrant and the fraction.

    The bits of 2/pi before that window add only whole turns, and those after it are too small to matter.
    """
    bits = size.to(F64).bits
    significand = (bits & (2**52 - 1)) | 2**52
    first, second, third = _window((bits >> 52) - 1013, float_format(size.type).bias + 10)
    addend = significand * second
    low = addend + _high_product(significand, third)
    carry = ((low ^ 2**63) < (addend ^ 2**63)).to(I64)
    high = significand * first + _high_product(significand, second) + carry
    # The fraction is signed and has 126 bits, which go into three floats exactly.
    top = ((high << 2).shift_right_signed(11)).to(F64) * 2.0**-53
    middle = (((high & 511) << 44) | (low >> 20)).to(F64) * 2.0**-106
    bottom = (low & (2**20 - 1)).to(F64) * 2.0**-126
    head = top + middle
    tail = ((top - head) + middle) + bottom
    half_pi, correction, _ = _HALF_PI[F64]
    rest = fma(head, half_pi, fma(head, correction, tail * half_pi)).to(size.type)
    quadrant = ((high + 2**61) >> 62).to(quarter_turns.type)
    return _sine_in_quadrant(rest, quadrant + quarter_turns) + (size - size)  # an infinity gives NaN


def _sine(size: Value, quarter_turns: int) -> Value:
    """Returns sin(size + quarter_turns * pi/2), for a size that is not negative."""
    # Adding this rounds to a whole number, which the sum's low bits then hold.
    rounder = 1.5 * 2.0 ** float_format(size.type).fraction_bits + quarter_turns
    rounded = fma(size, 2 / math.pi, rounder)
    rest = size
    for part in _HALF_PI[size.type]:
        rest = fma(rounded - rounder, -part, rest)
    usual = _sine_in_quadrant(rest, rounded.bits)
    return ir.rarely(size > _MODERATE[size.type], _sine_of_huge, [size, size.bits.lift(quarter_turns)], usual)


@routine
def sine(x: Value) -> Value:
    return (_sine(abs(x), 0).bits ^ (x.bits & (1 << (x.type.bits - 1)))).as_float


@routine
def cosine(x: Value) -> Value:
    return _sine(abs(x), 1)


def exp(z: Number) -> Number:
    """Takes a real or a complex number. Infinite and NaN parts give what C's `cexp` does."""
    if isinstance(z, Value):
        return functions.exp(z)
    has_no_angle = abs(z.real).equals(math.inf) & ~(abs(z.imag) < math.inf)
    angle = select(has_no_angle, 0.0, z.imag)
    real, imag = (functions.exp_times(z.real, factor) for factor in (cosine(angle), sine(angle)))
    return Complex(real, select(z.imag.equals(0.0), z.imag, imag))
