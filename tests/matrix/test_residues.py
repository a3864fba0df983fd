"""f64 and c128 products as exact products of bytes. All but the constants need a Hopper GPU."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import tilecli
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
from tilecli.compiler import replays
from tilecli.errors import InputError
from tilecli_kernels import dtypes
from tilecli_kernels.matrix import residues

BOTH = pytest.mark.parametrize("name", ["f64", "c128"])


def test_the_moduli_are_coprime_bytes_whose_sums_fit_a_word():
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(residues.MODULI, 2))
    assert max(residues.MODULI) <= 256
    assert 255**2 * residues.DEEPEST < 1 << 32


@BOTH
def test_the_worst_lines_that_are_even_enough_keep_the_bound(name):
    """Their sizes lean away from a line of ones in opposite directions, and every rounding errs the same way."""
    dtype, depth = dtypes.BY_NAME[name], 1024
    lean = np.tile([1, -1], depth // 2) * math.tan(math.acos(residues.sure_evenness(dtype)))
    a, b = (sizes * residues.LONGEST_LINE / 2 / np.linalg.norm(sizes) for sizes in (1 + lean, 1 - lean))
    error = math.sqrt(dtype.parts) / 2 * (a.sum() + b.sum())
    assert error / (math.sqrt(depth) * 2.0**-52 * (a @ b)) == pytest.approx(residues.WORST_ERROR)


@pytest.fixture
def verdicts(engine, monkeypatch):
    """Operands lie on the device, and sums of 600 terms or more go by residues. The list says which were accepted."""
    accepted, multiply = [], engine.residues.multiply

    def noted(device, product):
        accepted.append(multiply(device, product))
        return accepted[-1]

    for routine in ("gemm", "trmm", "trsm", "symm", "hemm", "syrk", "herk", "syr2k", "her2k"):
        monkeypatch.setattr(tilecli, routine, on_the_device(getattr(tilecli, routine)))
    monkeypatch.setattr(engine, "repays_residues", lambda product, *_: product.extents[2] >= 600)
    monkeypatch.setattr(engine.residues, "multiply", noted)
    return accepted


@BOTH
def test_every_routine(rng, verdicts, name):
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
        verdicts.clear()
        check()
        assert verdicts
        assert all(verdicts)


def integers(rng, shape, bits):
    return rng.integers(-(1 << bits), 1 << bits, shape)


@pytest.mark.parametrize("depth", [1024, 4099, residues.DEEPEST])
def test_a_product_of_short_numbers_is_rounded_once(rng, verdicts, depth):
    a, b = integers(rng, (6, depth), 45), integers(rng, (depth, 7), 45)
    b[:, 0], b[:, 1], a[2] = a[0], -a[1], 0  # the largest sums of either sign, and a line of zeros
    a[3, 1::2], b[1::2, 3] = a[3, :-1:2], -b[:-1:2, 3]  # and one that cancels
    exact = a.astype(object) @ b.astype(object)
    assert (tilecli.gemm(a * 2.0**-300, b * 2.0**200) == exact.astype("f8") * 2.0**-100).all()
    assert verdicts[-1]


def test_the_longest_sum_of_the_largest_residues(verdicts):
    a = np.full((3, residues.DEEPEST), 1 - 2.0**46)
    assert (tilecli.gemm(-a, a.T * 0 - 1) == residues.DEEPEST * (1 - 2.0**46)).all()
    assert (tilecli.syrk(np.full_like(a, 2.0**46 - 1)) == float(residues.DEEPEST * ((1 << 46) - 1) ** 2)).all()
    assert all(verdicts)


@BOTH
@pytest.mark.parametrize("positive", [False, True])
def test_it_is_as_accurate_as_cublas(rng, verdicts, name, positive):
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
    assert all(verdicts)


@BOTH
@pytest.mark.parametrize("kind", ["sparse", "heavy-tailed", "scaled"])
def test_uneven_lines_are_taken_if_their_products_are_large_enough(rng, verdicts, name, kind):
    a, b = normal(rng, (300, 2100), name), normal(rng, (2100, 270), name)
    for x, shape in [(a, (1, 2100)), (b, (2100, 1))]:
        x *= {"sparse": rng.random(x.shape) < 0.4, "heavy-tailed": abs(x), "scaled": rng.uniform(0, 9, shape)}[kind]
    a[299] = 0
    assert_close(tilecli.gemm(a, b), a @ b, abs(a) @ abs(b), 2100, name)
    assert_close(tilecli.syrk(a), a @ a.T, abs(a) @ abs(a.T), 2100, name)
    assert verdicts
    assert all(verdicts)


def test_the_bound_holds_up_to_a_refusal(verdicts):
    """Half of each line is small, meets the other's large half, and lies just under half a unit past a whole one."""
    large = 2.0 ** math.ceil(math.log2(residues.LONGEST_LINE / 2 / 32))  # so a unit is 1
    for ratio in 2.0 ** -np.arange(1, 12, 0.5):
        small = Fraction(round(ratio * large)) + Fraction(7, 16)
        a = np.tile([large, float(small)], (3, 1024))
        got, exact = tilecli.gemm(a, a[:, ::-1].T), 2048 * Fraction(large) * small
        allowed = residues.WORST_ERROR * math.sqrt(2048) if verdicts[-1] else 2048
        assert abs(Fraction(got[0, 0]) - exact) <= allowed * 2.0**-52 * exact
        replays.forget()
    assert set(verdicts) == {True, False}


@BOTH
@pytest.mark.parametrize("fault", ["graded", "spike", "disjoint", "tiny", "subnormal", "huge"])
def test_uneven_or_extreme_lines_are_refused(rng, verdicts, name, fault):
    a, b = normal(rng, (40, 1100), name), normal(rng, (1100, 50), name)
    scales = {
        "graded": 2.0 ** -(np.arange(1100) // 10),
        "spike": np.where(np.arange(1100) == 1099, 1e9, 1),
        "disjoint": np.arange(1100) % 2,
        "tiny": 1e-200,
        "subnormal": 1e-310,
        "huge": 1e200,
    }[fault]
    a[39] *= scales
    b[1::2, 49] *= 1e-6 if fault == "disjoint" else 1
    b *= 1e100 if fault == "subnormal" else 1
    for left, right in [(a, b), (b.T, a.T)]:
        assert_close(tilecli.gemm(left, right), left @ right, abs(left) @ abs(right), 1100, name)
    assert verdicts
    assert not any(verdicts)


@pytest.mark.parametrize("scale", [1, 1.06, 1.09, 1.5])
def test_a_normal_complex_triangle_is_taken_at_any_scale(rng, verdicts, scale):
    """Its shortest rows that are not exempt come nearest to a refusal where b's columns just miss a smaller unit."""
    a, b = (scale * (rng.standard_normal((4096, 4096)) + 1j * rng.standard_normal((4096, 4096))) for _ in range(2))
    got, a, b = tilecli.trmm(a, b, uplo="lower")[:, :8], np.tril(a), b[:, :8]
    assert_close(got, a @ b, abs(a) @ abs(b), 4096, "c128")
    assert verdicts
    assert all(verdicts)


def test_a_faint_imaginary_part_keeps_its_precision(rng, verdicts):
    x, y, b = normal(rng, (40, 1100), "f64"), normal(rng, (40, 1100), "f64"), normal(rng, (1100, 50), "f64")
    assert_close(tilecli.gemm(x + 2.0**-70 * 1j * y, b).imag * 2.0**70, y @ b, abs(y) @ abs(b), 1100, "f64")
    assert not any(verdicts)
    assert not tilecli.gemm(x + 0j, b).imag.any()
    assert verdicts[-1]


def test_what_is_not_finite_reaches_only_what_depends_on_it(rng, verdicts):
    check_poisoned_row(rng, "f64", 1301, 40, "lower")
    assert not any(verdicts)


def test_a_zero_pivot_is_not_mistaken_for_a_refusal(rng, verdicts):
    stored, _ = triangular(rng, (1301, 1301), "f64")
    for index in (5, 1300):
        singular = stored.copy()
        singular[index, index] = 0
        with pytest.raises(InputError, match=str(index)):
            tilecli.trsm(singular, normal(rng, (1301, 40), "f64"), uplo="lower")
    assert verdicts == [False, True]


def test_a_replay_on_uneven_data_changes_its_route(rng, verdicts):
    a, b = normal(rng, (40, 1100), "f64"), normal(rng, (1100, 1100), "f64")
    assert_close(tilecli.gemm(a, b), a @ b, abs(a) @ abs(b), 1100, "f64")
    a[:, ::2] *= 1e-30
    assert (tilecli.gemm(a, np.eye(1100)) == a).all()


def test_other_types_are_converted_as_they_are_read_and_written(rng, verdicts):
    a, b = normal(rng, (70, 1100), "f32"), normal(rng, (1100, 90), "f64")
    want = a.astype("f8") @ b
    assert_close(tilecli.gemm(a, b), want, abs(a.astype("f8")) @ abs(b), 1100, "f64")
    assert abs(tilecli.gemm(a, b, dtype="f32") - want).max() <= 2.0**-23 * abs(want).max()
    assert verdicts[-1]
