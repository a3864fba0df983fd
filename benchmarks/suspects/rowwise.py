"""Right and wrong softmaxes, norms and activations."""

from functools import partial

import numpy as np
import scipy.special

from suspects.rounding import BF16, F16, F32, f32, through, truncated
from suspects.suspect import Suspect, values

LOG2E = F32(np.log2(np.e))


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
RIGHT = [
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
WRONG = [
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
