"""A progress bar on standard error, which appears only once work has proved long."""

import threading
import time

from tilecli.reports.text import printable

_PATIENCE_SECONDS = 0.5
_FRAME_SECONDS = 0.1


class ProgressBar:
    """The bar is drawn by its own thread, so updates cost nothing, and work that reports none still shows life."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._share: float | None = None
        self._closed = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)
        self._painter.start()

    def update(self, share: float) -> None:
        self._share = share

    def announce(self, label: str) -> None:
        self._label = label

    def close(self) -> None:
        self._closed.set()
        self._painter.join()

    def _paint(self) -> None:
        began = time.monotonic()
        if self._closed.wait(_PATIENCE_SECONDS):
            return
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        bar = progress.Progress(
            progress.BarColumn(24),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=36)),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(printable(self._label), total=None)
        bar.tasks[0].start_time = began
        with bar:
            while not self._closed.is_set():
                # Rich stops the clock of a full bar, and a job may take several passes.
                total, done = (None, 0.0) if self._share is None else (1.0, min(self._share, 0.999))
                bar.update(task, total=total, completed=done, description=printable(self._label), refresh=True)
                self._closed.wait(_FRAME_SECONDS)
