"""Copies members and files bit for bit. Between plain files the system does it, and may share the blocks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from tilecli import host
from tilecli.checkpoints.joining import continues
from tilecli.checkpoints.tasks import Progress, Task
from tilecli.files import FileStorage
from tilecli.files.sources import PIECE
from tilecli.system import clock, threads
from tilecli.views import View, c_strides

# Signals and the progress bar are served between steps of this size.
_STEP = 32 << 20


def copy_tasks(pairs: Iterable[tuple[View, View]]) -> Iterator[Task]:
    """Yields tasks that fill each dense target from its source. Neighbours on both sides are copied as one."""
    waiting: tuple[View, View] | None = None
    for source, target in pairs:
        if not source.size:
            continue
        if source.swapped or source.strides != c_strides(source.shape):
            yield Task(target.nbytes, partial(_copy_reordered, source, target))
        elif waiting and source.dtype == waiting[0].dtype and all(map(continues, waiting, (source, target))):
            waiting[0].shape = waiting[1].shape = (waiting[0].size + source.size,)
        else:
            if waiting:
                yield Task(waiting[0].nbytes, partial(copy_vector, *waiting))
            waiting = source.laid_out((source.size,), (1,)), target.laid_out((source.size,), (1,))
    if waiting:
        yield Task(waiting[0].nbytes, partial(copy_vector, *waiting))


def copy_vector(source: View, target: View, progress: Progress) -> None:
    """Copies between two whole vectors of one type in files."""
    with clock.stage("write"):
        done = _copy_in_kernel(source, target, progress) // source.dtype.size
        step = PIECE // source.dtype.size
        buffer = memoryview(bytearray(min(step, source.size - done) * source.dtype.size))
        for first in range(done, source.size, step):
            part, copy = (view[(slice(first, first + step),)] for view in (source, target))
            source.memory.read(part, buffer[: part.nbytes])
            target.memory.write(copy, buffer[: part.nbytes])
            progress(first / source.size)
            threads.stop_if_abandoned()
    source.memory.verify_unchanged()


def _copy_in_kernel(source: View, target: View, progress: Progress) -> int:
    """Returns the bytes copied. The caller does the rest, and so meets any lasting error with its proper place."""
    a, b, done = source.memory, target.memory, 0
    if type(a) is type(b) is FileStorage and hasattr(os, "copy_file_range"):
        with suppress(OSError):
            reader, writer = a.source.descriptor(a.start + source.nbytes), b.source.descriptor()
            while step := min(_STEP, source.nbytes - done):
                if not (count := os.copy_file_range(reader, writer, step, a.start + done, b.start + done)):
                    break
                done += count
                progress(done / source.nbytes)
    return done


def _copy_reordered(source: View, target: View, progress: Progress) -> None:
    """Copies a .npz member in Fortran order or big-endian to a format that has neither."""
    for part, copy in _small_boxes(source, target):
        stored = part.packed(host.HostBuffer.allocate(part.nbytes))
        part.memory.read(part, stored.memory.window(0, part.nbytes))
        copy.memory.write(copy, memoryview(host.as_numpy(stored).tobytes()))
    source.memory.verify_unchanged()


def _small_boxes(source: View, target: View) -> Iterator[tuple[View, View]]:
    if source.nbytes <= 4 * PIECE:
        yield source, target
        return
    axis = source.shape.index(longest := max(source.shape))
    for half in (slice(longest // 2), slice(longest // 2, None)):
        box = (half, *[slice(None)] * (len(source.shape) - axis - 1))
        yield from _small_boxes(source[box], target[box])
