"""f32 and c64 products through 16-bit slices: their accuracy, and each way to do results again. These need Hopper."""

import numpy as np
import pytest

import tilecli
from matrix_support import assert_close, flipped, on_the_device, wide
from support import TYPES, assert_same, normal

CUDA = {"backend": "cuda"}
BOTH = pytest.mark.parametrize("name", ["f32", "c64"])
SPLIT = "f16 split"


@pytest.fixture(autouse=True)
def _splitting(engine, monkeypatch):
    monkeypatch.setattr(engine, "repays_split", lambda product, processors: product.extents[2] >= 256)


def assert_product(got, a, b, name):
    assert_close(got, wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)), b.shape[-2], name)


def missing_each_other(rng, name, rows, depth, columns, where=np.s_[:]):
    """Factors of which some rows are large only where the columns are tiny, and the other way round."""
    a, b = normal(rng, (*rows, depth), name), normal(rng, (*rows[:-1], depth, columns), name)
    a[..., where, ::2] *= 2.0**-40
    b[..., 1::2, :] *= 2.0**-40
    return a, b


@pytest.mark.parametrize("kind", ["normal", "positive", "spread"])
def test_it_is_as_accurate_as_sgemm(rng, routes, kind):
    import cupy

    for depth in (256, 8192):
        a, b = missing_each_other(rng, "f32", (1024,), depth, 1024, np.s_[: 1024 * (kind == "spread")])
        a, b = (abs(a), abs(b)) if kind == "positive" else (a, b)
        results = tilecli.gemm(a, b, **CUDA), (cupy.asarray(a) @ cupy.asarray(b)).get()
        ours, theirs = (np.linalg.norm(result - wide(a) @ wide(b)) for result in results)
        assert ours < 2 * theirs
    assert routes() == {SPLIT: pytest.approx(int(kind == "spread"), abs=1e-3)}


@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e-30, 1e30), (1e-38, 1e36), (1e18, 1e18), (1e-15, 1e-15)])
def test_it_takes_any_scale(rng, routes, a_scale, b_scale):
    a, b = ((rng.standard_normal((300, 300)) * scale).astype("f4") for scale in (a_scale, b_scale))
    assert_product(tilecli.gemm(a, b, **CUDA), a, b, "f32")
    assert set(routes()) == {SPLIT}


@BOTH
def test_a_few_doubtful_results_become_dot_products(rng, routes, name):
    a, b = normal(rng, (300, 1100), name), normal(rng, (1100, 400), name)
    a[[17, 299], ::2] *= 2.0**-40
    b[1::2, [5, 130, 399]] *= 2.0**-40
    assert_product(tilecli.gemm(a, b, **CUDA), a, b, name)
    assert 6 <= round(routes()[SPLIT] * 300 * 400) < 20
    p, c = np.concatenate([a, flipped(b)]), np.full((700, 700), 2.0**-38, a.dtype)
    got, size = tilecli.herk(p, c, **CUDA), abs(wide(p)) @ abs(wide(p)).T + abs(c)
    assert_close(got, wide(p) @ flipped(wide(p), True) + c, size, 1100, name)
    assert 0 < routes()[SPLIT] < 1e-3


@BOTH
@pytest.mark.parametrize(("rows", "where"), [((2100,), np.s_[700:740]), ((4200,), np.s_[:]), ((3, 300), np.s_[290:])])
def test_many_doubtful_results_are_done_again_in_bf16(rng, routes, name, rows, where):
    a, b = missing_each_other(rng, name, rows, 333, 2300, where)
    c = normal(rng, (*rows, 2300), name) * np.float32(2.0**-38)
    got = on_the_device(tilecli.gemm)(a, b, c)
    assert_close(got, wide(a) @ wide(b) + c, abs(wide(a)) @ abs(wide(b)) + abs(c), 333, name)
    share = len(range(rows[-1])[where]) / rows[-1]
    assert share <= routes()[SPLIT] <= share + 0.3


@BOTH
def test_triangles_are_done_again_too(rng, routes, name):
    a, b = missing_each_other(rng, name, (1301,), 1301, 700)
    for uplo, triangle in [("lower", np.tril(a)), ("upper", np.triu(a))]:
        assert_product(tilecli.trmm(a, b, uplo=uplo, **CUDA), triangle, b, name)
        assert 0.9 < routes()[SPLIT] <= 1
    p = np.concatenate([a[:300], flipped(b)[:300]])
    assert_product(tilecli.herk(p, **CUDA), p, flipped(p, True), name)
    assert 0.4 < routes()[SPLIT] < 0.7


@BOTH
def test_a_solve_s_updates_in_place_are_done_again_without_adding_twice(rng, routes, name):
    a, x = missing_each_other(rng, name, (4100,), 4100, 600)
    a = (np.tril(a) / 4100 + np.diag(np.where(np.arange(4100) % 2, 1, 2.0**-40))).astype(a.dtype)
    b = (wide(a) @ wide(x)).astype(a.dtype)
    assert_product(b, a, on_the_device(tilecli.trsm)(a, b), name)
    assert routes()[SPLIT] > 0.5


def test_elements_too_spread_even_for_bf16_go_to_f64(rng, routes):
    a, b = normal(rng, (300, 300), "f32"), normal(rng, (300, 300), "f32")
    a *= np.where(np.arange(300) == 0, 1e36, 1e-25).astype("f4")
    b[0] = 0
    assert_product(tilecli.gemm(a, b * 1e10, **CUDA), a, b * 1e10, "f32")
    assert routes() == {SPLIT: 1, "f64 tensor cores": 0}


@BOTH
def test_lines_with_one_nonzero_select_exactly_among_dense_ones(rng, routes, name):
    a, b = normal(rng, (300, 500), name), normal(rng, (500, 400), name)
    a[[7, 200]], b[:, 399] = 0, 0
    a[7, 499], a[200, 0], b[33, 399] = 1, 3, 0.1
    got = tilecli.gemm(a, b, **CUDA)
    assert_same(got[[7, 200], :399], np.stack([b[499], 3 * b[0]])[:, :399])
    assert (got[:, 399] == a[:, 33] * np.float32(0.1)).all()
    assert set(routes()) == {SPLIT}


@BOTH
@pytest.mark.parametrize("offset", [0, -700, 300])
def test_banded_factors(rng, routes, name, offset):
    band = abs(np.subtract.outer(*[np.arange(1500)] * 2) + offset) < 50
    a, b = (normal(rng, (1500, 1500), name) * band for _ in range(2))
    a[256:800] = 0
    assert_product(tilecli.gemm(a, b, **CUDA), a, b, name)
    dense = normal(rng, (1500, 300), name).astype(TYPES[name])
    assert_product(tilecli.trmm(a, dense, uplo="lower", **CUDA), np.tril(a), dense, name)
    assert set(routes()) == {SPLIT}
