"""A baseline is the JSON that an earlier `bench` wrote. Each new timing is judged against it."""

import json
import math
from pathlib import Path
from typing import Literal, NamedTuple

from tilecli.errors import CheckError, InputError
from tilecli.reports.text import duration
from tilecli.tools.bench.timing import LEAST_SAMPLES, Timing

_REMAKE = "write one with `tilecli bench ... --report FILE.json`"
_QUIETER = "run both on a quieter machine, or use a larger --shape or --tolerance"
# A median's 95% confidence interval reaches about this many interquartile ranges over the root of the sample count.
_NOTCH = 1.58


class _Earlier(NamedTuple):
    median: float
    spread: float
    samples: int


class Verdict(NamedTuple):
    """Every verdict but "ok" comes with the error that fails its case."""

    word: Literal["ok", "slower", "inconclusive", "new"]
    error: CheckError | None = None


class Baseline:
    def __init__(self, path: str, tolerance: float) -> None:
        self._path, self._tolerance = path, tolerance
        try:
            self._cases = {
                (job["details"]["case"], job["backend"]): _Earlier(
                    float(job["seconds"]["kernel"]),
                    float(job["details"]["spread"]),
                    len(job["details"].get("samples", ())) or LEAST_SAMPLES,
                )
                for job in json.loads(Path(path).read_bytes())["jobs"]
                if "spread" in job.get("details", ())
            }
        except OSError as error:
            raise InputError(f"cannot read the baseline: {error.strerror}", _REMAKE, path) from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError("it is not the JSON of a `bench` run", _REMAKE, path) from error
        if not all(0 < median < math.inf and 0 <= spread < math.inf for median, spread, _ in self._cases.values()):
            raise InputError("it holds a time that is not a positive number", _REMAKE, path)

    def median(self, case: str, backend: str) -> float | None:
        earlier = self._cases.get((case, backend))
        return earlier.median if earlier else None

    def judge(self, case: str, backend: str, timing: Timing) -> Verdict:
        """Noise never passes a case: where it could explain a slowdown, or hide one, the case is inconclusive."""
        earlier, tolerance = self._cases.get((case, backend)), self._tolerance
        if earlier is None:
            return Verdict("new", CheckError(f"{case} on {backend} has no baseline in {self._path}", _REMAKE))
        ratio = timing.median / earlier.median
        slowdown, noise = ratio - 1, earlier.spread + timing.spread * ratio
        # How far the ratio of the medians may be off.
        margin = (
            ratio * _NOTCH * math.sqrt(earlier.spread**2 / earlier.samples + timing.spread**2 / len(timing.samples))
        )
        if slowdown <= tolerance and (margin <= tolerance or slowdown + margin <= tolerance):
            return Verdict("ok")
        times = f"{duration(timing.median)} against {duration(earlier.median)}"
        limits = f"the tolerance is {tolerance:.0%} and the noise {noise:.0%}"
        if slowdown > max(tolerance, noise):
            message = f"{case} on {backend} is {slowdown:.0%} slower than its baseline: {times}"
            return Verdict("slower", CheckError(message, limits))
        message = f"{case} on {backend} is inconclusive: {times} is {slowdown:+.0%}, but {limits}"
        return Verdict("inconclusive", CheckError(message, _QUIETER))
