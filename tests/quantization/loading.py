"""Loads what `quantize` writes with transformers, and compares it with other libraries' work.

It needs the `loaders` extra and downloads a model, so it runs only when it is named: `pytest -s` and this file.
"""

import copy
import shutil

import numpy as np
import pytest
import torch
import transformers
from gfloat import RoundMode, compute_scale_amax, quantize_block
from gfloat import formats as gfloat_formats
from huggingface_hub import snapshot_download
from llmcompressor import model_free_ptq
from safetensors.torch import load_file
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tilecli
from tilecli.errors import InputError
from tilecli.operations.schemes import SCHEMES

TEXT = (
    "A floating-point number has a sign, an exponent and a fraction. With only four bits there is little room for any "
    "of them, so a block of neighbouring values shares one scale. The scale follows the largest value in it, and "
    "the other values are rounded to the nearest multiple that the format can hold. A large language model tolerates "
    "this well, because each of its outputs is a sum of many products, and the errors of rounding tend to cancel."
)
WEIGHT = "model.layers.3.mlp.up_proj.weight"
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SMALL | {"vocab_size": 256, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
MOE = LLAMA | {"num_experts_per_tok": 2}
SEEING = {"text_config": LLAMA, "vision_config": SMALL | {"image_size": 28, "patch_size": 14}}
T5 = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 256}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
ARCHITECTURES = {
    "llama": (CAUSAL, LLAMA | {"tie_word_embeddings": True}),
    "phi3": (CAUSAL, LLAMA),
    "opt": (CAUSAL, SMALL | {"vocab_size": 256, "ffn_dim": 256, "word_embed_proj_dim": 64}),
    "gpt_neox": (CAUSAL, SMALL | {"vocab_size": 256}),
    "falcon": (CAUSAL, SMALL | {"vocab_size": 256}),
    "gpt2": (CAUSAL, {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 256}),
    "mamba": (CAUSAL, {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 256}),
    "mixtral": (CAUSAL, MOE | {"num_local_experts": 4}),
    "qwen2_moe": (
        CAUSAL,
        MOE | {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    ),
    "phimoe": (CAUSAL, MOE | {"num_local_experts": 4}),
    "gpt_oss": (CAUSAL, MOE | {"num_local_experts": 4}),
    "granitemoe": (CAUSAL, MOE | {"num_local_experts": 4}),
    "llava": (transformers.AutoModelForImageTextToText, SEEING),
    "gemma3": (transformers.AutoModelForImageTextToText, SEEING | {"mm_tokens_per_image": 4}),
    "bert": (MASKED, SMALL | {"vocab_size": 256}),
    "electra": (MASKED, SMALL | {"vocab_size": 256}),
    "modernbert": (MASKED, SMALL | {"vocab_size": 256, "pad_token_id": 0}),
    "nomic_bert": (MASKED, SMALL | {"vocab_size": 256}),
    "llama4_text": (CAUSAL, MOE | {"num_local_experts": 4, "intermediate_size_mlp": 256}),
    "gpt_bigcode": (CAUSAL, {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 256}),
    "rwkv": (CAUSAL, {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 256}),
    "recurrent_gemma": (CAUSAL, LLAMA | {"num_hidden_layers": 3}),
    "olmo_hybrid": (CAUSAL, LLAMA),
    "ibert": (MASKED, SMALL | {"vocab_size": 256}),
    "t5": (transformers.AutoModelForSeq2SeqLM, T5 | {"decoder_start_token_id": 0}),
}
REFUSED = {
    **dict.fromkeys(("gpt2", "mamba", "ibert"), SCHEMES),
    **dict.fromkeys(("t5", "modernbert", "gpt_bigcode", "rwkv", "recurrent_gemma"), ("mxfp4", "nvfp4")),
    "falcon": ("fp8-block", "mxfp4", "nvfp4"),
    "llama4_text": ("fp8-row", "mxfp8", "mxfp4", "nvfp4"),
}


@pytest.fixture(scope="module")
def smol():
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


def small_model(architecture, folder):
    """Saves a model with random weights, and returns the class that loads it."""
    kind, settings = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **copy.deepcopy(settings))
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return kind


def loaded(kind, folder, tokens):
    """Returns the loss and the parameters after a forward pass, which is when compressed-tensors decompresses."""
    model, report = kind.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    with torch.no_grad():
        return model(input_ids=tokens, labels=tokens).loss.item(), dict(model.named_parameters())


def assert_near(got, want):
    """The loaders multiply in bf16, so they round more than once."""
    for name, values in want.items():
        assert (got[name].float() - values.float()).norm() <= 0.01 * values.float().norm(), name


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_real_model_loads_and_keeps_its_loss(smol, tmp_path, scheme):
    tokens = transformers.AutoTokenizer.from_pretrained(smol)(TEXT, return_tensors="pt").input_ids
    tilecli.quantize(smol, scheme=scheme, block="64x64" if scheme == "fp8-block" else None, output=tmp_path / "small")
    tilecli.dequantize(tmp_path / "small", output=tmp_path / "back")
    (before, _), (after, got) = loaded(CAUSAL, smol, tokens), loaded(CAUSAL, tmp_path / "small", tokens)
    print(f"\n{scheme}: the loss was {before:.3f}, and is {after:.3f}")
    assert after < before + (0.7 if "fp4" in scheme else 0.1)
    assert_near(got, load_file(tmp_path / "back/model.safetensors"))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_kind_of_model_loads_with_the_right_weights_or_is_refused(tmp_path, architecture, scheme):
    kind = small_model(architecture, tmp_path / "model")
    if scheme in REFUSED.get(architecture, ()):
        with pytest.raises(InputError, match="can be quantised"):
            tilecli.quantize(tmp_path / "model", scheme=scheme, output=tmp_path / "small")
        return
    tilecli.quantize(tmp_path / "model", scheme=scheme, output=tmp_path / "small")
    tilecli.dequantize(tmp_path / "small", output=tmp_path / "back")
    tokens = torch.arange(1, 9)[None]
    assert_near(loaded(kind, tmp_path / "small", tokens)[1], loaded(kind, tmp_path / "back", tokens)[1])


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if "fp8-block" not in REFUSED.get(name, ())])
def test_a_gpu_would_keep_just_the_quantised_layers_in_fp8(tmp_path, monkeypatch, architecture):
    """Without a GPU the loader multiplies the weights back, and never reads the list of layers to leave."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **options: None)
    kind = small_model(architecture, tmp_path / "model")
    tilecli.quantize(tmp_path / "model", scheme="fp8-block", output=tmp_path / "small")
    _, report = kind.from_pretrained(tmp_path / "small", dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values()), report


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4A16", "NVFP4A16"])
def test_what_llm_compressor_wrote_comes_back_as_transformers_loads_it(smol, tmp_path, preset):
    model_free_ptq(smol, tmp_path / "small", scheme=preset, ignore=["lm_head", "model.embed_tokens"], device="cpu")
    tilecli.dequantize(tmp_path / "small", output=tmp_path / "back")
    assert tilecli.compare(tmp_path / "back", smol, norm=0.2 if "FP4" in preset else 0.04)
    if preset != "FP8_BLOCK":  # its short blocks are beyond the loader
        _, got = loaded(CAUSAL, tmp_path / "small", torch.arange(1, 9)[None])
        assert_near(got, load_file(tmp_path / "back/model.safetensors"))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(("scheme", "element"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)])
@pytest.mark.parametrize(
    ("rule", "mode"), [("floor", ScaleCalculationMode.FLOOR), ("ceil", ScaleCalculationMode.RCEIL)]
)
def test_mx_bytes_are_torchao_s(smol, scheme, element, rule, mode):
    weight = load_file(f"{smol}/model.safetensors")[WEIGHT]
    got = tilecli.quantize(weight, scheme=scheme, scale_rule=rule).values()
    for ours, theirs in zip(got, reversed(to_mx(weight, element, 32, mode)), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8).reshape(ours.shape))


@pytest.mark.parametrize(("scheme", "name"), [("mxfp8", "mxfp8_e4m3"), ("mxfp4", "mxfp4_e2m1")])
def test_mx_values_are_gfloat_s(smol, scheme, name):
    blocks = tilecli.load(f"{smol}:{WEIGHT}")[:8].astype("f8").reshape(-1, 32)
    form = getattr(gfloat_formats, f"format_info_{name}")
    want = [quantize_block(form, block, compute_scale_amax, RoundMode.TiesToEven) for block in blocks]
    assert np.array_equal(tilecli.dequantize(tilecli.quantize(blocks, scheme=scheme)), want)
