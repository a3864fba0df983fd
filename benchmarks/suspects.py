"""Right and wrong kernels, imitated in NumPy, on which the judge is tried. The tests take one seed of each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import scipy.linalg
import scipy.special

import tilecli
from tilecli.errors import CheckError

F16, BF16, F32, F64, E4M3 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ml_dtypes.float8_e4m3fn
DATA = ("normal", "positive", "cancelling", "graded")
LOG2E = F32(np.log2(np.e))


class Suspect(NamedTuple):
    name: str
    expression: str
    # From a generator and the kind of data, the operands by name.
    draw: Callable
    kernel: Callable
    intermediates: str | None = None

    def verdict(self, data, seed, **options):
        """Returns whether it passed, and the judge's details."""
        operands = self.draw(np.random.default_rng([seed, DATA.index(data)]), data)
        with np.errstate(all="ignore"):
            got = self.kernel(**operands)
        try:
            return True, tilecli.evaluate(
                self.expression, judge=got, intermediates=self.intermediates, **operands, **options
            )
        except CheckError as error:
            return False, error.details["judge"] | {"message": error.message}


def values(rng, data, shape, dtype, axis=-1):
    """Cancelling data is positive for half of the axis and negative for the rest; graded data spans 4 decades."""
    x = rng.standard_normal(shape)
    if data in ("positive", "cancelling"):
        x = abs(x)
    if data == "cancelling":
        np.moveaxis(x, axis, 0)[shape[axis] // 2 :] *= -1
    return (x * 10 ** rng.uniform(-3, 1, shape) if data == "graded" else x).astype(dtype)


def f32(x):
    return x.astype(F32)


def through(dtype, x):
    return x.astype(dtype).astype(F32)


def tf32(x, half=0x1000):
    return ((f32(x).view("u4") + half) & 0xFFFFE000).view(F32)


def truncated(x):
    return (f32(x).view("u4") & 0xFFFF0000).view(F32).astype(BF16)


def toward_zero(x):
    return np.where(abs(f32(x)) > abs(x), np.nextafter(f32(x), F32(0)), f32(x))


def changed(x, where, change):
    x[where] = change(x[where].copy())
    return x


# Products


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

# Solves


def triangular(rng, data, n=96):
    a = np.tril(values(rng, data, (n, n), F64), -1)
    return {"a": f32(a + np.diag(1 + abs(a).sum(1) / 2)), "b": values(rng, data, (n, 24), F32, 0)}


def definite(rng, data):
    given = triangular(rng, data)
    full = given["a"] @ given["a"].T
    return given | {"a": np.tril(full) + np.tril(full, -1).T}


def only_a(rng, data):
    return {"a": definite(rng, data)["a"]}


def substituted(a, b, keep=f32, reach=0):
    x = b.copy()
    for i in range(len(a)):
        x[i] = (x[i] - keep(a[i, reach:i]) @ keep(x[reach:i])) * (1 / a[i, i])
    return x


def by_inverted_blocks(a, b):
    x = b.copy()
    for i in range(0, len(a), 16):
        block = slice(i, i + 16)
        x[block] = scipy.linalg.inv(a[block, block]) @ (x[block] - a[block, :i] @ x[:i])
    return x


def factored(a, keep=f32):
    low = np.zeros_like(a)
    for j in range(len(a)):
        column = a[j:, j] - keep(low[j:, :j]) @ keep(low[j, :j])
        low[j:, j] = column / np.sqrt(column[0])
    return low


lower_solve = partial(scipy.linalg.solve_triangular, lower=True)
RIGHT += [
    Suspect("solve: LAPACK", "trsm(a, b)", triangular, lower_solve),
    Suspect("solve: by reciprocals", "trsm(a, b)", triangular, substituted),
    Suspect("solve: by inverted blocks", "trsm(a, b)", triangular, by_inverted_blocks),
    Suspect("solve: bf16 result", "trsm(a, b)", triangular, lambda a, b: lower_solve(a, b).astype(BF16)),
    Suspect(
        "solve: then a product",
        "x = trsm(a, b); transpose(x) @ x",
        triangular,
        lambda a, b: (x := lower_solve(a, b)).T @ x,
    ),
    Suspect("solve: LAPACK's Cholesky", "cholesky(a)", only_a, partial(scipy.linalg.cholesky, lower=True)),
    Suspect("solve: Cholesky by columns", "cholesky(a)", only_a, factored),
    Suspect("solve: definite", "solve(a, b)", definite, lambda a, b: scipy.linalg.solve(a, b, assume_a="pos")),
    Suspect("solve: whitening", "trsm(cholesky(a), b, uplo=lower)", definite, lambda a, b: lower_solve(factored(a), b)),
    Suspect("solve: inverse", "inverse(a)", only_a, scipy.linalg.inv),
    Suspect("solve: inverse by the factor", "inverse(a)", only_a, lambda a: (x := scipy.linalg.inv(factored(a))).T @ x),
    Suspect("solve: bf16 factor", "cholesky(a)", only_a, lambda a: factored(a).astype(BF16)),
    Suspect("solve: bf16 inverse", "inverse(a)", only_a, lambda a: scipy.linalg.inv(a).astype(BF16)),
]
WRONG += [
    Suspect("solve: TF32", "trsm(a, b)", triangular, partial(substituted, keep=tf32)),
    Suspect("solve: first column skipped", "trsm(a, b)", triangular, partial(substituted, reach=1)),
    Suspect("solve: transposed", "trsm(a, b)", triangular, partial(lower_solve, trans=1)),
    Suspect("solve: unit diagonal", "trsm(a, b)", triangular, partial(lower_solve, unit_diagonal=True)),
    Suspect("solve: Cholesky in TF32", "cholesky(a)", only_a, partial(factored, keep=tf32)),
    Suspect("solve: Cholesky, negated", "cholesky(a)", only_a, lambda a: 0 - factored(a)),
    Suspect("solve: Cholesky, all NaN", "cholesky(a)", only_a, lambda a: np.tril(a * np.nan)),
    Suspect("solve: one substitution of two", "solve(a, b)", definite, lambda a, b: lower_solve(factored(a), b)),
    Suspect("solve: truncating cast", "trsm(a, b)", triangular, lambda a, b: truncated(lower_solve(a, b))),
    Suspect("solve: truncated factor", "cholesky(a)", only_a, lambda a: truncated(factored(a))),
    Suspect("solve: inverse in bf16", "inverse(a)", only_a, lambda a: through(BF16, scipy.linalg.inv(a))),
    Suspect("solve: definite, all NaN", "solve(a, b)", definite, lambda a, b: b * np.nan),
    Suspect("solve: inverse of the diagonal", "inverse(a)", only_a, lambda a: np.diag(1 / np.diag(a))),
]

# Softmax, norms and activations


def rows(dtype, n=1000):
    return lambda rng, data: {"x": values(rng, data, (24, n), dtype)}


def one_by_one(x, dtype=F32):
    return f32(x.astype(dtype).cumsum(-1, dtype)[..., -1:])


def softmax(x, total=one_by_one, exp=np.exp):
    e = exp(f32(x) - f32(x).max(-1, keepdims=True))
    return e * (1 / total(e))


def online_softmax(x, rescales=True):
    peak, total = np.full((len(x), 1), -np.inf, F32), F32(0)
    for block in np.array_split(f32(x), 8, 1):
        new = np.maximum(peak, block.max(1, keepdims=True))
        total = total * (np.exp(peak - new) if rescales else 1) + np.exp(block - new).sum(1, keepdims=True)
        peak = new
    return np.exp(f32(x) - peak) / total


def layer_norm(x, total=one_by_one, ddof=0, eps=1e-5):
    x, n = f32(x), x.shape[-1]
    mean = total(x) / F32(n)
    scale = 1 / np.sqrt(total((x - mean) ** 2) / F32(n - ddof) + F32(eps))
    return x * scale - mean * scale


def welford(x):
    mean, squares = np.zeros((2, len(x), 1), F32)
    for count, column in enumerate(x.T[:, :, None], 1):
        step = column - mean
        mean = mean + step / F32(count)
        squares = squares + step * (column - mean)
    return (x - mean) / np.sqrt(squares / F32(x.shape[1]) + F32(1e-5))


def far_from_zero(rng, data):
    return {"x": rows(F32)(rng, data)["x"] + F32(1000)}


def one_pass(x):
    mean = x.mean(1, keepdims=True)
    return (x - mean) / np.sqrt(one_by_one(x * x) / F32(x.shape[1]) - mean * mean + F32(1e-5))


def rms_norm(x, total=one_by_one):
    return f32(x) / np.sqrt(total(f32(x) ** 2) / F32(x.shape[1]) + F32(1e-6))


def gelu(x):
    return F32(0.5) * f32(x) * (1 + scipy.special.erf(f32(x) * F32(0.5**0.5)))


def tanh_gelu(x):
    return F32(0.5) * x * (1 + np.tanh(F32(0.7978845608028654) * (x + F32(0.044715) * x * x * x)))


def silu(x):
    return f32(x) / (1 + np.exp2(-f32(x) * LOG2E))


LAYER_NORM = "d = x - row_mean(x); d * rsqrt(row_mean(d * d) + 1e-5)"
RMS_NORM = "x * rsqrt(row_mean(x * x) + 1e-6)"
TANH_GELU = "0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x**3)))"
LOG_SOFTMAX = "d = x - row_max(x); d - log(row_sum(exp(d)))"
in_f16 = partial(one_by_one, dtype=F16)
RIGHT += [
    Suspect("softmax: one by one", "softmax(x)", rows(F32, 8000), softmax),
    Suspect("softmax: through exp2", "softmax(x)", rows(F32), partial(softmax, exp=lambda x: np.exp2(x * LOG2E))),
    Suspect("softmax: online", "softmax(x)", rows(BF16), lambda x: online_softmax(x).astype(BF16)),
    Suspect("softmax: without a shift", "softmax(x)", rows(F32), lambda x: np.exp(x) / one_by_one(np.exp(x))),
    Suspect("softmax: logarithm", LOG_SOFTMAX, rows(F32), lambda x: scipy.special.log_softmax(x, 1)),
    Suspect("norm: layer", LAYER_NORM, rows(F32), layer_norm),
    Suspect("norm: layer, bf16", LAYER_NORM, rows(BF16), lambda x: layer_norm(x).astype(BF16)),
    Suspect("norm: Welford, far from zero", LAYER_NORM, far_from_zero, welford),
    Suspect("norm: RMS", RMS_NORM, rows(F16), lambda x: rms_norm(x).astype(F16)),
    Suspect("norm: sums of columns", "col_sum(x)", rows(F32), lambda x: x.sum(0, keepdims=True)),
    Suspect("activation: GELU", "gelu(x)", rows(F32), gelu),
    Suspect("activation: GELU, bf16", "gelu(x)", rows(BF16), lambda x: gelu(x).astype(BF16)),
    Suspect("activation: GELU by tanh", TANH_GELU, rows(F32), tanh_gelu),
    Suspect("activation: SiLU through exp2", "silu(x)", rows(F32), silu),
    Suspect(
        "activation: SiLU, each step in bf16",
        "silu(x)",
        rows(BF16),
        lambda x: x * (1 / (1 + np.exp(-f32(x)))).astype(BF16),
        "bf16",
    ),
    Suspect("activation: rotation", "sin(x) * x + cos(x)", rows(F32), lambda x: np.cos(x) + x * np.sin(x)),
]
WRONG += [
    Suspect("softmax: f16 sum", "softmax(x)", rows(F16), lambda x: softmax(x, in_f16).astype(F16)),
    Suspect("softmax: online, never rescaled", "softmax(x)", rows(F32), partial(online_softmax, rescales=False)),
    Suspect(
        "softmax: tail left out", "softmax(x)", rows(F32), partial(softmax, total=lambda e: one_by_one(e[:, :896]))
    ),
    Suspect(
        "softmax: bf16 exponentials",
        "softmax(x)",
        rows(BF16),
        lambda x: softmax(x, exp=lambda d: through(BF16, np.exp(d))).astype(BF16),
    ),
    Suspect("softmax: truncating cast", "softmax(x)", rows(BF16), lambda x: truncated(softmax(x))),
    Suspect("norm: n - 1", LAYER_NORM, rows(F32), partial(layer_norm, ddof=1)),
    Suspect("norm: another epsilon", LAYER_NORM, rows(F32), partial(layer_norm, eps=1e-2)),
    Suspect("norm: one pass, far from zero", LAYER_NORM, far_from_zero, one_pass),
    Suspect("norm: f16 sum", RMS_NORM, rows(F16), lambda x: rms_norm(x, in_f16).astype(F16)),
    Suspect("activation: tanh for erf", "gelu(x)", rows(F32), tanh_gelu),
    Suspect("activation: GELU, rounded twice", "gelu(x)", rows(F32), lambda x: gelu(x).astype(F16).astype(BF16)),
    Suspect(
        "activation: SiLU, each step in bf16",
        "silu(x)",
        rows(BF16),
        lambda x: x * (1 / (1 + np.exp(-f32(x)))).astype(BF16),
    ),
]

# Attention, and other chains


def heads(dtype, n=160):
    def draw(rng, data):
        scale = 0.25 if data == "graded" else 1  # or one key would take all the weight
        q, k = (values(rng, "normal" if data == "cancelling" else data, (2, n, 64), F32) * scale for _ in "qk")
        return {"q": q.astype(dtype), "k": k.astype(dtype), "v": values(rng, data, (2, n, 64), dtype, 1)}

    return draw


def flash(q, k, v, keep=f32, reach=None, rescales=True, scale=0.125, factor=f32, keys=None):
    peak, total, out = F32(-1e30), F32(0), F32(0)
    for start in range(0, keys or k.shape[1], 32):
        block = slice(start, min(start + 32, keys or k.shape[1]))
        scores = factor(q) @ factor(k)[:, block].swapaxes(1, 2) * F32(scale * LOG2E)
        if reach is not None:
            scores = np.where(np.tri(*scores.shape[1:], reach - start, bool), scores, -np.inf)
        new = np.maximum(peak, scores.max(2, keepdims=True))
        p, shrink = np.exp2(scores - new), np.exp2(peak - new)
        total = total * shrink + p.sum(2, keepdims=True)
        out, peak = out * (shrink if rescales else 1) + f32(keep(p)) @ factor(v)[:, block], new
    return (out / total).astype(q.dtype)


def eager(q, k, v):
    scores = through(BF16, through(BF16, f32(q) @ f32(k).swapaxes(1, 2)) * F32(0.125))
    return (through(BF16, softmax(scores)) @ f32(v)).astype(BF16)


def layers(rng, data):
    given = factors(F32, 256, 32, 192)(rng, data)
    return given | {"b": given["b"] / F32(16), "c": values(rng, data, (192, 40), F32, 0)}


def with_bias(rng, data):
    return factors(BF16, 256)(rng, data) | {"c": values(rng, data, (1, 40), BF16)}


SCALED, long_factors = "a @ b * 0.3 + 1", factors(F32, 32768, 24, 24)
ATTENTION = "softmax(q @ transpose(k) * 0.125) @ v"
CAUSAL = "softmax(tril(q @ transpose(k) * 0.125, 0, -inf)) @ v"
to_bf16 = partial(through, BF16)
RIGHT += [
    Suspect("attention: flash, f32", ATTENTION, heads(F32), flash),
    Suspect("attention: flash, f32 inside", CAUSAL, heads(BF16), partial(flash, reach=0)),
    Suspect("attention: flash, bf16", ATTENTION, heads(BF16), partial(flash, keep=to_bf16), "bf16"),
    Suspect(
        "attention: flash, f16, causal", CAUSAL, heads(F16), partial(flash, keep=partial(through, F16), reach=0), "f16"
    ),
    Suspect("attention: flash, TF32", ATTENTION, heads(F32), partial(flash, keep=tf32, factor=tf32), "tf32"),
    Suspect("attention: each step in bf16", ATTENTION, heads(BF16), eager, "bf16"),
    Suspect("chain: long, then a bias", SCALED, long_factors, lambda a, b: stepwise(a, b, 4) * F32(0.3) + 1),
    Suspect("chain: two layers", "gelu(a @ b) @ c", layers, lambda a, b, c: stepwise(gelu(stepwise(a, b)), c)),
    Suspect(
        "chain: two layers, bf16",
        "relu(a @ b) @ c",
        layers,
        lambda a, b, c: to_bf16(np.maximum(to_bf16(a) @ to_bf16(b), 0)) @ to_bf16(c),
        "bf16",
    ),
    Suspect(
        "chain: bias and ReLU",
        "relu(a @ b + c)",
        with_bias,
        lambda a, b, c: np.maximum(aligned(a, b) + f32(c), 0).astype(BF16),
    ),
]
WRONG += [
    Suspect("attention: bf16 weights", ATTENTION, heads(BF16), partial(flash, keep=to_bf16)),
    Suspect("attention: TF32", ATTENTION, heads(F32), partial(flash, keep=tf32, factor=tf32)),
    Suspect("attention: sees one key ahead", CAUSAL, heads(BF16), partial(flash, keep=to_bf16, reach=1), "bf16"),
    Suspect("attention: never rescaled", ATTENTION, heads(BF16), partial(flash, keep=to_bf16, rescales=False), "bf16"),
    Suspect("attention: last keys dropped", ATTENTION, heads(F16), partial(flash, keys=156), "f16"),
    Suspect("attention: scale of 1/sqrt(128)", ATTENTION, heads(F16), partial(flash, scale=128**-0.5), "f16"),
    Suspect(
        "attention: padding not masked",
        ATTENTION,
        heads(F32),
        lambda q, k, v: flash(q, *(np.pad(x, ((0, 0), (0, 32), (0, 0))) for x in (k, v))),
    ),
    Suspect(
        "chain: two layers, TF32", "gelu(a @ b) @ c", layers, lambda a, b, c: tf32(gelu(tf32(a) @ tf32(b))) @ tf32(c)
    ),
    Suspect("chain: TF32, long, then a bias", SCALED, long_factors, lambda a, b: tf32(a) @ tf32(b) * F32(0.3) + 1),
    Suspect(
        "chain: rounded before the bias",
        "a @ b + c",
        with_bias,
        lambda a, b, c: (to_bf16(plain(a, b)) + f32(c)).astype(BF16),
    ),
]
