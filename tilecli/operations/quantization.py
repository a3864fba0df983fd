"""The graphs that quantise a matrix, measure what that loses, and multiply it back. All arithmetic is in f32.

Where two elements share a byte, the matrix is read or written as pairs of neighbours (`dtypes.PAIRS`).
"""

import math
from dataclasses import replace
from functools import reduce
from typing import Literal, NamedTuple

from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Reduction
from tilecli.operations.schemes import Block, Scheme
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


def _apply(op: str, *operands: Node | float) -> Node:
    node = graph.apply(op, *(x if isinstance(x, Node) else graph.scalar(x) for x in operands))
    dtype = dtypes.C64 if op == "pair" else node.dtype if node.dtype == dtypes.BOOL else dtypes.F32
    return replace(node, dtype=dtype, works_wide=False, reduced=None)


def _reduce(kind: Literal["sum", "max"], x: Node, block: tuple[int | None, int | None]) -> Node:
    return replace(graph.reduce(x, Reduction(kind, (*(1,) * (len(x.shape) - 2), *block))), reduced=None)


def _spread(x: Node, block: Block, like: Node) -> Node:
    """Gives each element of a matrix its block's value. A value for each row broadcasts by itself."""
    rows, columns = block
    if columns is None:
        return x
    spread = graph.spread(x, (rows, columns), like.shape[-2:])
    return replace(spread, dtype=dtypes.F32 if x.dtype.is_integer else x.dtype, works_wide=False)


def _in_pairs(block: Block) -> Block:
    rows, columns = block
    return rows, columns and columns // 2


def _one_if_zero(tested: Node, x: Node) -> Node:
    return _apply("where", _apply("eq", tested, 0), 1, x)


def _unpacked(packed: Node) -> list[Node]:
    return [_apply(f"unpack_e2m1_{place}", packed) for place in ("even", "odd")]


class _Scales(NamedTuple):
    """For each block: the scale as it is stored, and the number by which its elements are divided."""

    stored: Node
    divisor: Node
    # Where this is true, the block's elements become 0.
    vanishes: Node | None = None


def _scales(scheme: Scheme, amax: Node, global_scale: Node) -> _Scales:
    largest = scheme.element.largest
    if scheme.is_microscaling:
        if scheme.rounds_up:
            power = _apply("power_above", _apply("div", amax, largest))
        else:
            power = _apply("mul", _apply("power_below", amax), 2.0 ** -math.floor(math.log2(largest)))
        power = _apply("max", power, dtypes.E8M0.lowest)
        return _Scales(_apply("pack_e8m0", power), power)
    ratio = _apply("div", amax, largest)
    if not scheme.has_global_scale:
        return _Scales(_one_if_zero(amax, ratio), _one_if_zero(ratio, ratio))
    stored = graph.cast(_apply("mul", ratio, global_scale), scheme.scale)
    scale = _apply("div", stored, global_scale)
    return _Scales(stored, _one_if_zero(scale, scale), _apply("eq", scale, 0))


def _rounding_error(size: Node, dtype: DType) -> Node:
    """Returns how far a magnitude is from the type's nearest value, at less cost than decoding that.

    Adding a large number and taking it away again rounds to that number's last place. A multiple of the magnitude keeps
    the type's leading bits (Veltkamp's splitting), and a constant keeps those of its subnormals.
    """
    dropped, least_normal = 2.0 ** (dtypes.F32.fraction_bits - dtype.fraction_bits), 2.0 ** (1 - dtype.bias)
    large, constant = _apply("mul", size, dropped + 1), dropped * least_normal
    normal = _apply("sub", large, _apply("sub", large, size))
    subnormal = _apply("sub", _apply("add", size, constant), constant)
    nearest = _apply("where", _apply("lt", size, least_normal), subnormal, normal)
    return _apply("sub", size, _apply("where", _apply("lt", size, dtype.largest), nearest, dtype.largest))


def largest_magnitude(x: Node) -> Node:
    return graph.cast(graph.reduce(_apply("abs", x), Reduction("max", (None,) * len(x.shape))), dtypes.F32)


def global_scale(amax: Node) -> Node:
    """Returns NVFP4's g, which is positive unless the largest magnitude is not finite."""
    quotient, largest = _apply("div", dtypes.E2M1.largest * dtypes.E4M3.largest, amax), dtypes.F32.largest
    capped = _apply("where", _apply("lt", largest, quotient), largest, quotient)
    return graph.cast(_one_if_zero(amax, capped), dtypes.F32)


def quantized(scheme: Scheme, x: Node, global_scale: Node, *, measures: bool) -> list[Node]:
    """Returns the elements and the scales, for a plan that saturates.

    With `measures`, the operands of `error_sums` follow. They are in units of each block's scale, so that no square
    overflows or vanishes.
    """
    block = _in_pairs(scheme.block) if scheme.is_packed else scheme.block
    values = [_apply("real", x), _apply("imag", x)] if scheme.is_packed else [x]
    sizes = [_apply("abs", each) for each in values]
    amax = _reduce("max", _apply("abs", _apply("max", *sizes)) if scheme.is_packed else sizes[0], block)
    stored, divisor, vanishes = _scales(scheme, amax, global_scale)
    # The reciprocal of a power of two is exact.
    op, operand = ("mul", _apply("div", 1, divisor)) if scheme.is_microscaling else ("div", divisor)
    operand = _spread(operand, block, x)
    kept = scaled = [_apply(op, each, operand) for each in values]
    if vanishes:
        kept = [_apply("where", _spread(vanishes, block, x), 0, each) for each in scaled]
    elements = _apply("pack_e2m1", *kept) if scheme.is_packed else graph.cast(kept[0], scheme.element)
    roots = [graph.finished(elements, dtypes.U8 if scheme.is_packed else None), graph.finished(stored, scheme.scale)]
    if not measures:
        return roots
    if scheme.is_packed:
        errors = [_apply("sub", *each) for each in zip(scaled, _unpacked(elements), strict=True)]
    else:
        errors = [_rounding_error(_apply("abs", scaled[0]), scheme.element)]
    squares = (
        reduce(lambda a, b: _apply("add", a, b), [_apply("mul", v, v) for v in each]) for each in (errors, scaled)
    )
    return [*roots, *(graph.cast(each, dtypes.F32) for each in (*(_reduce("sum", s, block) for s in squares), divisor))]


def error_sums(errors: Node, squares: Node, scales: Node) -> list[Node]:
    """Returns a unit, and in it the sums of the squared errors and of the squared values, from those of blocks."""
    scales = _apply("where", _apply("eq", squares, 0), 0, scales)
    unit = _apply("max", _reduce("max", scales, (None, None)), dtypes.E8M0.lowest)
    weights = _apply("mul", ratios := _apply("div", scales, unit), ratios)
    sums = (_reduce("sum", _apply("mul", each, weights), (None, None)) for each in (errors, squares))
    return [graph.cast(each, dtypes.F32) for each in (unit, *sums)]


def dequantized(block: Block, dtype: DType, elements: Node, scales: Node, global_scale: Node | None = None) -> Node:
    """Returns the weight in this type. Elements of uint8 are packed, and give pairs."""
    is_packed = elements.dtype == dtypes.U8
    # The scales are decoded after they are spread, as whatever is spread is stored first.
    factors = _spread(scales, _in_pairs(block) if is_packed else block, elements)
    factors = _apply("unpack_e8m0", factors) if scales.dtype == dtypes.U8 else factors
    factors = _apply("div", factors, global_scale) if global_scale else factors
    if not is_packed:
        return graph.cast(_apply("mul", elements, factors), dtype)
    return graph.cast(_apply("pair", *(_apply("mul", x, factors) for x in _unpacked(elements))), dtypes.PAIRS[dtype])
