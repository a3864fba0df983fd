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
from tilecli.system import clock, limits, threads
from tilecli.system.blas_threads import serial_blas
from tilecli.tools.smoke import cases
from tilecli.tools.smoke.trials import Trial
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_BYTES_FOR_A_CASE = 2 << 30


class _Case:
    def __init__(self, device: Device, op: str, dtype: DType, label: str) -> None:
        self._device, self._dtype, self._clock, info = device, dtype, clock.Clock(), device.info
        self.record = Record(op, f"{op} {dtype.name} on {label}", backend=info.backend, device=info.name)
        self.record.dtype, self.record.details = dtype.name, {"device_number": info.number}
        self._checks: list[Callable[[], None]] = []

    def weight(self) -> tuple[bool, int]:
        """Orders cases by how long their large trials take."""
        return self.record.op in commands.MATRIX_OPERATIONS, self._dtype.size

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

    def judge(self) -> None:
        """The trials are checked in order until one fails, and their arrays are freed."""
        with self._recorded():
            while self._checks and self.record.status == "ok":
                self._checks.pop(0)()
        self._checks.clear()


def _wave_size(device: Device) -> int:
    """Returns how many cases hold their large trials at once. A CPU's cores are all busy with one."""
    room = min(device.capacity(), limits.total_memory() // 2) // _BYTES_FOR_A_CASE
    return max(min(threads.core_count(), room), 1) if device.info.is_gpu else 1


def _side_by_side(work: Callable[[_Case], object], some: Sequence[_Case], count: int) -> None:
    def worker(drawn: Iterator[_Case]) -> None:
        for case in drawn:
            work(case)

    threads.share(some, worker, min(count, len(some)))


def run_cases(session: Session, device: Device, pairs: Sequence[tuple[str, DType]], label: str) -> Iterator[Record]:
    """Cases run side by side, as compiling and the reference take most of their time."""
    found, steps = [_Case(device, op, dtype, label) for op, dtype in pairs], iter(range(1, 2 * len(pairs) + 1))

    def advance() -> None:
        if session.progress:
            session.progress(next(steps) / (2 * len(pairs)))

    def begin(case: _Case) -> None:
        case.compute_small_trials()
        advance()

    session.announce(label)
    # The matrix routines come last and compile longest, so they start first.
    _side_by_side(begin, found[::-1], threads.core_count())
    size = _wave_size(device)
    # A wave lasts as long as its slowest case, so like ones go together.
    ordered = sorted(found, key=_Case.weight)
    for wave in (ordered[first : first + size] for first in range(0, len(found), size)):
        _side_by_side(_Case.compute_large_trials, wave, size)
        # A reference that runs on the device counts on having its memory to itself.
        _side_by_side(_Case.judge, wave, 1 if device.array_library() else size)
        for case in wave:
            yield case.record
            advance()
