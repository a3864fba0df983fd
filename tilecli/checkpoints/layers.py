"""Tells from their names which of a model's weights are linear layers that transformers can load quantised.

The loader takes any layer that the config does not list for a quantised one, and gives a layer of another class its
elements without their scales. So a weight is taken only if its name is known, and every other matrix is listed.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from tilecli.checkpoints.config import Config
from tilecli.checkpoints.reading import Member
from tilecli.operations.schemes import Scheme

_LINEAR = re.compile(
    r"""\w+_proj(_with_mqa)?|(in_)?proj(_[a-z]+)?|fc(_?[12]|_in|_out)?|c_(attn|fc)|q_attn|w[123qkvo]|wi(_[01])?|[Ww]qkv|W_pack
    |[qkvo]|qkv|query|key|value|query_key_value|dense(_h_to_4h|_4h_to_h)?|(q|k|v|out)_lin|lin(ear)?_?[12]
    |(input|output)_linear|(intermediate|output)_dense|W[io]""",
    re.VERBOSE,
)
_HEAD = re.compile(
    r"(^|\.)(\w*heads?|embed_out|proj_out|output_projection|vocab_\w+|cls|classifier|score|pooler)(\.|$)"
)
_EMBEDDING = re.compile(r"(^|\.)(\w*emb(ed|edding|eddings|_\w+|ed_\w+)?|wte|wpe|shared|\w+_bias)(\.\d+)?$")
_ROUTER = re.compile(r"(^|\.)(\w*router\w*(\.\w+)?|(\w*expert_)?gate(\.\w+)?)$")
_TOWER = re.compile(r"(^|\.)(\w*(vision|visual|audio|image|speech|projector)\w*|vpm|resampler|connector)\.")
_EXPERT = re.compile(r"(.*\.experts)\.(expert_)?\d+\.")
# These models keep some layers as (K, N), in a class of their own.
_TRANSPOSED = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder")
# The layers of these models have other shapes in transformers than in their checkpoints.
_REARRANGED = {
    "gradium_phonon_tts": ("in_proj",),
    "gte": ("qkv_proj", "up_gate_proj"),
    "hrm_text": ("gate_up_proj", "gqkv_proj"),
    "inkling_mm_model": (),
    "jina_embeddings_v3": ("Wqkv",),
    "minimax_m3_vl": ("gate_proj", "up_proj"),
    "molmo2": ("att_proj", "ff_proj"),
    "nomic_bert": ("Wqkv",),
    "radio": ("qkv",),
}
# Falcon's layers are of a class that the fp8 loader passes over. These classes also look for `weight` as they load.
_UNLOADABLE = {"fp8-block": ("falcon",), "packed": ("falcon", "t5", "mt5", "umt5", "longt5", "switch_transformers")}
# The layers that servers join into one matrix, which keeps one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("wq_a", "wkv_a_with_mqa", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {name: group[0] for group in _FUSED for name in group}


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_group(name: str) -> str:
    """Returns a name that is the same for the weights of layers that servers fuse, and for no others."""
    parent, dot, leaf = layer_of(name).rpartition(".")
    return f"{parent}{dot}{_FUSED_WITH[leaf]}.weight" if leaf in _FUSED_WITH and name.endswith(".weight") else name


def experts_of(name: str) -> str | None:
    """Returns the module in which transformers stacks this expert's weight with the others'."""
    return match[1] if (match := _EXPERT.match(name)) else None


def tower_of(layer: str) -> str | None:
    """Returns the name of the encoder of images or sound that a layer is in, if it is in one."""
    return match[2] if (match := _TOWER.search(layer)) else None


def _settings(config: Mapping[str, Any], key: str) -> Iterator[Any]:
    """Yields a setting of the model and of each of its parts."""
    for name, value in config.items():
        yield from _settings(value, key) if isinstance(value, dict) else [value] * (name == key)


class Layers:
    """Sorts the matrices of one model, for one scheme. `asked` are the patterns of --include."""

    def __init__(self, members: Mapping[str, Member], config: Config, scheme: Scheme, asked: Collection[str]) -> None:
        self._members, self._scheme, self._asked = members, scheme, asked
        self._types = {str(each) for each in _settings(config, "model_type")}
        self._is_rearranged = not self._types.isdisjoint(_REARRANGED)
        ties = list(_settings(config, "tie_word_embeddings"))
        self._may_tie = any(ties) or not ties

    def is_wanted(self, name: str) -> bool:
        """Tells whether a selected weight is a candidate: without --include, no embedding, head, router or tower is."""
        layer = layer_of(name)
        return bool(self._asked) or not any(kind.search(layer) for kind in (_HEAD, _EMBEDDING, _ROUTER, _TOWER))

    def obstacle(self, name: str) -> str | None:
        """Says why the loader could not take this weight quantised, if it could not."""
        layer, shape, scheme = layer_of(name), self._members[name].shape, self._scheme
        parent, _, leaf = layer.rpartition(".")
        if layer == name or len(shape) != 2 or _EMBEDDING.search(layer) or _ROUTER.search(layer):
            return "it is not the weight of a linear layer"
        if tower_of(layer):
            return "transformers renames the layers of a tower, so the config could not tell them apart"
        if _HEAD.search(layer) and self._may_tie:
            return "it may be tied to the embeddings"
        if not (_LINEAR.fullmatch(leaf) or any(leaf in re.split(r"\W", pattern) for pattern in self._asked)):
            return "its name is not known as a linear layer's; if it is one, spell that name in --include"
        if self._types.intersection(_TRANSPOSED) and leaf in ("c_attn", "q_attn", "c_proj", "c_fc"):
            return "it is stored transposed, as a Conv1D layer"
        is_kept_wide = leaf == "wo" and parent.endswith("ReluDense")
        if is_kept_wide or any(f"{parent}.{other}" in self._members for other in ("in_proj_weight", "D")):
            return "the model reads this weight itself, without its scales"
        if any(leaf in _REARRANGED.get(each, ()) for each in self._types):
            return "transformers splits or joins it as it loads"
        if self._types.intersection(_UNLOADABLE.get("packed" if scheme.is_packed else scheme.name, ())):
            return f"transformers cannot load this kind of model in {scheme.name}"
        if experts_of(name) and (scheme.name in ("mxfp8", "nvfp4") or (scheme.is_packed and self._is_rearranged)):
            return f"transformers does not apply the scales of {scheme.name} to experts"
        return scheme.misfit(shape, allows_short_blocks=False)

    def split_experts(self, taken: Iterable[str]) -> list[str]:
        """Returns those of the taken weights that are loaded together with experts' weights that are not taken.

        The experts of one block are stacked, and one rule tells whether those of all blocks are packed.
        """
        chosen, stacks = set(taken), defaultdict[str, list[str]](list)
        for name in self._experts():
            stacks["" if self._scheme.is_packed else experts_of(name) or ""].append(name)
        mixed = (names for names in stacks.values() if not chosen.issuperset(names))
        return [name for names in mixed for name in names if name in chosen]

    def converts_whole_weights(self, taken: Collection[str]) -> bool:
        """Tells whether the loader stacks, splits or joins weights that stay as they are."""
        return self._is_rearranged or any(name not in taken for name in self._experts())

    def _experts(self) -> Iterator[str]:
        matrices = (name for name, member in self._members.items() if len(member.shape) == 2)
        return (name for name in matrices if name.endswith(".weight") and experts_of(name))
