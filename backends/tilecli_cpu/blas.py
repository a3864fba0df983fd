"""The matrix engine of the CPU, which picks the BLAS routine for each block."""

import math
from contextlib import AbstractContextManager

from tilecli.matrix import blocks, column_major, elements, split_k
from tilecli.matrix.column_major import Stored
from tilecli.matrix.problems import Factor, Product, Solve, diagonal_of, is_same
from tilecli.system.blas_threads import serial_blas
from tilecli.views import View
from tilecli_cpu import compiled, libraries, long_sums
from tilecli_cpu.lapack import LapackEngine
from tilecli_kernels import ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Value

# Up to this K, and this many multiplications a matrix, one kernel over the whole batch beats a call for each matrix.
_SWEPT_K = 8
_SWEPT_PRODUCTS = 512
# Up to this many multiplications a matrix, a call from Python takes longer than the arithmetic.
_MATMUL_PRODUCTS = 1 << 18
# A triangle of the result up to this order is computed as a square.
_SQUARED_ORDER = 128
# trmv and trsv add the columns of a column-major matrix in turn, which is accurate enough up to this order.
_COLUMNS_ADDED = 2048


def _uplo(matrix: Stored) -> str:
    return "L" if matrix.lower else "U"


def _placed(out: Stored) -> tuple[str, int, int]:
    """Returns the side of the square factor and the result's extents, as column-major BLAS sees them."""
    rows, columns = out.view.shape[1:]
    return ("L", rows, columns) if out.trans == "N" else ("R", columns, rows)


def _as_vector(column: Stored) -> Stored:
    """A routine for vectors takes the step between elements where one for matrices takes the leading dimension."""
    return column._replace(leading=1)


def _is_extreme(pivot: Number, least: Value) -> list[Value]:
    size = ir.at_least(abs(parts(pivot)[0]), abs(parts(pivot)[-1])).to(least.type)
    return [~((size >= least) & (size * least <= 1.0))]


def _is_tiny(extents: tuple[int, int, int]) -> bool:
    return extents[2] <= _SWEPT_K and extents[0] * extents[1] * extents[2] <= _SWEPT_PRODUCTS


def _is_many_and_small(product: Product) -> bool:
    rows, columns, k = product.extents
    sets = product.is_bare and product.beta == 0
    return sets and product.out.shape[0] >= 64 and k > 4 and rows * columns * k <= _MATMUL_PRODUCTS


def _is_plain(product: Product) -> bool:
    """Tells whether `@` computes this product. It then stays in NumPy's copy of BLAS, whose threads the caller's own
    products leave spinning: beside them, SciPy's copy took up to 30 times as long.
    """
    whole = product.upper == "product" or (product.is_rank_update and product.extents[0] <= _SQUARED_ORDER)
    sets = product.is_bare and product.beta == 0 and product.alpha == 1
    usable = product.a.form == "general" and not (product.a.conjugated or product.b.conjugated)
    return whole and sets and usable and not _is_tiny(product.extents) and bool(column_major.oriented(product))


class BlasEngine(LapackEngine):
    """When `careful`, it uses only GEMM, as BLAS's triangular routines multiply by zeros and by reciprocals."""

    route = "BLAS"

    def side_by_side(self, extents: tuple[int, int, int]) -> AbstractContextManager[None]:
        if math.prod(extents) <= _MATMUL_PRODUCTS:  # BLAS keeps these on one thread anyway
            return super().side_by_side(extents)
        libraries.scipy_blas()
        return serial_blas()

    def factor_type(self, product: Product) -> DType | None:
        return None if _is_tiny(product.extents) else product.working

    def take_product(self, product: Product) -> bool:
        if compiled.multiply(self.device, product):
            self.note("register tiles", product)
            return True
        if not long_sums.are_too_long(product):
            return self._by_library(product)
        if product.is_bare:
            self._in_parts(product)
        return product.is_bare

    def _in_parts(self, product: Product) -> None:
        length = long_sums.part_length(product.extents[2])
        sums = split_k.room_for_sums(self.device, product, length)
        # Only SciPy's BLAS has symv. If NumPy's took the other blocks, each would wait out the other's idle threads.
        route = self._by_library if product.a.form == "general" else self._by_scipy
        for part in split_k.parts(product._replace(upper="product"), length, sums):
            if not route(part):
                blocks.multiply(self, part)
        split_k.add_up(self.device, sums, product.out, adding=product.beta != 0)

    def _by_library(self, product: Product) -> bool:
        # For operands from files, NumPy's import is repaid only by its routines for vectors.
        if (_is_plain(product) and (self.resident or min(product.extents[:2]) == 1)) or (
            _is_many_and_small(product) and not (self.careful and product.a.form == "triangular")
        ):
            self._matmul(product)
            return True
        return self._by_scipy(product)

    def _by_scipy(self, product: Product) -> bool:
        found = column_major.oriented(product) if product.is_bare and not _is_tiny(product.extents) else None
        if found is None:
            return False
        first, second, out = found
        a = first if out.trans == "N" else second
        if a.form == "triangular":
            taken = not self.careful and self._trmm(product, a, out)
        elif a.form != "general":
            taken = self._symm(product)
        else:
            taken = self._syrk(product) or self._gemm(product, first, second, out)
        self.unchecked |= taken
        return taken

    def _matmul(self, product: Product) -> None:
        """Multiplies through NumPy, after making each factor a plain matrix of the working type."""

        def dense(factor: Factor) -> View:
            if factor.form != "general":
                return elements.filled(self.device, factor, product.working).view
            if factor.conjugated:
                return elements.converted(self.device, factor, product.working).view
            return column_major.stored(self.device, factor, product.working).view

        a = dense(product.a)
        b = a.transposed if product.is_rank_update and _is_plain(product) else dense(product.b)
        libraries.numpy_product(a, b, product.out)
        if product.alpha != 1:
            elements.copy(self.device, product.out, product.out, product.alpha)
        self.unchecked = True

    def _gemm(self, product: Product, first: Factor, second: Factor, out: Stored) -> bool:
        if product.upper == "unused" and product.extents[0] > _SQUARED_ORDER:
            return False
        a, b = (column_major.stored(self.device, factor, product.working) for factor in (first, second))
        alpha, beta = complex(product.alpha), complex(product.beta)
        libraries.call(
            "gemm", product.working, a.trans, b.trans, *_placed(out)[1:], product.extents[2], alpha, a, b, beta, out
        )
        return True

    def _syrk(self, product: Product) -> bool:
        found = column_major.rank_update(self.device, product)
        if found:
            (name, a, out), alpha, beta = found, complex(product.alpha), complex(product.beta)
            libraries.call(name, product.working, _uplo(out), a.trans, *product.extents[1:], alpha, a, beta, out)
        return found is not None

    def _symm(self, product: Product) -> bool:
        if found := column_major.symmetric_product(self.device, product):
            name, a, b, out = found
            (side, *extents), alpha, beta = _placed(out), complex(product.alpha), complex(product.beta)
            if side == "L" and extents[1] == 1 and (name == "hemm" or not product.working.is_complex):
                x, y = _as_vector(b), _as_vector(out)
                libraries.call(f"{name[:3]}v", product.working, _uplo(a), extents[0], alpha, a, x, beta, y)
            else:
                libraries.call(name, product.working, side, _uplo(a), *extents, alpha, a, b, beta, out)
        return found is not None

    def _trmm(self, product: Product, a: Factor, out: Stored) -> bool:
        b, total, order = product.b.view, product.out, product.extents[0]
        if a.diagonal == "zero":
            # Without its diagonal it is a triangle of one row fewer, moved by one.
            early, late = slice(0, order - 1), slice(1, order)
            rows, inner = (late, early) if product.a.lower else (early, late)
            elements.clear(self.device, total[slice(0, 1) if product.a.lower else slice(order - 1, order), :])
            smaller = product.a._replace(view=product.a.view[rows, inner], diagonal="non-unit")
            a, b, total = smaller if out.trans == "N" else smaller.transposed, b[inner, :], total[rows, :]
        if total.size:
            self._in_place("trmm", a, b, out._replace(view=total), product.alpha)
        return True

    def take_solve(self, problem: Solve) -> bool:
        a, b, x, working, alpha, _ = problem
        if compiled.solve(self.device, problem):
            if a.diagonal == "non-unit":
                elements.detect(self.device, elements.is_zero, [diagonal_of(a.view)], self.alarm.arm())
            self.note("register tiles", problem)
            return True
        found = column_major.oriented(Product(a, Factor(b), x, working))
        if self.careful or found is None or _is_tiny(problem.extents):
            return False
        if a.diagonal == "non-unit":
            least = 2.0 ** (4 - working.bias)
            flag = self.alarm.arm()
            elements.detect(
                self.device, _is_extreme, [diagonal_of(a.view)], flag, [least], elements.precision_of(working)
            )
            if any(self.device.read_flags(flag)):
                return True  # the status flag stays set, so the solve is done again with `careful`
        out = found[2]
        self._in_place("trsm", a if out.trans == "N" else a.transposed, b, out, alpha)
        self.unchecked = True
        return True

    def _in_place(self, name: str, triangle: Factor, b: View, out: Stored, alpha: complex) -> None:
        (side, *extents), dtype = _placed(out), out.view.dtype
        a, unit = column_major.stored(self.device, triangle, dtype), "U" if triangle.diagonal == "unit" else "N"
        is_vector = side == "L" and extents[1] == 1 and (a.trans != "N" or extents[0] <= _COLUMNS_ADDED)
        if (is_vector and alpha != 1) or not is_same(b, out.view):
            elements.copy(self.device, b, out.view, alpha if is_vector else 1)
        if is_vector:  # trmv and trsv pack nothing
            libraries.call(f"{name[:3]}v", dtype, _uplo(a), a.trans, unit, extents[0], a, _as_vector(out))
        else:
            libraries.call(name, dtype, side, _uplo(a), a.trans, unit, *extents, complex(alpha), a, out)
