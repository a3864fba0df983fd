"""A compiled loop of `pread` or `pwrite` calls. From Python, threads would queue for the GIL after each short run."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm

_LOOP = """
define i64 @repeat(i64 %address, i32 %file, ptr %memory, i64 %length, i64 %position,
                   i64 %count, i64 %memory_step, i64 %file_step) {
entry:
  %call = inttoptr i64 %address to ptr
  br label %run
run:
  %index = phi i64 [0, %entry], [%next, %whole]
  %memory_shift = mul i64 %index, %memory_step
  %file_shift = mul i64 %index, %file_step
  %in_memory = getelementptr i8, ptr %memory, i64 %memory_shift
  %in_file = add i64 %position, %file_shift
  %moved = call i64 %call(i32 %file, ptr %in_memory, i64 %length, i64 %in_file)
  %is_whole = icmp eq i64 %moved, %length
  br i1 %is_whole, label %whole, label %end
whole:
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %run, label %end
end:
  %done = phi i64 [%index, %run], [%count, %whole]
  ret i64 %done
}
"""
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, *[ctypes.c_int64] * 5)
_lock = threading.Lock()


@cache
def repeated(call: str) -> Callable[[int, int, int, int, int, int, int], int]:
    """Takes the call's four arguments, a count, and the steps in memory and in the file; returns the runs done."""
    with _lock:
        address = _engine().get_function_address("repeat")
    return partial(_SIGNATURE(address), ctypes.cast(getattr(ctypes.CDLL(None), call), ctypes.c_void_p))


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_LOOP, llvm.create_context()), machine)
    engine.finalize_object()
    return engine
