"""Makes long sums in parts where BLAS would not.

Its routines for vectors and for small matrices add term after term. If the terms are alike, as in a product with ones,
the error then grows with K rather than with its root.
"""

import math

from tilecli.matrix.problems import Product, runs_by_rows

# The longest sums that stay within the bound: in symv, in one running total, and spread over a dot product's lanes.
_SYMMETRIC_K, _SERIAL_K, _DOT_K = 256, 1024, 1 << 16
# Up to this many multiplications, OpenBLAS may use its kernels for small matrices.
_UNBLOCKED = 100**3


def are_too_long(product: Product) -> bool:
    """Tells whether BLAS would make this bare product's sums too long."""
    (m, n, k), a, b = product.extents, product.a.view, product.b.view
    if product.a.form != "general":
        return product.a.form != "triangular" and n == 1 and k > _SYMMETRIC_K
    if min(m, n) == 1:
        return k > (_DOT_K if runs_by_rows(a if n == 1 else b.transposed) else _SERIAL_K)
    return k > _SERIAL_K and m * n * k <= _UNBLOCKED and not product.is_rank_update


def part_length(k: int) -> int:
    """Returns a length at which the parts' own errors stay within half of the bound for the whole."""
    return max(8 * math.isqrt(k) // 64 * 64, _SYMMETRIC_K)
