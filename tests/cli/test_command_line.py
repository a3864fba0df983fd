import subprocess
import sys

import numpy as np
import pytest

import tilecli
from support import TYPES, assert_same, normal
from tilecli.declaration.parameter_types import parse_size
from tilecli.errors import InputError

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("2", 2.0),
        ("-1e-3", -1e-3),
        ("-.5", -0.5),
        ("+5.", 5.0),
        ("-INF", -np.inf),
        ("1+2j", 1 + 2j),
        ("-1e1J", -10j),
        ("(1-2j)", 1 - 2j),
    ],
)
def test_a_number_is_an_operand_in_any_position(cli, word, value):
    tilecli.save(word, X)
    assert_same(cli.result("sub", word, X), value - X)
    np.testing.assert_array_equal(cli.result("axpby", X, "--alpha", word), value * X)


def test_options_take_their_values_either_way(cli):
    assert_same(
        cli.result("tril", "-k", "-1", "--fill=-7", X, "--dtype", "FP16"), np.float16([[-7, -7, -7], [4, -7, -7]])
    )
    tilecli.save("--odd", X)
    cli.run("mul", "-o", "z.npy", "--", "--odd", "2")
    assert_same(tilecli.load("z.npy"), 2 * X)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["axpbi", X], "did you mean `axpby`?"),
        (["axpby", X, "--alpah", "2"], "did you mean `--alpha`?"),
        (["axpby", X, "--alpha"], "--alpha needs a value"),
        (["axpby", X, "--alpha", "1,5"], "--alpha: `1,5` is not a number"),
        (["axpby", X, "--beta", "2"], "needs Y"),
        (["axpby", X, "--mask", X], "--mask needs Y"),
        (["axpby", X, X, X], "too many"),
        (["fma", X, X], "`fma` needs C"),
        (["add", X], "needs a second operand"),
        (["add", X, "missing.npy"], "missing.npy"),
        (["add", np.ones(37), np.ones(41)], "(37,) and (41,) do not broadcast"),
        (["add", np.ones((5, 1)), np.ones(5)], "would broadcast to (5, 5)"),
        (["add", X, "--per-row", np.ones(3)], "2 rows"),
        (["add", X, "--per-row", np.ones(2), "--per-row", np.ones(2)], "given twice"),
        (["add", X, "--per-col", np.ones((4, 3))], "(4, 3)"),
        (["add", X, "--per-row", np.ones(2), "--per-col", np.ones(3)], "one at a time"),
        (["add", X, "1e39"], "would become inf in f32"),
        (["mul", X, "1e-46"], "would become 0.0 in f32"),
        (["mul", X, "1e-999", "--dtype", "f64"], "even in f64"),
        (["add", X, "1", "--dtype", "bool"], "not a result type"),
        (["add", X, "1", "--backend", "cdua"], "did you mean `cuda`?"),
        (["add", X, "1", "--memory", "lots"], "not a size"),
        (["add", X, "1", "--in-place"], "cannot be combined with -o"),
        (["add", X, "1j", "--dtype", "f32"], "real(x)"),
        (["min", X, "1j"], "complex"),
        (["cast", X], "needs --dtype"),
        (["tril", np.ones(3)], "two axes"),
    ],
)
def test_bad_input_is_refused_with_a_hint(cli, words, said):
    message = cli.refuses(*words)
    assert message.startswith("error: ")
    assert said in message


def test_in_place_keeps_the_type_and_shape(cli):
    half = cli.file(X.astype("f2"))
    cli.run("axpby", np.float64([0.5, 0.25, 1]), half, "--alpha", "2", "--in-place")
    want = np.float16([[2, 2.5, 5], [5, 5.5, 8]])
    assert_same(tilecli.load(half), want)
    for words in ([np.ones((4, 2, 3))], ["1j"], ["1", "--dtype", "f32"]):
        cli.run("add", half, *words, "--in-place", code=2)
    assert "must be given as an array" in cli.run("add", "1", half, "--in-place", code=2).err
    assert "bool" in cli.run("add", np.array([True]), "1", "--in-place", code=2).err
    assert_same(tilecli.load(half), want)


def test_a_vector_saved_as_a_matrix_serves_rows_and_columns(cli):
    assert_same(cli.result("add", X, "--per-row", np.float32([[10, 20]])), X + np.float32([[10], [20]]))
    assert_same(cli.result("add", X, "--per-col", np.float32([[1], [2], [3]])), X + np.float32([1, 2, 3]))


def test_the_preview_shows_the_corners_of_a_result_in_many_chunks(cli, tmp_path):
    x = np.arange(700 * 300, dtype="f4").reshape(700, 300)
    lines = cli.run("transpose", x, "--memory", "200K").out.splitlines()
    assert lines[0].startswith("f32 (300, 700)")
    assert lines[1].split() == ["0", "300", "600", "…", "209100", "209400", "209700"]
    assert lines[7].split() == ["299", "599", "899", "…", "209399", "209699", "209999"]
    assert [path.name for path in tmp_path.iterdir()] == ["in1.npy"]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (9,), (2, 1, 8)], ids=str)
@pytest.mark.parametrize("name", ["e4m3", "c64"])
def test_any_shape_has_a_preview(cli, shape, name):
    out = cli.run("add", np.ones(shape, TYPES[name]), "1.5").out
    assert f"{name} {shape}" in out
    assert ("2.5" in out.partition("job")[0]) == (0 not in shape)


def test_the_record(cli, backend, rng):
    record = cli.json("add", normal(rng, (300, 1001), "f32"), "1", "-o", "z.npy", "--backend", backend)
    assert (record["op"], record["backend"], record["status"]) == ("add", backend, "ok")
    assert record["bytes"] == 2 * 4 * 300 * 1001
    assert 0 < record["seconds"]["kernel"] <= record["seconds"]["total"]


def test_auto_says_why_and_quiet_says_nothing(cli):
    assert "too little arithmetic" in cli.run("add", X, "1").out
    assert cli.run("add", X, "1", "-q") == ("", "")


@pytest.mark.parametrize(("text", "size"), [("512M", 512 << 20), ("1.5g", 3 << 29), ("8GiB", 8 << 30), ("4096", 4096)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1G", "1X", "1e9", "512"])
def test_what_is_no_size(text):
    with pytest.raises(InputError):
        parse_size(text)


@pytest.mark.parametrize(("options", "unwanted"), [([], ()), (["-q"], ["rich"]), (["--json"], ["rich"])])
def test_an_elementwise_command_imports_no_large_library(cli, options, unwanted):
    script = "import sys; from tilecli.cli.main import main; print(main(sys.argv[1:]), *sys.modules, file=sys.stderr)"
    words = ["cast", cli.file(X), "--dtype", "e4m3", "-o", "z.npy", *options]
    code, *modules = subprocess.run(
        [sys.executable, "-c", script, *words], capture_output=True, text=True
    ).stderr.split()
    assert code == "0"
    assert not {"numpy", "scipy", "ml_dtypes", "cupy", "pyopencl", "yaml", "typer", *unwanted} & set(modules)
