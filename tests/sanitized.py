"""Runs every kind of CUDA kernel at ragged sizes: `compute-sanitizer --error-exitcode 1 python tests/sanitized.py`."""

import cupy
import numpy as np

import tilecli

# CuPy's pool rounds sizes up and hands out neighbours, which would hide an overrun.
cupy.cuda.set_allocator(None)


def resident(shape, name):
    values = np.random.default_rng(0).standard_normal(shape) / shape[-1]
    return tilecli.cast(cupy.asarray(values + (np.eye(shape[-1]) if shape[-2:-1] == shape[-1:] else 0)), dtype=name)


for name in ("e4m3", "bf16", "f32", "c128"):
    for shape in [(1, 1), (4099, 3), (397, 301), (2, 144, 208)]:
        x = resident(shape, name)
        tilecli.axpby(x, x[..., ::-1], alpha=2)
        tilecli.fma(x, x[..., :1], x[..., :1, :])
        tilecli.transpose(x)
        tilecli.tril(x)
        tilecli.reduce("sum", x, by="row")
        tilecli.reduce("sum", x, by="col")
for shape in [(1501, 3), (203, 37), (5, 4099), (3, 50_257), (2, 262_143)]:
    tilecli.evaluate("e = exp(x - row_max(x)); e / row_sum(e)", x=resident(shape, "f16"))
tilecli.transpose(resident((400_001, 3), "f16"))
tilecli.mul(resident((301, 403), "e4m3")[:, 1:], 2)

for name in ("bf16", "f32", "f64", "c64"):
    for batch, order, columns in [((), 1029, 1031), ((), 333, 5), ((7,), 37, 19), ((5,), 11, 23), ((3,), 24, 40)]:
        a, b = resident((*batch, order, order), name), resident((*batch, order, columns), name)
        for routine in (tilecli.trmm, tilecli.trsm, tilecli.symm):
            routine(a, b, uplo="lower")
        tilecli.syrk(b)
        tilecli.inverse(tilecli.cholesky(a, uplo="lower", jitter=3))
    for order in (17, 61, 139):
        tilecli.cholesky(resident((133, order, order), name), uplo="lower", jitter=3)
for scheme in ("fp8-block", "mxfp4", "nvfp4"):
    tilecli.dequantize(tilecli.quantize(resident((131, 352), "bf16"), scheme=scheme))
for name in ("f32", "c64"):
    a, b = resident((2101, 2099), name), resident((2099, 2203), name)
    a[5:1000:300, ::2] *= 2.0**-40
    b[1::2, :70] *= 2.0**-40
    b[1::2, 999] *= 2.0**-40
    tilecli.gemm(a, b)
for name in ("f64", "c128"):
    a, b = resident((5001, 5119), name), resident((5119, 5003), name)
    b[77, 99] = np.inf
    tilecli.gemm(a, b)
    tilecli.gemm(a * abs(a), b)
    tilecli.syrk(a)
tilecli.trmm(resident((4302, 4301), "c128")[1:], resident((4301, 4400), "c128"), uplo="upper")
cupy.cuda.Device().synchronize()
print("every kernel ran")
