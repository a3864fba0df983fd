"""The storage-only floats against ml_dtypes, on all their codes and rounding boundaries."""

import numpy as np
import pytest

import tilecli
from support import any_bits, assert_same
from tilecli.host import from_numpy, numpy_dtype
from tilecli.reference import formats, operators
from tilecli.reference.spans import exact
from tilecli.runtime.executor import Executor
from tilecli_kernels import dtypes
from tilecli_kernels.kernel import Port, trace
from tilecli_kernels.operators import OPERATORS

every_type = pytest.mark.parametrize("dtype", dtypes.STORAGE_ONLY, ids=repr)


def every_code(dtype):
    return np.arange(256, dtype="u1").view(numpy_dtype(dtype))


def boundaries(dtype):
    """Each value, each midpoint, and the f32 on both sides of those."""
    values = np.unique(abs(every_code(dtype).astype("f8")))
    values = values[np.isfinite(values)]
    values = np.append(values, values[-1] + 2 ** np.floor(np.log2(values[-1])) * dtype.eps)
    points = np.concatenate([values, (values[:-1] + values[1:]) / 2, [0, np.inf]]).astype("f4")
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return np.concatenate([points, -points])


@every_type
def test_every_code_decodes(backend, dtype):
    codes = every_code(dtype)
    assert_same(tilecli.cast(codes, dtype="f32", backend=backend), codes.astype("f4"))
    assert_same(formats.quiet(formats.decoded(codes.view("u1"), dtype)), codes.astype("f4"))


@every_type
@pytest.mark.parametrize("saturate", [False, True])
def test_every_rounding_boundary_encodes(backend, rng, dtype, saturate):
    x = np.concatenate([boundaries(dtype), any_bits(rng, 20_000, "f32")])
    want = formats.quiet(np.clip(x, dtype.lowest, dtype.largest) if saturate else x).astype(numpy_dtype(dtype))
    if dtype == dtypes.E8M0:  # ml_dtypes 0.5 rounds these up, although the least value is nearer
        want[(x > 2.0**-127) & (x < 1.5 * 2.0**-127)] = dtype.lowest
    got = tilecli.cast(x, dtype=dtype.name, saturate=saturate, backend=backend)
    assert got.dtype == want.dtype
    assert_same(got.view("u1"), want.view("u1"))
    assert_same(formats.encoded(formats.rounded(x, dtype, saturate=saturate), dtype), want.view("u1"))


@every_type
def test_an_f64_is_rounded_once(backend, dtype):
    values = np.unique(every_code(dtype).astype("f8"))
    values = values[np.isfinite(values)]
    middles = (values[:-1] + values[1:]) / 2
    got = tilecli.cast(np.nextafter(middles, [[-np.inf], [np.inf]]), dtype=dtype.name, backend=backend)
    np.testing.assert_array_equal(got.astype("f8"), [values[:-1], values[1:]])


@every_type
def test_overflow_is_counted_exactly_and_refused(cli, backend, dtype):
    x = np.append(boundaries(dtype), np.float32("nan"))
    if dtype.has_nan:
        lost = np.isfinite(x) & np.isnan(x.astype(numpy_dtype(dtype)).astype("f4"))
    else:
        lost = ~(abs(x) < {"e2m1": 7, "e2m3": 7.75, "e3m2": 30}[dtype.name])
    cast = "cast", cli.file(x), "--dtype", dtype.name, "--backend", backend
    assert f"{lost.sum():,} values overflow {dtype.name}" in cli.refuses(*cast)
    assert cli.json(*cast, "--allow-overflow", "--check")["details"]["overflows"] == lost.sum()


@every_type
def test_arithmetic_is_in_f32(dtype):
    x = np.float32([[0.5, 1], [2, 4]]).astype(numpy_dtype(dtype))
    wide = x.astype("f4")
    assert_same(tilecli.mul(x, x), wide * wide)
    assert_same(tilecli.gemm(x, x), wide @ wide)
    assert_same(tilecli.evaluate(f"{dtype.name}(x) * 3", x=wide.astype("f2")), wide * 3)
    for got, want in [(tilecli.transpose(x), x.T), (tilecli.gemm(wide, np.eye(2, dtype="f2"), dtype=dtype.name), x)]:
        assert got.dtype == x.dtype and got.tolist() == want.tolist()


@every_type
@pytest.mark.parametrize("dist", ["normal", "uniform", "grid", "edge"])
def test_generated_values_pass_the_check(cli, dtype, dist):
    cli.run("gen", 3000, "--dtype", dtype.name, "--dist", dist, "--check", "--backend", "cpu")
    values = tilecli.gen(3000, dtype=dtype.name, dist=dist).astype("f4")
    assert len(np.unique(values)) > 1
    assert dist == "edge" or (np.isfinite(values).all() and (dist != "uniform" or values.max() < 1))


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.startswith(("pack_", "unpack_", "power_"))])
def test_the_packing_operators_match_their_references(rng, needs, backend, op):
    device, count = needs(backend), 1 + (op == "pack_e2m1")
    x = np.concatenate([boundaries(dtypes.E2M1), boundaries(dtypes.E8M0)])
    x = np.arange(256, dtype="f4") if op.startswith("unpack") else x
    x = x[~np.isnan(x)] if op == "pack_e2m1" else x
    given, got = [x, rng.permutation(x)][:count], np.empty_like(x)
    kernel = trace(lambda *values: [OPERATORS[op].function(*values)], (Port(dtypes.F32),) * count, (Port(dtypes.F32),))
    Executor(device).run(kernel, [from_numpy(each) for each in given], [from_numpy(got)], ())
    assert_same(got, operators.OPERATORS[op](*((exact(each),) for each in given))[0].low)
    if op == "unpack_e2m1_odd":
        assert got[0x71] == 6
