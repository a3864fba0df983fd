"""The IR's `fold` primitive: a reduction inside a kernel, along the last axis, whose result is broadcast back."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from tilecli_kernels import arithmetic, ir, search_keys
from tilecli_kernels.arithmetic import Number, from_parts, parts
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel

Kind = Literal["sum", "prod", "min", "max"]
Parts = tuple[Value, ...]

_IDENTITIES = {"sum": 0.0, "prod": 1.0, "min": math.inf, "max": -math.inf}


class Fold(NamedTuple):
    """A fold is one reduction of a row. Only a complex product has two terms."""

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
        """This is the first state for `accumulated`, whose first parts are the result so far."""
        return self.identity * 2 if self.kind == "sum" else self.identity

    def placeholders(self, name: object, count: int | None = None) -> Parts:
        """Returns values for a skeleton to bind to its own variables."""
        return tuple(ir.node("parameter", self.type, (), (name, part)) for part in range(count or len(self.terms)))

    def combined(self, operands: Sequence[Parts]) -> Parts:
        """Combines the operands as a balanced tree."""
        if len(operands) == 1:
            return operands[0]
        a, b = self.combined(operands[: len(operands) // 2]), self.combined(operands[len(operands) // 2 :])
        if self.kind == "max" and search_keys.is_key(self.terms[0]):
            return (search_keys.greater_key(*a, *b),)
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
    """Returns the reduction of x's row, the same for each of its elements."""
    groups = [parts(x)] if kind == "prod" else [(part,) for part in parts(x)]
    return from_parts(*(result for terms in groups for result in Fold(kind, terms).results))


@cache
def has_folds(kernel: Kernel) -> bool:
    return any(value.op == "fold" for value in ir.in_order(kernel.roots))
