"""Opens an operand, given its spelling, as a view of its elements. Only headers are read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from typing import TYPE_CHECKING

from tilecli.errors import InputError
from tilecli.files import formats, npy
from tilecli.files.failures import disk_errors, placed
from tilecli.files.inputs import open_source
from tilecli.files.layout import Layout, brief
from tilecli.files.readahead import ReadAhead
from tilecli.files.sources import ByteSource, Cursor, DiskFile
from tilecli.files.spelling import INDEX_SUFFIX, Retyping, split_indexes, split_operand, split_type
from tilecli.files.storage import CheckpointError, FileStorage
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from tilecli.files.archives import Index


def operand_path(spelling: str, folder: str = "") -> str:
    """Returns the path of the file that an operand names, whether it exists yet or not."""
    return split_operand(spelling, folder)[0]


def open_array(spelling: str, folder: str = "") -> View:
    """Returns a view of the array that an operand names. A relative path starts at `folder`.

    Raises `CheckpointError` for a model, or an archive of several members, unless one of them is named.
    """
    path, rest = split_operand(spelling, folder)
    path_spelling = spelling.removesuffix(rest)
    if path.endswith(INDEX_SUFFIX) or os.path.isdir(path):
        return _open_in_model(path, path_spelling, rest)
    with reading(open_source(path, folder)) as source:
        return _open(source, path_spelling, rest)


def _open_in_model(path: str, path_spelling: str, rest: str) -> View:
    from tilecli.files import archives, foreign, models

    if not rest:
        if not models.has_weights(path):
            raise foreign.folder_refusal(path)
        hint = f"name a member, as in `{path_spelling}:NAME`; `tilecli info {path_spelling}` lists them"
        raise CheckpointError("it is a whole model, not one array", hint, path)
    with placed(path):
        plain = split_type(split_indexes(rest)[0])[0]
        if plain is None:
            raise InputError(f"`{brief(rest)}` needs one array", f"name a member, as in `{path_spelling}:NAME{rest}`")
    names: list[str] = []
    for shard in models.shard_paths(path, plain):
        with reading(open_source(shard)) as source:
            index = _index_of(source)
            if index is None:
                raise foreign.refusal(source, shard)
            if _names_a_member(split_indexes(rest, partial(_names_a_member, index=index))[0], index):
                return _open(source, path_spelling, rest)
            names += index.names
    if not names:
        raise foreign.folder_refusal(path)
    with placed(path):
        raise archives.no_such_member(plain, names)


def _names_a_member(rest: str, index: "Index") -> bool:
    return rest.startswith(":") and (rest[1:] in index.names or rest[1:].rpartition("@")[0] in index.names)


@contextmanager
def reading(source: ByteSource) -> Iterator[ByteSource]:
    """Names the source in any error, and closes it afterwards, until its data is wanted."""
    try:
        with placed(source.path), disk_errors("read it", source.path):
            yield source
    finally:
        source.rest()


def _index_of(source: ByteSource) -> "Index | None":
    """Returns the index of an archive of arrays, and None for any other file."""
    form = formats.sniff(source)
    if form is None or form == "npy":
        return None
    from tilecli.files import archives, foreign

    index = archives.read_index(source, form)
    return None if foreign.archive_refusal(index.names, source) else index


def _open(source: ByteSource, path_spelling: str, rest: str) -> View:
    """`path_spelling` is the path as the user wrote it, and `rest` is what follows it."""
    if "]" not in rest:
        return _open_whole(source, path_spelling, rest)
    index = _index_of(source) if rest.startswith(":") else None
    rest, indexes = split_indexes(rest, lambda text: index is not None and _names_a_member(text, index))
    try:
        view = _open_whole(source, path_spelling, rest)
    except CheckpointError as error:  # an index is for one array
        raise InputError(error.message, error.hint) from None
    if indexes:
        storage: FileStorage = view.memory
        storage.is_part, storage.whole_archive, storage.read_ahead = True, None, None
        storage.irreplaceable = "a part of an array"
    return part_of(view, indexes)


def part_of(view: View, indexes: Sequence[str]) -> View:
    """Returns the view after each of the indexes that `split_indexes` gave."""
    from tilecli.files import indexing

    for text in indexes:
        view = indexing.indexed(view, indexing.parse_index(text))
    return view


def _open_whole(source: ByteSource, path_spelling: str, rest: str) -> View:
    member, retyping = split_type(rest)
    if retyping and retyping.shape is not None and member is None:
        layout = Layout(retyping.dtype, retyping.dtype.size, retyping.shape)
        _require_dump(source, layout)
        return view_of(layout, FileStorage(source, 0, "a raw dump"), None, path_spelling)
    form = formats.sniff(source)
    if form is None:
        from tilecli.files import foreign

        raise foreign.refusal(source, path_spelling)
    if form == "npy":
        if member is not None:
            raise InputError(f"it is a .npy file, so it has no member `{member}`", "name the file alone")
        layout, start = npy.read_header(_reader(source))
        if not (layout.width or layout.refusal):
            layout = layout.fitted_to(source.size() - start)
        if not layout.refusal:
            source.expect(start, layout.nbytes)
        return view_of(layout, FileStorage(source, start), retyping, path_spelling)
    from tilecli.files import archives

    index = archives.read_index(source, form)
    if retyping and rest.startswith(":") and rest[1:] in index.names:
        member, retyping = rest[1:], None
    if retyping and retyping.shape is not None:
        raise InputError("a member has a shape of its own", f"give only the type: `@{retyping.dtype.name}`")
    try:
        name = archives.choose(index, member, source, path_spelling)
    except CheckpointError as error:
        raise InputError(error.message, error.hint) if rest else error from None
    with placed(f"{source.path}:{name}"):
        layout, storage = _open_member(index, source, name)
        storage.whole_archive = None if rest else source
        return view_of(layout, storage, retyping, f"{path_spelling}:{name}")


def _reader(source: ByteSource) -> Callable[[int], bytes]:
    """A disk gives a whole header in one call. A pipe is not asked for bytes that may never come."""
    return BufferedReader(Cursor(source), 512).read if isinstance(source, DiskFile) else Cursor(source).read


def _open_member(index: "Index", source: ByteSource, name: str) -> tuple[Layout, FileStorage]:
    layout, storage = index.open(source, name)
    storage.irreplaceable = "a member of an archive"
    return layout, storage


def view_of(layout: Layout, storage: FileStorage, retyping: Retyping | None, spelling: str) -> View:
    """Returns an array's view, or refuses its type. `spelling` names the array without any `@`, for hints."""
    if layout.refusal:
        raise InputError(*layout.refusal)
    dtype = _retyped(layout, retyping.dtype, spelling) if retyping else layout.dtype
    if dtype is None:
        what = "are untyped bytes" if layout.is_untyped else "have a type that tilecli does not support"
        what = {"M8": "are dates, not numbers", "m8": "are time spans, not numbers"}.get(layout.stored_type[:2], what)
        raise InputError(f"its elements {what} (`{brief(layout.stored_type)}`)", _typing_hint(layout, spelling))
    storage.irreplaceable = storage.irreplaceable or _why_irreplaceable(storage.source, layout, dtype)
    if isinstance(storage.source, DiskFile) and not layout.packed_bits:
        storage.read_ahead = ReadAhead(storage.start, storage.start + layout.nbytes)
    strides = c_strides(layout.shape[::-1])[::-1] if layout.fortran else c_strides(layout.shape)
    return View(storage, dtype, layout.shape, strides, 0, layout.swapped and dtype.size > 1)


def _retyped(layout: Layout, dtype: DType, spelling: str) -> DType:
    if layout.width not in (0, dtype.size):
        converting = "`@` reads the same bits as another type; to convert the values, leave it out and use --dtype"
        message = f"its elements have {8 * layout.width} bits, and {dtype.name} has {8 * dtype.size}"
        raise InputError(message, converting if layout.dtype else _typing_hint(layout, spelling))
    return dtype


def _typing_hint(layout: Layout, spelling: str) -> str:
    """Says how to read elements whose type is not one of tilecli's. It never offers a type that would misread them."""
    stored, bits = layout.stored_type, 8 * layout.width
    fitting = " or ".join(f"`{spelling}@{dtype.name}`" for dtype in dtypes.FLOATS if dtype.size == layout.width)
    if layout.width == 1:
        fitting += f", or likewise {', '.join(f'`@{dtype.name}`' for dtype in dtypes.STORAGE_ONLY)}"
    if stored.startswith(("M8", "m8")):
        return f"`{spelling}@int64` reads them as counts of their unit"
    if stored in ("f12", "f16", "c24", "c32"):
        return f"they are long doubles; save `.astype({'float' if stored[0] == 'f' else 'complex'})` of them"
    if layout.is_untyped and fitting:
        return f"say which type they are: {fitting}"
    converting = "have the program that wrote it save f32 or f64"
    if bits not in (8, 16, 32, 64):
        return converting
    return (
        f"{converting}; or `{spelling}@uint{bits}` reads their bits, and `@TYPE` their values if they are of that type"
    )


def _why_irreplaceable(source: ByteSource, layout: Layout, dtype: DType) -> str | None:
    """Says what a .npy file that is read as `dtype` is, if `--in-place` may not replace it."""
    stored = layout.dtype or dtype
    if not (isinstance(source, DiskFile) and source.location):
        return "a stream"
    if stored == dtypes.BOOL or (stored.is_integer and stored != dtype):
        return f"an array of {stored.numpy_name}"
    return None if layout.dtype == dtype or layout.is_untyped else "a file of another type"


def _require_dump(source: ByteSource, layout: Layout) -> None:
    """Refuses a raw dump whose size is not that of its type and shape."""
    if isinstance(source, DiskFile) and source.size() != layout.nbytes:
        form, (count, odd) = formats.sniff(source), divmod(source.size(), layout.width)
        hint = "check the type" if odd else f"it holds {count:,} elements of that type; check the shape"
        raise InputError(
            f"it has {source.size():,} bytes, and that type and shape take {layout.nbytes:,}",
            f"it is a .{form} file, which gives its own shape: leave the shape out" if form else hint,
        )
    source.expect(0, layout.nbytes)
