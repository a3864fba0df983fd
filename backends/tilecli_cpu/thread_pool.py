"""Shares a launch among threads without the GIL. Handing work over in Python takes as long as a kernel on 4 MiB."""

import ctypes
import os
import struct
import threading
from functools import partial

from tilecli.system import threads
from tilecli_cpu.jit import Compiled, Jit, address_of

# Waking another thread pays for this many bytes of operands.
_BYTES_FOR_A_THREAD = 384 << 10
# Python looks for Ctrl-C after each round, of this many bytes for each thread.
_BYTES_IN_A_ROUND = 128 << 20
# Several pieces to a thread even out cores of different speed, and those that come late.
_PIECES = 4
# How often an idle helper yields its core, for about 1 µs, before it goes to sleep.
_SPINS = 200

# A task is a kernel, its first and last unit, and the units in a piece. The work queue holds one task, the kernel's
# arguments, the count of pieces that no thread has taken, and that of those unfinished.
_TASK = struct.Struct("4q")
_QUEUE_BYTES = 64

# The leader passes the arguments and the count of pieces, and a helper null and how often to spin. A task may be read
# only by a thread that holds a piece of it, so the leader never waits for one that has not woken yet.
_TAKE_PART = """
%Task = type { ptr, i64, i64, i64 }
%Queue = type { %Task, ptr, i64, i64 }
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)

define void @kernel(ptr %given, i64 %address, i64 %count) {
entry:
  %queue = inttoptr i64 %address to ptr
  %packed = getelementptr %Queue, ptr %queue, i32 0, i32 1
  %untaken = getelementptr %Queue, ptr %queue, i32 0, i32 2
  %unfinished = getelementptr %Queue, ptr %queue, i32 0, i32 3
  %leads = icmp ne ptr %given, null
  br i1 %leads, label %post, label %look
post:
  store ptr %given, ptr %packed
  store atomic i64 %count, ptr %unfinished monotonic, align 8
  store atomic i64 %count, ptr %untaken release, align 8
  br label %look
look:
  %idle = phi i64 [ 0, %entry ], [ 0, %post ], [ 0, %take ], [ 0, %work ], [ %idler, %yield ]
  %seen = load atomic i64, ptr %untaken monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %take, label %wait
take:
  %left = atomicrmw sub ptr %untaken, i64 1 acquire
  %holds = icmp sgt i64 %left, 0
  br i1 %holds, label %work, label %look
work:
  %task = load %Task, ptr %queue
  %function = extractvalue %Task %task, 0
  %first = extractvalue %Task %task, 1
  %last = extractvalue %Task %task, 2
  %piece = extractvalue %Task %task, 3
  %reach = mul i64 %left, %piece
  %whole = add i64 %first, %reach
  %begin = sub i64 %whole, %piece
  %end = call i64 @llvm.smin.i64(i64 %whole, i64 %last)
  %arguments = load ptr, ptr %packed
  call void %function(ptr %arguments, i64 %begin, i64 %end)
  atomicrmw sub ptr %unfinished, i64 1 release
  br label %look
wait:
  %open = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %open, 0
  %spun_out = icmp sge i64 %idle, %count
  %leaves = select i1 %leads, i1 %finished, i1 %spun_out
  br i1 %leaves, label %exit, label %yield
yield:
  call i32 @sched_yield()
  %idler = add i64 %idle, 1
  br label %look
exit:
  ret void
}
"""


class ThreadPool:
    """The calling thread leads each launch. Helpers spin briefly for its pieces, and otherwise sleep."""

    def __init__(self, jit: Jit, workers: int) -> None:
        self._jit, self._workers = jit, workers
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue, self._leading = ctypes.create_string_buffer(_QUEUE_BYTES), threading.Lock()
        self._awake: set[object] = set()

    def sharing(self, kernel: Compiled, units: int, nbytes: int) -> Compiled:
        """Wraps a kernel so that threads share its units, if a launch that moves so many bytes repays them."""
        count = min(self._workers, nbytes // _BYTES_FOR_A_THREAD, units)
        if count <= 1 or threads.is_worker():
            return kernel
        pieces = count * _PIECES
        piece = -(-units // (pieces * -(-nbytes // (count * _BYTES_IN_A_ROUND))))
        piece += -piece % 64 if piece > 1024 else 0  # where units are elements, whole vectors
        take_part, address = self._jit.function(_TAKE_PART), address_of(kernel)

        def shared(packed: bytes | None, begin: int, end: int) -> None:
            for first in range(begin, end, pieces * piece):
                last = min(first + pieces * piece, end)
                if self._leading.locked():  # by another of the caller's threads
                    kernel(packed, first, last)
                    continue
                with self._leading:
                    if len(self._awake) < count - 1:
                        self._wake(count - 1, take_part)
                    _TASK.pack_into(self._queue, 0, address, first, last, piece)
                    take_part(packed, ctypes.addressof(self._queue), -((first - last) // piece))

        return shared

    def _wake(self, helpers: int, take_part: Compiled) -> None:
        for _ in range(helpers - len(self._awake)):
            self._awake.add(helper := object())
            try:
                threads.start(partial(self._help, helper, take_part))
            except RuntimeError:  # at a limit on threads or memory, those that started do it all
                self._awake.remove(helper)

    def _help(self, helper: object, take_part: Compiled) -> None:
        take_part(None, ctypes.addressof(self._queue), _SPINS)
        while self._leading.locked():  # a leader that came meanwhile counts on this thread
            take_part(None, ctypes.addressof(self._queue), _SPINS)
        self._awake.remove(helper)
