"""Keeps BLAS from starting threads under each of ours. On 16 cores, that made seconds of checks take minutes."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _limits, _holders = threading.Lock(), ExitStack(), 0


@contextmanager
def serial_blas() -> Iterator[None]:
    """For each BLAS that is loaded. The setting is the whole process's, so the last block to end restores it."""
    from threadpoolctl import threadpool_limits

    global _holders
    with _lock:
        _limits.enter_context(threadpool_limits(1, "blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limits.close()
