"""Writes and reads the `quantization_config` by which transformers and vLLM load a quantised model."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from tilecli.checkpoints import layers
from tilecli.checkpoints.config import CONFIG, Config, read_config
from tilecli.checkpoints.quantized import Array, implies
from tilecli.checkpoints.reading import Checkpoint, Member
from tilecli.errors import InputError, TileError
from tilecli.files.models import find_shards, read_json
from tilecli.operations.schemes import SCHEMES, Block, Scheme

KEY = "quantization_config"
# A model's config names it so, and so does the metadata of an archive whose shapes do not imply it.
BLOCK_KEY = "weight_block_size"
# For each scheme of compressed-tensors: its preset, its format, and what shares a scale in weights and in activations.
# Activations of four bits would need calibration or cost far more accuracy, so they stay as they are.
_COMPRESSED_TENSORS = {
    "fp8-row": ("FP8_DYNAMIC", "float-quantized", "channel", "token"),
    "mxfp8": ("MXFP8", "mxfp8-quantized", "group", "group"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", "group", None),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", "tensor_group", None),
}
# transformers gives these names to experts and routers that a checkpoint calls otherwise.
_RENAMED_TO = ("experts", "router", "gate")
# It also renames these modules, in some models.
_EITHER_NAME = {
    "block_sparse_moe": "(block_sparse_moe|mlp)",
    "shared_expert": "shared_experts?",
    "shared_mlp": "shared_(mlp|experts)",
}
# A class adds, drops or reorders these parts of its layers' names as it loads a checkpoint.
_WRAPPERS = re.compile(r"((model|language_model|text_model|transformer|thinker|\w*bert\w*|gpt_neox)\.)+")


def describing(scheme: Scheme, members: Mapping[str, Member], taken: Collection[str], model: Config) -> Config:
    """Returns the config of a model in which these weights are quantised, and no others."""
    sorter = layers.Layers(members, model, scheme, ())
    names, patterns = _left_whole(sorter, members, taken)
    if scheme.name == "fp8-block":
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", BLOCK_KEY: [*scheme.block]}
        return settings | {"modules_to_not_convert": [*names, *patterns]}
    preset, form, *_ = _COMPRESSED_TENSORS[scheme.name]
    groups = {preset: _group(scheme, "Linear")}
    if scheme.is_packed and sorter.may_convert_whole_weights(taken):
        # transformers looks only for `weight_packed` in what it converts, and draws random weights if there is none,
        # unless the group for experts is of fp8. This group applies to no layer, as the experts are ignored.
        groups["EXPERTS"] = _group(SCHEMES["fp8-row"], r"re:.*\.experts$")
    return {
        "config_groups": groups,
        "format": form,
        "global_compression_ratio": None,
        "ignore": [*names, *(f"re:{pattern}" for pattern in patterns)],
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def _group(scheme: Scheme, target: str) -> Config:
    _, form, of_weights, of_activations = _COMPRESSED_TENSORS[scheme.name]

    def arguments(strategy: str, *, dynamic: bool) -> Config:
        common = {"dynamic": dynamic, "group_size": scheme.block[1], "num_bits": scheme.element.code_bits}
        scale = {"scale_dtype": f"torch.{scheme.scale.numpy_name}"} if scheme.block[1] else {}
        return common | scale | {"strategy": strategy, "symmetric": True, "type": "float"}

    return {
        "format": form,
        "input_activations": of_activations and arguments(of_activations, dynamic=True),
        "output_activations": None,
        "targets": [target],
        "weights": arguments(of_weights, dynamic=False),
    }


def _left_whole(
    sorter: layers.Layers, members: Mapping[str, Member], taken: Collection[str]
) -> tuple[list[str], list[str]]:
    """Returns the names of the layers that are not quantised, and patterns for them under the names of any class."""
    quantized = {layers.layer_of(name) for name in taken}
    matrices = (name for name, member in members.items() if len(member.shape) > 1 and name not in taken)
    left = {layers.experts_of(name) or (name.rpartition(".")[0] or name) for name in matrices}
    left -= {name[:end] for name in quantized for end in range(len(name)) if name[end] == "."}
    loaded = {each for name in quantized for each in sorter.names_in_model(name)}
    tails = {_tail(each) for name in left for each in sorter.names_in_model(name)} | {*_RENAMED_TO}
    return sorted((left | {"lm_head"}) - quantized), [*_patterns(tails, loaded), _outside_blocks(loaded)]


def _outside_blocks(quantized: Iterable[str]) -> str:
    """Returns a pattern for every layer outside the numbered blocks that is not quantised.

    A tied head has no weight in the checkpoint, and neither has one that a class adds, so their names are unknown.
    """
    tails = sorted({re.escape(_tail(name)) for name in quantized if not layers.IN_BLOCK.match(name)})
    return "".join([f"(?!{layers.IN_BLOCK.pattern})", *(rf"(?!(.*\.)?{tail}$)" for tail in tails), ".+"])


def _tail(layer: str) -> str:
    """Returns the end of a layer's name, which is the same in every class that loads it."""
    if tower := layers.tower_of(layer):
        return tower
    return layer[match.end() :] if (match := _WRAPPERS.match(layer)) else layer


def _patterns(tails: Iterable[str], quantized: Collection[str]) -> list[str]:
    """Returns for each layer and its parts the widest pattern that matches no quantised one."""
    is_safe = cache(lambda pattern: not any(map(re.compile(pattern).match, quantized)))
    choices = ((rf"(.*\.)?{each}(\..*)?$" for each in _spellings(tail)) for tail in tails)
    return sorted({next(filter(is_safe, each), "") for each in choices} - {""})


def _spellings(tail: str) -> Iterator[str]:
    """Yields patterns for a layer, the widest first, since transformers may rename the modules that hold it."""
    parts = [_EITHER_NAME.get(part, re.escape(part)) for part in tail.split(".")]
    if block := next((at for at, part in enumerate(parts[:-1]) if part.isdigit()), None):
        ends = [r"\.".join(parts[at:]) for at in range(len(parts) - 1, block, -1)]
        for stack in ([], parts[:block]):
            for number in (r"\d+", parts[block]):
                yield from (r"\.".join([*stack, number, rf"(.*\.)?{end}"]) for end in ends)
    yield re.escape(tail)


def find(config: Mapping[str, Any]) -> Config | None:
    """Returns the quantization config of a model, or of its text model."""
    places = (config, config.get("text_config"))
    return next((each[KEY] for each in places if isinstance(each, dict) and isinstance(each.get(KEY), dict)), None)


def without(config: Config) -> Config:
    return {key: without(value) if isinstance(value, dict) else value for key, value in config.items() if key != KEY}


def stated_block(checkpoint: Checkpoint) -> Block | None:
    """Returns the size of fp8 blocks that a checkpoint's config or metadata states. A shard goes by its model's."""
    folder, name = os.path.split(checkpoint.path)
    model = read_config(checkpoint)
    if checkpoint.kind != "folder" and os.path.isfile(path := os.path.join(folder, CONFIG)):
        with suppress(TileError):
            shards = find_shards(folder or os.curdir)
            model = read_json(path) if shards and (checkpoint.kind == "index" or name in shards.names) else None
    places = (find(model or {}), *(shard.metadata for shard in checkpoint.shards))
    return next(filter(None, (block_in(each) for each in places if isinstance(each, dict))), None)


def is_ambiguous(members: Mapping[str, Array], block: Block) -> bool:
    """Tells whether the shapes of some fp8 weight and its scales would lead a reader to another block."""
    names = (name for name in members if f"{name}_scale_inv" in members)
    return not all(implies(members[name].shape, members[f"{name}_scale_inv"].shape, block) for name in names)


def stating(block: Block, metadata: object) -> dict[str, object]:
    """Returns an archive's metadata with the size of its fp8 blocks."""
    return (metadata if isinstance(metadata, dict) else {"format": "pt"}) | {BLOCK_KEY: "{}x{}".format(*block)}


def unrecordable(block: Block, path: str) -> InputError:
    message = "a .npz file cannot record that its blocks are {}x{}".format(*block)
    return InputError(message, "give -o a .safetensors file", path)


def block_in(settings: Mapping[str, Any]) -> Block | None:
    """Returns the size of fp8 blocks that a quantization config, or an archive's metadata, states."""
    groups = settings.get("config_groups")
    weights = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    for stated in (
        settings.get(BLOCK_KEY),
        *(each.get("block_structure") for each in weights if isinstance(each, dict)),
    ):
        if match := re.fullmatch(r"\[?([1-9][0-9]{0,17})(?:x|, )([1-9][0-9]{0,17})\]?", str(stated)):
            return int(match[1]), int(match[2])
    return None
