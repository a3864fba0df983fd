"""The error bound on matrices as applications make them, and products that must be exact."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

import tilecli
from families import FAMILIES, family
from matrix_support import on_the_device, skip_on_pocl
from support import TYPES, assert_same, normal


@pytest.fixture
def order(backend):
    """The fast routes of CUDA begin at a few thousand rows."""
    skip_on_pocl(backend)
    return 4355 if backend == "cuda" else 200


def run(backend, routine, *operands, **options):
    function = getattr(tilecli, routine)
    return (
        on_the_device(function)(*operands, **options)
        if backend == "cuda"
        else function(*operands, backend=backend, **options)
    )


def assert_within_bound(rng, got, a, b):
    """On a sample that has the first rows, against sums in long double."""
    form, depth, long = np.finfo(got.dtype), len(b), np.result_type(got, np.longdouble)
    rows, columns = np.r_[:8, rng.integers(len(a), size=24)], rng.integers(b.shape[1], size=64)
    a, b = a[rows].astype(long), b[:, columns].astype(long)
    allowed = max(16, 2 * math.sqrt(depth)) * form.eps * (abs(a) @ abs(b)) + depth * form.smallest_subnormal
    assert (abs(got[rows][:, columns] - a @ b) <= allowed).all()


@pytest.mark.parametrize("name", ["f32", "f64", "c64", "c128"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_bound_holds(rng, backend, order, kind, name):
    if backend == "cuda":
        import cupy

        a, b = (x.get() for x in family(kind, cupy, order, TYPES[name]))
    else:
        a, b = family(kind, np, order, TYPES[name])
    assert_within_bound(rng, run(backend, "trmm", a, b, uplo="lower"), a, b)
    assert_within_bound(rng, run(backend, "trmm", a, b, uplo="lower", side="right"), b, a)
    assert_within_bound(rng, b, a, run(backend, "trsm", a, b, uplo="lower"))
    assert_within_bound(rng, b, a.T, run(backend, "trsm", a, b, uplo="lower", trans="t"))
    assert_within_bound(rng, run(backend, "symm", a, b, uplo="lower"), a + np.tril(a, -1).T, b)
    assert_within_bound(rng, run(backend, "herk", b), b, b.conj().T)


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_selecting_and_scaling_round_once(rng, backend, order, name):
    b, d, chosen = normal(rng, (order, order), name), normal(rng, order, name), rng.integers(order, size=order)
    one_hot = np.eye(order, dtype=b.dtype)[chosen]
    assert_same(run(backend, "gemm", one_hot, b), b[chosen])
    assert_same(run(backend, "gemm", b, one_hot, trans_b="t"), b[:, chosen])
    assert_same(run(backend, "trmm", np.diag(d), b), d[:, None] * b)
    assert_same(run(backend, "symm", np.diag(d), b, side="right", uplo="upper"), b * d)


_LONG_SUMS = """
import cupy, tilecli
for name, eps in (("f4", 2**-23), ("c8", 2**-23), ("f8", 2**-52), ("c16", 2**-52)):
    a = cupy.random.default_rng(0).standard_normal((1024, 70000)).astype(name)
    for got in (tilecli.gemm(a[:256], a[:256].T), tilecli.syrk(a[:256]), tilecli.syrk(a)):
        want = a[:4].get().astype("G") @ a[4:12].get().T.astype("G")
        assert abs(got[:4, 4:12].get() - want).max() < 400 * eps * 256, name
"""


def test_no_variable_lowers_the_precision_of_cublas(needs):
    needs("cuda")
    lowering = {
        "NVIDIA_TF32_OVERRIDE": "1",
        "CUBLAS_EMULATE_SINGLE_PRECISION": "1",
        "CUBLAS_EMULATE_DOUBLE_PRECISION": "1",
        "CUBLAS_EMULATION_STRATEGY": "eager",
        "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT": "15",
    }
    assert subprocess.run([sys.executable, "-c", _LONG_SUMS], env=os.environ | lowering).returncode == 0


def test_the_record_names_the_route(cli, rng, backend):
    (route,) = cli.json("gemm", *normal(rng, (2, 70, 70), "f32"), "--backend", backend)["details"]["routes"]
    assert route["route"] and (route["share"], route["redone"]) == (1, 0)
