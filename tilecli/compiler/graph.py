"""The typed graph that every request becomes. Building it checks types and shapes, and touches no data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from tilecli.backend import slots
from tilecli.errors import InputError
from tilecli.views import Axes, Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.operators import OPERATORS

_KEEP_WHOLE = ("add", "sub", "mul", "neg", "abs", "min", "max", "where", "mod")
# These move their operand's values and change none.
LAYOUTS = ("view", "spread", "part", "reshape")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array or a scalar. `op` is one of `OPERATORS`, or one of these, with its attribute:

    input     the index of the job's array
    scalar    its value, or a `Slot` for that
    position  `Position`
    view      `Axes` of its operand
    part      `layouts.Part` of its operand
    reshape   its operand's elements, in C order
    concat    the axis along which its operands are joined; each is a `typed` or a `cast` that nothing else uses
    typed     its operand's values under another nominal type, not rounded
    cast      its operand rounded to the type
    routine   a `Routine`, which runs apart from the elementwise kernels around it
    reduce    `Reduction`; its value is in the node's `precision`, not rounded to its type
    spread    (rows, columns): element (i, j) of the last two axes is its operand's (i // rows, j // columns)

    A weak node, such as a scalar, does not widen the type of what it is combined with.
    """

    op: str
    args: "tuple[Node, ...]"
    dtype: DType
    shape: Shape
    attribute: Any = None
    weak: bool = False
    reduced: "Reduced | None" = None
    # No operand asks for f64, so it computes in the job's precision even if its type defaults to 64-bit parts.
    by_default: bool = False
    # It is made of indices and whole numbers alone, and is whole itself.
    whole: bool = False
    # Whether it is a cast that an expression spells out.
    asked: bool = False
    # Within a condition whose precision is not the job's: whether that is f64.
    works_wide: bool | None = None
    # The indices of its operands that are whole numbers, and must not have been rounded.
    exact_operands: tuple[int, ...] = ()

    def __add__(self, other: "Node") -> "Node":
        return apply("add", self, other)

    def __mul__(self, other: "Node") -> "Node":
        return apply("mul", self, other)


@dataclass(frozen=True)
class Position:
    """Each element is `start` plus its indices times `steps`. As a bool, it is true where that is not negative."""

    steps: Shape
    start: int = 0


class Reduction(NamedTuple):
    """Each element combines one box of the operand. A mean is a sum and a division; absmax is max after abs."""

    kind: Literal["sum", "prod", "min", "max"]
    # The box's extent on each of the operand's axes; the last box on an axis may be short. The node's shape is the
    # number of boxes on each axis, and an extent of None is the whole axis, which is one box even if it is empty.
    box: tuple[int | None, ...]


class Reduced(NamedTuple):
    """Marks a reduction, and what is computed from it, until it is broadcast back against an array like its operand."""

    # The type that it then counts as, and that array's shape.
    dtype: DType
    shape: Shape
    # The blocks that its elements stand for.
    block: tuple[int, int] | None = None


class Squares(NamedTuple):
    """Marks a `typed` node that is a sum or mean of so many squares, for the judge of other programs' results.

    Its second operand, which kernels ignore, is the square of the mean about which they were taken.
    """

    terms: int


class Within(NamedTuple):
    """Marks a cast that a plan has made of a piece of a root, with its place among the root's C-order offsets."""

    root: Node
    strides: Shape
    offset: int


class Routine(Protocol):
    """Work on whole arrays, such as a matrix product. One with scalars is a dataclass, for `slots.filled`."""

    @property
    def flops(self) -> float:
        """The useful floating-point operations."""

    def validate(self, operands: tuple[DType, ...], result: DType) -> None:
        """Raises what can be said against these types before any data is read."""

    def run(self, executor: Any, operands: list[View], result: View, *, saturate: bool) -> None:
        """Fills `result` through the runtime's executor, rounding to its type. The views may lie in files too."""


def array(index: int, dtype: DType, shape: Shape) -> Node:
    return Node("input", (), dtype, shape, index)


def scalar(given: slots.Scalar) -> Node:
    given = float(given) if isinstance(given, int) else given
    if isinstance(value := slots.example(given), complex):
        return Node("scalar", (), dtypes.C64, (), given, weak=True)
    return Node("scalar", (), dtypes.F32, (), given, weak=True, whole=value.is_integer())


def position(shape: Shape, steps: Shape, start: int = 0) -> Node:
    """Indices are f64, so that they stay exact for as long as they stay whole."""
    return Node("position", (), dtypes.F64, shape, Position(steps, start), weak=True, whole=True)


def half_plane(shape: Shape, steps: Shape, start: int) -> Node:
    """Returns a mask that is true where that position is not negative."""
    return Node("position", (), dtypes.BOOL, shape, Position(steps, start))


def rearranged(x: Node, axes: Axes, shape: Shape | None = None) -> Node:
    """Returns a view of x with its axes permuted, added or dropped, as `View.rearranged` gives."""
    if shape is None:
        shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    return placed("view", x, shape, axes)


def spread(x: Node, block: tuple[int, int], matrix: Shape) -> Node:
    """Repeats one value for each block over a matrix of this shape."""
    return placed("spread", x, (*x.shape[:-2], *matrix), block)


def placed(op: str, x: Node, shape: Shape, attribute: Any) -> Node:
    """Returns a node that has x's values and type, in another arrangement."""
    reduced = x.reduced and x.reduced._replace(block=None)
    return replace(x, op=op, args=(x,), shape=shape, attribute=attribute, reduced=reduced)


def reduce(x: Node, reduction: Reduction) -> Node:
    """Sums and products of types under 32 bits are f32."""
    ordered = reduction.kind in ("min", "max")
    if ordered and x.dtype.is_complex:
        raise InputError(f"complex numbers have no {reduction.kind}", "take absmax, or reduce abs(...) or real(...)")
    if ordered and (0, None) in zip(x.shape, reduction.box, strict=True):
        raise InputError(f"an array of shape {x.shape} has no values to take the {reduction.kind} of")
    dtype = common_type(x) if ordered else dtypes.promote([common_type(x), dtypes.F32])
    shape = tuple(
        1 if side is None else -(-extent // side) for extent, side in zip(x.shape, reduction.box, strict=True)
    )
    reduced = Reduced(dtypes.BOOL if x.weak else _broadcast_back(x).dtype, x.shape)
    by_default = ordered and not x.whole and _by_default(x)
    return Node("reduce", (x,), dtype, shape, reduction, reduced=reduced, by_default=by_default)


def typed(x: Node, *others: Node, shape: Shape | None = None) -> Node:
    """Returns x under the type that it has in common with the others, and in this shape. A real value stays real."""
    dtype = common_type(x, *others)
    dtype = dtype if x.dtype.is_complex else dtype.real
    return Node("typed", (x,), dtype, x.shape if shape is None else shape, by_default=_by_default(x, *others))


def like(x: Node, *others: Node) -> Node:
    """Returns x with the type and shape that combining it with the others would give. Their values take no part."""
    shape = broadcast(x.shape, *(other.shape for other in others))
    return replace(typed(x, *others, shape=shape), dtype=common_type(x, *others))


def _by_default(*operands: Node) -> bool:
    return not any(x.dtype.is_wide and not (x.weak or x.by_default) for x in operands)


def cast(x: Node, dtype: DType, *, asked: bool = False) -> Node:
    if x.dtype.is_complex and not dtype.is_complex:
        raise InputError(
            f"a complex result cannot be stored as {dtype.name}",
            "choose c64 or c128, or drop the imaginary part with `tilecli eval 'real(x)' x=FILE`",
        )
    if x.op == "routine" and x.args and dtype not in dtypes.FLOATS:
        # A matrix routine cannot write this type, so it writes its working type, and a kernel rounds that.
        x = typed(replace(x, dtype=dtypes.promote([x.dtype, dtypes.F32, dtype])))
    if x.op == "fma" and dtype.is_narrow:
        x = replace(x, op="fma_for_narrowing")
    reduced, is_index = x.reduced and x.reduced._replace(dtype=dtype), x.whole and x.dtype == dtype == dtypes.I64
    return Node("cast", (x,), dtype, x.shape, reduced=reduced, whole=is_index, asked=asked)


def routine(work: Routine, operands: tuple[Node, ...], dtype: DType, shape: Shape) -> Node:
    """Matrix routines read the arithmetic types alone, so a storage-only operand is first widened to f32."""
    operands = tuple(cast(x, dtypes.F32) if x.dtype.is_storage_only else x for x in operands)
    return Node("routine", operands, dtype, shape, work)


def apply(op: str, *args: Node) -> Node:
    operator, args = OPERATORS[op], lined_up(*args)
    values = args[operator.conditions :]
    if not operator.takes_complex and any(value.dtype.is_complex for value in values):
        raise InputError(f"`{op}` does not take complex operands", "take abs(...) or real(...) with `tilecli eval`")
    shape = broadcast(*(arg.shape for arg in args))
    reduced = _still_reduced(args, shape)
    if operator.result == "bool":
        return Node(op, args, dtypes.BOOL, shape, reduced=reduced and reduced._replace(dtype=dtypes.BOOL))

    def type_of(operands: Sequence[Node]) -> DType:
        dtype = dtypes.promote(value.dtype for value in operands) if weak else common_type(*operands)
        return dtype.real if operator.result == "real" else dtype

    weak, narrow = all(value.weak for value in values), [_broadcast_back(value) for value in values]
    whole = op in _KEEP_WHOLE and all(value.whole for value in values)
    node = Node(op, args, type_of(narrow), shape, weak=weak, by_default=_by_default(*values) and not whole, whole=whole)
    if reduced is None:
        return node
    counted = node.dtype if any(value.dtype.is_inexact and not value.weak for value in narrow) else dtypes.BOOL
    return replace(node, dtype=type_of(values), reduced=reduced._replace(dtype=counted))


def _broadcast_back(x: Node) -> Node:
    """Returns x with the type that it counts as beside its reductions' operands."""
    if x.reduced is None or x.weak:
        return x
    return replace(x, dtype=x.reduced.dtype.complex if x.dtype.is_complex else x.reduced.dtype)


def _still_reduced(args: Sequence[Node], shape: Shape) -> Reduced | None:
    marks = [arg.reduced for arg in args if arg.reduced]
    mark = max(marks, key=lambda each: (bool(each.block), math.prod(each.shape)), default=None)
    meets_array = any(arg.shape and not (arg.weak or arg.reduced) for arg in args)
    return None if mark is None or (meets_array and math.prod(shape) >= math.prod(mark.shape)) else mark


def lined_up(*args: Node) -> tuple[Node, ...]:
    """Spreads block reductions back over their operands, unless all the others have a value for each block too."""

    def lined(x: Node) -> Node:
        if not (x.reduced and x.reduced.block):
            return x
        compact = all(
            other.reduced.block == x.reduced.block
            if other.reduced and other.reduced.block
            else all(extent in (1, own) for extent, own in zip(other.shape[::-1], x.shape[:-3:-1], strict=False))
            for other in args
        )
        return x if compact else spread(x, x.reduced.block, x.reduced.shape[-2:])

    return tuple(map(lined, args))


def common_type(*operands: Node) -> DType:
    """Returns the smallest type that holds every array among the operands; complex if any operand is."""
    dtype = dtypes.promote(operand.dtype for operand in operands if not operand.weak)
    return dtype.complex if any(operand.dtype.is_complex for operand in operands) else dtype


def broadcast(*shapes: Shape) -> Shape:
    """Follows NumPy's rule, except that operands of different rank may not give a shape larger than each."""
    rank = max(map(len, shapes))
    arrays = [shape for shape in shapes if shape]

    def joined(group: list[Shape]) -> Shape:
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in group), strict=True)
        extents = [set(column) - {1} or {1} for column in columns]
        if any(len(extent) > 1 for extent in extents):
            hint = "trailing axes must be equal or 1; use --per-row for one value to a row"
            raise InputError(f"shapes {' and '.join(map(str, arrays))} do not broadcast", hint)
        return tuple(extent.pop() for extent in extents)

    result = joined(arrays)
    given = [joined([shape for shape in arrays if len(shape) == rank]), *arrays]
    if math.prod(result) > max(map(math.prod, given)):
        raise InputError(
            f"shapes {' and '.join(map(str, arrays))} would broadcast to {result}",
            "save them with the same number of axes if that is meant, or use --per-row or --per-col",
        )
    return result


def finished(x: Node, dtype: DType | None = None) -> Node:
    """Returns the root of a job: x rounded to the type asked for, or to its own."""
    sources = {node.op for node in _sources(x)}
    is_mask = x.dtype == dtypes.BOOL and sources != {"input"}
    is_chosen = is_rounded(x) and ("input" not in sources or x.dtype.is_storage_only)
    dtype = dtype or (x.dtype if is_mask or is_chosen else common_type(x))
    return x if x.op == "cast" and x.dtype == dtype else cast(x, dtype)


def _sources(x: Node) -> list[Node]:
    """Returns the nodes whose values x only rearranges."""

    def moved(node: Node) -> Sequence[Node]:
        if node.op == "concat":
            return [piece.args[0] if piece.op == "cast" else piece for piece in node.args]
        return node.args if node.op in LAYOUTS else ()

    return [node for node in ir.postorder([x], moved) if not moved(node)]


def is_rounded(x: Node) -> bool:
    """Tells whether x's values are already of its type, rather than in the working precision."""
    return all(node.op in ("input", "cast", "routine") for node in _sources(x))


def is_condition(node: Node) -> bool:
    return node.op in OPERATORS and OPERATORS[node.op].result == "bool"


def values_of(node: Node, root: Node) -> Sequence[Node]:
    """Returns the operands whose values pass through a node to the root, rather than only into a condition."""
    conditions = OPERATORS[node.op].conditions if node.op in OPERATORS else 0
    return () if is_condition(node) and node is not root else node.args[conditions:]


def values_under(root: Node) -> list[Node]:
    """Returns the root and the nodes whose values it is computed from. What only serves a condition is left out."""
    return ir.postorder([root], lambda node: values_of(node, root))


def works_in_f64(root: Node) -> bool:
    """Tells whether the result or an operand has 64-bit parts, or all of them are integers.

    An array that serves only in a condition does not count, nor does the type of a result that is an index.
    """
    inputs = [node.dtype for node in values_under(root) if node.op == "input"]
    is_integer_job = root.dtype.is_integer and not any(dtype.is_inexact for dtype in inputs)
    return (root.dtype.is_wide and not root.whole) or is_integer_job or any(dtype.is_wide for dtype in inputs)


def precision(node: Node, wide_job: bool) -> ir.Type:
    """Returns the precision that a node computes in: the job's or its condition's, unless its type needs more."""
    wide = wide_job if node.works_wide is None else node.works_wide
    deciding = node.args if node.dtype == dtypes.BOOL else (node,)
    return ir.F64 if wide or any(each.dtype.is_wide and not each.by_default for each in deciding) else ir.F32
