"""One output file of a job, and what it may replace."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tilecli.errors import InputError
from tilecli.files import formats
from tilecli.files.atomic import Draft, StreamDraft, Target
from tilecli.files.contents import Contents, Verbatim
from tilecli.files.failures import disk_errors, placed
from tilecli.files.layout import NamedArray, listing
from tilecli.files.sources import DiskFile
from tilecli.views import MOST_AXES, View

if TYPE_CHECKING:
    from tilecli.files.archives import Index


class OutputFile:
    """A .npy file of one array, or an archive of any number. The constructor refuses one that cannot be written."""

    def __init__(
        self, target: Target, form: formats.Format, arrays: Sequence[NamedArray | Verbatim], metadata: object = None
    ) -> None:
        """Without `metadata`, that of the file that it replaces carries over."""
        self.target, self._form, self._arrays = target, form, list(arrays)
        with placed(target.path):
            if target.inherited is not None and os.isatty(target.inherited):
                raise InputError("it is a terminal, and a result is binary", "redirect it, or leave -o out to preview")
            if (rank := max((len(array.shape) for array in arrays), default=0)) > MOST_AXES:
                raise InputError(f"the result has {rank} axes, and the limit is {MOST_AXES}", "merge some axes")
            old_metadata = self._require_replaceable() if target.old and not target.is_stream else None
            self._contents = Contents(form, arrays, old_metadata if metadata is None else metadata)

    def check_again(self) -> None:
        """Repeats the constructor's refusals, if another writer has changed the file since."""
        if self.target.has_changed():
            OutputFile(Target(self.target.path), self._form, self._arrays)

    def lay_out(self, draft: Draft, may_flow: bool) -> Mapping[str, View]:
        """Claims the space and writes the headers. Returns a dense view to fill for each array, by its name."""
        flows = may_flow and self.target.is_pipe and self._contents.can_flow
        with disk_errors("write it", self.target.path, draft.source.hint):
            if not (flows and isinstance(draft, StreamDraft) and draft.outlet):
                return self._contents.lay_out(draft.source)
            from tilecli.files.pipes import PipedResult

            return self._contents.lay_out(draft.source, partial(PipedResult, draft.outlet))

    def finish(self, draft: Draft) -> None:
        """Writes whatever the format puts after the data, and waits for all the writes."""
        with disk_errors("write it", self.target.path, draft.source.hint):
            self._contents.finish()
        draft.settle()

    def _require_replaceable(self) -> object:
        """Refuses to replace an archive, whatever its name, unless all its members are written again.

        Returns the archive's metadata.
        """
        path = self.target.path
        form, index = index_to_replace(path)
        if index is None:
            return None
        written = {array.name for array in self._arrays if form == self._form}
        if lost := [name for name in index.names if name not in written]:
            hint = "write to another file"
            if len(written) == len(index.names) == 1:
                hint += f", or replace that member by naming it, as in `{os.path.basename(path)}:{lost[0]}`"
            raise InputError(f"replacing it would lose what it holds: {listing(lost)}", hint)
        return index.metadata


def index_to_replace(path: str) -> "tuple[formats.Format | None, Index | None]":
    """Returns the format of a file that is about to be replaced, and its index if it is an archive."""
    with disk_errors("see what it holds", path):
        source = DiskFile(path, os.open(path, os.O_RDONLY))
    form = formats.sniff(source)
    if form is None or form == "npy":
        return form, None
    from tilecli.files import archives

    try:
        return form, archives.parse_index(source, form)
    except InputError as error:
        message = f"it may hold other members, so it is not replaced: {error.message}"
        raise InputError(message, "write to another file", path) from None
