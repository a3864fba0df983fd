"""The `smoke` command."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tilecli import clock, commands, kinds, threads
from tilecli.backend import registry
from tilecli.backend.gpu import GpuDevice
from tilecli.backend.protocol import Device
from tilecli.declaration import BACKEND, Takes, tool
from tilecli.errors import DeviceError, InputError, as_tile_error, suggestion
from tilecli.graph import Node
from tilecli.jobs import Session
from tilecli.records import Interrupted, Outcome, Record
from tilecli.requests import make_request
from tilecli.streaming import Machine
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from rich.console import RenderableType

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def has_nvidia_gpu() -> bool:
    """The bus shows one that has no driver, and nvidia-smi one that a virtual machine keeps off the bus."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout:
            return True
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _devices(name: str, wanted: str | None) -> Iterator[Device | DeviceError]:
    """Each of a backend's GPUs, or else the device that an operation would get; or why it cannot start."""
    try:
        gpus = [] if wanted else [str(info.number) for info in registry.devices(name) if info.is_gpu]
    except DeviceError as error:
        yield error
        return
    for choice in [*gpus] if gpus else (wanted,):
        try:
            yield registry.choose(name, choice).device
        except DeviceError as error:
            yield error


def _run_case(record: Record, device: Device, dtype: DType) -> None:
    import numpy as np

    from tilecli.reference import verify
    from tilecli.smoke import cases

    command = commands.find(record.op)
    with np.errstate(all="ignore"):
        trials = list(cases.trials(record.op, dtype, is_gpu=device.info.is_gpu))
    for trial in trials:
        request = make_request(command, command.bind(trial.operands, trial.options), lambda view: view)
        machine, kept = Machine(device), dict[Node, View]()
        result = machine.temporary(request.root.dtype, request.root.shape)
        record.shape = result.shape
        with clock.stage("kernel"):
            request.plan.run(machine, request.arrays, result, kept)
            device.wait()
        with clock.stage("check"):
            record.details["check"] = verify(request, result, machine, kept, trial.bound)


def _run_cases(session: Session, device: Device, pairs: Sequence[tuple[str, DType]], label: str) -> list[Record]:
    """Side by side, as most of the time goes in compiling."""
    info, done = device.info, dict[int, Record]()

    def worker(numbers: Iterator[int]) -> None:
        for number in numbers:
            op, dtype = pairs[number]
            record = Record(op, f"{op} {dtype.name} on {label}", backend=info.backend, device=info.name)
            record.dtype, record.details, began = dtype.name, {"device_number": info.number}, time.perf_counter()
            with clock.Clock().running() as stages:
                try:
                    _run_case(record, device, dtype)
                except Exception as error:
                    failure = as_tile_error(error)
                    failure.place = record.name
                    failure.hint = None if failure.exit_code == 1 else failure.hint
                    record.fail(failure)
            record.seconds = {str(name): spent for name, spent in stages.seconds.items()}
            record.seconds["total"], done[number] = time.perf_counter() - began, record
            if session.progress:
                session.progress(len(done) / len(pairs))

    session.announce(label)
    try:
        threads.share(range(len(pairs)), worker, threads.core_count())
    except KeyboardInterrupt:
        interruption = Interrupted.during(Record("smoke", label, backend=info.backend))
        interruption.outcome.records[:0] = [done[number] for number in sorted(done)]
        raise interruption from None
    return [done[number] for number in sorted(done)]


def _operation(given: Any) -> str:
    from tilecli.smoke.cases import OPERATIONS

    if str(given).lower() not in OPERATIONS:
        raise InputError(f"there is no operation `{given}`", suggestion(str(given), OPERATIONS))
    return str(given).lower()


@tool(many_records=True)
def smoke(
    session: Session,
    *operations: Annotated[str, Takes(kinds.TEXT._replace(parse=_operation), "Only these operations.")],
    types: Annotated[
        Sequence[DType], Takes(kinds.several(kinds.DTYPE), "These types, each with every operation.")
    ] = (),
    backend: Annotated[str | None, Takes(BACKEND, "Only this backend; else TILECLI_BACKEND, else all.")] = None,
    device: Annotated[
        str | None,
        Takes(kinds.TEXT._replace(metavar="N|NAME"), "Only this device; else TILECLI_DEVICE, else each GPU."),
    ] = None,
) -> Outcome:
    """Test every operation in every type against the reference, on each backend that starts.

    It exits 3 if nothing ran, or if there is an NVIDIA GPU and the cuda backend cannot start.
    """
    from tilecli.smoke import cases

    began, records = time.perf_counter(), list[Record]()
    named = registry.backend_name(backend or os.environ.get("TILECLI_BACKEND") or registry.AUTO)
    device = device or os.environ.get("TILECLI_DEVICE") or None
    operations = tuple(dict.fromkeys(operations)) or cases.OPERATIONS
    for name in sorted(registry.plugins()) if named == registry.AUTO else [named]:
        found = list(_devices(name, device))
        for each in found:
            if isinstance(each, DeviceError):
                record = Record("smoke", name, "skipped", backend=name, message=str(each), hint=each.hint)
                is_needed = name == named or (name == "cuda" and has_nvidia_gpu())
                records.append(record.fail(each) if is_needed else record)
                continue
            # A driver that runs GPU kernels on the processor, as PoCL does, takes about a second to compile each.
            is_slow = isinstance(each, GpuDevice) and not each.info.is_gpu and not types
            pairs = cases.sampled(operations) if is_slow else cases.crossed(operations, types or dtypes.FLOATS)
            try:
                records += _run_cases(session, each, pairs, f"{name} {each.info.number}" if found[1:] else name)
            except Interrupted as interruption:
                interruption.outcome.records[:0] = records
                raise
    if all(record.status == "skipped" for record in records):
        records.append(Record("smoke").fail(DeviceError("nothing ran", "`tilecli backends` says what can start")))
    seconds = time.perf_counter() - began

    def display() -> "RenderableType":
        from tilecli.smoke.display import summary

        return summary(records, seconds)

    return Outcome(records, display=display, shows_table=False)
