"""One pass over a reduction's operand, which leaves the span of each result."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilecli.compiler.graph import Node
from tilecli.reference import formats, reductions, spans
from tilecli.reference.formats import Array
from tilecli.reference.spans import Number, Span, exact
from tilecli.reference.workspace import Workspace, clipped_boxes, extents_of, write
from tilecli.runtime import chunks
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


class Held(NamedTuple):
    """One part's span, where later nodes can read it. An exact one has one end, and no `nan`."""

    ends: tuple[View, ...]
    nan: View | None


def _combined(function: np.ufunc, values: Array, box: Box, sides: tuple[int | None, ...]) -> Array:
    """Returns one value for each of the reduction's boxes that this box of its operand meets."""
    if np.ndim(values) == 0:
        return values
    values = np.broadcast_to(values, extents_of(box) or (1,))
    for axis in reversed(range(len(box))):
        side, span = sides[axis], box[axis]
        if side is None or span.stop - span.start <= side:
            # NumPy sums pairwise, and at full speed, only along a contiguous axis.
            lengthwise = values.shape[axis] > math.prod(values.shape[axis + 1 :])
            lined = np.ascontiguousarray(np.moveaxis(values, axis, -1)) if lengthwise else values
            values = np.expand_dims(function.reduce(lined, -1 if lengthwise else axis), axis)
        elif side > 1:
            values = function.reduceat(values, np.arange(0, span.stop - span.start, side), axis)
    return values


class Reducer:
    """`operand` evaluates a box of the node's operand, and `form` is the working precision."""

    def __init__(
        self, workspace: Workspace, node: Node, form: DType, operand: Callable[[Box], Number], *, exact_sums: bool
    ) -> None:
        self._workspace, self._node, self._form, self._operand = workspace, node, form, operand
        self._rule, self._sides = reductions.RULES[node.attribute.kind], node.attribute.box
        self._axes = list(zip(self._sides, node.args[0].shape, strict=True))
        self._count = math.prod(whole if side is None else min(side, whole) for side, whole in self._axes)
        self._limit = 0.0 if exact_sums else reductions.sum_limit(self._count)
        self._lock, self._held = threading.Lock(), list[Held]()
        self._term_type = formats.float_type(form)
        # Whether no span so far admits an infinity or NaN.
        self.is_finite = True

    def run(self, extents: Shape) -> list[Held]:
        """Takes the operand in boxes of at most these extents."""
        # A step takes whole boxes of the reduction, or part of one, so that a target's steps all add to all of it.
        pairs = list(zip(extents, self._sides, strict=True))
        steps = tuple(extent if side is None or extent < side else extent // side * side for extent, side in pairs)
        targets = tuple(1 if side is None else max(extent // side, 1) for extent, side in pairs)
        shape = self._node.shape
        if chunks.box_count(shape, targets) >= self._workspace.workers:
            self._workspace.each_box(shape, targets, lambda target: self._fill(target, steps))
        else:  # the threads share each target's steps instead
            for target in clipped_boxes(shape, targets):
                self._fill(target, steps)
        return self._held

    def _tallies(self, box: Box) -> reductions.Tallies:
        if self._count:
            number = tuple(part.to(self._term_type) for part in self._operand(box))
        else:
            number = (exact(np.zeros(extents_of(box), self._term_type)),) * self._node.dtype.parts
        found = self._rule.tallies(number)
        # An exact span's two ends are one array, which is combined once.
        distinct = {id(values): (function, values) for function, values in found}
        done = {key: _combined(*tally, box, self._sides) for key, tally in distinct.items()}
        return [(function, done[id(values)]) for function, values in found]

    def _fill(self, target: Box, steps: Shape) -> None:
        region = tuple(
            slice(0, whole) if side is None else slice(span.start * side, min(span.stop * side, whole))
            for span, (side, whole) in zip(target, self._axes, strict=True)
        )
        totals: dict[int, Array] = {}

        def absorb(step: Box) -> None:
            found = self._tallies(
                tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(region, step, strict=True))
            )
            with self._lock:
                for index, (function, values) in enumerate(found):
                    totals[index] = function(totals[index], values) if index in totals else values

        if self._count:
            self._workspace.each_box(extents_of(region), steps, absorb)
        else:
            absorb(tuple(map(slice, [0] * len(region), extents_of(region))))
        number = self._rule.conclude(
            [*map(np.atleast_1d, totals.values())], self._count, self._form, self.limit(region, steps)
        )
        with self._lock:
            self._held = self._held or [self._room(span) for span in number]
            self.is_finite &= all(spans.is_finite(span).all() for span in number)
        for span, (ends, nan) in zip(number, self._held, strict=True):
            for view, values in zip((*ends, nan), (*span.ends, span.nan), strict=True):
                if view:
                    write(view[target], values)

    def limit(self, region: Box, steps: Shape) -> Array:
        """Returns the allowance, in eps * G, of the sums over a region of the operand."""
        return self._limit

    def _room(self, span: Span) -> Held:
        ends = tuple(self._workspace.temporary(self._form, self._node.shape) for _ in span.ends)
        return Held(ends, None if span.is_exact else self._workspace.temporary(dtypes.BOOL, self._node.shape))
