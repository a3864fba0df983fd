import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from support import assert_same
from tilecli.batch import running
from tilecli.files import FileStorage

CHAIN = [
    "name: a, op: add, inputs: [x.npy, 1]",
    "name: b, op: mul, inputs: [$a, 2], output: b.npy",
    "name: c, op: sub, inputs: [./b.npy, $a]",
    "name: d, op: transpose, inputs: [$c], output: d.npy",
]
SINGULAR = "op: trsm, inputs: [zero.npy, x.npy], uplo: lower"


@pytest.fixture
def operands(monkeypatch):
    """For each job as it starts: the memory of the operands that it is handed, and the results that are still alive."""
    seen, results, perform = {}, weakref.WeakValueDictionary(), running.WorkItem.perform

    class Token:
        pass

    def watched(task, views, **session):
        seen[task.job.name] = ({name: type(view.memory) for name, view in views.items()}, sorted(results))
        outcome = perform(task, views, **session)
        if outcome.result and hasattr(outcome.result.memory, "owner"):
            results[task.job.name] = token = Token()
            outcome.result.memory.owner = (outcome.result.memory.owner, token)
        return outcome

    monkeypatch.setattr(running.WorkItem, "perform", watched)
    return seen


def test_results_stay_on_the_device(batch, backend):
    _, _, c, d = batch.jobs(*CHAIN).run("--backend", backend)
    assert_same(batch.load("b.npy"), 2 * batch.x + 2)
    assert_same(batch.load("d.npy"), (batch.x + 1).T)
    assert not any(job["seconds"][stage] for job in (c, d) for stage in ("read", "upload"))
    assert not c["seconds"]["download"]


def test_a_result_is_freed_after_its_last_use(batch, operands):
    batch.jobs(*CHAIN, "name: e, op: gen, shape: 2").run("--backend", "cpu")
    assert [alive for _, alive in operands.values()] == [[], ["a"], ["a", "b"], ["c"], []]


def test_results_cross_between_backends(batch, backend, rng):
    batch.save("x.npy", x := rng.standard_normal((300, 500)).astype("f4"))
    jobs = [f"{job}, backend: {where}" for job, where in zip(CHAIN, [backend, "cpu", backend, "cpu"], strict=True)]
    records = batch.jobs(*jobs, "op: compare, inputs: [$c, $a]", "op: add, inputs: [$c, 1]").run("--check")
    assert_same(batch.load("d.npy"), (x + 1).T)
    assert records[-1]["backend"] == backend  # `auto` goes where the operand is


def test_a_result_is_read_from_its_device_in_any_order(batch, backend, rng):
    batch.save("x.npy", x := rng.standard_normal((300, 500)).astype("f4"))
    made = f"name: a, op: add, inputs: [x.npy, 1], backend: {backend}"
    batch.jobs(made, "op: transpose, inputs: [$a], backend: cpu, memory: 64K, output: t.npy").run()
    assert_same(batch.load("t.npy"), (x + 1).T)


def test_results_that_do_not_fit_go_to_disk(batch, operands, rng):
    batch.save("x.npy", x := rng.standard_normal((256, 256)).astype("f4"))
    batch.jobs(*CHAIN).run("--memory", "512K")
    assert operands["c"][0] == {"$a": FileStorage}
    assert_same(batch.load("d.npy"), (x + 1).T)


def test_kept_results_together_stay_within_memory(batch, operands):
    sweep = "name: 's{seed}', op: gen, shape: 256x256, matrix: {seed: [0, 1, 2, 3, 4, 5]}"
    batch.jobs(sweep, "name: sum, op: add, inputs: [$s0, $s1, $s2, $s3, $s4, $s5]").run("--memory", "2M")
    assert 0 < sum(memory is not FileStorage for memory in operands["sum"][0].values()) <= 4


def test_each_job_sees_a_file_as_the_jobs_before_it_left_it(batch):
    batch.jobs(
        "name: old, op: mul, inputs: [x.npy, 1]",
        "name: inc, op: add, inputs: [x.npy, 1], in_place: true",
        "op: mul, inputs: [$inc, 2], in_place: true",
        "op: sub, inputs: [x.npy, $old], output: 'a.npz:v'",
        "op: cast, inputs: [a.npz], dtype: f16, output: h.npy",
        "op: cast, inputs: [h.npy@uint16], dtype: f32, output: bits.npy",
        "op: gen, shape: 2, output: /dev/null",
        "op: gen, shape: 3, output: /dev/null",
    ).run()
    assert_same(batch.load("x.npy"), 2 * batch.x + 2)
    assert_same(batch.load("bits.npy"), (batch.x + 2).astype("f2").view("u2").astype("f4"))


def test_a_matrix_is_crossed(batch):
    records = batch.jobs(
        "name: 'g{n}', op: gen, shape: '{n}x2', matrix: {n: [1, 2]}",
        "name: z, inputs: ['$g{n}', 2], matrix: {op: [add, mul], n: [1, 2], dtype: f64}, output: '{{{op}}}{n}.npy'",
        "op: gen, matrix: {shape: [[2, 3], 4]}, output: '{shape}.npy'",
    ).run()
    names = ["g1", "g2", "z[1,f64]", "z[2,f64]", "z[1,f64]", "z[2,f64]", "gen[2x3]", "gen[4]"]
    assert [record["name"] for record in records] == names
    assert batch.load("{mul}2.npy").shape == (2, 2) and batch.load("2x3.npy").shape == (2, 3)
    assert_same(batch.load("{add}1.npy") - 2, batch.load("{mul}1.npy") / 2)


def test_what_each_inserts_is_not_parsed_again(batch):
    names = ["$a", "2", "-", "{stem}.npy", "a b[1].npy", "p@f16.npy", "q:r.npy", "k=v.npy", "n\n.npy"]
    Path("work/x.npy").unlink(), Path("work/y.npy").unlink()
    for number, name in enumerate(names):
        batch.save(name, np.float32([number]))
    jobs = ["name: a, op: gen, shape: 1", "op: add, each: '[!b]*', inputs: ['{file}', 1], output: 'built/{file}'"]
    batch.jobs(*jobs).run()
    assert [batch.load(f"built/{name}")[0] for name in names] == list(range(1, len(names) + 1))


def test_each_finds_files_that_earlier_jobs_write(batch):
    batch.save("in/deep/old.npy", batch.x)
    batch.jobs(
        "op: gen, shape: 2, matrix: {seed: [1, 2]}, output: './in/{seed}.npy'",
        "op: gen, shape: 2, output: in/.hidden.npy",
        "op: cast, each: 'in/**/*.npy', inputs: ['{file}'], dtype: f16, output: 'out/{parent}/{stem}.npy'",
    )
    for _ in range(2):
        assert [job["name"] for job in batch.run()[3:]] == [f"cast[in/{n}.npy]" for n in (1, 2, "deep/old")]
    assert batch.has("out/in/deep/old.npy")


def test_each_passes_over_its_own_outputs_but_replaces_no_input(batch):
    batch.jobs("op: add, each: '*.npy', inputs: ['{file}', 1], output: '{stem}1.npy'")
    assert batch.statuses() == batch.statuses() == "ok ok"
    batch.save("z.npy", batch.x), batch.save("z1.npy", batch.x)
    assert "`each` matches `z1.npy`" in batch.refusal()


def test_an_overflow_is_allowed_by_a_flag_or_a_default(batch):
    job = "op: mul, inputs: [x.npy, 1e4], dtype: f16, output: a.npy"
    assert batch.jobs(job).statuses(code=2) == "error"
    assert batch.statuses("--allow-overflow") == "ok" and np.isinf(batch.load("a.npy")[-1, -1])
    assert batch.jobs(job, defaults="allow-overflow: true").statuses() == "ok"


SQUARE = "name: s, op: mul, inputs: [h.npy, h.npy]"


@pytest.mark.parametrize(
    "jobs",
    [
        [SQUARE, "op: cast, inputs: [$s], dtype: f16, output: h.npy"],
        [SQUARE, "name: t, op: add, inputs: ['$s[:]', 1]", "op: add, inputs: [h.npy, $t], in_place: true"],
        [SQUARE, "op: eval, expr: 'y = s + 1; y + 1', inputs: {s: $s}, save: [y=h.npy]"],
        [f"{SQUARE}, output: s.npy", "op: add, inputs: [s.npy, 1], output: h.npy"],
    ],
)
def test_a_result_that_overflowed_replaces_no_input_through_a_later_job(batch, jobs):
    batch.save("h.npy", np.float16([2, 300]))
    assert "1 value overflows f16" in batch.jobs(*jobs).run(code=2)[0]["message"]
    assert batch.load("h.npy").tolist() == [2, 300]
    batch.jobs(*jobs[:-1], f"{jobs[-1]}, allow_overflow: true").run()
    assert np.isinf(batch.load("h.npy")[1])


@pytest.mark.parametrize("name", ["h.npy", "h.npz"])
@pytest.mark.parametrize("factors", [(1, 1000), (1000, 0.001)])
def test_no_job_of_a_chain_overflows_over_its_input(batch, name, factors):
    x, between = np.float16([2, 300]), f"t.{name[2:]}"
    np.savez("work/h.npz", a=x, b=x)
    batch.save("h.npy", x)
    before = Path("work", name).read_bytes()
    steps = zip((name, between), factors, (between, name), strict=True)
    batch.jobs(*(f"op: mul, inputs: [{old}, {factor}], output: {new}" for old, factor, new in steps)).run(code=2)
    assert Path("work", name).read_bytes() == before


def test_a_result_that_overflowed_may_go_to_a_file_that_is_no_input(batch):
    batch.save("h.npy", np.float16([2, 300]))
    batch.jobs(SQUARE, "op: add, inputs: [$s, 1], output: new.npy", "op: add, inputs: [new.npy, 1], in_place: true")
    assert batch.run()[0]["details"]["overflows"] == 1
    assert batch.load("new.npy").tolist() == [6, np.inf]


def test_a_failure_stops_the_batch_unless_it_is_to_keep_going(batch):
    batch.save("zero.npy", np.zeros((3, 3), "f4"))
    batch.jobs(
        "op: compare, inputs: [x.npy, y.npy]",
        f"name: s, {SINGULAR}, output: s.npy",
        "name: t, op: add, inputs: [s.npy, 1]",
        "op: add, inputs: [$t, 1]",
        "op: add, inputs: [x.npy, 1], in_place: true",
        "op: add, inputs: [y.npy, 1], output: last.npy",
    )
    batch.save("s.npy", batch.x)
    assert batch.statuses(code=1) == "failed skipped skipped skipped skipped skipped" and not batch.has("last.npy")
    assert batch.statuses("--keep-going", code=2) == "failed error skipped skipped skipped ok"
    assert "error: work/batch.yaml:3: job `s`: " in batch.cli.run("run", batch.path, "--keep-going", code=2).err


def test_a_dry_run_writes_nothing(batch):
    shown = batch.jobs(*CHAIN).cli.run("run", batch.path, "--dry-run").out
    assert "f32 (4, 3)  -> work/d.npy" in shown and "4 jobs would run" in shown
    assert sorted(os.listdir("work")) == ["batch.yaml", "x.npy", "y.npy"]


def test_only_runs_a_job_and_what_it_needs(batch):
    batch.jobs(*CHAIN, "name: z, op: gen, matrix: {shape: [1, 2]}")
    assert [job["name"] for job in batch.run("--only", "c")] == ["a", "b", "c"] and not batch.has("d.npy")
    assert batch.statuses("--only", "d") == "ok skipped ok ok"
    assert [job["name"] for job in batch.run("--only", "z")] == ["z[1]", "z[2]"]
    assert [job["name"] for job in batch.run("--only", "z[2]")] == ["z[2]"]
    assert len(batch.run("--only", "a,z*")) == 3
    assert "batch.yaml:2: --only selects nothing" in batch.refusal("--only", "zz")


def test_only_does_not_repeat_an_in_place_job_that_it_needs(batch):
    batch.jobs("op: add, inputs: [x.npy, 1], in_place: true", "name: b, op: mul, inputs: [x.npy, 2], output: b.npy")
    assert (batch.statuses("--only", "b"), batch.statuses("--only", "b")) == ("ok ok", "skipped ok")
    assert_same(batch.load("b.npy"), 2 * batch.x + 2)


def test_any_command_can_be_a_job(batch):
    batch.jobs(
        "name: s, op: reduce, inputs: [sum, x.npy], by: row",
        "name: e, op: eval, expr: 'x / per_row(s)', inputs: {x: x.npy, s: $s}, output: e.npy",
        "op: eval, inputs: ['a * k', a=$e, k=2], output: f.npy",
        "op: info, inputs: [$e, y.npy]",
        "op: reduce, kind: max, inputs: [x.npy]",
        "name: speed, op: bench, inputs: [add], shape: 8x8, backend: cpu",
    )
    shown = batch.cli.run("run", batch.path).out
    assert_same(batch.load("f.npy"), batch.x / batch.x.sum(1, keepdims=True) * 2)
    assert "info (work/batch.yaml:5)" in shown and "reduce (work/batch.yaml:6)" in shown and "\nspeed: " in shown


def test_an_error_in_an_expression_keeps_its_excerpt(batch):
    message = batch.jobs("op: eval, expr: 'x + nope', inputs: {x: x.npy}").refusal()
    assert "batch.yaml:2" in message and "  x + nope\n      ^^^^\n" in message


def test_an_operand_can_come_from_a_pipe(batch):
    batch.jobs("op: add, inputs: ['-', 1], output: a.npy", "op: add, inputs: ['-', a.npy], output: b.npy")
    command = [sys.executable, "-m", "tilecli", "run", batch.path, "-q"]
    subprocess.run(command, input=Path("work/x.npy").read_bytes(), check=True)
    assert_same(batch.load("b.npy"), 2 * batch.x + 1)
