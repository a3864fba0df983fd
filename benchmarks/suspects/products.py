"""Right and wrong matrix products."""

from functools import partial

import numpy as np

from suspects.rounding import BF16, E4M3, F16, F32, F64, f32, tf32, through, toward_zero, truncated
from suspects.suspect import Suspect, values


def changed(x, where, change):
    x[where] = change(x[where].copy())
    return x


def factors(dtype, k=1024, m=48, n=40):
    def draw(rng, data):
        b = values(rng, "positive" if data == "cancelling" else data, (k, n), dtype)
        return {"a": values(rng, data, (m, k), dtype), "b": b}

    return draw


def complex_factors(rng, data):
    first, second = (factors(F32, 512)(rng, data) for _ in range(2))
    return {name: (first[name] + 1j * second[name]).astype("c8") for name in "ab"}


def stepwise(a, b, step=1, keep=f32):
    total, a, b = 0.0, a.astype(F64), b.astype(F64)
    for k in range(0, len(b), step):
        total = keep(total + a[:, k : k + step] @ b[k : k + step])
    return f32(total)


def aligned(a, b):
    """As an H100's tensor cores: 16 products and the sum are cut to 25 bits below the largest, added, and cut again."""
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), 16):
        terms = np.concatenate([a[:, k : k + 16, None].astype(F64) * b[k : k + 16].astype(F64), total[:, None]], 1)
        unit = np.ldexp(1.0, np.frexp(abs(terms).max(1, keepdims=True))[1] - 26)
        total = toward_zero((np.trunc(terms / unit) * unit).sum(1)).astype(F64)
    return f32(total)


def split_k(a, b, parts=8, keep=f32):
    pieces = zip(np.array_split(f32(a), parts, 1), np.array_split(f32(b), parts), strict=True)
    return sum(f32(keep(x @ y)) for x, y in pieces)


def three_tf32(a, b):
    (a1, a2), (b1, b2) = ((tf32(x), tf32(x - tf32(x))) for x in (a, b))
    return a1 @ b2 + a2 @ b1 + a1 @ b1


def split_f16(a, b):
    """As tilecli's f32 on Hopper: two f16 slices, whose leading product is summed 64 terms at a time."""

    def slices(x, axis):
        scale = np.ldexp(1.0, 14 - np.frexp(abs(x).max(axis, keepdims=True))[1])
        high = (x * scale).astype(F16).astype(F64)
        return high / scale, ((x * scale - high) * 2048).astype(F16).astype(F64) / 2048 / scale

    (a1, a2), (b1, b2) = slices(a, 1), slices(b, 0)
    leading = sum(aligned(a1[:, k : k + 64], b1[k : k + 64]) for k in range(0, len(b), 64))
    return leading + stepwise(np.hstack([a1, a2]), np.vstack([b2, b1]), 16, toward_zero)


def residues(a, b):
    """As tilecli's f64 on Hopper: each line is rounded to 2^-53.6 of its norm, and the rest is exact."""

    def on_grid(x, axis):
        unit = (np.linalg.norm(x, axis=axis, keepdims=True) * 2**-53.6).astype(np.longdouble)
        return np.rint(x / unit) * unit

    return (on_grid(a, 1) @ on_grid(b, 0)).astype(F64)


def gauss_product(a, b):
    first, second = a.real @ b.real, a.imag @ b.imag
    return (first - second + 1j * ((a.real + a.imag) @ (b.real + b.imag) - first - second)).astype("c8")


def plain(a, b):
    return f32(a) @ f32(b)


def product(name, dtype, kernel, intermediates=None, **sizes):
    return Suspect(f"product: {name}", "a @ b", factors(dtype, **sizes), kernel, intermediates)


RIGHT = [
    product("BLAS", F32, plain),
    product("one by one", F32, stepwise),
    product("backwards", F32, lambda a, b: stepwise(a[:, ::-1], b[::-1])),
    product("without FMA", F32, lambda a, b: (a[:, :, None] * b).cumsum(1)[:, -1], k=300),
    product("split-K", F32, split_k),
    product("eight lanes", F32, lambda a, b: sum(stepwise(a[:, j::8], b[j::8]) for j in range(8))),
    product("pairwise", F32, lambda a, b: (a[:, None] * b.T).sum(-1)),
    product("three TF32 products", F32, three_tf32),
    product("two f16 slices", F32, split_f16),
    product("in f64", F32, lambda a, b: f32(a.astype(F64) @ b.astype(F64))),
    product("long", F32, lambda a, b: stepwise(a, b, 4), k=16384, m=24, n=24),
    product("f64 BLAS", F64, lambda a, b: a @ b),
    product("f64 residues", F64, residues),
    product("bf16 result", BF16, lambda a, b: plain(a, b).astype(BF16)),
    product("truncating tensor cores", BF16, partial(stepwise, step=16, keep=toward_zero)),
    product("aligning tensor cores", F16, aligned),
    product("fp8 operands", E4M3, lambda a, b: aligned(a, b).astype(BF16)),
    product("declared TF32", F32, lambda a, b: aligned(tf32(a), tf32(b)), "tf32"),
    product("declared truncated TF32", F32, lambda a, b: tf32(a, 0) @ tf32(b, 0), "tf32"),
    product("declared bf16 factors", F32, lambda a, b: through(BF16, a) @ through(BF16, b), "bf16"),
    product("declared f16 sums", F16, partial(stepwise, step=16, keep=lambda x: x.astype(F16)), "f16"),
    product(
        "declared bf16 split-K", BF16, lambda a, b: split_k(a, b, keep=lambda x: x.astype(BF16)).astype(BF16), "bf16"
    ),
    Suspect("product: three real ones for a complex", "a @ b", complex_factors, gauss_product),
]
WRONG = [
    product("TF32", F32, lambda a, b: tf32(a) @ tf32(b)),
    product("TF32, short", F32, lambda a, b: tf32(a) @ tf32(b), k=8),
    product("TF32, long", F32, lambda a, b: tf32(a) @ tf32(b), k=32768, m=24, n=24),
    product("truncated TF32", F32, lambda a, b: tf32(a, 0) @ tf32(b, 0)),
    product("bf16 factors, TF32 declared", F32, lambda a, b: through(BF16, a) @ through(BF16, b), "tf32"),
    product("f64 in f32", F64, lambda a, b: plain(a, b).astype(F64)),
    product("f16 sums", BF16, lambda a, b: stepwise(a, b, 16, lambda x: x.astype(F16)).astype(BF16)),
    product("bf16 split-K", BF16, lambda a, b: split_k(a, b, keep=lambda x: x.astype(BF16)).astype(BF16)),
    product("f16 split-K", F16, lambda a, b: split_k(a, b, keep=lambda x: x.astype(F16)).astype(F16)),
    product("last term dropped", BF16, lambda a, b: plain(a[:, :-1], b[:-1]).astype(BF16)),
    product("last term dropped, long", BF16, lambda a, b: plain(a[:, :-1], b[:-1]), k=32768, m=24, n=24),
    product("a middle term dropped", F32, lambda a, b: np.delete(a, 500, 1) @ np.delete(b, 500, 0)),
    product("tail of K dropped", F32, lambda a, b: a[:, :992] @ b[:992], k=1000),
    product("truncating cast", BF16, lambda a, b: truncated(plain(a, b))),
    product("rounded twice", BF16, lambda a, b: plain(a, b).astype(F16).astype(BF16)),
    product("rounded twice, long", BF16, lambda a, b: plain(a, b).astype(F16).astype(BF16), k=32768, m=32, n=32),
    product("one element off by 1%", F32, lambda a, b: changed(a @ b, (7, 9), lambda x: x + 0.01 * (a @ b).std())),
    product("transposed tile", F32, lambda a, b: changed(a @ b, np.s_[16:32, 8:24], np.transpose)),
    product("last row unwritten", F32, lambda a, b: changed(a @ b, -1, np.zeros_like)),
    product("last columns NaN", F16, lambda a, b: changed(plain(a, b), np.s_[:, 32:], lambda x: x * np.nan)),
    product("scaled by 1.001", F32, lambda a, b: a @ b * F32(1.001)),
    Suspect("product: conjugated", "a @ b", complex_factors, lambda a, b: a.conj() @ b),
]
