"""Finds backend plugins, and chooses a device for a job. A plugin is imported only when it may be needed."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tilecli import host
from tilecli.backend.protocol import PROTOCOL_VERSION, Backend, Device, DeviceInfo
from tilecli.errors import DeviceError, InputError, TileError, suggestion
from tilecli.system import clock, forks, libraries
from tilecli.system.cache import cached
from tilecli.system.threads import core_count

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

AUTO = "auto"
# What one core does in the time that a GPU backend takes to start; docs/performance.md has the measurements.
GPU_FROM_FLOPS_PER_CORE = 2e10
# Under a ulimit that leaves less, even looking for a GPU would take the address space that the job needs.
_ROOM_FOR_DRIVERS = 2 << 30
_GROUP = "tilecli.backends"

_open: dict[DeviceInfo, Device] = {}
_imported: list[Backend] = []
_opening = threading.RLock()
# Each backend whose driver would not work in a forked child, with the process that started the driver.
_driver_owners: dict[str, int] = {}
# The console script sets this. A Python caller's own work shares the drivers, so their settings must stay as they are.
owns_process = False


class Choice(NamedTuple):
    """A device for a job. `reason` says why `auto` took it, and which devices were passed over."""

    device: Device
    reason: str | None = None


@cache
def built_in() -> dict[str, str]:
    """Returns the module of each backend that tilecli's own package registers. The first is the default.

    The list is cached on disk, as importing `importlib.metadata` and searching with it is a fifth of a small job.
    """

    def search() -> bytes:
        from importlib.metadata import distribution

        entries = distribution("tilecli").entry_points.select(group=_GROUP)
        return "\n".join(f"{entry.name}={entry.value}" for entry in entries).encode()

    listing = cached((_GROUP, __file__, os.stat(__file__).st_mtime_ns), search)
    return dict(line.split("=") for line in listing.decode().splitlines())


@cache
def plugins() -> "dict[str, EntryPoint]":
    """Returns every backend's entry point, tilecli's own first. Of two with one name, the earlier counts."""
    from importlib.metadata import EntryPoint, entry_points

    found = {name: EntryPoint(name, module, _GROUP) for name, module in built_in().items()}
    for entry in entry_points(group=_GROUP):
        found.setdefault(entry.name, entry)
    return found


def default_backend() -> str:
    """Returns the name of the backend that computes in host memory, and needs no driver."""
    return next(iter(built_in()))


def host_device() -> Device:
    """Returns the default backend's device, whatever the options and the environment ask for."""
    return open_device(devices(default_backend())[0])


def backend_name(given: str, place: str | None = None) -> str:
    """Returns a backend's name as it is registered, or `auto`, whatever the letter case."""
    if given == AUTO or given in built_in():
        return given
    names = {name.lower(): name for name in (AUTO, *plugins())}
    if given.lower() not in names:
        raise InputError(f"there is no backend `{given}`", suggestion(given, names), place)
    return names[given.lower()]


@contextmanager
def _calling_plugin(name: str) -> Iterator[None]:
    """Times a block as start-up, and reports any failure in it against that backend."""
    try:
        with clock.stage("startup"), forks.postponed:
            yield
    except TileError as error:
        error.place = error.place or f"backend {name}"
        raise
    except (Exception, SystemExit) as error:
        hint = f"reinstall or remove the package that provides `{plugins()[name].value}`"
        for limit in host.ulimits():
            hint = f"raise `ulimit {limit.option}`; if that is not the cause, {hint}"
        raise DeviceError(f"{type(error).__name__}: {error}", hint, f"backend {name}") from error


@cache
def _backend(name: str) -> Backend:
    libraries.obey_limits()
    with redirect_stdout(sys.stderr):  # standard output may be carrying an array or JSON
        backend = cast(Backend, import_module(built_in()[name]) if name in built_in() else plugins()[name].load())
    if backend.PROTOCOL_VERSION != PROTOCOL_VERSION:
        message = f"it speaks protocol {backend.PROTOCOL_VERSION}, and this tilecli speaks {PROTOCOL_VERSION}"
        raise DeviceError(message, "upgrade the older of the two")
    if owns_process:
        for variable, value in getattr(backend, "COMMAND_ENVIRONMENT", {}).items():
            os.environ.setdefault(variable, value)
    _imported.append(backend)
    return backend


def hook(name: str, attribute: str) -> Any:
    """Returns one of the optional attributes of a backend's module, or None if it has none or cannot be imported."""
    try:
        with _calling_plugin(name):
            return getattr(_backend(name), attribute, None)
    except TileError:
        return None


def used_libraries() -> list[str]:
    """Returns the modules whose versions the backends that have been imported want in a report."""
    return [module for backend in list(_imported) for module in getattr(backend, "LIBRARIES", ())]


@cache
def devices(name: str) -> list[DeviceInfo]:
    """Returns a backend's devices, of which there is at least one."""
    with _calling_plugin(name):
        backend = _backend(name)
        found = list(backend.devices())
        if not all(isinstance(info, DeviceInfo) for info in found):
            raise TypeError("devices() must give a list of DeviceInfo")
        if not found:
            raise DeviceError("it has no device", f"check its driver, or use --backend {default_backend()}")
        if not getattr(backend, "FORK_SAFE", not any(info.is_gpu for info in found)):
            _driver_owners.setdefault(name, os.getpid())
    return [info._replace(backend=name) for info in found]


def open_device(info: DeviceInfo) -> Device:
    """Starts a device, or returns the one that an earlier job started."""
    if info.backend in _driver_owners and _driver_owners[info.backend] != os.getpid():
        message = "its driver was started before this process was forked, and does not survive a fork"
        hint = f'start processes with multiprocessing.get_context("spawn"), or use the backend {default_backend()}'
        raise DeviceError(message, hint, f"backend {info.backend}")
    if info not in _open:
        with _calling_plugin(info.backend), _opening:
            if info.problem:
                raise DeviceError(f"{info.name} cannot be used: {info.problem}", "see `tilecli backends` for others")
            if info not in _open:
                device = _backend(info.backend).open_device(info)
                if not isinstance(device, Device):
                    raise TypeError(f"open_device gave {type(device).__name__}, not a Device")
                _open[info] = device
    return _open[info]


def _matching(name: str, wanted: str | None) -> list[DeviceInfo]:
    """Returns the devices with this number, or this text in their name, GPUs first."""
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


def _passed_over(failure: TileError) -> str:
    return f"passed over {failure}"


def requested(backend: str | None, device: str | None) -> tuple[str, str | None]:
    """Returns the backend and the device that the options, or else the environment, name."""
    name = backend_name(backend or os.environ.get("TILECLI_BACKEND") or AUTO, None if backend else "TILECLI_BACKEND")
    return name, device or os.environ.get("TILECLI_DEVICE") or None


def _on_accelerator(name: str, wanted: str | None, failures: list[TileError]) -> Choice:
    """Starts a backend's first GPU that works. With a device named, a built-in backend may offer a processor too."""
    candidates = [info for info in _matching(name, wanted) if info.is_gpu or (wanted and name in built_in())]
    if not candidates:
        raise DeviceError("it has no GPU", place=f"backend {name}")
    reason = f"it has device `{wanted}`" if wanted else "enough arithmetic to repay a GPU's start-up"
    return _first_to_start(candidates, reason, *map(_passed_over, failures))


def choose(backend: str | None = None, device: str | None = None, flops: float = 0.0) -> Choice:
    """Chooses and starts the device for a job with so much arithmetic. A named backend never falls back."""
    name, wanted = requested(backend, device)
    if name != AUTO:
        return _first_to_start(_matching(name, wanted))
    if wanted is None and (not flops or flops < GPU_FROM_FLOPS_PER_CORE * core_count()):
        return Choice(host_device(), "too little arithmetic to repay a GPU's start-up and transfers")
    if wanted is None and any(limit.free < _ROOM_FOR_DRIVERS for limit in host.ulimits()):
        return Choice(host_device(), "a ulimit leaves too little memory for a GPU's driver")
    failures: list[TileError] = []
    for name in plugins():
        try:
            if name != default_backend():
                return _on_accelerator(name, wanted, failures)
        except TileError as failure:
            failures.append(failure)
    try:
        return _first_to_start(_matching(default_backend(), wanted), *map(_passed_over, failures))
    except DeviceError as failure:
        if wanted is None:
            raise
        message = "; ".join(map(str, [*failures, failure]))
        raise DeviceError(message, "`tilecli backends` lists the devices") from failure
