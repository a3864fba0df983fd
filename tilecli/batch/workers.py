"""The part of a batch that runs on a Dask worker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import get_worker

import tilecli
from tilecli.backend import registry
from tilecli.batch.running import WorkItem
from tilecli.errors import DeviceError, DiskError, TileError, as_tile_error
from tilecli.host import HostBuffer
from tilecli.reports.formats import versions
from tilecli.reports.records import Outcome, Record
from tilecli.views import View

SHARE_IT = "every worker must see the batch's files at the same paths, on a shared file system"


class RemoteResult:
    """A `$name` result. It stays where it was made, and becomes bytes only if Dask moves it to another worker."""

    def __init__(self, view: View) -> None:
        self.view = view

    def __reduce__(self) -> tuple[Any, ...]:
        data = bytearray(self.view.nbytes)
        if data:
            self.view.memory.read(self.view, memoryview(data))
        return _arrived, (self.view.packed(None), data)


def _arrived(layout: View, data: bytearray) -> RemoteResult:
    memory = HostBuffer.allocate(len(data))
    memory.window(0, len(data))[:] = data
    return RemoteResult(replace(layout, memory=memory))


@dataclass
class Submission:
    """The jobs of one Dask task. It is no tuple, as Dask would look inside one for further tasks."""

    # The client's tilecli. It is checked with each job, as a worker may join in mid-batch.
    version: str
    items: list[WorkItem]
    # The spellings of the operands that come from memory, if there is only one job.
    in_memory: list[str]
    # Whether the workers are numbered from 0 on one machine, and so share out its GPUs.
    is_local: bool


@dataclass
class Reply:
    """What a worker returns for a submission."""

    outcomes: list[Outcome]
    # The result of its only job, if a later one takes it from memory.
    result: RemoteResult | None = None

    def __sizeof__(self) -> int:
        """Dask sends a job to the worker that has most of its operands' bytes."""
        return self.result.view.nbytes if self.result else 0


def without_result(reply: Reply) -> Reply:
    return Reply(reply.outcomes)


def other_version(worker: object, theirs: str | None, ours: str) -> DeviceError:
    found = f"has tilecli {theirs}" if theirs else "does not have tilecli"
    return DeviceError(f"worker {worker} {found}, and this is {ours}", "install the same version everywhere")


def unseen(worker: object, path: str) -> DiskError:
    return DiskError(f"worker {worker} cannot see `{path}`", SHARE_IT)


def perform(submission: Submission, *producers: Reply) -> Reply:
    """Runs a submission's jobs. `producers` hold the results that they take from memory."""
    reply, worker = Reply([]), get_worker().name
    for item in submission.items:
        try:
            views = _operands(submission, producers, worker)
            outcome = (_on_own_gpu(item, int(worker)) if submission.is_local else item).perform(views)
        except Exception as error:
            outcome = Outcome([Record(item.job.command, item.job.name).fail(as_tile_error(error))])
        for record in outcome.records:
            record.worker = str(worker)
        if outcome.result and item.keeps_result:
            reply.result = RemoteResult(outcome.result)
        # Drawn here, so that only what is shown travels, and none of the arrays that a display may refer to.
        display = outcome.display and partial(_drawn, outcome.display())
        reply.outcomes.append(replace(outcome, result=None, display=display, versions=versions()))
    return reply


def _drawn(renderable: Any) -> Any:
    return renderable


def _operands(submission: Submission, producers: Sequence[Reply], worker: object) -> dict[str, View]:
    """Returns the operands that come from memory, or raises if this worker has another version or lacks the files."""
    if submission.version != tilecli.__version__:
        raise other_version(worker, tilecli.__version__, submission.version)
    if not os.path.isdir(folder := submission.items[0].job.folder):
        raise unseen(worker, folder)
    views = {}
    for name, producer in zip(submission.in_memory, producers, strict=True):
        if producer.result is None:
            message = f"`{name}` was lost with its worker, and then failed: {producer.outcomes[0].records[0].message}"
            raise TileError(message, "go on with --resume")
        views[name] = producer.result.view
    return views


def _on_own_gpu(item: WorkItem, number: int) -> WorkItem:
    """Gives a job this worker's GPU, if it names a backend whose GPUs no environment variable orders."""
    arguments = item.job.arguments
    backend = arguments.get("backend", registry.AUTO)
    if backend == registry.AUTO or "device" in arguments or registry.hook(backend, "VISIBLE_DEVICES"):
        return item
    gpus = [info for info in registry.devices(backend) if info.is_gpu and not info.problem]
    if len(gpus) < 2:
        return item
    return item._replace(job=item.job._replace(arguments={**arguments, "device": str(gpus[number % len(gpus)].number)}))
