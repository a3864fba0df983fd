"""Runs a batch's jobs, and collects their records in the file's order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tilecli.batch.journal import Journal
from tilecli.batch.resuming import Agenda
from tilecli.batch.tasks import Task
from tilecli.errors import CheckError, TileError
from tilecli.files import FileStorage
from tilecli.files.operands import part_of
from tilecli.files.spelling import split_indexes
from tilecli.jobs.running import Job, Session, run_job
from tilecli.reports.records import Display, Interrupted, Outcome, Record, stacked
from tilecli.reports.text import printable
from tilecli.views import View

# With more jobs than this that have something to show, only those that fail show it.
_MOST_DISPLAYS = 10


@dataclass
class _BatchSession(Session):
    """A session that opens earlier jobs' results in place of the operands that name them."""

    is_checked: bool = True
    # For an operand's spelling, a view or the spelling of the file that holds it.
    stand_ins: Mapping[str, Any] = field(default_factory=dict)

    def open(self, operand: Any, folder: str = "") -> View:
        name, indexes = split_indexes(operand, self.stand_ins.__contains__) if isinstance(operand, str) else ("", [])
        if indexes and name.startswith("$") and name in self.stand_ins:
            return part_of(super().open(self.stand_ins[name], folder), indexes)
        return super().open(self.stand_ins.get(operand, operand), folder)


class WorkItem(NamedTuple):
    """All that a process needs to run one job, but for the results that it takes from memory."""

    job: Job
    # The files of the `$name` operands that have one.
    spellings: dict[str, str]
    journals: list[Journal]
    keeps_result: bool
    shows: bool
    reaches_input: bool

    def perform(self, views: Mapping[str, View], **session: Any) -> Outcome:
        def before_commit(files: Sequence[View | str | None]) -> None:
            for journal in self.journals:
                journal.before_commit(files)

        try:
            if any(journal.is_applied() for journal in self.journals):
                return Outcome([Record(self.job.command, self.job.name, message="an earlier attempt had applied it")])
        except TileError as error:
            return Outcome([Record(self.job.command, self.job.name).fail(error)])
        stand_ins = {**self.spellings, **views}
        wanted = _BatchSession(
            keeps_results=self.keeps_result,
            previews=self.shows,
            before_commit=before_commit,
            stand_ins=stand_ins,
            reaches_input=self.reaches_input,
            **session,
        )
        outcome = run_job(self.job, wanted)
        for journal in () if outcome.exit_code else self.journals:
            journal.after_commit()
        if not (self.shows or outcome.exit_code):
            outcome.display = None
        return outcome


class RunLog:
    """What has become of each job so far, and so whether the next may run."""

    def __init__(self, agenda: Agenda, session: Session, *, keep_going: bool) -> None:
        self.agenda, self.due = agenda, agenda.due
        self._session, self.printer, self.keeps_going = session, session.printer, keep_going
        self._outcomes = {task: Outcome([task.skipped(reason)]) for task, reason in agenda.skipped.items()}
        self._missing: set[Task] = set()
        self._first_failure: Task | None = None
        showing = {task for task in self.due if not (task.result and (task.has_output or task.is_used))}
        self._showing = showing if session.previews and len(showing) <= _MOST_DISPLAYS else set()

    def work_item(self, task: Task, *, keeps_result: bool) -> WorkItem:
        links = task.links.items()
        spellings = {
            name: link.producer.output for name, link in links if link.producer.output and name.startswith("$")
        }
        journals = self.agenda.journals[task]
        return WorkItem(task.job, spellings, journals, keeps_result, task in self._showing, task.reaches_input)

    def may_start(self, task: Task) -> bool:
        """Tells whether a job may run, after the failures so far. One that may not is recorded as skipped."""
        # A file is not replaced while an operation that failed has yet to read it.
        if any(other in self._missing and other.result for other in task.prerequisites):
            reason = "a job that it depends on did not succeed"
        elif self._first_failure and self._first_failure.index < task.index and not self.keeps_going:
            reason = "an earlier job failed; --keep-going runs the rest"
        else:
            self._session.announce(f"job {self.count_finished + 1:,} of {len(self.due):,}: {task.label}")
            return True
        self._missing.add(task)
        self._outcomes[task] = Outcome([task.skipped(reason)])
        return False

    @property
    def count_finished(self) -> int:
        return len(self._outcomes) - len(self.agenda.skipped)

    def progress(self, share_of_job: float = 0.0) -> None:
        if self._session.progress:
            self._session.progress((self.count_finished + share_of_job) / len(self.due))

    def note(self, task: Task, outcome: Outcome) -> None:
        for record in outcome.records:
            if outcome.seconds is not None and task.job.name:  # one of many
                record.name = f"{task.job.name}: {record.label}"
            task.described(record)
            if record.exit_code:
                record.message = f"{task.place}: job `{record.label}`: {record.message}"
        if outcome.exit_code in (0, CheckError.exit_code):
            self.agenda.note_verdict(task, not outcome.exit_code)
        if outcome.exit_code:
            self._missing.add(task)
            self._first_failure = min(self._first_failure or task, task, key=lambda each: each.index)
        self._outcomes[task] = replace(outcome, result=None)
        self.progress()

    def outcome(self, why_unrun: str = "the batch was interrupted") -> Outcome:
        whole, displays = Outcome([]), list[Display]()
        for task in self.agenda.tasks:
            outcome = self._outcomes.get(task) or Outcome([task.skipped(why_unrun)])
            whole.records += outcome.records
            whole.versions |= outcome.versions
            if outcome.display and (not outcome.exit_code or len(displays) < 2 * _MOST_DISPLAYS):
                displays.append(_headed(f"{task.label} ({task.place})", outcome.display))
        whole.display = stacked(displays)
        return whole


def _headed(heading: str, display: Display) -> Display:
    def headed() -> Any:
        from rich.console import Group
        from rich.text import Text

        return Group(Text(printable(heading), style="bold"), display(), Text())

    return headed


def run_here(log: RunLog) -> None:
    """Runs the jobs one after another in this process. A result is live from its job until its last use."""
    uses = Counter(link.producer for task in log.due for link in task.links.values() if not link.needs_file)
    live: dict[Task, View] = {}
    live_bytes = 0

    def run(task: Task) -> int:
        """Runs one job, and returns the bytes that its result adds to the live ones."""
        links = task.links.items()
        views = {name: live[link.producer] for name, link in links if link.producer in live and not link.needs_file}
        item = log.work_item(task, keeps_result=uses[task] > 0)
        try:
            outcome = item.perform(
                views | task.streams, progress=log.progress, live_bytes=live_bytes, printer=log.printer
            )
        except Interrupted as interruption:
            log.note(task, interruption.outcome)
            raise
        log.note(task, outcome)
        if outcome.result and item.keeps_result:
            live[task] = outcome.result
        return _bytes_in_memory(live.get(task))

    for task in log.due:
        if log.may_start(task):
            live_bytes += run(task)
        for producer, needs_file in task.links.values():
            uses[producer] -= not needs_file
            if not uses[producer]:
                live_bytes -= _bytes_in_memory(live.pop(producer, None))


def _bytes_in_memory(view: View | None) -> int:
    return view.nbytes if view and not isinstance(view.memory, FileStorage) else 0
