"""The peak rates that a sweep's cases are shown against. A busy machine must not make a peak look low."""

from functools import partial

from tilecli.reports.records import Record
from tilecli.tools.bench.timing import Stopwatch, Timing
from tilecli_kernels.dtypes import DType

# A reference is timed once, and then again for each case that beats it, up to this many times in all.
MOST_TIMINGS = 3


class Peaks:
    """One device's peak for a case is the best rate seen of a copy, or for matrix work of a `gemm` in that type."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._rates: dict[str, list[float]] = {}
        # For each reference, the records that it serves, with the best rate of each.
        self._served: dict[str, list[tuple[Record, float]]] = {}

    def describe(self, record: Record, dtype: DType, timing: Timing) -> None:
        """The record gets its rate and its peak. If that peak has risen, so does that of earlier records."""
        measure, reference, work, unit = self._stopwatch.copy_rate, "copy", float(record.bytes), "GB/s"
        if record.flops:
            measure, reference = partial(self._stopwatch.gemm_rate, dtype), f"{dtype.name} gemm"
            work, unit = record.flops, "GFLOP/s"
        rates, rate = self._rates.setdefault(reference, []), work / timing.median
        is_timed = len(rates) < MOST_TIMINGS and rate > max(rates, default=0)
        if is_timed:
            rates.append(measure())
        if len(rates) == 1 and rate > rates[0]:
            rates.append(measure())
        record.details |= {"rate": rate / 1e9, "unit": unit}
        served = self._served.setdefault(reference, [])
        served.append((record, work / timing.fastest))
        for each, own_best in served if is_timed else served[-1:]:
            # A case that still beats its reference has shown that the device can do more.
            beats = each.details["rate"] > max(rates) / 1e9
            peak, peak_of = (own_best, each.label) if beats else (max(rates), reference)
            each.details |= {"peak": peak / 1e9, "peak_of": peak_of}
