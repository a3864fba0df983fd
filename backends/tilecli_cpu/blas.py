"""The matrix engine of the CPU: SciPy's BLAS, called through its C pointers so that blocks need no copy."""

import ctypes
import importlib.util
import math
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from importlib.machinery import PathFinder

from tilecli.backend import tape
from tilecli.errors import DeviceError
from tilecli.host import HostBuffer, numpy_maker
from tilecli.matrix import column_major, elements
from tilecli.matrix.column_major import Stored
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor, Product, Solve, diagonal_of, is_same
from tilecli.system import clock
from tilecli.system.blas_threads import serial_blas
from tilecli.views import View
from tilecli_kernels import ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Value

# Up to this many terms a sum, and this many products a matrix, a sweep over the whole batch beats a call for each.
_SWEPT_DEPTH = 8
_SWEPT_PRODUCTS = 512
# Up to this many products a matrix, a call from Python takes longer than the arithmetic.
_MATMUL_PRODUCTS = 1 << 18
# A triangle of the result up to this order is computed as a square.
_SQUARED_ORDER = 128

_TABLE = "scipy.linalg.cython_blas"
_loading = threading.Lock()


@cache
def _capsules() -> Mapping[str, object]:
    """SciPy's table of BLAS functions. Importing the package around it would take three times as long."""
    with clock.stage("startup"), _loading:
        module = sys.modules.get(_TABLE)
        if module is None:
            package = importlib.util.find_spec("scipy.linalg")
            spec = package and PathFinder.find_spec(_TABLE, package.submodule_search_locations)
            if spec is None or spec.loader is None:
                raise DeviceError("SciPy's BLAS was not found", "reinstall scipy")
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules.pop(_TABLE, None)  # so that a later import binds it to its package
    capsules: Mapping[str, object] = module.__pyx_capi__
    return capsules


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = ctypes.py_object(_capsules()[name])
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None)(pointer(capsule, signature(capsule)))


def _call(name: str, dtype: DType, *arguments: str | int | complex | Stored) -> None:
    """Once for each matrix of the batch. A matrix stands for its address and its leading dimension."""
    pair = (ctypes.c_double if dtype.is_wide else ctypes.c_float) * 2
    views = [argument.view for argument in arguments if isinstance(argument, Stored)]
    fixed: list[object] = []
    # For each matrix: its place among the arguments, its offset, and the step to the next of the batch.
    moving: list[tuple[int, int, int]] = []
    for argument in arguments:
        if isinstance(argument, Stored):
            moving.append((len(fixed), argument.view.offset * dtype.size, argument.view.strides[0] * dtype.size))
            fixed += [None, ctypes.byref(ctypes.c_int(argument.leading))]
        elif isinstance(argument, str):
            fixed.append(argument.encode())
        elif isinstance(argument, int):
            fixed.append(ctypes.byref(ctypes.c_int(argument)))
        else:
            fixed.append(pair(argument.real, argument.imag))
    routine, batch = _routine(column_major.PREFIXES[dtype] + name), views[-1].shape[0]

    def start(*buffers: HostBuffer) -> None:
        passed, pointers = fixed.copy(), []
        for (place, offset, step), buffer in zip(moving, buffers, strict=True):
            passed[place] = pointer = ctypes.c_void_p()
            pointers.append((pointer, buffer.address + offset, step))
        for index in range(batch):
            for pointer, first, step in pointers:
                pointer.value = first + index * step
            routine(*passed)

    tape.perform(start, *[view.memory for view in views])


def _numpy_product(a: View, b: View, out: View) -> None:
    with clock.stage("startup"):
        import numpy as np

    left, right, result = map(numpy_maker, (a, b, out))

    @np.errstate(all="ignore")
    def start(a: HostBuffer, b: HostBuffer, out: HostBuffer) -> None:
        np.matmul(left(a), right(b), result(out))

    tape.perform(start, a.memory, b.memory, out.memory)


def _uplo(matrix: Stored) -> str:
    return "L" if matrix.lower else "U"


def _placed(out: Stored) -> tuple[str, int, int]:
    """The side of the square factor, and the result's extents, as BLAS sees them."""
    rows, columns = out.view.shape[1:]
    return ("L", rows, columns) if out.trans == "N" else ("R", columns, rows)


def _is_extreme(pivot: Number, least: Value) -> list[Value]:
    size = ir.at_least(abs(parts(pivot)[0]), abs(parts(pivot)[-1])).to(least.type)
    return [~((size >= least) & (size * least <= 1.0))]


def _is_tiny(extents: tuple[int, int, int]) -> bool:
    return extents[2] <= _SWEPT_DEPTH and extents[0] * extents[1] * extents[2] <= _SWEPT_PRODUCTS


def _is_many_and_small(product: Product) -> bool:
    rows, columns, depth = product.extents
    sets = product.is_bare and product.beta == 0
    return sets and product.out.shape[0] >= 64 and depth > 4 and rows * columns * depth <= _MATMUL_PRODUCTS


def _is_plain(product: Product) -> bool:
    """Whether it is what `@` computes. That stays in NumPy's copy of BLAS, whose threads the caller's own products
    leave spinning: beside them, SciPy's copy took up to 30 times as long.
    """
    whole = product.upper == "product" or (product.is_rank_update and product.extents[0] <= _SQUARED_ORDER)
    sets = product.is_bare and product.beta == 0 and product.alpha == 1
    usable = product.a.form == "general" and not (product.a.conjugated or product.b.conjugated)
    return whole and sets and usable and not _is_tiny(product.extents) and bool(column_major.oriented(product))


class BlasEngine(Engine):
    """With care, only GEMM is trusted: the triangular routines multiply by zeros and by reciprocals."""

    def side_by_side(self, extents: tuple[int, int, int]) -> AbstractContextManager[None]:
        if math.prod(extents) <= _MATMUL_PRODUCTS:  # BLAS keeps these on one thread anyway
            return super().side_by_side(extents)
        _capsules()
        return serial_blas()

    def factor_type(self, product: Product) -> DType | None:
        return None if _is_tiny(product.extents) else product.working

    def take_product(self, product: Product) -> bool:
        if _is_plain(product) or (
            _is_many_and_small(product) and not (self.careful and product.a.form == "triangular")
        ):
            self._matmul(product)
            return True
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
        """NumPy goes through a batch without returning to Python."""

        def dense(factor: Factor) -> View:
            if factor.form != "general":
                return elements.filled(self.device, factor, product.working).view
            if factor.conjugated:
                return elements.converted(self.device, factor, product.working).view
            return column_major.stored(self.device, factor, product.working).view

        a = dense(product.a)
        b = a.transposed if product.is_rank_update and _is_plain(product) else dense(product.b)
        _numpy_product(a, b, product.out)
        if product.alpha != 1:
            elements.copy(self.device, product.out, product.out, product.alpha)
        self.unchecked = True

    def _gemm(self, product: Product, first: Factor, second: Factor, out: Stored) -> bool:
        if product.upper == "unused" and product.extents[0] > _SQUARED_ORDER:
            return False
        a, b = (column_major.stored(self.device, factor, product.working) for factor in (first, second))
        alpha, beta = complex(product.alpha), complex(product.beta)
        _call("gemm", product.working, a.trans, b.trans, *_placed(out)[1:], product.extents[2], alpha, a, b, beta, out)
        return True

    def _syrk(self, product: Product) -> bool:
        found = column_major.rank_update(self.device, product)
        if found:
            (name, a, out), alpha, beta = found, complex(product.alpha), complex(product.beta)
            _call(name, product.working, _uplo(out), a.trans, *product.extents[1:], alpha, a, beta, out)
        return found is not None

    def _symm(self, product: Product) -> bool:
        if found := column_major.symmetric_product(self.device, product):
            name, a, b, out = found
            (side, *extents), alpha, beta = _placed(out), complex(product.alpha), complex(product.beta)
            _call(name, product.working, side, _uplo(a), *extents, alpha, a, b, beta, out)
        return found is not None

    def _trmm(self, product: Product, a: Factor, out: Stored) -> bool:
        b, total, order = product.b.view, product.out, product.extents[0]
        if a.diagonal == "zero":
            # Without its diagonal it is a triangle of one row fewer, moved by one.
            early, late = slice(0, order - 1), slice(1, order)
            rows, depth = (late, early) if product.a.lower else (early, late)
            elements.clear(self.device, total[slice(0, 1) if product.a.lower else slice(order - 1, order), :])
            smaller = product.a._replace(view=product.a.view[rows, depth], diagonal="non-unit")
            a, b, total = smaller if out.trans == "N" else smaller.transposed, b[depth, :], total[rows, :]
        if total.size:
            self._in_place("trmm", a, b, out._replace(view=total), product.alpha)
        return True

    def take_solve(self, problem: Solve) -> bool:
        a, b, x, working, alpha, _ = problem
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
                return True  # the alarm stands, and brings the careful path
        out = found[2]
        self._in_place("trsm", a if out.trans == "N" else a.transposed, b, out, alpha)
        self.unchecked = True
        return True

    def _in_place(self, name: str, triangle: Factor, b: View, out: Stored, alpha: complex) -> None:
        if not is_same(b, out.view):
            elements.copy(self.device, b, out.view)
        a, (side, *extents) = column_major.stored(self.device, triangle, out.view.dtype), _placed(out)
        unit = "U" if triangle.diagonal == "unit" else "N"
        _call(name, out.view.dtype, side, _uplo(a), a.trans, unit, *extents, complex(alpha), a, out)
