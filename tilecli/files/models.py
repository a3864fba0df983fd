"""Finds the .safetensors files that hold a model's weights, given its folder or its sharded index."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from tilecli.errors import InputError, TileError
from tilecli.files.failures import disk_errors
from tilecli.files.layout import DAMAGED, brief, listing
from tilecli.files.sources import Stamp
from tilecli.files.spelling import INDEX_SUFFIX

_MOST_JSON_BYTES = 100_000_000
_NUMBERED = re.compile(r"(.*-)([0-9]+)(-of-([0-9]{1,6})\.safetensors)")


class Shards(NamedTuple):
    """A model's weights, as names of files in its folder."""

    folder: str
    names: list[str]
    index_name: str | None = None
    # The shard of each member, if there is an index.
    weight_map: Mapping[str, str] = MappingProxyType({})


def find_shards(path: str) -> Shards | None:
    """Returns the weights of a folder or an index, or None if a folder has none. It chooses as transformers does."""
    if not os.path.isdir(path):
        return _indexed(*os.path.split(path))
    folder = _snapshot(path)
    with disk_errors("read it", folder):
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if "model.safetensors" in names:
        return Shards(folder, ["model.safetensors"])
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    if len(indexes) > 1 and f"model{INDEX_SUFFIX}" not in indexes:
        hint = f"name one, as in `{os.path.join(path, indexes[0])}`"
        raise InputError(f"it has several indexes: {listing(indexes)}", hint, path)
    if indexes:
        return _indexed(folder, indexes[0] if len(indexes) == 1 else f"model{INDEX_SUFFIX}")
    shards = [name for name in names if name.endswith(".safetensors")]
    _require_every_number(shards, folder)
    return Shards(folder, shards) if shards else None


def has_weights(path: str) -> bool:
    """Tells whether `find_shards` would find any. The usual index, which may be large, is not read for that."""
    return os.path.isfile(_usual_index(path)) or find_shards(path) is not None


def _usual_index(path: str) -> str:
    return os.path.join(path, f"model{INDEX_SUFFIX}") if os.path.isdir(path) else path


def _snapshot(folder: str) -> str:
    """Returns the files of the branch `main` if the folder is a model's in a Hugging Face cache, or else the folder."""
    reference = os.path.join(folder, "refs", "main")
    if not (os.path.isfile(reference) and os.path.isdir(os.path.join(folder, "snapshots"))):
        return folder
    with disk_errors("read it", reference), open(reference, "rb") as file:
        return os.path.join(folder, "snapshots", os.fsdecode(file.read(256).strip()))


def _require_every_number(names: list[str], folder: str) -> None:
    """Without an index, only the shards' names can show that a download is not finished."""
    present = set(names)
    series = {(found[1], len(found[2]), found[3], int(found[4])) for found in map(_NUMBERED.fullmatch, names) if found}
    for stem, digits, ending, count in series:
        for number in range(1, count + 1):
            if (name := f"{stem}{number:0{digits}}{ending}") not in present:
                raise InputError(f"its shard `{name}` is missing", "finish downloading or copying the model", folder)


def _indexed(folder: str, index_name: str) -> Shards:
    shards = weight_map(os.path.join(folder, index_name))
    return Shards(folder, sorted(set(shards.values())), index_name, shards)


def read_json(path: str) -> dict[str, Any]:
    """Reads an index or a config."""
    if not os.path.exists(path):
        raise InputError("no such file", "check the path, and that the model was downloaded to the end", path)
    with disk_errors("read it", path), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > _MOST_JSON_BYTES:
            raise InputError("it is larger than the limit of 100 MB", DAMAGED, path)
        try:
            document = json.load(file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not JSON ({error})", DAMAGED, path) from None
    if not isinstance(document, dict):
        raise InputError("it is not a JSON object", DAMAGED, path)
    return document


def weight_map(index_path: str) -> dict[str, str]:
    """Returns the name of each member's shard, as an index gives it."""
    shards = read_json(index_path).get("weight_map")
    if not (isinstance(shards, dict) and shards and set(map(type, shards.values())) == {str}):
        raise InputError("it has no `weight_map` from members to files", DAMAGED, index_path)
    for name in set(shards.values()):
        if os.path.isabs(name) or ".." in name.split("/") or not name.isprintable():
            message = f"its shard `{brief(name)}` is not a file in its folder"
            raise InputError(message, "put the shards beside the index, or links to them", index_path)
    return shards


def shard_paths(path: str, member: str) -> list[str]:
    """Returns the files of a folder or an index in which to look for a member: just one, if the index names it."""
    index = _usual_index(path)
    if os.path.isfile(index) and not os.path.lexists(os.path.join(path, "model.safetensors")):
        status = os.stat(index)
        if shard := _cached_weight_map(index, Stamp.of(status), status.st_ctime_ns).get(member):
            return [os.path.join(os.path.dirname(index), shard)]
    shards = find_shards(path)
    return [os.path.join(shards.folder, name) for name in shards.names] if shards else []


@lru_cache(2)
def _cached_weight_map(index_path: str, stamp: Stamp, change_time: int) -> dict[str, str]:
    """A batch takes many members from one model. The other arguments tell versions of the file apart."""
    return weight_map(index_path)


def model_files(path: str, *, only_shards: bool = False) -> dict[str, str] | None:
    """Returns the files that make up a folder's or an index's version, by name. Any other path gives None."""
    if not (os.path.isdir(path) or (path.endswith(INDEX_SUFFIX) and os.path.isfile(path))):
        return None
    folder, names = (_snapshot(path), []) if os.path.isdir(path) else (os.path.dirname(path), [os.path.basename(path)])
    with suppress(TileError, OSError):  # the job that reads it says what is wrong
        names = names or [name for name in os.listdir(folder) if not name.startswith(".")]
        if shards := find_shards(path):
            names = shards.names if only_shards else names + shards.names
    return {name: file for name in sorted(names) if os.path.isfile(file := os.path.join(folder, name))}
