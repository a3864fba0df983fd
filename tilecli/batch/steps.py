"""A checked batch: its jobs in order, and the results and files that join them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tilecli.jobs.running import Job
from tilecli.reports.records import Record
from tilecli.views import View


@dataclass(eq=False, slots=True)
class File:
    """A file that jobs read or write, however they spell it. Its version n is what its nth writer leaves."""

    real_path: str
    writers: list["Step"] = field(default_factory=list)
    # Those that read the latest version.
    readers: list["Step"] = field(default_factory=list)
    # Whether a job reads what the file held before the batch.
    is_input: bool = False


class Read(NamedTuple):
    file: File
    version: int


class Link(NamedTuple):
    """An operand that is an earlier job's result."""

    source: "Step"
    # Whether it must come from the source's file: it is replaced in place, or read as another type.
    needs_file: bool = False


@dataclass(eq=False, slots=True, repr=False)
class Step:
    index: int
    job: Job
    # FILE:LINE, and what `$name` and --only call it.
    place: str
    name: str | None
    # An operation's result, without its memory.
    result: View | None = None
    # Roughly what it costs, as bytes to move.
    work: float = 0.0
    # Its file, as the batch spells it and as it is shown.
    output: str | None = None
    path: str | None = None
    writes: File | None = None
    reads: list[Read] = field(default_factory=list)
    # By the operands' spellings.
    links: dict[str, Link] = field(default_factory=dict)
    # Operands from pipes, which can be opened only once.
    streams: dict[str, View] = field(default_factory=dict)
    # Jobs that must be over before it starts, although it takes nothing from them.
    after: list["Step"] = field(default_factory=list)
    is_used: bool = False

    @property
    def sources(self) -> list["Step"]:
        return [link.source for link in self.links.values()]

    @property
    def label(self) -> str:
        return self.job.name or self.job.command

    def described(self, record: Record) -> Record:
        """The record, with what the batch knows of the job whether it ran or not."""
        record.place = self.place
        if self.result:
            record.dtype, record.shape, record.output = self.result.dtype.name, self.result.shape, self.path
        return record

    def skipped(self, reason: str) -> Record:
        return self.described(Record(self.job.command, self.job.name, "skipped", message=reason))


def with_sources(steps: list[Step]) -> set[Step]:
    """The steps, and all whose results they take, directly or not."""
    found, pending = set(steps), list(steps)
    while pending:
        new = set(pending.pop().sources) - found
        found |= new
        pending += new
    return found
