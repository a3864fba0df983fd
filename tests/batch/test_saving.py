"""A job's saved values are files like its output: later jobs wait for them, and --resume knows each."""

import os

import pytest

from support import assert_same

SPLIT = "op: eval, expr: 's = row_max(x); x / s', inputs: {x: x.npy}"


@pytest.mark.parametrize("lost", ["q.npy", "s.npy"])
def test_a_job_is_redone_when_any_of_its_files_is_lost(batch, lost):
    batch.jobs(f"{SPLIT}, output: q.npy, save: {{s: s.npy}}", "op: mul, inputs: [q.npy, s.npy], output: z.npy")
    assert batch.statuses() == "ok ok"
    assert_same(batch.load("z.npy"), batch.x / batch.x[:, -1:] * batch.x[:, -1:])
    assert batch.statuses("--resume") == "skipped skipped"
    os.remove(f"work/{lost}")
    assert batch.statuses("--resume").startswith("ok") and batch.has(lost)


def test_a_job_that_only_saves_is_a_dependency(batch):
    batch.jobs(f"{SPLIT}, save: s=s.npy", "name: last, op: add, inputs: [s.npy, 1], output: z.npy")
    assert batch.statuses("--only", "last") == "ok ok"
    assert batch.statuses("--resume") == "skipped skipped"
    batch.save("x.npy", 2 * batch.x)
    assert batch.statuses("--resume") == "ok ok"
    assert_same(batch.load("z.npy"), 2 * batch.x[:, -1:] + 1)


def test_a_failure_skips_the_readers_of_its_saved_files(batch):
    batch.jobs(
        "op: eval, expr: 's = e4m3(x * 100); x', inputs: {x: x.npy}, save: s=s.npy", "op: add, inputs: [s.npy, 1]"
    )
    assert batch.statuses("--keep-going", code=2) == "error skipped"


def test_later_jobs_read_the_members_of_a_shared_archive(batch):
    first = f"name: q, {SPLIT}, output: q.npz, save: s=q.npz"
    batch.jobs(first, "op: mul, inputs: [$q, 'q.npz:s'], output: z.npy").run()
    os.remove("work/z.npy")
    assert batch.statuses("--resume") == "skipped ok"
    assert_same(batch.load("z.npy"), batch.x / batch.x[:, -1:] * batch.x[:, -1:])
    assert "several members" in batch.jobs(first, "op: add, inputs: [q.npz, 1]").refusal()
    assert "no member `t`" in batch.jobs(first, "op: add, inputs: ['q.npz:t', 1]").refusal()


def test_two_jobs_cannot_save_to_one_file(batch):
    assert (
        "also the output"
        in batch.jobs(f"{SPLIT}, save: s=s.npy", "op: add, inputs: [x.npy, 1], output: s.npy").refusal()
    )


def test_each_passes_over_what_it_saved(batch):
    batch.jobs("each: '*.npy', op: eval, expr: 's = sum(x); x', inputs: {x: '{file}'}, save: {s: '{stem}-sum.npy'}")
    assert batch.statuses() == batch.statuses() == "ok ok"


@pytest.mark.parametrize("how", ["in_place: true, save: s=s.npy", "output: s.npy, save: s=x.npy"])
def test_an_input_is_replaced_once_wherever_a_run_is_killed(batch, how):
    batch.jobs(f"op: eval, expr: 's = x + 1; s', inputs: {{x: x.npy}}, {how}")
    for moment in range(20):
        batch.save("x.npy", batch.x + moment)
        was_killed = batch.run_until(moment)
        batch.run("--resume")
        for name in ("x.npy", "s.npy"):
            assert_same(batch.load(name), batch.x + moment + 1)
        if not was_killed:
            return
    pytest.fail("the run never ended")
