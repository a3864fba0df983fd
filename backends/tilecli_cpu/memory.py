"""A pool of host buffers. Faulting in fresh pages takes as long as a job on a few MiB does."""

import contextlib
import weakref
from itertools import accumulate

from tilecli.host import HostBuffer, ulimits

_POOLED = range(1 << 16, (16 << 20) + 1)
_MOST_SPARE_BYTES = 64 << 20
# A model's weights come in a few sizes by turns, so this much outlasts a request for a new size.
_MOST_OF_OTHER_SIZES = 16 << 20


class Pool:
    """Reuses freed buffers. A request for a new size frees the oldest, so it holds little that is not in use."""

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
        spare = self._spare.copy()[::-1]  # the latest is the likeliest to be in a cache
        for pages in spare:
            if pages.nbytes == nbytes:
                with contextlib.suppress(ValueError):  # another thread took it
                    self._spare.remove(pages)
                    return pages
        most = 0 if nbytes not in _POOLED or ulimits() else _MOST_OF_OTHER_SIZES
        for pages, total in zip(spare, accumulate(pages.nbytes for pages in spare), strict=True):
            if total > most:
                with contextlib.suppress(ValueError):
                    self._spare.remove(pages)
        return None

    def _give_back(self, pages: HostBuffer) -> None:
        if pages.nbytes + sum(spare.nbytes for spare in self._spare.copy()) <= _MOST_SPARE_BYTES:
            self._spare.append(pages)


class _Lease:
    """The owner of a pooled buffer. When it is collected, the pages return to the pool."""
