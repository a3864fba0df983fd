"""The memory and the threads that a job may use by default, given the machine, its container and its ulimits."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tilecli import host
from tilecli.system import cgroups

# The address space that LLVM, NumPy and SciPy take when they are loaded with one thread.
_LIBRARY_BYTES = 384 << 20
# Each further thread may need two buffers in each of two copies of OpenBLAS, and three stacks.
_BUFFER_BYTES_FOR_A_THREAD, _STACKS_FOR_A_THREAD = 128 << 20, 3
# The resident memory that a thread's chunks and its part of BLAS's buffers take.
_RESIDENT_BYTES_FOR_A_THREAD = 32 << 20
# A container may look full because of its other processes, and smaller pieces than these would save it nothing.
_LEAST_BUDGET = 16 << 20


def total_memory() -> int:
    """Returns the bytes of host memory that this process could have at most."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    caps = [limit.nbytes for limit in cgroups.memory_limits()] + [limit.nbytes for limit in host.ulimits()]
    return min([physical, *caps])


def memory_budget() -> int:
    """Returns the bytes that a job's buffers may take now: half of what the tightest limit leaves free."""
    free = [limit.free() for limit in cgroups.memory_limits()] + [limit.free for limit in host.ulimits()]
    return max(min(free, default=1 << 62) // 2, _LEAST_BUDGET)


def stack_bytes() -> int:
    """Returns the address space that the C library reserves for a new thread's stack."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return 8 << 20 if limit == resource.RLIM_INFINITY else limit


def visible_cores() -> int:
    """Returns the count of cores that this process may run on, which is what other libraries size themselves by."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def most_threads() -> int:
    """Returns how many threads the CPU quota can keep busy and the limits on memory have room for."""
    thread_bytes = _BUFFER_BYTES_FOR_A_THREAD + _STACKS_FOR_A_THREAD * stack_bytes()
    counts = [
        math.ceil(min(cgroups.cpu_quota(), 1 << 16)),
        *[limit.nbytes // _RESIDENT_BYTES_FOR_A_THREAD // 2 for limit in cgroups.memory_limits()],
        *[1 + (limit.free - _LIBRARY_BYTES) // thread_bytes // 2 for limit in host.ulimits()],
    ]
    return max(min(counts), 1)


@contextmanager
def environment(**settings: str) -> Iterator[None]:
    """Sets variables for a library that reads them as it loads. The program and its children keep their own."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
