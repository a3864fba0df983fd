"""Finds backend plugins, and chooses a device for a job. A plugin is imported only when it is asked for."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from tilecli.backend.protocol import PROTOCOL_VERSION, Backend, Device, DeviceInfo
from tilecli.errors import DeviceError, InputError, TileError, suggestion
from tilecli.system import clock
from tilecli.system.threads import core_count

AUTO = "auto"
# What one core does in the time that a GPU backend takes to start; docs/performance.md has the measurements.
GPU_FROM_FLOPS_PER_CORE = 2e10
_ACCELERATORS = ("cuda", "opencl")
_OWN = ("cpu", *_ACCELERATORS)

_open: dict[DeviceInfo, Device] = {}
_opening = threading.Lock()


class Choice(NamedTuple):
    device: Device
    # Why `auto` took it, and which devices were passed over.
    reason: str | None = None


@cache
def plugins() -> dict[str, EntryPoint]:
    """Of two with one name, tilecli's own counts, or else the first on the import path."""
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group="tilecli.backends"):
        if entry.name not in found or (entry.name in _OWN and entry.value == f"tilecli_{entry.name}"):
            found[entry.name] = entry
    return found


def backend_name(given: str, place: str | None = None) -> str:
    """A backend's name as registered, or `auto`."""
    names = {name.lower(): name for name in (AUTO, *plugins())}
    if given.lower() not in names:
        raise InputError(f"there is no backend `{given}`", suggestion(given, names), place)
    return names[given.lower()]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        with clock.stage("startup"):
            yield
    except TileError as error:
        error.place = error.place or f"backend {name}"
        raise
    except (Exception, SystemExit) as error:
        hint = f"reinstall or remove the package that provides `{plugins()[name].value}`"
        raise DeviceError(f"{type(error).__name__}: {error}", hint, f"backend {name}") from error


@cache
def _backend(name: str) -> Backend:
    with redirect_stdout(sys.stderr):  # standard output may be carrying an array or JSON
        backend: Backend = plugins()[name].load()
    if backend.PROTOCOL_VERSION != PROTOCOL_VERSION:
        message = f"it speaks protocol {backend.PROTOCOL_VERSION}, and this tilecli speaks {PROTOCOL_VERSION}"
        raise DeviceError(message, "upgrade the older of the two")
    return backend


@cache
def devices(name: str) -> list[DeviceInfo]:
    """A backend's devices, of which there is at least one."""
    with _blaming(name):
        found = list(_backend(name).devices())
        if not all(isinstance(info, DeviceInfo) for info in found):
            raise TypeError("devices() must give a list of DeviceInfo")
        if not found:
            raise DeviceError("it has no device", "check its driver, or use --backend cpu")
    return [info._replace(backend=name) for info in found]


def open_device(info: DeviceInfo) -> Device:
    """A device is started once, and serves every later job."""
    if info not in _open:
        with _blaming(info.backend), _opening:
            if info.problem:
                raise DeviceError(f"{info.name} cannot be used: {info.problem}", "see `tilecli backends` for others")
            if info not in _open:
                device = _backend(info.backend).open_device(info)
                if not isinstance(device, Device):
                    raise TypeError(f"open_device gave {type(device).__name__}, not a Device")
                _open[info] = device
    return _open[info]


def _matching(name: str, wanted: str | None) -> list[DeviceInfo]:
    """The devices with this number, or this text in their name; GPUs first."""
    found = devices(name)
    if wanted is not None:
        by_number = [info for info in found if str(info.number) == wanted]
        is_number = wanted.isdecimal() and len(wanted) < 3  # longer ones are parts of names, as 4090 is
        matches = by_number if is_number else [info for info in found if wanted.lower() in info.name.lower()]
        if not matches:
            listed = ", ".join(f"{info.number} ({info.name})" for info in found)
            raise DeviceError(f"it has no device `{wanted}`", f"its devices are {listed}", f"backend {name}")
        found = matches
    return sorted(found, key=lambda info: not info.is_gpu)


def _first_to_start(candidates: list[DeviceInfo], *reasons: str) -> Choice:
    failures: list[DeviceError] = []
    for info in candidates:
        try:
            return Choice(open_device(info), "; ".join([*reasons, *map(_passed_over, failures)]) or None)
        except DeviceError as failure:
            failures.append(failure)
    first = failures[0]
    raise type(first)("; ".join(failure.message for failure in failures), first.hint, first.place) from first


def _passed_over(failure: DeviceError) -> str:
    return f"passed over {failure}"


def requested(backend: str | None, device: str | None) -> tuple[str, str | None]:
    """The backend and device that the options, or else the environment, name."""
    name = backend_name(backend or os.environ.get("TILECLI_BACKEND") or AUTO, None if backend else "TILECLI_BACKEND")
    return name, device or os.environ.get("TILECLI_DEVICE") or None


def choose(backend: str | None = None, device: str | None = None, flops: float = 0.0) -> Choice:
    """The device for a job. A named backend never falls back."""
    name, wanted = requested(backend, device)
    if name != AUTO:
        return _first_to_start(_matching(name, wanted))
    if wanted is None and flops < GPU_FROM_FLOPS_PER_CORE * core_count():
        return Choice(open_device(devices("cpu")[0]), "too little arithmetic to repay a GPU's start-up and transfers")
    failures: list[DeviceError] = []
    for name in filter(plugins().__contains__, _ACCELERATORS):
        try:
            candidates = [info for info in _matching(name, wanted) if info.is_gpu or wanted]
            if not candidates:
                raise DeviceError("it has no GPU", place=f"backend {name}")
            reason = f"it has device `{wanted}`" if wanted else "enough arithmetic to repay a GPU's start-up"
            return _first_to_start(candidates, reason, *map(_passed_over, failures))
        except DeviceError as failure:
            failures.append(failure)
    try:
        return _first_to_start(_matching("cpu", wanted), *map(_passed_over, failures))
    except DeviceError as failure:
        message = "; ".join(map(str, [*failures, failure]))
        raise DeviceError(message, "`tilecli backends` lists the devices") from failure
