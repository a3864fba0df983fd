"""Where a job's results go. They appear together and whole, or not at all."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Protocol, TypeVar

from tilecli.errors import InputError
from tilecli.files import formats, locks
from tilecli.files.atomic import Target, inherited_descriptor
from tilecli.files.commits import commit
from tilecli.files.failures import absolute, changed
from tilecli.files.layout import NamedArray
from tilecli.files.outputs import OutputFile
from tilecli.files.sources import DiskFile
from tilecli.files.spelling import looks_like_a_model, split_indexes, split_output
from tilecli.files.storage import FileStorage, verify_unchanged
from tilecli.views import Shape, View
from tilecli_kernels.dtypes import DType

_DEFAULT_MEMBER = "result"


class Destination(NamedTuple):
    """A file, a stream or a member of an archive, to which one array is written."""

    path: str
    form: formats.Format = "npy"
    member: str = _DEFAULT_MEMBER
    # Whether it is the operand of `--in-place`, which is a .npy file whatever its suffix says.
    is_operand: bool = False

    @classmethod
    def parse(cls, spelling: str, folder: str = "") -> "Destination":
        """Reads the value of `-o`. The suffix chooses the format, and a relative path starts at `folder`."""
        path, member = split_output(spelling, folder)
        if member is not None and not (member and member.isprintable()):
            raise InputError(f"{member!r} cannot be the name of a member", "end it with a name, as in `:weights`", path)
        if "]" in spelling and not os.path.lexists(path if member is None else f"{path}:{member}"):
            _refuse_a_part(spelling, member)
        parent, name = os.path.split(path)
        if name.startswith(":") and parent and looks_like_a_model(parent) and not os.path.lexists(path):
            hint = "to change one member, run on the whole model with --include NAME"
            raise InputError("a model's folder is written whole, not one member of it", hint, path)
        name = name.lower()
        form: formats.Format = "npz" if name.endswith(".npz") else "npy"
        return cls(path, "safetensors" if name.endswith(".safetensors") else form, member or _DEFAULT_MEMBER)

    @classmethod
    def replacing(cls, view: View) -> "Destination":
        """Returns the file of an operand, for `--in-place`."""
        storage = view.memory if isinstance(view.memory, FileStorage) else None
        hint = "write the result to a new file with -o"
        if storage is None:
            raise InputError("--in-place replaces a .npy file of numbers, and this operand is no file", hint)
        if what := storage.irreplaceable or (inherited_descriptor(storage.path) is not None and "a stream"):
            raise InputError(f"--in-place replaces a .npy file of numbers, not {what}", hint, storage.path)
        return cls(storage.path, is_operand=True)

    def replaces_any(self, views: Sequence[View]) -> bool:
        """Tells whether writing here would replace a file that one of these views is read from."""
        files = _disk_files(views)
        if not files or inherited_descriptor(self.path) is not None or not os.path.lexists(self.path):
            return False
        with suppress(OSError):
            status = os.stat(self.path)
            if any(file.is_at(status) for file in files):
                return True
        # The names count too, because another writer may have renamed a new file over the one that was opened.
        real_path = os.path.realpath(absolute(self.path))
        return any(file.location and os.path.realpath(file.location) == real_path for file in files)

    def validate(self, dtype: DType, shape: Shape) -> None:
        """Does what `validate_outputs` does, for this destination alone."""
        validate_outputs([Output(self, dtype, shape)])

    @contextmanager
    def create(self, dtype: DType, shape: Shape, inputs: Sequence[View] = (), *, once: bool = False) -> Iterator[View]:
        """Does what `create_outputs` does, for this destination alone."""
        with create_outputs([Output(self, dtype, shape)], inputs, once=once) as (view,):
            yield view


class Output(NamedTuple):
    """One result of a job, and where it goes."""

    destination: Destination
    dtype: DType
    shape: Shape


def validate_outputs(outputs: Sequence[Output]) -> None:
    """Raises every refusal of `create_outputs` that can be found without writing."""
    _output_files(outputs)


@contextmanager
def create_outputs(
    outputs: Sequence[Output], inputs: Sequence[View] = (), *, once: bool = False
) -> Iterator[list[View]]:
    """Yields a dense view to fill for each output. A clean exit commits them all, if the inputs are still unchanged.

    Outputs that name different members of one archive are written to one file. Any other two that lead to the same file
    are refused. `once` promises that one pass fills the views and that nothing reads them, so a pipe is fed early.
    """
    files, file_of = _output_files(outputs)
    input_files = _disk_files(inputs)
    updated = {file for file in files if (old := file.target.old) and any(each.is_at(old) for each in input_files)}
    for file in updated:
        if file.target.is_stream:
            hint = "name the file after -o, to replace it"
            raise InputError("it leads into an operand's file", hint, file.target.path)

    def check() -> None:
        verify_unchanged(inputs)
        for file in files:
            if file in updated and file.target.has_changed():
                raise changed(file.target.path)
            file.check_again()

    with ExitStack() as stack:
        drafts, views = {file: file.target.new_draft(durable=file in updated) for file in files}, {}
        for file, draft in drafts.items():
            stack.callback(draft.close)
            draft.open()
            views[file] = file.lay_out(draft, may_flow=once)
        yield [views[file][output.destination.member] for file, output in zip(file_of, outputs, strict=True)]
        for file, draft in drafts.items():
            file.finish(draft)
        if drafts:
            commit(list(drafts.values()), check)


def _output_files(outputs: Sequence[Output]) -> tuple[list[OutputFile], list[OutputFile]]:
    """Returns the distinct files that the outputs go to, and the file of each output."""
    groups: dict[Hashable, tuple[Target, Destination, dict[str, NamedArray]]] = {}
    keys = []
    for destination, dtype, shape in outputs:
        target = Target(destination.path)
        if destination.form == "npy" and not (destination.is_operand or destination.path.endswith(".npy")):
            from tilecli.files.foreign_outputs import require_own_suffix

            require_own_suffix(destination.path, dtype, shape)
        keys.append((target.old.st_dev, target.old.st_ino) if target.old else target.real_path)
        first_target, first, arrays = groups.setdefault(keys[-1], (target, destination, {}))
        is_same_archive = first.form == destination.form != "npy" and (
            target.is_stream or target.real_path == first_target.real_path
        )
        if arrays and (not is_same_archive or destination.member in arrays):
            raise _written_twice(first, destination, is_same_archive)
        arrays[destination.member] = NamedArray(destination.member, dtype, shape)
    if len(streams := [target.path for target, _, _ in groups.values() if target.is_stream]) > 1:
        message = f"another result goes to {streams[0]}, and two streams cannot be written both or neither"
        raise InputError(message, "write one of them to a file", streams[1])
    files = {key: OutputFile(target, first.form, [*arrays.values()]) for key, (target, first, arrays) in groups.items()}
    return list(files.values()), [files[key] for key in keys]


def _refuse_a_part(spelling: str, member: str | None) -> None:
    """Refuses `-o 'x.npy[0:10]'`, which would make a file of that very name. A member may be called `w[0]`."""
    whole, indexes = split_indexes(spelling)
    if indexes and (whole.lower().endswith((".npy", ".npz", ".safetensors")) or (member and ":" in indexes[-1])):
        raise InputError("a result is a whole array, and cannot go to a part of one", "write a new file", spelling)


def _written_twice(first: Destination, second: Destination, is_same_archive: bool) -> InputError:
    if is_same_archive:
        hint = f"give each its own member, as in `{os.path.basename(second.path)}:NAME`"
        return InputError(f"two results would be its member `{second.member}`", hint, second.path)
    alias = "" if first.path == second.path else f", which is also `{first.path}`"
    return InputError(f"two results would go to this file{alias}", "give each its own file", second.path)


def _disk_files(views: Sequence[View]) -> list[DiskFile]:
    sources = (view.memory.source for view in views if isinstance(view.memory, FileStorage))
    return [file for source in sources if (file := source.disk_file)]


class _Request(Protocol):
    @property
    def arrays(self) -> Sequence[View]: ...

    @property
    def destination(self) -> Destination | None: ...


_AnyRequest = TypeVar("_AnyRequest", bound=_Request)


@contextmanager
def in_turn(
    open_request: Callable[[], _AnyRequest],
    destinations_of: Callable[[_AnyRequest], Iterable[Destination | None]] = lambda request: [request.destination],
) -> Iterator[_AnyRequest]:
    """Yields a job's request. If the job replaces one of its own inputs, other writers of its files wait meanwhile.

    Such a job first waits for its turn, then calls `open_request` again, to see what the writer before it left.
    """
    request = open_request()
    destinations = [each for each in destinations_of(request) if each]
    if any(each.replaces_any(request.arrays) for each in destinations):
        with locks.locked(each.path for each in destinations if inherited_descriptor(each.path) is None):
            yield open_request()
    else:
        yield request
