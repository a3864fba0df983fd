"""The `run` command."""

import os
from importlib import import_module
from types import ModuleType
from typing import Annotated

from tilecli.declaration.command import Backend, DeviceName, Memory, Takes, tool
from tilecli.declaration.parameter_types import DTYPE, FLAG, INTEGER, TEXT, repeatable
from tilecli.errors import DeviceError, InputError, TileError
from tilecli.jobs.running import Session
from tilecli.reports.records import Interrupted, InterruptionError, Outcome, Record
from tilecli_kernels.dtypes import DType

_MOST_WORKERS = 1024
_ASSIGNMENTS = repeatable(TEXT._replace(metavar="NAME=VALUE"))


@tool(many_records=True)
def run(
    session: Session,
    file: Annotated[str, Takes(TEXT, "The batch, in YAML; - is standard input.")],
    *,
    set: Annotated[tuple[str, ...], Takes(_ASSIGNMENTS, "Override one of the batch's `vars`.")] = (),
    dry_run: Annotated[bool, Takes(FLAG, "Check the batch and list its jobs, but run none.")] = False,
    only: Annotated[str | None, Takes(TEXT._replace(metavar="NAME"), "Run this job, and those it needs.")] = None,
    keep_going: Annotated[bool, Takes(FLAG, "After a failure, run the jobs that do not depend on it.")] = False,
    resume: Annotated[bool, Takes(FLAG, "Skip the jobs that are up to date.")] = False,
    workers: Annotated[int | None, Takes(INTEGER, "Run on this many local Dask workers.")] = None,
    scheduler: Annotated[str | None, Takes(TEXT._replace(metavar="ADDRESS"), "Run on this Dask cluster.")] = None,
    dtype: Annotated[DType | None, Takes(DTYPE, "The results' type.")] = None,
    saturate: Annotated[bool | None, Takes(FLAG, "Clamp instead of overflowing.")] = None,
    allow_overflow: Annotated[bool | None, Takes(FLAG, "Let results overflow, as IEEE 754 does.")] = None,
    backend: Backend = None,
    device: DeviceName = None,
    check: Annotated[bool | None, Takes(FLAG, "Verify each result against the reference.")] = None,
    memory: Memory = None,
) -> Outcome:
    """Run a batch of jobs from a YAML file.

    The whole file is checked before any job runs. The options from --dtype on override the file's `defaults`, and a
    job's own keys override both.
    """
    from tilecli.batch import checking, resuming, running, state

    if workers is not None and scheduler:
        raise InputError(
            "--workers and --scheduler go one at a time", "--workers starts a cluster; --scheduler joins one"
        )
    if workers is not None and not 1 <= workers <= _MOST_WORKERS:
        raise InputError(f"{workers} is out of range", f"use 1 to {_MOST_WORKERS} workers", "--workers")
    flags = {"dtype": dtype and dtype.name, "backend": backend, "device": device, "memory": memory}
    flags |= {"saturate": saturate, "allow_overflow": allow_overflow, "check": check}
    given = {name: str(value) for name, value in flags.items() if value is not None}
    cluster = _cluster() if workers or scheduler else None
    file = "/dev/stdin" if file == "-" else file
    folder = os.path.dirname(file) if os.path.isfile(file) and not file.startswith(("/dev/fd/", "/dev/stdin")) else ""
    stored = state.State(file, folder)
    tasks, variables = checking.checked(file, folder, given, set, session)
    agenda = resuming.make_agenda(tasks, stored, only=only, resume=resume)
    if dry_run:
        from tilecli.batch import listing

        return listing.dry_run(agenda, variables)
    agenda.begin()
    log = running.RunLog(agenda, session, keep_going=keep_going)
    try:
        if cluster and log.due:
            cluster.run_there(log, stored, workers, scheduler, session.announce)
        else:
            running.run_here(log)
    except TileError as error:
        outcome = log.outcome("the cluster failed")
        outcome.records.append(Record("run").fail(error))
        return outcome
    except KeyboardInterrupt:
        outcome = log.outcome("the batch was interrupted")
        if outcome.exit_code != InterruptionError.exit_code:  # it came between jobs
            outcome.records += Interrupted.during(Record("run")).outcome.records
        raise Interrupted(outcome) from None
    return log.outcome()


def _cluster() -> ModuleType:
    try:
        import_module("cryptography")
        return import_module("tilecli.batch.cluster")
    except ImportError as error:
        hint = "install tilecli with its `cluster` extra, as in `pip install '.[cluster]'`"
        raise DeviceError(f"a cluster needs `{error.name}`, which is not installed", hint) from None
