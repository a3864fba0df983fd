"""Keeps subnormals in a thread that flushes them, as PyTorch's `set_flush_denormal` and some libraries make it do."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from tilecli.errors import DeviceError

_LEAST = math.ulp(0.0)
# glibc's FE_DFL_ENV, and more bytes than any `fenv_t` has.
_DEFAULT_ENVIRONMENT, _ENVIRONMENT_BYTES = ctypes.c_void_p(-1), 128


def _are_flushed() -> bool:
    return not _LEAST + _LEAST


@cache
def _libm() -> ctypes.CDLL:
    from ctypes.util import find_library

    return ctypes.CDLL(find_library("m"))


def preserving(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function run in the default floating-point environment, which the threads that it starts inherit."""

    def call(*operands: Any, **options: Any) -> Any:
        if not _are_flushed():
            return function(*operands, **options)
        libm, saved = _libm(), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        libm.fegetenv(saved)
        libm.fesetenv(_DEFAULT_ENVIRONMENT)
        try:
            if _are_flushed():
                hint = "call torch.set_flush_denormal(False) first"
                raise DeviceError("this thread flushes subnormals to zero", hint)
            return function(*operands, **options)
        finally:
            libm.fesetenv(saved)

    return call
