"""cholesky, solve and inverse: their accuracy on every route, and what they refuse."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilecli
from families import FAMILIES, family
from matrix_support import skip_on_pocl
from support import NARROW, TYPES, assert_same, normal
from tilecli.errors import InputError
from tilecli.matrix.engine import Engine
from tilecli_kernels import dtypes
from tilecli_kernels.gpu import dialects
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.portable import factoring

WIDE = ["f32", "f64", "c64", "c128"]


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def wide(a):
    return a.astype(np.complex128 if a.dtype.kind == "c" else np.float64)


def definite(rng, shape, name):
    half = wide(normal(rng, shape, name)) / (8 * np.sqrt(shape[-1]))
    return (half + adjoint(half) + 2 * np.eye(shape[-1])).astype(TYPES[name])


def smooth_factor(rng, order, jitter):
    """The factor of a Gaussian kernel on sorted times, whose inverse cancels heavily."""
    times = np.sort(rng.random(order))
    return np.linalg.cholesky(np.exp(-((times[:, None] - times) ** 2) / 0.001) + jitter * np.eye(order))


def assert_factors(got, a):
    low, diagonal = wide(got), got.diagonal(0, -1, -2)
    assert got.dtype == a.dtype
    assert not np.triu(got, 1).any()
    assert (diagonal.real > 0).all()
    assert not diagonal.imag.any()
    bound = max(16, 2 * np.sqrt(a.shape[-1])) * np.finfo(a.dtype).eps * (abs(low) @ adjoint(abs(low)))
    assert (abs(low @ adjoint(low) - a) <= bound + 1e-35).all()


def assert_inverts(got, a):
    """LAPACK's test, for each matrix."""
    order, a, x = a.shape[-1], wide(a), wide(got)
    residual, *norms = (abs(m).sum(-2).max(-1) for m in (np.eye(order) - a @ x, a, x))
    assert (residual < 30 * order * np.finfo(got.dtype).eps * norms[0] * norms[1]).all()


def assert_all_three(rng, shape, name, **options):
    a, b = definite(rng, shape, name), normal(rng, (*shape[:-1], 3), name)
    low = tilecli.cholesky(a, **options)
    assert_factors(low, a)
    unread = np.where(np.tri(shape[-1], k=-1, dtype=bool), np.nan, a).astype(a.dtype)
    assert_factors(adjoint(tilecli.cholesky(unread, uplo="upper", **options)), a)
    up = np.ascontiguousarray(adjoint(low))
    for matrix, factor, meant in [(a, False, a), (low, True, a), (up, True, a), (low, False, low), (up, False, up)]:
        x, inverse = (
            tilecli.solve(matrix, b, factor=factor, **options),
            tilecli.inverse(matrix, factor=factor, **options),
        )
        for got, want in [(x, np.linalg.solve(wide(meant), b)), (inverse, np.linalg.inv(wide(meant)))]:
            np.testing.assert_allclose(got, want, rtol=0, atol=100 * np.finfo(a.dtype).eps)
        assert np.array_equal(inverse, adjoint(inverse)) if meant is a else not inverse[meant == 0].any()


@pytest.mark.parametrize(
    ("shape", "name"), [((2, 19, 7, 7), "c64"), ((3, 33, 33), "f64"), ((321, 321), "f32")], ids=str
)
def test_every_form_of_a(backend, rng, shape, name):
    assert_all_three(rng, shape, name, backend=backend)


@settings(max_examples=10)
@given(st.sampled_from([(), (1,), (5,), (17,)]), st.integers(1, 140), st.sampled_from(WIDE))
def test_any_order_and_batch_on_the_cpu(batch, order, name):
    assert_all_three(np.random.default_rng(order), (*batch, order, order), name, backend="cpu")


@pytest.mark.parametrize("name", WIDE)
def test_the_edges_of_a_gpus_leaves(backend, rng, name):
    skip_on_pocl(backend)
    if backend == "cpu":
        pytest.skip("the CPU has a test of its own")
    for shape in [(999, n, n) for n in (1, 4, 5, 16, 17, 32, 64, 65)] + [(2, n, n) for n in (128, 129, 256, 257, 1100)]:
        assert_all_three(rng, shape, name, backend=backend)


@pytest.mark.parametrize("name", ["f32", "c128"])
def test_opencl_factors_narrow_panels_and_then_the_rest_at_once(needs, monkeypatch, rng, name):
    needs("opencl")
    skip_on_pocl("opencl")
    monkeypatch.setattr("tilecli_opencl.engine.LAST_PANEL", 1100)
    a = definite(rng, (2100, 2100), name)
    assert_factors(tilecli.cholesky(a, backend="opencl"), a)


@pytest.mark.parametrize(("name", "order"), [("f32", 211), ("c128", 97)])
def test_a_factor_in_chained_panels(chained, rng, name, order):
    a = definite(rng, (2, order, order), name)
    unread = np.where(np.tri(order, dtype=bool), a - np.eye(order), np.nan).astype(a.dtype)
    assert_factors(tilecli.cholesky(unread, uplo="lower", jitter=1, backend="opencl"), a)
    assert_factors(adjoint(tilecli.cholesky(a, uplo="upper", backend="opencl")), a)
    a[1, 83, 83] = -1
    with pytest.raises(InputError, match="pivot 83 of matrix 1"):
        tilecli.cholesky(a, backend="opencl")


@pytest.mark.parametrize("shape", [(3, 5, 5), (41, 41)], ids=str)
def test_an_engine_without_leaves_gets_every_routine(needs, monkeypatch, rng, shape):
    monkeypatch.setattr(type(needs("cpu")), "matrix_engine", lambda device: Engine(device))
    monkeypatch.setattr(Engine, "gram_leaf", 16)
    monkeypatch.setattr(Engine, "cholesky_panel", 16)
    assert_all_three(rng, shape, "c64", backend="cpu")


@pytest.mark.parametrize(
    ("shape", "name"), [((150, 150), "c128"), ((2, 131, 131), "f32"), ((7, 90, 6, 6), "f64")], ids=str
)
def test_in_little_memory(rng, shape, name):
    assert_all_three(rng, shape, name, backend="cpu", memory="256K")


@pytest.mark.parametrize("kind", FAMILIES)
def test_matrices_as_applications_make_them(backend, kind):
    low = family(kind, np, 321, "f4")[0]
    a = (wide(low) @ wide(low).T).astype("f4")
    assert_factors(tilecli.cholesky(a, backend=backend), a)
    assert_inverts(tilecli.inverse(low, backend=backend), low)
    assert_inverts(tilecli.inverse(low, factor=True, backend=backend), wide(low) @ wide(low).T)


@pytest.mark.parametrize(("order", "memory"), [(128, None), (512, None), (256, "1M")])
def test_inverses_that_cancel_pass_lapacks_test(backend, rng, order, memory):
    low, options = smooth_factor(rng, order, 1e-12), {"backend": backend, "memory": memory}
    for triangle in (low, low.T.copy()):
        assert_inverts(tilecli.inverse(triangle, **options), triangle)
        assert_inverts(tilecli.inverse(triangle, factor=True, **options), low @ low.T)


def test_many_small_updates_are_not_lost(backend):
    a = (np.eye(256) + 2.4e-4).astype("f4")
    assert_factors(tilecli.cholesky(a, backend=backend), a)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("memory", [None, "64K"])
def test_a_narrow_type_is_factored_in_f32_and_rounded_once(rng, name, memory):
    a, options = definite(rng, (90, 90), name), {"backend": "cpu", "memory": memory}
    for function in (tilecli.cholesky, tilecli.inverse):
        assert_same(function(a, dtype=name, **options), function(a.astype("f4"), **options).astype(a.dtype))


def test_a_batch_shares_one_matrix_and_b_may_be_a_complex_vector(rng):
    a, b = definite(rng, (20, 20), "f64"), normal(rng, (4, 20, 2), "c128")
    np.testing.assert_allclose(tilecli.solve(a, b), np.linalg.solve(a, b))
    np.testing.assert_allclose(tilecli.solve(np.stack([a, 2 * a]), b[0, :, 0])[1], np.linalg.solve(2 * a, b[0, :, 0]))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)], ids=str)
def test_empty_operands_give_empty_results(shape):
    a = np.zeros(shape)
    assert tilecli.cholesky(a).shape == tilecli.inverse(a).shape == tilecli.solve(a, a, factor=True).shape == shape


def test_an_expression_computes_its_jitter():
    zeros = np.zeros((3, 3))
    for j in (4, 9, 16, 25, 2.25):
        assert tilecli.evaluate("cholesky(z, jitter=j)", z=zeros, j=j)[2, 2] ** 2 == j
        assert tilecli.evaluate("cholesky(z, jitter=4 * j)", z=zeros, j=j)[2, 2] ** 2 == 4 * j
    with pytest.raises(InputError, match="`1j` is not a real number"):
        tilecli.evaluate("cholesky(z, jitter=j)", z=zeros, j=1j)


def test_a_repeated_call_takes_its_own_jitter_and_finds_its_own_bad_pivot(backend):
    for jitter in (4, 9, 16, 25):
        assert tilecli.cholesky(np.zeros((7, 7), "c8"), jitter=jitter, backend=backend)[6, 6] ** 2 == jitter
    with pytest.raises(InputError, match="pivot 0"):
        tilecli.cholesky(-30 * np.eye(7, dtype="c8"), jitter=25, backend=backend)


@pytest.mark.parametrize("memory", [None, "256K"])
@pytest.mark.parametrize("bad", [-1, 0, np.nan])
def test_the_first_bad_pivot_is_named(cli, backend, rng, bad, memory):
    a, options = definite(rng, (2, 321, 321), "f32"), ["--backend", backend, *(["--memory", memory] if memory else [])]
    a[1, 217, 217] = a[1, 300, 300] = bad
    message = cli.refuses("cholesky", a, *options)
    assert "pivot 217 of matrix 1 (A[1, 217, 217])" in message
    assert ("NaN" if np.isnan(bad) else "use --jitter") in message


def test_the_first_bad_matrix_of_a_streamed_batch_is_named(cli, rng):
    a = definite(rng, (5, 900, 6, 6), "f64")
    a[3, 700, 4, 4] = a[3, 701, 0, 0] = a[4, 0, 0, 0] = -1
    for words in (["cholesky", a], ["inverse", a], ["solve", a, a]):
        assert "pivot 4 of matrix (3, 700)" in cli.refuses(*words, "--memory", "256K", "--backend", "cpu")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["cholesky", np.array([[4.0, 1], [2, 4]])], "--uplo"),
        (["cholesky", np.array([[4 + 3j]])], "diagonal is not real"),
        (["cholesky", np.eye(2), "--jitter", "inf"], "finite"),
        (["cholesky", np.ones((2, 3))], "square"),
        (["solve", np.array([[4.0, 1], [2, 4]]), np.ones(2)], "neither triangular nor symmetric"),
        (["solve", np.array([[4 + 1j, 1], [1, 4]]), np.ones(2)], "nor Hermitian"),
        (["solve", np.ones((2, 2)), np.ones(2)], "cholesky --jitter"),
        (["solve", np.eye(3), np.ones((5, 3))], "B[..., None]"),
        (["solve", np.diag([1.0, 0]), np.ones((2, 0))], "zero at index 1"),
        (["inverse", np.ones((2, 2)), "--factor"], "leave --factor out"),
        (["inverse", np.diag([1.0] * 50 + [0]), "--factor"], "zero at index 50"),
        (["inverse", np.diag([1.0] * 200 + [0]), "--memory", "64K"], "zero at index 200"),
        (["inverse", np.diag([1e-9, 1]), "--dtype", "f16"], "overflows f16"),
        (["inverse", np.diag([1e-9] * 200), "--dtype", "f16", "--memory", "64K"], "overflow f16"),
    ],
)
def test_what_is_refused(cli, words, said):
    assert said in cli.refuses(*words, "--backend", "cpu")


def test_saturating_clamps_only_the_result():
    got = tilecli.inverse(np.diag([1e-4, 1.0]), factor=True, dtype="f16", saturate=True)
    assert_same(got, np.diag([65504, 1]).astype("f2"))


def test_in_place_keeps_the_file_if_it_fails(cli, rng):
    a = definite(rng, (70, 70), "f64")
    name = cli.file(a)
    cli.run("cholesky", name, "--in-place", "--jitter", -2, code=2)
    assert_same(tilecli.load(name), a)
    cli.run("cholesky", name, "--in-place")
    assert_factors(tilecli.load(name), a)


@pytest.mark.parametrize("name", ["cholesky", "inverse"])
@pytest.mark.parametrize(("working", "order"), [(dtypes.F32, 256), (dtypes.F64, 5), (dtypes.C128, 64)], ids=str)
def test_the_portable_leaves_compile_for_cuda(nvrtc, name, working, order):
    dialect = replace(dialects.with_ptx(dialects.CUDA, 75), clusters=False)
    source = factoring.source(dialect, name, working, factoring.cyclic_layout(working, order, 1024), Port(working))
    assert nvrtc(source.text, "75").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "words", [["cholesky", "--shape", "9x6x6"], ["solve", "--shape", "40x3", "--options=--factor"]]
)
def test_bench_makes_operands_that_can_be_factored(cli, words):
    (record,) = cli.json("bench", *words, "--backend", "cpu")["jobs"]
    assert record["status"] == "ok"


def test_a_factor_that_cancels_passes_its_check(cli, rng):
    low = smooth_factor(rng, 200, 1e-10)
    a, b = low @ low.T, normal(rng, (200, 2), "f64")
    for words in (
        ["cholesky", a],
        ["solve", a, b],
        ["solve", low.T, b, "--factor"],
        ["inverse", a],
        ["inverse", low.T],
    ):
        assert cli.json(*words, "--check", "--backend", "cpu")["status"] == "ok"
