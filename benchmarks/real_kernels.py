"""PyTorch's kernels before the judge, on a GPU if there is one, each with the verdict that is due."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilecli
from suspects.chains import ATTENTION, CAUSAL
from suspects.rounding import BF16
from suspects.rowwise import LAYER_NORM, RMS_NORM
from suspects.suspect import values
from tilecli.errors import CheckError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}
PLAIN = {
    "allow_tf32": False,
    "allow_fp16_reduced_precision_reduction": False,
    "allow_bf16_reduced_precision_reduction": False,
}
RNG = np.random.default_rng(0)


def drawn(shape, name, data="normal", axis=-1):
    return torch.from_numpy(values(RNG, data, shape, np.float64, axis)).to(DEVICE, TYPES[name])


def on_host(tensor):
    tensor = tensor.cpu()
    return tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


@contextmanager
def matmul_settings(**settings):
    for name, value in settings.items():
        setattr(torch.backends.cuda.matmul, name, value)
    yield
    for name in settings:
        setattr(torch.backends.cuda.matmul, name, False)


def row(label, is_right, got, expression, intermediates=None, **operands):
    """Prints one verdict, and returns whether it is the one that is due."""
    arrays = {name: on_host(tensor) for name, tensor in operands.items()}
    try:
        found, passed = (
            tilecli.evaluate(expression, judge=on_host(got), intermediates=intermediates, backend="cpu", **arrays),
            True,
        )
    except CheckError as error:
        found, passed = error.details["judge"], False
    label += f", {intermediates} declared" if intermediates else ""
    given = ("pass" if passed else "fail") + ("" if passed == is_right else " (MISTAKEN)")
    cells = label, "pass" if is_right else "fail", given, f"{found.get('share', 0):.2g}", found.get("cause") or ""
    print(f"| {' | '.join(cells)} |", flush=True)
    return passed == is_right


def factors(name, data, m, k):
    if data == "constant":
        return torch.full((m, k), 0.1).to(DEVICE, TYPES[name]), torch.full((k, m), 0.7).to(DEVICE, TYPES[name])
    return drawn((m, k), name, data), drawn((k, m), name, "positive" if data == "cancelling" else data)


def products():
    for m, k in ((512, 2048), (64, 32768)):
        for data in ("normal", "positive", "cancelling", "graded", "constant"):
            case = f"{m}x{k}x{m} {data}"
            for name in ("f32", "bf16", "f16"):
                a, b = factors(name, data, m, k)
                yield row(f"matmul {name} {case}", True, a @ b, "a @ b", a=a, b=b)
            if DEVICE == "cuda" and data in ("normal", "positive"):
                yield from careless_products(case, partial(factors, data=data, m=m, k=k))


def careless_products(case, draw):
    """A setting is only a permission, so a result that it leaves unchanged is still right."""
    for name, setting, declared in (
        ("f32", "allow_tf32", "tf32"),
        ("bf16", "allow_bf16_reduced_precision_reduction", "bf16"),
        ("f16", "allow_fp16_reduced_precision_reduction", "f16"),
        ("f16", "allow_fp16_accumulation", "f16"),
    ):
        a, b = draw(name)
        with matmul_settings(**{setting: True}):
            got = a @ b
        is_unchanged = (got != a @ b).float().mean().item() < 0.05
        label = f"matmul {name} {case}, {setting}"
        yield row(label + " (not used)" * is_unchanged, is_unchanged, got, "a @ b", a=a, b=b)
        yield row(label, True, got, "a @ b", declared, a=a, b=b)


def solves():
    for name in ("f32", "f64"):
        x, b = drawn((768, 1024), name), drawn((768, 256), name)
        a = (x @ x.T).tril()
        a = a + a.tril(-1).T
        low = torch.linalg.cholesky(a)
        yield row(f"cholesky {name}", True, low, "cholesky(a)", a=a)
        yield row(
            f"solve_triangular {name}",
            True,
            torch.linalg.solve_triangular(low, b, upper=False),
            "trsm(a, b)",
            a=low,
            b=b,
        )
        yield row(f"cholesky_solve {name}", True, torch.cholesky_solve(b, low), "solve(a, b)", a=a, b=b)


def rows():
    for name in ("f32", "bf16", "f16"):
        for data in ("normal", "graded"):
            x = drawn((32, 4099), name, data)
            for label, got, expression in (
                ("softmax", x.softmax(-1), "softmax(x)"),
                ("layer_norm", functional.layer_norm(x, x.shape[1:]), LAYER_NORM),
                ("rms_norm", functional.rms_norm(x, x.shape[1:], eps=1e-6), RMS_NORM),
                ("gelu", functional.gelu(x), "gelu(x)"),
                ("silu", functional.silu(x), "silu(x)"),
            ):
                yield row(f"{label} {name} {data}", True, got, expression, x=x)


def attention():
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for name in ("f32", "bf16", "f16"):
        q, k, v = (drawn((1, 2, 384, 64), name) for _ in "qkv")
        for backend in fused[:1] if DEVICE == "cpu" else fused[1:2] if name == "f32" else fused:
            for expression in (ATTENTION, CAUSAL):
                label = f"{backend.name.lower()} {name}" + ", causal" * (expression == CAUSAL)
                try:
                    with sdpa_kernel(backend):
                        got = functional.scaled_dot_product_attention(q, k, v, is_causal=expression == CAUSAL)
                except RuntimeError:  # this build or GPU lacks that kernel
                    continue
                yield row(label, name == "f32", got, expression, q=q, k=k, v=v)
                if name != "f32":
                    yield row(label, True, got, expression, name, q=q, k=k, v=v)


def main():
    print(
        f"\n## PyTorch {torch.__version__} on {DEVICE}\n\n| Kernel | Due | Verdict | Share of the allowance | Cause |"
    )
    print(f"|{' --- |' * 5}")
    with matmul_settings(**PLAIN):
        verdicts = [*products(), *solves(), *rows(), *attention()]
    print(f"\n{sum(verdicts)} of {len(verdicts)} verdicts are as due")
