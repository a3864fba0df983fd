"""Keeps subnormals in a thread that flushes them, as PyTorch's `set_flush_denormal` and some libraries make it do."""

import ctypes
import ctypes.util
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from tilecli.errors import DeviceError

_LEAST = math.ulp(0.0)
# glibc's FE_DFL_ENV, and more bytes than any `fenv_t` has.
_DEFAULT_ENVIRONMENT, _ENVIRONMENT_BYTES = ctypes.c_void_p(-1), 128


def are_flushed() -> bool:
    return not _LEAST + _LEAST


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"))


def kept(function: Callable[..., Any], operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Calls a function in the default floating-point environment, which the threads that it starts inherit."""
    libm, saved = _libm(), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libm.fegetenv(saved)
    libm.fesetenv(_DEFAULT_ENVIRONMENT)
    try:
        if are_flushed():
            raise DeviceError("this thread flushes subnormals to zero", "call torch.set_flush_denormal(False) first")
        return function(*operands, **options)
    finally:
        libm.fesetenv(saved)
