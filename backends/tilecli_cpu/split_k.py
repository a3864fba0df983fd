"""Makes long sums in parts where BLAS would not.

Its routines for vectors and for small matrices add term after term. If the terms are alike, as in a product with ones,
the error then grows with K rather than with its root.
"""

import math
from collections.abc import Callable, Iterator

from tilecli.backend.protocol import Device
from tilecli.matrix import elements
from tilecli.matrix.problems import ALL, Product, runs_by_rows
from tilecli.views import View
from tilecli_kernels import arithmetic
from tilecli_kernels.arithmetic import Number

# The longest sums that stay within the bound: in symv, in one running total, and spread over a dot product's lanes.
_SYMMETRIC_K, _SERIAL_K, _DOT_K = 256, 1024, 1 << 16
# Up to this many multiplications, OpenBLAS may use its kernels for small matrices.
_UNBLOCKED = 100**3


def is_needed(product: Product) -> bool:
    """Tells whether BLAS would make this bare product's sums too long."""
    (m, n, k), a, b = product.extents, product.a.view, product.b.view
    if product.a.form != "general":
        return product.a.form != "triangular" and n == 1 and k > _SYMMETRIC_K
    if min(m, n) == 1:
        return k > (_DOT_K if runs_by_rows(a if n == 1 else b.transposed) else _SERIAL_K)
    return k > _SERIAL_K and m * n * k <= _UNBLOCKED and not product.is_rank_update


def multiply(device: Device, product: Product, compute: Callable[[Product], object]) -> None:
    """Has `compute` make a bare product for each part of K, and adds those up in pairs."""
    k, out = product.extents[2], product.out
    length = max(8 * math.isqrt(k) // 64 * 64, _SYMMETRIC_K)
    count = -(-k // length)
    sums = device.empty(product.working, (count, *out.shape))
    for part in _parts(product._replace(beta=0, c=None, upper="product"), length, sums):
        compute(part)
    while count > 2:
        half = count // 2
        first, second = (_terms(sums, start, half) for start in (0, count - half))
        elements.apply(device, _total, [first, second], first)
        count -= half
    elements.apply(device, _total, [_term(sums, 0), _term(sums, 1), *[out] * (product.beta != 0)], out)


def _parts(product: Product, length: int, sums: View) -> Iterator[Product]:
    (m, _, k), (a, b, out) = product.extents, product.views
    together = k // length if product.a.form == "general" and out.shape[0] == 1 else 0
    if together:  # the whole parts make one batch
        lefts = a.laid_out((together, m, length), (length * a.strides[2], *a.strides[1:]))
        rights = b.laid_out((together, length, b.shape[2]), (length * b.strides[1], *b.strides[1:]))
        yield product.over(
            lefts, rights, sums.laid_out((together, *out.shape[1:]), sums.strides[:1] + sums.strides[2:])
        )
    for start in range(together * length, k, length):
        depth, whole = slice(start, min(start + length, k)), product._replace(out=_term(sums, start // length))
        blocks = [slice(0, m)] if product.a.form == "general" else [slice(0, start), depth, slice(depth.stop, m)]
        yield from (whole.part(rows, ALL, depth) for rows in blocks if rows.start < rows.stop)


def _terms(sums: View, start: int, count: int) -> View:
    return sums.laid_out((count, *sums.shape[1:]), sums.strides, start * sums.strides[0])


def _term(sums: View, index: int) -> View:
    return sums.laid_out(sums.shape[1:], sums.strides[1:], index * sums.strides[0])


def _total(first: Number, second: Number, *before: Number) -> list[Number]:
    total = arithmetic.add(first, second)
    return [arithmetic.add(before[0], total) if before else total]
