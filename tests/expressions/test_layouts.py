"""Indexing, reshapes, permutations, joins and diagonals, against NumPy."""

import random

import ml_dtypes
import numpy as np
import pytest

import tilecli
from tilecli.errors import InputError

NUMPY = {
    "reshape": lambda x, *shape: x.reshape(*shape),
    "permute": lambda x, *axes: x.transpose(*axes),
    "concat": lambda *arrays, axis=0: np.concatenate(arrays, axis),
    "diag": lambda x, k=0: x.diagonal(k, -2, -1) if x.ndim > 1 else np.diag(x),
    "f32": np.float32,
    **{name: getattr(np, name) for name in ("sum", "amax", "tril", "where", "argmax")},
}


def whole_numbers(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def matches(backend, text, **operands):
    got = tilecli.evaluate(text, **operands, backend=backend)
    np.testing.assert_array_equal(got, eval(text, NUMPY.copy(), operands), err_msg=text, strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "x[1:, ::-2, 5] * 2",
        "x[-1][None, ..., 3]",
        "x[:, 7:7] + 1",
        "(x * x[0, 0] + x[:, :1])[::2, 1:4, ::-3]",
        "tril(x)[1, 2:, ::2]",
        "x.T[2:5].T",
        "sum(x * x, axis=1)[1:3, ::-1]",
        "(x @ x[0].T)[1:, 2] @ x[2]",
        "reshape(permute(x, 2, 0, 1), -1, 6).T",
        "reshape(x + x[0], 4, 60) - 1",
        "reshape(x + x[:, :1], (24, 10))",
        "reshape(reshape(x, 24, 2, 5) - amax(reshape(x, 24, 2, 5), axis=-1, keepdims=True), 24, 10) * 2",
        "reshape(x[:, ::2], -1)[3:50:7]",
        "concat(x[..., 5:], -x[..., :5], axis=-1) * x[0] + x",
        "concat(concat(x[0], x[1], axis=1), concat(x[2], x[3], axis=1))",
        "concat(reshape(x.T * 2, 24, 10), reshape(x, 24, 10), axis=1)",
        "concat(x, x * 2, x[:0], -x)[10:1:-3]",
        "sum(concat(x, x * 2, axis=1), axis=(0, 1))",
        "concat(x[0], x[1]) @ x[2].T",
        "concat(sum(x, axis=0), amax(x, axis=0))",
        "concat(x > 0, x < 2)[3:6]",
        "concat(argmax(x, axis=0), argmax(-x, axis=0))[::5]",
        "diag(x)",
        "diag(concat(x[0], -x[1]) * 2, -3) + diag(x[2], 1)[0]",
        "diag(x[0, 0])",
    ],
)
def test_it_means_what_it_does_in_numpy(backend, text):
    matches(backend, text, x=whole_numbers((4, 6, 10)))


def _random_step(rng, text, value):
    def entry(extent):
        if extent and rng.random() < 0.2:
            return str(rng.randrange(-extent, extent))
        return rng.choice([":", ":", "1:", ":-1", "::-1", "::2", "-2::-2"])

    rank, axis = value.ndim, rng.randrange(max(value.ndim, 1))
    factor = rng.choice([n for n in (1, 2, 3, 4, 5) if value.size % n == 0])
    steps = [f"{text}[{', '.join(['None'] * (rank < 2) + [entry(n) for n in value.shape])}]", f"({text} * 2 + 1)"]
    steps += [f"reshape({text}, {factor}, -1)", f"reshape({text}, -1, 1, {factor})"] * bool(value.size)
    if rank:
        steps += [f"permute({text}, {tuple(rng.sample(range(rank), rank))})", f"concat({text}, -{text}, axis={axis})"]
        steps += [f"sum({text}, axis={axis})", f"({text} - sum({text}, axis={axis}, keepdims=True))"]
    return rng.choice(steps + [f"diag({text}, {rng.randint(-1, 1)})"] * (rank > 1))


@pytest.mark.parametrize("seed", range(40))
def test_any_composition_matches_numpy(seed):
    rng, text, x = random.Random(seed), "x", whole_numbers((4, 5, 6), "f8", seed)
    x = np.asfortranarray(x) if seed % 3 == 0 else x
    for _ in range(5):
        text = _random_step(rng, text, np.asarray(eval(text, NUMPY.copy(), {"x": x})))
    matches("cpu", text, x=x)
    tilecli.evaluate(text, x=x, backend="cpu", check=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "c16", ">f8"])
def test_a_reshape_that_must_copy_keeps_the_values(backend, dtype):
    x = np.asfortranarray(whole_numbers((6, 10), dtype))
    got = tilecli.evaluate("reshape(x, 4, 15)[1:]", x=x, backend=backend)
    np.testing.assert_array_equal(got, x.reshape(4, 15)[1:])


@pytest.mark.parametrize("k", [-2, 0, 3])
def test_a_vector_goes_on_any_diagonal(k):
    v = np.float16([np.inf, 2, -3])
    np.testing.assert_array_equal(tilecli.evaluate("diag(v, k)", v=v, k=k, check=True), np.diag(v, k), strict=True)


def test_a_part_of_long_integers_is_told_how_to_keep_its_bits(cli):
    words = "eval", "x[0]", f"x={cli.file(np.array([2**53 + 1, 5]))}", "--print"
    assert "--dtype int64" in cli.run(*words, code=2).err
    assert cli.run(*words, "--dtype", "int64").out == f"{2**53 + 1}\n"


def test_long_integers_move_exactly(backend):
    x = np.arange(2**60, 2**60 + 12).reshape(3, 4)
    got = tilecli.evaluate("reshape(concat(x[::-1], x), 4, 6).T", x=x, dtype="int64", backend=backend)
    np.testing.assert_array_equal(got, np.concatenate([x[::-1], x]).reshape(4, 6).T)


def test_a_loop_variable_and_an_operand_may_index():
    x = whole_numbers((5, 3))
    got = tilecli.evaluate("s = 0\nfor i in range(4):\n    s = s + x[i] * x[i + 1]\ns[:n]", x=x, n=2)
    np.testing.assert_array_equal(got, (x[:-1] * x[1:]).sum(0)[:2])
    assert tilecli.evaluate("x[n]", x=x, n=3).tolist() == x[3].tolist()
    assert tilecli.evaluate("x[n]", x=x, n=4).tolist() == x[4].tolist()


def test_a_stencil_in_a_loop_does_not_double_the_graph_at_each_turn():
    x = want = whole_numbers(50, "f8")
    for _ in range(24):
        want = want[1:] + want[:-1]
    np.testing.assert_array_equal(tilecli.evaluate("for _ in range(24):\n    x = x[1:] + x[:-1]\nx", x=x), want)


def test_a_part_of_a_huge_file_costs_only_its_own_bytes(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (1 << 18, 1 << 18))[5, :3] = 1, 2, 3
    text = "y = concat(x, exp(x) + row); (y / sum(y, axis=1, keepdims=True))[5, :3]"
    np.testing.assert_allclose(tilecli.evaluate(text, x=tmp_path / "x.npy"), [1 / 6, 2 / 6, 3 / 6], rtol=1e-6)


@pytest.mark.parametrize("text", ["x[::-1]", "concat(x[3:], x[:3])", "reshape(x.T, 6, 4)"])
def test_in_place_reads_the_old_values(backend, text):
    x = np.asfortranarray(whole_numbers((6, 4)))
    want = eval(text, NUMPY.copy(), {"x": x}).copy()
    tilecli.evaluate(text, x=x, in_place=True, backend=backend)
    np.testing.assert_array_equal(x, want)


def test_overflow_is_counted_and_placed_in_the_whole_result(tmp_path):
    x = np.zeros((3, 4), "f4")
    x[2, 0] = x[1, 3] = 1e6
    with pytest.raises(InputError, match=r"2 values overflow.* at index \(1, 1\)"):
        tilecli.evaluate("concat(x[:, 2:], x[:, :2], axis=1)", x=x, dtype="f16", output=tmp_path / "y.npy")
    with pytest.raises(InputError, match=r"2 values overflow.* at index \(1, 1\)"):
        tilecli.evaluate("reshape(x - row_min(x), 2, 6)", x=x, dtype="f16", output=tmp_path / "y.npy")


def test_pieces_stream_through_little_memory(tmp_path):
    x = whole_numbers((300, 400))
    np.save(tmp_path / "x.npy", x)
    text = "concat(reshape(x.T, 300, 400)[::-1], x, axis=1)"
    tilecli.evaluate(text, x=tmp_path / "x.npy", memory="128K", output=tmp_path / "y.npy", check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), eval(text, NUMPY.copy(), {"x": x}))


def test_a_large_join_of_short_rows_reaches_a_file(backend, tmp_path):
    np.save(tmp_path / "x.npy", x := whole_numbers((70, 90, 10)))
    options = {"x": tmp_path / "x.npy", "memory": "64K", "output": tmp_path / "y.npy", "backend": backend}
    text = "concat(-x[..., 7:], x[..., :3] * x[0, 0, 0], tril(x), axis=-1)"
    tilecli.evaluate(text, **options)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), want := eval(text, NUMPY.copy(), {"x": x}))
    with pytest.raises(InputError, match=f"{(want < 0).sum():,} values overflow"):
        tilecli.evaluate(text, **options, dtype="uint8")


def test_explain_shows_views_and_joins(cli):
    tilecli.save("x.npy", whole_numbers((4, 6)))
    plan = cli.json("eval", "concat(-x[2:], reshape(x.T, 4, 6))", "x=x.npy", "--explain")["details"]["plan"]
    assert "view" in [step["kind"] for step in plan]
    assert plan[-1]["writes"] == ["result f32 (6, 6)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[4]", "index 4 is outside axis 0"),
        ("x[0.5]", "whole numbers"),
        ("x[x > 0]", "whole numbers"),
        ("x[[0, 1]]", "whole numbers"),
        ("x[True]", "whole numbers"),
        ("x[::0]", "step"),
        ("reshape(x, 5, -1)", "cannot take the shape"),
        ("reshape(x, -1, -1)", "not a shape"),
        ("permute(x, 0)", "2 axes"),
        ("permute(x, 0, -2)", "twice"),
        ("concat(x, x.T)", "cannot be joined"),
        ("concat(x, x, 1)", "arrays that have axes"),
        ("concat(x, None)", "takes an array"),
        ("sum(x, axis=2)", "no axis 2"),
        ("sum(x, axis=x)", "whole number"),
        ("sum(x, ddof=1)", "ddof"),
        ("norm(x, 1)", "too many positional"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        tilecli.evaluate(text, x=whole_numbers((4, 6)))


def test_explain_shows_a_map_that_may_overflow(cli):
    tilecli.save("x.npy", whole_numbers(64, "f2"))
    (step,) = cli.json("eval", "x + x", "x=x.npy", "--explain")["details"]["plan"]
    assert len(step["sources"]) == 1
