"""A sum, mean or product must be finite if its true value is, although a term or the undivided sum may overflow.

Only a reduction whose own span is not finite is worked out again here, from terms that are long doubles.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from tilecli.compiler.graph import Node
from tilecli.reference import formats, operators, reductions, spans
from tilecli.reference.formats import Array
from tilecli.reference.reducer import Reducer
from tilecli.reference.spans import Number, Span, exact
from tilecli.reference.workspace import Workspace
from tilecli.runtime.chunks import Box
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


def _fma(a: Number, b: Number, c: Number) -> Number:
    return operators.OPERATORS["add"](operators.OPERATORS["mul"](a, b), c)


_PLAIN = ("add", "sub", "mul", "div", "neg", "conj", "abs", "real", "imag", "pair", "min", "max", "where")
# The operators that work on long doubles. Any other rounds its operands to the working precision, as a kernel does.
OPERATORS: dict[str, Callable[..., Number]] = {name: operators.OPERATORS[name] for name in _PLAIN} | {"fma": _fma}

# True values are stored in f64, divided by this, so that the sum of any array of f64 values fits.
_SCALE = 2.0**64


class TrueReducer(Reducer):
    """For each part it leaves two spans: the least magnitude that the true value may have, and what may be given."""

    def __init__(self, workspace: Workspace, node: Node, form: DType, operand: Callable[[Box], Number]) -> None:
        super().__init__(workspace, node, dtypes.F64, operand, exact_sums=False)
        self._working, self._term_type = form, np.longdouble
        self._rule = self._rule._replace(conclude=self._sum if node.attribute.kind == "sum" else self._product)

    def _sum(self, tallies: list[Array], count: int, _: DType, limit: Array) -> Number:
        found: list[Span] = []
        for start in range(0, len(tallies), 5):
            low, high, gains, losses, nan = tallies[start : start + 5]
            size = np.where(nan, np.nan, gains - losses)
            # Terms that cancel leave an error even in long double, which must not pass for an overflow.
            least = np.maximum(abs(low), abs(high)) - limit * np.finfo(np.longdouble).eps * size
            radius = (limit + 2 * count**0.5) * self._working.eps * size
            found += _stored(least, Span(low - radius, high + radius))
        return tuple(found)

    def _product(self, tallies: list[Array], count: int, _: DType, limit: Array) -> Number:
        parts = reductions.RULES["prod"].conclude(tallies, count, self._working, limit)
        least = reduce(np.maximum, (spans.magnitude(part).high for part in parts))
        return tuple(each for part in parts for each in _stored(least, part))


def _stored(least: Array, span: Span) -> list[Span]:
    least, low, high = ((each.astype(np.longdouble) / _SCALE).astype(np.float64) for each in (least, *span[:2]))
    return [exact(least), Span(np.nextafter(low, -np.inf), np.nextafter(high, np.inf))]


def mended(number: Number, true: Number, form: DType, divisor: Array = 1.0) -> Number:
    """Returns the number with finite spans wherever its true value is finite. `true` is from a `TrueReducer`."""
    found, numpy_type = [], formats.float_type(form)
    for span, least, scaled in zip(number, true[::2], true[1::2], strict=True):
        fits = least.low / abs(divisor) * _SCALE <= form.largest
        ends = [(end / divisor * _SCALE).astype(numpy_type) for end in scaled[:2]]
        ends += [np.where(np.isfinite(end), end, np.nan) for end in span.ends]
        either = Span(reduce(np.fmin, ends), reduce(np.fmax, ends))
        where = fits & (divisor != 0) & ~spans.is_finite(span)
        found.append(spans.choose(exact(where), either.finite(where, form.largest), span) if where.any() else span)
    return tuple(found)
