"""Calls the two copies of BLAS: SciPy's through its C symbols, so that blocks need no copy, and NumPy's `matmul`."""

import ctypes
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib.machinery import PathFinder

from tilecli.backend import tape
from tilecli.errors import DeviceError
from tilecli.host import HostBuffer, numpy_maker
from tilecli.matrix import column_major, late_binding
from tilecli.matrix.column_major import Stored
from tilecli.system import blas_threads, clock, forks
from tilecli.views import View
from tilecli_kernels.dtypes import DType

_CODE_BYTES = 28 << 20
_loading = threading.Lock()


@cache
def scipy_blas() -> ctypes.CDLL:
    """Opens SciPy's BLAS as a C library. Importing it would load NumPy too, which takes longer than a small solve."""
    with clock.stage("startup"), forks.postponed, _loading:
        package = importlib.util.find_spec("scipy")
        folders = [os.path.join(folder, "linalg") for folder in (package and package.submodule_search_locations) or []]
        module = PathFinder.find_spec("scipy.linalg.cython_blas", folders)
        if module is None:
            raise DeviceError("SciPy's BLAS was not found", "reinstall scipy")
        # A symbol is looked up in the libraries that the module links to as well.
        with nullcontext() if module.name in sys.modules else blas_threads.loading_blas("SciPy's BLAS", _CODE_BYTES):
            return ctypes.CDLL(module.origin)


@cache
def _routine(name: str) -> Callable[..., None]:
    """Finds a routine with 32-bit integers by its Fortran name, to which SciPy's wheels add a prefix."""
    library = scipy_blas()
    for symbol in (f"scipy_{name}_", f"{name}$NEWLAPACK", f"{name}_"):
        if hasattr(library, symbol):
            return ctypes.CFUNCTYPE(None)((symbol, library))
    raise DeviceError(f"SciPy's BLAS has no {name}", "install scipy from PyPI or conda-forge")


def call(name: str, dtype: DType, *arguments: str | int | complex | Stored) -> None:
    """Calls a routine for each matrix of the batch. A matrix stands for its address and its leading dimension."""
    passed: list[object] = []
    for argument in arguments:
        if isinstance(argument, Stored):
            passed += [argument.view, ctypes.byref(ctypes.c_int(argument.leading))]
        elif isinstance(argument, str):
            passed.append(argument.encode())
        elif isinstance(argument, int):
            passed.append(ctypes.byref(ctypes.c_int(argument)))
        else:
            passed.append(late_binding.scalar(argument, dtype))
    first, *_, out = (argument.view for argument in arguments if isinstance(argument, Stored))
    batch, rows, columns = out.shape
    routine = _routine(column_major.PREFIXES[dtype] + name)
    late_binding.call(routine, passed, batch, blas_threads.guard(rows * columns * max(first.shape[1:])))


def lapack(name: str, triangle: Stored, *options: str) -> None:
    """Calls a routine of LAPACK that overwrites a triangle, for each matrix of the batch. Its INFO is not read."""
    batch, order, _ = triangle.view.shape
    letters = [letter.encode() for letter in ("L" if triangle.lower else "U", *options)]
    rows, leading, info = (ctypes.byref(ctypes.c_int(number)) for number in (order, triangle.leading, 0))
    # Fortran passes each string's length after the other arguments.
    passed = [*letters, rows, triangle.view, leading, info, *[ctypes.c_size_t(1)] * len(letters)]
    routine = _routine(column_major.PREFIXES[triangle.view.dtype] + name)
    late_binding.call(routine, passed, batch, blas_threads.guard(order**3))


def numpy_product(a: View, b: View, out: View) -> None:
    """Multiplies a whole batch without returning to Python."""
    with clock.stage("startup"):
        import numpy as np

    left, right, result = map(numpy_maker, (a, b, out))
    guard = blas_threads.guard(a.shape[-2] * a.shape[-1] * b.shape[-1])

    @np.errstate(all="ignore")
    def start(a: HostBuffer, b: HostBuffer, out: HostBuffer) -> None:
        with guard():
            np.matmul(left(a), right(b), result(out))

    tape.perform(start, a.memory, b.memory, out.memory)
