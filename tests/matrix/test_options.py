"""Every option of every routine in every type, on each backend."""

import itertools

import numpy as np
import pytest

import tilecli
from matrix_support import (
    assert_close,
    check_gemm,
    check_rank_update,
    check_symm,
    check_trmm,
    check_trsm,
    skip_on_pocl,
    triangular,
    wide,
)
from support import TYPES, assert_same, normal

SIDES, UPLOS = ("left", "right"), ("lower", "upper")


@pytest.fixture(params=sorted(TYPES, key="f32".__ne__))  # PoCL gets only the first
def name(request, backend):
    if request.param != "f32":
        skip_on_pocl(backend)
    return request.param


@pytest.fixture
def crossed(backend, name):
    """Every combination on CUDA. Elsewhere each type gets a different fifth, which has every value of each option."""

    def combinations(*options):
        every = list(itertools.product(*options))
        chosen = every if backend == "cuda" or len(every) < 20 else every[list(TYPES).index(name) % 5 :: 5]
        assert [set(values) for values in zip(*chosen, strict=True)] == list(map(set, options))
        return chosen

    return combinations


def test_triangular(rng, backend, name, crossed):
    for side, uplo, trans, diag in crossed(SIDES, UPLOS, "ntc", ("non-unit", "unit", "zero")):
        check_trmm(rng, name, 67, 35, side, uplo, trans, diag, backend=backend)
        if diag != "zero":
            check_trsm(rng, name, 67, 35, side, uplo, trans, diag, backend=backend)


def test_symmetric(rng, backend, name, crossed):
    for options in crossed((False, True), SIDES, (*UPLOS, None)):
        check_symm(rng, name, 67, 35, *options, backend=backend)


def test_rank_updates(rng, backend, name, crossed):
    for options in crossed((False, True), (False, True), (*UPLOS, None), "nt", (None, 0, 1.5)):
        check_rank_update(rng, name, 67, 35, *options, backend=backend)


def test_general(rng, backend, name, crossed):
    for options in crossed("ntc", "ntc"):
        check_gemm(rng, name, 67, 35, 41, *options, backend=backend)


@pytest.mark.parametrize("order", [5, 1, 4, 17])
def test_batches_of_small_matrices(rng, backend, order):
    for uplo, diag in (("lower", "non-unit"), ("upper", "unit")):
        check_trmm(rng, "f32", order, 3, "left", uplo, "n", diag, batch=(2, 5), backend=backend)
        check_trsm(rng, "f32", order, 3, "left", uplo, "n", diag, batch=(2, 5), backend=backend)
    check_trmm(rng, "f32", order, 3, diag="zero", batch=(7,), backend=backend)
    check_gemm(rng, "f32", order, 3, order, batch=(7,), backend=backend)


def test_long_batches_on_the_cpu(rng):
    check_trmm(rng, "c64", 9, 5, "right", "upper", "c", "unit", batch=(70,), backend="cpu")
    check_rank_update(rng, "c64", 9, 5, True, batch=(70,), backend="cpu")
    a, b = np.tri(9, dtype="c8") * np.ones((70, 1, 1), "c8"), np.ones((70, 9, 5), "c8")
    b[3, -1, 0] = np.nan
    assert np.argwhere(np.isnan(tilecli.trmm(a, b, uplo="lower", backend="cpu"))).tolist() == [[3, 8, 0]]


def test_the_recursion_past_each_threshold(rng):
    check_rank_update(rng, "c64", 1100, 20, True, True, "upper", "t", 1.5, backend="cpu")
    check_rank_update(rng, "f32", 1100, 20, False, False, None, "n", 1.5, backend="cpu")
    check_rank_update(rng, "c64", 1100, 20, True, backend="cpu")
    check_rank_update(rng, "f32", 1100, 20, uplo="lower", backend="cpu")


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((), (3,)), ((3,), ()), ((2, 1), (1, 3)), ((2, 3), (3,)), ((2, 1, 3), (2, 4, 3))]
)
def test_batches_broadcast(rng, backend, a_batch, b_batch):
    stored, a = triangular(rng, (*a_batch, 12, 12), "f32")
    for side, shape in (("left", (12, 5)), ("left", (12, 1)), ("right", (5, 12))):
        b = normal(rng, (*b_batch, *shape), "f32")
        first, second = (a, wide(b)) if side == "left" else (wide(b), a)
        got = tilecli.trmm(stored, b, side=side, uplo="lower", backend=backend)
        assert_close(got, first @ second, abs(first) @ abs(second), 12, "f32")
        got = tilecli.gemm(first.astype("f4"), second.astype("f4"), backend=backend)
        assert_close(got, first @ second, abs(first) @ abs(second), 12, "f32")
        x = wide(tilecli.trsm(stored, b, side=side, uplo="lower", backend=backend))
        first, second = (a, x) if side == "left" else (x, a)
        assert_close(first @ second, np.broadcast_to(wide(b), x.shape), abs(first) @ abs(second), 12, "f32")


def test_vectors(backend):
    skip_on_pocl(backend)
    a, v = np.float32([[1, 0], [2, 4]]), np.float32([1, 6])
    call = {"backend": backend}
    assert_same(tilecli.trmm(a, v, **call), a @ v)
    assert_same(tilecli.trmm(a, v, side="right", **call), v @ a)
    assert_same(tilecli.trsm(np.stack([a, 2 * a]), v, **call), np.float32([[1, 1], [0.5, 0.5]]))
    assert_same(tilecli.symm(a, v, v, uplo="lower", **call), np.float32([14, 32]))
    assert_same(tilecli.gemm(v, a, **call), v @ a)
    assert_same(tilecli.gemm(a, v, trans_a="t", trans_b="t", **call), a.T @ v)
    assert_same(tilecli.gemm(v, v, **call), np.array(37, "f4"))
    assert_same(tilecli.syrk(v, **call), np.outer(v, v))
    assert_same(tilecli.gemm(a, a, v, **call), a @ a + v)
    assert_same(tilecli.gemm(a, a, 2, beta=3, **call), a @ a + 6)


def test_empty_extents(backend):
    skip_on_pocl(backend)
    call = {"backend": backend}
    assert tilecli.trmm(np.eye(3), np.ones((3, 0)), **call).shape == (3, 0)
    assert tilecli.trsm(np.ones((0, 0)), np.ones((0, 2)), **call).shape == (0, 2)
    assert tilecli.symm(np.ones((0, 3, 3)), np.ones((3, 2)), **call).shape == (0, 3, 2)
    assert_same(tilecli.gemm(np.ones((2, 0)), np.ones((0, 3)), **call), np.zeros((2, 3)))
    assert_same(tilecli.syrk(np.ones((2, 0)), np.ones((2, 2)), beta=3, uplo="L", **call), np.array([[3.0, 1], [3, 3]]))


def test_operands_as_they_lie(rng):
    stored, a = triangular(rng, (2, 40, 40), "c64")
    b = normal(rng, (2, 40, 30), "c64")
    layouts = [
        np.asfortranarray,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.repeat(2, -1)[..., ::2],
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    ]
    for first, second in zip(layouts * 2, layouts + layouts[1:] + layouts[:1], strict=True):
        got = tilecli.trmm(first(stored), second(b), uplo="lower", trans="c", backend="cpu")
        adjoint = a.conj().swapaxes(1, 2)
        assert_close(got, adjoint @ wide(b), abs(adjoint) @ abs(wide(b)), 40, "c64")
        got = tilecli.hemm(first(stored), second(b), uplo="lower", backend="cpu")
        full = a + adjoint - a.real * np.eye(40)
        assert_close(got, full @ wide(b), abs(full) @ abs(wide(b)), 40, "c64")
        assert_close(tilecli.herk(first(b), backend="cpu"), b @ b.conj().mT, abs(b) @ abs(b).mT, 30, "c64")


@pytest.mark.parametrize(
    ("a", "b", "options", "result"),
    [
        ("e4m3", "e5m2", {}, "f32"),
        ("e4m3", "bf16", {}, "bf16"),
        ("f16", "bf16", {}, "f32"),
        ("f32", "c64", {}, "c64"),
        ("f64", "c64", {}, "c128"),
        ("f32", "f32", {"alpha": 1 + 0j}, "c64"),
        ("f32", "f32", {"dtype": "e4m3"}, "e4m3"),
        ("bf16", "bf16", {"dtype": "c128"}, "c128"),
        ("int8", "f16", {}, "f16"),
        ("bool", "int64", {}, "f64"),
    ],
)
def test_the_type_of_a_result(a, b, options, result):
    lower, ones = np.tri(12).astype(TYPES.get(a, a)), np.ones((12, 9), TYPES.get(b, b))
    assert_same(tilecli.trmm(lower, ones, **options), (np.tri(12) @ np.ones((12, 9))).astype(TYPES[result]))


def test_a_wide_result_is_summed_in_f64():
    a = np.float32([[1, 2.0**-40]])
    assert tilecli.gemm(a, np.ones(2, "f4"), dtype="f64") == 1 + 2.0**-40
