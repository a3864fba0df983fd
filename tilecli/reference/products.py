"""The sums of products that define a block of a matrix result, computed in f64. No tolerance enters here."""

import cmath
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tilecli.reference.arrays import OnHost
from tilecli.reference.factors import Matrix, Term
from tilecli.reference.formats import Array
from tilecli.reference.workspace import extents_of
from tilecli.runtime.chunks import Box

# With both factors scaled down by 2 to this power, no sum of f64 products overflows.
_RESCALING = 540

# A "plain" sum lets infinities and NaNs spread. On the host, a "careful" one sets them apart, and an "extended" one is
# also kept in the platform's long double, for terms beyond f64's range.
Care = Literal["plain", "careful", "extended"]


def panels(term: Term, box: Box, step: int) -> Iterator[tuple[Box, Box]]:
    """Gives the boxes of the two factors, `step` along K at a time, that add something to a block."""
    *batch, rows, columns = box
    for start in range(0, term.left.view.shape[-1], step):
        along_k = slice(start, min(start + step, term.left.view.shape[-1]))
        boxes = (*batch, rows, along_k), (*batch, along_k, columns)
        if not (term.left.is_empty(boxes[0]) or term.right.is_empty(boxes[1])):
            yield boxes


class BlockSum:
    """A block's terms are added up, and so are their magnitudes to the given power."""

    def __init__(self, box: Box, on: OnHost, power: int, care: Care) -> None:
        self._box, self._on, self._power, self._care = box, on, power, care
        self._type = np.longdouble if care == "extended" else np.float64
        self.total: Array = on.xp.zeros(extents_of(box), self._type)
        self._powers: Array = self.total
        # How much an absolute error in one factor's elements is multiplied.
        self.leverage: Array = 0.0
        # 0, or the infinity or NaN that the terms come to.
        self.special: Array = 0.0

    @property
    def size(self) -> Array:
        return self._powers if self._power == 1 else self._on.xp.sqrt(self._powers)

    def _raised(self, magnitudes: Array) -> Array:
        return magnitudes if self._power == 1 else magnitudes * magnitudes

    def _add(self, scalar: complex, total: Array, powers: Array, special: Array) -> None:
        if not cmath.isfinite(scalar):
            # With nothing to multiply, an infinite scalar may or may not come into play.
            if self._care != "plain":
                self.special = self.special + np.where((powers != 0) | (special != 0), np.nan, 0)
            self._powers = self._powers + math.inf
            return
        self.total = self.total + (total if scalar == 1 else scalar * total)
        self._powers = self._powers + (powers if abs(scalar) == 1 else self._raised(abs(scalar)) * powers)
        self.special = self.special + math.copysign(1, scalar.real) * special

    def add_product(self, scalar: complex, term: Term, step: int, *, with_leverage: bool) -> None:
        on, multiply = self._on, _extended_product if self._care == "extended" else self._on.xp.matmul
        total: Array = 0.0
        powers, special = total, total
        for left, right in panels(term, self._box, step):
            (a, a_counted), (b, b_counted) = term.left.block(left, on), term.right.block(right, on)
            if self._care != "plain" and not (np.isfinite(a).all() and np.isfinite(b).all()):
                special = special + _special_terms(a, a_counted, b, b_counted)
                a, b = np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0)
            sizes = abs(a), abs(b)
            total = total + multiply(a, b)
            powers = powers + multiply(*map(self._raised, sizes))
            if with_leverage:
                lines = sizes[0].sum(-1, self._type, keepdims=True), sizes[1].sum(-2, self._type, keepdims=True)
                self.leverage = self.leverage + lines[0] + lines[1]
        self._add(scalar, total, powers, special)

    def add_values(self, scalar: complex, values: Array) -> None:
        special: Array = 0.0
        if self._care != "plain":
            values = values.astype(np.result_type(values, self._type), copy=False)
            finite = np.isfinite(values)
            special = np.where(finite, 0, np.nan if values.dtype.kind == "c" else values)
            values = np.where(finite, values, 0)
        self._add(scalar, values, self._raised(abs(values)), special)


class Carried:
    """The errors of a product's factors are carried into its sums.

    Independent errors add as the root of their squares, times `spread`. An error that a whole row shares, as that of a
    softmax's divisor or of a mean does, adds as the terms do. Neither can exceed the sum of their bounds.
    """

    def __init__(self, xp: Array, spread: float) -> None:
        self._xp, self._spread = xp, spread
        self._sums: list[Array] = [0.0] * 4

    def add(self, uncertain: Array, radius: Array, other: Array, other_radius: Array, *, on_the_right: bool) -> None:
        xp = self._xp
        reach, magnitude = abs(other) + other_radius, abs(uncertain)
        relative = uncertain * xp.where(magnitude > 0.0, radius / magnitude, 0.0)
        pairs = (radius, reach), (radius * radius, reach * reach), (radius, other), (relative, other)
        self._sums = [
            old + xp.matmul(*pair[:: -1 if on_the_right else 1]) for old, pair in zip(self._sums, pairs, strict=True)
        ]

    def radius(self) -> Array:
        xp, (bound, squares, shared, proportional) = self._xp, self._sums
        if isinstance(bound, float):
            return 0.0
        root = xp.sqrt(squares)
        likely = (self._spread - 1.0) * root + xp.maximum(root, xp.maximum(abs(shared), abs(proportional)))
        return xp.where(likely < bound, likely, bound)


def carried_into(term: Term, box: Box, step: int, on: OnHost, spread: float) -> Array:
    """Returns how far the uncertainty of a term's factors may move a block of their product."""
    if not (term.left.radius or term.right.radius):
        return 0.0

    def finite_block(matrix: Matrix, box: Box) -> Array:
        values = matrix.block(box, on)[0]
        return on.xp.where(on.xp.isfinite(values), values, 0.0)

    from_left, from_right = Carried(on.xp, spread), Carried(on.xp, spread)
    for left, right in panels(term, box, step):
        a, b = finite_block(term.left, left), finite_block(term.right, right)
        b_radius = term.right.radius.block(right, on)[0] if term.right.radius else 0.0
        if term.left.radius:
            from_left.add(a, term.left.radius.block(left, on)[0], b, b_radius, on_the_right=False)
        if term.right.radius:
            from_right.add(b, b_radius, a, 0.0, on_the_right=True)
    return from_left.radius() + from_right.radius()


def _extended_product(a: Array, b: Array) -> Array:
    """The elements that overflow f64 come from scaled factors. What the scaling flushes is negligible beside them."""
    plain, scaled = a @ b, (a * 2.0**-_RESCALING) @ (b * 2.0**-_RESCALING)
    return np.where(np.isfinite(plain), plain, scaled * np.ldexp(np.longdouble(1), 2 * _RESCALING))


def _special_terms(a: Array, a_counted: Array, b: Array, b_counted: Array) -> Array:
    """The terms with a factor that is not finite come to NaN, unless all of them are infinities of one sign."""

    def counts(x: Array, y: Array) -> Array:
        return x.astype(np.float64) @ y.astype(np.float64)

    a_counted, b_counted = np.broadcast_to(a_counted, a.shape), np.broadcast_to(b_counted, b.shape)
    terms = counts(~np.isfinite(a), b_counted) + counts(a_counted, ~np.isfinite(b))
    signed = 0
    if a.dtype.kind != "c" and b.dtype.kind != "c":
        a_sign, b_sign = np.nan_to_num(np.sign(a)), np.nan_to_num(np.sign(b))
        signed = counts(a_sign * np.isinf(a), b_sign) + counts(a_sign, b_sign * np.isinf(b))
    return np.where(terms == 0, 0, np.where(abs(signed) == terms, signed * np.inf, np.nan))
