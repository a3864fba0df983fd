"""One output file of a job: what it may replace, its headers, and where each of its arrays lies in it."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial

from tilecli.errors import InputError
from tilecli.files import formats, npy
from tilecli.files.atomic import Draft, StreamDraft, Target
from tilecli.files.failures import disk_errors, placed
from tilecli.files.layout import NamedArray, listing
from tilecli.files.sources import DiskFile, reserve, write_at
from tilecli.files.storage import FileStorage
from tilecli.views import MOST_AXES, View


class OutputFile:
    """A .npy file of one array, or an archive of any number. The constructor refuses one that cannot be written."""

    def __init__(self, target: Target, form: formats.Format, arrays: Sequence[NamedArray]) -> None:
        self.target, self._form, self._arrays = target, form, list(arrays)
        if form == "safetensors":  # with the widest elements first, every member is aligned
            self._arrays.sort(key=lambda array: -array.dtype.size)
        self._storage: FileStorage | None = None
        with placed(target.path):
            if target.inherited is not None and os.isatty(target.inherited):
                raise InputError("it is a terminal, and a result is binary", "redirect it, or leave -o out to preview")
            if (rank := max(len(array.shape) for array in arrays)) > MOST_AXES:
                raise InputError(f"the result has {rank} axes, and the limit is {MOST_AXES}", "merge some axes")
            metadata = self._require_replaceable() if target.old and not target.is_stream else None
            self._headers = self._make_headers(metadata)

    def check_again(self) -> None:
        """Repeats the constructor's refusals, if another writer has changed the file since."""
        if self.target.has_changed():
            OutputFile(Target(self.target.path), self._form, self._arrays)

    def lay_out(self, draft: Draft, may_flow: bool) -> dict[str, View]:
        """Claims the space and writes the headers. Returns a dense view to fill for each array, by its name."""
        sizes = [math.prod(array.shape) * array.dtype.size for array in self._arrays]
        flows = may_flow and self.target.is_pipe and self._form != "npz" and len(sizes) == 1
        views, position = {}, 0
        with disk_errors("write it", self.target.path, draft.source.hint):
            if not flows:
                reserve(draft.source.descriptor(), sum(map(len, self._headers)) + sum(sizes))
            new_storage = self._storage_maker(draft, flows)
            for array, header, nbytes in zip(self._arrays, self._headers, sizes, strict=True):
                write_at(draft.source.descriptor(), memoryview(header), position)
                position += len(header)
                self._storage = new_storage(position, nbytes)
                views[array.name] = View.dense(self._storage, array.dtype, array.shape)
                position += nbytes
        return views

    def finish(self, draft: Draft) -> None:
        """Writes whatever the format puts after the data, and waits for all the writes."""
        with disk_errors("write it", self.target.path, draft.source.hint):
            if self._storage:
                self._storage.finish()
        draft.settle()

    def _storage_maker(self, draft: Draft, flows: bool) -> Callable[[int, int], FileStorage]:
        """Returns a function that makes the next array's storage from the position and the size of its data."""
        if flows and isinstance(draft, StreamDraft) and draft.outlet:
            from tilecli.files.pipes import PipedResult

            return partial(PipedResult, draft.outlet)
        if self._form == "npz":
            from tilecli.files.npz_writing import ArchiveWriter

            return ArchiveWriter(draft.source, [array.name for array in self._arrays]).next_member
        return lambda start, nbytes: FileStorage(draft.source, start)

    def _make_headers(self, metadata: object) -> list[bytes]:
        """Returns the bytes that come just before each array's data."""
        if self._form == "npy":
            return [npy.header(array.dtype, array.shape) for array in self._arrays]
        if self._form == "npz":
            from tilecli.files import npz_writing

            return [npz_writing.member_header(array) for array in self._arrays]
        from tilecli.files import safetensors

        return [safetensors.header(self._arrays, metadata)] + [b""] * (len(self._arrays) - 1)

    def _require_replaceable(self) -> object:
        """Refuses to replace an archive, whatever its name, unless all its members are written again.

        Returns the archive's metadata.
        """
        path = self.target.path
        with disk_errors("see what it holds", path):
            source = DiskFile(path, os.open(path, os.O_RDONLY))
        form = formats.sniff(source)
        if form is None or form == "npy":
            return None
        from tilecli.files import archives

        try:
            index = archives.read_index(source, form)
        except InputError as error:
            message = f"it may hold other members, so it is not replaced: {error.message}"
            raise InputError(message, "write to another file") from None
        written = {array.name for array in self._arrays if form == self._form}
        if lost := [name for name in index.names if name not in written]:
            hint = "write to another file"
            if len(written) == len(index.names) == 1:
                hint += f", or replace that member by naming it, as in `{os.path.basename(path)}:{lost[0]}`"
            raise InputError(f"replacing it would lose what it holds: {listing(lost)}", hint)
        return index.metadata
