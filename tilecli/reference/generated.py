"""What `gen` must give, from the generator's definition and NumPy's own log and sin."""

import numpy as np

from tilecli.operations.generate import Generator
from tilecli.reference import formats, spans
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, exact
from tilecli.reference.workspace import indices
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_NORMAL_EPS = 8


def threefry(seed: int, counter: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 13 rounds, on a 64-bit key and counters, low words first."""
    keys = [seed % 2**32, seed >> 32]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    x, y = counter.astype(np.uint32) + keys[0], (counter >> 32).astype(np.uint32) + keys[1]
    spare = np.empty_like(y)
    for done, turn in enumerate((13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6, 17), 1):
        x += y
        np.right_shift(y, 32 - turn, out=spare)
        y <<= turn
        y |= spare
        y ^= x
        if done % 4 == 0:
            x += keys[done // 4 % 3]
            y += (keys[(done // 4 + 1) % 3] + done // 4) % 2**32
    return x, y


class Draws:
    """One part of the elements at these indices."""

    def __init__(self, seed: int, index: Array, part: int, dtype: DType) -> None:
        self._seed, self._counter, self._dtype = seed, index.astype(np.uint64) + (part << 63), dtype.real
        self._type = formats.float_type(dtype)
        self.first, self.second = threefry(seed, self._counter)

    def _bits(self) -> Array:
        return self.first.astype(np.uint64) << 32 | self.second if self._dtype.is_wide else self.first

    def normal(self) -> Span:
        share = np.minimum(((self.first // 2).astype(self._type) + 0.5) / 2**31, np.nextafter(self._type(1), 0))
        angle = (self.second | 1).view(np.int32) * (np.pi / 2**32)
        values = np.sqrt(-2 * np.log(share, dtype=np.float64)) * np.sin(angle)
        return spans.around(values, abs(values) * (_NORMAL_EPS * np.finfo(self._type).eps), self._type)

    def share(self) -> Array:
        bits, digits = self._bits(), np.finfo(self._type).nmant + 1
        return (bits >> (8 * bits.itemsize - digits)).astype(self._type) / 2.0**digits

    def uniform(self) -> Span:
        return exact(np.minimum(self.share(), 1 - max(self._dtype.eps / 2, formats.least_subnormal(self._dtype))))

    def grid(self, shift: int = 0) -> Span:
        bits, places = self._bits(), 30 if self._dtype.is_wide else 5
        halves = bits.view(f"i{bits.itemsize}") >> (8 * bits.itemsize - places - 5)
        steps = ((halves + 1) // 2 + (self.second % 2**shift).view(np.int32)) >> shift
        return exact(steps.astype(self._type) / 2.0**places)

    def edge(self) -> Span:
        dtype, bits = self._dtype, self._bits().astype(np.uint64)
        if dtype.is_storage_only:
            return exact(formats.decoded((bits % 2**dtype.code_bits).astype(np.uint8), dtype))
        choices = threefry(self._seed, self._counter + (1 << 62))[0].astype(np.uint64)
        kind, pick, place = choices % 16, choices // 16 % 8, choices // 256 % 2**16 * dtype.fraction_bits >> 16
        unit, sign = 2**dtype.fraction_bits, 2 ** (dtype.part_bits - 1)
        largest = sign - unit - 1 if dtype.has_infinity else sign - 2
        ordinary = (pick + (dtype.bias - 4)) * unit + bits % unit
        landmarks = np.array([0, 0, 1, unit - 1, unit, dtype.bias * unit, largest - 1, largest], np.uint64)
        cases = [
            (kind < 8, ordinary),
            (kind < 10, (ordinary >> place | 1) << place),
            (kind < 12, np.minimum(bits % sign, largest)),
            (kind < 13, np.maximum(bits % unit >> place, 1)),
            (kind < 15, landmarks[pick]),
            (pick < 4, np.uint64(sign - 1)),
        ]
        codes = np.select([case for case, _ in cases], [code for _, code in cases], largest + dtype.has_infinity)
        codes = (codes + choices // 128 % 2 * sign).astype(f"u{dtype.size}")
        return exact(formats.decoded(codes.view(formats.stored_as(dtype).numpy_name), dtype))


def _off_diagonal(generator: Generator, draws: Draws, part: int) -> Span:
    if generator.dist == "grid":
        return draws.grid(generator.shift)
    factor = 2.0**-generator.shift
    drawn: Span = getattr(draws, generator.dist)()
    if generator.dist == "edge":
        x = drawn.low
        return exact(np.where(abs(x) < factor, x, np.where(abs(x) <= 16, x * factor, 0)))
    middle = 0.5 if generator.dist == "uniform" and part else 0.0
    return drawn.each_end(lambda end: (end - middle) * factor)


def _part(generator: Generator, dtype: DType, shape: Shape, box: Box, part: int) -> Span:
    strides = c_strides(shape)
    index = indices(box, strides)
    if generator.structure is None:
        drawn: Span = getattr(Draws(generator.seed, index, part, dtype), generator.dist)()
        if dtype == dtypes.E8M0 and generator.dist != "edge":
            return spans.magnitude(drawn).each_end(lambda end: np.maximum(end, dtype.lowest))
        return drawn
    below = indices(box, (*(0 for _ in shape[:-2]), 1, -1))
    mirrored = generator.structure == "spd"
    if mirrored:
        index = np.where(below < 0, indices(box, (*strides[:-2], strides[-1], strides[-2])), index)
    draws = Draws(generator.seed, index, part, dtype)
    drawn = _off_diagonal(generator, draws, part)
    zero = exact(np.zeros(1, drawn.low.dtype))
    other = (spans.corners(np.negative, drawn) if part else drawn) if mirrored else zero
    share = (draws.first >> 25).astype(drawn.low.dtype) / 128 if generator.dist == "grid" else draws.share()
    diagonal = zero if mirrored and part else exact(4 * share + (-2 if part else 4))
    inside = below < 0 if generator.structure == "upper" else below > 0
    return spans.choose(exact(below == 0), diagonal, spans.choose(exact(inside), drawn, other))


def expected(generator: Generator, dtype: DType, shape: Shape, box: Box) -> Number:
    parts = (_part(generator, dtype, shape, box, part) for part in range(dtype.parts))
    return tuple(spans.rounded(part, dtype, saturate=False) for part in parts)
