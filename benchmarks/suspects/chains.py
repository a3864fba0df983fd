"""Right and wrong attention, and other chains that contain products."""

from functools import partial

import numpy as np

from suspects.products import aligned, factors, plain, stepwise
from suspects.rounding import BF16, F16, F32, f32, tf32, through
from suspects.rowwise import LOG2E, gelu, softmax
from suspects.suspect import Suspect, values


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
RIGHT = [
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
WRONG = [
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
