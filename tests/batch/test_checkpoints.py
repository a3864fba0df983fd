import os
from pathlib import Path

import pytest

from checkpoint_support import INDEX, K, Q, read, small_model
from support import assert_same


@pytest.fixture
def model(batch, rng):
    return small_model(rng, "work/model")


def statuses(records):
    return "".join(record["status"][0] for record in records)


def test_later_jobs_take_a_checkpoint_and_resume_follows_its_files(batch, model):
    batch.jobs(
        "op: cast, inputs: [model], dtype: f16, output: half/, name: half",
        f"op: mul, inputs: [$half, 2], include: [{Q}, {K}], output: twice.safetensors",
        f'op: add, inputs: ["half/:{K}[0]", "twice.safetensors:{K}[1]"], output: row.npy',
        f"op: compare, inputs: [half/{INDEX}, model], norm: 0.01",
    )
    assert statuses(batch.run("--dry-run")) == "ssss" and not batch.has("half")
    assert statuses(batch.run()) == "oooo"
    half = model[K].astype("f2")
    assert_same(batch.load("row.npy"), half[0] + 2 * half[1])
    assert statuses(batch.run("--resume")) == "ssso"
    os.remove("work/half/tokenizer.json")
    assert statuses(batch.run("--resume")) == "osso"
    os.utime("work/model/model-00002-of-00002.safetensors", (0, 0))
    assert statuses(batch.run("--resume")) == "oooo"


@pytest.mark.parametrize("operand", ["half/:nothing", "half/other.safetensors", f"half/:{K}[9]"])
def test_a_wrong_member_is_found_before_any_job_runs(batch, model, operand):
    batch.jobs("op: mul, inputs: [model, 2], output: half", f'op: mul, inputs: ["{operand}", 2], output: z.npy')
    batch.run(code=2)
    assert not batch.has("half")


def test_a_model_that_replaces_itself_is_changed_once(batch, model):
    batch.jobs("op: mul, inputs: [model, 2], output: model")
    assert statuses(batch.run() + batch.run("--resume")) == "os"
    Path("work/model/config.json").touch()
    Path("work/model/NOTES.md").write_text("doubled")
    assert statuses(batch.run("--resume")) == "s"
    assert_same(read("work/model")[K], model[K] * 2)


def test_a_model_that_was_changed_and_then_renamed_is_not_changed_again(batch, model):
    batch.jobs("op: mul, inputs: [model, 2], output: model")
    batch.run()
    os.rename("work/model", "work/renamed")
    batch.jobs("op: mul, inputs: [renamed, 2], output: renamed")
    batch.run("--resume", code=2)
    assert_same(read("work/renamed")[K], model[K] * 2)


def test_the_snapshot_of_a_cache_that_a_job_reads_is_no_output(batch, model):
    os.renames("work/model", "work/cache/snapshots/first")
    os.mkdir("work/cache/refs")
    Path("work/cache/refs/main").write_text("first")
    batch.jobs("op: mul, inputs: [cache, 2], output: cache/snapshots/first")
    batch.run(code=2)
    assert_same(read("work/cache/snapshots/first")[K], model[K])


def test_a_shard_of_a_model_that_a_job_reads_is_no_output(batch, model):
    batch.jobs("op: mul, inputs: [model, 2], output: model/model-00002-of-00002.safetensors")
    batch.run(code=2)
    assert_same(read("work/model")[K], model[K])


def test_a_saved_file_can_be_changed_in_place(batch):
    batch.jobs(
        'op: eval, expr: "s = -x; 2*s", inputs: {x: x.npy}, save: {s: s.npy}, output: z.npy',
        "op: add, inputs: [s.npy, 1], in_place: true",
    )
    assert statuses(batch.run() + batch.run("--resume")) == "ooss"
    os.remove("work/z.npy")
    batch.run("--resume")
    assert_same(batch.load("s.npy"), 1 - batch.x)


def test_a_part_depends_on_its_whole(batch):
    batch.jobs(
        'op: mul, inputs: ["x.npy[::-1]", 2], output: z.npy',
        'op: mul, inputs: ["z.npy[1:]", 1], name: kept',
        'op: add, inputs: ["$kept[0, ::-2]", 1], output: w.npy',
    )
    assert statuses(batch.run() + batch.run("--resume")) == "ooosss"
    batch.save("x.npy", -batch.x)
    assert statuses(batch.run("--resume")) == "ooo"
    assert_same(batch.load("w.npy"), -batch.x[1, ::-2] * 2 + 1)


def test_a_model_is_resumed_only_if_all_its_changed_shards_were_put_back(batch, model):
    shards = {path: path.read_bytes() for path in sorted(Path("work/model").glob("*.safetensors"))}
    batch.jobs("op: mul, inputs: [model, 2], output: model").run()
    for (path, original), code in zip(shards.items(), (2, 0), strict=True):
        path.write_bytes(original)
        batch.cli.run("run", batch.path, "--resume", code=code)
    assert_same(read("work/model")[K], model[K] * 2)


@pytest.mark.parametrize("report", ["config.json", "tokenizer.json", INDEX])
def test_a_report_replaces_no_file_of_a_model(batch, model, report):
    batch.jobs("op: cast, inputs: [model], dtype: f16, output: half/")
    assert "a model's files" in batch.refusal("--report", f"work/model/{report}")
