"""Tells from their names which of a model's weights are linear layers that transformers can load quantised.

The loader takes any layer that the config does not list for a quantised one, and gives a layer of another class its
elements without their scales. So a weight is taken only if its name is known, and every other matrix is listed.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from tilecli.checkpoints import architectures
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
_TOWER = re.compile(r"(^|\.)(\w*(vision|visual|audio|image|speech|projector)\w*|vpm|resampler|connector|qformer)\.")
_EXPERT = re.compile(r"(.*\.experts)\.(expert_)?\d+\.")
IN_BLOCK = re.compile(r"(.*[._])?\d+\.")
# Zamba's blocks are tied to one of these, but not to its scales.
_SHARED_BLOCK = re.compile(r"\.shared_transf(ormer)?\.")
# transformers joins these with their siblings.
_PIECE = re.compile(r"\.(q_conv1d|shard_0)\.weight$")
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


def _settings(config: Mapping[str, Any], key: str, *, of_towers: bool = True) -> Iterator[Any]:
    """Yields a setting of the model and of each of its parts."""
    for name, value in config.items():
        if name == key:
            yield value
        elif isinstance(value, dict) and (of_towers or not tower_of(f"{name}.")):
            yield from _settings(value, key, of_towers=of_towers)


class Layers:
    """Sorts the matrices of one model, for one scheme. `asked` are the patterns of --include."""

    def __init__(self, members: Mapping[str, Member], config: Config, scheme: Scheme, asked: Collection[str]) -> None:
        self._members, self._scheme, self._asked = members, scheme, asked
        self._types = {str(each) for each in _settings(config, "model_type")}
        outside_towers = {str(each) for each in _settings(config, "model_type", of_towers=False)}
        # The fp8 loader takes any member called `scale` for the scales of a weight.
        loses_member = scheme.name == "fp8-block" and any(name.endswith(".scale") for name in members)
        self._loads = architectures.loads(self._types, outside_towers, scheme) and not loses_member
        self.takes_patterns = not any(map(architectures.MOVING.fullmatch, outside_towers))
        self._has_blocks = any(map(IN_BLOCK.match, members))
        self._rearranged = architectures.merged(architectures.REARRANGED, self._types)
        self._renamed = architectures.merged(architectures.RENAMED, self._types) | self._rearranged
        self._takes_images = any(len(member.shape) > 3 for member in members.values())  # a convolution
        has_pieces = any(map(_PIECE.search, members))
        self._is_rearranged = has_pieces or not self._types.isdisjoint(architectures.REARRANGED)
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
        if not self._loads:
            return f"transformers cannot load this kind of model in {scheme.name}"
        if layer == name or len(shape) != 2 or _EMBEDDING.search(layer) or _ROUTER.search(layer):
            return "it is not the weight of a linear layer"
        if tower_of(layer):
            return "transformers renames the layers of a tower, so the config could not tell them apart"
        if _HEAD.search(layer) and self._may_tie:
            return "it may be tied to the embeddings"
        if _SHARED_BLOCK.search(layer):
            return "other blocks are tied to it, and would lack its scales"
        is_spelled = any(leaf in re.split(r"\W", pattern) for pattern in self._asked)
        if self._has_blocks and not (IN_BLOCK.match(layer) or is_spelled):
            return "transformers may rename a layer outside the blocks; to take it, spell its name in --include"
        if not (_LINEAR.fullmatch(leaf) or is_spelled):
            return "its name is not known as a linear layer's; if it is one, spell that name in --include"
        if self._types.intersection(architectures.TRANSPOSED) and leaf in ("c_attn", "q_attn", "c_proj", "c_fc"):
            return "it is stored transposed, as a Conv1D layer"
        is_kept_wide = layer.endswith(("ReluDense.wo", "indexer.weights_proj"))
        if is_kept_wide or any(f"{parent}.{other}" in self._members for other in ("in_proj_weight", "D")):
            return "the model reads this weight itself, without its scales"
        if leaf in self._rearranged:
            return "transformers splits or joins it as it loads"
        if experts_of(name) and not self._loads_expert(name):
            return f"transformers does not apply the scales of {scheme.name} to experts"
        return scheme.misfit(shape, allows_short_blocks=False)

    def _loads_expert(self, name: str) -> bool:
        if self._scheme.name == "fp8-block":
            # The fp8 loader puts its own class in their place, which is stacked and reads the usual settings.
            return ".experts.expert_" not in name and "nemotron_h" not in self._types
        return self._scheme.name == "fp8-row" or (self._scheme.name == "mxfp4" and not self._is_rearranged)

    def names_in_model(self, layer: str) -> list[str]:
        """Returns a layer's name in the checkpoint, and the same with each last part that transformers gives it."""
        parent, dot, leaf = layer.rpartition(".")
        usual = (
            new for ending, new in architectures.USUAL_NAMES.items() if self._takes_images and layer.endswith(ending)
        )
        return [layer, *(f"{parent}{dot}{each}" for each in (self._renamed.get(leaf) or next(usual, "")).split())]

    def split_experts(self, taken: Iterable[str]) -> list[str]:
        """Returns those of the taken weights that are loaded together with experts' weights that are not taken.

        The experts of one block are stacked, and one rule tells whether those of all blocks are packed.
        """
        chosen, stacks = set(taken), defaultdict[str, list[str]](list)
        for name in self._experts():
            stacks["" if self._scheme.is_packed else experts_of(name) or ""].append(name)
        mixed = (names for names in stacks.values() if not chosen.issuperset(names))
        return [name for names in mixed for name in names if name in chosen]

    def may_convert_whole_weights(self, taken: Collection[str]) -> bool:
        """Tells whether the loader may stack, split or join weights that stay as they are."""
        whole = (name for name, member in self._members.items() if len(member.shape) > 1 and name not in taken)
        return not any(map(experts_of, taken)) and (self._is_rearranged or any(map(IN_BLOCK.match, whole)))

    def _experts(self) -> Iterator[str]:
        matrices = (name for name, member in self._members.items() if len(member.shape) == 2)
        return (name for name in matrices if name.endswith(".weight") and experts_of(name))
