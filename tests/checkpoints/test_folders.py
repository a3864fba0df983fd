import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoint_support import INDEX, K, Q, read, snapshot, write_model
from support import assert_same
from tilecli.declaration import commands
from tilecli.jobs.running import Job, Session, run_job

SECOND = Path("model/model-00002-of-00002.safetensors")


def doubling(output, **session):
    return run_job(
        Job("mul", {**commands.find("mul").bind(["model", 2], {}), "output": output, "backend": "cpu"}),
        Session(**session),
    )


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_model_replaces_itself_and_keeps_its_permissions(cli, model, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("tilecli.files.folder_drafts.ctypes", type("Bare", (), {"CDLL": lambda name: ctypes}))
    os.chmod("model", 0o750)
    SECOND.chmod(0o600)
    cli.run("mul", "model", 2, "-o", "model")
    assert_same(read("model")[K], model[K] * 2)
    assert os.listdir() == ["model"]
    assert (os.stat("model").st_mode & 0o777, SECOND.stat().st_mode & 0o777) == (0o750, 0o600)


def test_a_folder_with_the_same_files_but_another_member_is_not_replaced(cli, model):
    write_model("old", {Q: model[Q]}, {"precious": model[K]})
    assert "`precious`" in cli.run("mul", "model", 2, "-o", "old", code=2).err


def test_a_result_inside_its_operand_is_not_copied_into_itself(cli, model):
    for _ in range(2):
        cli.run("mul", "model", 2, "-o", "model/twice")
    assert {*os.listdir("model/twice"), "twice"} == set(os.listdir("model"))


def test_a_change_during_the_job_stops_the_commit(cli, model):
    cli.run("mul", "model", 3, "-o", "out")
    assert doubling("out", before_commit=lambda files: os.utime(SECOND, (0, 0))).exit_code == 3
    assert doubling("out", before_commit=lambda files: Path("out/notes.txt").touch()).exit_code == 2
    assert_same(read("out")[K], model[K] * 3)
    assert sorted(os.listdir()) == ["model", "out"]


def test_an_interruption_leaves_nothing(cli, model):
    def interrupt(share):
        raise KeyboardInterrupt

    before = snapshot()
    with pytest.raises(KeyboardInterrupt):
        doubling("new/out", progress=interrupt)
    assert snapshot() == before


def test_the_next_run_removes_the_draft_of_a_killed_one(cli, model):
    script = (
        "import os; from tilecli.files.folder_drafts import FolderTarget\n"
        "with FolderTarget('out').draft(0, durable=False) as draft, draft.new_file('a'): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script])
    assert len(os.listdir()) == 2 and not os.path.exists("out")
    assert doubling("out", before_commit=lambda files: cli.run("mul", "model", 3, "-o", "other")).exit_code == 0
    assert sorted(os.listdir()) == ["model", "other", "out"]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (SECOND.unlink, "finish downloading"),
        (lambda: (SECOND.unlink(), Path("model", INDEX).unlink()), "is missing"),
        (lambda: SECOND.write_bytes(SECOND.read_bytes()[:-1]), "cut short"),
        (lambda: SECOND.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda: Path("model", INDEX).write_text("{"), "not JSON"),
        (lambda: Path("model", INDEX).write_text(json.dumps({"weight_map": {"a": "../a"}})), "not a file in its"),
        (lambda: Path("model", INDEX).write_text(json.dumps({"weight_map": {"a": SECOND.name}})), "no shard has"),
    ],
)
def test_an_incomplete_model_is_refused(cli, model, spoil, said):
    spoil()
    assert said in cli.run("mul", "model", 2, "-o", "out", code=2).err
    cli.run("compare", "model", "model", code=2)
    assert os.listdir() == ["model"]


def test_a_damaged_member_of_an_npz_file_is_noticed(cli):
    np.savez("a.npz", a=np.full(4, 1.5), b=np.full(4, 2.5), n=np.full(4, 77))
    whole = Path("a.npz").read_bytes()
    for value in (np.float64(2.5), np.int64(77)):
        Path("a.npz").write_bytes(whole.replace(value.tobytes(), bytes(8), 1))
        for words in (("mul", "a.npz", 2, "-o", "b.npz"), ("compare", "a.npz", "a.npz"), ("info", "a.npz")):
            assert "checksum" in cli.run(*words, code=2).err


def test_a_folder_made_of_an_npz_file_opens_as_a_model(cli):
    np.savez("g.npz", a=np.float32([1.5, 2]), n=np.arange(3))
    for _ in range(2):
        cli.run("cast", "g.npz", "--dtype", "f16", "-o", "g/")
    assert os.listdir("g") == ["model.safetensors"]
    cli.run("compare", "g", "g.npz")


def test_an_earlier_result_inside_a_model_is_left_out_of_the_next(cli, model):
    Path("model/config.json").write_text('{"model_type": "llama"}')
    cli.run("cast", "model", "--dtype", "f16", "-o", "model/f16")
    assert cli.json("cast", "model", "--dtype", "bf16", "-o", "out")["details"]["checkpoint"]["left_out"] == ["f16"]
    assert not Path("out/f16").exists()
    cli.run("cast", "model", "--dtype", "bf16", "-o", "model")
    assert Path("model/f16/config.json").exists()


def test_a_member_s_name_is_no_path(cli):
    cli.run("gen", 3, "-o", "z.npz:a/../b")
    assert os.listdir() == ["z.npz"]


def test_a_replaced_folder_s_private_folders_stay_private(cli, model):
    Path("model/notes/inner").mkdir(parents=True)
    Path("model/notes/inner/key.txt").write_text("private")
    Path("model/notes").chmod(0o700)
    cli.run("mul", "model", 2, "-o", "new/../model/")
    assert Path("model/notes").stat().st_mode & 0o777 == 0o700


def test_an_archive_is_guarded_from_overflow_under_any_name(cli):
    np.savez("c.npz", a=np.float16([300]), b=np.float16([1]))
    before = snapshot()
    cli.run("mul", "c.npz", 1000, "-o", "new/../c.npz", code=2)
    with open("c.npz", "rb") as given:
        words = [sys.executable, "-m", "tilecli", "mul", "-", "1000", "-o", "c.npz"]
        assert b"overflow" in subprocess.run(words, stdin=given, capture_output=True, check=False).stderr
    assert snapshot() == before


@pytest.mark.parametrize("output", ["out.npz\r", "out/\r"])
def test_a_script_s_carriage_return_is_no_part_of_a_name(cli, model, output):
    assert "line endings" in cli.run("mul", "model", 2, "-o", output, code=2).err
