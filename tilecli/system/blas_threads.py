"""Keeps BLAS within the process's limits, and keeps it from starting threads under each of ours.

OpenBLAS maps a buffer for each of its threads and each caller. When that fails it exits, or tries again forever with
signals unheard. So under a ulimit it starts on one thread, and gets all its buffers while they are known to fit.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any

from tilecli import host
from tilecli.system import forks, limits
from tilecli.system.threads import core_count

# The variables that OpenBLAS takes its thread count from, in its order.
_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")
# The size of a buffer in the wheels of NumPy and SciPy, and in other builds.
_WHEEL_BUFFER_BYTES, _OTHER_BUFFER_BYTES = 33 << 20, 129 << 20
# The data that NumPy or SciPy's BLAS maps as it loads on one thread, with a margin.
_DATA_BYTES = 46 << 20
# Lowering the thread count and restoring it takes as long as a call with this many multiplications.
_CAPPED_FROM = 1 << 18

_lock = threading.RLock()
# The paths of the libraries that have all their buffers.
_reserved: set[str] = set()
# The open `limited_blas` blocks, and each library with the thread count that it had before them.
_blocks: set[object] = set()
_before: dict[str, tuple[Any, int]] = {}


def _libraries() -> list[Any]:
    """Returns threadpoolctl's controller of each BLAS that is loaded. Finding them is slow, so it follows an import."""
    return _find_libraries(len(sys.modules))


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def loading_blas(name: str, code_bytes: int) -> Iterator[None]:
    """Surrounds the loading of a module that brings its own copy of OpenBLAS, which starts its threads at once."""
    asked = [int(text) for text in map(os.environ.get, _VARIABLES) if text and text.isdecimal() and int(text)]
    count, is_tight = min([core_count(), *asked[:1]]), bool(host.ulimits())
    # The buffers are counted now, as an import that fails at its end cannot be tried again.
    host.require_room(name, _DATA_BYTES + _bytes_to_reserve(_WHEEL_BUFFER_BYTES, count - 1), code_bytes)
    others = {library.filepath for library in _libraries()} if is_tight else set()
    try:
        with limits.environment(OPENBLAS_NUM_THREADS=str(1 if is_tight else count)):
            yield
    finally:
        _find_libraries.cache_clear()
    for library in _libraries() if is_tight else []:
        if library.filepath not in others:
            _reserve(library, count)


def reserve_buffers() -> None:
    """Gives each loaded OpenBLAS the buffers that our calls will need, or raises `DeviceMemoryError`."""
    if host.ulimits():
        with forks.postponed, _lock:
            for library in _libraries():
                _reserve(library, library.num_threads)


def _bytes_to_reserve(buffer_bytes: int, new_threads: int) -> int:
    return (core_count() + new_threads) * buffer_bytes + new_threads * limits.stack_bytes()


def _reserve(library: Any, count: int) -> None:
    """Maps the buffers for all our threads and `count` of the library's own, which it then starts."""
    if library.filepath in _reserved or not hasattr(library.dynlib, "blas_memory_alloc"):
        return
    new_threads = max(count - library.num_threads, 0)
    size = _WHEEL_BUFFER_BYTES if "scipy_openblas" in library.prefix else _OTHER_BUFFER_BYTES
    host.require_room("BLAS's buffers", _bytes_to_reserve(size, new_threads))
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("blas_memory_alloc", library.dynlib))
    # A freed buffer stays mapped, and serves the next call.
    for address in [allocate(0) for _ in range(core_count() + new_threads)]:
        library.dynlib.blas_memory_free(ctypes.c_void_p(address))
    library.set_num_threads(count)
    _reserved.add(library.filepath)


@contextmanager
def limited_blas(count: int) -> Iterator[None]:
    """Caps each loaded BLAS's threads. The setting is the whole process's, so the last block to end restores it."""
    block = object()
    try:
        with forks.postponed, _lock:
            reserve_buffers()
            _blocks.add(block)
            for library in _libraries():
                if (current := library.num_threads) > count:
                    _before.setdefault(library.filepath, (library, current))
                    library.set_num_threads(count)
        yield
    finally:
        with forks.postponed, _lock:
            _blocks.discard(block)
            if not _blocks:
                _restore()


def serial_blas() -> AbstractContextManager[None]:
    """Keeps BLAS on the calling threads. On 16 cores, threads under each of ours made a check take minutes."""
    return limited_blas(1)


def guard(multiplications: int) -> Callable[[], AbstractContextManager[None]]:
    """Returns what opens a block for calls of this size, in which BLAS keeps to the limits and no fork happens."""
    count = core_count()
    if host.ulimits() or (multiplications > _CAPPED_FROM and count < limits.visible_cores()):
        return partial(_within_limits, count)
    return lambda: forks.postponed


@contextmanager
def _within_limits(count: int) -> Iterator[None]:
    with forks.postponed, _callers() if host.ulimits() else nullcontext(), limited_blas(count):
        yield


@cache
def _callers() -> threading.Semaphore:
    """Lets no more of a program's threads into BLAS at once than there are buffers for."""
    return threading.Semaphore(core_count())


def _restore() -> None:
    _blocks.clear()
    while _before:
        library, count = _before.popitem()[1]
        library.set_num_threads(count)


os.register_at_fork(after_in_child=_restore)
