"""Decides which jobs run, under --only and --resume.

Each result has a signature: a digest of its job's options and of its operands' signatures, back to the stamps of the
files that the batch starts from. A job is up to date if its output's ledger holds that signature.
"""

import fnmatch
import os
from collections.abc import Collection
from typing import NamedTuple

import tilecli
from tilecli.batch.state import Entry, Journal, State, digest, stamp
from tilecli.batch.steps import File, Step, with_sources
from tilecli.errors import InputError, suggestion

# An in-place job is the same job wherever it runs.
_HOW_IT_RUNS = ("backend", "device", "memory", "check", "explain")


class Agenda(NamedTuple):
    steps: list[Step]
    # Why each of these need not run.
    skipped: dict[Step, str]
    journals: dict[Step, Journal]

    @property
    def due(self) -> list[Step]:
        return [step for step in self.steps if step not in self.skipped]


def selected(steps: list[Step], only: str) -> list[Step]:
    """By name, by the label in the table, or by a comma list of patterns."""
    names = {step: {step.name or step.job.command, step.label} for step in steps}
    if exact := [step for step in steps if only in names[step]]:
        return exact
    chosen = []
    for pattern in only.split(","):
        matching = [step for step in steps if fnmatch.filter(names[step], pattern.strip())]
        if not matching:
            hint = suggestion(pattern, dict.fromkeys(step.name or step.job.command for step in steps[:200]))
            raise InputError(f"--only selects nothing: no job is named `{pattern}`", hint, steps[0].place)
        chosen += matching
    return chosen


def make_agenda(steps: list[Step], state: State, *, only: str | None, resume: bool) -> Agenda:
    """The jobs that --only brings in for their results run only if those are missing or stale."""
    chosen = selected(steps, only) if only else steps
    scope = with_sources(chosen) if only else set(steps)
    forced = set() if resume else set(chosen)
    history = _History(steps, scope, forced, state)
    due = history.due() if resume or only else scope
    listed = [step for step in steps if step in scope]
    skipped = {step: history.why_skipped(step) for step in listed if step not in due}
    return Agenda(listed, skipped, {step: history.journal(step) for step in due if step.writes and step.result})


class _History:
    def __init__(self, steps: list[Step], scope: Collection[Step], forced: Collection[Step], state: State) -> None:
        self._scope, self._forced, self._state = scope, forced, state
        self._entries: dict[Step, Entry] = {}
        self._stamps: dict[File, str] = {}
        self._found: dict[File, Entry] = {}
        # Files whose new contents come from their old: the batch cannot make them again.
        self._changed_in_place: set[File] = set()
        relevant = {read.file for step in scope for read in step.reads} | {step.writes for step in scope}
        for step in steps:
            if (file := step.writes) and file.writers[0] is step:
                if file.is_input and _derives_from(step, file):
                    self._changed_in_place.add(file)
                if file in relevant and step not in forced:
                    ledger = state.ledger(file.real_path)
                    if entry := ledger.current(ledger.entries(may_be_lost=not file.is_input)):
                        self._found[file] = entry
        for step in steps:
            self._entries[step] = self._entry(step)

    def _origin(self, file: File) -> str:
        if file not in self._stamps:
            found = self._found.get(file)
            self._stamps[file] = (found and found.origin) or stamp(file.real_path)
        return self._stamps[file]

    def _before(self, step: Step) -> Entry | None:
        """The version of its output that an in-place job replaces."""
        return next((self._entries[s] for s in step.sources if step.writes and s.writes is step.writes), None)

    def _entry(self, step: Step) -> Entry:
        file, before = step.writes, self._before(step)
        inputs = digest(
            [self._origin(read.file) for read in step.reads if read.version == 0],
            [self._entries[source].signature for source in step.sources],
            os.urandom(16) if step.streams else None,
        )
        options = sorted(step.job.arguments.items())
        writes, origin = before.writes + 1 if before else 1, self._origin(file) if file and file.is_input else ""
        if file not in self._changed_in_place:
            return Entry(writes, digest(tilecli.__version__, step.job.command, options, inputs), origin)
        lasting = digest(before and before.options, step.job.command, [o for o in options if o[0] not in _HOW_IT_RUNS])
        return Entry(writes, digest(origin, lasting), origin, lasting, digest(before and before.inputs, inputs))

    def journal(self, step: Step) -> Journal:
        assert step.writes
        before, ledger = self._before(step), self._state.ledger(step.writes.real_path)
        destroys_input = step.writes.is_input or before is not None
        return Journal(ledger, self._entries[step], before and before.signature, destroys_input=destroys_input)

    def _done(self, file: File) -> int:
        """How many of a file's writers are up to date."""
        found = self._found.get(file)
        if found is None:
            return 0
        last = file.writers[min(found.writes, len(file.writers)) - 1]
        if found.signature == self._entries[last].signature:
            return found.writes
        if file in self._changed_in_place and found.options:
            message = f"`{last.output}` was changed in place by an earlier version of this batch's jobs"
            hint = "put the original file back, or run without --resume to apply the jobs to the file as it is"
            raise InputError(message, hint, last.place)
        return 0

    def due(self) -> set[Step]:
        done = {file: self._done(file) for file in self._found}
        # Each with whether a file depends on it. If none does, it can make do with what its inputs hold now.
        pending: list[tuple[Step, bool]] = []
        for step in self._scope:
            if step.writes and step.result:
                is_stale = self._entries[step].writes > done.get(step.writes, 0)
                pending += [(step, step not in self._forced)] if is_stale or step in self._forced else []
            elif step in self._forced or not step.is_used:
                pending.append((step, False))
        seen = set[tuple[Step, bool]]()
        while pending:
            step, is_saved = task = pending.pop()
            if task in seen:
                continue
            seen.add(task)
            pending += [(source, is_saved) for source in step.sources if not source.writes]
            for file, version in step.reads:
                if version and file not in self._changed_in_place and done.get(file, 0) > version:
                    done[file] = 0
                    pending += [(writer, True) for writer in file.writers if writer in self._scope]
                elif (is_saved or step.writes is file) and self._is_lost(file, version, done):
                    raise _lost_input(step, file.writers[version])
        return {step for step, _ in seen}

    def _is_lost(self, file: File, version: int, done: dict[File, int]) -> bool:
        found = self._found.get(file)
        return done.get(file, 0) > version or bool(version == 0 and found and found.origin and file.writers)

    def why_skipped(self, step: Step) -> str:
        if not step.writes:
            return "the jobs that take its result are up to date"
        if step.writes not in self._changed_in_place:
            return "up to date"
        found = self._found[step.writes]
        if found.inputs == self._entries[step.writes.writers[found.writes - 1]].inputs:
            return "already applied in place"
        return f"already applied to {step.output}, so not again, although an input has changed since"


def _derives_from(step: Step, file: File) -> bool:
    def reads_it(each: Step) -> bool:
        return any(read.file is file for read in each.reads)

    return reads_it(step) or any(map(reads_it, with_sources([step])))


def _lost_input(step: Step, replacer: Step) -> InputError:
    message = f"job `{step.label}` must run, but needs `{replacer.output}` as it was before the job at {replacer.place}"
    hint = "put the original file back" + f", or use --only '{step.label}' to take it as it is" * (step is not replacer)
    return InputError(message, hint, step.place)
