"""`eval --save` gives further results from the same passes, and all of its files or none."""

import os

import numpy as np
import pytest

import tilecli
from support import assert_same, normal
from tilecli.errors import InputError

# The last statement is the result, and `a` and `b` are saved.
EXPRESSIONS = [
    "a = x + y; b = bf16(a * x); a - b",
    "a = row_absmax(x); b = e4m3(x / a); b * a + y",
    "a = row_max(x); b = row_min(y); b - a",
    "a = x * y; b = a; row_max(a)",
    "a = col_max(x); b = amax(y); x / a - b",
    "a = block_absmax(x, 4, 8); b = y / a; f16(x / a)",
    "a = transpose(x); b = x; x * y",
    "a = f16(x * y); b = a + 1; a",
    "a = x @ transpose(y); b = abs(a); a",
    "a = row_max(x); b = f64(y) * 3; col_min(x - a)",
]


def separately(text, arrays, backend):
    """Each value as a job's result. The operands are saved, as a job must use them all."""
    return [
        tilecli.evaluate(f"p = x; q = y; {text}{last}", **arrays, save=["p", "q"], backend=backend)[0]
        for last in ("", "; a", "; b")
    ]


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_each_value_is_what_it_would_be_as_the_result(backend, cli, rng, text):
    x, y = normal(rng, (2, 37, 131), "f32")
    x, y = np.round(8 * x), np.round(8 * y)  # products of these sum exactly in any order
    arrays = {"x": x, "y": np.asfortranarray(y)}
    wanted = separately(text, arrays, backend)
    for _ in range(3):  # the third is replayed
        for got, want in zip(tilecli.evaluate(text, **arrays, save=["a", "b"], backend=backend), wanted, strict=True):
            assert_same(got, want)
    words = ["eval", text, f"x={cli.file(x)}", f"y={cli.file(y)}", "--save", "a=a.npy", "--save", "b=b.npy"]
    record = cli.json(*words, "-o", "r.npy", "--memory", "32K", "--check", "--backend", backend)
    assert [(each["output"], "check" in each) for each in record["details"]["saved"]] == [("a.npy", 1), ("b.npy", 1)]
    for name, want in zip("rab", wanted, strict=True):
        assert_same(tilecli.load(f"{name}.npy"), want)


@pytest.mark.parametrize("shape", [(5, 3), (3, 1025), (2, 9, 4096), (1, 50), (4, 1), (0, 7)], ids=str)
def test_softmax_and_its_sums_take_one_pass(backend, cli, rng, shape):
    x = normal(rng, shape, "f32")
    words = ["eval", "e = exp(x); s = row_sum(e); e / s", f"x={cli.file(x)}", "--save", "s=s.npy", "--save", "e=e.npy"]
    steps = cli.json(*words, "-o", "p.npy", "--explain", "--check", "--backend", backend)["details"]["plan"]
    assert len(steps) == 1 or shape[-1] == 1 or not x.size
    assert_same(tilecli.load("p.npy"), tilecli.load("e.npy") / tilecli.load("s.npy"))
    np.testing.assert_allclose(tilecli.load("s.npy"), np.exp(x.astype("f8")).sum(-1, keepdims=True), rtol=1e-6)


def test_dtype_is_the_results_and_saving_does_not_change_the_result(rng):
    x, w = normal(rng, (6, 40), "f32"), normal(rng, (6, 40), "f64")
    got, s, t = tilecli.evaluate("s = x / 3; t = s + w; s * 7", x=x, w=w, save=["s", "t"], check=True)
    assert_same(got, x / 3 * 7)
    assert_same(s, x / 3)
    assert_same(t, x.astype("f8") / 3 + w)
    got, s = tilecli.evaluate("s = x / 3 * 7; s + 1", x=x, save="s", dtype="f64", check=True)
    assert_same(got, x.astype("f8") / 3 * 7 + 1)
    assert_same(s, (x.astype("f8") / 3 * 7).astype("f4"))
    got, c = tilecli.evaluate("c = x @ transpose(x); c", x=x, save="c", dtype="f64", check=True)
    assert_same(got, tilecli.gemm(x, x.T, dtype="f64"))
    assert c.dtype == "f4"


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (["t=t.npy"], "`t`"),
        (["s"], "no file"),
        (["s="], "s=s.npy"),
        (["s=./refused.npy"], "two results"),
        (["s=s.npy", "s=t.npy"], "twice"),
        (["s=s.csv"], "csv"),
        (["s=s.npy", "h=h.npy"], "overflow"),
    ],
)
def test_a_refusal_leaves_no_file(cli, save, message):
    words = [word for each in save for word in ("--save", each)]
    x = cli.file(np.float32([1, 1e6]))
    assert message in cli.refuses("eval", "s = x * 2; h = f16(x); s + 1", f"x={x}", *words)
    assert os.listdir() == [x]


def test_overflow_is_judged_for_each_output_by_its_own_type(cli):
    words = ["eval", "s = x * 4; x / 1000", f"x={cli.file(np.float16([1, 6e4]))}", "--dtype", "e4m3", "--save"]
    assert cli.json(*words, "s=s.npy", "-o", "q.npy")["details"]["overflows"] == 1
    assert_same(tilecli.load("s.npy"), np.float16([4, np.inf]))
    assert "overflows f16" in cli.refuses(*words, "s=in1.npy")


def test_results_share_an_archive_and_may_replace_an_input(cli):
    x = np.float32([[1, -4], [2, 1]])
    words = ["eval", "s = row_absmax(x); x / s", f"x={cli.file(x)}"]
    for archive in ("q.npz", "q.safetensors"):
        cli.run(*words, "-o", f"{archive}:q", "--save", f"s={archive}")
        assert_same(tilecli.load(f"{archive}:q") * tilecli.load(f"{archive}:s"), x)
    cli.run(*words, "--in-place", "--save", "s=s.npy")
    assert_same(tilecli.load("in1.npy") * tilecli.load("s.npy"), x)
    y = x.copy()
    assert tilecli.evaluate(words[1], x=y, in_place=True, save={"s": "t.npy"}) is y
    assert_same(y * tilecli.load("t.npy"), x)


def test_in_place_refuses_an_operand_that_only_a_saved_value_uses():
    x, y = np.ones(2), np.zeros(2)
    with pytest.raises(InputError, match="does not use"):
        tilecli.evaluate("s = 2*x; y + 5", x=x, y=y, save=["s"], in_place=True)
    assert x.tolist() == [1, 1]
