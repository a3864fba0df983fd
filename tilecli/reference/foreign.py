"""Evaluates a graph as any right kernel might: in any order, with or without FMA, with functions good to a few ULP.

Each operator's span is widened by what such a kernel may do differently from tilecli's own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.reference import allowances, formats, spans
from tilecli.reference.allowances import Model, Sums
from tilecli.reference.formats import Array
from tilecli.reference.interpreter import Interpreter, Program, Use
from tilecli.reference.reducer import Reducer
from tilecli.reference.spans import Number, Span
from tilecli.reference.workspace import Workspace, clipped_boxes, extents_of
from tilecli.runtime.chunks import Box
from tilecli.views import Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.operators import OPERATORS

# Every kernel gives these operators the same value, and those that pack bits or take a power of two.
_EXACT = frozenset(
    ("neg", "abs", "conj", "real", "imag", "pair", "min", "max", "where", "round", "floor", "ceil", "trunc", "sign")
)
_EXACT_FAMILIES = ("pack_", "unpack_", "power_", "key_of_", "index_in_key")
# These are correctly rounded, so a job of just one has one right result.
_BASIC = ("add", "sub", "mul", "fma", "fma_for_narrowing")
# What a quotient or a function may err by beyond tilecli's own, in eps of its value.
_QUOTIENT_EPS, _FUNCTION_EPS = 2, 4
# These are usually computed through exp2 of a rounded product, which errs by eps times the argument.
_EXPONENTIALS = ("exp", "exp2", "sigmoid", "expm1")
_PLACINGS = ("view", "typed", "spread", "part", "reshape")


def rounds(node: Node) -> bool:
    """Tells whether an elementwise node's value depends on how it is computed."""
    if node.op not in OPERATORS or node.whole or node.dtype == dtypes.BOOL or node.op.startswith(_EXACT_FAMILIES):
        return False
    return node.op not in _EXACT or (node.op == "abs" and node.args[0].dtype.is_complex)


def beneath(node: Node) -> Node:
    """Returns the node whose values this one only rearranges."""
    while node.op in _PLACINGS:
        node = node.args[0]
    return node


def _stabilised(root: Node) -> set[Node]:
    """Returns each x - max(x) under a sum of exponentials. Any shift would do there, so its error cancels."""
    found = set()
    for total in (node for node in ir.in_order([root]) if node.op == "reduce" and node.attribute.kind == "sum"):
        power = beneath(total.args[0])
        for node in graph.values_under(power) if power.op in ("exp", "exp2") else ():
            shift = beneath(node.args[1]) if node.op == "sub" else node
            if node.op == "sub" and shift.op == "reduce" and shift.attribute.kind == "max":
                found.add(node)
    return found


def _reach(number: Number) -> Array:
    """Returns the largest magnitude that a number may have, or a little more if it is complex."""
    return reduce(np.add, (spans.magnitude(part).high for part in number))


def _widened(span: Span, radius: Array) -> Span:
    radius = np.where(radius < np.inf, radius, 0).astype(span.low.dtype)
    return Span(span.low - radius, span.high + radius, span.nan)


def _scaled(span: Span, relative: float, absolute: float = 0.0) -> Span:
    """Each end moves outward in proportion to itself, and by `absolute`, but keeps its sign."""
    low, high = (
        np.where(np.isfinite(end), end + sign * (abs(end) * relative + absolute), end)
        for sign, end in ((-1, span.low), (1, span.high))
    )
    return Span(
        np.where(span.low >= 0, np.maximum(low, 0), low), np.where(span.high <= 0, np.minimum(high, 0), high), span.nan
    )


class ForeignInterpreter(Interpreter):
    """`root` is the last cast. The results of routines enter `known` with their radii as they are worked out."""

    def __init__(
        self,
        workspace: Workspace,
        root: Node,
        inputs: dict[Node, View],
        scalars: Sequence[complex],
        *,
        wide: bool,
        saturate: bool,
        declared: DType | None,
    ) -> None:
        self.radii, self.declared = dict[Node, View](), declared
        # For each product in `radii`, the allowance of its sums, in eps times the largest partial sum.
        self.limits = dict[Node, float]()
        super().__init__(workspace, inputs, scalars, wide=wide, saturate=saturate, exact_sums=False)
        self._root, self._last, self._stabilised = root, beneath(root.args[0]), _stabilised(root)
        nodes = ir.in_order([root])
        work = [node for node in nodes if rounds(node) or node.op == "routine" or self._is_sum(node)]
        numbers = [slots.filled(node.attribute, scalars) for node in nodes if node.op == "scalar"]
        are_held = wide or all(complex(np.complex64(number)) == number for number in numbers if number == number)
        is_basic = len(work) == 1 and work[0].op in _BASIC and not any(node.dtype.is_complex for node in nodes)
        self._is_one_rounding = is_basic and are_held and wide >= root.dtype.is_wide and not declared
        # Only where a sum is all the work can a declared type be meant for its running total.
        self.is_lone_sum = sum(node.op == "routine" or self._is_sum(node) for node in work) == 1 and (
            self._last.op in ("routine", "reduce") or (self._last.op == "div" and len(work) == 2)
        )

    @staticmethod
    def _is_sum(node: Node) -> bool:
        return node.op == "reduce" and node.attribute.kind in ("sum", "prod")

    def is_given(self, node: Node) -> bool:
        return node in self.known and node not in self.radii

    def model(self, working: DType) -> Model:
        narrow_sums = self.is_lone_sum and self.declared in (dtypes.F16, dtypes.BF16)
        return Model(working, declared=self.declared, narrow_sums=narrow_sums, is_foreign=True)

    def value(self, use: Use, box: Box, operands: list[Number]) -> Number:
        node = use.node
        if node in self.radii:
            centre, radius = use.placed(self.known[node], box), use.placed(self.radii[node], box)
            parts = (spans.around(part, radius, self.precision(node)) for part in formats.parts_of(centre))
            return self._stored(node, tuple(part.opened(~(radius < np.inf)) for part in parts))
        if isinstance(node.attribute, graph.Squares) and not self.wide:
            return self._in_f32(node.attribute.terms, *(number[0].to(np.float64) for number in operands))
        if self._is_sum(node):
            return self._stored(node, super().value(use, box, operands))
        if node.op == "cast" and not node.asked and node is not self._root and rounds(beneath(node.args[0])):
            return self._either(super().value(use, box, operands), operands[0])  # a step of `add a b c`
        if not rounds(node):
            return super().value(use, box, operands)
        if node.op == "fma_for_narrowing":  # it may be rounded to f32 first
            plain = use._replace(node=graph.apply("fma", *node.args))
            number = self._either(super().value(use, box, operands), super().value(plain, box, operands))
        else:
            number = super().value(use, box, self._prepared(node, operands))
        return number if self._is_one_rounding else self._stored(node, self._loosened(node, number, operands))

    def _in_f32(self, count: int, squares: Span, mean_square: Span) -> Number:
        """tilecli sums squares in f64. Another kernel may do so in f32, about a mean that has its own error."""
        eps, sum_error = dtypes.F32.eps, (4 + 2 * math.sqrt(count)) * dtypes.F32.eps
        from_mean = 4 * eps * np.sqrt(mean_square.high * squares.high) + sum_error**2 * mean_square.high
        low, high, nan = _widened(squares, sum_error * squares.high + from_mean)
        return (Span(np.maximum(low, 0), high, nan),)

    @staticmethod
    def _either(a: Number, b: Number) -> Number:
        undecided = Span(np.zeros(1, bool), np.ones(1, bool))
        return tuple(spans.choose(undecided, x, y) for x, y in zip(a, b, strict=False)) + a[len(b) :]

    def _prepared(self, node: Node, operands: list[Number]) -> list[Number]:
        """Returns the operands without the dependence that intervals cannot see, or with a function's own error."""
        first, precision = operands[0], self.precision(node)
        if node in self._stabilised:
            low, high, nan = operands[1][0]
            middle = np.where(np.isfinite(low + high), low + (high - low) / 2, high)
            return [first, (Span(middle, middle[...], nan),)]
        if len(first) > 1:
            return operands
        if node.op in ("sqrt", "rsqrt", "log", "log2") and not first[0].is_exact:
            low, high, nan = first[0]
            straddles = (low < 0) & (high >= 0)
            return [(Span(np.where(straddles, 0, low), high, nan | straddles),)]
        if node.op in _EXPONENTIALS:
            return [(_scaled(first[0].to(precision), 1.5 * float(np.finfo(precision).eps)),)]
        return operands

    def _loosened(self, node: Node, number: Number, operands: list[Number]) -> Number:
        form = self.form(node)
        if node.op not in _BASIC and len(number) == 1:
            # Fast functions flush what is subnormal.
            least = formats.least_subnormal(form) if node.op == "div" else formats.least_normal(form)
            return (_scaled(number[0], (_QUOTIENT_EPS if node.op == "div" else _FUNCTION_EPS) * form.eps, least),)
        if node.op == "mul" and len(number) == 1:
            return (_scaled(number[0], form.eps, formats.least_subnormal(form)),)
        # Another order, or a factor taken inside the brackets, errs by the operands' size rather than the result's.
        sizes = [_reach(tuple(part.to(self.precision(node)) for part in operand)) for operand in operands]
        if node.op in ("add", "sub"):
            first, second = (form.eps * (1 + self._limit_of(other)) for other in reversed(node.args))
            radius = first * sizes[0] + second * sizes[1]
        elif node.op in _BASIC:
            radius = form.eps * (len(number) * sizes[0] * sizes[1] + sum(sizes[2:]))
        else:
            radius = form.eps * _reach(number) * (_FUNCTION_EPS + (sizes[0] if node.op in _EXPONENTIALS else 0))
        return tuple(_widened(part, radius) for part in number)

    def _limit_of(self, addend: Node) -> float:
        """A product's accumulator may start at what is added to it, so each of its additions errs by that too."""
        node = beneath(addend)
        is_scaled = node.op in ("mul", "div") and any(arg.weak for arg in node.args)
        return max(self.limits.get(beneath(each), 0.0) for each in (node.args if is_scaled else [node]))

    def _stored(self, node: Node, number: Number) -> Number:
        """Returns a computed value as it may be once the kernel has rounded it to the declared type."""
        declared = self.declared
        if not declared or node.weak or self._scales_exactly(node):
            return number
        if node is self._last and (declared.size != 2 or declared == self._root.dtype):
            return number
        return tuple(_scaled(part, declared.eps / 2, formats.least_subnormal(declared) / 2) for part in number)

    def _scales_exactly(self, node: Node) -> bool:
        """Tells whether it multiplies or divides, by a power of two, a value that was allowed its rounding already."""
        if node.op not in ("mul", "div") or (factor := beneath(node.args[1])).op != "scalar":
            return False
        value = slots.filled(factor.attribute, self._scalars)
        return beneath(node.args[0]).op == "routine" and not value.imag and abs(math.frexp(value.real)[0]) == 0.5

    def reducer(self, node: Node, form: DType, program: Program) -> Reducer:
        if node.attribute.kind != "sum":
            return super().reducer(node, form, program)
        return _AnyOrderSum(self.workspace, node, self.model(form), program.evaluate)


class _AnyOrderSum(Reducer):
    """tilecli adds pairwise, but another kernel may add one term at a time."""

    def __init__(self, workspace: Workspace, node: Node, model: Model, operand: Callable[[Box], Number]) -> None:
        super().__init__(workspace, node, model.working, operand, exact_sums=False)
        self._model = model

    def _terms(self, region: Box, step: Box) -> Array:
        """Returns a step's terms with an axis for the parts, then those of the sums, and last the terms of each."""
        box = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(region, step, strict=True))
        extents = extents_of(box)
        middles = [part.low.astype(np.float64) / 2 + part.high / 2 for part in self._operand(box)]
        values = np.stack([np.broadcast_to(np.where(np.isfinite(x), x, 0), extents or (1,)) for x in middles])
        sides = [min(side or extent, extent) for side, extent in zip(self._sides, extents, strict=True)]
        padding = [(0, -extent % side) for side, extent in zip(sides, extents, strict=True)]
        values = np.pad(values, [(0, 0), *padding]) if any(after for _, after in padding) else values
        counts = [extent // side for side, extent in zip(sides, values.shape[1:], strict=False)]
        boxes = values.reshape(len(values), *(n for pair in zip(counts, sides, strict=True) for n in pair))
        order = [0, *range(1, boxes.ndim, 2), *range(2, boxes.ndim, 2)]
        return boxes.transpose(order).reshape(len(values), *counts, -1)

    def limit(self, region: Box, steps: Shape) -> Array:
        if self._count < 2:
            return 0.0
        boxes = list(clipped_boxes(extents_of(region), steps))
        cached = [self._terms(region, boxes[0])] if len(boxes) == 1 else None

        def chunks() -> Iterator[Array]:
            return iter(cached or (self._terms(region, box) for box in boxes))

        magnitudes = sum(abs(terms).sum(-1) for terms in chunks())
        if self._count <= allowances.MMA_K:  # no partial sum of so few is far below G
            sums = Sums(magnitudes / 2, magnitudes / 2)
        else:
            sums = allowances.examined(chunks, self._model)
        limits = self._model.allowance(self._count, sums) / (self._model.working.eps * magnitudes)
        return np.where(np.isfinite(limits), limits, self._count).max(0)  # no order errs by more than k eps G
