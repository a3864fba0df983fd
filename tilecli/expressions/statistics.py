"""The graphs of variances, norms and the places of extremes. They are made of sums, minima and maxima alone.

Each takes the box of a reduction over whole axes, and keeps those axes.
"""

import math
import sys
from dataclasses import replace
from functools import reduce

from tilecli.compiler import graph, layouts
from tilecli.compiler.graph import Node, Reduction, apply, scalar
from tilecli.compiler.layouts import Part
from tilecli.errors import InputError
from tilecli.views import c_strides
from tilecli_kernels import dtypes, search_keys

Box = tuple[int | None, ...]

# The squares of this many 16-bit integers, and twice that, have sums that f64 holds exactly.
_MOST_EXACT_SQUARES = 1 << 20
# A sum of squares outside f64's range is taken from values scaled by this power of two, or its inverse. If the sum
# overflows, values under `_LARGE` do not show in it; if it is under `_TINY`, squares may have lost bits.
_SCALE, _LARGE, _TINY = 2.0**600, 2.0**400, 2.0**-900


def count_in(x: Node, box: Box) -> int:
    return math.prod(extent for extent, side in zip(x.shape, box, strict=True) if side is None)


def _sum(x: Node, box: Box) -> Node:
    return graph.reduce(x, Reduction("sum", box))


def _in_f64(x: Node) -> Node:
    return Node("typed", (x,), dtypes.C128 if x.dtype.is_complex else dtypes.F64, x.shape)


def _parts(x: Node) -> list[Node]:
    return [apply("real", x), apply("imag", x)] if x.dtype.is_complex else [x]


def _squares(parts: list[Node]) -> Node:
    return reduce(Node.__add__, (each * each for each in parts))


def _typed_like_sum(value: Node, x: Node, box: Box) -> Node:
    """Returns a real statistic of x under the type that a sum of x's real parts has."""
    model = _sum(apply("real", x) if x.dtype.is_complex else x, box)
    return replace(model, op="typed", args=(value,), attribute=None)


def _marked(squares: Node, count: int, mean_square: Node) -> Node:
    return Node("typed", (squares, mean_square), dtypes.F64, squares.shape, graph.Squares(count))


def _is_short_integer(x: Node) -> bool:
    return x.dtype == dtypes.BOOL or (x.dtype.is_integer and x.dtype.size <= 2)


def variance(x: Node, box: Box, ddof: float, *, root: bool) -> Node:
    """Sums the differences from a value near the mean, and their squares, in f64 (Chan, Golub and LeVeque, 1983).

    The first element is near enough for f32 data: it costs at most log2(count) of the 29 spare bits. Short integers
    have exact sums, which are shifted afterwards. Other data needs its mean, and so a pass more.
    """
    count, wide = count_in(x, box), _in_f64(x)
    n = scalar(count)
    if _is_short_integer(x) and count <= _MOST_EXACT_SQUARES:
        total = _sum(wide, box)
        shift = apply("round", total * scalar(1 / max(count, 1)))
        excess = apply("sub", total, n * shift)
        squares = apply("sub", _sum(wide * wide, box), shift * (total + excess))
    else:
        if count and not _sum(x, box).dtype.is_wide:
            shape = tuple(extent if side else 1 for extent, side in zip(x.shape, box, strict=True))
            shift = layouts.part(wide, Part.made(shape, [(axis, 1, 0) for axis in range(len(box))]))
        else:
            shift = apply("div", _sum(wide, box), n)
        differences = apply("sub", wide, shift)
        excess, squares = _sum(differences, box), _sum(_squares(_parts(differences)), box)
    correction = apply("div", _squares(_parts(excess)), n)
    if x.dtype.is_wide:  # where the squares overflow, the variance is infinite rather than NaN
        correction = apply("min", correction, scalar(sys.float_info.max))
    result = apply("div", apply("max", apply("sub", squares, correction), scalar(0)), scalar(max(count - ddof, 0)))
    if not _sum(x, box).dtype.is_wide:
        result = _marked(result, count, _squares(_parts(shift + apply("div", excess, n))))
    return _typed_like_sum(apply("sqrt", result) if root else result, x, box)


def norm(x: Node, box: Box) -> Node:
    """The squares of f32 values all fit f64. Those of f64 values are summed at three scales at once (Blue, 1978)."""
    parts = _parts(_in_f64(x))
    squares = _sum(_squares(parts), box)
    result = apply("sqrt", _marked(squares, count_in(x, box), scalar(0)))
    if _sum(x, box).dtype.is_wide and x.dtype.is_inexact:
        up, down = scalar(_SCALE), scalar(1 / _SCALE)
        # Scaling the others down too would make subnormal numbers, on which processors are slow.
        large = [apply("where", apply("lt", scalar(_LARGE), apply("abs", each)), each, scalar(0)) for each in parts]
        if_large = apply("sqrt", _sum(_squares([each * down for each in large]), box)) * up
        if_small = apply("sqrt", _sum(_squares([each * up for each in parts]), box)) * down
        result = apply("where", apply("lt", squares, scalar(_TINY)), if_small, result)
        result = apply("where", apply("eq", squares, scalar(math.inf)), if_large, result)
    return _typed_like_sum(result, x, box)


def place_of_extreme(x: Node, box: Box, *, least: bool) -> Node:
    """Returns the first extreme's index, counted in C order over the reduced axes. NaN is beyond every number.

    An f32 value and its index fit one key. Wider values take a pass for the extreme, and then one for its place.
    """
    name, count = "argmin" if least else "argmax", count_in(x, box)
    if x.dtype.is_complex:
        raise InputError(f"complex numbers have no {name}", "take that of abs(...) or real(...)")
    if not count:
        raise InputError(f"an array of shape {x.shape} has no values to take the {name} of")
    shape = tuple(1 if side else extent for extent, side in zip(x.shape, box, strict=True))
    index = graph.position(shape, tuple(step * (n > 1) for step, n in zip(c_strides(shape), shape, strict=True)))
    if count <= 1 << search_keys.INDEX_BITS and (_is_short_integer(x) or not graph.common_type(x).is_wide):
        keys = Node("key_of_least" if least else "key_of_greatest", (x, index), dtypes.F64, x.shape)
        best = graph.reduce(keys, Reduction("max", box))
        place = Node("index_in_key", (best,), dtypes.F64, best.shape)
    else:
        values = _in_f64(x)
        extreme = graph.reduce(values, Reduction("min" if least else "max", box))
        is_extreme = apply("or", apply("eq", values, extreme), apply("isnan", values))
        place = graph.reduce(apply("where", is_extreme, index, scalar(count - 1)), Reduction("min", box))
    return Node("cast", (place,), dtypes.I64, place.shape, whole=True)
