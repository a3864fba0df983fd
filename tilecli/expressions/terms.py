"""Applies functions to terms. `row`, `per_row(v)` and their kin wait for the shape of what they are combined with."""

import ast
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tilecli.backend.slots import Scalar
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.expressions.source import Source
from tilecli.expressions.vocabulary import Function
from tilecli.views import Shape, broadcast_axes
from tilecli_kernels import ir

Place = ast.expr | ast.stmt


@dataclass(frozen=True, eq=False)
class Waiting:
    """A waiting term is elementwise work that needs its frame: the shape of all the arrays that it comes to meet."""

    function: Function
    args: "tuple[Term, ...]"
    place: Place
    # One array of each shape among its operands.
    arrays: tuple[Node, ...]


Term = Node | Waiting


class Terms:
    """Equal calls give one node, so shared terms are computed once."""

    def __init__(self, source: Source, given: Sequence[Node]) -> None:
        self._source = source
        # The frame of a term with no array in it.
        self._largest = max((x.shape for x in given), key=lambda shape: (len(shape) > 1, math.prod(shape)), default=())
        # That frame, once something has taken it.
        self.counted: Shape | None = None
        self._made: dict[Hashable, Node] = {}
        self._settled: dict[tuple[Waiting, Shape], Node] = {}

    def once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def number(self, value: Scalar) -> Node:
        return self.once(repr(value), lambda: graph.scalar(value))

    def call(self, function: Function, args: Sequence[Term], place: Place) -> Term:
        if function.works_on == "frame":
            return Waiting(function, tuple(map(self.settled, args)), place, ())
        if function.works_on == "elements" and any(isinstance(arg, Waiting) for arg in args):
            found = (x for arg in args for x in (arg.arrays if isinstance(arg, Waiting) else [arg]) if x.shape)
            arrays = tuple({(x.shape, x.reduced): x for x in found}.values())
            _frame(arrays)  # a mismatch is an error at this place
            return Waiting(function, tuple(args), place, arrays)
        return self._built(function, *map(self.settled, args))

    def _built(self, function: Function, *args: Node | Shape) -> Node:
        args = tuple(self.number(x.attribute) if isinstance(x, Node) and x.op == "scalar" else x for x in args)
        return self.once((function, *args), lambda: function.build(*args))

    def settled(self, term: Term) -> Node:
        if isinstance(term, Node):
            return term
        frame, done = _frame(term.arrays), self._settled

        def unsettled(waiting: Waiting) -> list[Waiting]:
            return [arg for arg in waiting.args if isinstance(arg, Waiting) and (arg, frame) not in done]

        for each in ir.postorder([term], unsettled):
            args = [arg if isinstance(arg, Node) else done[arg, frame] for arg in each.args]
            args = [self._lifted(arg, min(len(frame), max(len(x.shape) for x in args))) for arg in args]
            # With no array beside them, indices are those of the largest one given.
            leading = [frame if args else frame or self._largest] if each.function.works_on == "frame" else []
            if leading and not (args or frame):
                self.counted = self._largest
            with self._source.at(each.place):
                done[each, frame] = self._built(each.function, *leading, *args)
        node = done[term, frame]
        if frame or any(each.op == "input" for each in ir.in_order([node])):
            return node
        axes = broadcast_axes(node.shape, len(self._largest))
        return self.once((node, self._largest), lambda: graph.rearranged(node, axes, self._largest))

    def _lifted(self, x: Node, rank: int) -> Node:
        """Adds leading axes to x. A vector beside `row` is not one vector saved two ways, so it may broadcast."""
        if not 0 < len(x.shape) < rank or (x.reduced and x.reduced.block):
            return x
        return self.once((x, rank), lambda: graph.rearranged(x, broadcast_axes(x.shape, rank)))


def _keeps_axes(shape: Shape, reduced: graph.Reduced) -> bool:
    """Tells whether a reduction still lines up with its operand, as it does until it loses axes or is indexed."""
    pairs = zip(shape, reduced.shape, strict=False)
    return not reduced.block and len(shape) in (0, len(reduced.shape)) and all(n in (1, own) for n, own in pairs)


def _frame(arrays: Sequence[Node]) -> Shape:
    """Returns the arrays' broadcast shape or, if all are reductions, the shape of their operand."""
    shape = graph.broadcast((), *(x.shape for x in graph.lined_up(*arrays)))
    operands = [x.reduced.shape for x in arrays if x.reduced and _keeps_axes(x.shape, x.reduced)]
    return max(operands, key=math.prod) if operands and len(operands) == len(arrays) else shape
