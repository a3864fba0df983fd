"""Makes the C library and NumPy, wherever it is first imported, keep to the process's limits."""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from tilecli import host
from tilecli.system import limits

_M_ARENA_MAX = -8
_NUMPY_CODE_BYTES = 44 << 20


class _NumpyLoader(SourceFileLoader):
    """An import hook that lets `loading_blas` surround NumPy's import. Importing NumPy early would slow every job."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "numpy" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        from tilecli.system.blas_threads import loading_blas

        with loading_blas("NumPy", _NUMPY_CODE_BYTES):
            super().exec_module(module)


@cache
def obey_limits() -> None:
    """Takes effect on the threads and libraries that start after it. It changes nothing in a process without limits."""
    is_tight = bool(host.ulimits())
    if is_tight and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)  # glibc would reserve 64 MiB for each thread's own heap
    if is_tight or limits.most_threads() < limits.visible_cores() or os.environ.get("TILECLI_THREADS"):
        sys.meta_path.insert(0, _NumpyLoader)
