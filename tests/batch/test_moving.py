"""--resume in a project that has been copied, moved or restored, and after a second run that was broken off."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import assert_same

DOUBLE = "op: mul, inputs: [{}, 2], in_place: true"
SWEEP = "op: sub, each: 'w-*.npy', inputs: ['{file}', 1], in_place: true"
MOVES = {
    "copied with times": shutil.copytree,
    "copied without": lambda old, new: shutil.copytree(old, new, copy_function=shutil.copy),
    "copied with links": lambda old, new: shutil.copytree(old, new, symlinks=True),
    "renamed": os.rename,
}


@pytest.fixture
def project(batch, tmp_path):
    """The batch, in first/work/."""
    os.mkdir("first")
    os.rename("work", "first/work")
    os.chdir("first")
    return batch


@pytest.fixture
def run_until(batch):
    """Runs the batch, which dies once it has written that many arrays."""
    return lambda count, *options: batch.run_until(2 * count, *options, suffixes=".npy")


def move(how):
    os.chdir("..")
    MOVES[how]("first", "second")
    os.chdir("second")


def weights(batch):
    return [batch.load(f"w-{name}.npy")[0] for name in "abc"]


def with_weights(batch):
    for name in "abc":
        batch.save(f"w-{name}.npy", np.full(4, 100.0))
    return batch.jobs(SWEEP)


@pytest.mark.parametrize("how", MOVES)
@pytest.mark.parametrize("path", ["x.npy", "../up.npy", "near/up.npy", "far/far.npy", "ABSOLUTE/far.npy"])
def test_an_in_place_job_is_known_wherever_its_file_is(project, tmp_path, how, path):
    project.save("../up.npy", project.x), project.save("../../disk/far.npy", project.x)
    os.mkdir("data"), shutil.copy("up.npy", "data")
    os.symlink("../data", "work/near"), os.symlink(tmp_path / "disk", "work/far")
    path = path.replace("ABSOLUTE", str(tmp_path / "disk"))
    project.jobs(DOUBLE.format(path)).run()
    move(how)
    assert [project.statuses(*options) for options in (["--resume"], [], ["--resume"])] == ["skipped", "ok", "skipped"]
    assert_same(np.load(os.path.join("work", path)), 4 * project.x)


@pytest.mark.parametrize("how", ["copied without", "renamed"])
@pytest.mark.parametrize("written", range(5))
def test_a_pipeline_is_finished_in_a_copy(project, run_until, how, written):
    project.jobs(
        "name: t, op: add, inputs: [x.npy, y.npy]",
        "op: mul, inputs: [$t, 2], output: ../a.npy",
        "op: add, inputs: [x.npy, ../a.npy], in_place: true",
        DOUBLE.format("x.npy"),
        "op: add, inputs: [x.npy, 1], output: b.npy",
    )
    run_until(written)
    move(how)
    project.run("--resume")
    assert_same(project.load("b.npy"), 2 * (3 * project.x + 2 * project.y) + 1)


def test_a_result_that_cannot_be_redone_still_follows_its_other_inputs(batch):
    batch.jobs("op: add, inputs: [x.npy, y.npy], output: a.npy", DOUBLE.format("x.npy")).run()
    batch.save("y.npy", batch.x)
    assert "needs `x.npy` as it was" in batch.refusal("--resume")


@pytest.mark.parametrize("how", [None, "copied without"])
@pytest.mark.parametrize("written", range(3))
def test_a_second_run_is_finished(project, run_until, how, written):
    with_weights(project).run()
    assert run_until(written)
    if how:
        move(how)
    run_until(1, "--resume")
    for _ in range(2):
        project.run("--resume")
        assert weights(project) == [98, 98, 98]


def test_a_second_run_of_one_job_leaves_the_others_applied(batch, run_until):
    with_weights(batch).run()
    assert run_until(0, "--only", "sub[w-b.npy]")
    batch.run("--dry-run")
    batch.run("--resume")
    assert weights(batch) == [99, 98, 99]


def test_a_backup_restored_over_a_later_run(batch, run_until):
    with_weights(batch).run()
    shutil.copytree("work", "backup")
    assert run_until(1)
    shutil.copytree("backup", "work", dirs_exist_ok=True)
    assert batch.statuses("--resume") == "skipped skipped skipped"
    assert weights(batch) == [99, 99, 99]


def test_a_file_restored_from_part_way_gets_only_the_remaining_jobs(batch):
    batch.jobs(*[DOUBLE.format("x.npy")] * 4).run()
    batch.save("x.npy", 2 * batch.x)
    assert batch.statuses("--resume") == "skipped ok ok ok"
    assert_same(batch.load("x.npy"), 16 * batch.x)


def test_a_renamed_file_is_refused(batch):
    with_weights(batch).run()
    os.rename("work/w-b.npy", "work/w-d.npy")
    message = batch.refusal("--resume")
    assert "`w-d.npy` holds what an in-place job left under another name" in message
    os.remove(message.rpartition("remove ")[2].strip())
    assert batch.statuses("--resume") == "skipped skipped ok"


def test_a_renamed_batch_is_refused_until_its_state_follows(batch):
    batch.jobs(DOUBLE.format("x.npy")).run()
    os.rename(batch.path, "work/new.yaml")
    batch.path = "work/new.yaml"
    assert ".batch.yaml.state to " in batch.refusal("--resume")
    os.rename("work/.batch.yaml.state", "work/.new.yaml.state")
    assert batch.statuses("--resume") == "skipped"


def test_another_batchs_work_is_no_obstacle(batch):
    batch.jobs(DOUBLE.format("x.npy")).run()
    batch.path = "work/new.yaml"
    assert batch.jobs(DOUBLE.format("x.npy")).statuses("--resume") == "ok"


def test_a_copy_of_a_read_only_project_is_refused(project, monkeypatch, tmp_path):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: not path.endswith("first/work") and access(path, mode))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    project.save("../up.npy", project.x)
    project.jobs(DOUBLE.format("../up.npy")).run()
    move("copied without")
    assert "in a batch of another name or folder" in project.refusal("--resume")


def test_a_damaged_list_of_runs_is_not_guessed_at(batch):
    batch.jobs(DOUBLE.format("x.npy")).run()
    Path("work/.batch.yaml.state/runs.json").write_text("[")
    assert "damaged" in batch.refusal("--resume")
    assert (batch.statuses(), batch.statuses("--resume")) == ("ok", "skipped")


def test_dropping_the_job_that_made_a_file_does_not_repeat_those_after_it(batch):
    batch.jobs("op: add, inputs: [x.npy, 1], output: a.npy", DOUBLE.format("a.npy")).run()
    assert "earlier version" in batch.jobs(DOUBLE.format("a.npy")).refusal("--resume")


@pytest.mark.parametrize("option", ["--saturate", "--allow-overflow"])
def test_the_answer_to_an_overflow_can_be_given_on_resuming(batch, run_until, option):
    with_weights(batch)
    assert run_until(1)
    assert batch.statuses("--resume", option) == "skipped ok ok"
    assert batch.statuses("--resume", option) == "skipped skipped skipped"
