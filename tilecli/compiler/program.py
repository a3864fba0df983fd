"""A compiled operation, the launches that it has captured, and the one cache of them."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilecli.backend import tape
from tilecli.compiler.graph import Node
from tilecli.compiler.plan import Plan
from tilecli.runtime.executor import Executor
from tilecli.views import View

# A GPU's launches depend on a buffer's address modulo this.
ALIGNMENT = 16
_MOST_PROGRAMS, _MOST_CAPTURES = 4096, 256


class Capture:
    """A program's launches on one device, for buffers in one layout. Most programs run once, so the second run is
    the one that is captured, and later ones are replayed.

    A replay may fail late, if the data calls for other launches. After the nth failure in a row, 4**n runs are plain.
    """

    def __init__(self) -> None:
        self._plain_runs, self._failures = 1, 0
        self.tape: tape.Tape | None = None

    def replay(self, arguments: Sequence[Any]) -> bool:
        """Takes the scalars and then the buffers, and tells whether the replay did the work."""
        if not (taped := self.tape):
            return False
        if taped.replay(arguments):
            self._failures = 0
            return True
        self.tape, self._failures = None, self._failures + 1
        self._plain_runs = 4**self._failures
        return False

    def run(self, arguments: Sequence[Any], work: Callable[[], object]) -> None:
        if tape.is_recording():  # a capture around this one must see every launch
            work()
        elif self.replay(arguments):
            return
        elif self._plain_runs > 0:
            work()
            self._plain_runs -= 1
        else:
            self.tape = tape.record(arguments, work)


@dataclass(eq=False)
class Program:
    """An operation compiled for its inputs' types and shapes. It holds no data, and serves many scalars' values."""

    # The first output is the operation's result, and has no name.
    outputs: tuple[Node, ...]
    names: tuple[str, ...]
    plan: Plan
    # The indices of the scalars whose values it was compiled for.
    pinned: tuple[int, ...]
    # The index of the input that its result replaces, under --in-place.
    replaced: int | None
    _captures: dict[Hashable, Capture] = field(default_factory=dict)

    def capture(self, executor: Executor, scalars: Sequence[complex], views: Sequence[View]) -> Capture | None:
        """Returns the capture for these inputs and outputs, or None if their launches cannot be replayed."""
        if not executor.can_replay(views):
            return None
        seen: dict[int, int] = {}
        layouts = [
            (view.strides, view.offset, view.memory.address % ALIGNMENT, seen.setdefault(id(view.memory), len(seen)))
            for view in views
        ]
        key = executor.device, None if self.plan.replays_any_scalars else repr(scalars), *layouts
        if (found := self._captures.get(key)) is None:
            if len(self._captures) >= _MOST_CAPTURES:
                self.drop_captures()
            found = self._captures[key] = Capture()
        return found

    def drop_captures(self) -> None:
        """Drops its captures, so that a fast path which still refers to one misses."""
        dropped, self._captures = self._captures, {}
        for capture in list(dropped.values()):
            capture.tape = None


class ProgramCache:
    """Programs by their signature: the command, its options, its arrays' types and shapes, and its scalars' traits."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}

    def get(self, signature: Hashable, scalars: Sequence[complex], compile: Callable[[], Program]) -> Program:
        """Returns the program that serves these scalars, compiling it if there is none."""

        def with_values(pinned: Sequence[int]) -> Hashable:
            return signature, repr([(index, scalars[index]) for index in pinned])  # the text tells -0.0 from 0.0

        found = self._programs.get(signature)
        if found and found.pinned:
            found = self._programs.get(with_values(found.pinned))
        if not found:
            found = compile()
            if len(self._programs) >= _MOST_PROGRAMS:
                self.clear()
            self._programs[signature] = self._programs[with_values(found.pinned)] = found
        return found

    def clear(self) -> None:
        dropped, self._programs = self._programs, {}
        for program in list(dropped.values()):
            program.drop_captures()


programs = ProgramCache()
# A forked child cannot use its parent's GPU, and chooses its devices anew.
os.register_at_fork(after_in_child=programs.clear)
