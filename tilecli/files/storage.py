"""The memory behind a view of an array in a file."""

import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from tilecli.errors import InputError
from tilecli.files import runs
from tilecli.files.failures import changed, disk_error, disk_errors
from tilecli.files.layout import listing
from tilecli.files.readahead import ReadAhead
from tilecli.files.sources import ByteSource, Scratch, reserve
from tilecli.views import Shape, Storage, View
from tilecli_kernels.dtypes import DType


class FileStorage:
    """An array's elements in a source, with element 0 at byte `start`.

    It is a `Storage`, but does not inherit from that protocol, which would make `isinstance` slow.
    """

    # Whether the operand is an indexed part of the array.
    is_part = False
    # The archive that the operand names, if it names no member and this is the only one.
    whole_archive: ByteSource | None = None

    def __init__(self, source: ByteSource, start: int = 0, irreplaceable: str | None = None) -> None:
        self.source, self.start = source, start
        # What this is, such as "a raw dump", if `--in-place` may not replace it.
        self.irreplaceable = irreplaceable
        self.read_ahead: ReadAhead | None = None
        # Whether the first pass over it is known to be the last.
        self.may_flow = False
        # A file takes one write at a time. Threads that alternate run by run finish together, then leave it idle.
        self._turn = threading.Lock()

    @property
    def path(self) -> str:
        return self.source.path

    def read(self, view: View, into: memoryview) -> None:
        if into.nbytes:
            try:
                self._gather(view, into.cast("B"))
            except EOFError:
                raise changed(self.path) from None
            except OSError as error:
                raise disk_error(error, "read it", self.path) from error

    def write(self, view: View, data: memoryview) -> None:
        if data.nbytes:
            try:
                self._scatter(view, data.cast("B"))
            except OSError as error:
                raise disk_error(error, "write it", self.path, self.source.hint) from error

    def _gather(self, view: View, into: memoryview) -> None:
        pattern = runs.Runs.of(view, self.start)
        descriptor = self.source.descriptor(pattern.stop)
        if self.read_ahead:
            self.read_ahead.cover(descriptor, pattern, into.nbytes)
        runs.gather(descriptor, pattern, into)

    def _scatter(self, view: View, data: memoryview) -> None:
        pattern = runs.Runs.of(view, self.start)
        with self._turn if pattern.loops else nullcontext():
            runs.scatter(self.source.descriptor(), pattern, data)

    def flow(self) -> Storage | None:
        """Returns a quicker storage for one pass over every byte in order, if it has one. It needs `may_flow`."""
        return self.source.flow(self.start)

    def finish(self) -> None:
        """Writes whatever the file's format puts after its arrays, once all are filled. It may be called again."""

    def verify_unchanged(self) -> None:
        """Raises unless every read so far saw the same, whole file."""
        self.source.verify()


class CheckpointError(InputError):
    """One array was wanted, and the operand is a checkpoint. A command that takes checkpoints goes on from here."""

    # The archive, which cannot be opened again if it is a pipe. A folder or an index is found by `place`.
    source: ByteSource | None = None
    # In a batch, the `Checkpoint` that an earlier job will have written there.
    planned: Any = None

    @classmethod
    def listing(
        cls, names: Collection[str], spelling: str, path: str, source: ByteSource | None = None
    ) -> "CheckpointError":
        message = f"it holds {len(names):,} member{'s' * (len(names) > 1)}: {listing(names)}"
        error = cls(message, f"name one, as in `{spelling}:{next(iter(names), 'NAME')}`", path)
        error.source = source
        return error


def verify_unchanged(views: Iterable[View]) -> None:
    """Raises if the file of any view has changed or is damaged. A result counts only once this has passed."""
    for view in views:
        if isinstance(view.memory, FileStorage):
            view.memory.verify_unchanged()


def allow_flow(views: Sequence[View]) -> None:
    """Promises that one pass reads these inputs, so that a pipe among them needs no scratch file.

    An archive's member is left out, because its checksum may need a second pass.
    """
    files = [view.memory for view in views if isinstance(view.memory, FileStorage)]
    for file in files:
        is_alone = sum(other.source is file.source for other in files) == 1
        file.may_flow = type(file) is FileStorage and is_alone and not file.is_part


def scratch(dtype: DType, shape: Shape) -> View:
    """Returns an array of zeros in a temporary file with no name, which is freed with the last view of it."""
    source = Scratch("a temporary file")
    view = View.dense(FileStorage(source, irreplaceable="a temporary array"), dtype, shape)
    with disk_errors("write it", source.path, source.hint):
        reserve(source.descriptor(), view.nbytes)
    return view
