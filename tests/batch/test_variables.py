import pytest

import tilecli
from support import assert_same

BATCH = """
vars: {n: 4, shape: "{n}x{n}", types: [f16, f32], out-dir: out, first: x}
defaults: {seed: "{n}"}
jobs:
  - {name: "g-{dtype}", op: gen, shape: "{shape}", matrix: {dtype: "{types}"}, output: "{out_dir}/{dtype}.npy"}
  - {op: mul, each: "{first}*.npy", inputs: ["{file}", "{k}"], matrix: {k: [1, "{n}"]}, output: "{out-dir}/{k}.npy"}
"""


def test_variables_reach_jobs_defaults_and_sweeps(batch):
    assert [job["name"] for job in batch.text(BATCH).run()] == ["g-f16", "g-f32", "mul[x.npy,1]", "mul[x.npy,4]"]
    assert_same(batch.load("out/f32.npy"), batch.cli.result("gen", "4x4", "--seed", 4))
    assert_same(batch.load("out/4.npy"), 4 * batch.x)


def test_set_overrides_them(batch):
    batch.text(BATCH).run("--set", "n=7", "--set=types=f64, f32", "--set", "out_dir=a={n}", "--set", "first=y")
    assert_same(batch.load("a={n}/f64.npy"), batch.cli.result("gen", "7x7", "--seed", 7, "--dtype", "f64"))
    assert_same(batch.load("a={n}/7.npy"), 7 * batch.y)


def test_python_sets_a_list(batch):
    assert tilecli.run(batch.text(BATCH).path, set={"types": ["f64", "f32"], "out_dir": "made", "n": None})
    assert batch.has("made/f64.npy") and batch.has("made/f32.npy")


def test_a_dry_run_shows_them(batch):
    shown = batch.text(BATCH).cli.run("run", batch.path, "--dry-run", "--set", "n=7").out
    assert "vars: n=7, shape=7x7, types=f16,f32" in shown and "f16 (7, 7)" in shown


def test_resuming_redoes_the_jobs_that_a_new_value_changes(batch):
    batch.text(BATCH).run()
    assert batch.statuses("--resume", "--set", "shape=2") == "ok ok skipped skipped"


def test_an_in_place_job_is_not_resumed_with_another_value(batch):
    batch.text('vars: {k: 2}\njobs: [{op: mul, inputs: [x.npy, "{k}"], in_place: true}]').run("--set", "k=3")
    assert "earlier version" in batch.refusal("--resume")
    assert batch.statuses("--resume", "--set", "k=3") == "skipped"


def test_a_variable_without_a_value_must_be_set(batch):
    batch.text('vars:\n  n:\njobs: [{op: gen, shape: "{n}"}]')
    assert "batch.yaml:2: variable `n`: it has no value" in batch.refusal()
    assert batch.run("--set", "n=3")[0]["shape"] == [3]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["typse=f16"], "did you mean `types`?"),
        (["n"], "not NAME=VALUE"),
        (["n="], "not NAME=VALUE"),
        (["n=1", "n=2"], "set twice"),
        (["shape=two"], "batch.yaml:4: "),
    ],
)
def test_a_bad_set_runs_nothing(batch, words, said):
    assert said in batch.text(BATCH).refusal(*(f"--set={word}" for word in words))


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ("[n]", "must be a mapping"),
        ("{a: '{b}', b: 1}", "nothing to put in `{b}`"),
        ("{a: {b: 1}}", "quotes round braces"),
        ("{a-b: 1, a_b: 2}", "repeated"),
        ("{a0: xx, " + ", ".join(f"a{n + 1}: '{{a{n}}}{{a{n}}}'" for n in range(40)) + "}", "64 KiB"),
    ],
)
def test_bad_variables_are_refused_at_their_line(batch, variables, said):
    message = batch.text(f"jobs: [{{op: gen, shape: 2}}]\nvars: {variables}").refusal()
    assert "batch.yaml:2: " in message and said in message


@pytest.mark.parametrize("axes", ["vars: {a: [0, 1]}", "vars: {b: [0, 1], a: '{b}'}", "defaults: {}"])
@pytest.mark.parametrize(
    "job", ["op: eval, expr: 'sum(g, axis={a})', g: $g", "op: reduce, kind: sum, axis: '{a}', x: $g"]
)
def test_a_list_is_not_read_as_a_hexadecimal_number(batch, axes, job):
    job = job.replace("g: $g", "inputs: {g: $g}") + ", matrix: {a: [[0, 1]]}" * ("vars" not in axes)
    assert batch.text(f"{axes}\njobs: [{{name: g, op: gen, shape: 2x3x4}}, {{{job}}}]").run()[1]["shape"] == [4]


def test_a_list_is_refused_where_one_number_is_due(batch):
    text = "vars: {s: [0, 5]}\njobs: [{op: axpby, inputs: [x.npy, y.npy], alpha: '{s}'}]"
    assert "matrix: {alpha: [...]}" in batch.text(text).refusal()


@pytest.mark.parametrize(
    ("value", "text", "factor"),
    [("-2", "x * {s} ** 2", 4), ("1+2j", "x * {s}", 1 + 2j), ("-2", "x * 25e{s}", 0.25), ("-1", "x * (3 {s}**2)", 2)],
)
def test_a_number_enters_an_expression_whole(batch, value, text, factor):
    job = f"{{op: eval, expr: '{text}', inputs: {{x: x.npy}}, output: o.npy}}"
    batch.text(f"vars: {{s: {value}}}\njobs: [{job}]").run()
    assert (batch.load("o.npy") == factor * batch.x).all()


def test_a_sweep_over_what_a_variable_is_made_from_is_refused(batch):
    batch.text("vars: {n: 4, m: '{n}', s: '{m}x{m}'}\njobs: [{op: gen, shape: '{s}', seed: '{n}', matrix: {n: [2]}}]")
    assert "`m` is made from `n`" in batch.refusal()
    assert batch.run("--set", "m=3")[0]["shape"] == [3, 3]
