"""Runs a batch's jobs, and keeps their records in the file's order."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tilecli.batch.resuming import Agenda
from tilecli.batch.state import Journal
from tilecli.batch.steps import Step
from tilecli.errors import TileError
from tilecli.files import FileStorage
from tilecli.jobs.running import Job, Session, run_job
from tilecli.reports.records import Display, Interrupted, Outcome, Record, stacked
from tilecli.reports.text import printable
from tilecli.views import View

# With more jobs than this that have something to show, only those that fail show it.
_MOST_DISPLAYS = 10


@dataclass
class _BatchSession(Session):
    is_checked: bool = True
    # For an operand's spelling, a view or the spelling of the file that holds it.
    stand_ins: Mapping[str, Any] = field(default_factory=dict)

    def open(self, operand: Any, folder: str = "") -> View:
        return super().open(self.stand_ins.get(operand, operand), folder)


class Task(NamedTuple):
    """All that a process needs to run one job, but for the results that it takes from memory."""

    job: Job
    # The files of the `$name` operands that have one.
    spellings: dict[str, str]
    journal: Journal | None
    keeps_result: bool
    shows: bool

    def perform(self, views: Mapping[str, View], **session: Any) -> Outcome:
        journal = self.journal
        try:
            if journal and journal.is_applied():
                return Outcome([Record(self.job.command, self.job.name, message="an earlier attempt had applied it")])
        except TileError as error:
            return Outcome([Record(self.job.command, self.job.name).fail(error)])
        hook = journal.before_commit if journal and journal.destroys_input else None
        stand_ins = {**self.spellings, **views}
        wanted = _BatchSession(
            keeps_results=self.keeps_result, previews=self.shows, before_commit=hook, stand_ins=stand_ins, **session
        )
        outcome = run_job(self.job, wanted)
        if journal and not outcome.exit_code:
            journal.after_commit()
        if not (self.shows or outcome.exit_code):
            outcome.display = None
        return outcome


class Tally:
    """What has become of each job so far, and so whether the next may run."""

    def __init__(self, agenda: Agenda, session: Session, *, keep_going: bool) -> None:
        self.agenda, self.due = agenda, agenda.due
        self._session, self.keeps_going = session, keep_going
        self._outcomes = {step: Outcome([step.skipped(reason)]) for step, reason in agenda.skipped.items()}
        self._missing: set[Step] = set()
        self._first_failure: Step | None = None
        showing = {step for step in self.due if not (step.result and (step.output or step.is_used))}
        self._showing = showing if session.previews and len(showing) <= _MOST_DISPLAYS else set()

    def task(self, step: Step, *, keeps_result: bool) -> Task:
        links = step.links.items()
        spellings = {name: link.source.output for name, link in links if link.source.output and name.startswith("$")}
        return Task(step.job, spellings, self.agenda.journals.get(step), keeps_result, step in self._showing)

    def may_start(self, step: Step) -> bool:
        """If it may not, it is recorded as skipped."""
        # A file is not replaced while an operation that failed has yet to read it.
        if any(other in self._missing and other.result for other in (*step.sources, *step.after)):
            reason = "a job that it depends on did not succeed"
        elif self._first_failure and self._first_failure.index < step.index and not self.keeps_going:
            reason = "an earlier job failed; --keep-going runs the rest"
        else:
            self._session.announce(f"job {self.count_finished + 1:,} of {len(self.due):,}: {step.label}")
            return True
        self._missing.add(step)
        self._outcomes[step] = Outcome([step.skipped(reason)])
        return False

    @property
    def count_finished(self) -> int:
        return len(self._outcomes) - len(self.agenda.skipped)

    def progress(self, share_of_job: float = 0.0) -> None:
        if self._session.progress:
            self._session.progress((self.count_finished + share_of_job) / len(self.due))

    def note(self, step: Step, outcome: Outcome) -> None:
        for record in outcome.records:
            if outcome.seconds is not None and step.job.name:  # one of many
                record.name = f"{step.job.name}: {record.label}"
            step.described(record)
            if record.exit_code:
                record.message = f"{step.place}: job `{record.label}`: {record.message}"
        if outcome.exit_code:
            self._missing.add(step)
            self._first_failure = min(self._first_failure or step, step, key=lambda each: each.index)
        self._outcomes[step] = replace(outcome, result=None)
        self.progress()

    def outcome(self, why_unrun: str = "the batch was interrupted") -> Outcome:
        whole, displays = Outcome([]), list[Display]()
        for step in self.agenda.steps:
            outcome = self._outcomes.get(step) or Outcome([step.skipped(why_unrun)])
            whole.records += outcome.records
            whole.versions |= outcome.versions
            if outcome.display and (not outcome.exit_code or len(displays) < 2 * _MOST_DISPLAYS):
                displays.append(_headed(f"{step.label} ({step.place})", outcome.display))
        whole.display = stacked(displays)
        return whole


def _headed(heading: str, display: Display) -> Display:
    def headed() -> Any:
        from rich.console import Group
        from rich.text import Text

        return Group(Text(printable(heading), style="bold"), display(), Text())

    return headed


def run_here(tally: Tally) -> None:
    """One job after another. A result is kept from its job until its last use."""
    uses = Counter(link.source for step in tally.due for link in step.links.values() if not link.needs_file)
    kept: dict[Step, View] = {}
    kept_bytes = 0

    def run(step: Step) -> int:
        """Returns the bytes that it adds to those kept."""
        links = step.links.items()
        views = {name: kept[link.source] for name, link in links if link.source in kept and not link.needs_file}
        task = tally.task(step, keeps_result=uses[step] > 0)
        try:
            outcome = task.perform(views | step.streams, progress=tally.progress, kept=kept_bytes)
        except Interrupted as interruption:
            tally.note(step, interruption.outcome)
            raise
        tally.note(step, outcome)
        if outcome.result and task.keeps_result:
            kept[step] = outcome.result
        return _bytes_in_memory(kept.get(step))

    for step in tally.due:
        if tally.may_start(step):
            kept_bytes += run(step)
        for source, needs_file in step.links.values():
            uses[source] -= not needs_file
            if not uses[source]:
                kept_bytes -= _bytes_in_memory(kept.pop(source, None))


def _bytes_in_memory(view: View | None) -> int:
    return view.nbytes if view and not isinstance(view.memory, FileStorage) else 0
