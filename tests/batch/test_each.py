"""`each` passes over the results of its own sweep, and replaces no other file that it matches."""

import os
import shutil

import pytest

from support import assert_same

SWEEP = "op: add, each: 'x*.npy', inputs: ['{file}', 1], output: '{stem}-q.npy'"
REFUSAL = "batch.yaml:2: `each` matches `x-q.npy`"


@pytest.mark.parametrize("options", [(), ("--resume",), ("--dry-run",)])
@pytest.mark.parametrize(
    "earlier",
    [
        "op: mul, each: 'x*.npy', inputs: ['{file}', 2], in_place: true",
        "op: add, each: x-q.npy, inputs: ['{file}', 1], output: '{file}'",
        "op: add, inputs: [x.npy, 1], output: x-q.npy",
        "op: mul, each: x.npy, inputs: ['{file}', 2], output: '{stem}-q.npy'",
        "op: add, each: y.npy, inputs: ['{file}', 1], output: x-q.npy",
    ],
)
def test_a_file_that_another_job_wrote(batch, earlier, options):
    batch.save("x-q.npy", batch.y)
    batch.jobs(earlier).run()
    assert REFUSAL in batch.jobs(SWEEP).refusal(*options)


def test_a_result_that_has_been_replaced_since(batch):
    batch.jobs(SWEEP).run()
    batch.save("x-q.npy", batch.y)
    assert REFUSAL in batch.refusal()


def test_a_result_that_another_job_has_changed_since(batch):
    batch.jobs(SWEEP).run()
    batch.jobs("op: mul, inputs: [x-q.npy, 2], in_place: true").run()
    assert REFUSAL in batch.jobs(SWEEP).refusal()


def test_two_files_that_would_replace_each_other(batch):
    batch.jobs("op: add, each: '[xy].npy', inputs: ['{file}', 1], matrix: {to: [x, y]}, output: '{to}.npy'")
    assert "`each` matches `x.npy`" in batch.refusal()


def test_its_own_results_are_known_after_an_edit_a_later_job_and_a_copy(batch):
    batch.jobs(SWEEP, "op: mul, inputs: [x-q.npy, 2], in_place: true").run()
    batch.jobs(SWEEP.replace("1", "2")).run()
    os.rename("work", "old")
    shutil.copytree("old", "work", copy_function=shutil.copy)
    assert batch.statuses() == "ok"
    assert_same(batch.load("x-q.npy"), batch.x + 2)


def test_a_file_that_only_a_passed_over_one_would_replace_is_an_input(batch):
    batch.jobs(SWEEP).run()
    batch.save("x-q-q.npy", batch.y)
    assert batch.statuses() == batch.statuses() == "ok ok"
    assert_same(batch.load("x-q-q.npy"), batch.y)
    assert_same(batch.load("x-q-q-q.npy"), batch.y + 1)


def test_a_kill_just_after_a_result_appears(batch):
    assert batch.jobs(SWEEP).run_until(1)
    assert (batch.statuses("--resume"), batch.statuses()) == ("skipped", "ok")
