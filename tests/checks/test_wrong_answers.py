"""Checking can fail: planted faults are caught, and each allowance is no wider than it is said to be."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tilecli
from expression_support import used_by
from support import TYPES, normal
from tilecli.compiler.plan import Plan
from tilecli.declaration.commands import FACTORING_OPERATIONS, MATRIX_OPERATIONS, OPERATIONS
from tilecli.errors import CheckError
from tilecli.host import as_numpy
from tilecli_cpu.device import CpuDevice
from tilecli_kernels import ir


def rewritten(kernel, change):
    new = {}
    for value in ir.in_order(kernel.roots):
        new[value] = change(ir.node(value.op, value.type, tuple(map(new.get, value.args)), value.attribute))
    return kernel._replace(results=tuple(tuple(map(new.get, result)) for result in kernel.results))


class UnfusedFma(CpuDevice):
    def run(self, kernel, views, scalars=()):
        unfused = rewritten(kernel, lambda x: x.args[0] * x.args[1] + x.args[2] if x.op == "fma" else x)
        super().run(unfused, views, scalars)


class FlushedSubnormals(CpuDevice):
    def run(self, kernel, views, scalars=()):
        def flush(x):
            return ir.select(abs(x) < 2.0**-126, x * 0.0, x) if x.op == "mul" and x.type == ir.F32 else x

        super().run(rewritten(kernel, flush), views, scalars)


class SkippedTail(CpuDevice):
    def run(self, kernel, views, scalars=()):
        super().run(kernel, [view[(slice(view.shape[-1] // 16 * 16),)] for view in views], scalars)


class WrongTriangle(CpuDevice):
    def matrix_engine(self):
        engine = super().matrix_engine()
        take = engine.take_product
        engine.take_product = lambda product: take(product._replace(a=product.a._replace(lower=not product.a.lower)))
        return engine


@cache
def operands():
    a, b = (normal(np.random.default_rng(seed), (70, 70), "f32") for seed in range(2))
    return {"a": a, "b": b, "c": -(a * b)}


FAULTS = {
    UnfusedFma: ["fma", "a", "b", "c"],
    FlushedSubnormals: ["mul", "a", "1e-38"],
    SkippedTail: ["add", "a", "b"],
    WrongTriangle: ["trmm", "a", "b", "--uplo", "lower"],
}


@pytest.mark.parametrize("device", FAULTS)
def test_check_catches_a_planted_fault_and_keeps_the_destination(cli, plug_in, device):
    plug_in(faulty=device)
    words = [*(operands().get(word, word) for word in FAULTS[device]), "-o", "out.npy", "--check"]
    assert cli.json(*words, "--backend", "cpu")["details"]["check"]["unjudged"] == 0
    right = Path("out.npy").read_bytes()
    record = cli.json(*words, "--backend", "faulty", code=1)
    assert record["status"] == "failed" and "; the worst, at [" in record["message"]
    assert Path("out.npy").read_bytes() == right


@pytest.mark.parametrize("device", FAULTS)
def test_smoke_catches_a_planted_fault(cli, plug_in, device):
    plug_in(faulty=device)
    jobs = cli.json("smoke", FAULTS[device][0], "--types", "f32", code=1)["jobs"]
    assert {job["backend"]: job["status"] for job in jobs} == {"cpu": "ok", "faulty": "failed"}


def wrong_last_element(least):
    class WrongLastElement(CpuDevice):
        def run(self, kernel, views, scalars=()):
            super().run(kernel, views, scalars)
            outputs = zip(kernel.outputs, views[len(kernel.inputs) :], strict=True)
            for view in (view for port, view in outputs if port.role == "memory" and view.size > least):
                as_numpy(view[tuple(slice(n - 1, n) for n in view.shape)])[...] = 0

    return WrongLastElement


class WrongLargeMatrices(CpuDevice):
    def matrix_engine(self):
        engine = super().matrix_engine()

        def skewed(take, least=256):
            return lambda work: take(work._replace(alpha=work.alpha * 1.25) if work.views[2].size >= least**2 else work)

        engine.take_product, engine.take_solve = skewed(engine.take_product), skewed(engine.take_solve)
        return engine


class SequentialSums(CpuDevice):
    """Its sums are right, except that their terms are added one by one."""

    def run(self, kernel, views, scalars=()):
        super().run(kernel, views, scalars)
        if any(value.op == "fold" and value.attribute[0] == "sum" for value in ir.in_order(kernel.roots)):
            terms, total = as_numpy(views[0]), as_numpy(views[len(kernel.inputs)])
            total[...] = np.cumsum(terms.astype(total.dtype), axis=-1)[..., -1:]


@pytest.mark.parametrize(
    ("device", "operations", "types"),
    [
        (wrong_last_element(1 << 16), [name for name in OPERATIONS if name not in MATRIX_OPERATIONS], "e4m3,f64"),
        (wrong_last_element(1 << 20), ["mul", "cast", "transpose"], "f32"),
        (wrong_last_element(1 << 24), ["add"], "f32"),
        (WrongLargeMatrices, [name for name in MATRIX_OPERATIONS if name not in FACTORING_OPERATIONS], "bf16"),
        (WrongLargeMatrices, ["gemm"], "f64,c64"),
        (SequentialSums, ["reduce"], "f32,f64"),
    ],
)
def test_smoke_catches_a_fault_that_needs_a_large_case(cli, plug_in, device, operations, types):
    plug_in(faulty=device)
    jobs = cli.json("smoke", *operations, "--types", types, "--backend", "faulty", code=1)["jobs"]
    assert [job["name"] for job in jobs if job["status"] != "failed"] == []
    assert all(max(job["shape"]) > 500 for job in jobs if job["op"] != "reduce")


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(change)` applies a change to the last element of every result, before it is checked."""
    run = Plan.run

    def spoil(change):
        def spoiled(plan, executor, arrays, result, *rest):
            run(plan, executor, arrays, result, *rest)
            last = as_numpy(result).reshape(-1)[-1:]
            last[...] = change(last)

        monkeypatch.setattr(Plan, "run", spoiled)

    return spoil


def ulps_up(count):
    def change(x):
        part = x.view(x.real.dtype)[:1]
        part.view(f"u{part.itemsize}")[...] += count
        return x

    return change


@pytest.mark.parametrize(
    ("text", "name", "ulps"),
    [
        *((text, name, 1) for text in ("x * y + 1", "fma(x, y, x)") for name in ("e4m3", "bf16", "f64", "c64")),
        ("x - row_max(y)", "f32", 1),
        ("exp(x)", "f32", 5),
        ("log(x)", "f64", 5),
        ("tanh(x)", "bf16", 1),
        ("x / y", "c128", 40),
        ("col_sum(x)", "f32", 50),
        ("sum(x)", "f64", 70),
        ("row_prod(x)", "f32", 100),
        ("block_mean(x, 8, 16)", "f64", 60),
        ("e = exp(x - row_max(x)); e / row_sum(e)", "f32", 70),
        ("x @ y", "f32", 130),
        ("x @ y", "c128", 500),
        ("(x @ y) @ x + 1", "bf16", 1),
        ("trsm(x / 64, y, uplo='u', diag='unit')", "f64", 250),
        ("syrk(x)", "bf16", 2),
    ],
)
def test_allowances_are_tight(spoil, rng, text, name, ulps):
    x, y = (rng.uniform(1, 1.5, (40, 40)).astype(TYPES[name]) for _ in range(2))
    tilecli.evaluate(text, **used_by(text, {"x": x, "y": y}), check=True)
    spoil(ulps_up(ulps))
    with pytest.raises(CheckError, match=r"1 of [\d,]+ elements? of the result is wrong"):
        tilecli.evaluate(text, **used_by(text, {"x": x, "y": y}), check=True)


def test_the_worst_element_is_named_with_its_bits(spoil):
    spoil(ulps_up(3))
    said = r"the worst, at \[1, 2\], is 2.0000007 \(0x40000003\), and should be 2.0 \(0x40000000\): 3 ULP away"
    with pytest.raises(CheckError, match=said):
        tilecli.add(np.ones((2, 3), "f4"), 1, check=True)


def test_a_wrong_condition_is_named(spoil):
    spoil(np.logical_not)
    with pytest.raises(CheckError, match=r"at \[2\], is False \(0x00\), and should be True"):
        tilecli.evaluate("exp(x) > 2", x=np.ones(3), check=True)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_the_signs_of_zero_and_nan_count(spoil, value):
    spoil(np.negative)
    with pytest.raises(CheckError):
        tilecli.mul(np.float32([value]), 1, check=True)


@pytest.mark.parametrize(("planted", "answer"), [(np.nan, 1), (np.inf, np.nan), (np.inf, -np.inf), (1, np.nan)])
def test_what_is_not_finite_must_reach_exactly_what_depends_on_it(spoil, planted, answer):
    b = np.ones((20, 20), "f4")
    b[3, -1] = planted
    tilecli.trmm(np.tri(20, dtype="f4"), b, check=True)
    spoil(lambda _: answer)
    with pytest.raises(CheckError, match=r"at \[19, 19\]"):
        tilecli.trmm(np.tri(20, dtype="f4"), b, check=True)


def test_a_full_rank_update_must_be_exactly_symmetric(monkeypatch, rng):
    run = Plan.run

    def lopsided(plan, executor, arrays, result, *rest):
        run(plan, executor, arrays, result, *rest)
        as_numpy(result).view("u4")[2, 7] += 1

    monkeypatch.setattr(Plan, "run", lopsided)
    with pytest.raises(CheckError, match=r"at \[2, 7\]"):
        tilecli.syrk(normal(rng, (9, 30), "f32"), check=True)


@pytest.mark.parametrize("operation", ["gemm", "trmm", "symm"])
@pytest.mark.parametrize(
    ("name", "large"), [("f32", 1e25), ("bf16", 1e25), ("c64", 1e25), ("f64", 1e200), ("c128", 1e200)]
)
@pytest.mark.parametrize("planted", [np.inf, np.nan])
def test_a_product_must_be_finite_if_its_exact_value_is(spoil, operation, name, large, planted):
    a, b = np.eye(20), np.ones((20, 20))
    a[-1, -1] = b[-1, -1] = large
    operands = a.astype(TYPES[name]), b.astype(TYPES[name])
    spoil(lambda _: planted)
    with pytest.raises(CheckError, match=r"1 of 400 .* at \[19, 19\], is (inf|nan)") as failure:
        getattr(tilecli, operation)(*operands, alpha=1 / large, check=True, backend="cpu")
    assert "overflowed" in failure.value.hint


def test_terms_that_overflow_and_cancel_must_not_give_an_infinity(spoil):
    a, b = np.float32([[1, 1], [1e30, -1e30]]), np.float32([[1, 1e30], [1, 1e30]])
    spoil(lambda _: np.inf)
    with pytest.raises(CheckError, match=r"at \[1, 1\], is inf"):
        tilecli.gemm(a, b, check=True, backend="cpu")


@pytest.mark.parametrize(("name", "large"), [("f32", 1e25), ("f64", 1e200)])
def test_a_true_overflow_is_judged_and_right(cli, name, large):
    a = np.full((9, 9), large, TYPES[name])
    assert cli.json("gemm", a, a, "--check")["details"]["check"]["unjudged"] == 0


def test_a_check_that_judges_no_element_fails(cli):
    x = np.float32([1, -1, 1e-9])
    assert "no element of the result could be judged" in cli.refuses(
        "eval", "1 / sum(x)", f"x={cli.file(x)}", "--check", code=1
    )
    some = cli.file(np.stack([x, abs(x)]))
    assert cli.json("eval", "1 / row_sum(x)", f"x={some}", "--check")["details"]["check"]["unjudged"] == 1


def test_an_undecided_condition_is_not_judged(cli):
    x = cli.file(np.float32([[1, -1, 1e-9], [1, 1, 1]]))
    assert cli.json("eval", "row_sum(x) > 0", f"x={x}", "--check")["details"]["check"]["unjudged"] == 1
