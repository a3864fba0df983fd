import json
from pathlib import Path

import pytest

from tilecli.compiler.plan import Plan
from tilecli.declaration.commands import NAMES, find
from tilecli.reports.records import Record
from tilecli.tools.bench import timing
from tilecli.tools.bench.baseline import Baseline
from tilecli.tools.bench.cases import Case
from tilecli.tools.bench.display import bar_of
from tilecli.tools.bench.timing import Stopwatch, Timing
from tilecli_kernels import dtypes


@pytest.fixture(autouse=True)
def _small_ballast(monkeypatch):
    monkeypatch.setattr(timing, "BALLAST_BYTES", dict.fromkeys((False, True), 1 << 12))
    monkeypatch.setattr(timing, "GEMM_ORDER", dict.fromkeys((False, True), 32))
    monkeypatch.setattr(timing, "PATIENCE_SECONDS", 0)


@pytest.fixture
def clock(monkeypatch):
    """Each sampling takes the next of these times, and the last stays."""
    times = [1e-3]
    monkeypatch.setattr(
        Stopwatch, "time_request", lambda *_: Timing([times.pop(0) if len(times) > 1 else times[0]] * 7)
    )
    return times


def test_lists_are_crossed(cli, backend):
    jobs = cli.json("bench", "axpby,tril", "--shape", "8x8,3x40", "--dtype", "f32,bf16", "--backend", backend)["jobs"]
    assert len({job["name"] for job in jobs}) == 8
    assert {(job["status"], job["backend"]) for job in jobs} == {("ok", backend)}
    first = jobs[0]
    assert (first["name"], first["bytes"]) == ("axpby 8x8 f32", 3 * 4 * 64)
    assert first["details"]["rate"] == pytest.approx(first["bytes"] / first["seconds"]["kernel"] / 1e9)
    assert len(first["details"]["samples"]) >= 7


def test_every_operation_can_be_timed(cli, clock):
    operations = [name for name in NAMES if find(name).is_operation]
    jobs = cli.json("bench", ",".join(operations), "--shape", "2x12x20")["jobs"]
    assert [(job["op"], job["status"]) for job in jobs] == [(name, "ok") for name in operations]


def test_options_reach_the_operation():
    assert Case("trsm", (10, 30), dtypes.F32).flops() == 10 * 10 * 30
    assert Case("trsm", (10, 30), dtypes.F32, "--side R --uplo upper").flops() == 10 * 30 * 30
    assert Case("eval", (10, 10), dtypes.F32, "'x @ y'").flops() == 2000


def test_a_wrong_result_is_not_timed(cli, monkeypatch):
    run = Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, executor, arrays, *rest: run(plan, executor, arrays[::-1], *rest))
    (job,) = cli.json("bench", "sub", "--shape", "64", code=1)["jobs"]
    assert job["status"] == "failed"
    assert "samples" not in job["details"]


def test_the_baseline_gate(cli, clock):
    words = ["bench", "add", "--shape", "64"]
    cli.run(*words, "--report", "base.json")
    words += ["--baseline", "base.json"]
    clock[:] = [1.09e-3]
    assert "+9%" in cli.run(*words).out
    clock[:] = [1.2e-3]
    assert "20% slower" in cli.run(*words, code=1).err
    cli.run(*words, "--tolerance", "0.25")
    clock[:] = [2e-3, 2e-3, 1e-3]
    cli.run(*words)
    assert "has no baseline" in cli.run(*words, "--dtype", "f16", code=1).err
    cli.run(*words, "--report", "base.json", code=2)


@pytest.mark.parametrize(
    ("spread", "samples", "verdict"),
    [
        (0.3, [1.4] * 7, "slower"),
        (0.3, [1.25] * 7, "inconclusive"),
        (0.3, [1.1, 1.3, 1.4, 1.5, 1.7], "inconclusive"),
        (0.9, [1.0] * 7, "inconclusive"),
        (0.0, [0.5, 0.6, 1.0, 1.5, 2.0], "inconclusive"),
        (0.3, [0.5] * 7, "ok"),
        (0.05, [1.0, 1.02, 1.05, 1.08, 1.1], "ok"),
    ],
)
def test_noise_never_passes_a_case(tmp_path, spread, samples, verdict):
    job = {"backend": "cpu", "seconds": {"kernel": 1.0}, "details": {"case": "a", "spread": spread}}
    (tmp_path / "base.json").write_text(json.dumps({"jobs": [job]}), encoding="utf-16")
    word, error = Baseline(str(tmp_path / "base.json"), 0.1).judge("a", "cpu", Timing(samples))
    assert (word, error is None) == (verdict, verdict == "ok")


def test_a_baseline_of_version_0_1_opens_and_can_be_inconclusive(cli, clock):
    path = Path(__file__).with_name("baseline-0.1.0.json")
    (earlier,) = json.loads(path.read_text())["jobs"]
    words = ["bench", "add", "--shape", "64", "--backend", "cpu", "--baseline", path]
    clock[:] = [earlier["seconds"]["kernel"] / 2]
    assert cli.json(*words)["jobs"][0]["details"]["verdict"] == "ok"
    clock[:] = [earlier["seconds"]["kernel"] * (1 + earlier["details"]["spread"] / 2)]
    shown = cli.run(*words, "--tolerance", 0, code=1)
    assert "inconclusive" in shown.out and "inconclusive" in shown.err


@pytest.mark.parametrize(("copies", "peak", "peak_of"), [([0.1, 2], 2, "copy"), ([0.1, 0.2, 0.1], None, None)])
def test_a_reference_timed_in_a_busy_moment_gives_no_share_over_the_peak(
    cli, clock, monkeypatch, copies, peak, peak_of
):
    rates = iter(copies)
    monkeypatch.setattr(Stopwatch, "copy_rate", lambda _: next(rates) * 1e9)
    clock[:] = [12e-5, 12e-6]  # 0.1 GB/s, and then 1
    first, second = (job["details"] for job in cli.json("bench", "add,mul", "--shape", "999")["jobs"])
    assert (first["peak"], first["peak_of"]) == (max(copies), "copy")
    assert (second["peak"], second["peak_of"]) == (peak or second["rate"], peak_of or "mul 999 f32")


@pytest.mark.parametrize(
    "text", ["", "[]", '{"jobs": 3}', '{"jobs": [{"details": {"spread": 0}}]}', "[" * 100_000], ids=range(5)
)
def test_what_is_no_baseline_is_refused(cli, text):
    Path("base.json").write_text(text)
    assert "base.json" in cli.run("bench", "add", "--baseline", "base.json", code=2).err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "needs OPERATION"),
        (["axpbi"], "did you mean `axpby`"),
        (["trsm", "--shape", "64"], "rows and columns"),
        (["add", "--shape", "0x4"], "empty"),
        (["add", "--options=-o x.npy"], "does not apply"),
        (["add", "--options='"], "quotation"),
        (["add", "--dtype", "f32,int8"], "`int8` is not a floating-point type"),
        (["add", "--plot", "a.gif"], ".png"),
        (["add", "--tolerance", "-1"], "--tolerance"),
        (["add", "--baseline", "gone.json"], "gone.json"),
    ],
)
def test_a_bad_sweep_is_refused(cli, words, said):
    assert said in cli.run("bench", *words, code=2).err


def test_the_plot_has_a_line_for_each_type(cli, clock):
    cli.run("bench", "add,gemm", "--shape", "8x8,16x16", "--dtype", "f16,f32", "--plot", "out/sweep.svg")
    picture = Path("out/sweep.svg").read_text()
    assert all(label in picture for label in ("add f16 cpu", "gemm f32 cpu", "16x16", "GFLOP/s"))


def test_a_bar_spans_the_quartiles_of_skewed_samples():
    record = Record("add", details={"rate": 12.0, "samples": [1, 1.5, 2, 8, 90]})
    assert bar_of(record) == pytest.approx((9, 4))


def test_a_batch_lists_operations_as_its_inputs(cli, clock):
    Path("b.yaml").write_text("jobs: [{op: bench, inputs: [add, 'mul,add'], shape: 8}]")
    assert [job["op"] for job in cli.json("run", "b.yaml")["jobs"]] == ["add", "mul"]


def test_a_case_that_cannot_fit_is_refused_and_the_rest_run(cli, clock):
    too_large, small = cli.json("bench", "add", "--shape", "1000000x1000000,8", code=3)["jobs"]
    assert "needs 12,000,000,000,000 bytes" in too_large["message"] and "--shape" in too_large["hint"]
    assert small["status"] == "ok"


def test_a_plot_that_cannot_be_written_is_refused_first(cli, monkeypatch):
    Path("sweep.png").mkdir()
    monkeypatch.setattr(Case, "prepare", lambda *_: pytest.fail("it ran"))
    assert "folder" in cli.run("bench", "add", "--plot", "sweep.png", code=2).err
