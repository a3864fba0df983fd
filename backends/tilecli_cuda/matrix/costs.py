"""Estimates whether a product repays a route with extra passes. The figures were measured on an H100 and an H200."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilecli.matrix.problems import Product
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix.hopper import ozaki, split_f32

LEAST_RANK_UPDATE = 768
# A shorter sum of f32 is more accurate than two f16 slices.
LEAST_SPLIT_K = 256
# Shorter sums do not repay the Ozaki scheme's passes.
LEAST_OZAKI_K = 1024
# Multiplications each microsecond, by whether the GPU has fast f64.
_F64_RATE = {True: 30e6, False: 0.5e6}
# The bytes that a pass over memory moves each microsecond.
_BANDWIDTH = 2.3e6
# The 8-bit tensor cores' multiplications each microsecond, and the terms of a sum that take as long as its epilogue.
_BYTE_RATE, _EPILOGUE_TERMS = 8.2e8, 150


def repays_split(product: Product, processors: int) -> bool:
    (rows, columns, k), batch, parts = product.extents, product.out.shape[0], product.working.parts
    if not LEAST_SPLIT_K <= k <= split_f32.LONGEST_SUM // parts:
        return False
    share = 0.55 if product.a.form == "triangular" or product.upper != "product" else 1.0
    waves = max(math.ceil(batch * -(-rows // 128) * -(-columns * parts // 128) * share / processors), 0.6)
    # Microseconds: launches, two passes over the factors, and waves of tiles; against the f64 tensor cores.
    split = 100 + batch * (rows + columns * parts) * k * parts / 170e3 + waves * (4 + k * parts / 64)
    return split < product.out.size * k * parts**2 * share / 25e6


class Work(NamedTuple):
    """The sizes that decide how long one matrix's product takes in the Ozaki scheme. All times are microseconds."""

    working: DType
    # The mean length of a sum, which for a triangle is half of K.
    k: int
    # The elements of the factors that are read, and of the result, in whole tiles, and its multiplications.
    factors: float
    results: float
    multiplications: float

    @classmethod
    def of(cls, product: Product) -> "Work":
        (rows, columns, k), triangular = product.extents, product.a.form == "triangular"
        halved = triangular or product.upper != "product"
        tiled = rounded_up(rows + halved * 256, 256) * rounded_up(columns, 256) / (1 + halved)
        lines = rows / (1 + triangular) + columns * (not product.is_rank_update)
        results = tiled * (1 + triangular)
        return cls(
            product.working,
            k // (1 + triangular),
            lines * k,
            results,
            product.multiplications / product.out.shape[0],
        )

    def in_f64(self, fast_f64: bool) -> float:
        """Returns the time of a plain f64 product, with the epilogue that follows cuBLAS."""
        arithmetic = self.multiplications * self.working.parts**2 / _F64_RATE[fast_f64]
        return arithmetic + 2 * self.results * self.working.size / _BANDWIDTH

    def by_planes(self, planes: int) -> float:
        """Returns the time to write so many planes of the factors, multiply them, and join the results."""
        moved = (self.factors + self.results) * (planes + self.working.size)
        return 30 + moved / _BANDWIDTH + planes * self.results * (self.k + _EPILOGUE_TERMS) / _BYTE_RATE

    def to_measure(self) -> float:
        return 50 + self.factors * self.working.size / _BANDWIDTH

    def to_estimate(self) -> float:
        """Returns the time to find how many moduli each block needs, where some lines are uneven."""
        return (
            30 + self.factors * self.working.size / _BANDWIDTH + self.results * (self.k + _EPILOGUE_TERMS) / _BYTE_RATE
        )

    def by_moduli(self, count: int) -> float:
        return self.by_planes(ozaki.plane_count(self.working, count))


def repays_ozaki(product: Product, fast_f64: bool, extra: float = 0) -> bool:
    """Tells whether the Ozaki scheme saves over `extra` microseconds on even data, which a triangle never is."""
    if not LEAST_OZAKI_K <= product.extents[2] <= ozaki.LONGEST_SUM:
        return False
    work = Work.of(product)
    least = work.to_measure() + work.by_moduli(ozaki.COUNTS[0]) + extra
    return least < 0.95 * work.in_f64(fast_f64) and (product.a.form != "triangular" or repays_estimate(work, fast_f64))


def repays_estimate(work: Work, fast_f64: bool) -> bool:
    """Tells whether uneven data, which mostly need up to three more moduli, gain enough to risk an estimate."""
    return work.to_estimate() + work.by_moduli(ozaki.COUNTS[3]) < work.in_f64(fast_f64)


def longest_sampled_line(work: Work) -> float:
    """Returns the length in units that a sample may need on a GPU with fast f64, or 0 if all lines must be even.

    A block needs the longest of thousands of elements, so the samples get only half of the extra moduli that would pay.
    """
    if not repays_estimate(work, fast_f64=True):
        return 0.0
    left = work.in_f64(fast_f64=True) - work.to_estimate()
    paying = [count for count in ozaki.COUNTS if work.by_moduli(count) < left]
    return ozaki.longest_line(paying[len(paying) // 2])


class Choice(NamedTuple):
    """A count of moduli, and whether some blocks need more."""

    moduli: int
    leaves_blocks: bool


def best_moduli(work: Work, fast_f64: bool, demand: Sequence[int]) -> Choice | None:
    """Returns the quickest choice, or None if f64 alone is quicker. `demand` is that of ozaki.cu's `Control`."""

    def time(count: int) -> float:
        share = share_left_to_f64(work, count, demand)
        # Even one block takes a multiprocessor its whole sum, and many go in smaller tiles than f64 would choose.
        redoing = max(work.k / 40, 1.15 * share * work.in_f64(fast_f64)) if share else 0
        return work.by_moduli(count) + redoing

    best = min(ozaki.COUNTS, key=time)
    return Choice(best, share_left_to_f64(work, best, demand) > 0) if time(best) < work.in_f64(fast_f64) else None


def share_left_to_f64(work: Work, count: int, demand: Sequence[int]) -> float:
    return min(demand[count - ozaki.COUNTS[0]] * ozaki.BLOCK**2 / work.multiplications, 1.0)


def suits_cublas(product: Product) -> bool:
    """Tells whether cuBLAS and its separate epilogue beat our f64 tiles. cuBLAS is slow on odd real sizes."""
    (rows, columns, k), working = product.extents, product.working
    products, odd = product.out.size * k * working.parts**2, (rows | columns | k) % 2
    if not working.is_wide or product.a.form == "triangular" or (odd and not working.is_complex):
        return False
    if product.a.form != "general":  # with more columns, writing it out for GEMM is faster
        return products >= 1 << 32 and 64 < columns <= rows // 2
    if product.upper == "product":
        return products >= 3 << 29 and k >= (2048 if product.beta else 512)
    if product.is_rank_update and product.out.shape[0] == 1:
        return LEAST_RANK_UPDATE <= rows <= 2 * k and (working.is_complex or rows < 6144)
    return working.is_complex and products >= 1 << 37
