"""Work that comes again on buffers laid out as before is taped, and from then on only replayed."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilecli.backend import tape
from tilecli.views import View

# What a GPU's launches depend on, of a buffer's address.
ALIGNMENT = 16
_MOST_KEPT = 1024


class Recording:
    """Most work comes only once, so taping waits for the second time."""

    def __init__(self) -> None:
        self._has_run = False
        self.tape: tape.Tape | None = None

    def replay(self, buffers: Sequence[Any]) -> bool:
        """Whether that did the work. A tape that these data lead away from is dropped."""
        if (taped := self.tape) and taped.replay(buffers):
            return True
        self.tape = None
        return False

    def run(self, buffers: Sequence[Any], work: Callable[[], None]) -> None:
        if not self._has_run:
            work()
            self._has_run = True
        elif not self.replay(buffers):
            self.tape = tape.record(buffers, work)


# Recordings, and callers' short cuts to them.
known: dict[Hashable, Any] = {}
forget = known.clear
# A forked child cannot use its parent's GPU, and chooses its devices anew.
os.register_at_fork(after_in_child=forget)


def remember(key: Hashable, value: object) -> None:
    if len(known) >= _MOST_KEPT:
        forget()
    known[key] = value


def recording_of(work: Hashable, views: Sequence[View]) -> Recording:
    """`work` tells it from other work on such views."""
    seen: dict[int, int] = {}
    layouts = [
        (view.strides, view.offset, view.memory.address % ALIGNMENT, seen.setdefault(id(view.memory), len(seen)))
        for view in views
    ]
    key = work, *layouts
    found: Recording | None = known.get(key)
    if not found:
        remember(key, found := Recording())
    return found
