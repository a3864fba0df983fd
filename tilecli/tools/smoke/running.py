"""Runs the cases on one device."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tilecli.backend.protocol import Device
from tilecli.compiler.graph import Node
from tilecli.declaration import commands
from tilecli.errors import as_tile_error
from tilecli.jobs.requests import make_request
from tilecli.jobs.running import Session
from tilecli.reference import verify
from tilecli.reports.records import Record
from tilecli.runtime.executor import Executor
from tilecli.system import clock, threads
from tilecli.tools.smoke import cases
from tilecli_kernels.dtypes import DType


class _Case:
    def __init__(self, device: Device, op: str, dtype: DType, label: str) -> None:
        self._device, self._dtype, self._clock, info = device, dtype, clock.Clock(), device.info
        self.record = Record(op, f"{op} {dtype.name} on {label}", backend=info.backend, device=info.name)
        self.record.dtype, self.record.details = dtype.name, {"device_number": info.number}
        self._checks: list[Callable[[], dict[str, Any]]] = []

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

    def compute(self) -> None:
        command = commands.find(self.record.op)
        with self._recorded():
            for trial in cases.trials(command.name, self._dtype, is_gpu=self._device.info.is_gpu):
                request = make_request(command, command.bind(trial.operands, trial.options), lambda view: view)
                executor, kept = Executor(self._device), dict[Node, Any]()
                result = executor.temporary(request.root.dtype, request.root.shape)
                self.record.shape = result.shape
                with clock.stage("kernel"):
                    request.plan.run(executor, request.arrays, result, kept)
                    self._device.wait()
                self._checks.append(partial(verify, request, result, executor, kept, trial.bound))

    def judge(self) -> Record:
        with self._recorded(), clock.stage("check"):
            while self._checks and self.record.status == "ok":
                self.record.details["check"] = self._checks.pop(0)()
        return self.record


def run_cases(session: Session, device: Device, pairs: Sequence[tuple[str, DType]], label: str) -> Iterator[Record]:
    """They are computed side by side, as most of that time goes in compiling. Each check then has all the cores."""
    found, steps = [_Case(device, op, dtype, label) for op, dtype in pairs], iter(range(1, 2 * len(pairs) + 1))

    def advance() -> None:
        if session.progress:
            session.progress(next(steps) / (2 * len(pairs)))

    def worker(some: Iterator[_Case]) -> None:
        for case in some:
            case.compute()
            advance()

    session.announce(label)
    # The matrix routines come last and compile longest, so they start first.
    threads.share(reversed(found), worker, threads.core_count())
    for case in found:
        yield case.judge()
        advance()
