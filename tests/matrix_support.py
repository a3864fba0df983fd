"""What the matrix tests share: operands with NaN wherever they must not be read, and the error bound."""

import math

import ml_dtypes
import numpy as np
import pytest

import tilecli
from support import TYPES, assert_same, normal
from tilecli.backend import registry


def skip_on_pocl(backend):
    """For a case that adds kernels, which are slow to compile there, and no logic that the others miss."""
    if backend == "opencl" and not registry.choose(backend).device.info.is_gpu:
        pytest.skip("slow to compile on OpenCL without a GPU")


def on_the_device(function):
    """The function's fourth call on CuPy arrays, which is a replay."""
    import cupy

    def call(*arrays, **options):
        return [function(*map(cupy.asarray, arrays), **options) for _ in range(4)][-1].get()

    return call


def wide(array):
    return np.asarray(array).astype("c16" if array.dtype.kind == "c" else "f8")


def flipped(a, conjugate=False):
    return (a.conj() if conjugate else a).swapaxes(-1, -2)


def op(a, trans):
    return a if trans == "n" else flipped(a, trans == "c")


def beside(side, a, b):
    return a @ b if side == "left" else b @ a


def triangle(order, uplo):
    return np.tri(order, dtype=bool) if uplo == "lower" else np.tri(order, dtype=bool).T


def poisoned(a, keep):
    return np.where(keep, wide(a), np.nan).astype(a.dtype)


def result_type(name):
    return TYPES["f32" if name[0] == "e" else name]


def assert_close(got, want, size, depth, name):
    """`size` is |alpha| |A| |B| + |beta| |C|, and `name` the operands' type."""
    eps = 2.0**-52 if name in ("f64", "c128") else 2.0**-23
    allowed = max(16, depth if TYPES[name].itemsize < 4 else 2 * math.sqrt(depth)) * eps * size
    if got.dtype.itemsize < 4:
        form = ml_dtypes.finfo(got.dtype)
        allowed = allowed + np.maximum(abs(want) * float(form.eps), float(form.smallest_subnormal)) / 2
    assert got.shape == want.shape
    outside = np.argwhere(~(abs(wide(got) - want) <= allowed))
    assert not len(outside), f"{len(outside)} of {got.size} are outside the bound, from {outside[0]} to {outside[-1]}"


def triangular(rng, shape, name, uplo="lower", diag="non-unit"):
    """A well-conditioned matrix as it is stored, and the matrix that this stands for."""
    order = shape[-1]
    stored = (wide(normal(rng, shape, name)) / order + 2 * np.eye(order)).astype(TYPES[name])
    keep = triangle(order, uplo) & ((diag == "non-unit") | ~np.eye(order, dtype=bool))
    return poisoned(stored, keep), np.where(keep, wide(stored), 0) + (diag == "unit") * np.eye(order)


def _other(rng, name, side, order, columns, batch):
    return normal(rng, (*batch, order, columns) if side == "left" else (*batch, columns, order), name)


def _run_triangular(routine, rng, name, order, columns, side, uplo, trans, diag, batch, options):
    """Its result, with the alpha, op(A) and B that it was given."""
    stored, a = triangular(rng, (*batch, order, order), name, uplo, diag)
    a, b = op(a, trans), _other(rng, name, side, order, columns, batch)
    alpha = 0.75 - 0.5j if name[0] == "c" else -0.75
    got = routine(stored, b, side=side, uplo=uplo, trans=trans, diag=diag, alpha=alpha, **options)
    assert got.dtype == result_type(name)
    return got, alpha, a, b


def check_trmm(rng, name, order, columns, side="left", uplo="lower", trans="n", diag="non-unit", batch=(), **options):
    got, alpha, a, b = _run_triangular(tilecli.trmm, rng, name, order, columns, side, uplo, trans, diag, batch, options)
    assert_close(got, alpha * beside(side, a, wide(b)), abs(alpha) * beside(side, abs(a), abs(wide(b))), order, name)


def check_trsm(rng, name, order, columns, side="left", uplo="lower", trans="n", diag="non-unit", batch=(), **options):
    x, alpha, a, b = _run_triangular(tilecli.trsm, rng, name, order, columns, side, uplo, trans, diag, batch, options)
    size = beside(side, abs(a), abs(wide(x)))
    if x.dtype.itemsize < 4:  # rounded once, it is within half a unit of the true solution
        assert_close(x, alpha * beside(side, np.linalg.inv(a), wide(b)), size, order, name)
    else:
        assert_close(beside(side, a, wide(x)), alpha * wide(b), size, order, name)


def check_symm(rng, name, order, columns, hermitian=False, side="left", uplo="lower", batch=(), **options):
    stored = normal(rng, (*batch, order, order), name)
    b, c = (_other(rng, name, side, order, columns, batch) for _ in range(2))
    keep = triangle(order, uplo or "lower")
    a = np.where(keep, wide(stored), flipped(wide(stored), hermitian))
    a = np.where(np.eye(order, dtype=bool), a.real, a) if hermitian else a
    stored = poisoned(stored, keep) if uplo else a.astype(stored.dtype)
    alpha, beta = (0.5 + 1j, 1.25 - 2j) if name[0] == "c" else (0.5, 1.25)
    routine = tilecli.hemm if hermitian else tilecli.symm
    got = routine(stored, b, c, side=side, uplo=uplo, alpha=alpha, beta=beta, **options)
    size = abs(alpha) * beside(side, abs(a), abs(wide(b))) + abs(beta * wide(c))
    assert_close(got, alpha * beside(side, a, wide(b)) + beta * wide(c), size, order, name)


def check_rank_update(
    rng, name, order, depth, hermitian=False, paired=False, uplo=None, trans="n", beta=None, batch=(), **options
):
    """Without a beta there is no C."""
    given = [
        normal(rng, (*batch, order, depth) if trans == "n" else (*batch, depth, order), name) for _ in range(1 + paired)
    ]
    trans = trans if trans == "n" else "c" if hermitian else "t"
    a, b = op(wide(given[0]), trans), op(wide(given[-1]), trans)
    alpha = 0.5 + 1j if name[0] == "c" and (paired or not hermitian) else 0.5
    want, size = alpha * a @ flipped(b, hermitian), abs(alpha) * abs(a) @ flipped(abs(b))
    if paired:
        want, size = want + flipped(want, hermitian), size + flipped(size)
    c = np.zeros_like(want)
    if beta is not None:
        c = wide(normal(rng, want.shape, name))
        c = c if uplo else np.where(triangle(order, "lower"), c, flipped(c, hermitian))
        given.append(c.astype(TYPES[name]))
        want, size = want + beta * c, size + abs(beta * c)
    want = np.where(np.eye(order, dtype=bool), want.real, want) if hermitian else want
    routine = getattr(tilecli, ("herk", "her2k")[paired] if hermitian else ("syrk", "syr2k")[paired])
    got = routine(*given, uplo=uplo, trans=trans, alpha=alpha, beta=beta, **options)
    keep = triangle(order, uplo) if uplo else True
    assert_close(got, np.where(keep, want, c), size, depth * (1 + paired), name)
    assert (wide(got) == (np.where(keep, wide(got), c) if uplo else flipped(wide(got), hermitian))).all()
    assert not hermitian or not np.diagonal(wide(got), 0, -2, -1).imag.any()


def check_gemm(rng, name, rows, columns, depth, trans_a="n", trans_b="n", batch=(), **options):
    a = normal(rng, (*batch, rows, depth) if trans_a == "n" else (*batch, depth, rows), name)
    b = normal(rng, (*batch, depth, columns) if trans_b == "n" else (*batch, columns, depth), name)
    c = normal(rng, (*batch, rows, columns), name)
    got = tilecli.gemm(a, b, c, trans_a=trans_a, trans_b=trans_b, alpha=-2, beta=0.25, **options)
    a, b = op(wide(a), trans_a), op(wide(b), trans_b)
    assert_close(got, -2 * a @ b + 0.25 * wide(c), 2 * abs(a) @ abs(b) + 0.25 * abs(wide(c)), depth, name)


def check_poisoned_row(rng, name, order, columns, uplo, **options):
    """A NaN in one column of B and an infinity in another reach the rows from theirs on, and no others."""
    for diag in ("non-unit", "unit", "zero"):
        stored, a = triangular(rng, (order, order), name, uplo, diag)
        b, row = wide(normal(rng, (order, columns), name)), order * 2 // 3
        poisoned_b = b.copy()
        poisoned_b[row, :2] = np.nan, np.inf
        reached = np.zeros(b.shape, bool)
        reached[:, :2] = triangle(order, uplo)[:, row, None]
        reached[row, :2] = diag != "zero"
        got = tilecli.trmm(stored, poisoned_b.astype(stored.dtype), uplo=uplo, diag=diag, **options)
        assert (np.isfinite(got) != reached).all()
        assert_same(got, got)
        assert_close(np.where(reached, 0, got).astype(got.dtype), ~reached * (a @ b), abs(a) @ abs(b), order, name)
        if diag != "zero":
            x = tilecli.trsm(stored, poisoned_b.astype(stored.dtype), uplo=uplo, diag=diag, **options)
            assert (np.isfinite(x) != reached).all()
            assert_same(x, x)
