"""Runs a planned conversion weight by weight, and records what it lost."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tilecli import files
from tilecli.backend import registry
from tilecli.checkpoints.layers import fused_group
from tilecli.checkpoints.reading import Shard
from tilecli.checkpoints.tasks import Progress, Scheduler, Task
from tilecli.errors import TileError
from tilecli.jobs import quantizing
from tilecli.jobs.quantizing import Loss
from tilecli.jobs.running import Session
from tilecli.reports.preview import preview
from tilecli.reports.records import Outcome, Record
from tilecli.runtime import residency
from tilecli.runtime.executor import Executor
from tilecli.system import clock
from tilecli.tools.quantize.planning import Conversion, Weight
from tilecli.views import View

# Fills the views of a weight's new members from those of its old ones.
Converter = Callable[[Executor, Weight, list[View], list[View]], None]


class Options(NamedTuple):
    check: bool
    backend: str | None
    device: str | None
    memory: int | None
    saturate: bool = False
    allow_overflow: bool = False


class _Run:
    """One job's device, progress bar and record. `extra` is the bytes of a pass before the one that writes."""

    def __init__(self, op: str, job: Conversion, session: Session, options: Options, extra: int = 0) -> None:
        self._job, self._session = job, session
        self.record = record = Record(op, dtype=job.weights[0].new[0].dtype.name)
        record.output = job.result.path if job.result else job.array and job.array.destination.path
        record.bytes = job.work + extra + (job.result.copied_bytes if job.result else 0)
        read = () if isinstance(job.operand, View) else job.operand.paths()
        for path in filter(None, (record.output, *read, *(job.result.paths() if job.result else ()))):
            session.guard(path)
        holder = residency.holder([job.operand]) if isinstance(job.operand, View) else None
        if holder and registry.requested(options.backend, options.device) == (registry.AUTO, None):
            choice = registry.Choice(holder, "its operand is there already")
            self.executor = session.executor_on(choice, record, options.memory)
        else:
            self.executor = session.executor(record, options.backend, options.device, options.memory)
        # A check and a limit on memory each plan for all of it, and a GPU has one queue.
        is_heavy = options.check or options.memory or self.executor.device.info.is_gpu
        self.scheduler = Scheduler(job.work + extra, session.progress, side_by_side=not is_heavy)

    @contextmanager
    def reading(self, weight: Weight, progress: Progress | None) -> Iterator[tuple[Executor, list[View]]]:
        """Yields an executor for one weight, and its old members' views. An error gets the weight as its place."""
        try:
            views = [self._job.view(member) for member in weight.old]
            local = [residency.direct(view, self.executor.device) for view in views]
            yield replace(self.executor, progress=progress), weight.stored.arranged(local) if weight.stored else local
            if weight.old[0].shard.form == "npz" or not self._job.result:  # a result verifies whole files itself
                files.verify_unchanged(views)
        except TileError as error:
            error.place = error.place if error.exit_code > 2 and error.place else self._job.place(weight.name)
            raise

    def convert(
        self, weight: Weight, converter: Converter, targets: Mapping[str, View] | None, progress: Progress
    ) -> None:
        with self.reading(weight, progress) as (executor, old):
            new = [
                executor.temporary(array.dtype, array.shape, old) if targets is None else targets[array.name]
                for array in weight.new
            ]
            converter(executor, weight, old, new)

    def write(self, converter: Converter) -> None:
        job, of_shard = self._job, defaultdict[str, list[Weight]](list)
        for weight in job.weights:
            of_shard[weight.old[0].shard.name].append(weight)

        def tasks(shard: Shard, targets: Mapping[str, View] | None) -> Iterator[Task]:
            for weight in of_shard[shard.name]:
                yield Task(weight.bytes_before + weight.bytes_after, partial(self.convert, weight, converter, targets))

        if job.result:
            hook = self._session.before_commit
            with clock.stage("write"):
                job.result.write(tasks, self.scheduler, [job.operand], (lambda whole: hook([whole])) if hook else None)
        else:
            self.scheduler.run(task for shard in job.original.shards for task in tasks(shard, None))

    def summarise(self, checked: bool) -> None:
        job = self._job
        before = sum(member.nbytes for member in job.original.members.values())
        after = before + sum(weight.bytes_after - weight.bytes_before for weight in job.weights)
        copied = len(job.original.members) - sum(len(weight.old) for weight in job.weights)
        left_out = job.result.left_out if job.result else []
        summary = {"computed": len(job.weights), "copied": copied, "left_out": left_out}
        self.record.details |= {"checkpoint": summary, "bytes_before": before, "bytes_after": after}
        if checked:
            elements = sum(View.dense(None, a.dtype, a.shape).size for weight in job.weights for a in weight.new)
            self.record.details["check"] = {"elements": elements, "exact": True, "unjudged": 0}

    def outcome(self) -> Outcome:
        def display() -> Any:
            from tilecli.tools.quantize.display import summary

            return summary(self.record)

        return Outcome([self.record], display=display if self._session.previews else None)


def _group_maxima(run: _Run, weights: Sequence[Weight], largest: Callable[[Executor, View], float]) -> dict[str, float]:
    """Returns the largest magnitude in each group of layers that servers fuse."""
    maxima, lock = defaultdict[str, float](float), threading.Lock()

    def measure(weight: Weight, progress: Progress) -> None:
        with run.reading(weight, progress) as (executor, (view,)):
            amax, group = largest(executor, view), fused_group(weight.name)
        with lock:
            maxima[group] = max(maxima[group], amax)

    run.scheduler.run(Task(weight.bytes_before, partial(measure, weight)) for weight in weights)
    return maxima


def run_quantize(job: Conversion, session: Session, options: Options) -> Outcome:
    scheme, losses = job.scheme, dict[str, Loss]()
    assert scheme
    twice = job.weights if scheme.has_global_scale else []
    run = _Run("quantize", job, session, options, sum(weight.bytes_before for weight in twice))
    maxima = _group_maxima(run, twice, quantizing.largest_magnitude)
    if options.check:
        from tilecli.reference import quantization as reference

        with clock.stage("check"):
            true_maxima = _group_maxima(run, twice, reference.largest_magnitude)

    def converter(executor: Executor, weight: Weight, old: list[View], new: list[View]) -> None:
        group = fused_group(weight.name)
        g = quantizing.global_scale(maxima.get(group, 0.0))
        losses[weight.name] = quantizing.quantize(executor, scheme, old[0], new, g)
        if options.check:
            with clock.stage("check"):
                reference.check_quantized(executor, scheme, old[0], new, true_maxima.get(group, 0.0))

    run.write(converter)
    rows = [
        {
            "name": weight.name,
            "shape": list(weight.old[0].shape),
            "relative_error": losses[weight.name].relative_error,
            "bytes_before": weight.bytes_before,
            "bytes_after": weight.bytes_after,
        }
        for weight in sorted(job.weights, key=lambda weight: -losses[weight.name].relative_error)
    ]
    total = Loss(*map(sum, zip(*(losses[weight.name] for weight in job.weights), strict=True)))
    run.record.details |= {"scheme": scheme.name, "relative_error": total.relative_error}
    run.summarise(options.check)
    skipped = [{"name": name, "reason": reason} for name, reason in job.skipped.items()]
    run.record.details |= {"members": rows, "skipped": skipped}
    return run.outcome()


def run_dequantize(job: Conversion, session: Session, options: Options) -> Outcome:
    run = _Run("dequantize", job, session, options)

    def converter(executor: Executor, weight: Weight, old: list[View], new: list[View]) -> None:
        assert weight.stored
        block, saturate = weight.stored.block, options.saturate
        quantizing.dequantize(executor, block, old, new[0], watches=not options.allow_overflow, saturate=saturate)
        if options.check:
            with clock.stage("check"):
                from tilecli.reference.quantization import check_dequantized

                check_dequantized(executor, block, old, new[0], saturate=saturate)

    run.summarise(options.check)
    if job.result:
        run.write(converter)
        return run.outcome()
    (weight,) = job.weights
    run.record.shape, (name, dtype, shape) = weight.new[0].shape, weight.new[0]
    progress = session.progress or (lambda share: None)
    if job.array:
        with clock.stage("write"), files.create_outputs([job.array], [*map(job.view, weight.old)]) as targets:
            run.convert(weight, converter, {name: targets[0]}, progress)
            if session.before_commit:
                session.before_commit(targets)
        return Outcome([run.record])
    view = run.executor.lasting(dtype, shape, None)
    run.convert(weight, converter, {name: view}, progress)
    display = preview(view, run.executor) if session.previews else None
    return Outcome([run.record], residency.portable(view, run.executor.device), display)
