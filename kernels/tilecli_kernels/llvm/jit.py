"""Compiles LLVM IR to machine code in this process."""

import os
import threading

import llvmlite.binding as llvm

# A fork waits for the compilation under way, or the child would inherit LLVM's locks with no thread to release them.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class JitCompiler:
    """A compiler for the host's processor. Its functions stay valid for as long as it lives."""

    def __init__(self, *, baseline: bool = False, optimization: int = 2) -> None:
        """With `baseline`, the code uses only what every processor of this architecture has."""
        with _lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            self.triple: str = llvm.get_process_triple()
            cpu = "" if baseline else llvm.get_host_cpu_name()
            self.features: str = "" if baseline else llvm.get_host_cpu_features().flatten()
            target = llvm.Target.from_triple(self.triple)
            machine = target.create_target_machine(cpu, self.features, opt=optimization, jit=True)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._count = 0

    def compile(self, source: str, name: str) -> int:
        """Compiles a module, and returns the address of its function `name`. Any thread may call this."""
        with _lock:
            self._count += 1
            symbol = f"{name}{self._count}"  # all modules share one namespace
            module = llvm.parse_assembly(source)
            module.get_function(name).name = symbol
            module.verify()
            self._engine.add_module(module)
            self._engine.finalize_object()
            return int(self._engine.get_function_address(symbol))
