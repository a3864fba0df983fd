"""Random elements as pure functions of a seed and an index, so that no order of computing them changes a bit."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.arithmetic import Number, float_format, from_parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import F32, F64, I32, I64, Type, Value, at_least, at_most, select

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
# The fewest rounds that its authors found to pass BigCrush.
_ROUNDS = 13
# Terms of the series for log and sin that leave a remainder below the last place.
_TERMS = {F32: (5, 7), F64: (11, 12)}


def threefry(key: tuple[Value, Value], counter: tuple[Value, Value]) -> tuple[Value, Value]:
    """Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011). Additions, rotations and xors fill any vector unit."""
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for done in range(1, _ROUNDS + 1):
        turn = _ROTATIONS[(done - 1) % 8]
        x += y
        y = ((y << turn) | (y >> (32 - turn))) ^ x
        if done % 4 == 0:
            injection = done // 4
            x, y = x + schedule[injection % 3], y + (schedule[(injection + 1) % 3] + injection)
    return x, y


class Draw(NamedTuple):
    """A draw is the randomness of one part of one element."""

    seed: Value
    offset: Value
    part: int
    dtype: DType

    @property
    def precision(self) -> Type:
        return codecs.carrier(self.dtype)

    def words(self, stream: int = 0) -> tuple[Value, Value]:
        """Offsets are below 2**62, which leaves two bits of the counter for the part and the stream."""
        key = self.seed.to(I32), (self.seed >> 32).to(I32)
        return threefry(key, (self.offset.to(I32), (self.offset >> 32).to(I32) | (self.part << 31 | stream << 30)))

    @property
    def bits(self) -> Value:
        """The draw's random bits, as many as the precision has."""
        first, second = self.words()
        return first if self.precision == F32 else (first.to_unsigned(I64) << 32) | second.to_unsigned(I64)


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = ir.fma(total, x, coefficient)
    return total


def _log(x: Value) -> Value:
    """Takes a normal number. This is apart from the `log` operator so that tuning that changes no seed's bytes."""
    places = float_format(x.type).fraction_bits
    exponent = (x.bits - x.lift(math.sqrt(0.5)).attribute).shift_right_signed(places)
    near_one = (x.bits - (exponent << places)).as_float
    ratio = (near_one - 1.0) / (near_one + 1.0)
    series = _horner(ratio * ratio, [2 / (2 * n + 1) for n in range(_TERMS[x.type][0])])
    return ir.fma(exponent.to(I32).to(x.type), math.log(2), ratio * series)


def _sin(x: Value) -> Value:
    """Takes an angle within a quarter turn of 0."""
    return x * _horner(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(_TERMS[x.type][1])])


def normal(draw: Draw) -> Value:
    """Draws one coordinate of Box and Muller's method."""
    first, second = draw.words()
    share = ((first >> 1).to(draw.precision) + 0.5) * 2.0**-31
    share = at_most(share, 1 - float_format(draw.precision).eps / 2)  # so that no value is 0
    angle = (second | 1).to(draw.precision) * (math.pi * 2.0**-32)
    return ir.sqrt(_log(share) * -2.0) * _sin(angle)


def _unit_interval(draw: Draw) -> Value:
    digits = float_format(draw.precision).fraction_bits + 1
    return (draw.bits >> (draw.precision.bits - digits)).to(draw.precision) * 2.0**-digits


def uniform(draw: Draw) -> Value:
    """Draws a value that lies in [0, 1), after rounding to a narrow type too."""
    dtype = draw.dtype
    below_one = 1 - max(dtype.eps / 2, 2.0 ** (1 - dtype.bias) * dtype.eps)
    return at_most(_unit_interval(draw), below_one)


def grid(draw: Draw, shift: Value | None = None) -> Value:
    """Draws a multiple of 2**-5, or 2**-30, within 8 of zero. Dividing by 2**shift rounds at random to the grid."""
    places = 30 if draw.dtype.is_wide else 5
    steps = (draw.bits.shift_right_signed(draw.precision.bits - places - 5) + 1).shift_right_signed(1)
    if shift is not None:
        dither = draw.words()[1] & ((shift.lift(1) << shift) - 1)
        steps = (steps + dither.to(steps.type)).shift_right_signed(shift.to(steps.type))
    return steps.to(draw.precision) * 2.0**-places


def edge(draw: Draw) -> Value:
    """Builds the type's own bits. Half are ordinary numbers from 1/16 to 16; `kind` says what the rest are."""
    dtype, bits = draw.dtype.real, draw.bits
    if dtype.is_storage_only:  # it has so few codes that drawing any of them finds each special one
        return codecs.decode((bits & ((1 << dtype.code_bits) - 1)).to(ir.I16), dtype)
    choices = draw.words(1)[0]
    kind, pick, negative = choices & 15, (choices >> 4) & 7, (choices & 128).differs(0)
    place = ((((choices >> 8) & 0xFFFF) * dtype.fraction_bits) >> 16).to(bits.type)
    least_normal, nan = 1 << dtype.fraction_bits, codecs.quiet_nan(dtype)
    largest = dtype.largest_code
    fraction = bits & (least_normal - 1)
    ordinary = ((pick + (dtype.bias - 4)).to(bits.type) << dtype.fraction_bits) | fraction
    landmarks = (0, 0, 1, least_normal - 1, least_normal, dtype.bias * least_normal, largest - 1, largest)
    landmark = bits.lift(0)
    for number, each in enumerate(landmarks):
        landmark = select(pick.equals(number), each, landmark)
    code = ordinary
    for first_kind, special in (
        (8, ((ordinary >> place) | 1) << place),  # a tie for a type that ends just above `place`
        (10, at_most(bits & ((1 << (dtype.part_bits - 1)) - 1), largest)),
        (12, at_least(fraction >> place, 1)),
        (13, landmark),
        (15, select(pick < 4, bits.lift(nan), largest + dtype.has_infinity)),
    ):
        code = select(kind >= first_kind, special, code)
    magnitude = codecs.decode(code.to(codecs.raw_type(dtype)), dtype)
    return select(negative, -magnitude, magnitude)


_DISTRIBUTIONS: dict[str, Callable[[Draw], Value]] = {"normal": normal, "uniform": uniform, "grid": grid, "edge": edge}
DISTRIBUTIONS = tuple(_DISTRIBUTIONS)


def _off_diagonal(draw: Draw, dist: str, shift: Value) -> Value:
    if dist == "grid":
        return grid(draw, shift)
    factor = ((127 - shift) << 23).as_float.to(draw.precision)
    x = _DISTRIBUTIONS[dist](draw)
    if dist == "edge":
        return select(abs(x) < factor, x, select(abs(x) <= 16.0, x * factor, 0.0))
    # Imaginary parts of one sign would make a Hermitian matrix indefinite.
    return (x - 0.5 if dist == "uniform" and draw.part else x) * factor


def _on_diagonal(draw: Draw, dist: str) -> Value:
    """Draws a real part from 4 to 8, or an imaginary one from -2 to 2."""
    share = (draw.words()[0] >> 25).to(draw.precision) * 2.0**-7 if dist == "grid" else _unit_interval(draw)
    return share * 4.0 + (-2.0 if draw.part else 4.0)


@cache
def dense_element(dtype: DType, dist: str) -> Callable[..., list[Number]]:
    def element(index: Value, seed: Value) -> list[Number]:
        values = [_DISTRIBUTIONS[dist](Draw(seed, index, part, dtype)) for part in range(dtype.parts)]
        if dtype == dtypes.E8M0 and dist != "edge":  # it has neither sign nor zero
            return [at_least(abs(values[0]), dtype.lowest)]
        return [from_parts(*values)]

    return element


@cache
def matrix_element(dtype: DType, dist: str, *, mirrored: bool) -> Callable[..., list[Number]]:
    """`depth` is an element's distance into the drawn triangle. The other one is its conjugate mirror, or zero."""

    def element(index: Value, mirror: Value, depth: Value, seed: Value, shift: Value) -> list[Number]:
        outside = depth < 0
        values = []
        for part in range(dtype.parts):
            draw = Draw(seed, select(outside, mirror, index) if mirrored else index, part, dtype)
            drawn = _off_diagonal(draw, dist, shift)
            other = (-drawn if part else drawn) if mirrored else 0.0
            diagonal = 0.0 if mirrored and part else _on_diagonal(draw, dist)
            values.append(select(depth.equals(0), diagonal, select(outside, other, drawn)))
        return [from_parts(*values)]

    return element
