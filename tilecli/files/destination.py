"""Where a result goes, and what it may replace."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from tilecli.errors import InputError
from tilecli.files import formats, npy
from tilecli.files.atomic import Target, inherited_descriptor
from tilecli.files.failures import disk_errors, placed
from tilecli.files.layout import listing
from tilecli.files.sources import DiskFile, Source, reserve, write_at
from tilecli.files.spelling import split_output
from tilecli.files.storage import FileStorage, verify_unchanged
from tilecli.views import MOST_AXES, Shape, View
from tilecli_kernels.dtypes import DType

_DEFAULT_MEMBER = "result"


class Destination:
    def __init__(self, path: str, form: formats.Format = "npy", member: str = _DEFAULT_MEMBER) -> None:
        self.path, self.form, self.member = path, form, member

    @classmethod
    def parse(cls, spelling: str, folder: str = "") -> "Destination":
        path, member = split_output(spelling, folder)
        if member is not None and not (member and member.isprintable()):
            raise InputError(f"{member!r} cannot be the name of a member", f"write it as in `{path}:weights`", path)
        name = path.lower()
        form: formats.Format = "npz" if name.endswith(".npz") else "npy"
        return cls(path, "safetensors" if name.endswith(".safetensors") else form, member or _DEFAULT_MEMBER)

    @classmethod
    def replacing(cls, view: View) -> "Destination":
        """The file of an operand, for `--in-place`."""
        storage = view.memory if isinstance(view.memory, FileStorage) else None
        hint = "write the result to a new file with -o"
        if storage is None:
            raise InputError("--in-place replaces a floating-point .npy file, and this operand is no file", hint)
        if what := storage.irreplaceable or (inherited_descriptor(storage.path) is not None and "a stream"):
            raise InputError(f"--in-place replaces a floating-point .npy file, not {what}", hint, storage.path)
        return cls(storage.path)

    def validate(self, dtype: DType, shape: Shape) -> None:
        """Raises every refusal that needs no writing."""
        self._prepare(dtype, shape)

    @contextmanager
    def create(self, dtype: DType, shape: Shape, inputs: Sequence[View] = (), *, once: bool = False) -> Iterator[View]:
        """A dense view to fill. It reaches the destination on a clean exit, if the inputs are still unchanged.

        With `once`, one pass fills it and nothing reads it, so a pipe may be sent most of it sooner.
        """
        target, header = self._prepare(dtype, shape)
        files = [view.memory for view in inputs if isinstance(view.memory, FileStorage)]
        replaces_input = target.old is not None and any(file.source.comes_from(target.old) for file in files)
        if replaces_input and target.is_stream:
            raise InputError("it leads into an operand's file", "name the file after -o, to replace it", target.path)
        with target.draft(durable=replaces_input) as draft:
            with disk_errors("write it", target.path, draft.source.hint):
                nbytes, flows = math.prod(shape) * dtype.size, once and target.is_pipe and self.form != "npz"
                if not flows:
                    reserve(draft.source.descriptor(), len(header) + nbytes)
                write_at(draft.source.descriptor(), memoryview(header), 0)
            storage = _piped(draft.source, len(header), nbytes) if flows else self._storage(draft.source, len(header))
            yield View.dense(storage, dtype, shape)
            with disk_errors("write it", target.path, draft.source.hint):
                storage.finish()
            draft.settle()
            # These come last, to leave another writer the least time to slip in.
            verify_unchanged(inputs)
            if target.has_changed():
                self._prepare(dtype, shape)

    def _storage(self, source: Source, start: int) -> FileStorage:
        if self.form != "npz":
            return FileStorage(source, start)
        from tilecli.files import npz

        return npz.NewMember(source, start, self.member)

    def _prepare(self, dtype: DType, shape: Shape) -> tuple[Target, bytes]:
        target = Target(self.path)
        with placed(target.path):
            if target.inherited is not None and os.isatty(target.inherited):
                raise InputError("it is a terminal, and a result is binary", "redirect it, or leave -o out to preview")
            if len(shape) > MOST_AXES:
                raise InputError(f"the result has {len(shape)} axes, and the limit is {MOST_AXES}", "merge some axes")
            metadata = self._require_replaceable() if target.old and not target.is_stream else None
            if self.form == "npy":
                return target, npy.header(dtype, shape)
            if self.form == "npz":
                from tilecli.files import npz

                return target, npz.header(self.member, dtype, shape)
            from tilecli.files import safetensors

            return target, safetensors.header(self.member, dtype, shape, metadata)

    def _require_replaceable(self) -> object:
        """An archive, whatever its name, gives way only if it holds just this member. Returns its metadata."""
        with disk_errors("see what it holds", self.path):
            source = DiskFile(self.path, os.open(self.path, os.O_RDONLY))
        form = formats.sniff(source)
        if form is None or form == "npy":
            return None
        from tilecli.files import archives

        try:
            index = archives.read_index(source, form)
        except InputError as error:
            message = f"it may hold other members, so it is not replaced: {error.message}"
            raise InputError(message, "remove it, or write to another file") from None
        others = [name for name in index.names if name != self.member or form != self.form]
        if others:
            sole = form == self.form and len(index.names) == 1
            hint = "write to another file" + (
                f", or replace that member with `{self.path}:{others[0]}`" if sole else ""
            )
            raise InputError(f"replacing it would lose what it holds: {listing(others)}", hint)
        return index.metadata


def _piped(source: Source, start: int, nbytes: int) -> FileStorage:
    from tilecli.files.pipes import Outlet, PipedResult

    return PipedResult(cast(Outlet, source), start, nbytes)
