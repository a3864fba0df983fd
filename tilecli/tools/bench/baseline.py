"""Earlier timings, read from the JSON that `bench` wrote, and the verdict on a new one."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from tilecli.errors import CheckError, InputError
from tilecli.reports.text import duration
from tilecli.tools.bench.timing import Timing

_REMAKE = "write one with `tilecli bench ... --report FILE.json`"


class Earlier(NamedTuple):
    median: float
    spread: float


class Baseline:
    def __init__(self, path: str, tolerance: float) -> None:
        self._path, self._tolerance = path, tolerance
        try:
            self._cases = {
                (job["details"]["case"], job["backend"]): Earlier(
                    float(job["seconds"]["kernel"]), float(job["details"]["spread"])
                )
                for job in json.loads(Path(path).read_bytes())["jobs"]
                if "spread" in job.get("details", ())
            }
        except OSError as error:
            raise InputError(f"cannot read the baseline: {error.strerror}", _REMAKE, path) from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError("it is not the JSON of a `bench` run", _REMAKE, path) from error
        if not all(0 < median < math.inf and 0 <= spread < math.inf for median, spread in self._cases.values()):
            raise InputError("it holds a time that is not a positive number", _REMAKE, path)

    def median(self, case: str, backend: str) -> float | None:
        earlier = self._cases.get((case, backend))
        return earlier.median if earlier else None

    def objection(self, case: str, backend: str, timing: Timing) -> CheckError | None:
        """The noise is the two runs' interquartile ranges together."""
        earlier = self._cases.get((case, backend))
        if earlier is None:
            return CheckError(f"{case} on {backend} has no baseline in {self._path}", _REMAKE)
        slowdown = timing.median / earlier.median - 1
        noise = earlier.spread + timing.spread * timing.median / earlier.median
        if slowdown <= max(self._tolerance, noise):
            return None
        times = f"{duration(timing.median)} against {duration(earlier.median)}"
        limits = f"the tolerance is {self._tolerance:.0%} and the noise {noise:.0%}"
        return CheckError(f"{case} on {backend} is {slowdown:.0%} slower than its baseline: {times}", limits)
