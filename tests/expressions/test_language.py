import contextlib
import random

import numpy as np
import pytest

import tilecli
from expression_support import used_by
from support import TYPES, assert_same, normal
from tilecli import host
from tilecli.declaration import commands
from tilecli.declaration.parameter_types import Named
from tilecli.errors import InputError
from tilecli.expressions.vocabulary import FUNCTIONS
from tilecli.jobs.requests import make_request

X = np.float32([[1.5, -2, 0, 7], [0.1, 3, -0.0, np.nan], [np.inf, 4, -5, 0.3]])
Y, V, W = X[::-1, ::-1] * 3, np.float32([1, 2, 3]), np.float32([4, 5, 6, 7])
ROW, COL = np.indices(X.shape, "f4")
Z = np.complex64([1 + 2j, -3j])
ARRAYS = {"x": X, "y": Y, "v": V, "w": W, "z": Z}


MEANINGS = {
    "-x + 2 * y / 3": lambda: -X + 2 * Y / 3,
    "x**3 + y**-2 + x**0 + 2**-3": lambda: X * X * X + 1 / (Y * Y) + 1 + 0.125,
    "clip(x, -1, 2) + relu(y) + min(x, y, 1)": lambda: X.clip(-1, 2) + np.maximum(Y, 0) + np.minimum(X, Y).clip(max=1),
    "sqrt(abs(x)) * pi": lambda: np.sqrt(abs(X)) * np.pi,
    "(x > 0) & ~(y <= 1) | isnan(x)": lambda: (X > 0) & ~(Y <= 1) | np.isnan(X),
    "(0 <= x < 3) != isfinite(y)": lambda: ((X >= 0) & (X < 3)) != np.isfinite(Y),
    "where(x, y, -inf) + (x == y) + (x != x)": lambda: np.where(X, Y, -np.inf) + (X == Y) + (X != X),
    "conj(z) * 1j + real(z) - imag(z)": lambda: Z.conj() * 1j + Z.real - Z.imag,
    "(x - per_row(v)) * per_col(w)": lambda: (X - V[:, None]) * W,
    "per_row(v) * per_col(w)": lambda: np.outer(V, W),
    "x + 10 * row + col": lambda: X + 10 * ROW + COL,
    "m = (row + 1 > col) | (col == 3); where(m, x, 0)": lambda: np.where((ROW + 1 > COL) | (COL == 3), X, 0),
    "where(row < 1.5, 1, 0)": lambda: np.where(ROW < 2, 1.0, 0.0),
    "k = col; transpose(transpose(x) * k) + k": lambda: X * ROW + COL,
    "w * col": lambda: W * COL[0],
    "tril(x) + triu(y, 1, fill=x)": lambda: np.tril(X) + np.where(COL > ROW, Y, X),
    "x = x + 1; x *= 2; t = x": lambda: (X + 1) * 2,
    "\ufeff\r\n    a = (x +  # a comment\r\n  1)\r\n\r\n    a * 1_0;\r\n": lambda: (X + 1) * 10,
    "f16(x / 3) * f32(3)": lambda: (X / 3).astype("f2") * np.float32(3),
}


@pytest.mark.parametrize("text", MEANINGS)
def test_meanings(text):
    assert_same(tilecli.evaluate(text, **used_by(text, ARRAYS)), MEANINGS[text]())


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("x * 0.1 + col", "bf16"),
        ("row_sum(x)", "f32"),
        ("sum(x) * 1", "f32"),
        ("row_max(x)", "bf16"),
        ("x / sqrt(row_mean(x * x) + 1e-5)", "bf16"),
        ("x / per_row(row_sum(x)) - mean(x) * col_sum(x)", "bf16"),
        ("x / where(block_sum(x, 2, 2) == 0, 1, block_sum(x, 2, 2))", "bf16"),
        ("x / row_sum(x > 0)", "bf16"),
        ("row_sum(x) + row_max(x)", "f32"),
        ("x / f32(row_sum(x))", "f32"),
        ("x + f16(x)", "f32"),
        ("x * 1j", "c64"),
        ("sum(x > 0)", "f64"),
    ],
)
def test_types(rng, text, name):
    assert tilecli.evaluate(text, x=normal(rng, (3, 4), "bf16")).dtype == TYPES[name]


def test_only_casts_round(rng):
    x = normal(rng, (5, 9), "f16")
    wide = x.astype("f4")
    assert_same(tilecli.evaluate("t = x / 3; t * t - col_max(t)", x=x), ((t := wide / 3) * t - t.max(0)).astype("f2"))
    assert_same(
        tilecli.evaluate("e4m3(x * 1e4) / 64", x=x, saturate=True)[abs(x) > 1] ** 2 == 49, abs(x[abs(x) > 1]) > 0
    )


def test_indices_are_exact_past_f32():
    x = np.broadcast_to(np.float32(1), 2**24 + 3)
    assert tilecli.evaluate("sum(x * (col == 16777217)) + sum(x * (2 * col > 33554434))", x=x) == 2


def test_matrix_functions_round_their_operands_and_results(rng):
    a, b = normal(rng, (6, 6), "bf16"), normal(rng, (6, 3), "bf16")
    product = tilecli.gemm(tilecli.div(a, 3), b)
    assert_same(tilecli.evaluate("f32((a / 3) @ b)", a=a, b=b), product.astype("f4"))
    got = tilecli.evaluate("1 + trsm(transpose(a), b, uplo=U, diag='unit', alpha=-1/4)", a=a, b=b, check=True)
    assert_same(got, tilecli.add(tilecli.trsm(a.T, b, uplo="upper", diag="unit", alpha=-0.25), 1))


@pytest.mark.parametrize(
    ("text", "marked", "words"),
    [
        ("x +", "", "invalid syntax"),
        ("a = x\nb = (a", "(", "expression:2:5: '(' was never closed"),
        ("é = 1; é + yy", "yy", "did you mean `y`"),
        ("x + q", "q", "give it as q=FILE"),
        ("asin(x)", "asin", "choose from"),
        ("exp(x - rowmax(x))", "rowmax", "did you mean `row_max`"),
        ("1 + (x * v) + 2", "x * v", "do not broadcast"),
        ("x * row + y * per_row(w)", "per_row(w)", "each of the 3 rows"),
        ("w * row", "row", "no rows"),
        ("2 * log(z)", "log(z)", "complex"),
        ("z > 0", "z > 0", "no order"),
        ("f32(z)", "f32(z)", "real(x)"),
        ("x ** 0.5", "x ** 0.5", "sqrt"),
        ("x ^ 2", "x ^ 2", "written **"),
        ("x & 2", "x & 2", "brackets"),
        ("x < y & y < x", "x < y & y < x", "more tightly"),
        ("max(x)", "max(x)", "amax(x)"),
        ("tril(x, 0.5)", "tril(x, 0.5)", "whole number"),
        ("x * 1e999", "1e999", "inf"),
        ("x @ x", "x @ x", "do not fit"),
        ("trmm(x, x, uplow=lower)", "uplow=lower", "did you mean `uplo`"),
        ("trmm(x, x, side=top)", "side=top", "not one of left"),
        ("2 * x.npy", "x.npy", "after the expression"),
        ("x[0] = 1", "x[0]", "only a name"),
        ("import os", "import os", "not part of expressions"),
        ("__import__('os').getcwd()", "__import__('os').getcwd()", "not part of expressions"),
        ("x + '\x1b[2J'", "'\\x1b[2J'", "not a number"),
        ("x + \udcff", "\\udcff", "not text"),
        ("x + " * 100 + "q" + " + x" * 100, "q", "expression:1:401"),
    ],
)
def test_an_error_points_at_its_place(text, marked, words):
    with pytest.raises(InputError) as caught:
        tilecli.evaluate(text, **ARRAYS)
    line, carets = caught.value.excerpt
    assert line[carets.index("^") : len(carets)] == marked
    assert words in f"{caught.value} {caught.value.hint}"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["x" + " " * 65_536], "64 KiB"),
        (["+" * 201 + "x"], "200 levels"),
        (["0+" + "-" * 20_000 + "x"], "levels"),
        (["(" * 300 + "x" + ")" * 300], "200 levels"),
        (["+".join("x" * 1001)], "2,000 nodes"),
        (["+".join("x" * 30_000)], "2,000 nodes"),
        (["x", *(f"a{n}=in1.npy" for n in range(64))], "64 arrays"),
        (["# nothing"], "empty"),
        (["x", "x=2"], "given twice"),
        (["x", "in1.npy"], "x=x.npy"),
        (["x", "lambda=2"], "another name"),
    ],
)
def test_limits_and_operands(cli, words, cause):
    assert cause in cli.refuses("eval", *words, f"x={cli.file(V)}")


WORDS = [*"xyvwz(),;=+-*/@~&|<.[]'#\\\n\té", "**", "==", "row", "col", "inf", "0", "2", "1e39", "1j", "9" * 400, "uplo"]
CALLS = [
    f"{name}({', '.join(['{}'] * count)})" for name in (*FUNCTIONS, *commands.MATRIX_OPERATIONS) for count in (1, 2, 3)
]
FORMS = [*CALLS, *(f"({{}} {op} {{}})" for op in ("+", "-", "*", "**", "@", "<", "==", "&")), "(-{})", "(~{})"]


def test_any_text_gives_a_plan_or_a_message():
    choose, command = random.Random(0).choice, commands.find("eval")

    def term(depth):
        leaves = [*ARRAYS, "x", "row", "col", "2", "-1", "0.5", "nan", "1j"]
        return choose(FORMS).format(*(term(depth - choose([1, 2])) for _ in range(3))) if depth > 0 else choose(leaves)

    planned = 0
    for _ in range(1000):
        for text in (term(2), " ".join(choose(WORDS) for _ in range(choose(range(1, 8))))):
            with contextlib.suppress(InputError):
                arrays = used_by(text, ARRAYS)
                make_request(command, command.bind([text, *map(Named, arrays, arrays.values())], {}), host.from_numpy)
                planned += 1
    assert planned > 100


def test_expressions_at_the_limits_run():
    assert_same(tilecli.evaluate("+".join("x" * 1000), x=V), V * 1000)
    assert_same(tilecli.evaluate("-" * 199 + "x", x=V), -V)
    arrays = {f"a{n}": V + n for n in range(64)}
    assert_same(tilecli.evaluate("+".join(arrays), **arrays), sum(arrays.values()))


def test_numbers_as_operands_and_in_place(cli):
    name = cli.file(V)
    cli.run("eval", "-x * k", f"x={name}", "k=-2", "--in-place")
    assert_same(tilecli.load(name), V * 2)


@pytest.mark.parametrize(
    "text", ["x * 2\n+ x", "y = x * 2\n- x", "y = x\ny *= 2\n  + x", "for _ in range(2):\n  y = x\n  + y\ny"]
)
def test_a_line_that_would_be_lost_is_refused(text):
    with pytest.raises(InputError, match="continues no other"):
        tilecli.evaluate(text, x=np.ones(2))


def test_a_last_line_may_start_with_a_sign():
    assert tilecli.evaluate("y = x * 2\n-y", x=np.ones(1)) == tilecli.evaluate("(x\n- 3 * x)", x=np.ones(1)) == -2
    assert tilecli.evaluate("x * 2; -x", x=np.ones(1)) == -1
    assert tilecli.evaluate("y = x * 2\n-x", x=np.ones(1), save=["y"]) == (-1, 2)


@pytest.mark.parametrize(("name", "hint"), [("row_argmax", "argmax(x, axis=-1,"), ("col_var", "var(x, axis=-2,")])
def test_a_statistic_of_rows_or_columns_is_pointed_to_its_axis(name, hint):
    with pytest.raises(InputError) as refusal:
        tilecli.evaluate(f"{name}(x)", x=np.ones((2, 2)))
    assert hint in refusal.value.hint


def test_an_error_shows_its_place_and_a_hint(cli):
    assert cli.refuses("eval", "e = exp(x - rowmax(x)); e / row_sum(e)", f"x={cli.file(np.ones(2))}") == (
        "error: expression:1:13: there is no function `rowmax`\n"
        "  e = exp(x - rowmax(x)); e / row_sum(e)\n"
        "              ^^^^^^\n"
        "hint: did you mean `row_max`?\n"
    )
