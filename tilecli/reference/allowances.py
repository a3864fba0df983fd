"""The error model: how far from the exact sum a right kernel may land.

Each addition errs by up to half a ULP of its partial sum. Those errors mostly cancel, so k of them grow as sqrt(k)
times the largest partial sum, which on terms of both signs is far less than the sum of the terms' magnitudes.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

TF32 = DType("tf32", "float32", "float", 4, 8, 10)
INTERMEDIATES = {dtype.name: dtype for dtype in (dtypes.BF16, dtypes.F16, TF32, dtypes.E4M3, dtypes.E5M2)}

# Tensor cores add this many products at a time.
MMA_K = 16
# A sum of independent roundings stays within this many times the root of the squares of their bounds: 5 to 7 sigma.
ROUNDING_SPREAD = 3
# Random signs do not take a partial sum further than this many times the root of the terms' squares.
_RANDOM_REACH = 6
# A kernel may deal its terms out to this many lanes, or to any smaller power of two.
_LANES = 64
# Drift is looked for in this many binades, from that of the largest partial sum down.
_DRIFT_BINADES = 8
# A sum that drifts upward reaches the next binade a little sooner than the exact one.
_OVERSHOOT = 1 + 2**-6
_EXPONENT_BITS = 0x7FF << 52


class Sums(NamedTuple):
    """What decides the rounding errors of some sums."""

    # The largest partial sum. The magnitude of the total is a lower bound, which makes an allowance that is too.
    partial: Array
    # The root of the sum of the terms' squares. In f64 it is the sum of their magnitudes.
    size: Array
    # The error of additions that all round the same way, as those of equal or of absorbed terms do.
    drift: Array = 0.0


class Model(NamedTuple):
    """What a kernel may do in one sum or matrix routine."""

    working: DType
    tensor_cores: bool = False
    # The type that the kernel is declared to round to, and whether its running sums may have that type too.
    declared: DType | None = None
    narrow_sums: bool = False
    # The relative errors of the factors that it rounds, or that were rounded after it used them.
    roundings: tuple[float, ...] = ()
    # Their absolute error, where they are subnormal in that type.
    underflow: float = 0.0
    # How many times the root of their squares the errors of its computed operands may add up to.
    spread: float = 1.0
    # The data is known to sum exactly.
    exact: bool = False
    # The kernel is another program's.
    is_foreign: bool = False

    def rounding(self, *types: DType) -> "Model":
        """Returns the model of a kernel in which one more factor is rounded to each of these types."""
        underflow = max([self.underflow, *(formats.least_subnormal(dtype) for dtype in types)])
        return self._replace(roundings=(*self.roundings, *map(operand_rounding, types)), underflow=underflow)

    @property
    def power(self) -> int:
        """The norm that `Sums.size` is. No cheaper type comes near f64, so it can afford the wider one."""
        return 1 if self.working.is_wide else 2

    def limit(self, terms: int) -> float:
        """Returns the allowance for the working precision, in eps times the largest partial sum plus the size."""
        return 0.0 if self.exact else max(16, 2 * math.sqrt(terms)) + self.tensor_cores * terms / MMA_K

    def allowance(self, terms: int, sums: Sums, xp: Any = np) -> Array:
        """Returns the most that each of these sums of so many terms may be off."""
        partial, size, drift = sums
        relative = self.limit(terms) * self.working.eps
        if self.declared and self.narrow_sums:
            steps = max(math.ceil(terms / MMA_K), 1)
            relative += min(steps, 1.5 * math.sqrt(steps)) * self.declared.eps / 2
        spread = ROUNDING_SPREAD * math.hypot(*self.roundings) if self.power == 2 else 0.0
        allowed = (relative + sum(self.roundings)) * partial + (relative + (spread or sum(self.roundings))) * size
        if self.tensor_cores and not self.exact:  # each product is truncated too, which adds up where they share a sign
            allowed += terms / MMA_K * self.working.eps * xp.maximum(partial - _RANDOM_REACH * size, 0.0)
        return allowed + drift


def holds(declared: DType, dtype: DType) -> bool:
    """Tells whether rounding to the declared type leaves every value of the other as it is."""
    return dtype.fraction_bits <= declared.fraction_bits and dtype.exponent_bits <= declared.exponent_bits


def operand_rounding(declared: DType) -> float:
    """Returns the relative error of a factor in the declared type. Tensor cores make TF32 of f32 by truncating it."""
    return declared.eps if declared == TF32 else declared.eps / 2


def examined(chunks: Callable[[], Iterable[Array]], model: Model) -> Sums:
    """Goes through some sums term by term, twice. `chunks` gives their real terms in order, along the last axis.

    The largest partial sum is that of any run of terms, which covers both directions and split-K, or that of a lane.
    """
    total: Array = 0.0
    least, most, size, lanes, count = total, total, total, total, 0
    for terms in chunks():
        running = np.cumsum(terms, -1) + np.expand_dims(total, -1)
        total, least, most = running[..., -1], np.minimum(least, running.min(-1)), np.maximum(most, running.max(-1))
        size = size + (abs(terms) ** model.power).sum(-1)
        padding = count % _LANES, -(count + terms.shape[-1]) % _LANES
        dealt = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [padding]) if any(padding) else terms
        lanes = lanes + dealt.reshape(*terms.shape[:-1], -1, _LANES).sum(-2)
        count += terms.shape[-1]
    in_lanes = 0.0 * total
    while np.ndim(lanes) and lanes.shape[-1] > 1:
        in_lanes = np.maximum(in_lanes, abs(lanes).max(-1))
        lanes = sum(np.split(lanes, 2, -1))
    partial, size = np.maximum(most - least, in_lanes), size ** (1 / model.power)
    if count <= MMA_K * 2 or model.exact:  # the least allowance covers the worst that so few can do
        return Sums(partial, size, 0.0 * partial)
    drift = _drift(chunks(), least[..., None], most[..., None], in_lanes[..., None], model.working)
    return Sums(partial, size, drift)


def _drift(chunks: Iterable[Array], least: Array, most: Array, in_lanes: Array, working: DType) -> Array:
    """Rounds each term to the ULP of the largest sum that it can join, and sees if they err one way beyond chance.

    That sum is a run that ends at the term, from either side, or a lane. Smaller sums have ULPs of which each may
    round equal terms another way, so those are tried too, and weighed as if they were as large.
    """
    total: Array = 0.0
    squares, biases = total, [total] * _DRIFT_BINADES
    for terms in chunks:
        running = np.cumsum(terms, -1) + total
        total, reach = running[..., -1:], np.maximum(np.maximum(running - least, most - running), in_lanes)
        ulps = formats.spacing((reach + abs(terms)) * _OVERSHOOT, working)
        squares, scaled = squares + (ulps * ulps).sum(-1), terms / ulps
        for binade in range(_DRIFT_BINADES):
            biases[binade] = biases[binade] + ((np.rint(scaled) - scaled) * ulps).sum(-1)
            scaled *= 2
    return 1.5 * np.maximum(np.max(np.abs(biases), 0) - np.sqrt(squares), 0)


def excess(got: Array, centre: Array, dtype: DType, xp: Any = np) -> Array:
    """Returns how far each value is from the nearest one that rounds to GOT. It is infinite where either is not finite.

    The arrays are f64 or c128. Only f64 arithmetic is used, as CuPy's flushes the subnormals of f32.
    """
    found = []
    for own, exact in zip(formats.parts_of(got), (centre.real, centre.imag if dtype.is_complex else 0), strict=False):
        error = exact - own
        # A power of two has a narrower rounding interval below it than above.
        nudged = own + error * 2.0**-12
        binade = (nudged.view(np.int64) & _EXPONENT_BITS).view(np.float64)
        found.append(abs(error) - xp.maximum(binade, formats.least_normal(dtype)) * (dtype.eps / 2))
    worst = found[0] if len(found) == 1 else xp.maximum(*found)
    return xp.where(xp.isfinite(worst), xp.maximum(worst, 0.0), math.inf)


def shares(beyond: Array, radius: Array, xp: Any = np) -> Array:
    """Returns each excess as a share of its allowance, which may be zero. An allowance that is NaN allows nothing."""
    ratios = beyond / radius
    return xp.where(ratios >= 0.0, ratios, xp.where(beyond > 0.0, math.inf, 0.0))
