"""Elements of 4 and 6 bits, which safetensors packs without gaps, the first in the lowest bits.

In memory each takes a byte, as in ml_dtypes.
"""

import math
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from tilecli.files import sieving
from tilecli.files.runs import Runs, read_all
from tilecli.files.sources import ByteSource, write_at
from tilecli.files.storage import FileStorage
from tilecli.views import View

Bytes = NDArray[np.uint8]


def unpack(packed: Bytes, bits: int) -> Bytes:
    """Returns a byte for each element. The packed bytes hold a whole number of them."""
    if bits == 4:
        pairs = packed.astype("<u2")
        return np.frombuffer((pairs | pairs << 4) & 0x0F0F, np.uint8)
    a, b, c = packed.reshape(-1, 3).T
    return np.frombuffer(np.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], 1) & 0x3F, np.uint8)


def pack(codes: Bytes, bits: int) -> Bytes:
    """The inverse of `unpack`. The unused high bits of each code are ignored."""
    if bits == 4:
        pairs = codes.view("<u2") & 0x0F0F
        return np.array(pairs | pairs >> 4, np.uint8)
    a, b, c, d = (codes & 0x3F).reshape(-1, 4).T
    return np.frombuffer(np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], 1), np.uint8)


class PackedStorage(FileStorage):
    """A packed array, which its views see as a byte for each element. A group is the least that fills whole bytes."""

    def __init__(self, source: ByteSource, start: int, bits: int) -> None:
        super().__init__(source, start)
        self._bits, self._group_size = bits, 8 // math.gcd(bits, 8)

    def _gather(self, view: View, into: memoryview) -> None:
        sieving.gather(partial(self._read_run, self.source.descriptor(math.inf)), Runs.of(view), into)

    def _scatter(self, view: View, data: memoryview) -> None:
        runs, descriptor = Runs.of(view), self.source.descriptor()
        shifts = product(*(range(0, count * step, step) for count, step in runs.loops))
        for codes, shift in zip(np.frombuffer(data, np.uint8).reshape(-1, runs.length), shifts, strict=True):
            self._write_run(descriptor, codes, runs.start + sum(shift))

    def _groups(self, first: int, count: int) -> range:
        """Returns the elements of the groups that hold these."""
        return range(first - first % self._group_size, first + count + -(first + count) % self._group_size)

    def _position(self, element: int) -> int:
        return self.start + element * self._bits // 8

    def _read_groups(self, descriptor: int, elements: range) -> Bytes:
        packed = np.empty(len(elements) * self._bits // 8, np.uint8)
        read_all(descriptor, packed.data, self._position(elements.start))
        return unpack(packed, self._bits)

    def _read_run(self, descriptor: int, into: memoryview, first: int) -> None:
        elements = self._groups(first, len(into))
        into[:] = self._read_groups(descriptor, elements)[first - elements.start :][: len(into)].data

    def _write_run(self, descriptor: int, codes: Bytes, first: int) -> None:
        elements = self._groups(first, len(codes))
        if len(elements) == len(codes):
            write_at(descriptor, pack(codes, self._bits).data, self._position(first))
            return
        with self._turn:  # another thread's run may end in the same byte
            merged = self._read_groups(descriptor, elements).copy()
            merged[first - elements.start :][: len(codes)] = codes
            write_at(descriptor, pack(merged, self._bits).data, self._position(elements.start))
