"""Products and solves one column of `a` at a time, each step a fused kernel over the whole batch.

They need nothing of a device but `run`, never touch the other triangle, and divide by the diagonal.
"""

from functools import cache

from tilecli.backend.protocol import Device
from tilecli.matrix import elements
from tilecli.matrix.elements import Function, conjugated, scalar_parts, scaled, widened
from tilecli.matrix.problems import ALL, Factor, Product, Solve
from tilecli.views import View
from tilecli_kernels import arithmetic
from tilecli_kernels.arithmetic import Number
from tilecli_kernels.ir import Type, Value


@cache
def _adding_product(precision: Type, conjugate_a: bool, conjugate_b: bool) -> Function:
    def added(total: Number, a: Number, b: Number, *alpha: Value) -> list[Number]:
        a, b = conjugated(widened(a, precision), conjugate_a), conjugated(widened(b, precision), conjugate_b)
        return [arithmetic.fma(a, scaled(b, alpha), total)]

    return added


@cache
def _dividing(precision: Type, conjugate: bool) -> Function:
    return lambda x, pivot: [arithmetic.div(x, conjugated(widened(pivot, precision), conjugate))]


def _add_column(device: Device, a: Factor, b: Factor, out: View, k: int, skip: int, alpha: complex) -> None:
    """out += alpha a[:, k] b[k, :], from `skip` places along a triangular column."""
    rows = ALL if a.form == "general" else slice(k + skip, None) if a.lower else slice(0, k + 1 - skip)
    target, at = out[rows, ALL], slice(k, k + 1)
    inputs = [target, a.view[rows, at].broadcast(target.shape), b.view[at, ALL].broadcast(target.shape)]
    precision = elements.precision_of(out.dtype)
    function = _adding_product(precision, a.conjugated, b.conjugated)
    elements.apply(device, function, inputs, target, scalar_parts(alpha), precision)


def multiply(device: Device, product: Product) -> None:
    """Computes a bare product whose `a` is general or triangular."""
    a, b, out = product.a, product.b, product.out
    if a.diagonal == "unit":
        elements.copy(device, b.view, out, product.alpha, conjugate=b.conjugated)
    elif product.beta == 0:
        elements.clear(device, out)
    for k in range(product.extents[2]):
        _add_column(device, a, b, out, k, int(a.diagonal != "non-unit"), product.alpha)


def solve(device: Device, problem: Solve) -> None:
    """Solves a triangular system in place, with alpha 1."""
    a, x = problem.a, problem.x
    order = a.view.shape[-1]
    divide = _dividing(elements.precision_of(x.dtype), a.conjugated)
    for k in range(order) if a.lower else reversed(range(order)):
        at = slice(k, k + 1)
        if a.diagonal == "non-unit":
            row = x[at, ALL]
            elements.apply(device, divide, [row, a.view[at, at].broadcast(row.shape)], row)
        _add_column(device, a, Factor(x), x, k, 1, -1)
