"""--judge passes right kernels and fails wrong ones, at every door."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import tilecli
from support import ROOT, normal
from suspects import RIGHT, WRONG
from suspects.products import changed, split_k, stepwise
from suspects.rounding import BF16, tf32, toward_zero
from suspects.suspect import DATA
from tilecli.errors import CheckError, InputError
from tilecli.testing import assert_matches


def test_there_are_many_kernels_of_each_kind():
    for group in (RIGHT, WRONG):
        families = {each.name.partition(":")[0] for each in group}
        assert len(group) >= 40 and families == {
            "product",
            "solve",
            "softmax",
            "norm",
            "activation",
            "attention",
            "chain",
        }


@pytest.mark.parametrize("kernel", RIGHT, ids=lambda each: each.name)
def test_right_kernels_pass(kernel):
    for data in DATA:
        passed, found = kernel.verdict(data, 0, backend="cpu")
        assert passed and not found["unjudged"], (data, found.get("message"))


@pytest.mark.parametrize("kernel", WRONG, ids=lambda each: each.name)
def test_wrong_kernels_fail(kernel):
    for data in DATA:
        passed, found = kernel.verdict(data, 0, backend="cpu")
        assert not passed and found["wrong"], data


def _lanes(a, b):
    return sum(stepwise(a[:, j::4], b[j::4]) for j in range(4))


HARD_SUMS = {
    "equal terms": lambda rng, k: np.full((8, k), 0.1),
    "nearly equal terms": lambda rng, k: 1 + 1e-4 * rng.standard_normal((8, k)),
    "two values": lambda rng, k: 0.3 * rng.integers(0, 2, (8, k)),
    "absorbed terms": lambda rng, k: np.where(np.arange(k) == 0, 1, 5e-8 * rng.random((8, k))),
    "alternating signs": lambda rng, k: (1 + rng.random((8, k))) * (-1) ** np.arange(k),
}


@pytest.mark.parametrize("data", HARD_SUMS)
@pytest.mark.parametrize("kernel", [stepwise, _lanes])
def test_sums_whose_roundings_do_not_cancel(rng, data, kernel):
    a, b = HARD_SUMS[data](rng, 8192).astype("f4"), np.ones((8192, 8), "f4") * np.float32(2) ** np.arange(8, dtype="f4")
    assert_matches(kernel(a, b), "a @ b", a=a, b=b)
    assert_matches(kernel(a, b[:, :1]), "row_sum(a)", a=a)
    with pytest.raises(AssertionError):
        assert_matches(kernel(a, b) + np.float32(0.01) * abs(a).sum(1, keepdims=True) * b[0], "a @ b", a=a, b=b)


def test_a_long_sum_of_one_sign_gets_little_more_than_adding_in_order_needs(rng):
    x = rng.standard_normal(1 << 22, np.float32)
    in_order, exact = np.cumsum(x * x)[-1], np.square(x, dtype="f8").sum()
    assert in_order < 0.997 * exact
    assert_matches(np.array(in_order), "sum(x * x)", x=x)
    with pytest.raises(AssertionError):
        assert_matches(np.array(0.985 * exact, "f4"), "sum(x * x)", x=x)


def test_absorbing_small_differences_is_not_taken_for_tf32(rng):
    a, b = ((1 + 4e-4 * rng.standard_normal(shape)).astype("f4") for shape in ((16, 16384), (16384, 16)))
    assert_matches(stepwise(a, b), "a @ b", a=a, b=b)


@pytest.mark.parametrize("name", ["f32", "bf16", "f64", "c64"])
@pytest.mark.parametrize(
    ("operation", "count", "options"),
    [
        ("add", 3, {}),
        ("div", 2, {}),
        ("axpby", 2, {"alpha": 0.3}),
        ("fma", 3, {}),
        ("tril", 1, {}),
        ("gemm", 3, {"alpha": 0.3, "trans_b": "c"}),
        ("trmm", 2, {"uplo": "upper", "side": "right"}),
        ("hemm", 2, {"uplo": "lower"}),
        ("herk", 1, {}),
        ("syr2k", 3, {"uplo": "lower"}),
    ],
)
def test_every_kind_of_operation_judges_its_own_result(rng, backend, name, operation, count, options):
    operands, function = [normal(rng, (2, 37, 37), name) for _ in range(count)], getattr(tilecli, operation)
    got = function(*operands, backend="cpu", **options)
    assert function(*operands, judge=got, backend=backend, **options)["wrong"] == 0
    got[1, 20, 3] += 0.5 + abs(got[1, 20, 3])
    with pytest.raises(CheckError) as failure:
        function(*operands, judge=got, backend=backend, **options)
    assert failure.value.details["judge"]["region"] == [[1, 2], [20, 21], [3, 4]]


@pytest.mark.parametrize(
    "text",
    [
        "solve(a, b) * 2",
        "inverse(a) @ b",
        "transpose(cholesky(a, uplo=upper)) @ b",
        "solve(cholesky(a), b, factor=True)",
    ],
)
def test_solves_in_the_middle_of_an_expression(rng, text):
    a, b = tilecli.gen((50, 50), structure="spd", backend="cpu"), normal(rng, (50, 9), "f32")
    got = tilecli.evaluate(text, a=a, b=b, backend="cpu")
    assert_matches(got, text, a=a, b=b)
    with pytest.raises(AssertionError):
        assert_matches(got * np.float32(1.002), text, a=a, b=b)


@pytest.mark.parametrize("text", ["cholesky(a)", "solve(a, b)", "inverse(a)", "trsm(a, b, uplo=lower)"])
def test_a_solve_s_fault_is_located_rather_than_its_residuals(rng, text):
    given = {"a": tilecli.gen((90, 90), structure="spd", backend="cpu")}
    given |= {"b": normal(rng, (90, 9), "f32")} if "b" in text else {}
    got = tilecli.evaluate(text, **given, backend="cpu")
    got[20, 3] = 1
    with pytest.raises(CheckError) as failure:
        tilecli.evaluate(text, **given, judge=got)
    assert failure.value.details["judge"]["region"] == [[20, 21], [3, 4]]


def test_an_ill_conditioned_inverse_passes_from_either_side_and_no_multiple_does(rng):
    q = np.linalg.qr(rng.standard_normal((200, 200)))[0]
    a = np.tril((q * np.logspace(0, -4.5, 200)) @ q.T).astype("f4")
    a += np.tril(a, -1).T
    got = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), np.eye(200, dtype="f4"))
    assert_matches(got, "inverse(a)", a=a)
    assert_matches(got.T, "inverse(a)", a=a)
    for factor in (2, 1000):
        with pytest.raises(AssertionError):
            assert_matches(got * factor, "inverse(a)", a=a)


@pytest.mark.parametrize("text", ["trsm(a, b, uplo=lower)", "solve(a, b)", "solve(a, b) * 2"])
def test_one_matrix_solves_a_narrow_batch(rng, text):
    a, b = tilecli.gen((8, 8), structure="spd", backend="cpu"), normal(rng, (2, 8, 3), "f32")
    assert_matches(tilecli.evaluate(text, a=a, b=b, backend="cpu").astype(BF16), text, a=a, b=b)


def test_an_accumulator_may_start_at_the_bias(rng):
    a, b, c = (normal(rng, shape, "f32") for shape in ((16, 768), (768, 16), (16,)))
    a, b, got = a / 50, b / 50, c
    for column, row in zip(a.T, b, strict=True):
        got = got + column[:, None] * row
    assert_matches(got, "a @ b + c", a=a, b=b, c=c)


def test_a_definite_solve_may_overflow_a_narrow_type():
    a, b = np.float16([[2e-3, 1e-3], [1e-3, 1]]), np.float16([[200, 0.001], [1, 1]])
    got = tilecli.solve(a, b, check=True, backend="cpu")
    assert np.isinf(got[0, 0])
    assert_matches(got, "solve(a, b)", a=a, b=b)
    got[0, 1] = np.inf
    with pytest.raises(AssertionError):
        assert_matches(got, "solve(a, b)", a=a, b=b)


def test_a_kernel_that_rounds_each_step_is_told_to_declare_it(rng):
    a, b = (normal(rng, (40, 40), "bf16") for _ in range(2))
    got = tilecli.evaluate("a @ b + a", a=a, b=b, backend="cpu")
    with pytest.raises(CheckError) as failure:
        tilecli.evaluate("a @ b + a", a=a, b=b, judge=got)
    assert "--intermediates bf16" in failure.value.hint
    tilecli.evaluate("a @ b + a", a=a, b=b, judge=got, intermediates="bf16")


def test_the_inverse_of_a_graded_matrix_is_judged():
    scales = np.float32(2) ** np.arange(-15, 15, dtype="f4")
    a = tilecli.gen((30, 30), structure="spd", backend="cpu") * scales * scales[:, None]
    assert_matches(got := tilecli.inverse(a, backend="cpu"), "inverse(a)", a=a)
    with pytest.raises(AssertionError):
        assert_matches(got * np.float32(1.01), "inverse(a)", a=a)


def test_a_sum_of_squares_near_zero_has_a_root():
    x, text = np.ones((2, 3), "f4"), "sqrt(row_mean((x - row_mean(x)) ** 2))"
    x[0, 0] = 2
    got = tilecli.evaluate(text, x=x, check=True)
    assert tilecli.evaluate("norm(x - mean(x))", x=x[1], check=True) == 0
    got[1] = np.nan
    with pytest.raises(AssertionError, match="NaN"):
        assert_matches(got, text, x=x)


def test_one_operation_has_one_right_result_but_any_nan_or_zero(rng):
    x, y = normal(rng, 999, "f32"), normal(rng, 999, "f32")
    x[:2] = np.nan, 0
    got = x * y
    got[:2] *= -1
    assert tilecli.mul(x, y, judge=got)["exact"]
    with pytest.raises(CheckError, match="truncates"):
        tilecli.mul(x, y, judge=toward_zero(x.astype("f8") * y))


def test_integers_and_conditions(rng):
    x = normal(rng, 999, "f32")
    assert_matches(np.rint(x / np.float32(0.03)).clip(-128, 127).astype("i1"), "x / 0.03", x=x, saturate=True)
    assert_matches(np.exp(x) > 2, "exp(x) > 2", x=x)
    with pytest.raises(AssertionError, match="truncates"):
        assert_matches((x / np.float32(0.03)).astype("i2"), "x / 0.03", x=x)
    with pytest.raises(AssertionError):
        assert_matches(np.exp(x) > 2.1, "exp(x) > 2", x=x)


def test_a_full_rank_update_need_not_be_exactly_symmetric(rng):
    a = normal(rng, (30, 300), "f32")
    got = np.tril(stepwise(a, a.T)) + np.triu(split_k(a, a.T), 1)
    assert (got != got.T).any() and tilecli.syrk(a, judge=got)["wrong"] == 0


@pytest.mark.parametrize("text", ["a @ b", "a * b", "row_sum(a * b)"])
def test_inputs_that_zeros_would_pass_prove_nothing(text):
    a, b = np.float32([[1, -1], [3, -3]]) * ("*" not in text or "sum" in text), np.ones((2, 2), "f4")
    with pytest.raises(AssertionError, match="zeros would pass as well"):
        assert_matches(tilecli.evaluate(text, a=a, b=b, check=True), text, a=a, b=b)


def test_nothing_to_judge_is_no_pass():
    x = np.ones((0, 3), "f4")
    with pytest.raises(AssertionError, match="no element"):
        assert_matches(x, "x + 1", x=x)
    with pytest.raises(AssertionError, match="None"):
        assert_matches(None, "x + 1", x=x)


def test_another_shape_fails(rng):
    a = normal(rng, (3, 5), "f32")
    with pytest.raises(AssertionError, match=r"shape \(5, 3\).*\n.*transposed"):
        assert_matches(a.T, "a * 1", a=a)


def test_operands_that_the_operation_refuses_are_refused(rng):
    a = normal(rng, (9, 9), "f32")
    with pytest.raises(InputError, match="triangular"):
        tilecli.trsm(a, a, judge=scipy.linalg.solve_triangular(a, a))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--judge", "x.npy", "-o", "out.npy"], "writes no result"),
        (["--judge", "x.npy", "--in-place"], "writes no result"),
        (["--judge", "3"], "must be an array"),
        (["--judge", "x.npy", "--dtype", "bf16"], "GOT is f32"),
        (["--intermediates", "bf16"], "add --judge"),
        (["--plot", "map.png"], "--judge or --check"),
        (["--judge", "x.npy", "--plot", "x.npy"], ".png"),
    ],
)
def test_options_that_would_be_ignored_are_refused(cli, words, said):
    np.save("x.npy", np.ones(3, "f4"))
    assert said in cli.run("mul", "x.npy", 1, *words, code=2).err
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


def test_the_command_says_where_and_why(cli, rng):
    a, b = normal(rng, (128, 64), "f32"), normal(rng, (64, 256), "f32")
    got = changed(a @ b, np.s_[64:96, 32:64], np.transpose)
    assert "a right kernel could have given GOT" in cli.run("gemm", a, b, "--judge", a @ b).out
    text = cli.run("gemm", a, b, "--judge", got, "--plot", "map.png", code=1).err
    assert "within [64:96, 32:64]: one tile, of 32x32; likely cause: a tile is transposed" in text
    assert " 64 . . . . # # # # ." in text and Path("map.png").read_bytes().startswith(b"\x89PNG")


def test_a_batch_shows_each_verdict_with_its_figure(cli, rng):
    a = normal(rng, (40, 40), "f32")
    Path("data").mkdir()
    for name, array in {"a": a, "right": a @ a, "wrong": tf32(a) @ tf32(a)}.items():
        np.save(f"data/{name}.npy", array)
    jobs = [
        {"name": "right", "op": "gemm", "inputs": ["a.npy"] * 2, "judge": "right.npy"},
        {"name": "wrong", "op": "gemm", "inputs": ["a.npy"] * 2, "judge": "wrong.npy", "plot": "map.svg"},
        {"name": "same", "op": "compare", "inputs": ["a.npy"] * 2},
    ]
    Path("data/batch.yaml").write_text(json.dumps({"jobs": jobs}))
    table = cli.run("run", "data/batch.yaml", "--keep-going", code=1).out
    lines = {line.split()[0]: line for line in table.splitlines() if line.strip()}
    assert "% of allowed" in lines["right"] and " wrong" in lines["wrong"][5:] and "ok, 0 ULP" in lines["same"]
    assert "verdict" in lines["job"] and Path("data/map.svg").exists()


def test_a_judging_job_has_no_result_for_later_ones(cli):
    np.save("x.npy", np.ones(3, "f4"))
    jobs = [{"name": "j", "op": "mul", "inputs": ["x.npy", 1], "judge": "x.npy"}, {"op": "mul", "inputs": ["$j", 2]}]
    Path("batch.yaml").write_text(json.dumps({"jobs": jobs}))
    assert "`j`" in cli.run("run", "batch.yaml", code=2).err.replace("$", "")


def test_the_ci_batch_judges(cli):
    jobs = cli.json("run", ROOT / "configs/ci.yaml", "--backend", "cpu")["jobs"]
    assert sum("judge" in job["details"] for job in jobs) == 3


def test_a_repeated_call_judges_afresh(rng):
    x = normal(rng, 50, "bf16")
    for _ in range(3):
        tilecli.mul(x, 2, judge=x * BF16(2))
    with pytest.raises(CheckError):
        tilecli.mul(x, 2, judge=x)


@pytest.mark.parametrize("text", ["softmax(x @ x) @ x", "block_sum(x, 7, 90)", "x - col_mean(x)", "sum(x)"])
def test_a_small_memory_changes_no_verdict(rng, text):
    x = normal(rng, (200, 200), "f32") / np.float32(4)
    got = tilecli.evaluate(text, x=x, backend="cpu")
    assert_matches(got, text, x=x, memory="1M")
    with pytest.raises(AssertionError):
        assert_matches(got * np.float32(1.01), text, x=x, memory="1M")
