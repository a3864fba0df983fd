"""Splits `PATH[:MEMBER][@TYPE[:SHAPE]][INDEX]`. A name may hold `:`, `@` and `[`, so what exists decides its end."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tilecli.errors import InputError, suggestion
from tilecli.files.failures import as_written
from tilecli.files.layout import brief, checked_shape
from tilecli.views import Shape
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_LONGEST_PATH = 4096
_TYPE = re.compile(r"@(\w+)(?::([^@/]*))?\Z")
_ARCHIVE_AND_NAME = re.compile(r"(.*?\.(?:npz|safetensors)):(.*)", re.IGNORECASE | re.DOTALL)
_MODEL_AND_NAME = re.compile(r"(.*?(?:/|\.safetensors\.index\.json)):(.+)", re.DOTALL)
# One pair of brackets at the end, or just before a last `@TYPE`. Those after a `:` hold a raw dump's shape.
_INDEX = re.compile(r"(?<!:)\[([^\[\]/]*|[^\[\]/]*\[[^\[\]/]*\][^\[\]/]*)\](@\w+)?\Z")
INDEX_SUFFIX = ".safetensors.index.json"


class Retyping(NamedTuple):
    """The `@TYPE[:SHAPE]` of an operand."""

    dtype: DType
    # A shape makes the file a raw dump.
    shape: Shape | None


def located(path: str, folder: str) -> str:
    """Returns a path as seen from the current folder, given one that is relative to `folder` or starts with `~/`."""
    if path.startswith("~/") and not os.path.lexists(os.path.join(folder, "~")):
        return os.path.expanduser(path)  # no shell does that in a batch file, or after `--output=`
    return path if path == "-" or not path else os.path.join(folder, path)


def _cuts(spelling: str, marks: str) -> Iterator[int]:
    """Yields the positions at which a path may end, the longest path first."""
    return (at for at in range(min(len(spelling) - 1, _LONGEST_PATH), 0, -1) if spelling[at] in marks)


def split_operand(spelling: str, folder: str = "") -> tuple[str, str]:
    """Returns the path of the file or the model's folder, and the rest, which is empty or starts with one of `:@[`."""
    whole = located(spelling, folder)
    if os.path.lexists(whole):
        return whole, ""
    for at in _cuts(spelling, ":@["):
        path, rest = located(spelling[:at], folder), spelling[at:]
        if rest.startswith("[") and split_indexes(rest)[0][:1] not in ("", "@"):
            continue
        if path == "-" or (os.path.lexists(path) and (not os.path.isdir(path) or _names_a_member(path, rest))):
            return path, rest
    # No such file yet, but an earlier job of a batch may write it, and a message should name the right thing.
    path = split_indexes(spelling)[0] or spelling
    if (retyped := _TYPE.search(path)) and retyped[1].lower() in dtypes.BY_NAME:
        path = path[: retyped.start()]
    if named := _ARCHIVE_AND_NAME.match(path) or _MODEL_AND_NAME.match(path):
        path = named[1]
    return located(path, folder), spelling[len(path) :]


def _names_a_member(folder: str, rest: str) -> bool:
    """Without the slash of `model/:NAME`, the folder must look like a model's, as `data:x.npy` may be a new file."""
    return rest.startswith(":") and (folder.endswith("/") or looks_like_a_model(folder))


def looks_like_a_model(folder: str) -> bool:
    marks = ("config.json", "model.safetensors", f"model{INDEX_SUFFIX}", "snapshots")
    return any(os.path.exists(os.path.join(folder, mark)) for mark in marks)


def split_indexes(text: str, is_name: Callable[[str], bool] = lambda text: False) -> tuple[str, list[str]]:
    """Returns the text without its indexes, and what each pair of brackets holds. It stops at a name that exists."""
    indexes: list[str] = []
    while "]" in text and not is_name(text) and (found := _INDEX.search(text[-_LONGEST_PATH:])):
        indexes.insert(0, found[1])
        text = text[: -len(found[0])] + (found[2] or "")
    return text, indexes


def split_output(spelling: str, folder: str = "") -> tuple[str, str | None]:
    """Returns the file's path, and the member's name if one is given."""
    whole = located(spelling, folder)
    named = _ARCHIVE_AND_NAME.match(spelling)
    if not named or os.path.lexists(whole) or ("/" in named[2] and os.path.isdir(os.path.dirname(whole))):
        return as_written(whole), None
    return as_written(located(named[1], folder)), named[2]


def plausible_slips(wrong: str, names: Iterable[str]) -> Iterator[str]:
    """Yields the names that have the same numbers in them as a wrong one: `layer11` is no slip for `layer12`."""

    def numbers(name: str) -> list[str]:
        return [digits.lstrip("0") for digits in re.findall("[0-9]+", name)]

    wanted = numbers(wrong)
    return (name for name in names if numbers(name) == wanted)


def split_type(rest: str) -> tuple[str | None, Retyping | None]:
    """Splits what follows an operand's path into the member's name and the `@` part."""
    found = _TYPE.search(rest)
    if not found:
        if rest.startswith("@"):
            raise InputError(f"`{brief(rest)}` is not a type", "write `@e4m3`, or `@f32:128x256` for a raw dump")
        return rest[1:] or None, None
    member, name = rest[: found.start()], found[1].lower()
    if name not in dtypes.BY_NAME and member.startswith(":"):
        return rest[1:], None
    if name not in dtypes.BY_NAME:
        raise InputError(f"there is no type `{brief(name)}`", suggestion(name[:50], (t.name for t in dtypes.ALL)))
    if member.startswith("@"):
        raise InputError(f"`{brief(rest)}` gives more than one type", "give one")
    dtype = dtypes.BY_NAME[name]
    return member[1:] or None, Retyping(dtype, None if found[2] is None else _shape(found[2], dtype))


def _shape(text: str, dtype: DType) -> Shape:
    extents = re.split("[xX,\N{MULTIPLICATION SIGN}]", text.strip("()[] ").removesuffix(","))
    if not all(re.fullmatch("[0-9]{1,30}", extent.strip()) for extent in extents):
        raise InputError(f"`{brief(text)}` is not a shape", f"write it as in `@{dtype.name}:128x256`")
    return checked_shape([int(extent) for extent in extents], dtype.size)
