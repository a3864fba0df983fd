"""One pass over two arrays gathers the counts, the norms and the worst elements that `compare` reports."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

from tilecli.tools.compare import differences
from tilecli.tools.compare.differences import BIN_ENDS, NORMS, Criterion, Variant
from tilecli.tools.scanning import Chunk, Scanner
from tilecli.views import View
from tilecli_kernels import dtypes, ir

WORST_SHOWN = 5
# Below this share of its tolerance, f32's rounding cannot have hidden an element's failure.
_SURELY_WITHIN = 1 - 2.0**-18
_COUNTS = ("failures", "mismatches", "over")


class Rule(NamedTuple):
    """A rule says what passes. Under the criterion "ulp", `atol` is the number of ULPs."""

    criterion: Criterion
    description: str
    atol: float = 0.0
    rtol: float = 0.0
    # The most that the relative Frobenius error may be.
    norm: float = math.inf
    allows_overflow: bool = False


class _Element(NamedTuple):
    """Elements sort with the worst first, and then by their place in the array."""

    rank: float
    offset: int
    details: dict[str, Any]


def _is_squarable(largest: float, precision: ir.Type) -> bool:
    reach = 2.0 ** (480 if precision == ir.F64 else 40)
    return largest == 0 or 1 / reach < largest < reach


def _is_trustworthy(found: dict[str, float], variant: Variant) -> bool:
    """Totals are not, if their precision may have over- or underflowed, or have hidden an element's failure."""
    for name in NORMS:
        if not _is_squarable(found.get(name, 0.0), variant.precision):
            return False
    may_fail = variant.criterion == "tolerance" and found["score"] > _SURELY_WITHIN
    return variant.precision == ir.F64 or not (may_fail or found["relative"] == math.inf)


class Comparison:
    """A comparison accumulates the figures of each chunk that `add` is given, from any thread."""

    def __init__(self, scanner: Scanner, rule: Rule, got: View, want: View, *, is_detailed: bool = True) -> None:
        """Unless it `is_detailed`, it finds neither the worst elements nor the histogram."""
        self._is_detailed = is_detailed
        self._scanner, self._rule, self._shape, self._lock = scanner, rule, got.shape, threading.Lock()
        # f32 would round a larger count of ULPs, and might overflow on a larger tolerance.
        is_wide = got.dtype.is_wide or want.dtype.is_wide or max(rule.atol, rule.rtol) >= 1 << 24
        self._variant = Variant(
            rule.criterion,
            got.dtype,
            want.dtype,
            rule.allows_overflow,
            ir.F64 if is_wide else ir.F32,
            has_histogram=is_detailed,
        )
        self._is_one_type = self._seems_equal = got.dtype == want.dtype and got.dtype.is_inexact
        self.counts, self.greatest = Counter[str](), dict.fromkeys(("ulps", "error", "relative"), 0.0)
        self._squares = dict.fromkeys(NORMS, Decimal(0))
        self.worst: list[_Element] = []

    def add(self, chunk: Chunk) -> None:
        rows = self._scanner.rows(chunk)
        variant, found, scales = self._tally(rows)
        score = found.get("score", 0.0)
        self._seems_equal = self._is_one_type and not score
        with self._lock:
            for name, scale in zip(self._squares, scales, strict=True):
                self._squares[name] += Decimal(found.get(f"{name} squares", 0)) / Decimal(scale) ** 2
            self.greatest = {name: max(most, found.get(name, 0.0)) for name, most in self.greatest.items()}
            self.counts.update({name: int(count) for name, count in found.items() if name.startswith(_COUNTS)})
            is_contender = len(self.worst) < WORST_SHOWN or (-score, chunk.offsets.offset) < self.worst[-1][:2]
        if score and is_contender and self._is_detailed:
            elements = self._worst_of(chunk, rows, variant)
            with self._lock:
                self.worst = sorted(self.worst + elements)[:WORST_SHOWN]

    def _tally(self, rows: list[View]) -> tuple[Variant, dict[str, float], list[float]]:
        """The cheapest kernel that serves gives the totals. With them come its variant and the scale of each norm."""
        variant, scales = self._variant, [1.0] * len(NORMS)

        def measured() -> dict[str, float]:
            return self._scanner.tally(differences.tally(variant), rows, (self._rule.atol, self._rule.rtol, *scales))

        if self._seems_equal:
            found = self._scanner.tally(differences.agreement, rows, [1.0])
            if _is_squarable(found["wanted"], variant.precision):
                return variant, found, scales
        found = measured()
        if _is_trustworthy(found, variant):
            return variant, found, scales
        if variant.precision == ir.F32:
            variant = variant._replace(precision=ir.F64)
        else:
            largest = [found.get(name, 0.0) for name in NORMS]
            scales = [1.0 if _is_squarable(most, ir.F64) else 2.0**600 if most < 1 else 2.0**-600 for most in largest]
            variant = variant._replace(is_guarded=True)
        return variant, measured(), scales

    def figures_of_each(self, vectors: list[View], count: int) -> list[dict[str, Any] | None]:
        """The vectors hold `count` small pairs like this one, end to end. A pair that needs more care gives None."""
        scalars = (self._rule.atol, self._rule.rtol, *[1.0] * len(NORMS))

        def figures(found: dict[str, float]) -> dict[str, Any]:
            wanted = found["wanted squares"]

            def frobenius(name: str) -> float:
                error = found[f"{name} squares"]
                return math.sqrt(error) / math.sqrt(wanted) if wanted else math.inf if error else 0.0

            return self._figures(found, found, frobenius)

        tallies = self._scanner.tally_each(differences.tally(self._variant), vectors, count, scalars)
        return [figures(found) if _is_trustworthy(found, self._variant) else None for found in tallies]

    def _worst_of(self, chunk: Chunk, rows: list[View], variant: Variant) -> list[_Element]:
        """The chunk's worst elements are described in full. Only a chunk that beats the worst so far gets here."""
        import numpy as np

        from tilecli.reference import formats, workspace

        size, (got, want) = rows[0].size, chunk.views
        table = View.dense(self._scanner.scratch("ranking", 24 * size), dtypes.F64, (3, size))
        tolerances = [(ir.F64, self._rule.atol), (ir.F64, self._rule.rtol)]
        outputs = [table.laid_out((size,), (1,), index * size) for index in range(3)]
        self._scanner.executor.map(differences.ranking(variant), rows, outputs, tolerances)
        scores, ulps, errors = workspace.read(table)
        # The greatest of each segment gives a floor for the worst few that leaves little to sort.
        peaks = np.maximum.reduceat(scores, np.arange(0, size, max(size // 256, 1)))
        picks = np.flatnonzero(scores >= max(np.sort(peaks)[-WORST_SHOWN:][0], math.ulp(0)))
        offsets = np.full(picks.shape, chunk.offsets.offset)
        for index, stride in zip(np.unravel_index(picks, got.shape or (1,)), chunk.offsets.strides, strict=False):
            offsets += index * stride
        elements = []
        for chosen in np.lexsort((offsets, -scores[picks]))[:WORST_SHOWN]:
            at, offset = picks[chosen], int(offsets[chosen])
            box = tuple(slice(index, index + 1) for index in np.unravel_index(at, got.shape))
            details: dict[str, Any] = {"index": [int(index) for index in np.unravel_index(offset, self._shape)]}
            for name, view in (("got", got), ("want", want)):
                stored = workspace.read_stored(view[box]).reshape(1)
                # With its own type's digits, f32's 0.1 would look like the f64 0.1 from which it differs.
                digits = (
                    dtypes.F64 if view.dtype.is_inexact and (got.dtype.is_wide or want.dtype.is_wide) else view.dtype
                )
                details[name] = formats.shown(formats.decoded(stored, view.dtype)[0], digits)
                details[f"{name}_bits"] = formats.shown_bits(stored[0])
            measured = scores[at] < math.inf or errors[at] > 0
            details |= (
                {"ulps": float(ulps[at]), "error": float(errors[at])} if measured else {"ulps": None, "error": None}
            )
            elements.append(_Element(-float(scores[at]), offset, details))
        return elements

    def locate(self, got: View, want: View) -> dict[str, Any]:
        """A second pass finds the region, the pattern and the map of the elements that fail.

        Under a rule on the norm, those are the ones whose error is over its limit times WANT's root mean square.
        """
        import numpy as np

        from tilecli.host import as_numpy
        from tilecli.reference.locating import Locator

        locator, variant = Locator(self._shape), self._variant._replace(precision=ir.F64, is_guarded=True)
        atol, rtol = self._rule.atol, self._rule.rtol
        if self._rule.norm < math.inf and not self.counts["failures"]:
            variant = variant._replace(criterion="tolerance")
            atol = self._rule.norm * float((self._squares["wanted"] / got.size).sqrt())

        def mark(chunk: Chunk) -> None:
            rows, shape = self._scanner.rows(chunk), chunk.offsets.shape
            mask = View.dense(self._scanner.scratch("mask", rows[0].size), dtypes.BOOL, rows[0].shape)
            self._scanner.executor.map(differences.verdicts(variant), rows, [mask], [(ir.F64, atol), (ir.F64, rtol)])
            wrong = as_numpy(mask).reshape(shape).transpose([chunk.axes.index(axis) for axis in range(len(shape))])
            corner = map(int, np.unravel_index(chunk.offsets.offset, self._shape))
            locator.add(tuple(slice(at, at + count) for at, count in zip(corner, wrong.shape, strict=True)), wrong)

        self._scanner.scan([got, want], mark)
        return locator.summary() if locator.count else {}

    def frobenius(self, name: str = "error") -> float:
        """The Frobenius norm of one of `NORMS` is given relative to WANT's."""
        error, wanted = self._squares[name], self._squares["wanted"]
        return float((error / wanted).sqrt()) if wanted and error.is_finite() else math.inf if error else 0.0

    def figures(self) -> dict[str, Any]:
        """The counts and the errors are named as in the record's details."""
        return self._figures(self.counts, self.greatest, self.frobenius)

    def _figures(
        self, counts: Mapping[str, float], greatest: Mapping[str, float], frobenius: Callable[[str], float]
    ) -> dict[str, Any]:
        is_rounded = self._rule.criterion == "rounded norm"
        return {
            "elements": math.prod(self._shape),
            "failures": int(counts["failures"]),
            "nonfinite_mismatches": int(counts["mismatches"]),
            "frobenius": frobenius("error"),
            **({"frobenius_rounded": frobenius("rounded error")} if is_rounded else {}),
            "max_ulps": greatest["ulps"],
            "max_error": greatest["error"],
            "max_relative": greatest["relative"],
        }

    def histogram(self) -> list[dict[str, Any]]:
        above = [
            math.prod(self._shape) - self.counts["mismatches"],
            *(self.counts[f"over {end}"] for end in BIN_ENDS),
            0,
        ]
        ends = pairwise((-1, *BIN_ENDS, None))
        return [
            {"from": (low or 0) + 1, "to": high, "count": more - fewer}
            for (low, high), (more, fewer) in zip(ends, pairwise(above), strict=True)
        ]
