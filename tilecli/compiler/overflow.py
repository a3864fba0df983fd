"""Overflow: a value that is finite in the working precision, and that the type it is rounded to cannot hold.

A kernel whose roundings might overflow sets one status flag. Only once that is set does a second, slow pass count the
values and find the first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilecli.backend import slots, tape
from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Routine
from tilecli.errors import InputError
from tilecli.runtime.executor import ALARM, Executor
from tilecli.views import Axes, Shape, Storage, View, broadcast_axes
from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.arithmetic import Number, is_finite, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.folds import has_folds
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, Port, input_element, trace
from tilecli_kernels.operators import OPERATORS

# These give one of their operands' values, or its negative. So do the magnitude of a real number, and min and max.
_SELECTING = (*graph.LAYOUTS, "concat", "typed", "neg", "conj", "real", "imag", "where", "min", "max")


def _selected(node: Node) -> Sequence[Node]:
    """Returns the operands among whose magnitudes the node's are, if there are such."""
    if node.op in _SELECTING:
        return node.args[OPERATORS[node.op].conditions if node.op in OPERATORS else 0 :]
    is_extreme = node.op == "reduce" and node.attribute.kind in ("min", "max")
    return node.args if is_extreme or (node.op == "abs" and not node.args[0].dtype.is_complex) else ()


def _reach(node: Node) -> float:
    """Returns a bound on the finite magnitudes of a node that selects from no operand."""
    if node.dtype == dtypes.BOOL or node.op in ("tanh", "sigmoid", "erf", "sin", "cos", "sign"):
        return 1
    if node.op == "scalar":
        value = slots.example(node.attribute)
        if isinstance(node.attribute, slots.Slot) and value not in (0, 1, -1):  # it stands for other values too
            return math.inf
        return max((abs(part) for part in (value.real, value.imag) if math.isfinite(part)), default=0)
    if node.op in ("input", "cast", "routine"):
        return node.dtype.largest if node.dtype.is_inexact else 2.0**node.dtype.part_bits
    return math.inf


def may_overflow(cast: Node, precision: ir.Type) -> bool:
    """Tells whether the types leave room for this cast to overflow, from a value in this precision."""
    dtype, source = cast.dtype, cast.args[0].dtype
    if dtype == dtypes.BOOL or cast.whole or not codecs.has_less_range(dtype, precision):
        return False
    if not dtype.has_nan or dtype == dtypes.E8M0:  # a value need not be large to have no place in these
        is_inside = not source.is_inexact and dtype.lowest <= source.lowest and source.largest <= dtype.largest
        return not (is_inside or source == dtype)
    sources = (node for node in ir.postorder(cast.args, _selected) if not _selected(node))
    return max(map(_reach, sources)) > cast.dtype.largest


def is_narrowing(root: Node) -> bool:
    """Tells whether a result's type has less range than its operands' common type, or is not an arithmetic one."""
    common = dtypes.promote(node.dtype for node in graph.values_under(root) if node.op in ("input", "typed"))
    return root.dtype not in dtypes.FLOATS or root.dtype.largest < common.largest


class Rounding(NamedTuple):
    """One rounding that a kernel watches, or several of one shape and type, such as the steps of `add a b c`."""

    node: Node
    # Which of the node's axes runs along each axis of the kernel's index space.
    axes: Axes
    dtype: DType
    # The values that are rounded, in order.
    values: tuple[Value, ...]

    def locating(self, kernel: Kernel) -> Kernel:
        """Returns a kernel with the same arguments, which stores each value that overflows, and 1 for the others."""
        found = self.values[0].lift(1.0)
        for value in reversed(self.values):
            found = ir.select(codecs.overflows(value, self.dtype), value, found)
        return kernel._replace(outputs=(Port(self.unrounded),), results=((found,),))

    @property
    def whole(self) -> Node:
        """Returns the node as the user knows it, of which the plan may have made several."""
        return self.node.attribute.root if isinstance(self.node.attribute, graph.Within) else self.node

    @property
    def unrounded(self) -> DType:
        return dtypes.F64 if self.values[0].type == ir.F64 else dtypes.F32


class Finding(NamedTuple):
    """The first of some values that overflow, by its offset in C order, and their number."""

    offset: int
    value: float
    number: int


class Survey(Storage):
    """Storage for what `Rounding.locating` gives, which keeps only the number of overflows and the first."""

    def __init__(self, rounding: Rounding) -> None:
        self.rounding = rounding
        # By each box's offset, as a kernel that broadcasts the values may write a box again.
        self._boxes: dict[int, Finding] = {}

    def places(self, shape: Shape) -> View:
        """Returns each value's offset, over a kernel's index space."""
        node, axes, *_ = self.rounding
        view = View.dense(None, self.rounding.unrounded, node.shape)
        if isinstance(node.attribute, graph.Within):
            view = view.laid_out(node.shape, node.attribute.strides, node.attribute.offset)
        return view.rearranged(axes, shape)

    def scan(
        self, executor: Executor, kernel: Kernel, inputs: Sequence[View], places: View, scalars: Sequence[float]
    ) -> None:
        """Looks for overflows in what a kernel computes from these inputs, which are a box like `places`."""
        kernel, views = self.rounding.locating(kernel), [*inputs, replace(places, memory=self)]
        whole_axes = kernel.reduced_axes * has_folds(kernel)
        cut = len(places.shape) - whole_axes
        shape = tuple(n if places.strides[axis] or axis >= cut else min(n, 1) for axis, n in enumerate(places.shape))
        *inputs, output = (view.laid_out(shape, view.strides) for view in views)
        replace(executor, progress=None).run(kernel, inputs, [output], scalars, whole_axes=whole_axes)

    def write(self, view: View, data: memoryview) -> None:
        import numpy as np

        values = np.frombuffer(data, view.dtype.numpy_name)
        if (overflows := values != 1).any():
            first, order = int(overflows.argmax()), view.storage_order
            index = _index(first, [view.shape[axis] for axis in order])
            offset = view.offset + sum(i * view.strides[axis] for i, axis in zip(index, order, strict=True))
            self._boxes[view.offset] = Finding(offset, float(values[first]), int(np.count_nonzero(overflows)))

    def read(self, view: View, into: memoryview) -> None:
        raise TypeError("a survey keeps no values")

    @property
    def count(self) -> int:
        return sum(finding.number for finding in self._boxes.values())

    @property
    def first(self) -> Finding:
        return min(self._boxes.values())


def _index(offset: int, shape: Sequence[int]) -> Shape:
    return tuple(offset // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape))


@dataclass
class Overflows:
    """One job's rules for overflow, and what it has found."""

    is_allowed: bool
    # Whether overflow is an error in a node's rounding. It always is in a cast that an expression spells out.
    is_strict: Callable[[Node], bool]
    _counts: dict[Node, int] = field(default_factory=dict)
    _of_pieces: list[Survey] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(self._counts.values())

    def note(self, surveys: Sequence[Survey]) -> None:
        """Counts what one step found, or raises it as an error."""
        self._of_pieces += [each for each in surveys if each.rounding.whole is not each.rounding.node]
        self._judge([each for each in surveys if each.rounding.whole is each.rounding.node])

    def note_pieces(self) -> None:
        """Does the same for results that were computed in pieces, once all of those are known."""
        if surveys := self._of_pieces:
            self._of_pieces = []
            self._judge(surveys)

    def _judge(self, surveys: Sequence[Survey]) -> None:
        surveys = [survey for survey in surveys if survey.count]
        self._counts |= {survey.rounding.node: survey.count for survey in surveys}
        refused = [each for each in surveys if (node := each.rounding.whole).asked or self.is_strict(node)]
        if refused and not self.is_allowed:
            dtype = refused[0].rounding.dtype
            raise _error([survey for survey in refused if survey.rounding.dtype == dtype], dtype)


def run_watched(
    routine: Routine, node: Node, executor: Executor, operands: list[View], result: View, overflows: Overflows | None
) -> None:
    """Runs a matrix routine, and scans each piece of its result on the device.

    Only if an element is not finite is the routine done again in the working type, to learn whether it overflowed.
    """
    real = dtypes.F64 if any(view.dtype.is_wide for view in (*operands, result)) else dtypes.F32
    if not codecs.has_less_range(result.dtype, codecs.carrier(real)):
        routine.run(executor, operands, result, saturate=False)
        return
    device, flag = executor.device, executor.device.zeros(dtypes.BOOL, ())
    kernel = trace(_is_not_finite, (Port(result.dtype),), (ALARM,))
    scanning = replace(executor, on_result=lambda piece: device.run(kernel, [piece, flag.broadcast(piece.shape)]))
    routine.run(scanning, operands, result, saturate=False)
    if not any(device.read_flags(flag)):
        return
    tape.spoil()
    if overflows:
        unrounded = executor.temporary(real.complex if result.dtype.is_complex else real, result.shape)
        routine.run(executor, operands, unrounded, saturate=False)
        values = parts(input_element(0, unrounded.port))
        survey = Survey(Rounding(node, broadcast_axes(result.shape, len(result.shape)), result.dtype, values))
        survey.scan(executor, Kernel((unrounded.port,), (), (), ()), [unrounded], survey.places(result.shape), ())
        overflows.note([survey])


def _is_not_finite(x: Number) -> list[Value]:
    return [~is_finite(x)]


def _error(surveys: Sequence[Survey], dtype: DType) -> InputError:
    count, earliest = sum(survey.count for survey in surveys), min(surveys, key=lambda survey: survey.first)
    index = _index(earliest.first.offset, earliest.rounding.whole.shape)
    found = f"{earliest.first.value:.9g}" + f" at index {index}" * bool(index)
    subject = "1 value overflows" if count == 1 else f"{count:,} values overflow"
    if dtype.is_integer:
        ends = f"runs from {dtype.lowest} to {dtype.largest}"
    else:
        ends = f"runs from {dtype.lowest:.6g} to" if dtype.lowest > 0 else "ends at"
        ends += f" {dtype.largest:.6g}"
    message = f"{subject} {dtype.name}, which {ends}: {'the first is ' * (count > 1)}{found}"
    if not dtype.has_nan:
        hint = "give --saturate to clamp and make NaN 0, or --allow-overflow to do so and count them"
        return InputError(message, f"choose a wider type, or {hint}")
    ieee = "infinity" if dtype.has_infinity else "NaN"
    return InputError(message, f"choose a wider type, or give --saturate to clamp, or --allow-overflow to get {ieee}")
