"""Work on a device is timed again and again, from a cold cache, until the median settles."""

import contextvars
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tilecli.jobs.requests import Request
from tilecli.runtime.executor import ALARM, Executor
from tilecli.tools.bench.cases import Case, Operand, generate
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import trace

LEAST_SAMPLES, MOST_SAMPLES = 7, 200
# Sampling stops when the median's standard error is this share of it, or after this long.
SETTLED, PATIENCE_SECONDS = 0.005, 1.0
# By whether the device is a GPU: several times its last cache, and a product large enough to fill it.
BALLAST_BYTES = {True: 256 << 20, False: 128 << 20}
GEMM_ORDER = {True: 4096, False: 1024}


class Timing(NamedTuple):
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def fastest(self) -> float:
        """Other work on the machine only ever adds time, so this sample is the nearest to what the device can do."""
        return min(filter(None, self.samples), default=self.median)

    @property
    def quartiles(self) -> list[float]:
        return statistics.quantiles(self.samples, method="inclusive")

    @property
    def spread(self) -> float:
        """The spread is the interquartile range over the median."""
        low, _, high = self.quartiles
        return (high - low) / self.median if self.median else 0.0


def _any_nan(x: Value) -> list[Value]:
    return [x.is_nan]


class Stopwatch:
    """A stopwatch times work on one device, and measures that device's peak rates."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        count = min(BALLAST_BYTES[executor.device.info.is_gpu], executor.budget // 4) // dtypes.F32.size
        self._ballast = generate(executor, Operand((count,), dtypes.F32, 0))
        self._flag = executor.device.empty(dtypes.BOOL, ()).broadcast((count,))

    def _evict(self) -> None:
        """The caches are emptied by reading, as writing would leave dirty lines for the timed work to write back."""
        self.executor.device.run(trace(_any_nan, (self._ballast.port,), (ALARM,)), [self._ballast, self._flag])

    def sample(self, work: Callable[[], object]) -> Timing:
        """The work runs outside the job's clock, which would wait for the device after every kernel."""
        return contextvars.Context().run(self._sample, work)

    def _sample(self, work: Callable[[], object]) -> Timing:
        device, timing = self.executor.device, Timing([])
        device.time(work)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(timing.samples) < MOST_SAMPLES:
            self._evict()
            timing.samples.append(device.time(work))
            count = len(timing.samples)
            if count >= LEAST_SAMPLES and (timing.spread / math.sqrt(count) < SETTLED or time.monotonic() > deadline):
                break
        return timing

    def time_request(self, request: Request, result: View) -> Timing:
        return self.sample(lambda: request.run(self.executor, [result]))

    def copy_rate(self) -> float:
        """The fastest of several copies read and wrote this many bytes a second."""
        target = self.executor.device.empty(self._ballast.dtype, self._ballast.shape)
        return 2 * target.nbytes / self.sample(lambda: self.executor.copy(self._ballast, target)).fastest

    def gemm_rate(self, dtype: DType) -> float:
        """The fastest of several large, square products did this many flops a second."""
        order = GEMM_ORDER[self.executor.device.info.is_gpu]
        request, result = Case("gemm", (order, order), dtype).prepare(self.executor)
        return request.plan.flops / self.time_request(request, result).fastest
