"""Whether a product repays a route with passes of its own. The figures were measured on an H100 and an H200."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilecli.matrix.problems import Product
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix.hopper import ozaki, split_f32

LEAST_RANK_UPDATE = 768
# A shorter sum of f32 is more accurate than two f16 slices.
LEAST_SPLIT_DEPTH = 256
# Shorter sums do not repay the passes of residues.
LEAST_RESIDUE_DEPTH = 1024
# Multiplications each microsecond, by whether the GPU has fast f64.
_F64_RATE = {True: 30e6, False: 0.5e6}


def repays_split(product: Product, processors: int) -> bool:
    (rows, columns, depth), batch, parts = product.extents, product.out.shape[0], product.working.parts
    if not LEAST_SPLIT_DEPTH <= depth <= split_f32.LONGEST_SUM // parts:
        return False
    share = 0.55 if product.a.form == "triangular" or product.upper != "product" else 1.0
    waves = max(math.ceil(batch * -(-rows // 128) * -(-columns * parts // 128) * share / processors), 0.6)
    # Microseconds: launches, two passes over the factors, and waves of tiles; against the f64 tensor cores.
    split = 100 + batch * (rows + columns * parts) * depth * parts / 170e3 + waves * (4 + depth * parts / 64)
    return split < product.out.size * depth * parts**2 * share / 25e6


class Work(NamedTuple):
    """What the time of one matrix's product by residues depends on."""

    working: DType
    depth: int
    # The elements of the factors that are read, and of the result, in whole tiles, and its multiplications.
    factors: float
    results: float
    multiplications: float

    @classmethod
    def of(cls, product: Product) -> "Work":
        (rows, columns, depth), triangular = product.extents, product.a.form == "triangular"
        halved = triangular or product.upper != "product"
        tiled = rounded_up(rows + halved * 256, 256) * rounded_up(columns, 256) / (1 + halved)
        lines = rows / (1 + triangular) + columns * (not product.is_rank_update)
        results = tiled * (1 + triangular)
        return cls(
            product.working,
            depth // (1 + triangular),
            lines * depth,
            results,
            product.multiplications / product.out.shape[0],
        )

    def in_f64(self, fast_f64: bool) -> float:
        """Microseconds, as are the other times. A pass over the result follows cuBLAS."""
        arithmetic = self.multiplications * self.working.parts**2 / _F64_RATE[fast_f64]
        return arithmetic + 2 * self.results * self.working.size / 2.3e6

    def by_planes(self, planes: int) -> float:
        """The time to write so many planes of the factors, multiply them, and make results of them."""
        moved = (self.factors + self.results) * (planes + self.working.size)
        return 30 + moved / 2.3e6 + planes * self.results * (self.depth + 150) / 8.2e8

    def to_measure(self) -> float:
        return 50 + self.factors * self.working.size / 2.3e6

    def to_estimate(self) -> float:
        """The time to find what each block needs, where some lines are uneven."""
        return 30 + self.factors * self.working.size / 2.3e6 + self.results * (self.depth + 150) / 8.2e8

    def by_moduli(self, count: int) -> float:
        return self.by_planes(ozaki.plane_count(self.working, count))


def repays_residues(product: Product, fast_f64: bool, extra: float = 0) -> bool:
    """Whether they do on even data, with `extra` microseconds to make up for. A triangle's rows are never even."""
    if not LEAST_RESIDUE_DEPTH <= product.extents[2] <= ozaki.LONGEST_SUM:
        return False
    work = Work.of(product)
    least = work.to_measure() + work.by_moduli(ozaki.COUNTS[0]) + extra
    return least < 0.95 * work.in_f64(fast_f64) and (product.a.form != "triangular" or repays_estimate(work, fast_f64))


def repays_estimate(work: Work, fast_f64: bool) -> bool:
    """Whether uneven data, which mostly need up to three more moduli, would gain enough to risk an estimate in vain."""
    return work.to_estimate() + work.by_moduli(ozaki.COUNTS[3]) < work.in_f64(fast_f64)


class Choice(NamedTuple):
    """A count of moduli, and whether some blocks need more."""

    moduli: int
    leaves_blocks: bool


def best_moduli(work: Work, fast_f64: bool, demand: Sequence[int]) -> Choice | None:
    """The quickest choice, or None if f64 alone is quicker. `demand` is that of ozaki.cu's `Control`."""

    def time(count: int) -> float:
        share = share_left_to_f64(work, count, demand)
        # Even one block takes a multiprocessor its whole sum, and many go in smaller tiles than f64 would choose.
        redoing = max(work.depth / 40, 1.15 * share * work.in_f64(fast_f64)) if share else 0
        return work.by_moduli(count) + redoing

    best = min(ozaki.COUNTS, key=time)
    return Choice(best, share_left_to_f64(work, best, demand) > 0) if time(best) < work.in_f64(fast_f64) else None


def share_left_to_f64(work: Work, count: int, demand: Sequence[int]) -> float:
    return min(demand[count - ozaki.COUNTS[0]] * ozaki.BLOCK**2 / work.multiplications, 1.0)


def suits_cublas(product: Product) -> bool:
    """Whether it is faster than our f64 tiles, even with the pass that must follow. It is slow on odd real sizes."""
    (rows, columns, depth), working = product.extents, product.working
    products, odd = product.out.size * depth * working.parts**2, (rows | columns | depth) % 2
    if not working.is_wide or product.a.form == "triangular" or (odd and not working.is_complex):
        return False
    if product.a.form != "general":  # with more columns, writing it out for GEMM is faster
        return products >= 1 << 32 and 64 < columns <= rows // 2
    if product.upper == "product":
        return products >= 3 << 29 and depth >= (2048 if product.beta else 512)
    if product.is_rank_update and product.out.shape[0] == 1:
        return LEAST_RANK_UPDATE <= rows <= 2 * depth and (working.is_complex or rows < 6144)
    return working.is_complex and products >= 1 << 37
