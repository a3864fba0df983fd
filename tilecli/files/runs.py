"""Moves a strided view between a file and packed memory, as runs of adjacent bytes."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from tilecli.files.sources import read_at, write_at
from tilecli.views import Shape, View, c_strides
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import Geometry

# Runs go one by one through Python until there have been enough of them to repay the compiling of a loop.
_COMPILED_AFTER = 2048
_runs_so_far = 0
# Reading past a gap of this many bytes is quicker than another call, and brings little more from the disk.
WIDEST_GAP = 2048
_SHORT_RUN, _LEAST_SIEVED = 256, 32


class Runs(NamedTuple):
    """The bytes of a view in a file: runs of `length` bytes from `start` on, repeated by nested loops."""

    start: int
    length: int
    # The count and the step in bytes of each loop around a run, outermost first.
    loops: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, view: View, start: int = 0) -> "Runs":
        return cls(start + view.offset * view.dtype.size, *_pattern(view.dtype, view.shape, view.strides))

    @property
    def stop(self) -> int:
        return self.start + self.length + sum((count - 1) * max(step, 0) for count, step in self.loops)


@lru_cache(256)
def _pattern(dtype: DType, shape: Shape, strides: Shape) -> tuple[int, tuple[tuple[int, int], ...]]:
    """Returns a view's run length and loops, as `Runs` holds them."""
    order = View(None, dtype, shape, strides).storage_order
    merged = Geometry(shape, (strides,)).reordered(order).merged()
    loops = [(count, stride * dtype.size) for count, stride in zip(merged.shape, merged.strides[0], strict=True)]
    run_elements = loops.pop()[0] if merged.strides[0][-1] == 1 else 1
    return run_elements * dtype.size, tuple(loops)


def gather(descriptor: int, runs: Runs, into: memoryview) -> None:
    """Reads the runs into packed memory. Raises EOFError if the file ends first."""
    if _suits_a_sieve(runs):
        from tilecli.files import sieving

        sieving.gather(partial(read_all, descriptor), runs, into)
    else:
        _move(descriptor, runs, into, "pread", read_all)


def _suits_a_sieve(runs: Runs) -> bool:
    """Tells whether the runs are short and close, and so many that they repay the import of NumPy."""
    if not runs.loops or runs.length > _SHORT_RUN:
        return False
    span, close = runs.length, 1
    for count, step in reversed(runs.loops):
        if abs(step) - span > WIDEST_GAP:
            break
        span, close = span + (count - 1) * abs(step), close * count
    return close >= _LEAST_SIEVED and math.prod(count for count, _ in runs.loops) > _COMPILED_AFTER


def scatter(descriptor: int, runs: Runs, data: memoryview) -> None:
    """Writes packed memory to the runs."""
    _move(descriptor, runs, data, "pwrite", write_at)


def read_all(descriptor: int, into: memoryview, position: int) -> None:
    if read_at(descriptor, into, position) < len(into):
        raise EOFError


def _move(
    descriptor: int, runs: Runs, packed: memoryview, call: str, move_one: Callable[[int, memoryview, int], None]
) -> None:
    global _runs_so_far
    if not runs.loops:
        move_one(descriptor, packed, runs.start)
        return
    counts = [count for count, _ in runs.loops]
    if len(packed) != math.prod(counts) * runs.length:
        raise ValueError("the memory and the view differ in size")
    _runs_so_far += math.prod(counts)
    loops = [(*loop, stride * runs.length) for loop, stride in zip(runs.loops, c_strides(counts), strict=True)]
    count, file_step, packed_step = loops.pop(counts.index(max(counts)))
    compiled = None
    if _runs_so_far > _COMPILED_AFTER and not packed.readonly:
        from tilecli.files import native

        compiled, address = native.repeated(call), ctypes.addressof(ctypes.c_char.from_buffer(packed))
    for indices in product(*(range(loop[0]) for loop in loops)):
        position = runs.start + sum(index * loop[1] for index, loop in zip(indices, loops, strict=True))
        at = sum(index * loop[2] for index, loop in zip(indices, loops, strict=True))
        done = (
            compiled(descriptor, address + at, runs.length, position, count, packed_step, file_step) if compiled else 0
        )
        for index in range(done, count):  # after a failure in the compiled loop, this raises with its cause
            begin = at + index * packed_step
            move_one(descriptor, packed[begin : begin + runs.length], position + index * file_step)
