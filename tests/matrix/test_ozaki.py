"""f64 and c128 products as exact products of bytes. All but the constants need a Hopper GPU."""

import itertools
import math

import numpy as np
import pytest

import tilecli
from families import family
from matrix_support import (
    assert_close,
    check_gemm,
    check_poisoned_row,
    check_rank_update,
    check_symm,
    check_trmm,
    check_trsm,
    on_the_device,
    triangular,
)
from support import normal
from tilecli.errors import InputError
from tilecli_kernels import dtypes
from tilecli_kernels.matrix.hopper import ozaki

BOTH = pytest.mark.parametrize("name", ["f64", "c128"])


def test_the_moduli_are_coprime_bytes_whose_sums_fit_a_word():
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(ozaki.MODULI, 2))
    assert max(ozaki.MODULI) <= 256
    assert 255**2 * ozaki.LONGEST_SUM < 1 << 32


@BOTH
def test_the_worst_lines_that_are_even_enough_keep_the_bound(name):
    """Their sizes lean away from a line of ones in opposite directions, and every rounding errs the same way."""
    dtype, depth = dtypes.BY_NAME[name], 1024
    lean = np.tile([1, -1], depth // 2) * math.tan(math.acos(ozaki.sure_evenness(dtype)))
    a, b = (sizes * ozaki.longest_line(14) / 2 / np.linalg.norm(sizes) for sizes in (1 + lean, 1 - lean))
    error = math.sqrt(dtype.parts) / 2 * (a.sum() + b.sum())
    assert error / (math.sqrt(depth) * 2.0**-52 * (a @ b)) == pytest.approx(ozaki.WORST_ERROR)


@pytest.fixture
def moduli(engine, routes, monkeypatch):
    """Operands lie on the device, and sums of 600 terms or more go by residues, with the moduli that all blocks need.

    `moduli()` gives the most that were used since it was last called, and the largest share that was left to f64.
    """
    from tilecli_cuda.matrix import costs

    def enough(work, fast_f64, demand):
        count, terms = next(each for each in zip(ozaki.COUNTS, demand, strict=True) if each[1] == demand[-1])
        return costs.Choice(count, terms > 0)

    def used():
        taken = {int(route.split()[1]): redone for route, redone in routes().items() if route.startswith("Ozaki")}
        return max(taken), max(taken.values())

    for routine in ("gemm", "trmm", "trsm", "symm", "hemm", "syrk", "herk", "syr2k", "her2k"):
        monkeypatch.setattr(tilecli, routine, on_the_device(getattr(tilecli, routine)))
    monkeypatch.setattr(engine, "repays_ozaki", lambda product, *_: product.extents[2] >= 600)
    monkeypatch.setattr(costs, "repays_estimate", lambda *_: True)
    monkeypatch.setattr(costs, "best_moduli", enough)
    monkeypatch.setattr(engine.ozaki, "seems_hopeless", lambda *_: False)
    return used


@pytest.mark.parametrize(
    ("kind", "order", "route"),
    [("normal", 4096, "Ozaki"), ("kernel", 4096, "cuBLAS"), ("hessian", 6000, "Ozaki"), ("kernel", 6000, "cuBLAS")],
)
def test_a_sample_turns_away_only_data_that_need_too_many_moduli(engine, routes, monkeypatch, kind, order, route):
    import cupy

    monkeypatch.setattr(engine.ozaki.costs, "best_moduli", lambda *_: engine.ozaki.costs.Choice(20, True))
    tilecli.syrk(family(kind, cupy, order, "f8")[1])
    assert [taken.split(",")[0] for taken in routes()] == [route]


@pytest.mark.parametrize(("kind", "route"), [("hessian", "Ozaki"), ("grid", "Ozaki"), ("narrow_kernel", "f64")])
def test_a_triangle_is_sampled_too(engine, routes, monkeypatch, kind, route):
    import cupy

    monkeypatch.setattr(engine.ozaki.costs, "best_moduli", lambda *_: engine.ozaki.costs.Choice(20, True))
    tilecli.trmm(*family(kind, cupy, 8192, "f8"), uplo="lower")
    assert [taken.startswith(route) for taken in routes()] == [True]


@BOTH
def test_every_routine(rng, moduli, name):
    checks = [
        lambda: check_gemm(rng, name, 300, 517, 1153, "n", "n"),
        lambda: check_gemm(rng, name, 7, 258, 1152, "c", "t", batch=(3,)),
        lambda: check_trmm(rng, name, 1301, 70, "left", "upper", "c", "unit"),
        lambda: check_trmm(rng, name, 1152, 300, "right", "upper", "n", "zero", batch=(2,)),
        lambda: check_trmm(rng, name, 1025, 70),
        lambda: check_trsm(rng, name, 1301, 70, "right", "upper", "n"),
        lambda: check_symm(rng, name, 1100, 70, True, "right"),
        lambda: check_rank_update(rng, name, 531, 1100, uplo="upper", beta=1.5),
        lambda: check_rank_update(rng, name, 532, 1100, True, trans="c"),
        lambda: check_rank_update(rng, name, 300, 1100, True, True, uplo="lower"),
    ]
    for check in checks:
        check()
        assert moduli()[1] < 0.01


def integers(rng, shape, bits):
    return rng.integers(-(1 << bits), 1 << bits, shape)


@pytest.mark.parametrize("depth", [1024, 4099, ozaki.LONGEST_SUM])
def test_a_product_of_short_numbers_is_rounded_once(rng, moduli, depth):
    a, b = integers(rng, (6, depth), 45), integers(rng, (depth, 7), 45)
    b[:, 0], b[:, 1], a[2] = a[0], -a[1], 0  # the largest sums of either sign, and a line of zeros
    a[3, 1::2], b[1::2, 3] = a[3, :-1:2], -b[:-1:2, 3]  # and one that cancels
    exact = a.astype(object) @ b.astype(object)
    assert (tilecli.gemm(a * 2.0**-300, b * 2.0**200) == exact.astype("f8") * 2.0**-100).all()
    assert moduli()[1] == 0


def test_the_longest_sum_of_the_largest_residues(moduli):
    a = np.full((3, ozaki.LONGEST_SUM), 1 - 2.0**46)
    assert (tilecli.gemm(-a, a.T * 0 - 1) == ozaki.LONGEST_SUM * (1 - 2.0**46)).all()
    assert (tilecli.syrk(np.full_like(a, 2.0**46 - 1)) == float(ozaki.LONGEST_SUM * ((1 << 46) - 1) ** 2)).all()
    assert moduli()[1] == 0


@BOTH
@pytest.mark.parametrize("positive", [False, True])
def test_it_is_as_accurate_as_cublas(rng, moduli, name, positive):
    """On results large enough that cuBLAS seldom shares out a sum, which would make it more accurate."""
    import cupy

    for depth in (1024, 1450, 4096):
        a, b = normal(rng, (1536, depth), name), normal(rng, (depth, 1536), name)
        a, b = (abs(x).astype(x.dtype) for x in (a, b)) if positive else (a, b)
        a *= 2.0 ** rng.uniform(-100, 100, (1536, 1))
        want = a[:256].astype(np.clongdouble) @ b[:, :16].astype(np.clongdouble)
        results = tilecli.gemm(a, b), (cupy.asarray(a) @ cupy.asarray(b)).get()
        ours, theirs = (np.linalg.norm((got[:256, :16] - want) / abs(a[:256]).max(1, keepdims=True)) for got in results)
        assert ours < 2 * theirs
    assert moduli()[1] == 0


@BOTH
@pytest.mark.parametrize("kind", ["sparse", "heavy-tailed", "scaled", "graded", "spike"])
def test_uneven_lines_need_few_more_moduli(rng, moduli, name, kind):
    a, b = normal(rng, (300, 2100), name), normal(rng, (2100, 270), name)
    for x, shape in [(a, (1, 2100)), (b, (2100, 1))]:
        x *= {
            "sparse": rng.random(x.shape) < 0.1,
            "heavy-tailed": abs(x),
            "scaled": rng.uniform(0, 9, shape),
            "graded": 2.0 ** -(np.arange(2100) // 10).reshape(shape),
            "spike": np.where(np.arange(2100) == rng.integers(2100), 1e9, 1).reshape(shape),
        }[kind]
    a[299] = 0
    assert_close(tilecli.gemm(a, b), a @ b, abs(a) @ abs(b), 2100, name)
    assert_close(tilecli.syrk(a), a @ a.T, abs(a) @ abs(a.T), 2100, name)
    assert moduli() <= (14 if kind == "spike" else 16, 0)


@BOTH
def test_the_bound_holds_with_each_count_of_moduli(moduli, name):
    """Half of each line is small, meets the other's large half, and lies just under half a unit past a whole one."""
    used, turn = set(), 1 + 1j if name == "c128" else 1
    for exponent in range(1, 31):
        a = np.tile([1, 2.0**-exponent], (3, 1024)) * turn
        tilecli.gemm(a, a[:, ::-1].T)
        count, left_to_f64 = moduli()
        unit = 2.0 ** math.floor(math.log2(2 * np.linalg.norm(a[0]) / ozaki.longest_line(count)))
        small = 2.0**-exponent + unit * 7 / 16
        a = np.tile([1, small], (3, 1024)) * turn
        got = tilecli.gemm(a, a[:, ::-1].T)[0, 0] / turn**2
        allowed = 2048 if moduli()[1] else ozaki.WORST_ERROR * math.sqrt(2048)
        assert abs(got - 2048 * small) <= allowed * 2.0**-52 * 2048 * small
        used.add("f64" if left_to_f64 else count)
    assert used >= {*ozaki.COUNTS[:-1], "f64"}


@BOTH
@pytest.mark.parametrize("fault", ["disjoint", "tiny", "subnormal", "huge"])
def test_only_the_blocks_that_residues_cannot_serve_are_left_to_f64(rng, moduli, name, fault):
    a, b, c = (normal(rng, shape, name) for shape in [(256, 1100), (1100, 256), (256, 256)])
    a[139] *= {"disjoint": np.arange(1100) % 2, "tiny": 1e-200, "subnormal": 1e-310, "huge": 1e200}[fault]
    b[1::2, 49] *= 1e-12 if fault == "disjoint" else 1
    b *= 1e100 if fault == "subnormal" else 1
    for left, right in [(a, b), (b.T, a.T)]:
        assert_close(tilecli.gemm(left, right), left @ right, abs(left) @ abs(right), 1100, name)
        assert moduli()[1] == (1 / 16 if fault == "disjoint" else 1 / 4)
    assert_close(tilecli.gemm(a, b, c), a @ b + c, abs(a) @ abs(b) + abs(c), 1100, name)
    p = np.concatenate([a, b.T]) if fault == "disjoint" else a[:139]
    assert_close(tilecli.syrk(p), p @ p.T, abs(p) @ abs(p.T), 1100, name)


@BOTH
def test_selections_and_dominant_diagonals_need_no_more_moduli(rng, moduli, name):
    b, order, d = normal(rng, (1100, 1100), name), rng.permutation(1100), normal(rng, 1100, "f64")
    assert (tilecli.gemm(np.eye(1100)[order], b) == b[order]).all()
    assert (tilecli.gemm(b, np.diag(d)[:, order]) == (b * d)[:, order]).all()
    assert (tilecli.trmm(np.diag(d), b) == d[:, None] * b).all()
    a = (b + b.T) / 1e6 + np.eye(1100)
    assert_close(tilecli.symm(a, a, uplo="lower"), a @ a, abs(a) @ abs(a), 1100, name)
    assert moduli() == (14, 0)


@BOTH
def test_a_banded_triangle(rng, moduli, name):
    a, b = np.triu(np.tril(normal(rng, (1500, 1500), name)), -50), normal(rng, (1500, 300), name)
    a[256:800] = 0
    assert_close(tilecli.trmm(a, b, uplo="lower"), a @ b, abs(a) @ abs(b), 1500, name)
    assert_close(tilecli.syrk(a), a @ a.T, abs(a) @ abs(a.T), 1500, name)
    assert moduli()[1] < 0.5


def test_a_faint_imaginary_part_keeps_its_precision(rng, moduli):
    x, y, b = normal(rng, (64, 1100), "f64"), normal(rng, (64, 1100), "f64"), normal(rng, (1100, 64), "f64")
    for exponent, expected in [(70, 1), (12, 0)]:
        got = tilecli.gemm(x + 2.0**-exponent * 1j * y, b).imag * 2.0**exponent
        assert_close(got, y @ b, abs(y) @ abs(b), 1100, "f64")
        assert moduli()[1] == expected
    assert not tilecli.gemm(x + 0j, b).imag.any()
    assert moduli() == (14, 0)


def test_what_is_not_finite_reaches_only_what_depends_on_it(rng, moduli):
    check_poisoned_row(rng, "f64", 1301, 200, "lower")
    assert 0.2 < moduli()[1] < 0.5


def test_a_zero_pivot_is_named(rng, moduli):
    stored, _ = triangular(rng, (1301, 1301), "f64")
    for index in (5, 1300):
        singular = stored.copy()
        singular[index, index] = 0
        with pytest.raises(InputError, match=str(index)):
            tilecli.trsm(singular, normal(rng, (1301, 40), "f64"), uplo="lower")


def test_a_replay_on_other_data_chooses_its_moduli_again(rng, moduli):
    a, b = normal(rng, (40, 1100), "f64"), normal(rng, (1100, 1100), "f64")
    assert_close(tilecli.gemm(a, b), a @ b, abs(a) @ abs(b), 1100, "f64")
    a[:, ::2] *= 1e-4
    b[1::2] *= 1e-4
    assert_close(tilecli.gemm(a, b), a @ b, abs(a) @ abs(b), 1100, "f64")
    assert moduli()[0] > 15


def test_other_types_are_converted_as_they_are_read_and_written(rng, moduli):
    a, b = normal(rng, (70, 1100), "f32"), normal(rng, (1100, 90), "f64")
    want = a.astype("f8") @ b
    assert_close(tilecli.gemm(a, b), want, abs(a.astype("f8")) @ abs(b), 1100, "f64")
    assert abs(tilecli.gemm(a, b, dtype="f32") - want).max() <= 2.0**-23 * abs(want).max()
    assert moduli()[1] == 0
