"""How far one element is from another, as the kernels of `compare` compute it."""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Literal, NamedTuple

from tilecli.tools.scanning import Tally, Terms, count_of, peak_of
from tilecli_kernels import arithmetic, codecs, dtypes, ir
from tilecli_kernels.arithmetic import Number, from_parts, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import F32, F64, I32, I64, Value, at_least, select

# A "rounded norm" is that of the distances from WANT rounded to GOT's type.
Criterion = Literal["equal", "ulp", "tolerance", "norm", "rounded norm"]
# The most ULPs in each of the histogram's bins but the last.
BIN_ENDS = (0, 1, 2, 4, 16, 256, 65536)
# The quantities whose Frobenius norms a tally sums: GOT - WANT, WANT, and GOT - WANT rounded to GOT's type.
NORMS = ("error", "wanted", "rounded error")


class Variant(NamedTuple):
    """A comparison's kernel is compiled once for each variant."""

    criterion: Criterion
    got: DType
    want: DType
    # Whether a finite WANT matches the infinity or NaN to which it overflows in GOT's type.
    allows_overflow: bool
    # The type of the errors. f32 is twice as fast, and serves where they are far from its limits and the tolerance.
    precision: ir.Type
    # Whether the kernel takes the time to keep f64 errors and moduli from overflowing.
    is_guarded: bool = False
    has_histogram: bool = True


class Difference(NamedTuple):
    """How two elements differ. Only `fails` and `score` depend on the criterion."""

    # Whether an infinity or NaN is unmatched. The measures of any infinity or NaN are 0.
    mismatch: Value
    fails: Value
    # The distance from WANT rounded to GOT's type; infinite if WANT overflows that type.
    ulps: Value
    # Each of `NORMS`, in units of `unit`, which is more than 1 only where they or their moduli would overflow.
    gaps: Number
    wanted: Number
    rounded_gaps: Number
    unit: Value
    # The worst elements are those with the highest score; equal ones have 0.
    score: Value

    @property
    def error(self) -> Value:
        return arithmetic.magnitude(self.gaps) * self.unit


class _Exact(NamedTuple):
    """One part of an element is exactly `head` plus `tail`. Only a 64-bit integer needs the tail."""

    head: Value
    tail: Value | None = None


class _Pair(NamedTuple):
    """The same part of GOT and of WANT."""

    got: Value
    want: Value
    # WANT rounded to GOT's type, if that is a floating-point one.
    rounded: Value


def _exact_parts(x: Number, dtype: DType, holder: ir.Type, count: int) -> list[_Exact]:
    """A real element gets an imaginary part of zero if `count` is 2."""
    if dtype in (dtypes.I64, dtypes.U64):
        (integer,) = parts(x)
        high = (integer.shift_right_signed(32) if dtype == dtypes.I64 else integer >> 32).to(F64) * 2.0**32
        low = (integer & 0xFFFFFFFF).to(F64)
        found = [_Exact(high + low, low - ((high + low) - high))]
    else:
        found = [_Exact(part.to(holder)) for part in parts(x)]
    return [*found, _Exact(ir.constant(0, holder))][:count]


def _rounded(x: _Exact, dtype: DType) -> Value:
    """The value is rounded once. An integer is first rounded to odd, as its nearest f64 may be a tie for the type."""
    value = x.head
    if x.tail is not None and not dtype.is_wide:
        toward_zero = x.head.bits - (x.head * x.tail < 0.0).to(I64)
        value = (toward_zero | x.tail.differs(0.0).to(I64)).as_float
    return codecs.round_to(value, dtype).to(x.head.type)


def _is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def _unsigned_f64(x: Value) -> Value:
    """Each half is put under the exponent that makes its last bit count 1, as AVX2 has no such conversion."""
    high, low = (((half & 0xFFFFFFFF) | (1075 << 52)).as_float - 2.0**52 for half in (x >> 32, x))
    return high * 2.0**32 + low


def _ulps_apart(got: Value, want: Value, dtype: DType, precision: ir.Type) -> Value:
    """Both are finite values of the type. The two zeros count as one value."""
    ranks = []
    for x in (got, want):
        carried = x.to(codecs.carrier(dtype))
        code = codecs.encode(carried, dtype).to_unsigned(I32) if dtype.is_narrow else carried.bits
        magnitude = code & ((1 << (dtype.exponent_bits + dtype.fraction_bits)) - 1)
        ranks.append(select(code.equals(magnitude), magnitude, -magnitude))
    apart = select(ranks[0] < ranks[1], ranks[1] - ranks[0], ranks[0] - ranks[1])
    if dtype.is_wide:
        return _unsigned_f64(apart)
    return apart.to(F32) if dtype.is_narrow else (apart >> 1).to(precision) * 2.0 + (apart & 1).to(precision)


def _measurable(pairs: list[_Pair]) -> tuple[Value, list[Value]]:
    """The results say whether an infinity or NaN is unmatched, and for each part whether it can be measured."""
    both_nan = (pairs[0].got.is_nan | pairs[-1].got.is_nan) & (pairs[0].want.is_nan | pairs[-1].want.is_nan)
    finite = [_is_finite(pair.got) & _is_finite(pair.want) for pair in pairs]
    unmatched = (~ok & pair.got.differs(pair.want) for ok, pair in zip(finite, pairs, strict=True))
    mismatch = reduce(operator.or_, unmatched) & ~both_nan
    return mismatch, [ok & ~(mismatch | both_nan) for ok in finite] if len(pairs) == 2 else finite


def _in_range(pairs: list[_Pair], variant: Variant) -> tuple[list[_Pair], Value]:
    """The pairs are converted to the errors' precision, in a unit that keeps their differences finite."""
    pairs = [_Pair(*(value.to(variant.precision) for value in pair)) for pair in pairs]
    unit = pairs[0].got.lift(1.0)
    if variant.is_guarded:
        fits = reduce(operator.add, (abs(got - want) + abs(want) for got, want, _ in pairs)) < math.inf
        shrink, unit = select(fits, unit, 0.25), select(fits, unit, 4.0)
        pairs = [_Pair(*(value * shrink for value in pair)) for pair in pairs]
    return pairs, unit


def _difference(variant: Variant, got: Number, want: Number, atol: Value, rtol: Value) -> Difference:
    dtype, count = variant.got.real, max(variant.got.parts, variant.want.parts)
    holder = F64 if dtype.is_wide or variant.want.is_wide else F32
    gots, wants = _exact_parts(got, dtype, holder, count), _exact_parts(want, variant.want, holder, count)
    rounds = dtype.is_inexact and dtype != variant.want.real
    pairs = [_Pair(g.head, w.head, _rounded(w, dtype) if rounds else w.head) for g, w in zip(gots, wants, strict=True)]
    if variant.allows_overflow and rounds:
        pairs = [_Pair(g, select(_is_finite(g) | _is_finite(r), w, r), r) for g, w, r in pairs]
    mismatch, measurable = _measurable(pairs)
    pairs = [_Pair(*(select(ok, value, 0.0) for value in pair)) for ok, pair in zip(measurable, pairs, strict=True)]

    scaled, unit = _in_range(pairs, variant)
    gaps = [pair.got - pair.want for pair in scaled]
    if gots[0].tail is not None or wants[0].tail is not None:
        got_tail, want_tail = (unit.lift(0.0 if side.tail is None else side.tail) for side in (gots[0], wants[0]))
        gaps[0] = gaps[0] + select(measurable[0], (got_tail - want_tail) / unit, 0.0)
    rounded_gaps = [g - select(_is_finite(r), r, w) for g, w, r in scaled]

    ulps = arithmetic.magnitude(from_parts(*gaps)) * unit
    if dtype.is_inexact:
        apart = [_ulps_apart(pair.got, pair.rounded, dtype, variant.precision) for pair in pairs]
        if rounds:
            apart = [select(_is_finite(pair.rounded), each, math.inf) for each, pair in zip(apart, pairs, strict=True)]
        ulps = reduce(at_least, apart)
    wanted = from_parts(*(pair.want for pair in scaled))
    measures = Difference(mismatch, mismatch, ulps, from_parts(*gaps), wanted, from_parts(*rounded_gaps), unit, ulps)
    fails, score = _judged(variant, measures, atol, rtol)
    return measures._replace(fails=fails | mismatch, score=select(mismatch, math.inf, score))


def _judged(variant: Variant, found: Difference, atol: Value, rtol: Value) -> tuple[Value, Value]:
    """The results are whether a finite element fails the criterion, and its score."""
    precision, error = variant.precision, arithmetic.magnitude(found.gaps)
    if variant.criterion == "tolerance":
        size = arithmetic.magnitude(found.wanted)
        allowed = atol.to(precision) / found.unit + select(size > 0.0, rtol.to(precision) * size, 0.0)
        # Errors where none is allowed rank first, by their size.
        share = error / (at_least(allowed, 2.0**-900) if precision == F64 else allowed)
        form = arithmetic.float_format(precision)
        score = ir.at_most(at_least(share, 2.0 ** (1 - form.bias)), form.largest)
        return error > allowed, select(error > 0.0, score, 0.0)
    if variant.criterion == "norm":
        return found.mismatch, found.error
    if variant.criterion == "rounded norm":
        return found.mismatch, arithmetic.magnitude(found.rounded_gaps) * found.unit
    if variant.criterion == "ulp":
        return found.ulps > atol.to(found.ulps.type), found.ulps
    return error > 0.0, select(error > 0.0, at_least(found.ulps, 0.5), 0.0)  # a wider WANT may differ by under a ULP


def _squares(name: str, x: Number, scale: Value) -> Terms:
    scaled = [part * scale if part.type == F64 else part for part in parts(x)]
    return {f"{name} squares": ("sum", reduce(operator.add, (part * part for part in scaled)))}


@cache
def tally(variant: Variant) -> Tally:
    """The tally's scalars are the absolute (or ULP) and relative tolerances, then a scale for each of `NORMS`."""

    def terms(got: Number, want: Number, atol: Value, rtol: Value, *scales: Value) -> Terms:
        found = _difference(variant, got, want, atol, rtol)
        error, size = arithmetic.magnitude(found.gaps), arithmetic.magnitude(found.wanted)
        totals = {
            "failures": count_of(found.fails),
            "mismatches": count_of(found.mismatch),
            **{f"over {end}": count_of(found.ulps.to(F32) > float(end)) for end in BIN_ENDS if variant.has_histogram},
            "ulps": peak_of(found.ulps),
            "relative": peak_of(select(size > 0.0, error / size, 0.0)),
            "score": peak_of(found.score),
        }
        normed = [found.gaps, found.wanted, *[found.rounded_gaps] * (variant.criterion == "rounded norm")]
        for name, values, scale in zip(NORMS, normed, scales, strict=False):
            totals[name] = peak_of(arithmetic.magnitude(values) * found.unit)
            totals |= _squares(name, values, scale * found.unit.to(F64))
        return totals

    return terms


def agreement(got: Number, want: Number, one: Value) -> Terms:
    """This quick tally serves chunks of one type that are equal and finite. For others, "wanted" is not finite."""
    differs = reduce(operator.or_, (g.differs(w) for g, w in zip(parts(got), parts(want), strict=True)))
    size = reduce(at_least, map(abs, parts(want)))
    return {"wanted": peak_of(select(differs, math.inf, size)), **_squares("wanted", want, one)}


@cache
def ranking(variant: Variant) -> Callable[..., list[Number]]:
    """The function gives each element's score, ULPs and error."""

    def measures(got: Number, want: Number, atol: Value, rtol: Value) -> list[Number]:
        found = _difference(variant, got, want, atol, rtol)
        return [found.score, found.ulps, found.error]

    return measures


@cache
def verdicts(variant: Variant) -> Callable[..., list[Value]]:
    """The function tells whether an element fails."""

    def fails(got: Number, want: Number, atol: Value, rtol: Value) -> list[Value]:
        return [_difference(variant, got, want, atol, rtol).fails]

    return fails
