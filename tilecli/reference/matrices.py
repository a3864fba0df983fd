"""Holds a matrix routine's result, element by element, to the allowances of `estimates`."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilecli.reference import allowances, formats, spans, variants
from tilecli.reference.allowances import Model
from tilecli.reference.arrays import OnHost, best_place
from tilecli.reference.causes import Sample
from tilecli.reference.equations import define
from tilecli.reference.estimates import Estimate, Estimator
from tilecli.reference.factors import Operand
from tilecli.reference.formats import Array
from tilecli.reference.specials import SpecialBlock
from tilecli.reference.verdicts import Terms, Verdict
from tilecli.reference.workspace import Workspace, extents_of, read_stored
from tilecli.runtime.chunks import Box
from tilecli.system.blas_threads import limited_blas
from tilecli.views import View
from tilecli_kernels import dtypes

# An error over this share of its first allowance gets a closer look, so that a pass does not seem a near miss.
_SUSPECT_FROM = 0.5


class _Check:
    """A check gives a verdict its findings on each block of one routine's result."""

    def __init__(self, estimator: Estimator, verdict: Verdict, saturate: bool) -> None:
        self.estimator, self._verdict, self._saturate = estimator, verdict, saturate
        self._given, self._on, self._dtype = estimator.given, estimator.on, estimator.given.result.dtype
        # The blocks that a device leaves to the host.
        self.left_over: list[Box] = []

    def judge(self, box: Box) -> None:
        if not self._judge_plainly(box):
            if self._on.is_device:
                self.left_over.append(box)
            else:
                self.judge_carefully(box)

    def _judge_plainly(self, box: Box) -> bool:
        """Judges a block of finite sums that lie within their type's range. Any other is left, and gives False."""
        given, on, xp = self._given, self._on, self._on.xp
        if self._dtype not in dtypes.FLOATS or self.estimator.model.exact:
            return False
        got = xp.broadcast_to(on.load(given.result[box]), extents_of(box))
        counted: Array | None = None
        if given.side:
            distance = float(given.side) * on.below_diagonal(box)
            if not self._copies_are_right(box, got, distance):
                return False
            if float(distance.max()) < 0:
                return True
            counted = distance >= 0.0
        estimate = self.estimator.estimate(box)
        reach = abs(estimate.centre) + estimate.radius()
        reach = reach if counted is None else xp.where(counted, reach, 0.0)
        is_in_range = bool((reach < self._dtype.largest).all())
        if not is_in_range and given.non_finite is None:
            return False
        if given.non_finite is not None and np.any(given.non_finite):
            sound = ~self.estimator.of_host(given.non_finite, box)
            self._verdict.leave_unjudged(int(on.to_host(xp.broadcast_to(~sound, got.shape)).sum()))
            counted = sound if counted is None else counted & sound
        shares, widening = self._shares(box, estimate, got, counted)
        worst = int(shares.argmax())
        self._verdict.note_share(largest := float(shares.reshape(-1)[worst]))
        if largest > 1:
            self._report(box, got, shares > 1.0, worst, estimate.centre, estimate.radius(widening))
        return True

    def _copies_are_right(self, box: Box, got: Array, distance: Array) -> bool:
        """Tells whether the triangle that is not computed holds the finite values that it should."""
        given, on, xp = self._given, self._on, self._on.xp
        addend = given.addend if given.other == "addend" else None
        source = given.result.transposed if given.other == "mirror" else addend and addend.view
        values: Array = on.load(source[box]) if source else 0.0
        values = values.conj() if source and given.other == "mirror" and given.hermitian else values
        differences = xp.where(distance < 0.0, abs(got - values), 0.0)
        if given.hermitian and self._dtype.is_complex:
            differences = xp.where(distance == 0.0, abs(got.imag), differences)
        return bool((differences == 0.0).all())

    def _shares(self, box: Box, estimate: Estimate, got: Array, counted: Array | None) -> tuple[Array, float]:
        """Returns each element's error as a share of its allowance, and how much a closer look widened those.

        The worst elements get allowances of their own. The widest of these then serves the rest of the block.
        """
        on, xp = self._on, self._on.xp

        def excess(values: Array) -> Array:
            beyond = allowances.excess(values, estimate.centre, self._dtype, xp)
            return beyond if counted is None else xp.where(counted, beyond, 0.0)

        def own_shares(beyond: Array, places: Array) -> tuple[Array, Array]:
            widenings = self.estimator.widening(box, estimate, places)
            values = (xp.broadcast_to(x, beyond.shape).reshape(-1) for x in (beyond, estimate.rounding, slack))
            errors, rounding, others = (on.picked(each, places) for each in values)
            return allowances.shares(errors, widenings * rounding + others), widenings

        slack, beyond = estimate.radius(0.0), excess(got)
        if self._verdict.doubts_zeros:
            of_zeros = excess(xp.zeros(got.shape, got.dtype))
            furthest = np.array([int(allowances.shares(of_zeros, estimate.radius(), xp).argmax())])
            self._verdict.doubts_zeros &= not own_shares(of_zeros, furthest)[0][0] > 1
        shares = allowances.shares(beyond, estimate.radius(), xp)
        if not float(shares.max()) > _SUSPECT_FROM:
            return shares, 1.0
        places = self._suspects(shares)
        own, widenings = own_shares(beyond, places)
        shares = allowances.shares(beyond, estimate.radius(widening := float(widenings.max())), xp)
        flat = shares.reshape(-1)
        flat[xp.asarray(places)] = xp.asarray(own)
        return flat.reshape(shares.shape), widening

    def _suspects(self, shares: Array) -> Array:
        """Returns the flat places of the worst element of some rows: the worst rows, and a spread of others."""
        on, count = self._on, self.estimator.examined_count
        lines = shares.reshape(-1, shares.shape[-1] if math.prod(shares.shape[:-1]) >= count else 1)
        peaks = on.to_host(lines.max(1))
        places = on.to_host(lines.argmax(1)) + lines.shape[1] * np.arange(len(peaks))
        ranked = places[np.argsort(-peaks)[: np.count_nonzero(peaks > _SUSPECT_FROM)]]
        rest = ranked[count // 2 :]
        return np.concatenate([ranked[: count // 2], rest[:: max(-(-2 * len(rest) // count), 1)]])

    def _report(self, box: Box, got: Array, wrong: Array, worst: int, centre: Array, radius: Array) -> None:
        on, xp, dtype = self._on, self._on.xp, self._dtype
        blank = (int((wrong & each).sum()) for each in (got != got, got == 0.0))
        self._verdict.locate(box, on.to_host(wrong), *blank)
        own, middle, reach = (
            on.picked(xp.broadcast_to(each, got.shape).reshape(-1), np.array([worst])) for each in (got, centre, radius)
        )
        index = np.unravel_index(worst, got.shape)
        point = tuple(slice(span.start + int(i), span.start + int(i) + 1) for span, i in zip(box, index, strict=True))
        parts = (middle.real, middle.imag)[: dtype.parts]
        want = tuple(spans.rounded(spans.around(x, reach, np.float64), dtype, saturate=self._saturate) for x in parts)
        self._verdict.describe(point, np.ones((1,) * len(box), bool), formats.encoded(own, dtype), want)

    def judge_carefully(self, box: Box) -> None:
        stored = read_stored(self._given.result[box])
        got, estimate = formats.decoded(stored, self._dtype), self.estimator.estimate(box, "careful")
        block = SpecialBlock(self.estimator, box, estimate, got, self._saturate)
        widening: Array = 1.0
        wide = np.complex128 if self._dtype.is_complex else np.float64
        values = np.broadcast_to(got.astype(wide), extents_of(box))
        plain = estimate._replace(centre=estimate.centre.astype(wide))
        if not self.estimator.model.exact:
            shares, widening = self._shares(box, plain, values, block.ordinary)
            self._verdict.note_share(float(shares.max()))
            # An element that its own, narrower allowance convicts stays wrong.
            widening = np.where(shares > 1, 1.0, widening)
        self._verdict.judge(box, block.expected(estimate.radius(widening)), stored)

    def sample(self, box: Box) -> Sample:
        on, estimate = self._on, self.estimator.estimate(box)
        radius = self.estimator.safe_radius(box, estimate)
        arrays = (on.load(self._given.result[box]), estimate.centre, radius)
        got, centre, radius = (np.broadcast_to(on.to_host(each), extents_of(box)) for each in arrays)
        return Sample(got, centre, radius, partial(variants.suspected, self.estimator, box))


def check_routine(
    workspace: Workspace, routine: Any, operands: list[Operand], result: View, model: Model, terms: Terms
) -> dict[str, Any]:
    """Returns the details of a pass, or raises the verdict's error."""

    def estimator_on(on: OnHost) -> Estimator:
        given = define(on, routine, operands, on.prepared(result), model, terms.saturate)
        if terms.is_foreign and given.other == "mirror":  # another program may compute both triangles
            given = given._replace(side=0)
        rounded_after_use = given.is_solve and result.dtype.real.eps > model.working.eps
        return Estimator(given, model.rounding(*[result.dtype] * (1 + given.is_factor) * rounded_after_use), on)

    with best_place(workspace, [result, *(each.view for each in operands)], routine.flops) as on:
        estimator = estimator_on(on)
        verdict = Verdict(estimator.given.result, result.shape, terms)
        check = _Check(estimator, verdict, terms.saturate)
        estimator.each_block(check.judge)
        if check.left_over:
            on_host = _Check(estimator_on(OnHost(workspace)), verdict, terms.saturate)
            for box in check.left_over:
                on_host.estimator.each_block(on_host.judge, box)
        with limited_blas(1):  # the blocks that remain are too small for threads
            if trace := variants.fingerprinted(estimator):
                verdict.condemn(trace)
            # A solve's exact values rest on its other unknowns, so a fault's imitation would not match them.
            sampler = None if estimator.given.is_solve else check.sample
            limit = model.limit(estimator.terms)
            return verdict.close(sampler, exact=False, limit=limit, error=verdict.share * limit, library=on.xp.__name__)
