"""A join of plain maps is one step, so that a file gets whole rows rather than each piece's short runs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tilecli.compiler import reducing
from tilecli.compiler.assembly import JoinStep
from tilecli.compiler.fusion import Placed
from tilecli.compiler.graph import Node
from tilecli.compiler.layouts import Part
from tilecli.compiler.overflow import Overflows
from tilecli.compiler.steps import MapStep, Scalars, Stored, view_of
from tilecli.runtime.executor import Executor
from tilecli.views import View

Step = TypeVar("Step")


class ConcatStep(NamedTuple):
    """Maps that together fill one node, each a run of indices on the same axis."""

    nodes: tuple[Node, ...]
    reads: tuple[Placed, ...]
    maps: tuple[MapStep, ...]
    places: dict[Node, Part]
    axis: int

    def run(self, executor: Executor, stored: Stored, scalars: Scalars, overflows: Overflows | None) -> None:
        whole = stored[self.nodes[0]]
        stored = {**stored, **{node: place.of(whole) for node, place in self.places.items()}}
        inputs = [view_of(placed, stored, step.shape) for step in self.maps for placed in step.reads]
        if executor.holds(whole) or math.prod(whole.shape[self.axis :]) > reducing.longest_row(
            executor, [*inputs, whole]
        ):
            for step in self.maps:
                step.run(executor, stored, scalars, overflows)
            return
        overflowed, whole_axes = set[int](), len(whole.shape) - self.axis

        def room(node: Node, rows: View) -> View:
            start = self.places[node].first[self.axis]
            return rows[(slice(start, start + node.shape[self.axis]), *[slice(None)] * (whole_axes - 1))]

        def work(chunk: list[View]) -> None:
            views = iter(chunk)
            for number, step in enumerate(self.maps):
                own, outputs = [next(views) for _ in step.reads], [room(node, chunk[-1]) for node in step.nodes]
                if step.launch(executor, stored, scalars, own, outputs):
                    overflowed.add(number)

        executor.stream(inputs, [whole], work, whole_axes)
        for number in sorted(overflowed):
            self.maps[number].report_overflows(executor, stored, scalars, overflows)


def with_concatenations(steps: Sequence[Step], reads: Sequence[Sequence[Placed]]) -> "list[Step | ConcatStep]":
    """Returns the steps with each join made one with its pieces, if those are plain maps that nothing else reads."""
    readers = Counter(node for each in reads for node in {placed.node for placed in each})
    maps = {node: step for step in steps if isinstance(step, MapStep) for node in step.nodes if readers[node] == 1}
    merged: dict[int, ConcatStep | None] = {}
    for join in (step for step in steps if isinstance(step, JoinStep) and len(step.reads) > 1):
        places = {placed.node: place for placed, place in zip(join.reads, join.places, strict=True) if place}
        own = tuple({id(maps[node]): maps[node] for node in places if node in maps}.values())
        if {node for step in own for node in step.nodes} == {placed.node for placed in join.reads}:
            axis = next(axis for axis, start in enumerate([*places.values()][-1].first) if start)
            inputs = tuple(placed for step in own for placed in step.reads)
            merged |= dict.fromkeys(map(id, own)) | {id(join): ConcatStep(join.nodes, inputs, own, places, axis)}
    return [found for step in steps if (found := merged.get(id(step), step)) is not None]
