"""The records of jobs. One record feeds the table and every report format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tilecli.errors import CheckError, TileError
from tilecli.views import Shape, View

if TYPE_CHECKING:
    from rich.console import RenderableType

# A function that draws something. It is called only on demand, as rich is slow to import.
Display = Callable[[], "RenderableType"]


def stacked(displays: Sequence[Display]) -> Display | None:
    """Joins displays into one that shows them one below the other."""

    def display() -> "RenderableType":
        from rich.console import Group

        return Group(*(each() for each in displays))

    return display if displays else None


class InterruptionError(TileError):
    """A signal stopped the job."""

    exit_code = 130


@dataclass
class Record:
    """What one job did: its status, its device, its result's type and shape, and where its time went."""

    op: str
    name: str | None = None
    status: Literal["ok", "failed", "error", "skipped"] = "ok"
    backend: str | None = None
    device: str | None = None
    # Why `auto` chose that backend.
    reason: str | None = None
    dtype: str | None = None
    shape: Shape | None = None
    output: str | None = None
    bytes: int = 0
    flops: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: {"kernel": 0.0, "total": 0.0})
    # The stages that ran side by side on several threads; each shows a thread's mean.
    overlapped: list[str] = field(default_factory=list)
    # What went wrong, or why it was skipped.
    message: str | None = None
    # The user's text that is at fault, with carets below it, or the map of a wrong result.
    excerpt: str | None = None
    hint: str | None = None
    exit_code: int = 0
    # In a batch, its FILE:LINE; on a cluster, the worker that ran it.
    place: str | None = None
    worker: str | None = None
    # What is particular to the command, as JSON values.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name or self.op

    def fail(self, error: TileError) -> "Record":
        """Notes the error in this record, and returns the record."""
        self.status = "failed" if isinstance(error, CheckError) else "error"
        self.message, self.hint, self.exit_code = str(error), error.hint, error.exit_code
        self.excerpt = "\n".join(getattr(error, "excerpt", None) or getattr(error, "drawing", ())) or None
        self.details |= getattr(error, "details", {})
        return self


@dataclass
class Outcome:
    """What a command returns: the records of its jobs, and what there is to show of them."""

    records: list[Record]
    # An operation's result, where it was kept. Any later job can take it as an operand, on any device.
    result: View | None = None
    # What a person sees above the timing table.
    display: Display | None = None
    # What --json prints, if not the records.
    document: Any = None
    # False where the display says all that the timing table would.
    shows_table: bool = True
    # The wall time of a command with many records.
    seconds: float | None = None
    # The versions of the libraries that other processes used for it.
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        return max((record.exit_code for record in self.records), default=0)


class Interrupted(KeyboardInterrupt):
    """An interruption that carries the records so far up to the code that writes the reports."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @classmethod
    def during(cls, record: Record) -> "Interrupted":
        """Makes the interruption of a command that has only this record."""
        return cls(Outcome([record.fail(InterruptionError("interrupted"))]))
