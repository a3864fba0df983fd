"""State of version 1. The fixture holds a project as tilecli 0.1.0 left it in /tmp/project, with its files' stamps."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import tilecli
from tilecli.batch import history, state

STORED = json.loads(Path(__file__).with_name("state-version-1.json").read_text())
IN_PLACE = {"x.npy": 5.5, "../outside.npy": 2}


@pytest.fixture
def copied(batch):
    """The project in another folder, where no stamp holds."""
    batch.text(STORED["batch"])
    for path, file in STORED["files"].items():
        Path(path).write_bytes(bytes.fromhex(file["hex"]))
    os.mkdir("work/.batch.yaml.state")
    for name, ledger in STORED["ledgers"].items():
        Path("work/.batch.yaml.state", name).write_text(json.dumps(ledger))
    return batch


@pytest.fixture
def unmoved(copied, monkeypatch):
    """The project as if it had been made here: each file has its old stamp until it is written."""
    stamp = state.stamp
    old = {stamp(path): file["stamp"] for path, file in STORED["files"].items()}
    for module in (state, history):
        monkeypatch.setattr(module, "stamp", lambda path: old.get(stamp(path), stamp(path)))
    for name in ("outside.npy", "plain.npy"):  # these ledgers went by absolute paths
        there, here = (f"{state.digest(path)}.json" for path in (f"/tmp/project/{name}", os.path.realpath(name)))
        os.rename(f"work/.batch.yaml.state/{there}", f"work/.batch.yaml.state/{here}")
    return copied


def values(batch):
    return {name: batch.load(name)[0, 0] for name in IN_PLACE}


def test_every_job_is_known(unmoved, monkeypatch):
    monkeypatch.setattr(tilecli, "__version__", "0.1.0")
    assert unmoved.statuses("--resume") == " ".join(["skipped"] * 6)


def test_a_later_release_redoes_only_what_can_be_redone(unmoved, monkeypatch):
    monkeypatch.setattr(tilecli, "__version__", "9.0")
    assert unmoved.statuses("--resume") == "skipped skipped skipped skipped ok ok"
    assert values(unmoved) == IN_PLACE


def test_a_second_run_takes_the_state_over(unmoved):
    assert unmoved.statuses() == " ".join(["ok"] * 6)
    assert "ok" not in unmoved.statuses("--resume")
    assert values(unmoved) == {"x.npy": -1.25, "../outside.npy": 4}


def test_a_copy_applies_nothing_twice(copied):
    # Version 1 has no checksum of a sweep's output, so a copy of one could be any file.
    assert "`each` matches `y-q.npy`" in copied.refusal("--resume")
    os.remove("work/y-q.npy")
    assert copied.statuses("--resume") == "skipped skipped skipped skipped ok ok"
    assert values(copied) == IN_PLACE


def test_a_job_can_be_added_to_a_copy(copied):
    os.remove("work/y-q.npy")
    copied.text(STORED["batch"] + "  - {op: add, inputs: [../outside.npy, 1], in_place: true}\n")
    for _ in range(2):
        copied.run("--resume")
        np.testing.assert_array_equal(copied.load("../outside.npy"), 3)


def test_each_does_not_take_another_jobs_file_for_its_own(unmoved):
    unmoved.jobs("op: mul, each: 'y*.npy', inputs: ['{file}', 7], output: '{stem}-q.npy'")
    assert "`each` matches `y-q.npy`" in unmoved.refusal()
