"""Runs an operation on each selected member of its checkpoints, and writes the checkpoint that results."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tilecli.checkpoints.joining import joined, joined_in_order, vectors_of
from tilecli.checkpoints.reading import Shard, verify_checksums
from tilecli.checkpoints.tasks import Progress, Scheduler, Task
from tilecli.declaration.command import Command
from tilecli.errors import InputError, TileError
from tilecli.files.layout import listing
from tilecli.jobs.checkpoints import CheckpointJob, is_elementwise
from tilecli.jobs.requests import Request, StrictRequest
from tilecli.jobs.running import Job, Session, execute
from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import counted, printable
from tilecli.runtime import residency
from tilecli.runtime.executor import Executor
from tilecli.system import clock
from tilecli.views import View

# The most members that are laid end to end at once, each with a view in memory.
_MOST_JOINED = 4096


def run(command: Command, job: Job, session: Session, record: Record) -> Outcome:
    """Does what `run_operation` does, for a job with a checkpoint among its operands."""
    plan = CheckpointJob(command, job.arguments, partial(session.open, folder=job.folder), job.folder)
    result, inputs = plan.result, list(plan.operands.values())
    for path in (result.path, *result.paths(), *(path for each in plan.checkpoints for path in each.paths())):
        session.guard(path)
    work = sum(each.nbytes for each in plan.plans.values())
    record.output, record.bytes = result.path, work + 2 * result.copied_bytes
    record.flops = sum(each.flops for each in plan.plans.values())
    record.dtype = plan.main_type.name
    example = plan.request([member.view() for member in plan.members(next(iter(plan.plans)))])
    executor = session.executor_for(example, record)
    filler = _Filler(plan, executor, replaces_input=session.reaches_input or result.replaces_any(inputs))
    # A matrix routine and a check each plan for all of the memory, and a GPU has one queue.
    is_heavy = record.flops or example.settings.check or executor.memory or executor.device.info.is_gpu
    scheduler = Scheduler(work + result.copied_bytes, session.progress, side_by_side=not is_heavy)
    hook = session.before_commit
    with clock.stage("write"):
        result.write(filler.tasks, scheduler, inputs, (lambda whole: hook([whole])) if hook else None)
    first = plan.checkpoints[0]
    summary = {"computed": len(plan.plans), "copied": len(first.members) - len(plan.plans), "left_out": result.left_out}
    record.details |= {"checkpoint": summary} | filler.details
    return Outcome([record], display=partial(_display, record) if session.previews else None)


def _display(record: Record) -> Any:
    from rich.text import Text

    computed, copied, left_out = record.details["checkpoint"].values()
    text = Text(printable(f"{record.output}: {counted(computed, 'member')} computed, and {copied:,} copied"))
    return text.append(printable(f"; left out: {listing(left_out)}"), "yellow") if left_out else text


class _Filler:
    """Makes the tasks that compute the members, and gathers what they find in `details`."""

    def __init__(self, job: CheckpointJob, executor: Executor, *, replaces_input: bool) -> None:
        self._job, self._executor, self._replaces_input = job, executor, replaces_input
        self.details: dict[str, Any] = {}
        self._lock = threading.Lock()

    def tasks(self, shard: Shard, targets: Mapping[str, View]) -> Iterator[Task]:
        groups = defaultdict[Hashable, list[str]](list)
        for member in shard.members:
            if plan := self._job.plans.get(member.name):
                groups[plan.joins].append(member.name)
        for joins, names in groups.items():
            count = _MOST_JOINED if joins else 1
            for some in (names[first : first + count] for first in range(0, len(names), count)):
                yield Task(sum(self._job.plans[name].nbytes for name in some), partial(self._compute, some, targets))

    def _compute(self, names: Sequence[str], targets: Mapping[str, View], progress: Progress) -> None:
        if len(names) > 1:
            with suppress(InputError):  # one by one, the error names its member
                if self._compute_joined(names, targets, progress):
                    return
        for name in names:
            views = [member.view() for member in self._job.members(name)]
            try:
                self._execute(self._job.request(views), targets[name], progress)
                verify_checksums(views)
            except TileError as error:
                raise self._job.named(error, name) from None

    def _compute_joined(self, names: Sequence[str], targets: Mapping[str, View], progress: Progress) -> bool:
        """Returns False if a vector is not computed as its parts are: on one element, a sum is elementwise too."""
        columns = [vectors_of(map(each.members.__getitem__, names)) for each in self._job.checkpoints]
        vectors = [*map(joined, columns)]
        request, target = self._job.request(vectors), joined_in_order(targets, names, vectors[0].size)
        if not is_elementwise(request) or (request.root.dtype, request.root.shape) != (target.dtype, target.shape):
            return False
        self._execute(request, target, progress)
        verify_checksums(view for views in columns for view in views)
        return True

    def _execute(self, request: Request, target: View, progress: Progress) -> None:
        executor = replace(self._executor, progress=progress)  # a copy counts no other member's temporaries
        request = request._replace(arrays=[residency.direct(array, executor.device) for array in request.arrays])
        found = execute(StrictRequest(*request) if self._replaces_input else request, executor, target)
        with self._lock:
            if "overflows" in found:
                self.details["overflows"] = self.details.get("overflows", 0) + found["overflows"]
            if "check" in found:
                self.details["check"] = _worst_of(self.details.get("check"), found["check"])


def _worst_of(earlier: Mapping[str, Any] | None, latest: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the details of one check that stands for two which have passed."""
    if earlier is None:
        return dict(latest)
    worst = max(earlier, latest, key=lambda check: check["error"] / (check["limit"] or 1) if "error" in check else -1)
    both = {*earlier, *latest}
    counts: dict[str, Any] = {
        key: earlier.get(key, 0) + latest.get(key, 0) for key in ("elements", "unjudged") if key in both
    }
    return {**worst, **counts, "exact": bool(earlier.get("exact") and latest.get("exact"))}
