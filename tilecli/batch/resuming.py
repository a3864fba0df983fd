"""Decides which jobs run, under --only and --resume."""

import fnmatch
from collections.abc import Callable, Collection
from typing import NamedTuple

from tilecli.batch.history import History
from tilecli.batch.journal import Journal
from tilecli.batch.state import State
from tilecli.batch.tasks import File, Task, with_producers
from tilecli.errors import InputError, suggestion


class Agenda(NamedTuple):
    """The tasks that a run reports on, in the file's order, and which of them it must run."""

    tasks: list[Task]
    # Why each of these need not run.
    skipped: dict[Task, str]
    # For each job, a journal for each of its files.
    journals: dict[Task, list[Journal]]
    # Records that the run has begun. Nothing is written before it is called.
    begin: Callable[[], None]
    # Records whether a job passed or failed.
    note_verdict: Callable[[Task, bool], None]

    @property
    def due(self) -> list[Task]:
        return [task for task in self.tasks if task not in self.skipped]


def selected(tasks: list[Task], only: str) -> list[Task]:
    """Returns the tasks that --only selects: by name, by the label in the table, or by a comma list of patterns."""
    names = {task: {task.name or task.job.command, task.label} for task in tasks}
    if exact := [task for task in tasks if only in names[task] or only.lower() == task.label == task.job.command]:
        return exact
    chosen = []
    for pattern in only.split(","):
        matching = [task for task in tasks if fnmatch.filter(names[task], pattern.strip())]
        if not matching:
            hint = suggestion(pattern, dict.fromkeys(task.name or task.job.command for task in tasks[:200]))
            raise InputError(f"--only selects nothing: no job is named `{pattern}`", hint, tasks[0].place)
        chosen += matching
    return chosen


def make_agenda(tasks: list[Task], state: State, *, only: str | None, resume: bool) -> Agenda:
    """The jobs that --only brings in for their results run only if those are missing or stale."""
    chosen = selected(tasks, only) if only else tasks
    scope = with_producers(chosen) if only else set(tasks)
    forced = set() if resume else set(chosen)
    writers, forced = set(_with_saves(scope)), set(_with_saves(forced))
    history = History(_with_saves(tasks), writers, forced, state)
    due = _due(history, writers, forced) if resume or only else scope
    listed = [task for task in tasks if task in scope]
    skipped = {task: _why_skipped(history, task) for task in listed if task not in due}
    journals = {
        task: [history.journal(each) for each in task.with_saves if each.writes and each.result] for task in due
    }
    return Agenda(listed, skipped, journals, history.begin_run, history.note_verdict)


def _with_saves(tasks: Collection[Task]) -> list[Task]:
    return [each for task in tasks for each in task.with_saves]


def _due(history: History, scope: Collection[Task], forced: Collection[Task]) -> set[Task]:
    """Returns the tasks that are forced or stale, and those that must run again to give them their operands."""
    done = {file: history.count_done(file) for file in history.found}

    def is_lost(file: File, version: int) -> bool:
        found = history.found.get(file)
        return done.get(file, 0) > version or bool(version == 0 and found and found.origin and file.writers)

    # Each task comes with whether a file or a failed verdict rests on it. Others make do with what inputs hold now.
    pending: list[tuple[Task, bool]] = []
    for task in scope:
        if task.writes and task.result:
            is_stale = history.planned[task].writes > done.get(task.writes, 0)
            pending += [(task, task not in forced)] if is_stale or task in forced else []
        elif task in forced:
            pending.append((task, False))
        elif not (task.is_used or task.saves or history.had_verdict(task, passed=True)):
            pending.append((task, history.had_verdict(task, passed=False)))
    seen = set[tuple[Task, bool]]()
    while pending:
        task, is_saved = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        pending += [(producer, is_saved) for producer in task.producers if not producer.writes]
        # A job writes all its files again, which undoes what later jobs have done to them in place.
        for each in task.runner.with_saves:
            if (file := each.writes) and file.writers[0] is each and not file.is_input and done.get(file, 0) > 1:
                done[file] = 0
                pending += [(writer, True) for writer in file.writers if writer in scope]
        for file, version in task.reads:
            if version and file not in history.changed_in_place and done.get(file, 0) > version:
                done[file] = 0
                pending += [(writer, True) for writer in file.writers if writer in scope]
            elif (is_saved or any(each.writes is file for each in task.runner.with_saves)) and is_lost(file, version):
                raise _lost_input(task, file.writers[version])
    return {task.runner for task, _ in seen}


def _why_skipped(history: History, task: Task) -> str:
    if task.is_verdict:
        return "it has passed, and a later job replaces its operand"
    if not task.writes:
        return "up to date" if task.saves else "the jobs that take its result are up to date"
    if task.writes not in history.changed_in_place:
        return "up to date"
    found = history.found[task.writes]
    if found.inputs == history.planned[task.writes.writers[found.writes - 1]].inputs:
        return "already applied in place"
    return f"already applied to {task.output}, so not again, although an input has changed since"


def _lost_input(task: Task, replacer: Task) -> InputError:
    message = f"job `{task.label}` must run, but needs `{replacer.output}` as it was before the job at {replacer.place}"
    hint = f"put the original file back, or use --only '{task.label}' to take it as it is"
    if task.runner is replacer.runner:
        hint = "put the original file back; if the job was killed, that may be the `.tilecli-*.tmp` beside it"
    return InputError(message, hint, task.place)
