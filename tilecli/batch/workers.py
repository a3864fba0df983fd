"""What runs on a Dask worker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import get_worker

import tilecli
from tilecli.backend import registry
from tilecli.batch.running import Task
from tilecli.errors import DeviceError, DiskError, TileError, as_tile_error
from tilecli.host import HostBuffer
from tilecli.reports.formats import versions
from tilecli.reports.records import Outcome, Record
from tilecli.views import View

SHARE_IT = "every worker must see the batch's files at the same paths, on a shared file system"


class Held:
    """A `$name` result. It stays where it was made, and becomes bytes only if Dask moves it to another worker."""

    def __init__(self, view: View) -> None:
        self.view = view

    def __reduce__(self) -> tuple[Any, ...]:
        data = bytearray(self.view.nbytes)
        if data:
            self.view.memory.read(self.view, memoryview(data))
        return _arrived, (self.view.packed(None), data)


def _arrived(layout: View, data: bytearray) -> Held:
    memory = HostBuffer.allocate(len(data))
    memory.window(0, len(data))[:] = data
    return Held(replace(layout, memory=memory))


@dataclass
class Order:
    """No tuple, as Dask would look inside one for tasks."""

    # Checked with each job, as a worker may join in mid-batch.
    version: str
    tasks: list[Task]
    # The spellings of the operands that come from memory, for a task that is alone.
    held: list[str]
    # Whether the workers are numbered from 0 on one machine, and so share out its GPUs.
    is_local: bool


@dataclass
class Delivery:
    outcomes: list[Outcome]
    # Of a task that is alone, if it is wanted.
    result: Held | None = None

    def __sizeof__(self) -> int:
        """Dask sends a job to the worker that has most of its operands' bytes."""
        return self.result.view.nbytes if self.result else 0


def without_result(delivery: Delivery) -> Delivery:
    return Delivery(delivery.outcomes)


def other_version(worker: object, theirs: str | None, ours: str) -> DeviceError:
    found = f"has tilecli {theirs}" if theirs else "does not have tilecli"
    return DeviceError(f"worker {worker} {found}, and this is {ours}", "install the same version everywhere")


def unseen(worker: object, path: str) -> DiskError:
    return DiskError(f"worker {worker} cannot see `{path}`", SHARE_IT)


def perform(order: Order, *sources: Delivery) -> Delivery:
    delivery, worker = Delivery([]), get_worker().name
    for task in order.tasks:
        try:
            views = _operands(order, sources, worker)
            outcome = (_on_own_gpu(task, int(worker)) if order.is_local else task).perform(views)
        except Exception as error:
            outcome = Outcome([Record(task.job.command, task.job.name).fail(as_tile_error(error))])
        for record in outcome.records:
            record.worker = str(worker)
        if outcome.result and task.keeps_result:
            delivery.result = Held(outcome.result)
        # Drawn here, so that only what is shown travels, and none of the arrays that a display may refer to.
        display = outcome.display and partial(_drawn, outcome.display())
        delivery.outcomes.append(replace(outcome, result=None, display=display, versions=versions()))
    return delivery


def _drawn(renderable: Any) -> Any:
    return renderable


def _operands(order: Order, sources: Sequence[Delivery], worker: object) -> dict[str, View]:
    """Those from memory, once this worker is seen to be fit for the job."""
    if order.version != tilecli.__version__:
        raise other_version(worker, tilecli.__version__, order.version)
    if not os.path.isdir(folder := order.tasks[0].job.folder):
        raise unseen(worker, folder)
    views = {}
    for name, source in zip(order.held, sources, strict=True):
        if source.result is None:
            message = f"`{name}` was lost with its worker, and then failed: {source.outcomes[0].records[0].message}"
            raise TileError(message, "go on with --resume")
        views[name] = source.result.view
    return views


def _on_own_gpu(task: Task, number: int) -> Task:
    """CUDA_VISIBLE_DEVICES gives each worker its GPU; OpenCL has nothing like it."""
    arguments = task.job.arguments
    if arguments.get("backend") != "opencl" or "device" in arguments:
        return task
    gpus = [info for info in registry.devices("opencl") if info.is_gpu and not info.problem]
    if len(gpus) < 2:
        return task
    return task._replace(job=task.job._replace(arguments={**arguments, "device": str(gpus[number % len(gpus)].number)}))
