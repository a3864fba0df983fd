import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import assert_same
from tilecli.batch import journal

PIPELINE = [
    "name: t, op: add, inputs: [x.npy, 1]",
    "name: a, op: mul, inputs: [$t, 2], output: a.npy",
    "name: b, op: add, inputs: [a.npy, y.npy], output: b.npy",
    "name: c, op: add, inputs: [y.npy, 3], output: c.npy",
]
INCREMENT = "op: add, inputs: [x.npy, y.npy], in_place: true"
# Each has jobs that destroy their own inputs, and what its files hold when every job has been applied once.
DESTRUCTIVE = {
    "in place, twice": (
        [
            "op: mul, inputs: [x.npy, 3], output: a.npy",
            INCREMENT,
            INCREMENT,
            "op: mul, inputs: [x.npy, 2], output: b.npy",
        ],
        lambda x, y: {"a.npy": 3 * x, "x.npy": x + 2 * y, "b.npy": 2 * (x + 2 * y)},
    ),
    "over its own input": (["op: add, inputs: [x.npy, 1], output: ./x.npy"], lambda x, y: {"x.npy": x + 1}),
    "by way of a result and a file": (
        [
            "name: t, op: add, inputs: [x.npy, 1]",
            "op: mul, inputs: [$t, 2], output: a.npy",
            "op: add, inputs: [a.npy, 1], output: x.npy",
        ],
        lambda x, y: {"a.npy": 2 * x + 2, "x.npy": 2 * x + 3},
    ),
    "on an earlier output": (
        [
            "op: add, inputs: [x.npy, 1], output: a.npy",
            "op: mul, inputs: [a.npy, 1], output: b.npy",
            *["op: mul, inputs: [a.npy, 2], in_place: true"] * 2,
        ],
        lambda x, y: {"a.npy": 4 * (x + 1), "b.npy": x + 1},
    ),
    "after a backup": (
        ["op: mul, inputs: [x.npy, 1], output: old.npy", "op: add, inputs: [y.npy, 1], output: x.npy"],
        lambda x, y: {"old.npy": x, "x.npy": y + 1},
    ),
    "an archive": (
        ["op: add, inputs: [x.npz, 1], output: x.npz"],
        lambda x, y: {"x.npz": x + 1},
    ),
    "back to the same bytes": (["op: mul, inputs: [x.npy, -1], in_place: true"] * 3, lambda x, y: {"x.npy": -x}),
}


def ledger_of(name):
    return next(
        p
        for p in Path("work/.batch.yaml.state").iterdir()
        if json.loads(p.read_text()).get("output", "").endswith(name)
    )


def rewrite_keeping_size_and_time(batch):
    before = os.stat("work/y.npy")
    while os.stat("work/y.npy").st_ctime_ns == before.st_ctime_ns:
        with open("work/y.npy", "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(9).tobytes())
        os.utime("work/y.npy", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        (lambda batch: None, ""),
        (lambda batch: os.remove("work/b.npy"), "b"),
        (lambda batch: os.remove("work/a.npy"), "ta"),
        (lambda batch: batch.save("c.npy", batch.x), "c"),
        (lambda batch: batch.save("x.npy", -batch.x), "tab"),
        (rewrite_keeping_size_and_time, "bc"),
        (lambda batch: batch.jobs(PIPELINE[0].replace("1", "5"), *PIPELINE[1:]), "tab"),
        (lambda batch: batch.jobs(PIPELINE[3], *PIPELINE[:3]), ""),
        (lambda batch: batch.jobs(*PIPELINE, defaults="dtype: f64"), "tabc"),
        (lambda batch: ledger_of("c.npy").write_text(""), "c"),
    ],
)
def test_only_what_is_missing_or_stale_is_redone(batch, change, redone):
    batch.jobs(*PIPELINE).run()
    change(batch)
    assert "".join(job["name"] for job in batch.run("--resume") if job["status"] == "ok") == redone
    assert batch.statuses("--resume") == "skipped skipped skipped skipped"
    resumed = [batch.load(f"{name}.npy") for name in "abc"]
    assert batch.statuses() == "ok ok ok ok"
    for name, array in zip("abc", resumed, strict=True):
        assert_same(array, batch.load(f"{name}.npy"))


def test_resuming_from_another_folder(batch):
    batch.jobs(*PIPELINE).run()
    os.rename("work", "moved")
    os.chdir("moved")
    assert {job["status"] for job in batch.cli.json("run", "batch.yaml", "--resume")["jobs"]} == {"skipped"}


def test_a_comparison_is_never_skipped(batch):
    batch.jobs(*PIPELINE, "op: compare, inputs: [$t, $t]", "op: compare, inputs: [$c, c.npy]").run()
    assert batch.statuses("--resume") == "ok skipped skipped skipped ok ok"


@pytest.mark.parametrize("stamped_from", [0, 1 << 20])
@pytest.mark.parametrize("case", DESTRUCTIVE)
def test_a_kill_at_any_moment_applies_nothing_twice(batch, monkeypatch, case, stamped_from):
    monkeypatch.setattr(journal, "_STAMPED_FROM", stamped_from)
    jobs, expected = DESTRUCTIVE[case]
    for moment in itertools.count():
        shutil.rmtree("work")
        batch.save("x.npy", batch.x), batch.save("x.npz", batch.x), batch.save("y.npy", batch.y), batch.jobs(*jobs)
        was_killed = batch.run_until(moment)
        batch.run_until(moment % 4, "--resume")
        batch.run("--resume")
        for name, array in expected(batch.x, batch.y).items():
            assert_same(batch.load(name), array)
        assert "ok" not in batch.statuses("--resume")
        if not was_killed:
            break
    assert moment >= (4 if stamped_from else 6)


def test_an_in_place_job_is_known_after_a_copy_and_on_another_backend(batch):
    batch.jobs(INCREMENT).run()
    os.rename("work", "old")
    shutil.copytree("old", "work", copy_function=shutil.copy)
    [record] = batch.run("--resume", "--backend", "cpu", "--check")
    assert "an input has changed" in record["message"]
    assert_same(batch.load("x.npy"), batch.x + batch.y)


def test_an_in_place_job_is_applied_to_new_data_and_without_resume(batch):
    batch.jobs(INCREMENT).run()
    batch.save("x.npy", batch.x)
    assert [batch.statuses(*how) for how in (["--resume"], [], ["--resume"])] == ["ok", "ok", "skipped"]
    assert_same(batch.load("x.npy"), batch.x + 2 * batch.y)


def test_an_in_place_job_can_be_added_but_not_edited(batch):
    batch.jobs(INCREMENT).run()
    assert "earlier version" in batch.jobs(INCREMENT.replace("add", "sub")).refusal("--resume")
    assert batch.jobs(INCREMENT, "op: mul, inputs: [x.npy, 2], in_place: true").statuses("--resume") == "skipped ok"
    assert "earlier version" in batch.jobs(INCREMENT).refusal("--resume")
    assert_same(batch.load("x.npy"), 2 * (batch.x + batch.y))


def test_a_file_that_the_batch_made_is_made_again_for_a_job_that_needs_it_as_it_was(batch):
    jobs, expected = DESTRUCTIVE["on an earlier output"]
    batch.jobs(*jobs).run()
    os.remove("work/b.npy")
    assert batch.statuses("--resume") == "ok ok ok ok"
    for name, array in expected(batch.x, batch.y).items():
        assert_same(batch.load(name), array)


@pytest.mark.parametrize(("case", "output"), [("in place, twice", "a.npy"), ("after a backup", "old.npy")])
def test_a_job_whose_input_is_gone_is_not_run_on_other_data(batch, case, output):
    batch.jobs(*DESTRUCTIVE[case][0]).run()
    os.remove(f"work/{output}")
    assert "batch.yaml:2: job `mul` must run, but needs `x.npy` as it was" in batch.refusal("--resume")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"version": 3}', "has version 3"),
        ("{", "damaged"),
        ('{"version": 1, "entries": [{"writes": "1"}]}', "damaged"),
    ],
)
def test_unknown_state_is_not_guessed_at(batch, text, said):
    batch.jobs(INCREMENT).run()
    ledger_of("x.npy").write_text(text)
    assert said in batch.refusal("--resume")
    assert (batch.statuses(), batch.statuses("--resume")) == ("ok", "skipped")


def test_an_in_place_job_that_cannot_be_recorded_is_not_applied(batch):
    Path("work/.batch.yaml.state").write_text("in the way")
    assert batch.jobs(PIPELINE[3], INCREMENT).statuses("--resume", code=2) == "ok error"
    assert "cannot write it" in batch.refusal()
    assert_same(batch.load("x.npy"), batch.x)


def test_a_read_only_folder_keeps_its_state_elsewhere(batch, monkeypatch, tmp_path):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: not path.endswith("/work") and access(path, mode))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    batch.jobs("op: add, inputs: [x.npy, 1], output: ../a.npy").run()
    assert batch.statuses("--resume") == "skipped" and not batch.has(".batch.yaml.state")


@pytest.mark.parametrize("gate", ["op: compare, inputs: [x.npy, y.npy]", "op: mul, inputs: [x.npy, 1], judge: y.npy"])
def test_a_verdict_stands_after_its_operand_is_replaced(batch, gate):
    batch.jobs(gate, "op: mul, inputs: [x.npy, 2], in_place: true")
    batch.save("y.npy", batch.x)
    batch.run()
    assert batch.statuses("--resume") == "skipped skipped"
    batch.run("--only", gate.split()[1].strip(","), code=1)

    batch.save("x.npy", batch.x / 2)
    batch.run("--keep-going", code=1)
    assert_same(batch.load("x.npy"), batch.x)
    assert "needs `x.npy` as it was" in batch.refusal("--resume")
