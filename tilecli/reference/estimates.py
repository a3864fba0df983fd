"""Turns a routine's definition into each element's exact value and allowance, a block at a time.

The allowance first takes each sum's largest partial sum to be its total, which two matrix products give. Only elements
that miss that are gone through term by term, to see whether cancellation or drift explains them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from tilecli.reference import allowances, formats
from tilecli.reference.allowances import Model, Sums
from tilecli.reference.arrays import OnHost
from tilecli.reference.factors import Definition, Operand
from tilecli.reference.formats import Array
from tilecli.reference.products import BlockSum, Care, carried_into, panels
from tilecli.reference.workspace import extents_of, filling, write
from tilecli.runtime.chunks import Box, box_count
from tilecli.system import forks
from tilecli.system.blas_threads import limited_blas
from tilecli.views import Shape
from tilecli_kernels import dtypes

# A result is shared among the threads in blocks no smaller than this.
_LEAST_SHARE = 1 << 17
# Fewer products than this do not repay waking BLAS's own threads.
_LEAST_THREADED = 1 << 28
# A block's closer look goes through about this many terms, of at least and at most so many elements.
_TERMS_EXAMINED, _FEWEST_EXAMINED, _MOST_EXAMINED = 1 << 18, 8, 64
# An allowance is over twice what real kernels need, so one that is at most this much too small will do.
_MARGIN = 2


class Estimate(NamedTuple):
    """An estimate describes a block of the result, where its terms are finite."""

    centre: Array
    # The allowance for the sum's own roundings, which a closer look may widen, and that for all else.
    rounding: Array
    slack: Array
    sums: BlockSum
    # The magnitude of the divisor, if there is one.
    modulus: Array = 1.0

    def radius(self, widening: Array = 1.0) -> Array:
        return widening * self.rounding + self.slack


def _part_of(values: Array, box: Box) -> Array:
    """Returns a box of a host array that broadcasts to the result."""
    spans = zip(box[len(box) - np.ndim(values) :], np.shape(values), strict=True)
    return np.asarray(values)[tuple(span if extent > 1 else slice(None) for span, extent in spans)]


class Estimator:
    """An estimator works out one definition under one model, in one place."""

    def __init__(self, given: Definition, model: Model, on: OnHost) -> None:
        self.given, self.model, self.on = given, model, on
        self.scalars, self.beta = [self._held(term.scalar) for term in given.terms], self._held(given.beta)
        self.terms = given.k * len(given.terms) * given.result.dtype.parts
        self._area = area = on.area(given.result.dtype)
        if given.result.size > _LEAST_SHARE and not on.is_device:
            area = min(area, max(given.result.size // on.workspace.workers, _LEAST_SHARE))
        self._extents, self.step = self._blocks(area)
        self.examined_count = min(max(_TERMS_EXAMINED // max(self.terms, 1), _FEWEST_EXAMINED), _MOST_EXAMINED)

    def _held(self, scalar: complex) -> complex:
        real, imag = (float(formats.float_type(self.model.working)(part)) for part in (scalar.real, scalar.imag))
        return complex(real, imag) if imag else real

    def _blocks(self, area: int) -> tuple[Shape, int]:
        """The extents of a block of the result, and the step along K, are such that no array exceeds the area."""
        *batch, rows, columns = (max(extent, 1) for extent in self.given.result.shape)
        side = math.isqrt(area)
        step = max(min(self.given.k, area // min(max(rows, columns), side)), 1)
        rows = min(rows, area // max(step, min(columns, side)))
        columns = min(columns, area // max(step, rows))
        return (*filling(tuple(batch), area // max(rows * columns, rows * step, step * columns)), rows, columns), step

    def each_block(self, work: Callable[[Box], None], within: Box | None = None) -> None:
        """Our threads share the blocks. BLAS's threads serve only a lone block of long sums."""
        result, workers = self.given.result, self.on.workspace.workers
        within = within or tuple(slice(0, extent) for extent in result.shape)
        shape = extents_of(within)

        def placed(box: Box) -> None:
            work(tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(within, box, strict=True)))

        threaded = box_count(shape, self._extents) == 1 and result.size * self.given.k >= _LEAST_THREADED
        with limited_blas(workers if threaded else 1), forks.postponed if threaded else nullcontext():
            self.on.each_box(shape, self._extents, placed)

    def of_host(self, values: Array, box: Box) -> Array:
        """Returns a box of a host array that broadcasts to the result, in this estimator's place."""
        return self.on.xp.asarray(np.ascontiguousarray(_part_of(values, box)))

    def addend(self, box: Box) -> Array | None:
        """Returns what is added to a block's products, before beta multiplies it."""
        given, on, xp = self.given, self.on, self.on.xp
        values = on.load(given.addend.view[box]) if given.addend and self.beta != 0 else None
        if values is not None and given.hermitian and values.dtype.kind == "c":
            values = xp.where(on.below_diagonal(box) == 0.0, values.real, values)
        if given.shift:
            shift = xp.where(on.below_diagonal(box) == 0.0, self._held(given.shift), 0.0)
            values = shift if values is None else values + shift
        return values

    def estimate(self, box: Box, care: Care = "plain") -> Estimate:
        given, model, on = self.given, self.model, self.on
        found, slack = BlockSum(box, on, model.power, care), self._other_errors(box)
        for scalar, term in zip(self.scalars, given.terms, strict=True):
            found.add_product(scalar, term, self.step, with_leverage=abs(scalar) != 1 or model.underflow > 0)
        if (addend := self.addend(box)) is not None:
            found.add_values(self.beta, addend)
        if care == "careful" and not (np.isfinite(found.size).all() and np.isfinite(found.leverage).all()):
            return self.estimate(box, "extended")
        # BLAS may scale a factor before it multiplies, and that may underflow too.
        tiny, most = formats.least_subnormal(model.working), max([1.0, *map(abs, self.scalars)])
        slack = slack + tiny * (self.terms + 8) * most + (tiny + model.underflow * most) * found.leverage
        rounding = model.allowance(self.terms, Sums(abs(found.total), found.size), on.xp)
        estimate = Estimate(found.total, rounding, 0.0 if model.exact else slack, found)
        return self._divided(estimate, box, care) if given.divisor else estimate

    def _other_errors(self, box: Box) -> Array:
        """Returns what uncertain operands, and an algorithm that is stable only in norm, add to a block's sums."""
        given, on = self.given, self.on
        slack: Array = 0.0
        for scalar, term in zip(self.scalars, given.terms, strict=True):
            slack = slack + abs(scalar) * carried_into(term, box, self.step, on, self.model.spread)
        if given.addend and given.addend.radius and self.beta != 0:
            slack = slack + abs(self.beta) * on.load(given.addend.radius[box])
        if given.normwise:
            column, row = (self.of_host(each, box) for each in given.normwise)
            slack = slack + self.model.working.eps * column * row
        return slack

    def _divided(self, estimate: Estimate, box: Box, care: Care) -> Estimate:
        """The estimate of an equation's other terms becomes that of its unknown."""
        assert self.given.divisor
        (centre, rounding, slack, found, _), radius = estimate, self.given.divisor.radius
        divisor = self.given.divisor.block(box, self.on)[0]
        modulus = abs(divisor)
        divisor = modulus if self.given.is_factor else divisor
        if care != "plain" and divisor.dtype.kind == "c":
            centre = (centre / divisor.astype(np.clongdouble)).astype(np.result_type(centre, divisor))
        else:
            centre = centre / divisor
        slack = slack + abs(centre) * radius.block(box, self.on)[0] if radius else slack
        underflow = formats.least_subnormal(self.model.working) * (self.terms + 4)
        return Estimate(centre, rounding / modulus, slack / modulus + underflow, found, modulus)

    def _terms_of(self, box: Box, places: Array) -> Iterator[Array]:
        """Gives the terms of the elements at these flat places of a block, on the host, a slice of K at a time.

        The axes are the element, the real sums that make it up, and K.
        """
        on, xp, (*batch, rows, columns) = self.on, self.on.xp, extents_of(box)
        is_complex = self.given.result.dtype.is_complex

        def lines(values: Array, count: int, numbers: Array) -> Array:
            k = values.shape[-1]
            return on.picked(xp.broadcast_to(values, (*batch, count, k)).reshape(-1, k), numbers)

        def real_sums(a: Array, b: Array) -> Array:
            pairs = [(x, y) for x in (a.real, a.imag) for y in (b.real, b.imag)] if is_complex else [(a, b)]
            return np.nan_to_num(np.stack([x * y for x, y in pairs], 1), posinf=0, neginf=0)

        if (addend := self.addend(box)) is not None:
            values = on.picked(xp.broadcast_to(addend, extents_of(box)).reshape(-1, 1), places)
            yield real_sums(values, np.asarray(self.beta))
        in_b = places // (rows * columns) * columns + places % columns
        for scalar, term in zip(self.scalars, self.given.terms, strict=True):
            for left, right in panels(term, box, min(self.step, max(self._area // len(places) // 4, 1))):
                a = lines(term.left.block(left, on)[0], rows, places // columns)
                yield real_sums(scalar * a, lines(term.right.block(right, on)[0].swapaxes(-1, -2), columns, in_b))

    def widening(self, box: Box, estimate: Estimate, places: Array) -> Array:
        """Returns how many times its first allowance each of these elements has, given its partial sums and drift."""
        alpha = abs(self.scalars[0]) if self.scalars and 0 < abs(self.scalars[0]) < math.inf else 1.0
        # A kernel may apply alpha before it sums or after, and the terms' bits decide the drift.
        scales = np.array([1.0] if math.frexp(alpha)[0] == 0.5 else [1.0, 1 / alpha])[:, None, None]
        fits = len(places) * self.terms * 2 <= self._area
        cached = list(self._terms_of(box, places)) if fits else None

        def chunks() -> Iterator[Array]:
            return (scales[..., None] * terms for terms in cached or self._terms_of(box, places))

        if cached == [] or self.model.exact:
            return np.ones(len(places))
        partial, _, drift = allowances.examined(chunks, self.model)
        total, size = (self.on.picked(x.reshape(-1), places) for x in (estimate.sums.total, estimate.sums.size))
        partial, drift = ((each / scales).sum(-1).max(0) for each in (partial, drift))
        own = self.model.allowance(self.terms, Sums(partial, size, drift))
        ratios = own / self.model.allowance(self.terms, Sums(abs(total), size))
        return np.where(np.isfinite(ratios), np.maximum(ratios, 1), 1).astype(np.float64)

    def safe_radius(self, box: Box, estimate: Estimate) -> Array:
        """Returns a block's allowances where no result is there to point out the sums that need a closer look."""
        count = math.prod(extents_of(box))
        places = np.unique((np.arange(self.examined_count) * 0.6180339887498949 % 1 * count).astype(np.int64))
        return estimate.radius(max(float(self.widening(box, estimate, places).max()) / _MARGIN, 1.0))

    def stored(self) -> Operand:
        """Fills the definition's result, a temporary in f64 or c128, with the exact product, and adds its radius."""
        given, on = self.given, self.on
        radii = on.workspace.temporary(dtypes.F64, given.result.shape)

        def fill(box: Box) -> None:
            estimate = self.estimate(box, "plain" if on.is_device else "careful")
            radius = self.safe_radius(box, estimate)
            centre, radius, special = on.to_host(estimate.centre), on.to_host(radius), estimate.sums.special
            # The order of its terms decides what a sum that overflows gives, so it is left open.
            radius = np.where(abs(centre) <= self.model.working.largest, radius, np.inf)
            if not on.is_device and np.any(special != 0):
                centre = np.where(special != 0, special, centre)
                is_vague = given.result.dtype.is_complex or any(x.radius for term in given.terms for x in term[1:])
                radius = np.where(special != 0, np.inf if is_vague else 0, radius)
            if given.side and given.other == "addend":
                computed = given.side * on.to_host(on.below_diagonal(box)) >= 0
                addend = [on.to_host(on.load(view[box])) if view else 0.0 for view in given.addend or (None, None)]
                centre, radius = np.where(computed, centre, addend[0]), np.where(computed, radius, addend[1])
            write(given.result[box], centre)
            write(radii[box], radius)

        self.each_block(fill)
        return Operand(given.result, radii)
