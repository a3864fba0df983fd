"""The sums of products that define a block of a matrix result, computed in f64. No tolerance enters here."""

import cmath
import math

import numpy as np

from tilecli.reference.factors import Term
from tilecli.reference.formats import Array
from tilecli.reference.workspace import extents_of
from tilecli.runtime.chunks import Box
from tilecli.views import Shape
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# Sizes summed in f32 then widen a bound by under 0.1%.
_LONGEST_ROUGH_SUM = 4096
# With both factors scaled down by 2 to this power, no sum of f64 products overflows.
_RESCALING = 540


class BlockSum:
    """A block's terms are added up with their infinities and NaNs set apart.

    An `extended` sum is kept in the platform's long double, for blocks whose terms are beyond f64's range.
    """

    def __init__(self, extents: Shape, *, extended: bool = False) -> None:
        self._extended = extended
        self._type = np.longdouble if extended else np.float64
        self.total: Array = np.zeros(extents, self._type)
        # G, the sum of the terms' sizes; and the largest that a partial sum may be, whenever the scalar is applied.
        self.size: Array = self.total
        self.peak: Array = self.total
        # How much an absolute error in one factor's elements is multiplied.
        self.leverage: Array = np.float64(0)
        # 0, or the infinity or NaN that the terms come to.
        self.special: Array = np.float64(0)

    def _add(self, scalar: complex, total: Array, size: Array, special: Array) -> None:
        if not cmath.isfinite(scalar):
            # With nothing to multiply, an infinite scalar may or may not come into play.
            self.special = self.special + np.where((size != 0) | (special != 0), np.nan, 0)
            self.size = self.size + np.inf
            return
        self.total = self.total + (total if scalar == 1 else scalar * total)
        self.size = self.size + (size if abs(scalar) == 1 else abs(scalar) * size)
        self.peak = self.peak + max(abs(scalar), 1) * size
        self.special = self.special + math.copysign(1, scalar.real) * special

    def add_product(self, scalar: complex, term: Term, box: Box, step: int, working: DType) -> None:
        """The term's factors are read and multiplied `step` along K at a time."""
        *batch, rows, columns = box
        roughly = working == dtypes.F32 and cmath.isfinite(scalar) and step <= _LONGEST_ROUGH_SUM
        total, size = (np.zeros(extents_of(box), self._type) for _ in range(2))
        special = np.float64(0)
        if term.left.view.dtype.is_complex or term.right.view.dtype.is_complex:
            total = total.astype(np.result_type(total, np.complex128))
        for start in range(0, term.left.view.shape[-1], step):
            depth = slice(start, min(start + step, term.left.view.shape[-1]))
            boxes = (*batch, rows, depth), (*batch, depth, columns)
            if term.left.is_empty(boxes[0]) or term.right.is_empty(boxes[1]):
                continue
            (a, a_counted), (b, b_counted) = term.left.block(boxes[0]), term.right.block(boxes[1])
            sizes = abs(a), abs(b)
            sums = self._line_sums(*sizes)
            if not (np.isfinite(sums[0]).all() and np.isfinite(sums[1]).all()):
                special = special + _special_terms(a, a_counted, b, b_counted)
                a, b = np.where(np.isfinite(a), a, 0), np.where(np.isfinite(b), b, 0)
                sizes = abs(a), abs(b)
                sums = self._line_sums(*sizes)
            total += _extended_product(a, b) if self._extended else a @ b
            size += _extended_product(*sizes) if self._extended else _size_of_product(*sizes, roughly=roughly)
            if scalar != 1:
                self.leverage = self.leverage + sums[0] + sums[1]
        self._add(scalar, total, size, special)

    def _line_sums(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.sum(-1, self._type, keepdims=True), b.sum(-2, self._type, keepdims=True)

    def add_values(self, scalar: complex, values: Array) -> None:
        values = values.astype(np.result_type(values, self._type), copy=False)
        finite = np.isfinite(values)
        if finite.all():
            self._add(scalar, values, abs(values), np.float64(0))
        else:
            special = np.where(finite, 0, np.nan if values.dtype.kind == "c" else values)
            self._add(scalar, np.where(finite, values, 0), np.where(finite, abs(values), 0), special)


def _extended_product(a: Array, b: Array) -> Array:
    """The elements that overflow f64 come from scaled factors. What the scaling flushes is negligible beside them."""
    plain, scaled = a @ b, (a * 2.0**-_RESCALING) @ (b * 2.0**-_RESCALING)
    return np.where(np.isfinite(plain), plain, scaled * np.ldexp(np.longdouble(1), 2 * _RESCALING))


def _size_of_product(a: Array, b: Array, *, roughly: bool) -> Array:
    """A bound needs few digits, so f32 will do, raised by the most that it can lose. Underflow is allowed for."""
    if roughly and np.isfinite(rough := a.astype(np.float32) @ b.astype(np.float32)).all():
        return rough * np.float64(1 + (a.shape[-1] + 2) * dtypes.F32.eps)
    return a @ b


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
