"""A compiled loop of `pread` or `pwrite` calls. From Python, threads would queue for the GIL after each short run."""

import ctypes
from collections.abc import Callable
from functools import cache, partial

from tilecli.system.jit import address_of_function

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


@cache
def repeated(call: str) -> Callable[[int, int, int, int, int, int, int], int]:
    """Returns a function that repeats the C library's `call`, which is `pread` or `pwrite`.

    The function takes the call's four arguments, a count, and the steps in memory and in the file. It returns the
    number of calls that moved all their bytes.
    """
    loop = _SIGNATURE(address_of_function(_LOOP, "repeat"))
    return partial(loop, ctypes.cast(getattr(ctypes.CDLL(None), call), ctypes.c_void_p))
