"""A device's array library gives the verdicts that NumPy does, and tilecli's own kernels pass them."""

from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.lib.mixins import NDArrayOperatorsMixin

import tilecli
from families import FAMILIES, family
from matrix_support import skip_on_pocl
from support import TYPES, normal
from suspects import RIGHT, WRONG
from tilecli import host
from tilecli.backend.protocol import ArrayLibrary
from tilecli.errors import CheckError
from tilecli.reference import arrays
from tilecli_cpu.device import CpuDevice


def _bare(value):
    assert not isinstance(value, np.ndarray), "a host array met a device's"
    return value.values if isinstance(value, Far) else tuple(map(_bare, value)) if isinstance(value, tuple) else value


def _far(value):
    if callable(value) and not isinstance(value, np.dtype):
        return lambda *given, **named: _far(value(*map(_bare, given), **named))
    return Far(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


class Far(NDArrayOperatorsMixin):
    """As CuPy's arrays, it does not mix with NumPy's, and flushes the subnormals of f32."""

    def __init__(self, values):
        self.values = np.where(abs(values) < 2.0**-126, 0, values) if values.dtype == np.float32 else values

    def __array__(self, *_, **__):
        raise TypeError("a device array was taken for a host's")

    def __array_ufunc__(self, function, method, *given, out=None):
        return _far(function)(*given)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _far(getattr(self.values, name))

    def __getitem__(self, key):
        return _far(self.values[_bare(key)])

    def __setitem__(self, key, value):
        self.values[_bare(key)] = _bare(value)

    def __bool__(self):
        return bool(self.values)

    def __int__(self):
        return int(self.values)

    def __float__(self):
        return float(self.values)


class Namespace:
    __name__ = "far"

    def asarray(self, values):
        return Far(np.array(values))

    def asnumpy(self, array):
        return array.values.copy()

    def __getattr__(self, name):
        assert not find_spec("cupy") or hasattr(__import__("cupy"), name)

        def function(first, *rest, **named):
            assert name in ("zeros", "arange") or isinstance(first, Far), f"{name} needs an array"
            return _far(getattr(np, name))(first, *rest, **named)

        return function


@pytest.fixture
def library(monkeypatch, backend):
    """The name of the library that the backend's checks now use, in small blocks. The CPU gets an imitation of CuPy."""
    if backend == "opencl":
        pytest.skip("OpenCL has no array library")
    monkeypatch.setattr(arrays, "_LEAST_FLOPS_FOR_A_DEVICE", 0)
    monkeypatch.setattr(arrays, "_ELEMENTS_IN_A_DEVICE_BLOCK", 1 << 12)
    far = ArrayLibrary(Namespace(), nullcontext(), lambda view: Far(host.as_numpy(view)))
    monkeypatch.setattr(CpuDevice, "array_library", lambda device: far)
    return "cupy" if backend == "cuda" else "far"


SOME = ("BLAS", "f16 sums", "TF32", "fp8", "complex", "tile", "NaN", "Cholesky", "definite", "inverse", "bf16")


@pytest.mark.parametrize(
    "kernel",
    [each for each in RIGHT + WRONG if each.name.endswith(SOME) and each.name[:4] in ("prod", "solv", "atte")],
    ids=lambda each: each.name,
)
def test_the_same_verdicts(library, backend, kernel):
    passed, found = kernel.verdict("cancelling", 0, backend=backend)
    assert passed == (kernel in RIGHT) and found.get("library", library) == library


@pytest.mark.parametrize("name", ["f32", "bf16", "f64", "c64", "c128"])
@pytest.mark.parametrize(
    ("operation", "count", "options"),
    [
        ("gemm", 3, {"alpha": 0.3, "trans_a": "c"}),
        ("trmm", 2, {"uplo": "upper", "diag": "unit"}),
        ("trsm", 2, {"uplo": "lower", "side": "right"}),
        ("hemm", 2, {"uplo": "lower"}),
        ("herk", 1, {}),
        ("her2k", 3, {"uplo": "upper"}),
    ],
)
def test_each_routine(library, backend, rng, name, operation, count, options):
    operands = [(normal(rng, (2, 70, 70), name) + 20 * np.eye(70)).astype(TYPES[name]) for _ in range(count)]
    function = getattr(tilecli, operation)
    got = function(*operands, check=True, backend=backend, **options)
    assert function(*operands, judge=got, backend=backend, **options)["library"] == library
    got[1, 69, 0] += 1 + abs(got[1, 69, 0])
    with pytest.raises(CheckError) as failure:
        function(*operands, judge=got, backend=backend, **options)
    assert failure.value.details["judge"]["region"] == [[1, 2], [69, 70], [0, 1]]


def test_subnormals_and_infinities(library, backend, rng):
    a, b = normal(rng, (90, 90), "f32") * np.float32(1e-41), normal(rng, (90, 90), "f32") * np.float32(1e30)
    b[5, 80] = np.inf
    got = (a.astype("f8") @ b).astype("f4")
    tilecli.gemm(a, b, judge=got, backend=backend)
    got[3, 80], got[4, 4] = 1, 0
    with pytest.raises(CheckError, match="2 of 8,100"):
        tilecli.gemm(a, b, judge=got, backend=backend)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_own_kernels_pass_on_the_matrices_of_applications(backend, name, dtype):
    """A GPU takes an order at which f32 goes through its tensor cores."""
    skip_on_pocl(backend)
    a, b = family(name, np, 2600 if backend == "cuda" and dtype == "f4" else 160, dtype)
    for operation, operands, options in (
        ("trmm", (a, b), {}),
        ("trsm", (a, b), {}),
        ("symm", (a, b), {"uplo": "lower"}),
        ("syrk", (b,), {}),
        ("solve", (a, b), {"factor": True}),
        ("inverse", (a,), {}),
    ):
        assert getattr(tilecli, operation)(*operands, check=True, backend=backend, **options).any()
