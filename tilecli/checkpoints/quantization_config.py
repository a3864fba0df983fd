"""Writes and reads the `quantization_config` by which transformers and vLLM load a quantised model."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

from tilecli.checkpoints import layers
from tilecli.checkpoints.config import Config
from tilecli.checkpoints.reading import Member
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
# A class adds, drops or reorders these parts of its layers' names as it loads a checkpoint.
_WRAPPERS = re.compile(r"((model|language_model|text_model|transformer|thinker|\w*bert\w*|gpt_neox)\.)+")
_IN_BLOCK = r"(.*[._])?\d+\."


def describing(scheme: Scheme, members: Mapping[str, Member], taken: Collection[str], model: Config) -> Config:
    """Returns the config of a model in which these weights are quantised, and no others."""
    names, patterns = _left_whole(members, taken)
    if scheme.name == "fp8-block":
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", BLOCK_KEY: [*scheme.block]}
        return settings | {"modules_to_not_convert": [*names, *patterns]}
    preset, form, *_ = _COMPRESSED_TENSORS[scheme.name]
    groups = {preset: _group(scheme, "Linear")}
    if scheme.is_packed and layers.Layers(members, model, scheme, ()).converts_whole_weights(taken):
        # transformers looks only for `weight_packed` in what it stacks, and draws random experts if there is none,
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


def _left_whole(members: Mapping[str, Member], taken: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the names of the layers that are not quantised, and patterns for them under the names of any class."""
    quantized = {layers.layer_of(name) for name in taken}
    matrices = (name for name, member in members.items() if len(member.shape) > 1 and name not in taken)
    left = {layers.experts_of(name) or (name.rpartition(".")[0] or name) for name in matrices}
    left -= {name[:end] for name in quantized for end in range(len(name)) if name[end] == "."}
    tails = {_tail(name) for name in left} | {*_RENAMED_TO}
    return sorted((left | {"lm_head"}) - quantized), [*_patterns(tails, quantized), _outside_blocks(quantized)]


def _outside_blocks(quantized: Iterable[str]) -> str:
    """Returns a pattern for every layer outside the numbered blocks that is not quantised.

    A tied head has no weight in the checkpoint, and neither has one that a class adds, so their names are unknown.
    """
    tails = sorted({re.escape(_tail(name)) for name in quantized if not re.match(_IN_BLOCK, name)})
    return "".join([f"(?!{_IN_BLOCK})", *(rf"(?!(.*\.)?{tail}$)" for tail in tails), ".+"])


def _tail(layer: str) -> str:
    """Returns the end of a layer's name, which is the same in every class that loads it."""
    if tower := layers.tower_of(layer):
        return tower
    return layer[match.end() :] if (match := _WRAPPERS.match(layer)) else layer


def _patterns(tails: Iterable[str], quantized: Collection[str]) -> list[str]:
    """Returns for each layer and its parts a pattern that matches no quantised one: in any block, else in its own."""
    is_safe = cache(lambda pattern: not any(map(re.compile(pattern).match, quantized)))
    exact = (rf"(.*\.)?{re.escape(tail)}(\..*)?$" for tail in tails)
    choices = ((re.sub(r"(?<=\\\.)\d+(?=\\\.)", r"\\d+", each), each) for each in exact)
    return sorted({next(filter(is_safe, each), "") for each in choices} - {""})


def find(config: Mapping[str, Any]) -> Config | None:
    """Returns the quantization config of a model, or of its text model."""
    places = (config, config.get("text_config"))
    return next((each[KEY] for each in places if isinstance(each, dict) and isinstance(each.get(KEY), dict)), None)


def without(config: Config) -> Config:
    return {key: without(value) if isinstance(value, dict) else value for key, value in config.items() if key != KEY}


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
