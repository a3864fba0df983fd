"""Whether a product repays a route with passes of its own. The figures were measured on an H100 and an H200."""

import math

from tilecli.matrix.problems import Product
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix.residues import DEEPEST, plane_count

LEAST_RANK_UPDATE = 768
# A shorter sum of f32 is more accurate than the halves that a split leaves.
LEAST_SPLIT_DEPTH = 256
# Shorter sums do not repay the passes of residues, nor smaller triangles their extra launches.
LEAST_RESIDUE_DEPTH, LEAST_RESIDUE_ORDER = 1024, 2304


def repays_split(product: Product, processors: int) -> bool:
    (rows, columns, depth), batch, parts = product.extents, product.out.shape[0], product.working.parts
    if depth < LEAST_SPLIT_DEPTH:
        return False
    share = 0.55 if product.a.form == "triangular" or product.upper != "product" else 1.0
    waves = max(math.ceil(batch * -(-rows // 128) * -(-columns * parts // 128) * share / processors), 0.6)
    # Microseconds: launches, two passes over the factors, and waves of tiles; against the f64 tensor cores.
    split = 100 + batch * (rows + columns * parts) * depth * parts / 170e3 + waves * (4 + depth * parts / 64)
    return split < product.out.size * depth * parts**2 * share / 25e6


def repays_residues(product: Product, extra: float = 0) -> bool:
    """For each matrix of the batch, with `extra` microseconds to make up for."""
    (rows, columns, depth), working, triangular = product.extents, product.working, product.a.form == "triangular"
    if not (LEAST_RESIDUE_ORDER if triangular else LEAST_RESIDUE_DEPTH) <= depth <= DEEPEST:
        return False
    planes, share = plane_count(working), 0.5 if triangular or product.upper != "product" else 1
    tiled = share * rounded_up(rows + (share < 1) * 256, 256) * rounded_up(columns, 256)
    lines = rows / (1 + triangular) + columns * (not product.is_rank_update)
    moved = lines * depth + tiled * (1 + 1.5 * triangular)
    # Microseconds: launches and waits, the passes over factors and results, and the products; against f64's.
    cost = 50 + moved * (planes + 2 * working.size) / 3e6 + (planes + triangular) * tiled * (depth + 150) / 8.7e8
    return cost + extra < share * rows * columns * depth * working.parts**2 / 28e6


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
