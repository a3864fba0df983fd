"""What a GPU can do beyond what its compute capability promises, as its driver reports it."""

import ctypes
import re
import struct

from cupy.cuda import driver, runtime

from tilecli_cuda import libraries

_F32_TO_F64_RATIO, _CLUSTER_LAUNCH = 87, 120
_REQUIRED_CLUSTER_WIDTH, _CLUSTER_DIMENSION = 11, 4
# These have the H100's chip with its f64 units held back, which the driver's ratio need not show.
_SLOW_F64 = re.compile(r"\bH(20|800)\b")


def has_fast_f64(number: int, name: str) -> bool:
    return runtime.deviceGetAttribute(_F32_TO_F64_RATIO, number) <= 2 and not _SLOW_F64.search(name)


def launches_clusters(number: int, capability: int) -> bool:
    return capability >= 90 and bool(runtime.deviceGetAttribute(_CLUSTER_LAUNCH, number))


def resident_clusters(function: int, threads: int, shared_bytes: int) -> int | None:
    """Returns how many of a kernel's clusters fit on the current GPU at once, or None if it has no clusters."""
    width = driver.funcGetAttribute(_REQUIRED_CLUSTER_WIDTH, function)
    if width <= 1:
        return None
    attribute = ctypes.create_string_buffer(struct.pack("i4x3I52x", _CLUSTER_DIMENSION, width, 1, 1))
    launch = struct.pack("7IPPI4x", width, 1, 1, threads, 1, 1, shared_bytes, 0, ctypes.addressof(attribute), 1)
    count = ctypes.c_int()
    status = libraries.driver().cuOccupancyMaxActiveClusters(ctypes.byref(count), ctypes.c_void_p(function), launch)
    return 0 if status else count.value
