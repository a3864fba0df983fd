"""Calls the two copies of BLAS: SciPy's through its C pointers, so that blocks need no copy, and NumPy's `matmul`."""

import ctypes
import importlib.util
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from importlib.machinery import PathFinder

from tilecli.backend import tape
from tilecli.errors import DeviceError
from tilecli.host import HostBuffer, numpy_maker
from tilecli.matrix import column_major, late_binding
from tilecli.matrix.column_major import Stored
from tilecli.system import blas_threads, clock, forks, limits
from tilecli.system.threads import core_count
from tilecli.views import View
from tilecli_kernels.dtypes import DType

# No routine of BLAS uses threads for a call with up to this many multiplications.
_SERIAL_PRODUCTS = 1 << 10
# Setting the thread count and restoring it takes as long as a call with this many.
_CAPPED_PRODUCTS = 1 << 18

_TABLE = "scipy.linalg.cython_blas"
_CODE_BYTES = 28 << 20
_loading = threading.Lock()


@cache
def scipy_functions() -> Mapping[str, object]:
    """Loads SciPy's table of BLAS functions. Importing the package around it would take three times as long."""
    with clock.stage("startup"), forks.postponed, _loading:
        module = sys.modules.get(_TABLE)
        if module is None:
            package = importlib.util.find_spec("scipy.linalg")
            spec = package and PathFinder.find_spec(_TABLE, package.submodule_search_locations)
            if spec is None or spec.loader is None:
                raise DeviceError("SciPy's BLAS was not found", "reinstall scipy")
            with blas_threads.loading_blas("SciPy's BLAS", _CODE_BYTES):
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            sys.modules.pop(_TABLE, None)  # so that a later import binds it to its package
    capsules: Mapping[str, object] = module.__pyx_capi__
    return capsules


def _guarded(function: Callable[..., object], products: int) -> Callable[..., object]:
    """Makes a call of BLAS keep to the process's limits, even if the program had loaded the library itself."""
    blas_threads.reserve_buffers()
    if products <= _SERIAL_PRODUCTS:
        return function
    count = core_count()
    is_capped = products > _CAPPED_PRODUCTS and count < limits.visible_cores()

    def guarded(*arguments: object) -> None:
        with forks.postponed, blas_threads.limited_blas(count) if is_capped else nullcontext():
            function(*arguments)

    return guarded


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = ctypes.py_object(scipy_functions()[name])
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None)(pointer(capsule, signature(capsule)))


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
    routine = _guarded(_routine(column_major.PREFIXES[dtype] + name), rows * columns * max(first.shape[1:]))
    late_binding.call(routine, passed, batch)


def numpy_product(a: View, b: View, out: View) -> None:
    """Multiplies a whole batch without returning to Python."""
    with clock.stage("startup"):
        import numpy as np

    left, right, result = map(numpy_maker, (a, b, out))
    matmul = _guarded(np.matmul, a.shape[-2] * a.shape[-1] * b.shape[-1])

    @np.errstate(all="ignore")
    def start(a: HostBuffer, b: HostBuffer, out: HostBuffer) -> None:
        matmul(left(a), right(b), result(out))

    tape.perform(start, a.memory, b.memory, out.memory)
