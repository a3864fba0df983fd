"""The f64 and c128 product on Hopper's 8-bit tensor cores, and the constants of its modular arithmetic."""

import math
from collections.abc import Iterable
from functools import cache

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.ring import LARGEST_TILE, Ring
from tilecli_kernels.matrix.template import Template

# Coprime. Fourteen give a smaller error than summing in f64 does, and thirteen ten times that.
MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199
PRODUCT = math.prod(MODULI)
# The 2-norm, in units, up to which any two lines' sum of products is told apart by its residues.
LONGEST_LINE = 0.999 * math.sqrt(PRODUCT / 2)
# A longer sum of products of bytes could overflow 32 bits.
DEEPEST = 1 << 16
# Rounding to units costs no more than this, times sqrt(depth) eps |a| |b|. The promised bound has 2 in its place.
WORST_ERROR = 1.5
# Lines less even than this seldom keep that, so they are not worth checking.
LEAST_EVENNESS = 0.3

RING = Ring("u8", planes=1, columns=LARGEST_TILE, cluster=2)
# What a group takes: rows to measure, and rows and columns to split or join.
MEASURED_ROWS, SPLIT_TILE, JOINED_TILE = 16, (32, 128), (8, 128)

# Added to an element in units, it leaves no sign.
_BIAS = 1 << 56
_DIGIT_BITS = 37
# Enough to lose little by rounding a size down, and to leave room in a byte for five times the usual one.
_STEPS = 48


def plane_count(working: DType) -> int:
    """Of residues. A factor has one more, of steps."""
    return len(MODULI) * (3 if working.is_complex else 1)


def _least_ratio(working: DType) -> float:
    """Of sqrt(depth) |a| |b| to the sum of two lines' 1-norms, in units. Each part moves by up to half of one."""
    return math.sqrt(working.parts) / 2 / (WORST_ERROR * math.ulp(1))


def sure_evenness(working: DType) -> float:
    """The least cosine t between a line's sizes and a line of ones that keeps `WORST_ERROR` with any other such line.

    The two have |a| |b| >= (2 t**2 - 1) times their 2-norms. A 1-norm is t sqrt(depth) times a 2-norm, and that is
    over half the longest.
    """
    slope = 2 * _least_ratio(working) / (LONGEST_LINE / 2)
    return (slope + math.sqrt(slope**2 + 8)) / 4


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _modulus(value: int) -> str:
    powers = [sum(pow(256, 4 * word + n, value) << 8 * n for n in range(4)) for word in range(2)]
    reciprocal = -(-(1 << 31) // value) / (1 << 31)  # rounded up, to 24 bits
    return _braced([_braced(f"{word}u" for word in powers), -_BIAS % value, value, f"{reciprocal.hex()}f"])


def _long(number: int) -> str:
    low, high = number % (1 << _DIGIT_BITS), number >> 2 * _DIGIT_BITS << 2 * _DIGIT_BITS
    return _braced([_braced(float(digit).hex() for digit in (low, number - low - high, high))])


def _template(dialect: Dialect, working: DType, **constants: object) -> Template:
    template = Template(dialect, working, MODULI=len(MODULI), MODULUS_TABLE=_braced(map(_modulus, MODULI)))
    template.macros(LONGEST_LINE=LONGEST_LINE, STEPS=_STEPS, **constants)
    return template


@cache
def measure_source(dialect: Dialect, working: DType, port: Port) -> Source:
    """Takes the matrix, its rows' `Line` and the flags that refuse and doubt it, then a `MATRIX` and a count."""
    template = _template(dialect, working, THREADS=512, LEAST_RATIO=_least_ratio(working))
    template.macros(SURE_EVENNESS=sure_evenness(working), LEAST_EVENNESS=LEAST_EVENNESS)
    template.reads({"A": port})
    return template.completed("measure_lines", 512, "tiles.cu", "residues.cu", "residues_measure.cu")


@cache
def split_source(dialect: Dialect, working: DType, port: Port) -> Source:
    """Takes the matrix, its rows' `Line` and the planes, then a `MATRIX` and the bytes of a line and of a plane."""
    template = _template(dialect, working, THREADS=256, TILE_ROWS=RING.rows, BIAS=f"{_BIAS:#x}ull")
    template.reads({"A": port})
    return template.completed("split_residues", 256, "tiles.cu", "residues.cu", "residues_split.cu")


def _product_source(dialect: Dialect, working: DType, name: str, *, checking: bool) -> Source:
    template = _template(dialect, working, COLUMNS=RING.columns, CHECKING=checking)
    return RING.completed(template, name, "ring.cu", "residues.cu", "residues_multiply.cu")


@cache
def check_source(dialect: Dialect, working: DType) -> Source:
    """Takes both factors' `Line`, the flag that refuses them and the tiles, then a `Feed`."""
    return _product_source(dialect, working, "check_sizes", checking=True)


@cache
def multiply_source(dialect: Dialect, working: DType) -> Source:
    """Takes the planes of sums and the tiles, then a `Feed` and the bytes of a row and of a plane."""
    return _product_source(dialect, working, "multiply_residues", checking=False)


@cache
def join_source(
    dialect: Dialect, working: DType, triangular: bool, ports: tuple[Port, Port, Port], out: DType, saturate: bool
) -> Source:
    """Takes the planes of sums, both factors' `Line`, a, b, c and out, then residues_join.cu's `Joining`."""
    weights = _braced(_long(PRODUCT // value * pow(PRODUCT // value, -1, value)) for value in MODULI)
    template = _template(dialect, working, THREADS=256, WIDE=2, WEIGHT_TABLE=weights, PRODUCT_OF_MODULI=_long(PRODUCT))
    template.macros(TRIANGULAR=triangular)
    template.reads(dict(zip("ABC", ports, strict=True)))
    template.writes(out, saturate=saturate, run=2)
    return template.completed("join_residues", 256, "tiles.cu", "doubles_results.cu", "residues.cu", "residues_join.cu")
