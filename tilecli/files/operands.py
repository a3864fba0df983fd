"""From an operand's spelling to a view of its elements. Only headers are read."""

import os
from contextlib import suppress

from tilecli.errors import InputError
from tilecli.files import formats, npy
from tilecli.files.failures import disk_errors, placed
from tilecli.files.inputs import open_source
from tilecli.files.layout import Layout
from tilecli.files.readahead import ReadAhead
from tilecli.files.sources import Cursor, DiskFile, Source
from tilecli.files.spelling import Retyping, split_operand, split_type
from tilecli.files.storage import FileStorage
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


def operand_path(spelling: str, folder: str = "") -> str:
    """The file that an operand names, whether it exists yet or not."""
    return split_operand(spelling, folder)[0]


def member_spellings(spelling: str, folder: str = "") -> list[str]:
    """An operand for each member of an archive of several; anything else as it is, for `open_array` to judge."""
    path, rest = split_operand(spelling, folder)
    if not rest and path != "-" and os.path.isfile(path):
        with suppress(InputError):
            source = open_source(path)
            if (form := formats.sniff(source)) and form != "npy":
                from tilecli.files import archives

                if len(names := archives.read_index(source, form).names) > 1:
                    return [f"{spelling}:{name}" for name in names]
    return [spelling]


def open_array(spelling: str, folder: str = "") -> View:
    path, rest = split_operand(spelling, folder)
    source = open_source(path)
    try:
        with placed(source.path), disk_errors("read it", source.path):
            layout, storage, retyping = _open(source, rest)
            dtype = _retyped(layout, retyping.dtype) if retyping else _own_type(layout, path + rest)
    finally:
        source.rest()
    storage.irreplaceable = storage.irreplaceable or _why_irreplaceable(source, layout, dtype)
    if isinstance(storage.source, DiskFile):
        storage.read_ahead = ReadAhead(storage.start, storage.start + layout.nbytes)
    strides = c_strides(layout.shape[::-1])[::-1] if layout.fortran else c_strides(layout.shape)
    return View(storage, dtype, layout.shape, strides, 0, layout.swapped)


def _open(source: Source, rest: str) -> tuple[Layout, FileStorage, Retyping | None]:
    member, retyping = split_type(rest)
    if retyping and retyping.shape is not None and member is None:
        layout = Layout(retyping.dtype, retyping.dtype.size, retyping.shape)
        _require_dump(source, layout)
        return layout, FileStorage(source, 0, "a raw dump"), None
    form = formats.sniff(source)
    if form is None:
        raise formats.refusal(source)
    if form == "npy":
        if member is not None:
            raise InputError(f"it is a .npy file, so it has no member `{member}`", "name the file alone")
        layout, start = npy.read_header(Cursor(source).read)
        source.expect(start, layout.nbytes)
        return layout, FileStorage(source, start), retyping
    from tilecli.files import archives

    index = archives.read_index(source, form)
    if retyping and rest.startswith(":") and rest[1:] in index.names:
        member, retyping = rest[1:], None
    if retyping and retyping.shape is not None:
        raise InputError("a member has a shape of its own", f"give only the type: `@{retyping.dtype.name}`")
    name = archives.choose(index, member, source.path)
    with placed(f"{source.path}:{name}"):
        layout, storage = index.open(source, name)
    storage.irreplaceable = "a member of an archive"
    return layout, storage, retyping


def _why_irreplaceable(source: Source, layout: Layout, dtype: DType) -> str | None:
    """Of a .npy file that is read as `dtype`."""
    stored = layout.dtype or dtype
    if not (isinstance(source, DiskFile) and source.location):
        return "a stream"
    if not stored.is_inexact:
        return f"an array of {stored.numpy_name}"
    return None if stored == dtype or layout.is_untyped else "a file of another type"


def _require_dump(source: Source, layout: Layout) -> None:
    if isinstance(source, DiskFile) and source.size() != layout.nbytes:
        form, (count, odd) = formats.sniff(source), divmod(source.size(), layout.width)
        hint = "check the type" if odd else f"it holds {count:,} elements of that type; check the shape"
        raise InputError(
            f"it has {source.size():,} bytes, and that type and shape take {layout.nbytes:,}",
            f"it is a .{form} file, which gives its own shape: leave the shape out" if form else hint,
        )
    source.expect(0, layout.nbytes)


def _own_type(layout: Layout, spelling: str) -> DType:
    if layout.dtype:
        return layout.dtype
    if not layout.is_untyped:
        raise InputError(f"its type `{layout.spelling}` is not supported", f"`{spelling}@uint8` reads its bits")
    fitting = " or ".join(f"`{spelling}@{dtype.name}`" for dtype in dtypes.FLOATS if dtype.size == layout.width)
    raise InputError(f"its elements are untyped bytes (`{layout.spelling}`)", f"say which type they are: {fitting}")


def _retyped(layout: Layout, dtype: DType) -> DType:
    if dtype.size != layout.width:
        raise InputError(
            f"its elements have {8 * layout.width} bits, and {dtype.name} has {8 * dtype.size}",
            "`@` reads the same bits as another type; to convert the values, use --dtype or `tilecli cast`",
        )
    return dtype
