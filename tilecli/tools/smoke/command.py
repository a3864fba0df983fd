"""The `smoke` command."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from tilecli.backend import registry
from tilecli.backend.gpu import GpuDevice
from tilecli.backend.protocol import Device
from tilecli.declaration.command import BACKEND, Takes, tool
from tilecli.declaration.commands import OPERATION, OPERATIONS
from tilecli.declaration.parameter_types import TEXT, dtype_among, several
from tilecli.errors import DeviceError
from tilecli.jobs.running import Session
from tilecli.reports.records import Interrupted, Outcome, Record
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from rich.console import RenderableType


def _devices(name: str, wanted: str | None) -> Iterator[Device | DeviceError]:
    """A backend offers each of its GPUs, or else its usual device. One that cannot start comes as its error."""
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


@tool(many_records=True)
def smoke(
    session: Session,
    *operations: Annotated[str, Takes(OPERATION, "Only these operations.")],
    types: Annotated[
        Sequence[DType],
        Takes(several(dtype_among(dtypes.FLOATS, "a type of arithmetic")), "These types, each with every operation."),
    ] = (),
    backend: Annotated[str | None, Takes(BACKEND, "Only this backend; else TILECLI_BACKEND, else all.")] = None,
    device: Annotated[
        str | None,
        Takes(TEXT._replace(metavar="N|NAME"), "Only this device; else TILECLI_DEVICE, else each GPU."),
    ] = None,
) -> Outcome:
    """Test every operation in every type against the reference, on each backend that starts.

    It exits 3 if nothing ran, or if a backend cannot start although its GPU is there.
    """
    from tilecli.tools.smoke import cases, quantization, running

    began, records = time.perf_counter(), list[Record]()
    named, device = registry.requested(backend, device)
    is_whole = not (operations or types)
    operations = tuple(dict.fromkeys(operations)) or OPERATIONS
    for name in sorted(registry.plugins()) if named == registry.AUTO else [named]:
        found = list(_devices(name, device))
        for each in found:
            if isinstance(each, DeviceError):
                record = Record("smoke", name, "skipped", backend=name, message=str(each), hint=each.hint)
                is_needed = name == named or ((has_hardware := registry.hook(name, "has_hardware")) and has_hardware())
                records.append(record.fail(each) if is_needed else record)
                continue
            # A driver that runs GPU kernels on the processor, as PoCL does, takes about a second to compile each.
            is_slow = isinstance(each, GpuDevice) and not each.info.is_gpu and not types
            pairs = cases.sampled(operations) if is_slow else cases.crossed(operations, types or dtypes.FLOATS)
            label = f"{name} {each.info.number}" if found[1:] else name
            try:
                for record in running.run_cases(session, each, pairs, label):
                    records.append(record)
                records += quantization.run_cases(each, label, samples=is_slow) if is_whole else ()
            except KeyboardInterrupt:
                interruption = Interrupted.during(Record("smoke", label, backend=name))
                interruption.outcome.records[:0] = records
                raise interruption from None
    if all(record.status == "skipped" for record in records):
        records.append(Record("smoke").fail(DeviceError("nothing ran", "`tilecli backends` says what can start")))
    seconds = time.perf_counter() - began

    def display() -> "RenderableType":
        from tilecli.tools.smoke.display import summary

        return summary(records, seconds)

    return Outcome(records, display=display, shows_table=False)
