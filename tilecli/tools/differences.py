"""How far one element is from another, as the kernels of `compare` compute it."""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Literal, NamedTuple

from tilecli.planning.fusion import _exact_f64 as exact_f64
from tilecli.tools.scanning import Tally, Terms, count_of
from tilecli_kernels import arithmetic, codecs, dtypes, ir
from tilecli_kernels.arithmetic import Number, as_complex, from_parts, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import F32, F64, I32, Value, at_least, select

Criterion = Literal["equal", "ulp", "tolerance", "norm"]
# The most ULPs in each of the histogram's bins but the last.
BIN_ENDS = (0, 1, 2, 4, 16, 256, 65536)


class Pairing(NamedTuple):
    criterion: Criterion
    got: DType
    want: DType


class Difference(NamedTuple):
    """Infinities and NaNs that match count as equal. Where they do not, `clashes` is true and the measures are 0."""

    clashes: Value
    fails: Value
    ulps: Value
    error: Value
    wanted: Value
    # What the worst elements are chosen by; 0 for equal ones.
    score: Value
    # Whether a 64-bit integer lost digits on its way to f64.
    too_long: list[Value]


def _floats(x: Number, dtype: DType, precision: ir.Type) -> tuple[Number, list[Value]]:
    if dtype in (dtypes.I64, dtypes.U64):
        value, inexact = exact_f64(parts(x)[0], signed=dtype == dtypes.I64)
        return value, [inexact]
    return from_parts(*(part.to(precision) for part in parts(x))), []


def _unsigned_f64(x: Value) -> Value:
    """Each half is put under the exponent that makes its last bit count 1, as AVX2 has no such conversion."""
    high, low = (((half & 0xFFFFFFFF) | (1075 << 52)).as_float - 2.0**52 for half in (x >> 32, x))
    return high * 2.0**32 + low


def _steps(got: Value, want: Value, dtype: DType) -> Value:
    """How many of the type's values apart they are, after rounding; with both zeros as one value."""
    ranks = []
    for x in (got, want):
        carried = codecs.to_carrier(x, dtype, saturate=x is want)
        code = codecs.encode(carried, dtype).to_unsigned(I32) if dtype.is_narrow else carried.bits
        magnitude = code & ((1 << (dtype.part_bits - 1)) - 1)
        ranks.append(select(code.equals(magnitude), magnitude, -magnitude))
    apart = select(ranks[0] < ranks[1], ranks[1] - ranks[0], ranks[0] - ranks[1])
    if dtype.is_wide:
        return _unsigned_f64(apart)
    return apart.to(F32) if dtype.is_narrow else (apart >> 1).to(F32) * 2.0 + (apart & 1).to(F32)


def _difference(pairing: Pairing, got: Number, want: Number, atol: Value, rtol: Value) -> Difference:
    criterion, dtype = pairing.criterion, pairing.got.real
    precision = F64 if dtype.is_wide or pairing.want.is_wide else F32
    (got, got_too_long), (want, want_too_long) = _floats(got, dtype, precision), _floats(want, pairing.want, precision)
    if criterion == "ulp" and dtype.is_inexact:
        want = from_parts(*(codecs.round_to(part, dtype).to(precision) for part in parts(want)))
    if pairing.got.is_complex or pairing.want.is_complex:
        got, want = as_complex(got), as_complex(want)
    both_nan = parts(arithmetic.is_nan(got))[0] & parts(arithmetic.is_nan(want))[0]
    unmatched, pairs = [], []
    for g, w in zip(parts(got), parts(want), strict=True):
        finite = (abs(g) < math.inf) & (abs(w) < math.inf)
        unmatched.append(~finite & g.differs(w))
        pairs.append((g, w, finite))
    clashes = (unmatched[0] | unmatched[-1]) & ~both_nan
    measured = [
        (select(finite & ~(clashes | both_nan), g, 0.0), select(finite & ~(clashes | both_nan), w, 0.0))
        for g, w, finite in pairs
    ]
    error = parts(arithmetic.magnitude(from_parts(*(g.to(F64) - w.to(F64) for g, w in measured))))[0]
    wanted = parts(arithmetic.magnitude(from_parts(*(w.to(F64) for _, w in measured))))[0]
    ulps = reduce(at_least, (_steps(g, w, dtype) for g, w in measured)) if dtype.is_inexact else error
    if criterion == "tolerance":
        allowed = atol + select(wanted > 0.0, rtol * wanted, 0.0)
        # Against no tolerance at all, any error ranks first, by its size.
        fails, score = error > allowed, ir.at_most(error / at_least(allowed, 2.0**-900), 2.0**1023)
        score = select(error > 0.0, at_least(score, 2.0**-1000), 0.0)
    elif criterion == "norm":
        fails, score = clashes, error
    elif criterion == "ulp":
        fails, score = ulps > atol.to(ulps.type), ulps
    else:  # a wider WANT may differ by less than a ULP
        fails = reduce(Value.__or__, (g.differs(w) for g, w in measured))
        score = select(fails, at_least(ulps, 0.5), 0.0)
    score = select(clashes, math.inf, score)
    return Difference(clashes, fails | clashes, ulps, error, wanted, score, got_too_long + want_too_long)


@cache
def tally(pairing: Pairing) -> Tally:
    """Its scalars are the absolute (or ULP) and relative tolerances, and factors that keep the squares in range."""

    def terms(got: Number, want: Number, atol: Value, rtol: Value, error_scale: Value, wanted_scale: Value) -> Terms:
        found = _difference(pairing, got, want, atol, rtol)
        may_overflow = pairing.got.is_wide or pairing.want.is_wide
        error, wanted = found.error, found.wanted
        scaled = (error * error_scale, wanted * wanted_scale) if may_overflow else (error, wanted)
        return {
            "failures": count_of(found.fails),
            "clashes": count_of(found.clashes),
            **{f"over {end}": count_of(found.ulps > float(end)) for end in BIN_ENDS},
            **{f"too long {index}": count_of(flag) for index, flag in enumerate(found.too_long)},
            "error squares": ("sum", scaled[0] * scaled[0]),
            "wanted squares": ("sum", scaled[1] * scaled[1]),
            "ulps": ("max", found.ulps),
            "error": ("max", error),
            "relative": ("max", select(wanted > 0.0, error / wanted, 0.0)),
            "score": ("max", found.score),
            **({"wanted": ("max", wanted)} if may_overflow else {}),
        }

    return terms


@cache
def ranking(pairing: Pairing) -> Callable[..., list[Number]]:
    """Each element's score, ULPs and error."""

    def measures(got: Number, want: Number, atol: Value, rtol: Value) -> list[Number]:
        found = _difference(pairing, got, want, atol, rtol)
        return [found.score, found.ulps, found.error]

    return measures
