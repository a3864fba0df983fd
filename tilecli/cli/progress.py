"""A progress bar on standard error, which appears only once work has proved long."""

import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE_SECONDS = 0.5


class ProgressBar:
    def __init__(self, label: str) -> None:
        self._label = label
        self._began = time.monotonic()
        self._bar: Progress | None = None
        self._lock = threading.Lock()

    def update(self, share: float) -> None:
        if time.monotonic() - self._began < _PATIENCE_SECONDS:
            return
        with self._lock:
            if self._bar is None:
                from rich.console import Console
                from rich.progress import Progress

                self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                self._bar.add_task(self._label, total=1.0)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=share)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
