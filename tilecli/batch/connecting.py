"""Starts or joins a Dask cluster, and makes sure that its workers can do the batch."""

import asyncio
import logging
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, rpc

import tilecli
from tilecli.backend import registry
from tilecli.batch import workers
from tilecli.batch.tasks import Task
from tilecli.errors import ENDING_SIGNALS, DeviceError, InputError
from tilecli.system.threads import core_count

_LOOPBACK = "127.0.0.1"
_CLOSING_SECONDS = 2
_CONNECT_TIMEOUT = "distributed.comm.timeouts.connect"


def patience() -> float:
    """Returns how long a scheduler may be silent or without workers: Dask's own setting, which users can change."""
    return float(parse_timedelta(dask.config.get(_CONNECT_TIMEOUT)))


@contextmanager
def connected(count: int | None, address: str | None) -> Iterator[Any]:
    """A client of `count` new workers, or of the scheduler at `address`."""
    with ExitStack() as stack:
        if not os.environ.get("TILECLI_DEBUG"):  # tilecli says what went wrong; Dask's logs would add tracebacks
            logging.disable(logging.CRITICAL)
            stack.callback(logging.disable, logging.NOTSET)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        client = _joined(address) if address else _started(count or 1, stack)
        stack.callback(_close, client)
        yield client


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=_CLOSING_SECONDS)


def _joined(address: str) -> Any:
    async def greet() -> None:
        async with rpc(address, connection_args=Security().get_connection_args("client")) as scheduler:
            await asyncio.wait_for(scheduler.ncores(), patience())

    try:
        asyncio.run(greet())  # a client would wait for ever on a port that accepts it and then says nothing
        return Client(address, timeout=patience(), set_as_default=False)
    except (OSError, TimeoutError) as error:
        hint = "check the address, that `dask scheduler` runs there, and Dask's TLS settings"
        cause = str(error.__cause__ or error).rpartition(">: ")[2] or f"nothing came in {patience():g} s"
        raise DeviceError(f"the scheduler does not answer: {cause}", hint, address) from None
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        hint = "write it like tcp://host:8786; tls:// needs Dask's TLS settings"
        raise InputError(f"cannot use this scheduler: {error}", hint, address) from None


def _started(count: int, stack: ExitStack) -> Any:
    # A cluster runs whatever it is sent, and any user of this machine can reach loopback: so it gets keys of its own.
    security = Security.temporary()
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tilecli-", ignore_cleanup_errors=True))
    quiet = {} if os.environ.get("TILECLI_DEBUG") else {"silence_logs": logging.CRITICAL + 1}
    listening = {"host": _LOOPBACK, "protocol": "tls", "security": security}
    unwatched = {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
    worker = listening | unwatched | quiet | {"nthreads": 1, "memory_limit": 0, "local_directory": scratch}
    settings = {
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
        # Dask would give each BLAS one thread, and set that in this process too.
        "distributed.nanny.pre-spawn-environ": {},
        "temporary-directory": scratch,
    }
    stack.enter_context(dask.config.set(settings))
    specs = {n: {"cls": Nanny, "options": worker | {"env": env}} for n, env in enumerate(shares(count, _gpus()))}
    try:
        with _shielded():
            scheduler = {"cls": Scheduler, "options": listening | unwatched | {"port": 0}}
            cluster = SpecCluster(specs, scheduler, security=security)
            stack.callback(cluster.close)
        return Client(cluster, security=security, set_as_default=False)
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"the local cluster did not start: {error}", "TILECLI_DEBUG=1 shows Dask's log") from None


@contextmanager
def _shielded() -> Iterator[None]:
    """Holds interruptions back, as half a cluster cannot be closed. Processes started here never see Ctrl-C."""
    resource_tracker.ensure_running()  # started later, it would unblock the signal
    held: list[int] = []
    interrupting = {number: handler for number in ENDING_SIGNALS if callable(handler := signal.getsignal(number))}
    for number in interrupting:
        signal.signal(number, lambda arrived, frame: held.append(arrived))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in interrupting.items():
            signal.signal(number, handler)
    if held:
        raise KeyboardInterrupt


def _gpus() -> dict[str, list[str]]:
    """Returns each environment variable that orders a backend's GPUs, with those GPUs as it names them."""
    found = {}
    for name in registry.plugins():
        if variable := registry.hook(name, "VISIBLE_DEVICES"):
            with suppress(DeviceError):
                count, visible = len(registry.devices(name)), os.environ.get(variable)
                found[variable] = (visible.split(",") if visible else [str(number) for number in range(count)])[:count]
    return found


def shares(count: int, gpus: Mapping[str, list[str]]) -> list[dict[str, str]]:
    """Returns each worker's environment: its part of the cores, and the GPUs with its own, the default, first."""
    each, spare = divmod(core_count(), count)
    found = []
    for number in range(count):
        threads = str(max(each + (number < spare), 1))
        found.append(dict.fromkeys(("TILECLI_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), threads))
        for variable, names in gpus.items():
            own = number % len(names)
            found[-1][variable] = ",".join(names[own:] + names[:own])
    return found


def thread_count(client: Any) -> int:
    """Counts the workers' threads, waiting for a first worker. Raises `OSError` if the scheduler is lost."""
    deadline = time.monotonic() + patience()
    while True:
        if client.status != "running":
            raise OSError("the connection was closed")
        if threads := sum(client.sync(client.scheduler.ncores, callback_timeout=patience()).values()):
            return int(threads)
        if time.monotonic() > deadline:
            address = client.scheduler.address
            raise DeviceError("the scheduler has no workers", f"start one with `dask worker {address}`", address)
        time.sleep(0.1)


def check_workers(client: Any, tasks: Iterable[Task]) -> None:
    """A folder that merely exists on a worker may be its own, so each must see a marker that is put there."""

    def inspect(paths: list[str], dask_worker: Any) -> tuple[str, str | None, list[str]]:
        """As a local function, this travels by value, and so works where tilecli is missing."""
        from importlib import import_module, util
        from os.path import exists

        version = import_module("tilecli").__version__ if util.find_spec("tilecli") else None
        return dask_worker.name, version, [path for path in paths if not exists(path)]

    written = {os.path.dirname(each.writes.real_path) for task in tasks for each in task.with_saves if each.writes}
    inputs = {os.path.dirname(r.file.real_path): r.file.real_path for s in tasks for r in s.reads if r.version == 0}
    shown = {path: path for path in inputs.values()}
    with ExitStack() as markers:
        for folder in set(map(_nearest_folder, written)):
            with suppress(OSError):
                marker = markers.enter_context(
                    tempfile.NamedTemporaryFile(dir=folder, prefix=".tilecli-", suffix=".tmp")
                )
                shown[marker.name] = folder
        answers = client.run(inspect, list(shown), on_error="ignore", callback_timeout=patience())
        for name, version, missing in answers.values():
            if version != tilecli.__version__:
                raise workers.other_version(name, version, tilecli.__version__)
            if missing:
                raise workers.unseen(name, shown[missing[0]])


def _nearest_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
