"""A verdict gathers the findings on a result, box by box, and says what is wrong, where and why."""

import math
import threading
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from tilecli.errors import CheckError
from tilecli.reference import causes, formats
from tilecli.reference.causes import Sample, Variant
from tilecli.reference.formats import Array
from tilecli.reference.locating import Locator
from tilecli.reference.spans import Number, Span
from tilecli.reference.workspace import box_around, clipped_boxes, extents_of, filling, indices, read_stored
from tilecli.reports import error_map
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, View, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# What a sum is held to: the allowance for roundings that fall at random, or equality.
Bound = Literal["random", "exact"]

_HINT = "the backend or its device computed wrongly; `tilecli smoke` tests them, and another --backend may serve"
_OVERFLOW_HINT = "if a partial sum or product overflowed, scale the operands down or compute in a wider type"
_UNJUDGED_HINT = "rounding errors could make any value of these operands; a wider type may do"
_ZEROS_HINT = "use inputs whose result stands clear of its rounding errors, such as those of `tilecli gen`"
_MASK_ELEMENTS = 1 << 20
# JSON has no infinity.
_LARGEST_SHARE = 1e300


class Terms(NamedTuple):
    """The terms on which an array is judged."""

    saturate: bool = False
    # Another program's result, which is held to what any right kernel gives rather than to tilecli's own promises.
    is_foreign: bool = False
    subject: str = "the result"
    # Where to save the map of the errors.
    plot: str | None = None

    @property
    def kind(self) -> str:
        return "judge" if self.is_foreign else "check"

    def refusal(self, message: str, hint: str | None, found: dict[str, Any]) -> "VerdictError":
        error = VerdictError(message, hint, f"--{self.kind}")
        error.details = {self.kind: found}
        return error


class VerdictError(CheckError):
    """A result did not pass. `details` go into its record, and `drawing` below the message."""

    details: dict[str, Any]
    drawing: tuple[str, ...] = ()


class _Miss(NamedTuple):
    """A miss is a wrong element. Misses sort with the furthest first, and then by their place in the array."""

    nearness: float
    offset: int
    description: str
    overflowed: bool


def _wrong(got: Array, want: Span, by_bits: bool) -> Array:
    if got.dtype.kind != "f":
        return (got < want.low) | (got > want.high)
    if not by_bits:
        return ~want.admits(got)
    if want.is_exact:
        return formats.bits_of(got) != formats.bits_of(formats.quiet(want.low))
    outside = ~((want.low <= got) & (got <= want.high))
    if not outside.any():
        return outside
    is_quiet_nan = formats.bits_of(got) == formats.bits_of(got.dtype.type(np.nan))
    return outside & ~(is_quiet_nan & (want.nan | np.isnan(want.low)))


def _is_open(want: Span, dtype: DType) -> Array:
    """An element is not judged where its span admits every finite value of the type."""
    if dtype == dtypes.BOOL:
        return want.low != want.high
    return (want.low <= dtype.lowest) & (want.high >= dtype.largest)


class Verdict:
    """Findings may come from several threads. `result` may have axes of extent 1 that `shape` has not."""

    def __init__(self, result: View, shape: Shape, terms: Terms) -> None:
        self._result, self._shape, self._terms = result, shape, terms
        self._lock, self._locator = threading.Lock(), Locator(shape)
        self._unjudged = self._nans = self._zeros = 0
        self._worst: _Miss | None = None
        self._trace: Variant | None = None
        self._exact = True
        # The largest error beyond the result's own rounding, as a share of its allowance.
        self.share = 0.0
        # Whether a result of zeros might pass as well.
        self.doubts_zeros = terms.is_foreign

    @property
    def has_failed(self) -> bool:
        return self._locator.count > 0

    def judge(self, box: Box, want: Number, stored: Array | None = None) -> None:
        """Holds a box of the result to its spans."""
        stored = read_stored(self._result[box]) if stored is None else stored
        stored = np.broadcast_to(stored, extents_of(box) or (1,))
        got = formats.decoded(stored, self._result.dtype)
        pairs = zip(formats.parts_of(got), want, strict=True)
        wrongs = [_wrong(part, span, not self._terms.is_foreign) for part, span in pairs]
        loose = [span for span in want if not span.is_exact]
        is_open = reduce(np.logical_or, (_is_open(span, self._result.dtype) for span in loose), np.False_)
        self.leave_unjudged(int(np.count_nonzero(np.broadcast_to(is_open, stored.shape))) if loose else 0)
        if loose:
            self._exact = False
        if self.doubts_zeros and not all(span.admits(np.zeros(1)).all() for span in want):
            self.doubts_zeros = False
        if any(wrong.any() for wrong in wrongs):
            wrong = np.broadcast_to(wrongs[0] | wrongs[-1], stored.shape)
            self.locate(box, wrong, int(np.isnan(got[wrong]).sum()), int((got[wrong] == 0).sum()))
            self.describe(box, wrong, stored, want)

    def note_share(self, share: float) -> None:
        with self._lock:
            self.share = max(self.share, min(share, _LARGEST_SHARE))

    def leave_unjudged(self, count: int) -> None:
        with self._lock:
            self._unjudged += count

    def locate(self, box: Box, wrong: Array, nans: int, zeros: int) -> None:
        """Takes the mask of a box's wrong elements, and how many of those are NaN and zero."""
        spans = iter(span for span, extent in zip(box, self._result.shape, strict=True) if extent != 1)
        own = tuple(slice(0, 1) if extent == 1 else next(spans) for extent in self._shape)
        self._locator.add(own, wrong.reshape(extents_of(own)))
        with self._lock:
            self._nans, self._zeros = self._nans + nans, self._zeros + zeros

    def condemn(self, trace: Variant) -> None:
        """Notes a fault that the errors show together. If no element is wrong alone, they all count as wrong."""
        self._trace = trace
        for box in () if self.has_failed else clipped_boxes(self._shape, filling(self._shape, _MASK_ELEMENTS)):
            self._locator.add(box, np.True_)

    def describe(self, box: Box, wrong: Array, stored: Array, want: Number) -> None:
        """Remembers the furthest of these wrong elements, if no other is further."""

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
        miss = _Miss(-ulps[at], int(picked(indices(box, c_strides(self._result.shape)))[at]), description, overflowed)
        with self._lock:
            self._worst = min(self._worst or miss, miss)

    def close(self, sample: Callable[[Box], Sample] | None = None, **figures: Any) -> dict[str, Any]:
        """Returns the record's details, or raises `VerdictError`. `sample` gives a box in which to seek the cause."""
        total, terms = math.prod(self._shape), self._terms
        found: dict[str, Any] = {"elements": total, "exact": self._exact, "unjudged": self._unjudged}
        found |= {"share": self.share} if self.share or "limit" in figures else {}
        found |= figures
        if self.has_failed:
            self._fail(found | self._locator.summary(), sample)
        if terms.plot:
            error_map.save(self._locator.summary(), terms.plot)
        found |= {"wrong": 0, "region": None} if terms.is_foreign else {}
        if self._unjudged >= total and (total or terms.is_foreign):
            hint = _UNJUDGED_HINT if total else "give inputs that are not empty"
            raise terms.refusal(f"no element of {terms.subject} could be judged", hint, found)
        if self.doubts_zeros:
            message = "these inputs cannot tell right from wrong: a result of zeros would pass as well"
            raise terms.refusal(message, _ZEROS_HINT, found)
        return found

    def _fail(self, found: dict[str, Any], sample: Callable[[Box], Sample] | None) -> NoReturn:
        terms, count, total = self._terms, found["wrong"], found["elements"]
        fault = (self._worst and self._cause(found, sample)) or self._trace
        found["cause"] = fault and fault.cause
        hint = fault and fault.hint if terms.is_foreign else _HINT
        if self._worst:
            index = ", ".join(str(each) for each in np.unravel_index(self._worst.offset, self._shape or (1,)))
            message = f"{count:,} of {total:,} elements of {terms.subject} {'is' if count == 1 else 'are'} wrong"
            message += f", {error_map.where(found)}" if count > 1 else ""
            message += f"; likely cause: {fault.cause}" if fault else ""
            message += f"; the worst, at [{index}], {self._worst.description}"
            hint = _OVERFLOW_HINT if self._worst.overflowed and not (fault and terms.is_foreign) else hint
        else:
            message = f"{terms.subject} is wrong throughout: the errors are small, but show that {found['cause']}"
        error = terms.refusal(message, hint, found)
        error.drawing = tuple(error_map.lines(found)) if self._worst and count > 1 else ()
        if terms.plot:
            error_map.save(found, terms.plot)
        raise error

    def _cause(self, found: dict[str, Any], sample: Callable[[Box], Sample] | None) -> Variant | None:
        dtype, shape = self._result.dtype, self._result.shape
        if self._nans == found["wrong"]:
            return Variant("NaN, from elements left unwritten or an invalid operation", None)
        # Right values round or underflow to zero too, so stray zeros among others say nothing.
        if self._zeros == found["wrong"] and found["pattern" if self._zeros < found["elements"] // 2 else "wrong"]:
            return Variant("zeros, as of elements left unwritten", None) if self._zeros > 1 else None
        if not sample or not shape:
            return None
        spans = iter(span for span, extent in zip(found["region"], self._shape, strict=True) if extent != 1)
        region = [(0, 1) if extent == 1 else next(spans) for extent in shape]
        assert self._worst
        matrix = [int(i) for i in np.unravel_index(self._worst.offset, shape)[:-2]]
        sides = [stop - start for start, stop in region[-2:]]
        side = causes.SAMPLE_SIDE * (1 if min(sides) >= 8 and len(sides) == 2 else 8)
        box = box_around((*matrix, *(start for start, _ in region[-2:])), tuple(stop for _, stop in region), side)
        inside = tuple(slice(max(span.start, start), span.stop) for span, (start, _) in zip(box, region, strict=True))
        return causes.likely(sample(inside), dtype)
