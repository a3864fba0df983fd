"""Reads many short runs that lie close together, as in `x[::2]`, by reading what spans them and picking them out."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecli.files.runs import WIDEST_GAP, Runs
from tilecli.files.sources import PIECE

# Fills a buffer with the bytes from a position on.
Reader = Callable[[memoryview, int], None]


def gather(read: Reader, runs: Runs, into: memoryview) -> None:
    """Reads the runs into packed memory, skipping every gap that is wider than `WIDEST_GAP`."""
    kind = f"u{runs.length}" if runs.length in (1, 2, 4, 8) else f"V{runs.length}"
    target = np.frombuffer(into, kind).reshape([count for count, _ in runs.loops])
    _fill(read, runs, target, memoryview(np.empty(PIECE, np.uint8).data))


def _fill(read: Reader, runs: Runs, target: NDArray[Any], buffer: memoryview) -> None:
    if not runs.loops:
        read(memoryview(target.reshape(1).view(np.uint8).data), runs.start)
        return
    (count, step), *inner = runs.loops
    span = _close_span(runs)
    if span is not None and span <= len(buffer):
        lowest = runs.stop - span
        read(buffer[:span], lowest)
        steps = [each for _, each in runs.loops]
        target[...] = np.ndarray(target.shape, target.dtype, buffer, runs.start - lowest, steps)
    elif span is None or count == 1:
        for index in range(count):
            _fill(read, Runs(runs.start + index * step, runs.length, tuple(inner)), target[index, ...], buffer)
    else:
        for first, stop in ((0, count // 2), (count // 2, count)):
            half = Runs(runs.start + first * step, runs.length, ((stop - first, step), *inner))
            _fill(read, half, target[first:stop], buffer)


def _close_span(runs: Runs) -> int | None:
    """Returns the bytes from the lowest run to the end of the highest, or None if a gap between them is wide."""
    span = runs.length
    for count, step in reversed(runs.loops):
        if count > 1 and abs(step) - span > WIDEST_GAP:
            return None
        span += (count - 1) * abs(step)
    return span
