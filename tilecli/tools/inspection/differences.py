"""How far one element is from another, as the kernels of `compare` compute it."""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Literal, NamedTuple

from tilecli.tools.inspection.scanning import Tally, Terms, count_of, peak_of
from tilecli_kernels import arithmetic, codecs, dtypes, ir
from tilecli_kernels.arithmetic import Number, as_complex, exact_f64, from_parts, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import F32, F64, I32, Value, at_least, select

Criterion = Literal["equal", "ulp", "tolerance", "norm"]
# The most ULPs in each of the histogram's bins but the last.
BIN_ENDS = (0, 1, 2, 4, 16, 256, 65536)


class Pairing(NamedTuple):
    criterion: Criterion
    got: DType
    want: DType
    # Of the errors. f32 is twice as fast, and serves where they are far from its limits and from the tolerance.
    precision: ir.Type
    # Whether it takes the time to keep f64 errors and moduli from overflowing.
    is_guarded: bool = False


class Difference(NamedTuple):
    """Infinities and NaNs that match count as equal. Where they do not, `clashes` is true and the measures are 0."""

    clashes: Value
    fails: Value
    ulps: Value
    # In units of `unit`, which is more than 1 only where they or their moduli would overflow.
    gaps: Number
    wanted: Number
    unit: Value
    # What the worst elements are chosen by; 0 for equal ones.
    score: Value
    # Whether a 64-bit integer lost digits on its way to f64.
    too_long: list[Value]

    @property
    def error(self) -> Value:
        return arithmetic.magnitude(self.gaps) * self.unit


def _floats(x: Number, dtype: DType, precision: ir.Type) -> tuple[Number, list[Value]]:
    if dtype in (dtypes.I64, dtypes.U64):
        value, inexact = exact_f64(parts(x)[0], signed=dtype == dtypes.I64)
        return value, [inexact]
    return from_parts(*(part.to(precision) for part in parts(x))), []


def _unsigned_f64(x: Value) -> Value:
    """Each half is put under the exponent that makes its last bit count 1, as AVX2 has no such conversion."""
    high, low = (((half & 0xFFFFFFFF) | (1075 << 52)).as_float - 2.0**52 for half in (x >> 32, x))
    return high * 2.0**32 + low


def _steps(got: Value, want: Value, dtype: DType, precision: ir.Type, *, clamps: bool) -> Value:
    """How many of the type's values apart they are, after rounding; with both zeros as one value."""
    ranks = []
    for x in (got, want):
        carried = codecs.to_carrier(x, dtype, saturate=clamps and x is want)
        code = codecs.encode(carried, dtype).to_unsigned(I32) if dtype.is_narrow else carried.bits
        magnitude = code & ((1 << (dtype.part_bits - 1)) - 1)
        ranks.append(select(code.equals(magnitude), magnitude, -magnitude))
    apart = select(ranks[0] < ranks[1], ranks[1] - ranks[0], ranks[0] - ranks[1])
    if dtype.is_wide:
        return _unsigned_f64(apart)
    return apart.to(F32) if dtype.is_narrow else (apart >> 1).to(precision) * 2.0 + (apart & 1).to(precision)


def _finite_pairs(got: Number, want: Number) -> tuple[Value, list[tuple[Value, Value]]]:
    """Whether an infinity or NaN is unmatched, and the parts with zeros in the place of all that cannot be measured."""
    both_nan = parts(arithmetic.is_nan(got))[0] & parts(arithmetic.is_nan(want))[0]
    pairs = list(zip(parts(got), parts(want), strict=True))
    finite = [(abs(g) < math.inf) & (abs(w) < math.inf) for g, w in pairs]
    clashes = reduce(operator.or_, (~ok & g.differs(w) for ok, (g, w) in zip(finite, pairs, strict=True))) & ~both_nan
    if len(pairs) == 2:
        finite = [ok & ~(clashes | both_nan) for ok in finite]
    return clashes, [(select(ok, g, 0.0), select(ok, w, 0.0)) for ok, (g, w) in zip(finite, pairs, strict=True)]


def _in_range(pairs: list[tuple[Value, Value]], pairing: Pairing) -> tuple[Number, Number, Value]:
    """The gaps, WANT and their unit."""
    pairs = [(g.to(pairing.precision), w.to(pairing.precision)) for g, w in pairs]
    unit = pairs[0][0].lift(1.0)
    if pairing.is_guarded:
        fits = reduce(operator.add, (abs(g - w) + abs(w) for g, w in pairs)) < math.inf
        shrink, unit = select(fits, unit, 0.25), select(fits, unit, 4.0)
        pairs = [(g * shrink, w * shrink) for g, w in pairs]
    return from_parts(*(g - w for g, w in pairs)), from_parts(*(w for _, w in pairs)), unit


def _difference(pairing: Pairing, got: Number, want: Number, atol: Value, rtol: Value) -> Difference:
    criterion, dtype, precision = pairing.criterion, pairing.got.real, pairing.precision
    holder = F64 if dtype.is_wide or pairing.want.is_wide else F32
    (got, got_too_long), (want, want_too_long) = _floats(got, dtype, holder), _floats(want, pairing.want, holder)
    if criterion == "ulp" and dtype.is_inexact and dtype != pairing.want.real:
        want = from_parts(*(codecs.round_to(part, dtype).to(holder) for part in parts(want)))
    if pairing.got.is_complex or pairing.want.is_complex:
        got, want = as_complex(got), as_complex(want)
    clashes, pairs = _finite_pairs(got, want)
    gaps, wanted, unit = _in_range(pairs, pairing)
    error, size = arithmetic.magnitude(gaps), arithmetic.magnitude(wanted)
    ulps = error * unit
    if dtype.is_inexact:
        ulps = reduce(at_least, (_steps(g, w, dtype, precision, clamps=dtype != pairing.want.real) for g, w in pairs))
    if criterion == "tolerance":
        allowed = atol.to(precision) / unit + select(size > 0.0, rtol.to(precision) * size, 0.0)
        # Errors where none is allowed rank first, by their size.
        share = error / (at_least(allowed, 2.0**-900) if precision == F64 else allowed)
        form = arithmetic.float_format(precision)
        fails = error > allowed
        score = select(error > 0.0, ir.at_most(at_least(share, 2.0 ** (1 - form.bias)), form.largest), 0.0)
    elif criterion == "norm":
        fails, score = clashes, error * unit
    elif criterion == "ulp":
        fails, score = ulps > atol.to(ulps.type), ulps
    else:  # a wider WANT may differ by less than a ULP
        fails = error > 0.0
        score = select(fails, at_least(ulps, 0.5), 0.0)
    score = select(clashes, math.inf, score)
    return Difference(clashes, fails | clashes, ulps, gaps, wanted, unit, score, got_too_long + want_too_long)


def _squares(name: str, x: Number, scale: Value) -> Terms:
    scaled = [part * scale if part.type == F64 else part for part in parts(x)]
    return {f"{name} squares": ("sum", reduce(operator.add, (part * part for part in scaled)))}


@cache
def tally(pairing: Pairing) -> Tally:
    """Its scalars are the absolute (or ULP) and relative tolerances, and factors that keep f64 squares in range."""

    def terms(got: Number, want: Number, atol: Value, rtol: Value, error_scale: Value, wanted_scale: Value) -> Terms:
        found = _difference(pairing, got, want, atol, rtol)
        error, size = arithmetic.magnitude(found.gaps), arithmetic.magnitude(found.wanted)
        return {
            "failures": count_of(found.fails),
            "clashes": count_of(found.clashes),
            **{f"over {end}": count_of(found.ulps.to(F32) > float(end)) for end in BIN_ENDS},
            **{f"too long {index}": count_of(flag) for index, flag in enumerate(found.too_long)},
            **_squares("error", found.gaps, error_scale * found.unit.to(F64)),
            **_squares("wanted", found.wanted, wanted_scale * found.unit.to(F64)),
            "ulps": peak_of(found.ulps),
            "error": peak_of(found.error),
            "wanted": peak_of(size * found.unit),
            "relative": peak_of(select(size > 0.0, error / size, 0.0)),
            "score": peak_of(found.score),
        }

    return terms


def agreement(got: Number, want: Number, one: Value) -> Terms:
    """All that there is to know of two chunks of one type, if they turn out to be equal and finite."""
    differs = reduce(operator.or_, (g.differs(w) for g, w in zip(parts(got), parts(want), strict=True)))
    size = reduce(at_least, map(abs, parts(want)))
    return {"wanted": peak_of(select(differs, math.inf, size)), **_squares("wanted", want, one)}


@cache
def ranking(pairing: Pairing) -> Callable[..., list[Number]]:
    """Each element's score, ULPs and error."""

    def measures(got: Number, want: Number, atol: Value, rtol: Value) -> list[Number]:
        found = _difference(pairing, got, want, atol, rtol)
        return [found.score, found.ulps, found.error]

    return measures
