"""What transformers 5 does to some kinds of model, by `model_type`, that their checkpoints do not show."""

import re
from collections.abc import Mapping, Set

from tilecli.operations.schemes import Scheme

# For each kind of model, the last part of a layer's name in the checkpoint, and its one or more names once loaded.
Renames = Mapping[str, Mapping[str, str]]

# These models keep some layers as (K, N), in a class of their own.
TRANSPOSED = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder")
_QKV, _GATE_UP = "q_proj k_proj v_proj", "gate_proj up_proj"
# These layers are split or joined.
REARRANGED: Renames = {
    "gradium_phonon_tts": {"in_proj": _QKV},
    "gte": {"qkv_proj": _QKV, "up_gate_proj": _GATE_UP},
    "inkling_mm_model": {"w13_dn": _GATE_UP},
    "jina_embeddings_v3": {"Wqkv": _QKV},
    "minimax_m3_vl": {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"},
    "nomic_bert": {"Wqkv": _QKV},
    "radio": {"qkv": _QKV},
}
RENAMED: Renames = {
    "axk2": {"W_down": "fc1", "W_up": "fc2", "q_b_proj": "q_gate_proj"},
    "bailing_hybrid": {"dense": "o_proj"},
    "jina_embeddings_v3": {"out_proj": "o_proj"},
    "nomic_bert": {"out_proj": "o_proj", "fc11": "up_proj", "fc12": "gate_proj", "fc2": "down_proj"},
    "timesfm2_5": {"ff0": "fc1", "ff1": "fc2"},
}
# Models of images are given the usual names as they load. The first of these endings that a layer has applies.
USUAL_NAMES = {
    ".query": "q_proj",
    ".key": "k_proj",
    ".value": "v_proj",
    **dict.fromkeys(("attention.output.dense", ".out_proj", ".proj"), "o_proj"),
    **dict.fromkeys((".intermediate.dense", ".linear1", ".dense1"), "fc1"),
    **dict.fromkeys((".output.dense", ".linear2", ".dense2"), "fc2"),
}
# These have layers of their own class, tied blocks, scales forced to f32, or layers that no config can describe.
_NEVER = re.compile(
    r"""cohere_asr|cosmos3_omni|deepseek_v4|diffusion_gemma|dinov2(_with_registers)?|hrm_text|hy_v4|ibert|lw_detr
    |molmo2\w*|qianfan_ocr|sapiens2|tipsv2\w*|unlimited_ocr""",
    re.VERBOSE,
)
# The fp8 loader passes over the class of Falcon's layers.
_NOT_IN_FP8_BLOCK = re.compile(r"falcon")
# compressed-tensors draws Llama 4's stacked experts at random, and keeps CTRL's positions in the wrong type.
_ONLY_IN_FP8_BLOCK = re.compile(r"ctrl|llama4(_text)?")
# These classes look for a layer's `weight` as they load, and a packed layer has none. Models of text come first.
_NOT_PACKED = re.compile(
    r"""blt|falcon|gpt_bigcode|modernv?bert(-decoder)?|nanochat|neomme|recurrent_gemma|rwkv|switch_transformers
    |(m|um|long)?t5|xlstm|kosmos-2|pix2struct|pop2piano|udop
    |(chinese_clip|mlcd|siglip2?|videoprism)_vision_model|bridgetower|clap|clipseg|clvp|cvt|d_fine|deimv2|dinov3_vit
    |(deformable|rf|rt)_detr(_v2)?|(mm-)?grounding-dino|groupvit|hiera|ijepa|(mask2|one|times)former|mgp-str|mlcd
    |owl(v2|vit)|pp_doclayout_v\d|pvt(_v2)?|radio|seggpt|siglip2?|swin2sr|videoprism|vitdet|vjepa2|xclip|xcodec""",
    re.VERBOSE,
)
# These move their modules as they load, so that a config cannot tell some layers from others of the same name.
MOVING = re.compile(r"radio|sam3\w*|(conditional_|deformable_|rt_)detr\w*|d_fine|deimv2|pp_doclayout\w*")


def loads(types: Set[str], outside_towers: Set[str], scheme: Scheme) -> bool:
    """Tells whether transformers can load in a scheme a model with parts of these types."""
    failing = (_NEVER, _NOT_IN_FP8_BLOCK if scheme.name == "fp8-block" else _ONLY_IN_FP8_BLOCK)
    if any(kinds.fullmatch(each) for kinds in failing for each in types):
        return False
    return not (scheme.is_packed and any(map(_NOT_PACKED.fullmatch, outside_towers)))


def merged(table: Renames, types: Set[str]) -> dict[str, str]:
    """Returns a table's entries for a model with parts of these types."""
    return {old: new for each in sorted(types) for old, new in table.get(each, {}).items()}
