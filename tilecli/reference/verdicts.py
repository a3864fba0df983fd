"""A verdict holds a result to the reference's spans, box by box, and remembers the worst element."""

import math
import threading
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from tilecli.errors import CheckError
from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span
from tilecli.reference.workspace import indices, read_stored
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, View, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# What a sum is held to: the bound that no right answer exceeds, the one for random data, or equality.
Bound = Literal["rigorous", "random", "exact"]

_HINT = "the backend or its device computed wrongly; `tilecli smoke` tests them, and another --backend may serve"
_OVERFLOW_HINT = (
    "if a partial sum or product overflowed, scale the operands down or compute in a wider type; "
    "if not, `tilecli smoke` tests the backend"
)
_UNJUDGED_HINT = "rounding errors could make any value of these operands; a wider type may do, or leave out --check"


class _Miss(NamedTuple):
    """A miss is a wrong element. Misses sort with the furthest first, and then by their place in the array."""

    nearness: float
    offset: int
    description: str
    hint: str


def _wrong(got: Array, want: Span) -> Array:
    if got.dtype == bool:
        return (got < want.low) | (got > want.high)
    if want.is_exact:
        return formats.bits_of(got) != formats.bits_of(formats.quiet(want.low))
    outside = ~((want.low <= got) & (got <= want.high))
    if not outside.any():
        return outside
    is_quiet_nan = formats.bits_of(got) == formats.bits_of(got.dtype.type(np.nan))
    return outside & ~(is_quiet_nan & (want.nan | np.isnan(want.low)))


def _is_open(want: Span, dtype: DType) -> Array:
    """An element is not judged where its span admits every finite value of the type."""
    if not dtype.is_inexact:
        return want.low != want.high if dtype == dtypes.BOOL else want.is_unbounded
    return (want.low <= -dtype.largest) & (want.high >= dtype.largest)


class Verdict:
    """`judge` may be called from several threads. `result` may have axes of extent 1 that `shape` has not."""

    def __init__(self, result: View, shape: Shape, subject: str = "the result") -> None:
        self._result, self._shape, self._subject = result, shape, subject
        self._lock = threading.Lock()
        self._misses = self._unjudged = 0
        self._worst: _Miss | None = None
        self._exact = True

    def judge(self, box: Box, want: Number, stored: Array | None = None) -> None:
        stored = read_stored(self._result[box]) if stored is None else stored
        stored = np.atleast_1d(stored)
        got = formats.parts_of(formats.decoded(stored, self._result.dtype))
        wrongs = [_wrong(part, span) for part, span in zip(got, want, strict=True)]
        loose = [span for span in want if not span.is_exact]
        is_open = reduce(np.logical_or, (_is_open(span, self._result.dtype) for span in loose), np.False_)
        unjudged = np.count_nonzero(np.broadcast_to(is_open, stored.shape)) if loose else 0
        misses, worst = 0, None
        if any(wrong.any() for wrong in wrongs):
            wrong = np.broadcast_to(wrongs[0] | wrongs[-1], stored.shape)
            misses, worst = int(np.count_nonzero(wrong)), self._furthest(box, wrong, stored, want)
        with self._lock:
            self._exact &= not loose
            self._unjudged += int(unjudged)
            self._misses += misses
            self._worst = min(filter(None, (self._worst, worst)), default=None)

    def _furthest(self, box: Box, wrong: Array, stored: Array, want: Number) -> _Miss:
        def picked(values: Array) -> Array:
            return np.broadcast_to(values, wrong.shape)[wrong]

        dtype, stored = self._result.dtype, picked(stored)
        got = formats.decoded(stored, dtype)
        lows, highs = [picked(span.low) for span in want], [picked(span.high) for span in want]
        ulps = np.zeros(got.shape)
        for part, low, high in zip(formats.parts_of(got), lows, highs, strict=True) if dtype.is_inexact else ():
            nearest = np.clip(part, low, high)
            agrees = (part == nearest) | (np.isnan(part) & np.isnan(low))
            distance = abs(part.astype(np.float64) - nearest) / formats.spacing(nearest, dtype)
            ulps = np.maximum(ulps, np.where(agrees, 0, np.where(np.isnan(distance), np.inf, distance)))
        at = int(ulps.argmax())
        low, high = (formats.joined(ends)[at] for ends in (lows, highs))
        expected = f"from {formats.shown(low, dtype)} to {formats.shown(high, dtype)}"
        if formats.shown(low, dtype) == formats.shown(high, dtype):
            bits = formats.shown_bits(formats.encoded(formats.quiet(np.array([low])), dtype)[0])
            expected = f"{formats.shown(low, dtype)} ({bits})"
        description = f"is {formats.shown(got[at], dtype)} ({formats.shown_bits(stored[at])}), and should be {expected}"
        description += f": {ulps[at]:.3g} ULP away" if 0 < ulps[at] < math.inf else ""
        parts = zip(formats.parts_of(got), lows, highs, strict=True) if dtype.is_inexact else ()
        overflowed = any(
            not abs(part[at]) < dtype.largest and np.isfinite([least[at], most[at]]).all()
            for part, least, most in parts
        )
        hint = _OVERFLOW_HINT if overflowed else _HINT
        return _Miss(-ulps[at], int(picked(indices(box, c_strides(self._result.shape)))[at]), description, hint)

    def close(self) -> dict[str, Any]:
        """The record's details are returned, unless an element is wrong or none was judged: that is a `CheckError`."""
        total = math.prod(self._shape)
        if self._worst:
            index = ", ".join(str(each) for each in np.unravel_index(self._worst.offset, self._shape or (1,)))
            count = f"{self._misses:,} of {total:,} elements of {self._subject} {'is' if self._misses == 1 else 'are'}"
            message = f"{count} wrong; the worst, at [{index}], {self._worst.description}"
            raise CheckError(message, self._worst.hint, "--check")
        if total and self._unjudged >= total:
            raise CheckError(f"no element of {self._subject} could be judged", _UNJUDGED_HINT, "--check")
        return {"elements": total, "exact": self._exact, "unjudged": self._unjudged}
