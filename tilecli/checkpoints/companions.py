"""Sorts the other files of a model's folder into those that a result keeps and those that would be stale in it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tilecli.checkpoints.config import CONFIG
from tilecli.checkpoints.reading import Checkpoint
from tilecli.errors import TileError
from tilecli.files.failures import disk_errors
from tilecli.files.models import read_json

_OTHER_WEIGHTS = re.compile(
    r"""(.*\.(pt|pth|ckpt|h5|keras|msgpack|gguf|ggml|onnx|onnx[_.]data(_\d+)?|ot|tflite|mlmodel|mlpackage|nemo)
    |.*(model|weight|optimizer|consolidated).*\.(bin|npz)
    )(\.index\.json)?|onnx|openvino|coreml""",
    re.VERBOSE | re.IGNORECASE,
)
_SAFETENSORS = re.compile(r".*\.safetensors(\.index\.json)?")
# These belong to the tools that fetched or wrote the folder. A copy of a repository's history would hold every weight.
_BOOKKEEPING = re.compile(r"\.git|\.cache|\.huggingface|\.tilecli-.*")
# Publishers put the same weights there, in the layout of their own code.
_OTHER_LAYOUTS = ("original", "metal")


class Companions(NamedTuple):
    """Paths from the model's folder."""

    kept: list[str]
    left_out: list[str]


def companions_of(checkpoint: Checkpoint, result_path: str) -> Companions:
    """Returns the folder's files other than the shards and their index. The result may lie inside that folder."""
    found = Companions([], [])
    if checkpoint.kind == "folder" and checkpoint.is_written:
        own = {checkpoint.index_name, *(os.path.normpath(shard.name) for shard in checkpoint.shards)}
        ancestors = {os.path.realpath(checkpoint.folder), os.path.realpath(result_path)}
        # A result that replaces its model must keep the copies in it.
        kind = _model_type(checkpoint.folder) if len(ancestors) > 1 else None
        for name, is_kept in _walk(checkpoint.folder, "", ancestors, kind):
            if name not in own:
                (found.kept if is_kept else found.left_out).append(name)
    return found


def _model_type(folder: str) -> object:
    with suppress(TileError):
        return read_json(os.path.join(folder, CONFIG)).get("model_type")
    return None


def _walk(root: str, inner: str, ancestors: set[str], kind: object) -> Iterator[tuple[str, bool]]:
    """Follows links, but never into one of the `ancestors`. A model of this `kind` is an earlier result or step."""
    with disk_errors("read it", folder := os.path.join(root, inner)):
        names = sorted(os.listdir(folder))
    # The weights of a part of the model, as in `2_Dense/`, have no other copy.
    holds_stale_weights = not inner or inner.split("/")[0] in _OTHER_LAYOUTS
    for name in names:
        path, relative = os.path.join(folder, name), os.path.join(inner, name)
        if _OTHER_WEIGHTS.fullmatch(name) or (holds_stale_weights and _SAFETENSORS.fullmatch(name)):
            yield relative, False
        elif _BOOKKEEPING.fullmatch(name):
            continue
        elif not os.path.isdir(path):
            yield relative, os.path.isfile(path)
        elif (real := os.path.realpath(path)) in ancestors:
            continue
        elif kind and _model_type(path) == kind and any(map(_SAFETENSORS.fullmatch, os.listdir(path))):
            yield relative, False
        else:
            yield from _walk(root, relative, ancestors | {real}, kind)
