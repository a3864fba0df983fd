"""Lowers one partition of a graph to one kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node, Position
from tilecli.compiler.overflow import Rounding, may_overflow
from tilecli.compiler.whole_numbers import may_be_wrong
from tilecli.runtime.executor import ALARM
from tilecli.views import Axes, Shape, View, broadcast_axes
from tilecli_kernels import codecs, dtypes, integers, ir, products
from tilecli_kernels.arithmetic import Number, as_complex, exact_f64, float_format, from_parts, parts
from tilecli_kernels.folds import fold
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, Port, input_element, scalar_argument, stored_parts
from tilecli_kernels.operators import OPERATORS

_LONG_INTEGERS = (dtypes.I64, dtypes.U64)


class Placed(NamedTuple):
    """A node, and which of its axes runs along each axis of the kernel's index space."""

    node: Node
    axes: Axes
    # The kernel's axes along which it has one value for each block, with the blocks' sides.
    blocks: tuple[tuple[int, int], ...] = ()

    @property
    def operands(self) -> "list[Placed]":
        """Returns the node's operands in the same index space. A reduction's runs along the kernel's last axis."""
        node, rank = self.node, len(self.node.shape)
        axes = (*self.axes[:-1], rank - 1) if node.op == "reduce" else self.axes
        return [Placed(arg, _within(axes, arg.shape, rank)) for arg in node.args]

    @property
    def compact(self) -> "Placed":
        """Returns the array, with one value for each block, that a `spread` node repeats."""
        source, first = self.operands[0].source, len(self.node.shape) - 2
        sides = (
            (index, self.node.attribute[axis - first])
            for index, axis in enumerate(self.axes)
            if axis is not None and axis >= first and source.axes[index] is not None
        )
        return source._replace(blocks=tuple((index, side) for index, side in sides if side > 1))

    @property
    def source(self) -> "Placed":
        """Returns the node that lies under any views of this one."""
        placed = self
        while placed.node.op == "view":
            placed = Placed(placed.node.args[0], _through(placed.axes, placed.node.attribute))
        return placed


def _through(axes: Axes, link: Axes) -> Axes:
    return tuple([None if axis is None else link[axis] for axis in axes])


@lru_cache(maxsize=1024)
def _within(axes: Axes, shape: Shape, rank: int) -> Axes:
    """Returns the axes of an operand of this shape, in a node of this rank."""
    return _through(axes, broadcast_axes(shape, rank))


def whole(node: Node) -> Placed:
    return Placed(node, broadcast_axes(node.shape, len(node.shape)))


class Fused(NamedTuple):
    kernel: Kernel
    # What each input reads: a stored node or a position.
    reads: tuple[Placed, ...]
    scalars: tuple[slots.Scalar, ...]
    # For each status flag, the array of 64-bit integers, or the arithmetic on integers, that it watches.
    watched: tuple[Node, ...]
    # The roundings that might overflow. If there are any, they share one more status flag.
    roundings: tuple[Rounding, ...]


def position_view(node: Node) -> View:
    where: Position = node.attribute
    reach = abs(where.start) + sum(abs(step) * extent for step, extent in zip(where.steps, node.shape, strict=True))
    return View(None, dtypes.I32 if reach < 1 << 31 else dtypes.I64, node.shape, where.steps, where.start)


def _is_integer_arithmetic(root: Node) -> bool:
    """Tells whether a value comes from integer arrays alone, so that f64's rounding of it would go unsuspected."""
    sources = [node.dtype for node in graph.values_under(root) if node.op == "input" or node.asked]
    return bool(sources) and not any(dtype.is_inexact for dtype in sources)


class Fusion:
    """Lowers everything between the nodes that one kernel stores and the stored nodes below them.

    `guarded` holds the casts that other kernels watch for overflow, and gains this one's. Without it, none is watched.
    """

    def __init__(
        self,
        stored: Mapping[Node, Port],
        writes: Sequence[Placed],
        guarded: set[Node] | None,
        *,
        wide: bool,
        saturate: bool,
    ) -> None:
        self._writes, self._guarded, own = writes, guarded, [placed.node for placed in writes]
        self._roundings: dict[object, Rounding] = {}
        # A product that the kernel stores is left as a significand, and the exponent is one more output.
        self._exponents: dict[Node, Value] = {}
        self._stored, self._own, self._wide, self._saturate = stored, own, wide, saturate
        self._reads: dict[Placed, Port] = {}
        self._scalars: list[tuple[ir.Type, slots.Scalar]] = []
        self._arguments: dict[tuple[Node, ir.Type], Number] = {}
        self._flags: dict[Value, Node] = {}
        self._numbers: dict[Placed, Number] = {}

    def fuse(self) -> Fused:
        results = [self._result(placed) for placed in self._writes]
        exponents = [self._exponents[node] for node in self._own if node in self._exponents]
        roundings = tuple(self._roundings.values())
        overflows = [codecs.overflows(value, each.dtype) for each in roundings for value in each.values]
        flags = [*self._flags, *([reduce(or_, overflows)] if overflows else [])]
        kernel = Kernel(
            inputs=tuple(self._reads.values()),
            outputs=(
                *(self._stored[node] for node in self._own),
                *(Port(float_format(each.type)) for each in exponents),
                *[ALARM] * len(flags),
            ),
            scalars=tuple(type for type, _ in self._scalars),
            results=(*results, *((each,) for each in (*exponents, *flags))),
        )
        scalars = tuple(value for _, value in self._scalars)
        return Fused(kernel, tuple(self._reads), scalars, tuple(self._flags.values()), roundings)

    def _result(self, root: Placed) -> tuple[Value, ...]:
        """Returns the values to store for a node. Storing performs a cast; any other node is stored as it is."""
        node, is_cast = root.node, root.node.op == "cast"
        last = self._operands(root)[0] if is_cast else root
        for placed in ir.postorder([last], self._operands):
            if placed.node.op != "scalar" and placed not in self._numbers:
                self._numbers[placed] = self._lower(placed)
        if node.dtype == dtypes.BOOL:
            number: Number = self._truth(last)
        else:
            number = self._unrounded(root, last) if is_cast else self._float(last, node)
        return stored_parts(number, self._stored[node].dtype, saturate=self._saturate and is_cast)

    def _is_read(self, node: Node) -> bool:
        return node in self._stored and node not in self._own

    def _operands(self, placed: Placed) -> list[Placed]:
        node = placed.node
        if self._is_read(node):
            return []
        if node.op == "spread":
            return [placed.compact]
        if node.op == "reduce" and (node in self._own or None not in node.attribute.box):
            return [whole(node.args[0]).source]
        return [operand.source for operand in placed.operands[: 1 if node.op == "typed" else None]]

    def _lower(self, placed: Placed) -> Number:
        node, operands = placed.node, self._operands(placed)
        if self._is_read(node):
            return self._read(placed, self._stored[node])
        if node.op == "position":
            (index,) = parts(self._read(placed, position_view(node).port))
            return index >= 0 if node.dtype == dtypes.BOOL else index
        if node.op in ("spread", "cast", "typed") and node.dtype == dtypes.BOOL:
            return self._truth(operands[0])
        if node.op == "cast":
            exact = parts(self._unrounded(placed, operands[0]))
            rounded = from_parts(*(codecs.round_to(value, node.dtype, saturate=self._saturate) for value in exact))
            return as_complex(rounded) if node.dtype.is_complex else rounded
        precision = graph.precision(node, self._wide)
        if node.exact_operands:
            self._flags[may_be_wrong(node, [parts(self._working(each, precision))[0] for each in operands])] = node
        if node.op in ("typed", "spread", "reduce"):
            number = self._working(operands[0], precision)
            number = as_complex(number) if node.dtype.is_complex else number
            return self._reduced(node, number) if node.op == "reduce" else number
        operator = OPERATORS[node.op]
        conditions, values = operands[: operator.conditions], operands[operator.conditions :]
        return operator.function(*map(self._truth, conditions), *(self._working(value, precision) for value in values))

    def _reduced(self, node: Node, number: Number) -> Number:
        if node.attribute.kind != "prod":
            return fold(node.attribute.kind, number)
        significand, exponent = products.folded(number)
        if node not in self._own:
            return products.joined(significand, exponent)[0]
        sides = zip(node.attribute.box, node.args[0].shape, strict=True)
        is_long = math.prod(side or extent for side, extent in sides) > products.MOST_EXPONENTS_IN_F32
        self._exponents[node] = exponent.to(ir.F64) if is_long else exponent
        return significand

    def _unrounded(self, cast: Placed, operand: Placed) -> Number:
        """Returns what a cast rounds, and watches it. Between integer types, no bit passes through f64."""
        dtype, source = cast.node.dtype, operand.node.dtype
        if dtype.is_integer and source in _LONG_INTEGERS and not parts(self._numbers[operand])[0].type.is_float:
            (integer,) = parts(self._numbers[operand])
            self._watch(cast, integers.watched(integer, source, dtype))
            return integers.from_integer(integer, source, dtype)
        number = self._float(operand, cast.node)
        if dtype in _LONG_INTEGERS and not cast.node.whole and _is_integer_arithmetic(operand.node):
            (value,) = parts(number)
            may_be_rounded = (abs(value) >= 2.0**53) & (abs(value) <= float(dtype.largest))
            self._flags[may_be_rounded] = replace(cast.node, exact_operands=(0,))
        self._watch(cast, number)
        return number

    def _watch(self, cast: Placed, number: Number) -> None:
        node, values = cast.node, parts(number)
        if self._guarded is None or node in self._guarded or not may_overflow(node, values[0].type):
            return
        self._guarded.add(node)
        key = node if node.asked or node in self._own[1:] else (cast.axes, node.shape, node.dtype.real, values[0].type)
        earlier = self._roundings.get(key, Rounding(node, cast.axes, node.dtype, ()))
        self._roundings[key] = earlier._replace(values=earlier.values + values)

    def _read(self, placed: Placed, port: Port) -> Number:
        self._reads[placed] = port
        return input_element(len(self._reads) - 1, port)

    def _truth(self, placed: Placed) -> Value:
        number = self._working(placed, ir.F64) if placed.node.op == "scalar" else self._numbers[placed]
        nonzero = [value if value.type == ir.BOOL else value.differs(0) for value in parts(number)]
        return nonzero[0] | nonzero[1] if len(nonzero) == 2 else nonzero[0]

    def _float(self, placed: Placed, cast: Node) -> Number:
        """Returns an operand of a cast, in whatever precision holds it exactly."""
        number = self._numbers.get(placed)
        if number is not None and parts(number)[0].type.is_float:
            return number
        return self._working(placed, ir.F64 if placed.node.dtype.is_wide else graph.precision(cast, self._wide))

    def _working(self, placed: Placed, precision: ir.Type) -> Number:
        node = placed.node
        if node.op == "scalar":
            return self._scalar(node, precision)
        number = self._numbers[placed]
        if node.dtype in _LONG_INTEGERS and not parts(number)[0].type.is_float:
            number, inexact = exact_f64(parts(number)[0], signed=node.dtype == dtypes.I64)
            self._flags[inexact] = node
        return from_parts(*(value.to(precision) for value in parts(number)))

    def _scalar(self, node: Node, precision: ir.Type) -> Number:
        if (node, precision) not in self._arguments:
            given = (node.attribute.real, node.attribute.imag)[: node.dtype.parts]
            first = len(self._scalars)
            self._scalars += [(precision, slots.held_in(precision, part)) for part in given]
            arguments = (scalar_argument(first + part, precision) for part in range(len(given)))
            self._arguments[node, precision] = from_parts(*arguments)
        return self._arguments[node, precision]
