"""Lowers a stretch of elementwise nodes to one kernel."""

import ctypes
import math
from collections.abc import Mapping
from typing import NamedTuple

from tilecli import graph
from tilecli.errors import InputError
from tilecli.graph import Node, Position
from tilecli.streaming import ALARM
from tilecli.views import Axes, View, broadcast_axes
from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.arithmetic import Number, as_complex, from_parts, parts
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, Port, input_element, scalar_argument, stored_parts
from tilecli_kernels.operators import OPERATORS


class Placed(NamedTuple):
    """A node, and which of its axes runs along each axis of the kernel's index space."""

    node: Node
    axes: Axes

    @property
    def operands(self) -> "list[Placed]":
        return [self._through(arg, broadcast_axes(arg.shape, len(self.node.shape))) for arg in self.node.args]

    @property
    def source(self) -> "Placed":
        """What lies under any views."""
        placed = self
        while placed.node.op == "view":
            placed = placed._through(placed.node.args[0], placed.node.attribute)
        return placed

    def _through(self, arg: Node, link: Axes) -> "Placed":
        return Placed(arg, tuple(None if axis is None else link[axis] for axis in self.axes))


def whole(node: Node) -> Placed:
    return Placed(node, broadcast_axes(node.shape, len(node.shape)))


class Fused(NamedTuple):
    kernel: Kernel
    # What each input reads: a stored node or a position.
    reads: tuple[Placed, ...]
    scalars: tuple[float, ...]
    # For each alarm, the array of 64-bit integers that it watches.
    watched: tuple[Node, ...]


def position_view(node: Node) -> View:
    where: Position = node.attribute
    reach = abs(where.start) + sum(abs(step) * extent for step, extent in zip(where.steps, node.shape, strict=True))
    return View(None, dtypes.I32 if reach < 1 << 31 else dtypes.I64, node.shape, where.steps, where.start)


class Fusion:
    """Lowers everything between a root and the stored nodes below it."""

    def __init__(self, stored: Mapping[Node, Port], *, wide: bool, saturate: bool) -> None:
        self._stored, self._wide, self._saturate = stored, wide, saturate
        self._reads: dict[Placed, Port] = {}
        self._scalars: list[tuple[ir.Type, float]] = []
        self._arguments: dict[tuple[Node, ir.Type], Number] = {}
        self._alarms: dict[Value, Node] = {}
        self._numbers: dict[Placed, Number] = {}

    def fuse(self, root: Node) -> Fused:
        """`root` is a cast, which storing performs."""
        (operand,) = self._operands(whole(root))
        for placed in ir.postorder([operand], self._operands):
            if placed.node.op != "scalar":
                self._numbers[placed] = self._lower(placed)
        number = self._truth(operand) if root.dtype == dtypes.BOOL else self._float(operand, root)
        kernel = Kernel(
            inputs=tuple(self._reads.values()),
            outputs=(Port(root.dtype), *[ALARM] * len(self._alarms)),
            scalars=tuple(type for type, _ in self._scalars),
            results=(stored_parts(number, root.dtype, saturate=self._saturate), *((each,) for each in self._alarms)),
        )
        return Fused(
            kernel, tuple(self._reads), tuple(value for _, value in self._scalars), tuple(self._alarms.values())
        )

    def _operands(self, placed: Placed) -> list[Placed]:
        return [] if placed.node in self._stored else [operand.source for operand in placed.operands]

    def _lower(self, placed: Placed) -> Number:
        node, operands = placed.node, self._operands(placed)
        if node in self._stored:
            return self._read(placed, self._stored[node])
        if node.op == "position":
            (index,) = parts(self._read(placed, position_view(node).port))
            return index >= 0 if node.dtype == dtypes.BOOL else index
        if node.op == "cast":
            exact = parts(self._float(operands[0], node))
            rounded = from_parts(*(codecs.round_to(value, node.dtype, saturate=self._saturate) for value in exact))
            return as_complex(rounded) if node.dtype.is_complex else rounded
        precision = graph.precision(node, self._wide)
        if node.op == "typed":
            number = self._working(operands[0], precision)
            return as_complex(number) if node.dtype.is_complex else number
        operator = OPERATORS[node.op]
        conditions, values = operands[: operator.conditions], operands[operator.conditions :]
        return operator.function(*map(self._truth, conditions), *(self._working(value, precision) for value in values))

    def _read(self, placed: Placed, port: Port) -> Number:
        self._reads[placed] = port
        return input_element(len(self._reads) - 1, port)

    def _truth(self, placed: Placed) -> Value:
        number = self._working(placed, ir.F64) if placed.node.op == "scalar" else self._numbers[placed]
        nonzero = [value if value.type == ir.BOOL else value.differs(0) for value in parts(number)]
        return nonzero[0] | nonzero[1] if len(nonzero) == 2 else nonzero[0]

    def _float(self, placed: Placed, cast: Node) -> Number:
        """An operand of a cast, in whatever precision holds it exactly."""
        number = self._numbers.get(placed)
        if number is not None and parts(number)[0].type.is_float:
            return number
        return self._working(placed, graph.precision(cast, self._wide or placed.node.dtype.is_wide))

    def _working(self, placed: Placed, precision: ir.Type) -> Number:
        node = placed.node
        if node.op == "scalar":
            return self._scalar(node, precision)
        number = self._numbers[placed]
        if node.dtype in (dtypes.I64, dtypes.U64):
            number, inexact = _exact_f64(parts(number)[0], signed=node.dtype == dtypes.I64)
            self._alarms[inexact] = node
        return from_parts(*(value.to(precision) for value in parts(number)))

    def _scalar(self, node: Node, precision: ir.Type) -> Number:
        if (node, precision) not in self._arguments:
            given = (node.attribute.real, node.attribute.imag)[: node.dtype.parts]
            first = len(self._scalars)
            self._scalars += [(precision, held_in(precision, part)) for part in given]
            arguments = (scalar_argument(first + part, precision) for part in range(len(given)))
            self._arguments[node, precision] = from_parts(*arguments)
        return self._arguments[node, precision]


def held_in(precision: ir.Type, value: float) -> float:
    """A scalar in the working precision, which must not turn it into an infinity or zero."""
    held = ctypes.c_float(value).value if precision == ir.F32 else value
    if math.isinf(held) != math.isinf(value) or (held == 0) != (value == 0):
        message = f"the scalar {value!r} would become {held!r} in f32, the working precision"
        raise InputError(message, "use --dtype f64, which works in f64")
    return held


def _exact_f64(integer: Value, *, signed: bool) -> tuple[Value, Value]:
    """A 64-bit integer as f64, and whether that lost anything. Each half converts exactly."""
    high = (integer.shift_right_signed(32) if signed else integer >> 32).to(ir.F64) * 2.0**32
    low = (integer & 0xFFFFFFFF).to(ir.F64)
    total = high + low
    return total, (total - high).differs(low)
