"""The reference's own arithmetic, against exact fractions and ml_dtypes."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import tilecli
from support import NARROW, TYPES, any_bits, assert_same, normal
from tilecli.reference import formats, fused, operators
from tilecli.reference.workspace import Workspace
from tilecli.runtime.executor import Executor
from tilecli_kernels import dtypes
from tilecli_kernels.operators import OPERATORS


def test_it_has_every_operator():
    assert operators.OPERATORS.keys() == OPERATORS.keys()


@pytest.mark.parametrize("name", NARROW)
def test_narrow_formats(rng, name):
    dtype = dtypes.BY_NAME[name]
    codes = np.arange(1 << dtype.part_bits).astype(f"u{dtype.size}")
    values = codes.view(TYPES[name]).astype("f4")
    assert_same(formats.quiet(formats.decoded(codes, dtype)), values)
    halfway = values[:-1] + np.diff(values) / 2
    given = np.concatenate([values, halfway, np.nextafter(halfway, 0), any_bits(rng, 10_000, "f32")])
    assert_same(formats.encoded(given, dtype).view(TYPES[name]), given.astype(TYPES[name]))


def nearest_f64(exact):
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def test_f64_fma_is_exact(rng):
    a, b, c = (tilecli.gen(4000, dtype="f64", dist="edge", seed=seed) for seed in range(3))
    # Results that cancel, and subnormal ones that lie next to a tie.
    c[:1000] = -(a * b)[:1000]
    a[1000:2000], b[1000:2000] = (1 + rng.integers(-2, 3, (2, 1000)) * 2.0**-30) * [[2.0**-600], [2.0**-475]]
    c[1000:2000] = rng.integers(-(2**52), 2**52, 1000) * 2.0**-1074
    finite = np.isfinite(a) & np.isfinite(b) & np.isfinite(c)
    triples = zip(*(map(Fraction, x[finite].tolist()) for x in (a, b, c)), strict=True)
    assert fused.fma(a, b, c)[finite].tolist() == [nearest_f64(x * y + z) for x, y, z in triples]


def test_one_rounding_to_a_narrow_type():
    odd = fused.fma_to_odd(*np.float32([[7], [37], [-(2.0**-100)]]))
    assert formats.rounded(odd, dtypes.BF16) == 258
    assert formats.rounded(np.array([-431.99999999999994]), dtypes.E4M3) == -416


@pytest.mark.parametrize("text", ["x + transpose(x)", "x - col_mean(x)", "block_sum(x, 3, 500) * x", "x @ x"])
def test_it_keeps_within_the_memory_allowed(cli, rng, text):
    words = ["eval", text, f"x={cli.file(normal(rng, (700, 700), 'f32'))}", "--memory", "4M", "-o", "out.npy"]
    cli.run(*words)
    cli.run("gemm", np.ones((9, 9), "f4"), np.ones((9, 9), "f4"), "--check")  # for the imports
    tracemalloc.start()
    check = cli.json(*words, "--check")["details"]["check"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20 and (check["elements"], check["unjudged"]) == (490_000, 0)


def test_a_matrix_check_reports_the_error_found(cli, rng):
    a = normal(rng, (60, 60), "f32")
    check = cli.json("gemm", a, a, "--check", "-o", "out.npy")["details"]["check"]
    wide = a.astype("f8")
    got, exact = tilecli.load("out.npy"), wide @ wide
    beyond = abs(got - exact) - abs(np.spacing(got)) / 2
    error = (beyond / (abs(exact) + np.sqrt(wide**2 @ wide**2))).max() / 2**-23
    assert check["error"] == pytest.approx(error, rel=1e-3) and check["limit"] == 16


def test_more_cores_do_not_cut_a_small_budget_into_smaller_boxes(needs, monkeypatch):
    def box(cores, memory):
        monkeypatch.setattr("tilecli.system.threads.core_count", lambda: cores)
        return Workspace(Executor(needs("cpu"), memory), for_matrices=True).elements(100)

    assert box(16, 4 << 20) == box(1, 4 << 20)
    assert box(16, 32 << 20) == box(1, 8 << 20)
