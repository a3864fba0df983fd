"""Finds where the wrong elements of an array lie: their region, their pattern and a map, in bounded memory."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from tilecli.reference.formats import Array
from tilecli.runtime.chunks import Box
from tilecli.views import Shape

# The most tiles that the map has, down and across.
_MAP = 16, 32
# Which of its rows or columns are hit is recorded for an axis up to this long.
_LONGEST_FOLLOWED = 1 << 22
# Chance arranges fewer wrong elements into any pattern.
_LEAST_FOR_A_TILE, _LEAST_FOR_A_TRIANGLE = 4, 24


class _Lines(NamedTuple):
    """The rows, or the columns, that hold wrong elements."""

    noun: str
    extent: int
    start: int
    stop: int
    # How many they are, and the greatest step that reaches them all. Both are 0 where the axis is too long to follow.
    hit: int
    step: int

    @property
    def span_all(self) -> bool:
        return self.stop - self.start > 0.9 * self.extent and (self.start > 0) == (self.stop < self.extent)

    @property
    def are_adjacent(self) -> bool:
        return self.hit >= 0.75 * (self.stop - self.start)

    def named(self) -> str:
        count = self.stop - self.start
        if count == self.extent:
            return f"all {self.noun}s"
        if self.stop == self.extent or self.start == 0:
            lines = self.noun if count == 1 else f"{count:,} {self.noun}s"
            return f"the {'first' if self.start == 0 else 'last'} {lines}"
        return self.numbered()

    def numbered(self) -> str:
        return f"{self.noun} {self.start}" if self.hit == 1 else f"{self.noun}s {self.start} to {self.stop - 1}"


def _ordinal(number: int) -> str:
    return f"{number}{'th' if 11 <= number % 100 <= 13 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


class Locator:
    """A locator is given the masks of an array's wrong elements, box by box and from any thread."""

    def __init__(self, shape: Shape) -> None:
        self.count, self._shape = 0, shape
        self._full = (1,) * (2 - len(shape)) + shape
        self._lock = threading.Lock()
        self._starts, self._stops = list(self._full), [0] * len(self._full)
        self._hits: list[Array] = []
        sides = zip(self._full[-2:], _MAP, strict=True)
        self._tile = [1 << max(-(-extent // most) - 1, 0).bit_length() for extent, most in sides]
        self._map = np.zeros(
            [-(-extent // side) for extent, side in zip(self._full[-2:], self._tile, strict=True)], int
        )
        # The range of row minus column, and how far from both the last row and the last column a wrong element lies.
        self._depths, self._inset = (math.inf, -math.inf), 0

    def add(self, box: Box, wrong: Array) -> None:
        """Takes the mask of one box. No element may come twice."""
        if not np.any(wrong):
            return
        box = (slice(0, 1),) * (len(self._full) - len(box)) + tuple(box)
        box = tuple(slice(*span.indices(extent)[:2]) for span, extent in zip(box, self._full, strict=True))
        wrong = np.broadcast_to(wrong, [span.stop - span.start for span in box])
        batch = tuple(range(wrong.ndim - 2))
        counts = wrong.sum(batch) if batch else wrong
        plane, matrices = counts.astype(bool, copy=False), wrong.any((-2, -1))
        hits = [matrices.any(tuple(other for other in batch if other != axis)) for axis in batch]
        hits += [plane.any(1), plane.any(0)]
        places = [np.flatnonzero(hit) + span.start for hit, span in zip(hits, box, strict=True)]
        rows, (down, across) = places[-2], box[-2:]
        firsts = plane.argmax(1)[hits[-2]] + across.start
        lasts = across.stop - 1 - plane[:, ::-1].argmax(1)[hits[-2]]
        tiles = []
        for axis, (span, side) in enumerate(zip(box[-2:], self._tile, strict=True)):
            edges = np.maximum(np.arange(span.start // side * side, span.stop, side) - span.start, 0)
            counts = np.stack([piece.sum(axis) for piece in np.split(counts, edges[1:], axis)], axis)
            tiles.append(slice(span.start // side, span.start // side + len(edges)))
        with self._lock:
            self.count += int(counts.sum())
            self._map[tuple(tiles)] += counts
            self._starts = [min(old, int(new[0])) for old, new in zip(self._starts, places, strict=True)]
            self._stops = [max(old, int(new[-1]) + 1) for old, new in zip(self._stops, places, strict=True)]
            self._hits = self._hits or [np.zeros(n * (n <= _LONGEST_FOLLOWED), bool) for n in self._full[-2:]]
            for known, span, hit in zip(self._hits, (down, across), hits[-2:], strict=True):
                if known.size:
                    known[span] |= hit
            self._depths = min(self._depths[0], (rows - lasts).min()), max(self._depths[1], (rows - firsts).max())
            self._inset = max(self._inset, int(np.minimum(self._full[-2] - rows, self._full[-1] - firsts).max()))

    def summary(self) -> dict[str, Any]:
        """Returns the findings as JSON values. The map counts the wrong elements of each tile, over the whole batch."""
        region = [[start, stop] for start, stop in zip(self._starts, self._stops, strict=True)]
        return {
            "wrong": self.count,
            "region": region[len(region) - len(self._shape) :] if self.count else None,
            "pattern": self._pattern() if self.count else None,
            "map": {"shape": list(self._full), "tile": self._tile, "wrong": self._map.tolist()},
        }

    def _lines(self, axis: int, noun: str) -> _Lines:
        hit = np.flatnonzero(self._hits[axis])
        step = int(np.gcd.reduce(np.diff(hit))) if len(hit) > 1 else 0
        return _Lines(noun, self._full[axis], self._starts[axis], self._stops[axis], len(hit), step)

    def _pattern(self) -> str | None:
        if self.count == 1:
            return "one element"
        within, batch = self._pattern_in_a_matrix(), self._starts[:-2]
        if math.prod(self._full[:-2]) > 1 and [start + 1 for start in batch] == self._stops[:-2]:
            return f"one matrix of the batch, {batch}" + (f", {within}" if within else "")
        return within

    def _pattern_in_a_matrix(self) -> str | None:
        rows, columns = self._lines(-2, "row"), self._lines(-1, "column" if len(self._shape) > 1 else "element")
        for lines in (rows, columns):
            is_regular = lines.step > 1 and lines.hit >= 0.8 * (lines.stop - lines.start) / lines.step
            if is_regular and (lines.hit >= 8 or (lines.hit >= 3 and self.count >= 4 * lines.hit)):
                return f"every {_ordinal(lines.step)} {lines.noun}, from {lines.noun} {lines.start}"
        partial = [lines for lines in (rows, columns) if not lines.span_all]
        order = min(rows.extent, columns.extent)
        reaches_far = all(lines.stop - lines.start > 0.75 * order for lines in (rows, columns)) and order > 2
        if reaches_far and self._depths == (0, 0) and self.count >= 3:
            return "the diagonal"
        is_squarish, is_one_sided = order * 2 > max(self._full[-2:]), self._depths[0] >= 0 or self._depths[1] <= 0
        if reaches_far and is_squarish and is_one_sided and self.count >= _LEAST_FOR_A_TRIANGLE:
            return f"the {'lower' if self._depths[0] >= 0 else 'upper'} triangle"
        if not partial:
            is_rim = self._inset <= order // 4 and self.count >= _LEAST_FOR_A_TRIANGLE
            return "the last rows and columns" if is_rim else None
        if not all(lines.are_adjacent for lines in partial):
            return None
        if len(partial) == 1:
            return partial[0].named()
        if min(rows.hit, columns.hit) == 1:
            return f"{rows.numbered()}, {columns.numbered()}"
        is_tile = self.count >= _LEAST_FOR_A_TILE and min(rows.extent - rows.hit, columns.extent - columns.hit) > 1
        return f"one tile, of {rows.stop - rows.start}x{columns.stop - columns.start}" if is_tile else None
