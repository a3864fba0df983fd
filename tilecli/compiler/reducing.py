"""Reduces any axes of arrays of any size, in stages: each reduces segments of one axis, and leaves partial results.

The segments depend on the shape and the layout, not on the threads, so a result repeats exactly.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View, c_strides
from tilecli_kernels import folds, ir, products
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.folds import Fold
from tilecli_kernels.geometry import Geometry, floor_power_of_two, leading_input
from tilecli_kernels.kernel import Kernel, Port, input_element

# A segment along contiguous elements, and one across rows. Their partial results are under 2% of the traffic.
_ALONG, _ACROSS = 1 << 14, 1 << 9
# Enough rows to fill a device without cutting them, up to this length.
_MANY_ROWS, _LONGEST_UNCUT = 1 << 10, 1 << 18
# Narrower rows are reduced several abreast, as if they were one wide row.
_WIDE_ROW = 1 << 10
_VECTOR = 16
_MOST_BYTES_IN_A_ROW = 4 << 20


class Piece(NamedTuple):
    """One launch: the shape, each input's strides and shift, and the outputs' among the partial results."""

    shape: Shape
    inputs: tuple[tuple[Shape, int], ...]
    output: tuple[Shape, int]


class Span(NamedTuple):
    """A span is part of a reduced axis, cut into equal segments that each leave partial results."""

    start: int
    segments: int
    length: int
    # How many reductions are interleaved in each segment.
    abreast: int = 1


class Stage(NamedTuple):
    pieces: tuple[Piece, ...]
    # The partial results: the axes that remain and then those still to reduce. There are none after the last stage.
    shape: Shape
    strides: Shape


def reduce_axes(
    executor: Executor,
    kernel: Kernel,
    inputs: Sequence[View],
    outputs: Sequence[View],
    axes: Collection[int],
    scalars: Sequence[float] = (),
    *,
    shape: Shape | None = None,
    epilogue: Kernel | None = None,
) -> list[bool]:
    """Runs a kernel whose outputs are unrounded reductions over these axes. Returns which status flags were set.

    The inputs share one shape, and the outputs have it on the other axes. With an `epilogue`, which takes the same
    scalars, the outputs are what that map makes of the reductions.
    """
    shape = inputs[0].shape if shape is None else shape
    remaining = tuple([axis for axis in range(len(shape)) if axis not in axes])
    outputs = [view.rearranged(remaining) for view in outputs]
    if 0 in shape:
        return executor.run(_of_nothing(kernel), [], outputs)
    given = Geometry(shape, tuple([view.strides for view in inputs]) or (c_strides(shape),))
    longest = longest_row(executor, inputs)
    stage = first_stage(
        kernel,
        given,
        remaining,
        min(longest, products.LONGEST) if multiplies(kernel) else longest,
    )
    if not stage.shape:
        (piece,) = stage.pieces
        targets = [view.laid_out(piece.shape, (*view.strides, 0, 0, 0)) for view in outputs]
        last = _followed_by(kernel, epilogue) if epilogue else kernel
        return executor.run(last, _parts(inputs, piece), targets, scalars, whole_axes=1)
    partials = [executor.temporary(port.dtype, stage.shape, inputs) for port in _fold_outputs(kernel)]
    partials = [view.laid_out(stage.shape, stage.strides) for view in partials]
    raised = []
    for piece in stage.pieces:
        targets = [view.laid_out(piece.shape, *piece.output) for view in partials]
        raised.append(executor.run(kernel, _parts(inputs, piece), targets, scalars, whole_axes=1))
    further, axes = refolding(kernel), range(len(remaining), len(stage.shape))
    if epilogue:
        reduce_axes(
            executor, further._replace(scalars=kernel.scalars), partials, outputs, axes, scalars, epilogue=epilogue
        )
    else:
        reduce_axes(executor, further, partials, outputs, axes)
    return [any(flags) for flags in zip(*raised, strict=True)]


def _parts(inputs: Sequence[View], piece: Piece) -> list[View]:
    return [view.laid_out(piece.shape, *layout) for view, layout in zip(inputs, piece.inputs, strict=False)]


def longest_row(executor: Executor, views: Sequence[View]) -> int:
    """Returns how many elements of each view one chunk can hold."""
    size = sum([view.dtype.size for view in views]) or 1
    return min(executor.room // 2, _MOST_BYTES_IN_A_ROW) // size


@lru_cache(maxsize=1024)
def first_stage(kernel: Kernel, given: Geometry, remaining: tuple[int, ...], longest: int) -> Stage:
    lead = leading_input(kernel, given)
    reduced = sorted(set(range(len(given.shape))) - set(remaining), key=lambda axis: -abs(given.strides[lead][axis]))
    rows, inner = given.reordered(remaining), given.reordered(reduced).merged()
    *others, chosen = sorted(range(len(inner.shape)), key=inner.shape.__getitem__)
    waiting = inner.reordered(others)
    outer = Geometry(rows.shape + waiting.shape, tuple(map(tuple.__add__, rows.strides, waiting.strides)))
    length, steps = inner.shape[chosen], [strides[chosen] for strides in inner.strides]
    spans = _spans(length, abs(steps[lead]), outer.shape, outer.strides[lead], longest)
    shape = (*outer.shape, sum(count * abreast for _, count, _, abreast in spans))
    # The partial results lie in the leading input's order, so that the next stage reads them as this one reads it.
    leading = (*outer.strides[lead], steps[lead])
    order = sorted(range(len(shape)), key=lambda axis: -abs(leading[axis]))
    placed = dict(zip(order, c_strides([shape[axis] for axis in order]), strict=True))
    *apart, next_partial = strides = tuple(placed[axis] for axis in range(len(shape)))
    pieces, done = [], 0
    for start, count, size, abreast in spans:
        layouts = (
            ((*rest, size * abreast * step, step, abreast * step), start * step)
            for rest, step in zip(outer.strides, steps, strict=True)
        )
        output = (*apart, abreast * next_partial, next_partial, 0), done * next_partial
        pieces.append(Piece((*outer.shape, count, abreast, size), tuple(layouts), output))
        done += count * abreast
    return Stage(tuple(pieces), shape if others or done > 1 else (), strides)


def _spans(length: int, step: int, shape: Shape, strides: Shape, longest: int) -> list[Span]:
    """Cuts an axis of this length and step into spans. `shape` and `strides` are those of the other axes."""
    width = math.prod(extent for extent, stride in zip(shape, strides, strict=True) if 0 < abs(stride) < step)
    if width > 1:
        size, uncut = _ACROSS, max(_ACROSS, 4 * _ALONG // width if math.prod(shape) >= 16 * _MANY_ROWS else 0)
    else:
        size, uncut = _ALONG, _LONGEST_UNCUT if math.prod(shape) >= _MANY_ROWS else 2 * _ALONG
    longest = max(longest, 16)
    if length <= min(uncut, longest):
        return [Span(0, 1, length)]
    size, abreast = min(size, floor_power_of_two(longest)), 1
    if 1 < width == step:
        # Enough rows abreast to make a wide one, which starts where a vector can.
        wanted = max(2 * _WIDE_ROW // width if width < _WIDE_ROW else 1, _VECTOR // math.gcd(width, _VECTOR))
        abreast = floor_power_of_two(min(wanted, length // 16))
    count = -(-length // (size * abreast))
    if width > 1 and count * abreast <= size:  # then even segments leave a rest that one short launch can take
        size = length // (count * abreast)
    count, rest = divmod(length, size * abreast)
    shorter, last = divmod(rest, abreast)
    tail = [Span(length - rest, 1, rest)]
    if rest > size:
        tail = [Span(length - rest, 1, shorter, abreast), Span(length - last, 1, 1, last)]
    spans = [Span(0, count, size, abreast), *tail]
    return [span for span in spans if all(span[1:])]


def _fold_outputs(kernel: Kernel) -> tuple[Port, ...]:
    return tuple(port for port in kernel.outputs if port.role == "memory")


def multiplies(kernel: Kernel) -> bool:
    """Tells whether a kernel's folds are products. Their significands come first, and then their exponents."""
    return Fold.behind(kernel.results[0][0]).kind == "prod"


@cache
def refolding(kernel: Kernel) -> Kernel:
    """Returns the kernel that reduces this one's outputs further."""
    ports = _fold_outputs(kernel)
    if multiplies(kernel):
        elements = [input_element(n, port) for n, port in enumerate(ports)]
        pairs = zip(elements[: len(ports) // 2], elements[len(ports) // 2 :], strict=True)
        folded = [products.folded(significand, *parts(exponent)) for significand, exponent in pairs]
        return Kernel(ports, ports, (), (*(parts(x) for x, _ in folded), *((exponent,) for _, exponent in folded)))
    kinds = [Fold.behind(result[0]).kind for result in kernel.results[: len(ports)]]
    results = (parts(folds.fold(kind, input_element(n, ports[n]))) for n, kind in enumerate(kinds))
    return Kernel(ports, ports, (), tuple(results))


@cache
def _followed_by(kernel: Kernel, epilogue: Kernel) -> Kernel:
    """Returns a kernel that stores a map of this one's reductions in their place, and keeps its status flags."""
    elements = (part for number, port in enumerate(epilogue.inputs) for part in parts(input_element(number, port)))
    reductions, count = dict(zip(elements, kernel.roots, strict=False)), len(epilogue.inputs)
    results = (ir.substituted(result, reductions) for result in epilogue.results)
    return kernel._replace(
        outputs=epilogue.outputs + kernel.outputs[count:], results=(*results, *kernel.results[count:])
    )


def _of_nothing(kernel: Kernel) -> Kernel:
    ports = _fold_outputs(kernel)
    results = (
        tuple(Fold.behind(part).identity[part.attribute[1]] if part.op == "fold" else part.lift(0.0) for part in result)
        for result in kernel.results[: len(ports)]
    )
    return Kernel((), ports, (), tuple(results))
