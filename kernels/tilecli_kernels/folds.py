"""Reductions inside a kernel. They run along the last axis, and split the kernel into passes over each row."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from tilecli_kernels import arithmetic, ir
from tilecli_kernels.arithmetic import Number, from_parts, parts
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel

Kind = Literal["sum", "prod", "min", "max"]
Parts = tuple[Value, ...]

_IDENTITIES = {"sum": 0.0, "prod": 1.0, "min": math.inf, "max": -math.inf}
# A value that took fewer instructions than this is computed again rather than kept for a later pass.
_WORTH_KEEPING = 8


class Fold(NamedTuple):
    """One reduction. Only a complex product has two terms."""

    kind: Kind
    terms: Parts

    @classmethod
    def behind(cls, result: Value) -> "Fold":
        return cls(result.attribute[0], result.args)

    @property
    def type(self) -> ir.Type:
        return self.terms[0].type

    @property
    def results(self) -> Parts:
        return tuple(ir.node("fold", self.type, self.terms, (self.kind, part)) for part in range(len(self.terms)))

    @property
    def identity(self) -> Parts:
        return tuple(ir.constant(x, self.type) for x in (_IDENTITIES[self.kind], 0.0)[: len(self.terms)])

    @property
    def start(self) -> Parts:
        """The running state of `accumulated`, whose first parts are the result so far."""
        return self.identity * 2 if self.kind == "sum" else self.identity

    def placeholders(self, name: object, count: int | None = None) -> Parts:
        """Values for a skeleton to bind to its own variables."""
        return tuple(ir.node("parameter", self.type, (), (name, part)) for part in range(count or len(self.terms)))

    def combined(self, operands: Sequence[Parts]) -> Parts:
        """As a balanced tree."""
        if len(operands) == 1:
            return operands[0]
        a, b = self.combined(operands[: len(operands) // 2]), self.combined(operands[len(operands) // 2 :])
        if self.kind in ("min", "max"):
            return ((arithmetic.minimum if self.kind == "min" else arithmetic.maximum)(*a, *b),)
        return parts((arithmetic.add if self.kind == "sum" else arithmetic.mul)(from_parts(*a), from_parts(*b)))

    def accumulated(self, state: Parts, batch: Parts) -> Parts:
        """Sums are compensated (Kahan, 1965), so their error does not grow with the number of batches."""
        if self.kind != "sum":
            return self.combined([state, batch])
        total, excess = state
        corrected = batch[0] - excess
        grown = total + corrected
        excess = (grown - total) - corrected
        return grown, ir.select(abs(excess) < math.inf, excess, 0.0)


def fold(kind: Kind, x: Number) -> Number:
    """The reduction of x's row, the same for each of its elements."""
    groups = [parts(x)] if kind == "prod" else [(part,) for part in parts(x)]
    return from_parts(*(result for terms in groups for result in Fold(kind, terms).results))


@cache
def has_folds(kernel: Kernel) -> bool:
    return any(value.op == "fold" for value in ir.in_order(kernel.roots))


class Pass(NamedTuple):
    """One walk along a row."""

    folds: tuple[Fold, ...]
    # The output ports that it writes for each element.
    writes: tuple[int, ...]
    # What it needs: input ports that vary along the row, values that do not, and values that earlier passes kept.
    reads: tuple[int, ...]
    steady: Parts
    recalled: Parts
    keeps: Parts = ()

    def roots(self, kernel: Kernel) -> list[Value]:
        """All that it computes for an element: what it keeps, its folds' terms, and what it writes."""
        terms = (term for each in self.folds for term in each.terms)
        return [*self.keeps, *terms, *(part for port in self.writes for part in results_of(kernel, port))]


class Schedule(NamedTuple):
    passes: tuple[Pass, ...]
    # The ports with one element for each row.
    row_inputs: tuple[int, ...]
    row_outputs: tuple[int, ...]

    @property
    def folds(self) -> tuple[Fold, ...]:
        return tuple(fold for each in self.passes for fold in each.folds)

    @property
    def kept(self) -> Parts:
        return tuple(value for each in self.passes for value in each.keeps)


@cache
def schedule(kernel: Kernel, moving: tuple[bool, ...], *, keeping: bool) -> Schedule:
    """`moving` tells which ports vary along a row. Without `keeping`, each pass starts from the inputs."""
    values = ir.in_order(kernel.roots)
    level, cost = dict[Value, int](), dict[Value, int]()  # only values that vary have a cost
    for value in values:
        level[value] = max((level[arg] for arg in value.args), default=0) + (value.op == "fold")
        below = [cost[arg] for arg in value.args if arg in cost]
        if value.op == "input" and moving[value.attribute.port]:
            cost[value] = 0
        elif below and value.op != "fold":
            cost[value] = max(below) + (_WORTH_KEEPING if value.op in ("call", "div", "sqrt") else 1)
    computed: dict[Value, int] = {}

    def plan_pass(index: int, writes: list[int]) -> Pass:
        folds = tuple(dict.fromkeys(Fold.behind(v) for v in values if v.op == "fold" and level[v] == index + 1))
        roots = Pass(folds, tuple(writes), (), (), ()).roots(kernel)

        def is_kept(value: Value) -> bool:
            return keeping and value in computed and cost[value] >= _WORTH_KEEPING and value.type.is_float

        needed = ir.postorder(roots, lambda value: value.args if value in cost and not is_kept(value) else ())
        reads = tuple(dict.fromkeys(v.attribute.port for v in needed if v in cost and v.op == "input"))
        steady = tuple(v for v in needed if v not in cost and v.op != "constant")
        recalled = tuple(filter(is_kept, needed))
        computed.update({v: index for v in needed if v in cost and v not in computed})
        return Pass(folds, tuple(writes), reads, steady, recalled)

    outputs = range(len(kernel.inputs), len(kernel.ports))
    alarms = [port for port in outputs if kernel.ports[port].role == "alarm"]
    # An alarm that varies along a row is set by the first pass that has the reductions it needs.
    flags = {port: value for port in alarms for value in results_of(kernel, port) if value in cost}
    writes = [[port for port in flags if level[flags[port]] == index] for index in range(max(level.values()) + 1)]
    writes[-1] += [port for port in outputs if moving[port] and port not in alarms]
    passes = [plan_pass(index, ports) for index, ports in enumerate(writes if writes[-1] else writes[:-1])]
    kept = dict.fromkeys(value for each in passes for value in each.recalled)
    return Schedule(
        tuple(each._replace(keeps=tuple(v for v in kept if computed[v] == n)) for n, each in enumerate(passes)),
        tuple(port for port in range(len(kernel.inputs)) if not moving[port]),
        tuple(port for port in outputs if port not in flags and (port in alarms or not moving[port])),
    )


def results_of(kernel: Kernel, port: int) -> Parts:
    return kernel.results[port - len(kernel.inputs)]
