"""The cases are run on one device, and each is judged by the reference."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from tilecli.backend.protocol import Device
from tilecli.compiler.graph import Node
from tilecli.declaration import commands
from tilecli.errors import as_tile_error
from tilecli.jobs.checking import subject_of
from tilecli.jobs.requests import make_request
from tilecli.jobs.running import Session
from tilecli.reference.judging import verify
from tilecli.reports.records import Record
from tilecli.runtime.executor import Executor
from tilecli.system import clock, threads
from tilecli.system.blas_threads import serial_blas
from tilecli.tools.smoke import cases
from tilecli.tools.smoke.trials import Trial
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


class _Case:
    def __init__(self, device: Device, op: str, dtype: DType, label: str) -> None:
        self._device, self._dtype, self._clock, info = device, dtype, clock.Clock(), device.info
        self.record = Record(op, f"{op} {dtype.name} on {label}", backend=info.backend, device=info.name)
        self.record.dtype, self.record.details = dtype.name, {"device_number": info.number}
        self._checks: list[Callable[[], None]] = []

    @contextmanager
    def _recorded(self) -> Iterator[None]:
        record, began = self.record, time.perf_counter()
        try:
            with self._clock.running(), np.errstate(all="ignore"):
                yield
        except Exception as error:
            failure = as_tile_error(error)
            failure.place, failure.hint = record.name, None if failure.exit_code == 1 else failure.hint
            record.fail(failure)
        total = record.seconds["total"] + time.perf_counter() - began
        record.seconds = {str(name): spent for name, spent in self._clock.seconds.items()} | {"total": total}

    def _run(self, trial: Trial, *, resident: bool) -> Callable[[], None]:
        """The trial is computed, and its check is returned. `resident` operands are first moved to the device."""
        command = commands.find(self.record.op)
        request = make_request(command, command.bind(trial.operands, trial.options), lambda view: view)
        executor, intermediates = Executor(self._device), dict[Node, Any]()
        result = executor.temporary(request.root.dtype, request.root.shape)
        arrays = [executor.fetch(view) for view in request.arrays] if resident else request.arrays
        with clock.stage("kernel"):
            request.plan.run(executor, arrays, result, intermediates)
            self._device.wait()

        def check() -> None:
            self.record.shape = result.shape
            with clock.stage("check"):
                self.record.details["check"] = verify(
                    subject_of(request, request.root), result, executor, intermediates, trial.bound
                )

        return check

    def compute_small_trials(self) -> None:
        with self._recorded():
            self._checks = [self._run(each, resident=False) for each in cases.small_trials(self.record.op, self._dtype)]

    def compute_large_trials(self) -> None:
        """On the device, an array takes one launch rather than chunks, and a matrix takes the fastest route."""
        if self.record.status == "ok":
            # On a busy machine BLAS's threads spin for longer than they work, so one type tests them for all.
            with self._recorded(), nullcontext() if self._dtype == dtypes.F64 else serial_blas():
                trials = cases.large_trials(self.record.op, self._dtype, is_gpu=self._device.info.is_gpu)
                self._checks += [self._run(each, resident=True) for each in trials]

    def judge(self) -> Record:
        """The trials are checked in order until one fails, and their arrays are freed."""
        with self._recorded():
            while self._checks and self.record.status == "ok":
                self._checks.pop(0)()
        self._checks.clear()
        return self.record


def run_cases(session: Session, device: Device, pairs: Sequence[tuple[str, DType]], label: str) -> Iterator[Record]:
    """The small trials are computed side by side, as compiling takes most of their time. The large go one by one."""
    found, steps = [_Case(device, op, dtype, label) for op, dtype in pairs], iter(range(1, 2 * len(pairs) + 1))

    def advance() -> None:
        if session.progress:
            session.progress(next(steps) / (2 * len(pairs)))

    def worker(some: Iterator[_Case]) -> None:
        for case in some:
            case.compute_small_trials()
            advance()

    session.announce(label)
    # The matrix routines come last and compile longest, so they start first.
    threads.share(reversed(found), worker, threads.core_count())
    for case in found:
        case.compute_large_trials()
        yield case.judge()
        advance()
