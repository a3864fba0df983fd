"""The Ozaki scheme: f64 and c128 products on Hopper's 8-bit tensor cores, and the constants of their arithmetic."""

import math
import struct
from functools import cache

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.hopper.tma_pipeline import LARGEST_TILE, Pipeline
from tilecli_kernels.matrix.template import Template, braced

# Coprime. Fourteen give a smaller error than summing in f64 does, and over twenty are slower than that.
MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181, 179, 173
COUNTS = range(14, len(MODULI) + 1)
# A longer sum of products of bytes could overflow 32 bits.
LONGEST_SUM = 1 << 16
# Rounding to units costs no more than this, times sqrt(K) eps |a| |b|. The promised bound has 2 in its place.
WORST_ERROR = 1.5

PIPELINE = Pipeline("u8", slices=1, columns=LARGEST_TILE, cluster=2)
# The side of the blocks of the result that may be left to f64.
BLOCK = 64
# What a thread block takes: rows to measure, and rows and columns to split or join.
MEASURED_ROWS, SPLIT_TILE, JOINED_TILE = 16, (32, 128), (8, 128)
# The places in a result at which a product is sampled, and the elements at each.
SAMPLED_PLACES, SAMPLED_NEIGHBOURS = 32, 8
# Writing magnitudes is often skipped, which takes less time with fewer, longer blocks.
MAGNITUDE_STRIPS = 4
# ozaki.cu's `Control`, and the size of its `Line`.
CONTROL, LINE_BYTES = struct.Struct(f"{1 + len(COUNTS)}Q"), 32

# Added to the two words of an integer, they leave no sign.
_LOW_BIAS, _HIGH_BIAS = 1 << 63, 1 << 24
_MOST_DIGIT_BITS = 40


def longest_line(count: int) -> float:
    """Returns the 2-norm, in units, up to which so many moduli determine any two lines' sum of products."""
    return 0.999 * math.sqrt(math.prod(MODULI[:count]) / 2)


def plane_count(working: DType, count: int) -> int:
    return count * (3 if working.is_complex else 1)


def _least_ratio(working: DType) -> float:
    """Returns the least sqrt(K) |a| |b| over the sum of two lines' 1-norms, in units. A part moves up to half one."""
    return math.sqrt(working.parts) / 2 / (WORST_ERROR * math.ulp(1))


def sure_evenness(working: DType) -> float:
    """Returns the least cosine t between a line's magnitudes and a line of ones that needs no extra moduli.

    Two such lines have |a| |b| >= (2 t**2 - 1) times their 2-norms. A 1-norm is t sqrt(K) times a 2-norm, and that is
    over half the longest.
    """
    slope = 2 * _least_ratio(working) / (longest_line(COUNTS[0]) / 2)
    return (slope + math.sqrt(slope**2 + 8)) / 4


def _modulus(value: int) -> str:
    powers = [sum(pow(2, shift + 8 * n, value) << 8 * n for n in range(4)) for shift in (0, 32, 62)]
    reciprocal = -(-(1 << 31) // value) / (1 << 31)  # rounded up, to 24 bits
    bias = -(_LOW_BIAS + (_HIGH_BIAS << 62)) % value
    return braced([braced(f"{word}u" for word in powers), bias, value, f"{reciprocal.hex()}f"])


def _digits(number: int, bits: int) -> list[int]:
    """Cuts a number of up to so many bits into even shares of them, each left in its place."""
    count = -(-bits // _MOST_DIGIT_BITS)
    width = -(-bits // count)
    return [number & ((1 << width) - 1) << width * place for place in range(count)]


def _template(dialect: Dialect, working: DType, **constants: object) -> Template:
    table = braced(map(_modulus, MODULI))
    return Template(dialect, working, LEAST_MODULI=COUNTS[0], MOST_MODULI=COUNTS[-1], MODULUS_TABLE=table, **constants)


_LINE_FILES = "tiles.cu", "hopper/bands.cu", "hopper/ozaki.cu", "hopper/ozaki_lines.cu"


@cache
def sample_source(dialect: Dialect, working: DType, a: Port, b: Port) -> Source:
    """The kernel takes a, b's transpose and a byte for each place, then their two `MATRIX` and the longest line."""
    template = _template(dialect, working, THREADS=256, PLACES=SAMPLED_PLACES, NEIGHBOURS=SAMPLED_NEIGHBOURS)
    template.macros(SURE_EVENNESS=sure_evenness(working), LEAST_RATIO=2 * _least_ratio(working))
    template.reads({"A": a, "B": b})
    return template.completed("ozaki_sample", 256, *_LINE_FILES, "hopper/ozaki_sample.cu")


@cache
def measure_source(dialect: Dialect, working: DType, port: Port) -> Source:
    """The kernel takes the matrix, its rows' `Line` and the workspace, then ozaki_measure.cu's `Arguments`."""
    template = _template(dialect, working, THREADS=512, SURE_EVENNESS=sure_evenness(working))
    template.reads({"A": port})
    return template.completed("ozaki_measure", 512, *_LINE_FILES, "hopper/ozaki_measure.cu")


@cache
def split_source(dialect: Dialect, working: DType, port: Port, count: int) -> Source:
    """The kernel takes the matrix, its rows' `Line`, the planes and the workspace. No moduli means magnitudes."""
    template = _template(dialect, working, THREADS=256, TILE_ROWS=PIPELINE.rows, MODULI=count)
    template.macros(LONGEST_LINE=longest_line(count), STRIPS=1 if count else MAGNITUDE_STRIPS)
    template.macros(LOW_BIAS=f"{_LOW_BIAS:#x}ull", HIGH_BIAS=f"{_HIGH_BIAS:#x}u")
    template.reads({"A": port})
    return template.completed("ozaki_split", 256, "tiles.cu", "hopper/ozaki.cu", "hopper/ozaki_split.cu")


_PRODUCT_FILES = "hopper/bands.cu", "hopper/ozaki.cu", "hopper/ozaki_multiply.cu"


@cache
def estimate_source(dialect: Dialect, working: DType) -> Source:
    """The kernel takes both factors' `Line`, the workspace and the tiles, then ozaki_multiply.cu's `Arguments`."""
    template = _template(dialect, working, ESTIMATING=True, BLOCK=BLOCK, LEAST_RATIO=f"{2 * _least_ratio(working):e}f")
    template.macros(LONGEST_TABLE=braced(f"{longest_line(count):e}f" for count in COUNTS))
    return PIPELINE._replace(factors="e5m2").completed(template, "ozaki_estimate", *_PRODUCT_FILES)


@cache
def multiply_source(dialect: Dialect, working: DType) -> Source:
    """The kernel takes the planes of sums, the workspace and the tiles, then ozaki_multiply.cu's `Arguments`."""
    return PIPELINE.completed(_template(dialect, working, ESTIMATING=False), "ozaki_multiply", *_PRODUCT_FILES)


@cache
def join_source(
    dialect: Dialect, working: DType, count: int, ports: tuple[Port, Port, Port], out: DType, saturate: bool
) -> Source:
    """The kernel takes the planes of sums, both factors' `Line`, a, b, c, out and the workspace, then a `Joining`."""
    product = math.prod(MODULI[:count])

    def long(number: int) -> str:
        return braced([braced(float(digit).hex() for digit in _digits(number, product.bit_length()))])

    weights = braced(long(product // value * pow(product // value, -1, value)) for value in MODULI[:count])
    template = _template(dialect, working, THREADS=256, WIDE=2, MODULI=count, LONGEST_LINE=longest_line(count))
    template.macros(DIGITS=len(_digits(0, product.bit_length())), WEIGHT_TABLE=weights, PRODUCT_OF_MODULI=long(product))
    template.reads(dict(zip("ABC", ports, strict=True)))
    template.writes(out, saturate=saturate, run=2)
    files = "tiles.cu", "hopper/epilogue_f64.cu", "hopper/ozaki.cu", "hopper/ozaki_join.cu"
    return template.completed("ozaki_join", 256, *files)
