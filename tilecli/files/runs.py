"""Moves a strided view between a file and packed memory, as runs of adjacent bytes."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tilecli.files.sources import read_at, write_at
from tilecli.views import View


class Runs(NamedTuple):
    start: int
    length: int
    # The count and the step in bytes of each loop around a run, outermost first.
    loops: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, view: View, start: int) -> "Runs":
        width = length = view.dtype.size
        loops: list[tuple[int, int]] = []
        for axis in reversed(view.storage_order):
            count, step = view.shape[axis], view.strides[axis] * width
            if not loops and step == length:
                length *= count
            elif loops and step == loops[0][0] * loops[0][1]:
                loops[0] = (loops[0][0] * count, loops[0][1])
            else:
                loops.insert(0, (count, step))
        return cls(start + view.offset * width, length, tuple(loops))

    @property
    def stop(self) -> int:
        return self.start + self.length + sum((count - 1) * max(step, 0) for count, step in self.loops)

    def positions(self) -> Iterator[int]:
        return (self.start + sum(shifts) for shifts in product(*(range(0, n * step, step) for n, step in self.loops)))


def gather(descriptor: int, runs: Runs, into: memoryview) -> None:
    for index, position in enumerate(runs.positions()):
        if read_at(descriptor, into[index * runs.length : (index + 1) * runs.length], position) < runs.length:
            raise EOFError


def scatter(descriptor: int, runs: Runs, data: memoryview) -> None:
    for index, position in enumerate(runs.positions()):
        write_at(descriptor, data[index * runs.length : (index + 1) * runs.length], position)
