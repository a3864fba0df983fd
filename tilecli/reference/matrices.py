"""A matrix routine's result is held, element by element, to an error bound around the f64 sums of `products`."""

import cmath
import math
import threading
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from tilecli.reference import formats, spans
from tilecli.reference.factors import Definition, below_diagonal, define, read_wide
from tilecli.reference.formats import Array
from tilecli.reference.products import BlockSum
from tilecli.reference.spans import Number, Span, exact
from tilecli.reference.verdicts import Bound, Verdict
from tilecli.reference.workspace import Workspace, extents_of, filling, read, read_stored
from tilecli.runtime.chunks import Box, box_count
from tilecli.system import forks
from tilecli.system.blas_threads import limited_blas
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_ELEMENTS_IN_A_BLOCK = 1 << 20
# A result is shared among the threads in blocks no smaller than this.
_LEAST_SHARE = 1 << 17
# Fewer products than this do not repay waking BLAS's own threads.
_LEAST_THREADED = 1 << 28
_BYTES_FOR_EACH = 128
# Complex products and split operands pass through values a few times larger than the sum.
_HEADROOM = 4


class _Estimate(NamedTuple):
    """An estimate describes a block of the result, where its terms are finite."""

    centre: Array
    # G, and the error that underflow and earlier roundings may add.
    size: Array
    slack: Array
    # The largest value that some order of the work passes through.
    peak: Array
    # Where nothing can be said.
    unknown: Array


class _Check:
    """A check turns a routine's definition into the span that each element of its result must lie in."""

    def __init__(self, given: Definition, operands: list[View], bound: Bound, saturate: bool) -> None:
        self._given, self._saturate, self._dtype = given, saturate, given.result.dtype
        self._working = dtypes.F64 if any(view.dtype.is_wide for view in (*operands, given.result)) else dtypes.F32
        self._scalars = [self._held(term.scalar) for term in given.terms]
        self._beta = self._held(given.beta)
        self._terms = given.depth * len(given.terms)
        narrow = any(view.dtype.is_narrow for view in operands)
        self.limit = {
            # Each addition may truncate, as tensor cores do; in f64, half of this is the reference's own error.
            "rigorous": (self._terms + 16) * self._dtype.parts,
            "random": max(16, self._terms if narrow else 2 * math.sqrt(self._terms)),
            "exact": 0,
        }[bound]
        self.error = 0.0
        self._lock = threading.Lock()

    def _held(self, scalar: complex) -> complex:
        real, imag = (float(formats.float_type(self._working)(part)) for part in (scalar.real, scalar.imag))
        return complex(real, imag) if imag else real

    def expected(self, box: Box, got: Array, step: int) -> Number:
        given = self._given
        if not given.side:
            return self._computed(box, got, step, np.True_)
        depth = given.side * below_diagonal(box)
        want = copied = self._copied(box)
        if (depth >= 0).any():
            computed = self._computed(box, got, step, depth >= 0)
            want = tuple(spans.choose(exact(depth >= 0), *pair) for pair in zip(computed, copied, strict=True))
        if given.hermitian and self._dtype.is_complex:
            want = want[0], spans.choose(exact(depth == 0), exact(np.zeros(1, want[1].low.dtype)), want[1])
        return want

    def _copied(self, box: Box) -> Number:
        """The triangle that is not computed mirrors the other, or keeps the addend's values."""
        given = self._given
        source = given.result.transposed if given.mirrored else given.addend
        values = read(source[box]) if source else np.zeros(1)
        values = values.conj() if given.mirrored and given.hermitian else values
        parts = (values.real, values.imag)[: self._dtype.parts]
        # Two arrays for the ends, as a conjugated zero may have either sign.
        return tuple(spans.rounded(Span(part, part[...]), self._dtype, saturate=self._saturate) for part in parts)

    def _sum(self, box: Box, step: int, *, extended: bool = False) -> BlockSum:
        given, found = self._given, BlockSum(extents_of(box), extended=extended)
        for scalar, term in zip(self._scalars, given.terms, strict=True):
            found.add_product(scalar, term, box, step, self._working)
        if given.addend and self._beta != 0:
            values = read_wide(given.addend[box])
            found.add_values(
                self._beta, np.where(below_diagonal(box), values, values.real) if given.hermitian else values
            )
        in_range = np.isfinite(found.size).all() and np.isfinite(found.leverage).all()
        return found if in_range or extended else self._sum(box, step, extended=True)

    def _estimate(self, found: BlockSum, box: Box) -> _Estimate:
        given, tiny, touched = self._given, formats.least_subnormal(self._working), found.special != 0
        most = max([1, *map(abs, self._scalars)])
        # BLAS may scale a factor before it multiplies.
        peak = np.maximum(found.peak, most * found.leverage) if most > 1 else found.peak
        unknown = ~np.isfinite(found.size) & ~touched
        if given.hermitian and len(given.terms) == 2:  # it may be only the imaginary part, which is dropped
            unknown = unknown | (touched & (below_diagonal(box) == 0))
        slack = tiny * (self._terms + 4) * self._dtype.parts * most + tiny * found.leverage
        estimate = _Estimate(found.total, found.size, slack, peak, unknown)
        return self._solved(estimate, found, box) if given.is_solve else estimate

    def _solved(self, estimate: _Estimate, found: BlockSum, box: Box) -> _Estimate:
        """The estimate of an equation's other terms becomes that of its unknown."""
        (centre, size, slack, peak, unknown), dtype = estimate, self._dtype
        if dtype.real != self._working:  # the other unknowns were rounded after they were used
            slack = slack + dtype.eps * size / 2 + formats.least_subnormal(dtype) * found.leverage
        if dtype.real != self._working or self._saturate:  # which may be what made them infinite
            unknown = unknown | (found.special != 0)
        size = size + abs(centre)
        if self._given.divisor:
            divisor = self._given.divisor.block(box)[0]
            modulus, numpy_type = abs(divisor), np.result_type(centre, divisor)
            centre = (centre / (divisor.astype(np.clongdouble) if dtype.is_complex else divisor)).astype(numpy_type)
            size, slack = size / modulus, slack / modulus + formats.least_subnormal(self._working) * (self._terms + 4)
            peak = np.where(size > peak, size, peak)
            unknown = unknown | np.isinf(size) | (~np.isfinite(modulus) & dtype.is_complex)
        return _Estimate(centre, size, slack, peak, unknown)

    def _computed(self, box: Box, got: Array, step: int, wanted: Array) -> Number:
        given, dtype, working, found = self._given, self._dtype, self._working, self._sum(box, step)
        centre, size, slack, peak, unknown = self._estimate(found, box)
        touched, overflows = found.special != 0, ~(peak < working.largest / _HEADROOM)
        radius = self.limit * working.eps * size + slack if self.limit else 0.0
        escaped = self._escaped(got)
        self._note_error(got, centre, size, slack, wanted & ~(touched | unknown | escaped))
        if touched.any():
            centre = np.where(touched, np.nan if dtype.is_complex else found.special, centre)
        # Where the order of the operations decides between an infinity and NaN, either will do.
        vague = dtype.is_complex or given.is_solve or not all(map(cmath.isfinite, [*self._scalars, self._beta]))
        vague = vague | (np.isnan(got) & any(scalar != 1 for scalar in self._scalars))
        settled = escaped & touched & vague
        exact_parts = (centre.real, centre.imag)[: dtype.parts]
        fits = (abs(exact_parts[0]) <= dtype.largest) & (abs(exact_parts[-1]) <= dtype.largest)
        # A narrow solve's centre comes from unknowns that were rounded after use, so it is not the exact value.
        must_be_finite = fits & (not given.is_solve or dtype.real == working)
        want, owns = [], formats.parts_of(got)
        for part, own in zip(exact_parts, owns, strict=True):
            span = spans.rounded(spans.around(part, radius, np.float64), dtype, saturate=self._saturate)
            span = span.finite(must_be_finite, dtype.largest)
            span = spans.choose(exact(settled), exact(own), span) if settled.any() else span
            # Where the exact value overflows too, the order of the terms decides which infinity or NaN comes out.
            arbitrary = escaped & overflows & ~(fits | settled)
            want.append(span.opened(unknown | (arbitrary & ~span.admits(own) if arbitrary.any() else arbitrary)))
        return tuple(want)

    def _escaped(self, got: Array) -> Array:
        """An element has escaped its type's range if it is not finite, or was clamped."""
        escaped = ~np.isfinite(got)
        for part in formats.parts_of(got) if self._saturate else ():
            escaped = escaped | (abs(part) == self._dtype.largest)
        return escaped

    def _note_error(self, got: Array, centre: Array, size: Array, slack: Array, counted: Array) -> None:
        if self._dtype.real != self._working:
            slack = slack + sum(formats.spacing(part, self._dtype) for part in formats.parts_of(got)) / 2
        error = float(np.fmax.reduce((abs(got - centre) - slack) / size, None, where=counted & (size > 0), initial=0))
        with self._lock:
            self.error = max(self.error, error / self._working.eps)


def _blocks(given: Definition, area: int) -> tuple[Shape, int]:
    """The extents of a block of the result, and the step along K, are such that no array exceeds `area` elements."""
    *batch, rows, columns = (max(extent, 1) for extent in given.result.shape)
    side = math.isqrt(area)
    step = max(min(given.depth, area // min(max(rows, columns), side)), 1)
    rows = min(rows, area // max(step, min(columns, side)))
    columns = min(columns, area // max(step, rows))
    return (*filling(tuple(batch), area // max(rows * columns, rows * step, step * columns)), rows, columns), step


def check_routine(
    workspace: Workspace,
    routine: object,
    operands: list[View],
    result: View,
    subject: str,
    *,
    saturate: bool,
    bound: Bound,
) -> dict[str, Any]:
    """The details' `error` is the largest beyond the result's rounding, and `limit` the most allowed, in eps * G."""
    given = define(workspace, routine, operands, result, saturate=saturate)
    check, verdict = _Check(given, operands, bound, saturate), Verdict(given.result, result.shape, subject)
    dtype: DType = result.dtype
    area = workspace.elements(_BYTES_FOR_EACH * dtype.parts, _ELEMENTS_IN_A_BLOCK)
    if result.size > _LEAST_SHARE:
        area = min(area, max(result.size // workspace.workers, _LEAST_SHARE))
    extents, step = _blocks(given, area)

    def judge(box: Box) -> None:
        stored = read_stored(given.result[box])
        verdict.judge(box, check.expected(box, formats.decoded(stored, dtype), step), stored)

    # Our threads share the blocks. BLAS's threads serve only a lone block of long sums.
    threaded = box_count(given.result.shape, extents) == 1 and result.size * given.depth >= _LEAST_THREADED
    with limited_blas(workspace.workers if threaded else 1), forks.postponed if threaded else nullcontext():
        workspace.each_box(given.result.shape, extents, judge)
    return verdict.close() | {"error": min(check.error, 1e300), "limit": check.limit}
