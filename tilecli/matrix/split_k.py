"""Makes a product as a sum of products over parts of K, which are added up in pairs."""

from collections.abc import Iterator

from tilecli.backend.protocol import Device
from tilecli.matrix import elements
from tilecli.matrix.problems import ALL, Product
from tilecli.views import View
from tilecli_kernels import arithmetic
from tilecli_kernels.arithmetic import Number


def room_for_sums(device: Device, product: Product, length: int) -> View:
    """Allocates a result for each part of this length, along a new first axis."""
    return device.empty(product.working, (-(-product.extents[2] // length), *product.out.shape))


def parts(product: Product, length: int, sums: View) -> Iterator[Product]:
    """Yields the products that set each of the sums to its share of alpha a b. `a` must not be triangular."""
    product = product._replace(beta=0, c=None, saturate=False)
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


def add_up(device: Device, sums: View, out: View, *, adding: bool = False) -> None:
    """Sets `out` to the total of two or more sums, or adds that to it. The sums are overwritten."""
    count = sums.shape[0]
    while count > 2:
        half = count // 2
        first, second = (_terms(sums, start, half) for start in (0, count - half))
        elements.apply(device, _total, [first, second], first)
        count -= half
    elements.apply(device, _total, [_term(sums, 0), _term(sums, 1), *[out] * adding], out)


def _terms(sums: View, start: int, count: int) -> View:
    return sums.laid_out((count, *sums.shape[1:]), sums.strides, start * sums.strides[0])


def _term(sums: View, index: int) -> View:
    return sums.laid_out(sums.shape[1:], sums.strides[1:], index * sums.strides[0])


def _total(first: Number, second: Number, *before: Number) -> list[Number]:
    total = arithmetic.add(first, second)
    return [arithmetic.add(before[0], total) if before else total]
