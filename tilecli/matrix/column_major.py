"""Says a problem in the terms of a column-major BLAS, which reads a C-order matrix as its transpose."""

from typing import NamedTuple

from tilecli.backend.protocol import Device
from tilecli.matrix import elements
from tilecli.matrix.problems import Factor, Product
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

PREFIXES = {dtypes.F32: "s", dtypes.F64: "d", dtypes.C64: "c", dtypes.C128: "z"}


class Stored(NamedTuple):
    """This gives a factor as op(S), for a column-major S. `lower` is S's triangle."""

    view: View
    trans: str
    leading: int
    lower: bool


def leading_dimension(view: View) -> int | None:
    """Returns the step from one column to the next, or None unless the view is column-major."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    leading = across if columns > 1 else rows
    return leading if (down == 1 or rows == 1) and rows <= leading < 1 << 31 and view.strides[0] >= 0 else None


def as_it_lies(factor: Factor) -> Stored | None:
    """Describes a factor to BLAS, or returns None if that needs a copy."""
    if not factor.conjugated and (leading := leading_dimension(factor.view)):
        return Stored(factor.view, "N", leading, factor.lower)
    if leading := leading_dimension(factor.view.transposed):
        return Stored(factor.view, "C" if factor.conjugated else "T", leading, not factor.lower)
    return None


def stored(device: Device, factor: Factor, dtype: DType) -> Stored:
    """Describes a factor to BLAS in this type, and copies only what BLAS cannot read where it lies."""
    view = factor.view
    aligned = view.memory.address % (dtype.part_bits // 8) == 0
    found = as_it_lies(factor) if view.dtype == dtype and aligned and not view.swapped else None
    found = found or as_it_lies(elements.converted(device, factor, dtype))
    assert found, "a fresh copy is dense"
    return found


def oriented(product: Product) -> tuple[Factor, Factor, Stored] | None:
    """Returns the factors and the result, exchanged and transposed if that makes the result column-major."""
    out = as_it_lies(Factor(product.out))
    if out is None:
        return None
    return (product.a, product.b, out) if out.trans == "N" else (product.b.transposed, product.a.transposed, out)


def rank_update(device: Device, product: Product) -> tuple[str, Stored, Stored] | None:
    """Returns "syrk" or "herk" with its matrix and its result, if one of them computes this bare product."""
    found = oriented(product) if product.is_rank_update else None
    if found is None:
        return None
    a, b, out = found
    matrix = stored(device, a, product.working)
    name = "syrk" if a.conjugated == b.conjugated else "herk"
    refused = matrix.trans == "C" if name == "syrk" else matrix.trans == "T" or product.alpha.imag
    return None if refused else (name, matrix, out)


def symmetric_product(device: Device, product: Product) -> tuple[str, Stored, Stored, Stored] | None:
    """Returns "symm" or "hemm" with its square factor, its other one and its result, if one computes this product.

    The square factor is on the left if out is not transposed.
    """
    found = oriented(product)
    if found is None:
        return None
    first, second, out = found
    factors, hermitian = (first, second) if out.trans == "N" else (second, first), product.a.form == "hermitian"
    a, b = (stored(device, factor, product.working) for factor in factors)
    refused = b.trans != "N" or a.trans == ("T" if hermitian else "C")
    return None if refused else ("hemm" if hermitian else "symm", a, b, out)
