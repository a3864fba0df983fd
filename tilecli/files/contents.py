"""The headers of a new file, and where each of its arrays lies in it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilecli.files import npy
from tilecli.files.formats import Format
from tilecli.files.layout import NamedArray
from tilecli.files.sources import ByteSource, reserve, write_at
from tilecli.files.storage import FileStorage
from tilecli.views import Shape, View
from tilecli_kernels import dtypes

# Makes the next array's storage from the position and the size of its data.
StorageMaker = Callable[[int, int], FileStorage]


class Verbatim(NamedTuple):
    """A member whose bytes come from an archive of the same format, whatever they mean. Its view is of those bytes.

    In a .npz file they include the member's .npy header.
    """

    name: str
    stored_type: str
    shape: Shape
    nbytes: int


class Contents(Mapping[str, View]):
    """A file's arrays. Once it is laid out, it maps each name to a dense view to fill."""

    def __init__(self, form: Format, arrays: Sequence[NamedArray | Verbatim], metadata: object = None) -> None:
        """Raises `InputError` for an array that the format cannot hold."""
        self._form, self._arrays = form, list(arrays)
        self._storages: dict[str, FileStorage] = {}
        # For each array, the bytes that come just before its data, and the size of that data.
        self._headers: list[bytes]
        if form == "safetensors":
            from tilecli.files import safetensors

            # With the widest elements first, every member is aligned. `joined_in_order` needs the order kept otherwise.
            self._arrays.sort(key=_width, reverse=True)
            entries = [
                safetensors.Entry(*array) if isinstance(array, Verbatim) else safetensors.entry_for(array)
                for array in self._arrays
            ]
            self._headers = [safetensors.header(entries, metadata)] + [b""] * (len(entries) - 1)
            self.sizes = [entry.nbytes for entry in entries]
            return
        self.sizes = [_unpacked_size(array) for array in arrays]
        self._headers = [b"" if isinstance(each, Verbatim) else npy.header(each.dtype, each.shape) for each in arrays]
        if form == "npz":
            from tilecli.files.npz_writing import blank_record

            self._headers = [
                blank_record(_zip_name(each)) + own for each, own in zip(arrays, self._headers, strict=True)
            ]

    @property
    def nbytes(self) -> int:
        """The size of the file, but for the directory at the end of a .npz file."""
        return sum(map(len, self._headers)) + sum(self.sizes)

    @property
    def can_flow(self) -> bool:
        """Whether the file is one header, then the bytes of one array as they are in memory."""
        return self._form != "npz" and len(self.sizes) == 1 and self.sizes[0] == _unpacked_size(self._arrays[0])

    def lay_out(self, source: ByteSource, flowing: StorageMaker | None = None) -> "Contents":
        """Claims the space and writes the headers. With `flowing`, the data goes to that storage instead."""
        if not flowing:
            reserve(source.descriptor(), self.nbytes)
        new_storage, position = flowing, 0
        if self._form == "npz":
            from tilecli.files.npz_writing import ArchiveWriter

            writer = ArchiveWriter(source, [*map(_zip_name, self._arrays)])
            new_storage, self._finish = writer.next_member, writer.finish
        self._source, self._places = source, dict[str, tuple[NamedArray | Verbatim, int]]()
        for array, header, nbytes in zip(self._arrays, self._headers, self.sizes, strict=False):
            if header:
                write_at(source.descriptor(), memoryview(header), position)
                position += len(header)
            if new_storage:
                self._storages[array.name] = new_storage(position, nbytes)
            self._places[array.name] = array, position
            position += nbytes
        if not self._arrays and self._headers:
            write_at(source.descriptor(), memoryview(self._headers[0]), 0)
        return self

    def finish(self) -> None:
        """Writes whatever the format puts after the data, once all the views are filled."""
        if self._form == "npz":
            self._finish()
        for storage in self._storages.values() if self._form != "npz" else ():
            storage.finish()

    def __getitem__(self, name: str) -> View:
        array, start = self._places[name]
        storage = self._storages.get(name)
        if isinstance(array, Verbatim):
            return View.dense(storage or FileStorage(self._source, start), dtypes.U8, (array.nbytes,))
        if not storage and self._form == "safetensors" and array.dtype.size == 1:
            from tilecli.files import safetensors

            storage = safetensors.storage_at(self._source, start, safetensors.entry_for(array).code)
        return View.dense(storage or FileStorage(self._source, start), array.dtype, array.shape)

    def __iter__(self) -> Iterator[str]:
        return (array.name for array in self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def _zip_name(array: NamedArray | Verbatim) -> str:
    """A file that is no array, such as a README, keeps its name."""
    return array.name if isinstance(array, Verbatim) and not array.stored_type else f"{array.name}.npy"


def _unpacked_size(array: NamedArray | Verbatim) -> int:
    return array.nbytes if isinstance(array, Verbatim) else math.prod(array.shape) * array.dtype.size


def _width(array: NamedArray | Verbatim) -> int:
    if isinstance(array, Verbatim):
        return max(array.nbytes // (math.prod(array.shape) or 1), 1)
    return array.dtype.size
