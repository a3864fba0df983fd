"""Sets LLVM up and compiles with it. The library is loaded at first use, and callers come one at a time."""

from functools import cache
from typing import Any

from tilecli import host

# LLVM aborts the process when it runs out of memory, so room is checked before it loads and compiles.
_CODE_BYTES, _DATA_BYTES = 168 << 20, 12 << 20
_BYTES_TO_COMPILE, _BYTES_FOR_A_CHARACTER = 4 << 20, 200


@cache
def _binding() -> Any:
    host.require_room("LLVM", _DATA_BYTES, _CODE_BYTES)
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def host_processor() -> tuple[str, str, str]:
    """Returns LLVM's triple, name and features for this machine's processor."""
    llvm = _binding()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _new_machine(cpu: str = "", features: str = "") -> Any:
    llvm = _binding()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=2, jit=True)


_machine = cache(_new_machine)


def compile_object(source: str, cpu: str, features: str) -> bytes:
    """Compiles LLVM IR to an object file. No optimisation passes run, as the IR has its vectors spelt out."""
    llvm, machine = _binding(), _machine(cpu, features)
    host.require_room("compiling a kernel", _BYTES_TO_COMPILE + _BYTES_FOR_A_CHARACTER * len(source))
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


def link(object_file: bytes, name: str) -> tuple[int, object]:
    """Loads an object file. Returns the address of one of its functions, and what keeps that valid."""
    llvm = _binding()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _new_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine.get_function_address(name), engine
