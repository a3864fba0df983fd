"""Files with named members, whichever their format."""

from typing import Protocol

from tilecli.errors import InputError, suggestion
from tilecli.files.formats import Format
from tilecli.files.layout import Layout, listing
from tilecli.files.sources import DiskFile, Source, Stamp
from tilecli.files.storage import FileStorage


class Index(Protocol):
    names: list[str]

    @property
    def metadata(self) -> object: ...

    def open(self, source: Source, name: str) -> tuple[Layout, FileStorage]: ...


# A batch takes many members from a few files, and would otherwise parse a file's whole header for each.
_recent: dict[Stamp, Index] = {}
_MOST_RECENT = 4
_REMEMBERED_FROM = 16


def read_index(source: Source, form: Format) -> Index:
    stamp = source.stamp if isinstance(source, DiskFile) else None
    if stamp and (known := _recent.get(stamp)):
        return known
    index: Index
    if form == "npz":
        from tilecli.files import npz

        index = npz.Index(source)
    else:
        from tilecli.files import safetensors

        index = safetensors.Index(source)
    if stamp and len(index.names) >= _REMEMBERED_FROM:
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        _recent[stamp] = index
    return index


def choose(index: Index, name: str | None, path: str) -> str:
    names = index.names
    if name is not None:
        for candidate in (name, name.removesuffix(".npy")):
            if candidate in names:
                return candidate
    if any(member.endswith(".pkl") for member in names):
        hint = "save its tensors with `safetensors.torch.save_file`"
        raise InputError("it holds a pickle, such as a PyTorch checkpoint, which tilecli never loads", hint)
    if not names:
        raise InputError("it holds no arrays", "check the program that wrote it")
    if name is not None:
        hint = suggestion(name[:200], names[:5000])
        raise InputError(f"it has no member `{name}`", hint if hint.endswith("?") else f"it holds {listing(names)}")
    if len(names) > 1:
        raise InputError(f"it holds {len(names):,} members: {listing(names)}", f"name one, as in `{path}:{names[0]}`")
    return names[0]
