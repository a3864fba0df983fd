"""What a job leaves behind. One record feeds the table and every report format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tilecli.errors import CheckError, TileError
from tilecli.views import Shape, View

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass
class Record:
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
    message: str | None = None
    hint: str | None = None
    exit_code: int = 0
    # What is particular to the command, as JSON values.
    details: dict[str, Any] = field(default_factory=dict)

    def fail(self, error: TileError) -> None:
        self.status = "failed" if isinstance(error, CheckError) else "error"
        self.message, self.hint, self.exit_code = str(error), error.hint, error.exit_code


@dataclass
class Outcome:
    records: list[Record]
    # An operation's result, where it was kept.
    result: View | None = None
    # What a person sees above the timing table.
    display: "Callable[[], RenderableType] | None" = None
    # What --json prints, if not the records.
    document: Any = None

    @property
    def exit_code(self) -> int:
        return max((record.exit_code for record in self.records), default=0)
