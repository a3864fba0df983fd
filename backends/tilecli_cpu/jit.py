"""Turns the LLVM IR of kernels into functions that run without the GIL."""

import ctypes
from collections.abc import Callable
from typing import Any

from tilecli.system import clock, jit
from tilecli_kernels.llvm.builder import Processor

# A kernel takes its packed arguments, and the start and the end of a range of its units of work.
Compiled = Callable[[bytes | None, int, int], None]

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def address_of(function: Any) -> int | None:
    return ctypes.c_void_p.from_buffer(function).value


class Jit:
    """Compiles kernels for this processor or, with `baseline`, for any processor of its architecture."""

    def __init__(self, *, baseline: bool = False) -> None:
        triple, _, features = jit.host_processor()
        has_f16c = "+f16c" in features and not baseline
        self.processor = Processor(converts_f16=has_f16c or triple.startswith(("aarch64", "arm64")))
        self.vector_bytes = 64 if "+avx512f" in features and not baseline else 32
        self._baseline = baseline
        self._functions: dict[str, Compiled] = {}

    def function(self, source: str) -> Compiled:
        """Returns the function that the source calls `kernel`."""
        if source not in self._functions:
            with clock.stage("compile"):
                self._functions[source] = _SIGNATURE(jit.address_of_function(source, "kernel", baseline=self._baseline))
        return self._functions[source]
