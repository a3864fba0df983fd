"""The typed graph that every request becomes. Building it checks types and shapes, and touches no data."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from tilecli.errors import InputError
from tilecli.views import Axes, Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.operators import OPERATORS

if TYPE_CHECKING:
    from tilecli.streaming import Machine


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array or a scalar. `op` is one of `OPERATORS`, or one of these, with its attribute:

    input     the index of the job's array
    scalar    its value
    position  `Position`
    view      `Axes` of its operand
    typed     its operand's values under another nominal type, not rounded
    cast      its operand rounded to the type
    routine   a `Routine`, which runs apart from the elementwise kernels around it

    A weak node, such as a scalar, does not widen the type of what it is combined with.
    """

    op: str
    args: "tuple[Node, ...]"
    dtype: DType
    shape: Shape
    attribute: Any = None
    weak: bool = False

    def __add__(self, other: "Node") -> "Node":
        return apply("add", self, other)

    def __mul__(self, other: "Node") -> "Node":
        return apply("mul", self, other)


@dataclass(frozen=True)
class Position:
    """Each element is `start` plus its indices times `steps`. As a bool, it is true where that is not negative."""

    steps: Shape
    start: int = 0


class Routine(Protocol):
    """Work on whole arrays, such as a matrix product."""

    @property
    def flops(self) -> float:
        """The useful floating-point operations."""

    def run(self, machine: "Machine", operands: list[View], result: View, *, saturate: bool) -> None:
        """Fills `result`, rounding to its type. The views may lie anywhere, files included."""


def array(index: int, dtype: DType, shape: Shape) -> Node:
    return Node("input", (), dtype, shape, index)


def scalar(value: complex) -> Node:
    if isinstance(value, complex):
        return Node("scalar", (), dtypes.C64, (), value, weak=True)
    return Node("scalar", (), dtypes.F32, (), float(value), weak=True)


def position(shape: Shape, steps: Shape, start: int = 0) -> Node:
    """Indices are f64 so that arithmetic among them is exact."""
    return Node("position", (), dtypes.F64, shape, Position(steps, start), weak=True)


def half_plane(shape: Shape, steps: Shape, start: int) -> Node:
    """True where that position is not negative."""
    return Node("position", (), dtypes.BOOL, shape, Position(steps, start))


def rearranged(x: Node, axes: Axes, shape: Shape | None = None) -> Node:
    """As `View.rearranged`."""
    if shape is None:
        shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    return Node("view", (x,), x.dtype, shape, axes, x.weak)


def typed(x: Node, dtype: DType, shape: Shape | None = None) -> Node:
    """x as if it had been combined with an array of this type and shape. A real value stays real."""
    dtype = dtype if x.dtype.is_complex else dtype.real
    return Node("typed", (x,), dtype, x.shape if shape is None else shape)


def like(x: Node, *others: Node) -> Node:
    """x with the type and shape that combining it with the others would give. Their values take no part."""
    return Node("typed", (x,), common_type(x, *others), broadcast(x.shape, *(other.shape for other in others)))


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype.is_complex and not dtype.is_complex:
        raise InputError(
            f"a complex result cannot be stored as {dtype.name}",
            "choose c64 or c128, or drop the imaginary part with `tilecli eval 'real(x)' x=FILE`",
        )
    if x.op == "fma" and dtype.is_narrow:
        x = replace(x, op="fma_for_narrowing")
    return Node("cast", (x,), dtype, x.shape)


def routine(work: Routine, operands: tuple[Node, ...], dtype: DType, shape: Shape) -> Node:
    return Node("routine", operands, dtype, shape, work)


def apply(op: str, *args: Node) -> Node:
    operator = OPERATORS[op]
    values = args[operator.conditions :]
    if not operator.takes_complex and any(value.dtype.is_complex for value in values):
        raise InputError(f"`{op}` does not take complex operands", "take abs(...) or real(...) with `tilecli eval`")
    shape = broadcast(*(arg.shape for arg in args))
    if operator.result == "bool":
        return Node(op, args, dtypes.BOOL, shape)
    weak = all(value.weak for value in values)
    dtype = dtypes.promote(value.dtype for value in values) if weak else common_type(*values)
    return Node(op, args, dtype.real if operator.result == "real" else dtype, shape, weak=weak)


def common_type(*operands: Node) -> DType:
    """The smallest type that holds every array among the operands; complex if any operand is."""
    dtype = dtypes.promote(operand.dtype for operand in operands if not operand.weak)
    return dtype.complex if any(operand.dtype.is_complex for operand in operands) else dtype


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule, except that operands of different rank may not give a shape larger than each."""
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
    """The root of a job: x rounded to the type asked for, or to its own."""
    dtype = dtype or (x.dtype if x.dtype == dtypes.BOOL else common_type(x))
    return x if x.op == "cast" and x.dtype == dtype else cast(x, dtype)


def works_in_f64(root: Node) -> bool:
    """Whether the result or an operand has 64-bit parts. An array that serves only as a condition does not count."""

    def counted(node: Node) -> list[Node]:
        conditions = OPERATORS[node.op].conditions if node.op in OPERATORS else 0
        return [arg for index, arg in enumerate(node.args) if index >= conditions or arg.dtype == dtypes.BOOL]

    return root.dtype.is_wide or any(n.op == "input" and n.dtype.is_wide for n in ir.postorder([root], counted))


def precision(node: Node, wide_job: bool) -> ir.Type:
    """The precision in which a node computes: the job's, unless its own type needs more."""
    deciding = node.args if node.dtype == dtypes.BOOL else (node,)
    return ir.F64 if wide_job or any(each.dtype.is_wide for each in deciding) else ir.F32
