import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors

import tilecli
from checkpoint_support import INDEX, NORM, K, Q, read, small_model, snapshot, write_model, write_shard
from support import TYPES, assert_same
from tilecli.jobs.running import Job, Session, run_job


def assert_members(path, before, change, names=None):
    got = read(path)
    assert got.keys() == before.keys()
    for name, x in before.items():
        is_changed = x.dtype.kind == "f" if names is None else name in names
        assert_same(got[name], np.asarray(change(name, x)) if is_changed else x)


def test_a_cast_keeps_the_model_s_shards_and_files(cli, model, backend):
    for name in ("pytorch_model.bin", "original/consolidated.00.pth", "consolidated.safetensors", "2_Dense/a.txt"):
        write_shard(f"model/{name}", {})
    details = cli.json("cast", "model", "--dtype", "bf16", "-o", "half", "--backend", backend)["details"]
    assert_members("half", model, lambda name, x: x.astype(TYPES["bf16"]))
    left_out = ["consolidated.safetensors", "original/consolidated.00.pth", "pytorch_model.bin"]
    assert details["checkpoint"] == {"computed": 5, "copied": 2, "left_out": left_out}
    assert set(os.listdir("model")) - set(os.listdir("half")) == {"original", *left_out[::2]}
    assert Path("half/2_Dense/a.txt").read_bytes() == Path("model/2_Dense/a.txt").read_bytes()
    old, new = (json.loads(Path(folder, INDEX).read_text()) for folder in ("model", "half"))
    assert new == old | {"metadata": {"total_size": sum(x.nbytes for x in read("half").values()), "note": 2}}
    config = json.loads(Path("half/config.json").read_text())
    assert config == {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert safetensors.safe_open(f"half/{new['weight_map'][K]}", "np").metadata() == {"format": "pt"}


@pytest.mark.parametrize("options", [("--dtype", "e4m3"), ("--dtype", "f16", "--include", NORM)])
def test_the_config_keeps_a_type_in_which_the_model_still_loads(cli, model, options):
    cli.run("cast", "model", *options, "-o", "out")
    assert Path("out/config.json").read_text() == Path("model/config.json").read_text()


def test_checkpoints_meet_by_name_however_they_are_stored(cli, model, rng, backend):
    other = dict(reversed(small_model(rng, "other").items()))
    np.savez_compressed("other.npz", **other | {K: np.asfortranarray(other[K]), Q: other[Q].astype(">f4")})
    for operand, output in (("other", "sum/"), ("other.npz", "sum.safetensors"), (f"other/{INDEX}", "sum.npz")):
        cli.run("add", "model", operand, "-o", output, "--backend", backend)
        assert_members(output, model, lambda name, x: x + other[name])


@pytest.mark.parametrize("options", [(), ("--check",), ("--memory", "4K")])
def test_work_that_depends_on_position_is_done_member_by_member(cli, model, backend, options):
    options = ("--include", "*_proj.*", "--backend", backend, *options)
    cli.run("tril", "model", *options, "-o", "lower")
    assert_members("lower", model, lambda name, x: np.tril(x), [Q, K])
    cli.run("eval", "x - amax(x) + v", "x=model", f"v=model/:{NORM}", *options, "-o", "shifted")
    assert_members("shifted", model, lambda name, x: x - x.max() + model[NORM], [Q, K])
    cli.run("gemm", "model", np.eye(6, 2, dtype="f4"), *options, "-o", "thin")
    assert_members("thin", model, lambda name, x: x[:, :2], [Q, K])


def test_members_of_one_element_are_not_reduced_together(cli):
    np.savez("a.npz", a=np.float32(1), b=np.float32(5))
    cli.run("eval", "x - mean(x)", "x=a.npz", "-o", "b.npz")
    assert read("b.npz") == {"a": 0, "b": 0}


@pytest.mark.parametrize("skipped", ["", "b", "d"])
def test_neighbours_are_computed_together_around_a_member_that_is_copied(cli, rng, skipped):
    members = {name: rng.standard_normal((3, n + 1), "f4") for n, name in enumerate("abcd")}
    write_shard("a.safetensors", members)
    cli.run("mul", "a.safetensors", 2, *["--exclude", skipped] * bool(skipped), "-o", "b.safetensors")
    assert_members("b.safetensors", members, lambda name, x: 2 * x, set(members) - {skipped})


def test_members_that_are_not_selected_keep_their_bits(cli):
    odd = np.uint32([0x7FA00001, 0xFFC12345]).view("f4")
    members = {"w": np.float32([1, 2]), "nan": odd, "label": np.array(["run"]), "table": np.ones(2, "f4,i4")}
    np.savez_compressed("a.npz", **members, order=np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)))
    cli.run("mul", "a.npz", 2, "--exclude", "nan", "-o", "b.npz")
    old, new = zipfile.ZipFile("a.npz"), zipfile.ZipFile("b.npz")
    assert [name for name in old.namelist() if old.read(name) != new.read(name)] == ["w.npy"]
    assert "label" in cli.run("mul", "a.npz", 2, "-o", "b.safetensors", code=2).err
    np.savez("c.npz", w=members["w"], order=np.load("a.npz")["order"])
    cli.run("mul", "c.npz", 2, "-o", "c.safetensors")
    assert tilecli.load("c.safetensors:order").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_untyped_floats_are_not_passed_over_in_silence(cli):
    np.savez("a.npz", w=np.ones(2), narrow=np.ones(2, TYPES["e4m3"]))
    assert "untyped" in cli.run("mul", "a.npz", 2, "-o", "b.npz", code=2).err
    cli.run("mul", "a.npz", 2, "--exclude", "narrow", "-o", "b.npz")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("mul model 2 -o x.npy", f"`{Q}`"),
        ("mul model 2", "-o"),
        ("mul model 2 --in-place", "-o model"),
        ("mul model 2 --include k_proj -o out", "'*k_proj*'"),
        ("mul model 2 --include steps -o out", "no floating-point member"),
        ("mul model 2 --exclude k_proj -o out", "matches no member"),
        ("mul model 2 --exclude * -o out", "leaves no"),
        ("mul model/:scale 2 --include scale -o x.npy", "no operand is a checkpoint"),
        ("add model few.safetensors -o out", "it lacks `steps`"),
        ("add few.safetensors model -o out.npz", "it lacks `steps`"),
        ("transpose model -o out", "model:scale"),
        ("mul model 1e6 --dtype f16 -o out/new", "overflow"),
        ("mul model 2 -o mine", "notes.txt"),
        ("mul model 2 -o .", "current"),
        ("mul model 2 -o mine/notes.txt/", "is a file"),
        ("mul model 2 -o one.safetensors", "`other`"),
        ("mul model/:scale 2 -o model/:scale", "written whole"),
        ("mul model/:nothing 2 -o x.npy", "no member `nothing`"),
    ],
)
def test_a_refusal_changes_nothing(cli, model, words, said):
    write_shard("few.safetensors", {Q: model[Q], K: model[K]})
    write_shard("one.safetensors", {"other": model[Q]})
    write_shard("mine/notes.txt", {})
    before = snapshot()
    assert said in cli.run(*words.split(), code=2).err
    assert snapshot() == before


def test_overflow_is_counted_unless_the_result_replaces_an_operand(cli):
    write_shard("a.safetensors", {"a": np.float16([1, 6e4]), "b": np.float16([[6e4]])})
    assert cli.json("mul", "a.safetensors", 2, "-o", "b.safetensors")["details"]["overflows"] == 2
    assert "overflow" in cli.run("mul", "a.safetensors", 2, "-o", "a.safetensors", code=2).err


def test_an_overflow_names_its_member_and_its_index_there(cli):
    write_shard("a.safetensors", {"a": np.ones((2, 2), "f4"), "b": np.float32([[1, 1], [1e9, 1]])})
    said = cli.run("cast", "a.safetensors", "--dtype", "f16", "-o", "b.safetensors", code=2).err
    assert "a.safetensors:b" in said and "(1, 0)" in said


@pytest.mark.parametrize(
    ("weight", "kind", "scale"),
    [
        ("p.weight", TYPES["e4m3"], "p.weight_scale_inv"),
        ("p.weight_packed", "u1", "p.weight_scale"),
        ("p.qweight", "i8", "p.scales"),
    ],
)
def test_a_quantised_weight_is_not_parted_from_its_scales(cli, weight, kind, scale):
    write_shard("q.safetensors", {weight: np.ones(4, kind), scale: np.ones(1, "f4"), "norm": np.ones(2, "f4")})
    said = cli.run("cast", "q.safetensors", "--dtype", "bf16", "-o", "out.npz", code=2).err
    assert ("the tool that wrote it" if weight == "p.qweight" else "`tilecli dequantize`") in said
    write_shard("plain.safetensors", {"p.weight": np.ones(4, "f4"), "norm": np.ones(2, "f4")})
    assert "dequantize" in cli.run("add", "plain.safetensors", "q.safetensors", "-o", "out.npz", code=2).err
    cli.run("mul", "q.safetensors", 2, "--include", "norm", "-o", "out.safetensors")


def test_python_takes_checkpoints_by_their_paths(cli, model):
    shift = np.float32(0.25)
    assert tilecli.add(Path("model"), np.array(shift), exclude=[K, Q], output="out") is None
    assert_members("out", model, lambda name, x: x + shift, [NORM, "scale", "none"])
    assert_same(tilecli.load(f"model:{K}"), model[K])
    with pytest.raises(ValueError, match="whole model"):
        tilecli.load("model")


def test_a_cache_s_links_are_followed(cli, model):
    Path("cache/snapshots/abc").mkdir(parents=True)
    for name in os.listdir("model"):
        Path("cache/snapshots/abc", name).symlink_to(f"../../../model/{name}")
    Path("cache/refs").mkdir()
    Path("cache/refs/main").write_text("abc")
    for operand in ("cache", "cache/snapshots/abc"):
        cli.run("mul", operand, 2, "-o", "out")
        assert_members("out", model, lambda name, x: x * 2)
        assert sorted(os.listdir("out")) == sorted(os.listdir("model"))
        assert not any(path.is_symlink() for path in Path("out").iterdir())


def test_many_shards_take_few_descriptors_and_one_progress_bar(cli, rng):
    shards = [{f"{shard}.{n}": rng.standard_normal((n + 1, 3)) for n in range(4)} for shard in range(60)]
    members, shares, opened = write_model("model", *shards), [], [len(os.listdir("/dev/fd"))]

    def progress(share):
        shares.append(share)
        opened.append(len(os.listdir("/dev/fd")))

    job = Job("transpose", {"x": "model", "output": "out", "backend": "cpu"})
    assert run_job(job, Session(progress=progress)).exit_code == 0
    assert_members("out", members, lambda name, x: x.T)
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1) and max(opened) < opened[0] + 30
