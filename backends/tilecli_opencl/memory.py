"""A device's buffers, and host memory that it reaches at full speed."""

from typing import cast

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from tilecli.errors import DeviceMemoryError
from tilecli.host import HostBuffer, require_room
from tilecli.system import limits

# The pool rounds a size up by less than one part in 2**this.
_SIZE_BITS = 4
# Pinning less memory takes longer than it saves.
_PINNED_FROM = 1 << 20
_DRIVER_HEADROOM = 64 << 20


class OpenClBuffer:
    __slots__ = ("__weakref__", "handle", "nbytes", "owner")
    # OpenCL hides addresses, but aligns every buffer for its widest vector.
    address = 0

    def __init__(self, handle: cl.Buffer, nbytes: int, owner: "Memory") -> None:
        self.handle, self.nbytes, self.owner = handle, nbytes, owner


class Memory:
    """A device's pool of buffers. Freed ones are reused without a wait, as all work is on one in-order queue.

    It serves one thread at a time.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        device = queue.device
        self._queue, self._is_hosts = queue, bool(device.host_unified_memory)
        self._usable = device.global_mem_size // 2 if self._is_hosts else device.global_mem_size * 9 // 10
        self.largest = device.max_mem_alloc_size - (device.max_mem_alloc_size >> _SIZE_BITS)
        # Drivers allocate at first use; this allocator makes them do it, or fail, at once.
        self._pool = MemoryPool(ImmediateAllocator(queue), _SIZE_BITS)

    @property
    def free(self) -> int:
        """Returns the bytes that buffers may still take. OpenCL does not tell what other processes hold."""
        free = max(self._usable - self._pool.active_bytes, 0)
        return min(free, limits.memory_budget()) if self._is_hosts else free

    def allocate(self, nbytes: int) -> OpenClBuffer:
        if nbytes > self.largest:
            message = f"{self._queue.device.name} allows {self.largest:,} bytes in one buffer, not {nbytes:,}"
            raise DeviceMemoryError(message, "set --memory lower, or use another backend")
        if self._is_hosts:
            self._make_room(nbytes)
        held = self._pool.managed_bytes
        handle = cast(cl.Buffer, self._pool.allocate(nbytes or 1))
        # Where memory is overcommitted, no failure would ever make the pool give up the sizes that went out of use.
        if self._pool.managed_bytes > held and held - self._pool.active_bytes > self._usable // 8:
            self._pool.free_held()
        return OpenClBuffer(handle, nbytes, self)

    def _make_room(self, nbytes: int) -> None:
        """Keeps some of a limited address space for the driver, which may still have to compile the next launch."""
        try:
            require_room("a buffer", nbytes + _DRIVER_HEADROOM)
        except DeviceMemoryError:
            self._pool.free_held()
            require_room("a buffer", nbytes + _DRIVER_HEADROOM)

    def staging(self, nbytes: int) -> HostBuffer:
        if self._is_hosts or not _PINNED_FROM <= nbytes <= self.largest:
            return HostBuffer.allocate(nbytes)
        pinned = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        mapped, _ = cl.enqueue_map_buffer(self._queue, pinned, access, 0, (nbytes,), np.dtype(np.uint8))
        return HostBuffer(mapped.ctypes.data, nbytes, mapped)
