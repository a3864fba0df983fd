"""The spans of a block of a matrix result that meets infinities, NaNs or the ends of its type's range, on the host."""

import cmath
import math

import numpy as np

from tilecli.reference import formats, spans
from tilecli.reference.estimates import Estimate, Estimator
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, exact
from tilecli.reference.workspace import read
from tilecli.runtime.chunks import Box

# Complex products and split operands pass through values a few times larger than the sum.
_HEADROOM = 4


class SpecialBlock:
    """`estimate` is a careful one, and `got` the block's decoded result."""

    def __init__(self, estimator: Estimator, box: Box, estimate: Estimate, got: Array, saturate: bool) -> None:
        self._estimator, self._box, self._estimate, self._got, self._saturate = estimator, box, estimate, got, saturate
        given, self._dtype = estimator.given, estimator.given.result.dtype
        self._depth = (given.side or 1) * estimator.on.below_diagonal(box)
        self._touched = np.asarray(estimate.sums.special != 0)
        # Where nothing can be said.
        self._unknown = ~np.isfinite(estimate.sums.size + estimate.slack * estimate.modulus) & ~self._touched
        if given.hermitian and len(given.terms) == 2:  # it may be only the imaginary part, which is dropped
            self._unknown |= self._touched & (self._depth == 0)
        # A narrow solve's unknowns were rounded after they were used, which may be what made them infinite.
        self._is_rounded_solve = given.is_solve and self._dtype.real != estimator.model.working
        if self._is_rounded_solve or (given.is_solve and saturate):
            self._unknown |= self._touched
        if given.divisor:
            self._unknown |= np.isinf(estimate.rounding) | (~np.isfinite(estimate.modulus) & self._dtype.is_complex)
        # An element has escaped its type's range if it is not finite, or was clamped.
        self._escaped = ~np.isfinite(got)
        for part in formats.parts_of(got) if saturate or not self._dtype.has_nan else ():
            self._escaped = self._escaped | (part >= self._dtype.largest) | (part <= self._dtype.lowest)

    @property
    def ordinary(self) -> Array:
        """The elements that are plain finite sums."""
        computed = (self._depth >= 0) | (not self._estimator.given.side)
        return computed & ~(self._touched | self._unknown | self._escaped) & np.isfinite(self._estimate.centre)

    def expected(self, radius: Array) -> Number:
        given, want = self._estimator.given, self._computed(radius)
        if not given.side:
            return want
        pairs = zip(want, self._copied(), strict=True)
        want = tuple(spans.choose(exact(self._depth >= 0), *pair) for pair in pairs)
        if given.hermitian and self._dtype.is_complex:
            want = want[0], spans.choose(exact(self._depth == 0), exact(np.zeros(1, want[1].low.dtype)), want[1])
        return want

    def _copied(self) -> Number:
        """The triangle that is not computed mirrors the other, keeps the addend's values, or is zero."""
        given, box = self._estimator.given, self._box
        addend = given.addend if given.other == "addend" else None
        source = given.result.transposed if given.other == "mirror" else addend and addend.view
        values = read(source[box]) if source else np.zeros(1)
        values = values.conj() if given.other == "mirror" and given.hermitian else values
        radius = read(addend.radius[box]) if addend and addend.radius else 0.0
        # Two arrays for the ends, as a conjugated zero may have either sign.
        ends = [Span(part - radius, part + radius) for part in (values.real, values.imag)[: self._dtype.parts]]
        return tuple(spans.rounded(span, self._dtype, saturate=self._saturate) for span in ends)

    def _overflows(self) -> Array:
        """Returns where some order of the work passes through a value beyond the working precision's range."""
        estimator, sums = self._estimator, self._estimate.sums
        factors = [abs(scalar) for scalar in (1, *estimator.scalars) if scalar]
        peak = sums.size * math.sqrt(estimator.terms + 1) ** (estimator.model.power - 1) / min(factors)
        if max(factors) > 1:  # BLAS may scale a factor before it multiplies
            peak = np.maximum(peak, max(factors) * sums.leverage)
        return ~(np.fmax(peak, peak / self._estimate.modulus) < estimator.model.working.largest / _HEADROOM)

    def _computed(self, radius: Array) -> Number:
        estimator, dtype, got, centre = self._estimator, self._dtype, self._got, self._estimate.centre
        if self._touched.any():
            special = self._estimate.sums.special
            centre = np.where(self._touched, np.nan if dtype.is_complex else special, centre)
        # Where the order of the operations decides between an infinity and NaN, either will do.
        scalars = estimator.scalars
        vague = dtype.is_complex or estimator.given.is_solve or not all(map(cmath.isfinite, [*scalars, estimator.beta]))
        vague = vague | (np.isnan(got) & any(scalar != 1 for scalar in scalars))
        settled = self._escaped & self._touched & vague
        exact_parts = (centre.real, centre.imag)[: dtype.parts]
        fits = (abs(exact_parts[0]) <= dtype.largest) & (abs(exact_parts[-1]) <= dtype.largest)
        # Where the exact value overflows too, the order of the terms decides which infinity or NaN comes out.
        arbitrary = self._escaped & self._overflows() & ~(fits | settled)
        want = []
        for part, own in zip(exact_parts, formats.parts_of(got), strict=True):
            span = spans.rounded(spans.around(part, radius, np.float64), dtype, saturate=self._saturate)
            span = span.finite(fits & (not self._is_rounded_solve), dtype.largest)
            span = spans.choose(exact(settled), exact(own), span) if settled.any() else span
            want.append(span.opened(self._unknown | (arbitrary & ~span.admits(own) if arbitrary.any() else arbitrary)))
        return tuple(want)
