"""A checked batch: its jobs in order, and the results and files that join them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tilecli.jobs.running import Job
from tilecli.reports.records import Record
from tilecli.views import View

if TYPE_CHECKING:
    from tilecli.checkpoints.reading import Checkpoint


@dataclass(eq=False, slots=True)
class File:
    """A file that jobs read or write, however they spell it. Its version n is what its nth writer leaves."""

    real_path: str
    # Its path from the batch's folder, as the batch first gives it.
    spelling: str
    writers: list["Task"] = field(default_factory=list)
    # The tasks that read the latest version.
    readers: list["Task"] = field(default_factory=list)
    # Whether a job reads what the file held before the batch.
    is_input: bool = False


class Read(NamedTuple):
    """A task's use of a file, after `version` tasks have written it."""

    file: File
    version: int


class Link(NamedTuple):
    """An operand that is an earlier job's result."""

    producer: "Task"
    # Whether it must come from the producer's file: it is replaced in place, or read as another type.
    needs_file: bool = False


@dataclass(eq=False, slots=True, repr=False)
class Task:
    """One job as a node of the batch's dependency graph. It writes at most one file.

    Each further file of a job has a task of its own among the job's `saves`, which never runs by itself.
    """

    index: int
    job: Job
    # FILE:LINE, and what `$name` and --only call it.
    place: str
    name: str | None
    # An operation's result, without its memory.
    result: View | None = None
    # Roughly what it costs, as bytes to move.
    work: float = 0.0
    # Its output, as the batch spells it and as it is shown.
    output: str | None = None
    path: str | None = None
    writes: File | None = None
    reads: list[Read] = field(default_factory=list)
    # Its operands that are earlier results, by their spellings.
    links: dict[str, Link] = field(default_factory=dict)
    # Operands from pipes, which can be opened only once.
    streams: dict[str, View] = field(default_factory=dict)
    # Jobs that must be over before it starts, although it takes nothing from them.
    after: list["Task"] = field(default_factory=list)
    # Whether a later job takes its result.
    is_used: bool = False
    # Whether its result, or one made from it, replaces an input of the batch. Every overflow in it is then an error.
    reaches_input: bool = False
    # Under `each`: what identifies its output as this sweep's, and whether the sweep's pattern matches that output.
    sweep: str = ""
    is_own_match: bool = False
    # The name under which `each` found its output and left it out, taking it for the result of an earlier run.
    passed_over: str = ""
    saves: list["Task"] = field(default_factory=list)
    # For one of `saves`, the task that runs its job.
    saved_by: "Task | None" = None
    # The arrays in its file by their members' names, and the index of the last among its job's outputs.
    members: dict[str, View] = field(default_factory=dict)
    last_output: int = 0
    # The members of its result, if that is a checkpoint. `result` then has only their commonest type.
    checkpoint: "Checkpoint | None" = None

    @property
    def runner(self) -> "Task":
        return self.saved_by or self

    @property
    def with_saves(self) -> list["Task"]:
        return [self, *self.saves]

    @property
    def has_output(self) -> bool:
        return bool(self.output or self.saves)

    @property
    def is_verdict(self) -> bool:
        return self.job.command == "compare" or "judge" in self.job.arguments

    @property
    def prerequisites(self) -> list["Task"]:
        """The jobs that must be over before it starts."""
        return [task.runner for task in (*self.producers, *self.after)]

    @property
    def producers(self) -> list["Task"]:
        return [link.producer for link in self.links.values()]

    @property
    def label(self) -> str:
        return self.job.name or self.job.command

    def described(self, record: Record) -> Record:
        """Returns the record, with what the batch knows of the job whether it ran or not."""
        record.place = self.place
        if self.result:
            record.dtype, record.shape, record.output = self.result.dtype.name, self.result.shape, self.path
            record.shape = None if self.checkpoint else record.shape
        return record

    def skipped(self, reason: str) -> Record:
        return self.described(Record(self.job.command, self.job.name, "skipped", message=reason))


def with_producers(tasks: list[Task]) -> set[Task]:
    """Returns these tasks, and all whose results they take, directly or not."""
    found, pending = set(tasks), list(tasks)
    while pending:
        new = {producer.runner for producer in pending.pop().producers} - found
        found |= new
        pending += new
    return found
