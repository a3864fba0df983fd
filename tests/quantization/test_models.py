"""`quantize` and `dequantize` on archives and models' folders, in the shell, in batches and in Python."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tilecli
from checkpoint_support import read, snapshot, write_model, write_shard
from support import TYPES, assert_same

LAYER = "model.layers.0."
Q, K, V, GATE, UP = (f"{LAYER}{name}_proj.weight" for name in ("attn.q", "attn.k", "attn.v", "mlp.gate", "mlp.up"))
EXPERTS = [f"{LAYER}mlp.experts.{number}.{name}.weight" for number in range(2) for name in ("w1", "w2")]
NEVER = ["model.embed_tokens", "lm_head", f"{LAYER}mlp.gate", "vision_tower.layers.0.attn.q_proj"]


def model(rng, names, config=None, shape=(64, 64)):
    members = {name: (rng.standard_normal(shape) * (n + 1)).astype("f4") for n, name in enumerate(names)}
    write_model(
        "model",
        dict(list(members.items())[::2]),
        dict(list(members.items())[1::2]) | {"norm.weight": np.ones(64, "f4")},
    )
    Path("model/config.json").write_text(json.dumps({"dtype": "float32", **(config or {})}))
    return members


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def is_ignored(layer, config):
    return any(each == layer or (each.startswith("re:") and re.match(each[3:], layer)) for each in config["ignore"])


def test_linear_layers_are_taken_and_the_config_lists_the_rest(cli, rng):
    members = model(rng, [Q, K, V, GATE, UP, *(f"{name}.weight" for name in NEVER)])
    details = cli.json("quantize", "model", "--scheme", "nvfp4", "-o", "small", "--check")["details"]
    got, config = read("small"), config_of("small")["quantization_config"]
    errors = [each["relative_error"] for each in details["members"]]
    assert {each["name"] for each in details["members"]} == {Q, K, V, GATE, UP} and errors == sorted(errors)[::-1]
    for group in ([Q, K, V], [GATE, UP]):
        g = np.float32(2688) / max(abs(members[name]).max() for name in group)
        assert all(got[f"{name}_global_scale"] == g for name in group)
    for layer in NEVER:
        assert_same(got[f"{layer}.weight"], members[f"{layer}.weight"])
    assert all(is_ignored(layer, config) for layer in [*NEVER, "model.vision_tower.vision_model.fc1", "proj_out"])
    assert not any(is_ignored(name.removesuffix(".weight"), config) for name in (Q, K, V, GATE, UP))
    assert "dequantize" in cli.run("quantize", "small", "--scheme", "mxfp4", "-o", "twice", code=2).err
    cli.run("dequantize", "small", "-o", "back", "--check")
    cli.run("compare", "back", "model", "--norm", "0.15")
    assert config_of("back") == config_of("model")


def test_a_shape_that_the_block_does_not_divide_is_left_and_the_hint_works(cli, rng):
    model(rng, [Q, K], shape=(192, 576))
    assert "--block 64x64" in cli.run("quantize", "model", "--scheme", "fp8-block", "-o", "small", code=2).err
    cli.run("quantize", "model", "--scheme", "fp8-block", "--block", "64x64", "-o", "small")
    assert config_of("small")["quantization_config"]["weight_block_size"] == [64, 64]


def test_transposed_layers_are_never_taken(cli, rng):
    model(rng, ["h.0.attn.c_attn.weight", "h.0.mlp.c_proj.weight", "wte.weight"], {"model_type": "gpt2"})
    assert "transposed" in cli.run("quantize", "model", "--scheme", "fp8-row", "-o", "small", code=2).err


@pytest.mark.parametrize(
    ("words", "skipped"),
    [
        ("--scheme fp8-row", []),
        ("--scheme nvfp4", EXPERTS),
        ("--scheme fp8-row --exclude *.1.w2.*", EXPERTS[:3]),
        ("--scheme fp8-row --include *", [f"{name}.weight" for name in NEVER]),
    ],
)
def test_what_the_loader_cannot_take_is_left_whole_and_reported(cli, rng, words, skipped):
    members = model(rng, [Q, *EXPERTS, *(f"{name}.weight" for name in NEVER)], {"tie_word_embeddings": True})
    details = cli.json("quantize", "model", *words.split(), "-o", "small")["details"]
    assert sorted(each["name"] for each in details["skipped"]) == sorted(skipped)
    for name in skipped:
        assert_same(read("small")[name], members[name])


def test_a_head_of_any_name_is_ignored_though_it_has_no_weight(cli, rng):
    model(rng, [Q, "model.fc1.weight", "model.fc2.weight"])
    cli.run("quantize", "model", "--scheme", "fp8-row", "--include", Q, "--include", "*.fc1.*", "-o", "small")
    config = config_of("small")["quantization_config"]
    assert all(is_ignored(layer, config) for layer in ("decoder", "generator_lm_head", "heads.0", "fc2"))
    assert not any(is_ignored(layer, config) for layer in ("model.fc1", "fc1", "layers.0.attn.q_proj"))


@pytest.mark.parametrize(
    ("kind", "stored", "loaded"),
    [
        ("nomic_bert", "encoder.layers.0.attn.Wqkv", "layers.0.self_attn.k_proj"),
        ("axk2", f"{LAYER}norm.W_up", f"{LAYER}norm.mlp.fc2"),
        ("unknown", "backbone.layers.0.mixer.mix", f"{LAYER}attn.mix"),
        ("zamba", f"{LAYER}shared_transf.mlp.up_proj", "model.layers.6.shared_transf.mlp.up_proj"),
        ("unknown", "connecting.linear_1", "model.projector.linear_1"),
    ],
)
def test_a_whole_layer_is_ignored_under_the_name_that_it_loads_by(cli, rng, kind, stored, loaded):
    model(rng, [UP, f"{stored}.weight"], {"model_type": kind})
    details = cli.json("quantize", "model", "--scheme", "fp8-row", "-o", "small")["details"]
    config = config_of("small")["quantization_config"]
    assert [each["name"] for each in details["skipped"]] == [f"{stored}.weight"]
    assert is_ignored(loaded, config) and not is_ignored(UP.removesuffix(".weight"), config)


@pytest.mark.parametrize(
    ("kind", "others", "scheme", "advice"),
    [
        ("llama4_text", [], "fp8-row", "--scheme fp8-block --block 64x64"),
        ("gpt_bigcode", [], "nvfp4", "--scheme fp8-row"),
        ("rwkv", [], "mxfp4", "--scheme fp8-row"),
        ("unknown", [f"{LAYER}router.scale"], "fp8-block", "--scheme fp8-row"),
    ],
)
def test_a_model_that_would_not_load_is_refused_and_the_hint_works(cli, rng, kind, others, scheme, advice):
    model(rng, [Q, K, *others], {"model_type": kind})
    assert advice in cli.run("quantize", "model", "--scheme", scheme, "-o", "small", code=2).err
    cli.run("quantize", "model", *advice.split(), "-o", "small")


def test_an_image_model_s_excluded_layer_is_ignored_under_its_usual_name(cli):
    dense = {f"encoder.layer.0.{name}.dense.weight": np.ones((64, 64), "f4") for name in ("attention.output", "output")}
    write_model("model", dense, {"embeddings.projection.weight": np.ones((64, 3, 2, 2), "f4")})
    cli.run("quantize", "model", "--scheme", "fp8-row", "--exclude", "*attention*", "-o", "small")
    config = config_of("small")["quantization_config"]
    assert is_ignored("layers.0.attention.o_proj", config) and not is_ignored("layers.0.mlp.fc2", config)


def test_a_model_whose_layers_move_takes_no_choice_of_them(cli, rng):
    model(rng, [Q, K], {"model_type": "rt_detr"})
    words = "quantize", "model", "--scheme", "fp8-row", "-o", "small"
    assert "leave out" in cli.run(*words, "--exclude", Q, code=2).err
    cli.run(*words)


@pytest.mark.parametrize("blocks", [("96x96", "128x128"), ("128x128", "96x96")])
def test_an_archive_takes_no_second_size_of_blocks(cli, rng, blocks):
    write_shard("t.safetensors", {name: rng.standard_normal((192, 192), "f4") for name in "ab"})
    words = "quantize", "t.safetensors", "--scheme", "fp8-block", "-o", "t2.safetensors"
    cli.run(*words, "--block", blocks[0], "--include", "a")
    Path("t2.safetensors").rename("t.safetensors")
    assert "another size" in cli.run(*words, "--block", blocks[1], "--include", "b", code=2).err
    cli.run(*words, "--block", blocks[0], "--include", "b")


def test_a_config_s_size_of_blocks_follows_its_weights(cli, rng):
    members = tilecli.quantize(rng.standard_normal((192, 192), "f4"), scheme="fp8-block", block="96x96")
    want = tilecli.dequantize(members, block="96x96")
    write_shard("q/model.safetensors", members | {"norm": np.ones(2, "f4")})
    Path("q/config.json").write_text('{"quantization_config": {"weight_block_size": [96, 96]}}')
    assert "cannot record" in cli.run("mul", "q", 1, "--include", "norm", "-o", "c.npz", code=2).err
    cli.run("mul", "q", 1, "--include", "norm", "-o", "c.safetensors")
    for path in ("c.safetensors", "q/model.safetensors"):
        cli.run("dequantize", path, "-o", "back.safetensors")
        assert_same(read("back.safetensors")["weight"], want)


def test_a_tower_that_cannot_be_packed_does_not_hold_back_its_model(cli, rng):
    model(rng, [Q, K], {"model_type": "gemma3", "vision_config": {"model_type": "siglip_vision_model"}})
    cli.run("quantize", "model", "--scheme", "nvfp4", "-o", "small")


def test_a_nan_is_traced_to_its_member_and_nothing_is_left(cli, rng):
    write_model("model", {Q: np.ones((2, 32), "f4")}, {K: np.full((2, 32), np.nan, "f4")})
    before = snapshot()
    for scheme in ("nvfp4", "mxfp8"):
        assert K in cli.run("quantize", "model", "--scheme", scheme, "-o", "small", code=2).err
    assert snapshot() == before


def test_an_archive_has_all_its_matrices_taken(cli, rng):
    np.savez("a", x=rng.standard_normal((4, 32)), odd=np.ones((2, 5)), bias=np.ones(32), steps=np.arange(3))
    assert "left whole" in cli.run("quantize", "a.npz", "--scheme", "mxfp4", "-o", "q.npz").out
    assert read("q.npz").keys() == {"x_packed", "x_scale", "odd", "bias", "steps"}
    cli.run("dequantize", "q.npz", "-o", "back.npz")
    cli.run("compare", "back.npz", "a.npz", "--norm", "0.3")


@pytest.mark.parametrize("shape", [(), (1,), (200,), (200, 1), (2, 3)])
def test_dequantize_reads_the_bf16_scales_of_others(cli, rng, shape):
    q, scale = rng.standard_normal((200, 300)).astype(TYPES["e4m3"]), rng.uniform(1, 2, shape).astype(TYPES["bf16"])
    write_shard("q.safetensors", {"a.weight": q, "a.weight_scale": scale, "a.input_scale": np.ones(1, "f4")})
    cli.run("dequantize", "q.safetensors", "-o", "back.safetensors", "--check")
    spread = scale.repeat(128, 0).repeat(128, 1)[:200, :300] if shape == (2, 3) else scale.reshape(-1, 1)
    ((name, got),) = read("back.safetensors").items()
    assert name == "a.weight"
    assert_same(got, q.astype("f4") * spread.astype("f4"))


def test_an_unknown_format_is_not_half_converted(cli):
    write_shard("q.safetensors", {"a.weight": np.ones((2, 8), "u1"), "a.weight_scale": np.ones((2, 1), "f4")})
    assert "unknown format" in cli.run("dequantize", "q.safetensors", "-o", "back.safetensors", code=2).err


def test_a_batch_chains_them_and_resumes(cli, rng):
    model(rng, [Q, K])
    jobs = [
        {"op": "quantize", "inputs": ["model"], "scheme": "mxfp8", "output": "small/"},
        {"op": "dequantize", "inputs": ["small/"], "output": "back/"},
        {"op": "compare", "inputs": ["back/", "model"], "norm": 0.05},
        {"op": "mul", "name": "twice", "inputs": [f"model:{Q}", 2]},
        {"op": "quantize", "inputs": ["$twice"], "scheme": "nvfp4", "output": "q.safetensors"},
        {"op": "dequantize", "name": "again", "inputs": ["q.safetensors"]},
        {"op": "compare", "inputs": ["$again", "$twice"], "norm": 0.15},
    ]
    Path("jobs.yaml").write_text(json.dumps({"jobs": jobs}))
    assert [job["status"] for job in cli.json("run", "jobs.yaml", "--resume")["jobs"]] == ["ok"] * 7
    assert [job["status"] for job in cli.json("run", "jobs.yaml", "--resume")["jobs"]][:2] == ["skipped"] * 2


def test_python_takes_paths_and_returns_the_record(cli, rng):
    members = model(rng, [Q, K])
    assert 0 < tilecli.quantize(Path("model"), scheme="fp8-row", output="small")["details"]["relative_error"] < 0.05
    tilecli.dequantize("small", dtype="bf16", output="back")
    assert read("back")[Q].dtype == TYPES["bf16"] and config_of("back")["dtype"] == "bfloat16"
    assert tilecli.dequantize(read("small")).keys() == {*members, "norm.weight"}


@pytest.mark.parametrize("words", ["cast model --dtype f16", "quantize model --scheme mxfp8"])
def test_one_shard_does_not_take_the_whole_model(cli, rng, words):
    model(rng, [Q, K])
    assert "own shards" in cli.run(*words.split(), "-o", "model/model-00001-of-00002.safetensors", code=2).err
