"""Evaluates the typed graph on spans, one box of a node at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.reference import formats, layouts, operators, search_keys, spans, true_values
from tilecli.reference.formats import Array
from tilecli.reference.reducer import Held, Reducer
from tilecli.reference.spans import Number, Span, exact
from tilecli.reference.workspace import Workspace, indices, read, write
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.operators import OPERATORS as TYPING

# What one value that is alive, and what one operator's temporaries, take for each real f32 element.
_VALUE_BYTES, _OPERATOR_BYTES = 9, 64


class _Axis(NamedTuple):
    """A node's index is the index on this axis of the space, over the divisor."""

    along: int
    divisor: int = 1


class Use(NamedTuple):
    """A node as it lies in the space. An axis that is None stays at index 0."""

    node: Node
    axes: tuple[_Axis | None, ...]

    def operands(self) -> "list[Use]":
        node, axes = self.node, self.axes
        if node.op == "view":
            lined = dict(zip(node.attribute, axes, strict=True))
            axes = tuple(lined.get(source) for source in range(len(node.args[0].shape)))
        elif node.op == "spread":
            pairs = zip(axes[-2:], node.attribute, strict=True)
            axes = (*axes[:-2], *(axis and _Axis(axis.along, axis.divisor * side) for axis, side in pairs))
        return [Use.of(arg, axes[len(axes) - len(arg.shape) :]) for arg in node.args]

    @classmethod
    def of(cls, node: Node, axes: tuple[_Axis | None, ...]) -> "Use":
        return cls(node, tuple(None if extent == 1 else axis for axis, extent in zip(axes, node.shape, strict=True)))

    def own_box(self, box: Box) -> Box:
        return tuple(
            slice(box[axis.along].start // axis.divisor, (box[axis.along].stop - 1) // axis.divisor + 1)
            if axis
            else slice(0, 1)
            for axis in self.axes
        )

    def placed(self, view: View, box: Box) -> Array:
        """Reads an array of the node's shape, as it lies in a box of the space."""
        return self.in_space(read(view[self.own_box(box)]), box)

    def in_space(self, values: Array, box: Box) -> Array:
        """Lays the values of `own_box` out in the space, with at least one axis, so that NumPy makes no scalars."""
        moving = sorted((axis, own) for own, axis in enumerate(self.axes) if axis)
        order = [own for _, own in moving]
        shape = [1] * max(len(box), 1)
        for axis, own in moving:
            shape[axis.along] = values.shape[own]
        values = values.transpose(order + [own for own, axis in enumerate(self.axes) if not axis]).reshape(shape)
        for (along, divisor), _ in moving:
            if divisor > 1 and shape[along] > 1:
                picks = np.arange(box[along].start, box[along].stop) // divisor
                values = values.take(picks - picks[0], along)
        return values


class Interpreter:
    """`known` gives the arrays that are taken as they are: inputs, and the results of routines."""

    # How many times more memory its values take than those of the working precision.
    widening = 1

    def __init__(
        self,
        workspace: Workspace,
        known: dict[Node, View],
        scalars: Sequence[complex],
        *,
        wide: bool,
        saturate: bool,
        exact_sums: bool,
    ) -> None:
        self.workspace, self.known, self._scalars = workspace, known, scalars
        self.wide, self._saturate, self._exact_sums = wide, saturate, exact_sums
        self.held: dict[Node, list[Held]] = {}
        # What a `TrueReducer` left for each sum or product that may not be finite.
        self.true_values: dict[Node, list[Held]] = {}

    def program(self, node: Node) -> "Program":
        """Every reduction, part, reshape and join under the node is computed here, each in one pass."""
        for each in ir.postorder([node], lambda vertex: () if vertex in self.known else vertex.args):
            if each in self.known or each in self.held:
                continue
            if each.op == "reduce":
                self.held[each] = self._reduce(each)
            elif each.op in layouts.OPS and (view := self.view_of(each)):
                self.known[each] = view
            elif each.op in layouts.OPS:
                programs = [Program(self, arg) for arg in each.args]
                pieces = [layouts.Piece(program.evaluate, program.extents) for program in programs]
                self.held[each] = layouts.stored(self.workspace, each, pieces)
            elif each.op == "index_in_key" and (best := self.held.get(each.args[0])) and best[0].nan:
                self.held[each] = self._candidates(each.args[0])
        return Program(self, node)

    def is_given(self, node: Node) -> bool:
        """Tells whether a node's values are exactly those of a known array."""
        return node in self.known

    def view_of(self, node: Node) -> View | None:
        """Returns a node as a view of a known array, if it is one."""
        if self.is_given(node):
            return self.known[node]
        operand = self.view_of(node.args[0]) if node.op in ("view", "part", "reshape") else None
        return operand and layouts.view_of(node, operand)

    def _candidates(self, best: Node) -> list[Held]:
        """Where rounding leaves it open which key is the greatest, the index may be from the first to the last such."""
        (keys,), ends = best.args, list[View]()
        for kind, otherwise in (("min", np.inf), ("max", 0)):
            places = Node("candidate", (keys, best), dtypes.F64, keys.shape, otherwise)
            ends += self._reduce(graph.reduce(places, best.attribute._replace(kind=kind)))[0].ends
        never = self.workspace.temporary(dtypes.BOOL, ())
        write(never, np.zeros(1, bool))
        return [Held(tuple(ends), never.broadcast(best.shape))]

    def file_of(self, use: Use, shape: Shape) -> View | None:
        """Returns the layout of an array over the space."""
        if use.node not in self.known:
            return None
        along = {axis.along: own for own, axis in enumerate(use.axes) if axis and axis.divisor == 1}
        return self.workspace.reachable(self.known[use.node]).rearranged(
            tuple(along.get(axis) for axis in range(len(shape))), shape
        )

    def precision(self, node: Node) -> type:
        return np.float64 if graph.precision(node, self.wide) == ir.F64 else np.float32

    def form(self, node: Node) -> DType:
        return dtypes.F64 if self.precision(node) == np.float64 else dtypes.F32

    def _read(self, use: Use, box: Box, parts: list[Held]) -> Number:
        def placed(view: View) -> Array:
            return use.placed(self.workspace.reachable(view), box)

        return tuple(
            Span(*map(placed, (*held.ends, held.nan))) if held.nan else exact(placed(held.ends[0])) for held in parts
        )

    def mended(self, use: Use, box: Box, number: Number, operands: list[Number]) -> Number:
        """Returns a value with no infinity or NaN where it is a sum, mean or product whose true value is finite."""
        total, divisor = use, np.float64(1)
        if use.node.op == "div" and operands and use.node.args[1].weak and len(operands[1]) == 1:
            total, divisor = use.operands()[0], operands[1][0].low
            while total.node.op in ("view", "spread"):
                (total,) = total.operands()
        if total.node not in self.true_values:
            return number
        true = self._read(total, box, self.true_values[total.node])
        return true_values.mended(number, true, self.form(use.node), divisor)

    def value(self, use: Use, box: Box, operands: list[Number]) -> Number:
        node = use.node
        if node in self.known:
            return tuple(map(exact, formats.parts_of(use.placed(self.workspace.reachable(self.known[node]), box))))
        if node in self.held:
            return self._read(use, box, self.held[node])
        if node.op == "scalar":
            value = slots.filled(node.attribute, self._scalars)
            return tuple(map(exact, formats.parts_of(np.full((1,) * max(len(box), 1), value))))
        if node.op == "position":
            index = use.in_space(indices(use.own_box(box), node.attribute.steps, node.attribute.start), box)
            return (exact(index >= 0 if node.dtype == dtypes.BOOL else index),)
        if node.op in ("view", "spread"):
            return operands[0]
        if node.op == "candidate":
            return search_keys.candidate(*operands, otherwise=node.attribute)
        if node.op == "cast":
            return self.cast(operands[0], node)
        precision, conditions = self.precision(node), TYPING[node.op].conditions if node.op in TYPING else 0
        values = [tuple(part.to(precision) for part in number) for number in operands[conditions:]]
        if node.op == "mul" and operands[0] is operands[1] and len(values[0]) == 1 and not values[0][0].is_exact:
            values = [(spans.magnitude(values[0][0]),)] * 2  # a square is not negative, which intervals cannot see
        if node.op == "typed":
            return operators.as_complex(values[0]) if node.dtype.is_complex else values[0]
        return operators.OPERATORS[node.op](*map(operators.truth, operands[:conditions]), *values)

    def cast(self, number: Number, cast: Node) -> Number:
        (source,), dtype = cast.args, cast.dtype
        if dtype == dtypes.BOOL:
            return operators.truth(number)
        if source.op == "scalar":  # it is held in the working precision first
            number = tuple(part.to(self.precision(cast)) for part in number)
        number = tuple(spans.rounded(part, dtype, saturate=self._saturate) for part in number)
        return operators.as_complex(number) if dtype.is_complex else number

    def _reduce(self, node: Node) -> list[Held]:
        program = Program(self, node.args[0])
        reducer = self.reducer(node, self.form(node), program)
        held = reducer.run(program.extents)
        if node.attribute.kind in ("sum", "prod") and not reducer.is_finite:
            program = Program(_LongInterpreter(self), node.args[0])
            reducer = true_values.TrueReducer(self.workspace, node, self.form(node), program.evaluate)
            self.true_values[node] = reducer.run(program.extents)
        return held

    def reducer(self, node: Node, form: DType, program: "Program") -> Reducer:
        return Reducer(self.workspace, node, form, program.evaluate, exact_sums=self._exact_sums)


class _LongInterpreter(Interpreter):
    """It does another interpreter's arithmetic in long double, where a term of a sum does not overflow."""

    widening = 4

    def __init__(self, other: Interpreter) -> None:
        super().__init__(other.workspace, other.known, (), wide=other.wide, saturate=False, exact_sums=False)
        self._other, self.held, self.true_values = other, other.held, other.true_values

    def value(self, use: Use, box: Box, operands: list[Number]) -> Number:
        def converted(numbers: list[Number], numpy_type: type) -> list[Number]:
            return [tuple(part.to(numpy_type) for part in number) for number in numbers]

        node = use.node
        if node.op in ("view", "spread") and operands:
            return operands[0]
        if node.op in true_values.OPERATORS and operands:
            count = TYPING[node.op].conditions
            conditions, values = map(operators.truth, operands[:count]), converted(operands[count:], np.longdouble)
            return true_values.OPERATORS[node.op](*conditions, *values)
        rounded = [
            converted([number], self.precision(arg))[0] if number[0].low.dtype == np.longdouble else number
            for number, arg in zip(operands, node.args, strict=False)
        ]
        return self._other.value(use, box, rounded)


class _Order(NamedTuple):
    """Each use with the numbers of its operands. It serves every job of one plan."""

    steps: list[tuple[Use, list[int]]]
    last_use: dict[int, int]
    most_alive: int


@lru_cache(maxsize=256)
def _order(node: Node, known: frozenset[Node]) -> _Order:
    def operands(use: Use) -> list[Use]:
        return [] if use.node in known else use.operands()

    uses = ir.postorder([Use.of(node, tuple(map(_Axis, range(len(node.shape)))))], operands)
    numbers = {use: number for number, use in enumerate(uses)}
    steps = [(use, [numbers[operand] for operand in operands(use)]) for use in uses]
    last_use = {operand: number for number, (_, given) in enumerate(steps) for operand in given}
    alive = most_alive = 0
    for number, (_, given) in enumerate(steps):
        most_alive = max(most_alive, alive := alive + 1 - sum(last_use[n] == number for n in set(given)))
    return _Order(steps, last_use, most_alive)


class Program:
    """The steps that evaluate one node. Each value is dropped after its last use."""

    def __init__(self, interpreter: Interpreter, node: Node) -> None:
        self._interpreter = interpreter
        self._steps, self._last_use, most_alive = _order(node, frozenset((*interpreter.known, *interpreter.held)))
        uses = [use for use, _ in self._steps]
        files = [view for use in uses if (view := interpreter.file_of(use, node.shape))]
        types = [use.node.dtype for use in uses]
        scale = (1 + (interpreter.wide or any(dtype.is_wide for dtype in types))) * max(dtype.parts for dtype in types)
        cost = interpreter.widening * scale * (most_alive * _VALUE_BYTES + _OPERATOR_BYTES)
        self.extents = interpreter.workspace.extents(node.shape, files, cost)

    def evaluate(self, box: Box) -> Number:
        return self.with_operands(box)[0]

    def with_operands(self, box: Box) -> list[Number]:
        """Returns the node's value, and then those of its operands."""
        values: dict[int, Number] = {}
        for number, (use, given) in enumerate(self._steps):
            operands = [values[operand] for operand in given]
            values[number] = self._interpreter.value(use, box, operands)
            if self._interpreter.true_values:
                values[number] = self._interpreter.mended(use, box, values[number], operands)
            for operand in given:
                if self._last_use[operand] == number:
                    values.pop(operand, None)
        return [values[len(self._steps) - 1], *operands]
