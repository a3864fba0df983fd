"""Batch files as people type them, and as they get them wrong."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import assert_same
from tilecli.cli.main import main

FIRST = "name: first, op: add, inputs: [x.npy, 1], output: first.npy"


@pytest.mark.parametrize(
    "how", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}], ids=["plain", "bom", "utf-16"]
)
def test_values_are_read_as_on_the_command_line(batch, how):
    text = """
    %YAML 1.2
    ---
    x-common: &common {op: axpby, inputs: [x.npy, y.npy], alpha: 1e-3, beta: 7}
    jobs:
      - {<<: *common, beta: -.5, output: a.npy}
      - {<<: [*common], alpha: 1+2j, output: é.npz:b, check: yes}
      - {op: gen, shape: 0x3, output: c.npy}
      - {op: gen, shape: [4, 4], seed: 010, dtype: ~, output: d.npy}
      - {op: gen, inputs: [4x4], seed: !!int 10, output: e.npy}
      - {op: gemm, inputs: [x.npy, y.npy], trans-a: N, trans_b: T, output: f.npy}
      - {op: Tril, inputs: x.npy, k: -1, fill: -.inf, output: g.npy}
      - {op: FMA, inputs: {a: x.npy, b: 2}, c: y.npy, output: h.npy}
      - {op: mul, inputs: [é.npz:b, -0.0], output: i.npy}
      - {op: mul, inputs: [é.npz:b, 0.0], output: j.npy}
    """
    batch.text(text, **how).run()
    x, y, load = batch.x, batch.y, batch.load
    assert_same(load("a.npy"), np.float32(1e-3) * x - y / 2)
    assert_same(load("é.npz:b"), (1 + 2j) * x + 7 * y)
    assert load("c.npy").shape == (0, 3)
    assert_same(load("d.npy"), load("e.npy"))
    assert_same(load("f.npy"), x @ y.T)
    assert_same(load("g.npy"), np.where(np.tri(3, 4, -1), x, -np.inf))
    assert_same(load("h.npy"), 2 * x + y)
    assert_same(load("i.npy"), -load("j.npy"))


def test_a_tilde_is_the_home_folder(batch, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "work"))
    batch.jobs("op: add, each: ~/x.*, inputs: ['{file}', ~/y.npy], output: '~/{stem}2.npy'").run()
    assert_same(batch.load("x2.npy"), batch.x + batch.y)


def test_own_keys_override_flags_which_override_defaults(batch, monkeypatch):
    monkeypatch.setenv("TILECLI_BACKEND", "cpu")
    jobs = ["op: axpby, inputs: [x.npy], output: a.npy", "op: add, inputs: [x.npy, 1], dtype: f64, check: false"]
    batch.jobs(*jobs, "op: gen", "op: gen, inputs: [3]", defaults="dtype: f16, alpha: 3, uplo: lower, shape: 2")
    assert [(job["dtype"], job["shape"][0]) for job in batch.run()] == [("f16", 3), ("f64", 3), ("f16", 2), ("f16", 3)]
    assert_same(batch.load("a.npy"), (3 * batch.x).astype("f2"))
    first, second, *_ = batch.run("--dtype", "bf16", "--check")
    assert (first["dtype"], second["dtype"], first["reason"]) == ("bf16", "f64", None)
    assert "check" in first["details"] and "check" not in second["details"]


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ("op: trsm, inputs: [x.npy, x.npy], uplow: lower", "did you mean `uplo`?"),
        ("op: axpby, inputs: [x.npy], alpha: 2, alpha: 3", "`alpha` is repeated"),
        ("op: add, inputs: [x.npy, 1], in-place: true, in_place: true", "is repeated"),
        ("op: axbpy", "did you mean `axpby`?"),
        ("op: AXBPY", "did you mean `axpby`?"),
        ("Op: add", "write `Op` in small letters"),
        ("op: gen, shape: 2,3", "a value that has a comma"),
        ("op: , shape: 2", "`op` has no value"),
        ("op: gen, shape: 2, dtype: ", "`dtype` has no value"),
        ("op: run, file: batch.yaml", "cannot run another"),
        ("op: [add, mul]", "use `matrix`"),
        ("inputs: [x.npy]", "has no `op`"),
        ("op: add, inputs: [x.npy, 1], json: true", "give --json to `tilecli run`"),
        ("op: axpby, inputs: [x.npy], alpha: two", "alpha: `two` is not a number"),
        ("op: add, inputs: [x.npy, 1], output: ''", "not empty"),
        ("op: add, inputs: [x.npy, 1], backend: gpu", "no backend `gpu`"),
        ("op: add, inputs: [gone.npy, 1]", "gone.npy: no such file"),
        ("op: add, inputs: [{file}, 1]", "quotes round braces"),
        ("op: add, inputs: [x.npy, null]", "one piece of text"),
        ("op: add, inputs: {p: x.npy, q: 1}", "as a list"),
        ('op: add, inputs: ["a\\0", 1]', "cannot be the name"),
        ("op: add, inputs: [$frist, 1]", "did you mean `first`?"),
        ("name: me, op: add, inputs: [$me, 1]", "names no earlier job"),
        ("name: first, op: gen, shape: 2", "batch.yaml:2 has that name too"),
        ("op: gemm, inputs: [$first, first.npy]", "(3, 4)"),
        ("op: add, inputs: ['first.npy:w', 1]", "no such file"),
        ("op: add, inputs: [first.npy@bf16, 1]", "does not fit"),
        ("op: gen, shape: 2, output: first.npy", "also the output of job `first`"),
        ("op: gen, shape: 2, output: ./new/../first.npy", "also the output"),
        ("op: gen, shape: 2, output: link.npy", "also the output"),
        ("op: gen, shape: 2, output: here/first.npy", "also the output"),
        ("op: gen, shape: 2, output: self.npy", "replace the batch file"),
        ("op: gen, shape: 2, output: $HOME/a.npy", "no shell variables"),
        ("op: gen, shape: 2, output: '-'", "is no file"),
        ("op: gen, matrix: {shape: [2, 3]}, output: o.npy", "also the output"),
        ("op: gen, matrix: {shape: [2, 3]}, output: 'o.npz:m{shape}'", "also the output"),
        ("op: axpby, inputs: [1, x.npy], in_place: true, matrix: {alpha: [1, 2]}", "of the same sweep"),
        ("op: gen, shape: 2, matrix: {dtype: []}", "selects nothing"),
        ("op: gen, shape: 2, matrix: {}", "selects nothing"),
        ("op: gen, shape: 2, matrix: {dtyp: [f16]}", "did you mean `dtype`?"),
        ("op: gen, shape: 2, matrix: {shape: [3]}", "both a key"),
        ("op: cast, each: 'no/*.npy', inputs: ['{file}'], dtype: f16", "selects nothing"),
        ("op: gen, shape: 2, output: '{dtype}.npy'", "nothing to put in `{dtype}`"),
        ("op: gen, shape: 2, each: x.npy, output: '{file.__class__}'", "nothing to put in"),
        ("op: gen, shape: !!python/object/apply:os.getcwd []", "tag"),
        ("op: compare, inputs: [x.npy, x.npy], ulp: 1, rtol: 1e-3", "ulp"),
        ("op: gen, matrix: {shape: [2]}, output: 'o${shape}.npy'", "another tool's spelling"),
        ("op: gen, matrix: {shape: [2]}, output: '${{ matrix.shape }}.npy'", "another tool's spelling"),
        ("op: gen, shape: 2, output: '{ dtype }.npy'", "nothing to put in `{ dtype }`"),
        ("op: gen, shape: 2, dtype: [f16, bf16]", "write matrix: {dtype: [...]}"),
        ("op: gen, shape: [2, two]", "like 512x512"),
        ("op: cast, each: x.npy, dtype: f16", "`inputs` lists its operands"),
        ("op: add, inputs: [first, 1]", "is `$first`"),
        ("op: add, inputs: ['*.npy']", 'write each: "*.npy"'),
        ("op: add, inputs: x.npy y.npy", "in brackets"),
        ("op: eval, expr: q + 1", "`inputs: {q: FILE}`"),
        ("op: gen, shape: 2, matrix: {seed: [1, 2]}, output: 'o.npz:m{seed}'", "writes an archive whole"),
        ("op: gen, shape: *nowhere", "no anchor"),
        ("op: gen, shape: &loop [*loop]", "no anchor"),
        ("op: gen, <<: 1", "merges a mapping"),
        ("op: gen, shape: 2, output: out/{stem}.npy", "quotes"),
        ("op: bench, inputs: [add], shape: 8, baseline: gone.json", "gone.json: no such file"),
    ],
)
def test_a_bad_job_is_refused_at_its_line_before_any_runs(batch, job, said):
    os.symlink("first.npy", "work/link.npy")
    os.symlink(".", "work/here")
    os.symlink("batch.yaml", "work/self.npy")
    batch.jobs(FIRST, job)
    message = batch.cli.run("run", batch.path, code=2).err
    assert message.startswith("error: work/batch.yaml:3: ") and said in message and "\nhint: " in message
    assert not batch.has("first.npy")


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("", 1, "`jobs:`"),
        ("- {op: gen}", 1, "`jobs:`"),
        ("defaults: {}\njob: []", 2, "did you mean `jobs`?"),
        ("\n# none\njobs: []", 2, "at least one"),
        ("jobs:\n- gen", 2, "a mapping"),
        ("jobs:\n\t- op: gen", 2, "tabs"),
        ("```yaml\njobs: [{op: gen, shape: 2}]\n```", 1, "code fence"),
        ("jobs: [{op: gen, shape: 2}]\n---\njobs: []", 3, "second YAML document"),
        ("jobs: [{op: gen, shape: 2}]\ndefaults:\n  chekc: true", 3, "did you mean `check`?"),
        ("defaults:\n  dtype: f17\njobs: [{op: gen, shape: 2}]", 2, "`f17`"),
        ("jobs:\n- op: axpby\n  inputs:\n  - x.npy\n  - gone.npy\n  alpha: 2", 5, "gone.npy"),
        ("jobs:\n- op: axpby\n  inputs: [x.npy]\n  matrix:\n    alpha: [1, x]", 5, "not a number"),
        ("jobs:\n- op: gen\n  shape: \x01", 3, "not text"),
        ("jobs:\n- {name: a, op: gen, matrix: {shape: [2, 3]}}\n- {op: add, inputs: [$a, 1]}", 3, "any of the 2 jobs"),
        ("jobs:\n- {name: a, op: backends}\n- {op: add, inputs: [$a, 1]}", 3, "gives no array"),
        ("jobs:\n- {name: a, op: gen, shape: 2}\n- {op: add, inputs: [$a, 1], in_place: true}", 3, "is not one"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(batch, text, line, said):
    message = batch.text(text).refusal()
    assert f"batch.yaml:{line}: " in message and said in message


def alias_bomb(level):
    return "x-0: &a0 {k: v}\n" + "".join(f"x-{n + 1}: &a{n + 1} {level(f'*a{n}')}\n" for n in range(40))


TEN = list(range(10))
PAST_A_LIMIT = {
    "16 MiB": lambda: "#" * (16 << 20) + "\njobs: []",
    "32 levels": lambda: "jobs: " + "[" * 1_000_000,
    "limit, 32 levels": lambda: alias_bomb(lambda alias: f"[{alias}]"),
    "1,000,000 nodes": lambda: alias_bomb(lambda alias: f"[{', '.join([alias] * 9)}]"),
    "of 1,000,000 nodes": lambda: alias_bomb(lambda alias: f"{{<<: [{', '.join([alias] * 9)}]}}"),
    "limit of 1,000,000 nodes": lambda: "jobs: [" + "1," * 1_000_000,
    "the limit, 32 levels": lambda: "- " * 1_000_000,
    "256 MiB of text": lambda: f"x-a: &a {'a' * (1 << 20)}\njobs: [{', '.join(['*a'] * 300)}]",
    "64 KiB": lambda: f"jobs: [{{op: gen, name: '{'{k}' * 9999}', matrix: {{k: {'a' * 9999}}}}}]",
    "100,000 jobs": lambda: f"jobs: [{{op: gen, matrix: { {f'k{n}': TEN for n in range(30)} }}}]",
    "of 100,000 jobs": lambda: f"jobs: [&j {{op: gen, matrix: { {f'k{n}': TEN for n in range(5)} }}}, *j]",
    "limit of 100,000 jobs": lambda: (
        f"jobs: [{{op: gen, each: '*.npy', matrix: { {f'k{n}': TEN for n in range(5)} }}}]"
    ),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_the_limits(batch, limit):
    assert limit in batch.text(PAST_A_LIMIT[limit]()).refusal()


@pytest.mark.parametrize("job", ["op: LONG", "op: add, ? LONG : 1", "op: add, inputs: [LONG, 1]", "op: *LONG"])
def test_a_long_word_is_not_quoted_whole(batch, job):
    assert len(batch.text(f"jobs: [{{{job.replace('LONG', 'ab' * 50_000)}}}]").refusal()) < 2000


WORDS = ["add", "gen", "tril", "x.npy", "*.npy", "$a", "a", "2", "", "{file}", "{k}", "{", "true", "f16", "\0", ".."]
KEYS = ["op", "name", "inputs", "matrix", "each", "output", "in-place", "dtype", "shape", "k", "more", "per_row", "<<"]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=4,
)


def test_no_batch_causes_an_unforeseen_error(batch):
    @settings(max_examples=150)
    @given(st.sampled_from(WORDS[:3]), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3), st.booleans())
    def check(op, keys, as_defaults):
        job = {"op": op, "inputs": ["2"] if op == "gen" else ["x.npy", "2"][: 1 + (op == "add")]}
        document = {"jobs": [job], "defaults": keys} if as_defaults else {"jobs": [job | keys]}
        text = json.dumps(document)
        assert main(["run", batch.text(text).path, "--dry-run", "-q"]) in (0, 2)

    check()


def test_a_comparisons_own_rule_replaces_the_default(batch):
    rules = ("name: plain", "ulp: 2", "atol: 0.25", "norm: 0.125")
    batch.jobs(*(f"op: compare, inputs: [x.npy, x.npy], {rule}" for rule in rules), defaults="rtol: 0.5")
    assert [record["details"]["rule"] for record in batch.run()] == [
        "within 0 + 0.5 * |want|",
        "within 2 ULP",
        "within 0.25 + 0.5 * |want|",
        "relative Frobenius error of at most 0.125",
    ]


def test_yamls_other_integers_and_a_listed_shape(batch):
    batch.jobs(
        "op: gen, inputs: [[2, 3]], seed: 0xFf, output: a.npy",
        "op: axpby, inputs: [x.npy], alpha: 0o17, output: b.npy",
    ).run()
    assert_same(batch.load("a.npy"), batch.cli.result("gen", "2x3", "--seed", 255))
    assert_same(batch.load("b.npy"), 15 * batch.x)


@pytest.mark.parametrize("outputs", [("out", "out/deep/a.npy"), ("out/deep/a.npy", "./out")])
def test_an_output_cannot_be_anothers_folder(batch, outputs):
    message = batch.jobs(*(f"op: gen, shape: 2, output: {output}" for output in outputs)).refusal()
    assert "batch.yaml:3: " in message and "for a file and for a folder" in message
