"""What is fused, and that fusing changes no result."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilecli
from expression_support import used_by
from support import REALS, assert_same, normal
from tilecli import host
from tilecli.backend import registry
from tilecli.compiler.plan import make_plan
from tilecli.declaration import commands
from tilecli.declaration.parameter_types import Named
from tilecli.jobs.requests import make_request
from tilecli.runtime.executor import Executor

SOFTMAX = "e = exp(x - row_max(x)); e / row_sum(e)"
# Sums are left out, or are of whole numbers: only their order may differ between kernels.
UNARY = [
    *(f"{name}({{}})" for name in ("-", "abs", "sqrt", "relu", "exp", "log2", "tanh", "f16", "e4m3", "f64")),
    *(f"{name}({{}})" for name in ("transpose", "triu")),
    *(f"({{0}} - {name}({{0}}))" for name in ("row_max", "row_min", "col_absmax", "amin")),
    "({0} / row_sum({0} > 0))",
    "({0} / block_absmax({0}, 4, 5))",
    "({} * per_row(v))",
    "({} + 0.3 * col)",
    "({})**3",
]
BINARY = [*(f"({{}} {op} {{}})" for op in "+-*/"), "min({}, {})", "where({0} < {1}, {1}, 2)", "fma({0}, {1}, {0})"]


def expressions(leaves):
    def grow(inner):
        unary = st.builds(str.format, st.sampled_from(UNARY), inner)
        return unary | st.builds(str.format, st.sampled_from(BINARY), inner, inner)

    def statements(first, second):
        return f"t = {first}; {second}" if re.search(r"\bt\b", second) else second

    terms = st.recursive(st.sampled_from("xy"), grow, max_leaves=leaves)
    return st.builds(statements, terms, grow(st.recursive(st.sampled_from("txy"), grow, max_leaves=leaves)))


def operands(types):
    rng = np.random.default_rng(0)
    arrays = {"x": normal(rng, (2, 19, 19), types[0]), "y": normal(rng, (19, 19), types[1])}
    arrays["x"][0, 0, :3] = [np.nan, -0.0, np.inf]
    return arrays | {"v": normal(rng, 19, types[0])}


def request_for(text, arrays):
    command, arrays = commands.find("eval"), used_by(text, arrays)
    return make_request(command, command.bind([text, *map(Named, arrays, arrays.values())], {}), host.from_numpy)


def unfused(text, arrays):
    root, views, *_ = request_for(text, arrays)
    result = np.empty(root.shape, host.numpy_dtype(root.dtype))
    plan = make_plan(root, [view.port for view in views], fuse=False)
    plan.run(Executor(registry.choose("cpu").device), views, host.from_numpy(result))
    return result


TWO_TYPES = st.tuples(st.sampled_from(REALS), st.sampled_from(REALS))


@settings(max_examples=50)
@given(expressions(3), TWO_TYPES)
def test_fused_equals_unfused(text, types):
    arrays = used_by(text, operands(types))
    assert_same(tilecli.evaluate(text, **arrays, backend="cpu"), unfused(text, arrays))


@settings(max_examples=8)
@given(expressions(3), TWO_TYPES)
def test_each_backend_gives_the_same_bytes(backend, text, types):
    arrays = used_by(text, operands(types))
    assert_same(tilecli.evaluate(text, **arrays, backend=backend), tilecli.evaluate(text, **arrays, backend="cpu"))


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("tril(exp(x) * per_row(v) + transpose(y))", ["MapStep"]),
        (SOFTMAX, ["RowStep"]),
        ("m = row_max(x); m + log(row_mean(exp(x - m)))", ["RowStep"]),
        ("sum(x * y)", ["ReduceStep"]),
        ("(x - amin(x)) / (amax(x) - amin(x))", ["ReduceStep", "MapStep"]),
        ("x - row_max(y)", ["ReduceStep", "MapStep"]),
        ("x / block_absmax(x, 4, 4)", ["ReduceStep", "BlockStep"]),
        ("(x + 1) @ y + (x + 1) @ y", ["MapStep", "RoutineStep", "MapStep"]),
    ],
)
def test_plans(text, steps):
    assert [type(step).__name__ for step in request_for(text, operands(["f32"] * 2)).plan.steps] == steps


def test_without_fusion_each_node_is_a_step():
    root, views, *_ = request_for(SOFTMAX, operands(["f32"] * 2))
    assert len(make_plan(root, [view.port for view in views], fuse=False).steps) == 6


def test_a_long_iteration_is_planned_in_linear_size(rng):
    text = "x = x / row_sum(x); x = x / col_sum(x); " * 100
    arrays = {"x": abs(normal(rng, (6, 6), "f32"))}
    assert max(len(step.reads) for step in request_for(text, arrays).plan.steps) < 12
    np.testing.assert_allclose(tilecli.evaluate(text, **arrays).sum(1), 1, rtol=1e-5)


def test_an_empty_axis_of_blocks_launches_nothing(cli):
    record = cli.json("eval", "block_max(x, 2, 1)", f"x={cli.file(np.ones((0, 9)))}", "--explain")
    assert (record["shape"], [step["sources"] for step in record["details"]["plan"]]) == ([0, 9], [[], []])


def test_a_repeated_call_plans_nothing(monkeypatch, rng):
    x = normal(rng, (4, 8), "f32")
    first = tilecli.evaluate(SOFTMAX, x=x)
    monkeypatch.setattr("tilecli.jobs.requests.make_plan", None)
    assert_same(tilecli.evaluate(SOFTMAX, x=x.copy()), first)


def test_explain_shows_the_plan_and_the_source(cli, backend):
    words = ["eval", "exp(x - row_max(x)) / row_sum(exp(x - row_max(x)))", f"x={cli.file(np.ones((9, 1000), 'f4'))}"]
    (step,) = cli.json(*words, "--explain", "--backend", backend)["details"]["plan"]
    assert (step["reads"], step["writes"]) == (["in1.npy"], ["result f32 (9, 1000)"])
    assert sum("exp(" in line for line in step["computes"]) == 1
    printed = cli.run(*words, "--explain", "--backend", backend).out
    assert "Step 1: map with row reductions" in printed
    assert ("define void @kernel" if backend == "cpu" else "void rows(") in printed


def test_rows_across_the_storage_order_are_reduced_apart(cli, rng):
    x = normal(rng, (600, 600), "f32")
    np.save("f.npy", np.asfortranarray(x))
    record = cli.json("eval", "x - row_max(x)", "x=f.npy", "--explain", "-o", "out.npy")
    assert [step["kind"] for step in record["details"]["plan"]] == ["reduction", "map"]
    assert_same(tilecli.load("out.npy"), x - x.max(1, keepdims=True))
