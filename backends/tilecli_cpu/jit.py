"""Turns LLVM IR into functions that run without the GIL."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from tilecli.system import clock
from tilecli_kernels.llvm.builder import Processor

Compiled = Callable[[bytes | None, int, int], None]

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def address_of(function: Any) -> int | None:
    return ctypes.c_void_p.from_buffer(function).value


class Jit:
    def __init__(self, *, baseline: bool = False) -> None:
        """With `baseline`, it uses only what every processor of this architecture has."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        cpu, features = ("", "") if baseline else (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)
        self.processor = Processor(converts_f16="+f16c" in features or triple.startswith(("aarch64", "arm64")))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._functions: dict[str, Compiled] = {}
        self._lock = threading.Lock()

    def function(self, source: str) -> Compiled:
        if source not in self._functions:
            with clock.stage("compile"), self._lock:
                if source not in self._functions:
                    self._functions[source] = self._compile(source)
        return self._functions[source]

    def _compile(self, source: str) -> Compiled:
        name = f"kernel{len(self._functions)}"
        module = llvm.parse_assembly(source)
        module.get_function("kernel").name = name
        module.verify()
        self._engine.add_module(module)
        self._engine.finalize_object()
        return _SIGNATURE(self._engine.get_function_address(name))
