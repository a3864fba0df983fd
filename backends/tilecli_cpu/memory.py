"""A pool of host buffers. Faulting in fresh pages takes as long as a job on a few MiB does."""

import contextlib
import weakref

from tilecli.host import HostBuffer

_POOLED = range(1 << 16, (16 << 20) + 1)
_MOST_SPARE_BYTES = 64 << 20


class Pool:
    """Reuses freed buffers. A request for a new size empties it, so it never holds more than was in use at once."""

    def __init__(self) -> None:
        # Appending and removing are atomic; a lock could not be taken by the finalisers, which run at any moment.
        self._spare: list[HostBuffer] = []

    def allocate(self, nbytes: int) -> HostBuffer:
        if nbytes < _POOLED.start:
            return HostBuffer.allocate(nbytes)
        pages = self._take(nbytes) or HostBuffer.allocate(nbytes)
        if nbytes not in _POOLED:
            return pages
        lease = _Lease()
        weakref.finalize(lease, self._give_back, pages).atexit = False
        return HostBuffer(pages.address, nbytes, lease)

    def _take(self, nbytes: int) -> HostBuffer | None:
        for pages in self._spare.copy():
            if pages.nbytes == nbytes:
                with contextlib.suppress(ValueError):  # another thread took it
                    self._spare.remove(pages)
                    return pages
        self._spare.clear()
        return None

    def _give_back(self, pages: HostBuffer) -> None:
        if pages.nbytes + sum(spare.nbytes for spare in self._spare.copy()) <= _MOST_SPARE_BYTES:
            self._spare.append(pages)


class _Lease:
    """The owner of a pooled buffer. When it is collected, the pages return to the pool."""
