"""Reductions, softmax and fused chains beside numexpr, SciPy, CuPy, PyTorch and torch.compile."""

import importlib
import itertools
import os
import tempfile
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

import tilecli
from elementwise import SQUARE, as_tensor, random_array
from measure import (
    cuda_copy_rate,
    cuda_seconds,
    has_backend,
    heading,
    host_seconds,
    installed,
    process,
    python,
    report,
    run_sections,
)
from tilecli.expressions.reader import names_in

STACK, ODD = (256, 1024, 1024), (20011, 13001)
VOCABULARIES = [(8192, 32000), (4096, 50257), (2048, 128256)]
LOAD = "import numpy as np; x = np.load('x.npy'); np.save('theirs.npy', "
SOFTMAX = "e = exp(x - row_max(x)); e / row_sum(e)"
LAYER_NORM = "d = x - row_mean(x); d * rsqrt(row_mean(d * d) + 1e-5)"
# Each is also valid Python over NumPy, CuPy and PyTorch, and numexpr's syntax.
CHAINS = {
    "normalise and scale": "(x - r) / c * y + 0.5",
    "polynomial": "((0.25 * x + 0.75) * x - 1.5) * x - 2 * y",
    "gated GELU": "0.5 * x * (1 + tanh(0.7978846 * (x + 0.044715 * x * x * x))) * y",
}


def _size(shape):
    return "x".join(map(str, shape))


def _chain_operands(library, shape, name):
    shapes = {"x": shape, "y": shape, "r": (shape[0], 1), "c": (1, shape[1])}
    return {key: random_array(library, each, name, seed) for seed, (key, each) in enumerate(shapes.items())}


def _evaluating(text, arrays, **options):
    """An expression refuses an operand that it does not use."""
    return partial(tilecli.evaluate, text, **{name: arrays[name] for name in names_in(text) & set(arrays)}, **options)


def _as_function(text, library):
    return eval(f"lambda x, y, r, c: {text}", {"tanh": library.tanh})


def _resident_cases():
    """Each case: the expression, its operand's shape and type, and its share of the copy rate."""
    for name in ("f32", "bf16", "e4m3"):
        for text in ("row_sum(x)", "col_sum(x)", "sum(x)", "row_max(x)", "col_absmax(x)", "block_absmax(x, 128, 128)"):
            # The second shape takes long enough to hide the call's own time.
            yield from ((text, shape, name, 0.95) for shape in [SQUARE, (1 << 16, 1 << 14)][: 1 + (name != "f32")])
    for shape in [(24001, 24001), (1 << 26, 3), (1 << 21, 128), (4, 1 << 26)]:
        for name in ("f32", "f16"):
            yield from ((text, shape, name, 0.95) for text in ("row_sum(x)", "col_sum(x)"))
    yield from ((text, SQUARE, "f64", 0.95) for text in ("row_sum(x)", "col_mean(x)"))
    for name in ("f32", "f16", "bf16"):
        for shape in [SQUARE, (1 << 16, 4096), (1 << 18, 1024), (1 << 21, 128), (1 << 16, 4099), *VOCABULARIES]:
            yield SOFTMAX, shape, name, 0.85
        yield f"x = tril(x, 0, -inf); {SOFTMAX}", (16, 4096, 4096), name, 0.85
        yield LAYER_NORM, (1 << 16, 4096), name, 0.85
        yield from ((f"{function}(x)", SQUARE, name, 0.85) for function in ("exp", "log", "tanh", "sigmoid"))


def _axis_cases():
    """Each case: the expression, its operand's shape and type, and its share of the copy rate."""
    for shape in (STACK, (301, 1001, 903)):
        for name in ("f32", "bf16"):
            for axis in ("0", "1", "2", "(0, 2)"):
                yield f"mean(x, axis={axis})", shape, name, 0.95
            for kind, axis in itertools.product(("var", "norm", "argmax"), (0, 2) if shape == STACK else (0,)):
                yield f"{kind}(x, axis={axis})", shape, name, 0.95
    for kind in ("var", "norm", "argmax"):
        yield f"{kind}(x, axis=0)", (128, 1024, 1024), "f64", 0.95
    for name in ("bf16", "e4m3"):
        yield from ((text, ODD, name, share) for text, share in (("sum(x, axis=0)", 0.95), ("softmax(x)", 0.85)))
    yield "softmax(x, axis=0)", SQUARE, "f32", 0.85


def _map_cases():
    for shape in (SQUARE, ODD):
        for name in ("f32", "bf16"):
            yield from ((text, shape, name, 0.85) for text in ("sin(x)", "erf(x)", "gelu(x)", "x % 0.7"))
            yield "int16(x * 99)", shape, name, 0.95
        yield from ((text, shape, "f32", 0.95) for text in ("x[1:, 1:] * 2", "x[::-1]", "reshape(x * 2, -1)"))
        yield "concat(-x[:, 4096:], x[:, :4096], axis=1)", shape, "f32", 0.95
        yield "reshape(x.T, -1)", shape, "f32", 0.85


def _against_the_copy_rate(cases):
    """Checks each case on a corner of its operand, and times it on the whole."""
    if not has_backend("cuda"):
        return
    import cupy

    heading(f"CUDA, operands on the device; the copy rate is {cuda_copy_rate() / 1e12:.2f} TB/s")
    operand = lru_cache(maxsize=1)(partial(random_array, cupy))
    for text, shape, name, share in cases():
        x = operand(shape, name)
        tilecli.evaluate(text, x=_corner(x), check=True)
        moved = x.nbytes + tilecli.evaluate(text, x=x).nbytes
        label = text.replace(SOFTMAX, "softmax").replace(LAYER_NORM, "layer norm")
        ours = cuda_seconds(partial(tilecli.evaluate, text, x=x))
        report(f"{label}, {name} {_size(shape)}", ours, "copy", moved / cuda_copy_rate(), share)


def _corner(x):
    if x.shape[-2] <= 64:
        return x[..., : 1 << 17]
    return x[:8, :32] if x.ndim > 2 else x[:32]


def resident_peers():
    if not (has_backend("cuda") and installed("torch")):
        return
    import cupy
    import torch

    heading(f"CUDA, {_size(SQUARE)} operands on the device")
    for name in ("f32", "f16"):
        arrays = _chain_operands(cupy, SQUARE, name)
        tensors = {key: as_tensor(array) for key, array in arrays.items()}
        for case, text in CHAINS.items():
            ours, eager = cuda_seconds(_evaluating(text, arrays)), _as_function(text, torch)
            report(f"{case}, {name}", ours, "CuPy", cuda_seconds(partial(_as_function(text, cupy), **arrays), 5), 2)
            report(f"{case}, {name}", ours, "PyTorch", cuda_seconds(partial(eager, **tensors), 5), 2)
        peers = {
            SOFTMAX: lambda x: torch.softmax(x, -1),
            "row_sum(x)": lambda x: x.sum(-1, dtype=torch.float32),
            "col_sum(x)": lambda x: x.sum(-2, dtype=torch.float32),
        }
        for text, peer in peers.items():
            case, ours = text.replace(SOFTMAX, "softmax"), cuda_seconds(partial(tilecli.evaluate, text, x=arrays["x"]))
            report(f"{case}, {name}", ours, "PyTorch", cuda_seconds(partial(peer, tensors["x"])), 0.95)
            if name == "f16":
                compiled = partial(torch.compile(peer, dynamic=False), tensors["x"])
                report(f"{case}, {name}", ours, "torch.compile", cuda_seconds(compiled), 0.95)


def in_memory():
    import numexpr
    from scipy.special import softmax

    shape = (8192, 8192)
    heading(f"CPU, {_size(shape)} f32 operands in memory")
    arrays = _chain_operands(np, shape, "f32")
    for case, text in CHAINS.items():
        ours = _evaluating(text, arrays, backend="cpu")
        top = {key: array[:64] for key, array in arrays.items()}
        np.testing.assert_allclose(ours()[:64], _as_function(text, np)(**top), rtol=1e-4, atol=1e-5)
        # numexpr would make the literals f64, so it gets them as f32 variables.
        words = text.replace("(", "( ").replace(")", " )").split()
        numbers = {f"k{n}": np.float32(word) for n, word in enumerate(words) if word[0].isdigit()}
        typed = " ".join(f"k{n}" if f"k{n}" in numbers else word for n, word in enumerate(words))
        seconds = host_seconds(ours)
        report(case, seconds, "numexpr", host_seconds(partial(numexpr.evaluate, typed, arrays | numbers), 3), 2)
        report(case, seconds, "copy", 1.5 * host_seconds(arrays["x"].copy, 3), 0.9)
    for extents in (shape, (1 << 24, 3), (1 << 20, 64)):
        x = random_array(np, extents, "f32")
        peers = {"row_sum(x)": partial(x.sum, -1), "col_sum(x)": partial(x.sum, -2), "amax(x)": x.max}
        for text, peer in (peers | {SOFTMAX: partial(softmax, x, -1)}).items():
            ours = host_seconds(partial(tilecli.evaluate, text, x=x, backend="cpu"))
            case = f"{text.replace(SOFTMAX, 'softmax')}, {_size(extents)}"
            report(case, ours, "SciPy" if text == SOFTMAX else "NumPy", host_seconds(peer, 3))


def from_files():
    heading(f"File to file, whole process: f32 {_size(SQUARE)}")
    cases = {
        "softmax": (
            ["eval", SOFTMAX, "x=x.npy"],
            "SciPy",
            f"from scipy.special import softmax; {LOAD}softmax(x, -1))",
            2.5,
        ),
        "sum by row": (["reduce", "sum", "x.npy", "--by", "row"], "NumPy", f"{LOAD}x.sum(-1, keepdims=True))", None),
        "sum by column": (["reduce", "sum", "x.npy", "--by", "col"], "NumPy", f"{LOAD}x.sum(-2, keepdims=True))", None),
    }
    _beside_scripts(cases, np.tile(random_array(np, (1024, SQUARE[1]), "f32"), (16, 1)))


def stack_from_files():
    heading(f"File to file, whole process: f32 {_size(STACK)}")
    scripts = {f"{kind}(x, axis=0)": (f"x.{kind}(0)", 2.5) for kind in ("sum", "mean", "std", "argmax")} | {
        "amax(x, axis=0)": ("x.max(0)", 2.5),
        "norm(x, axis=0)": ("np.linalg.norm(x, axis=0)", 2.5),
        "var(x, axis=(0, 2))": ("x.var((0, 2), 'f8')", None),
        "exp(x)[:10]": ("np.exp(x[:10])", None),
        "concat(-x[..., 512:], x[..., :512], axis=-1)": ("np.concatenate([-x[..., 512:], x[..., :512]], -1)", None),
    }
    cases = {text: (["eval", text, "x=x.npy"], "NumPy", f"{LOAD}{code})", aim) for text, (code, aim) in scripts.items()}
    _beside_scripts(cases, np.tile(random_array(np, (16, *STACK[1:]), "f32"), (16, 1, 1)))


def other_stacks():
    stacks = {"uint16": (500, 1201, 903), "f64": (2003, 255, 257), "bf16": (61, 3001, 2903), "f32": (65521, 4099)}
    for name, shape in stacks.items():
        heading(f"File to file, whole process: {name} {_size(shape)}")
        values = abs(random_array(np, (1_000_003,), "f32")) * 1000
        x = np.resize(tilecli.cast(values, dtype=name), shape)
        # NumPy saves bf16 as plain bytes, and would sum in it. Its f32 sums down a column are too rough to compare.
        given = "x.view(__import__('ml_dtypes').bfloat16)" if name == "bf16" else "x"
        codes = {"mean": f"{given}.mean(0, '{'f4' if name == 'bf16' else 'f8'}')", "amax": f"{given}.max(0)"}
        cases = {
            f"{kind}(x, axis=0)": (
                ["eval", f"{kind}(x, axis=0)", "x=x.npy", "--dtype", "f32"],
                "NumPy",
                f"{LOAD}{code}.astype('f4'))",
                2.5,
            )
            for kind, code in codes.items()
        }
        _beside_scripts(cases, x)


def _beside_scripts(cases, x):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        tilecli.save(f"{folder}/x.npy", x)
        os.sync()

        def timed(words, output):
            return process(words, folder, 3, before=lambda: Path(folder, output).unlink(missing_ok=True))

        for case, (words, peer, script, target) in cases.items():
            ours, peak = timed(["tilecli", *words, "-o", "ours.npy"], "ours.npy")
            theirs, _ = timed(python(script), "theirs.npy")
            got, want = (np.load(f"{folder}/{name}.npy", "r")[:64] for name in ("ours", "theirs"))
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5 * abs(want).max())
            report(case, ours, peer, theirs, target, f"{peak:.0f} MiB")


def _other_small_calls(x, y):
    alphas = itertools.count(2.5)
    return {
        "axpby with a new alpha each time": lambda: tilecli.axpby(x, y, alpha=next(alphas)),
        "axpby in place": partial(tilecli.axpby, x, y.copy(), alpha=0.5, in_place=True),
        "gemm": partial(tilecli.gemm, x, y.T),
    }


def small_call():
    heading("A small repeated Python call")
    for label in ["NumPy", "CuPy"][: 1 + has_backend("cuda")]:
        library = importlib.import_module(label.lower())
        x, y = (random_array(library, (16, 64), "f32", seed) for seed in range(2))
        for text in ("2 * x + y", SOFTMAX, "sum(x * y)"):
            operands = {"x": x, "y": y} if "y" in text else {"x": x}
            ours = host_seconds(partial(tilecli.evaluate, text, **operands), 2001)
            report(f"{text.replace(SOFTMAX, 'softmax')}, {label} arrays", ours, "the limit", 100e-6, 1)
        for case, call in _other_small_calls(x, y).items():
            report(f"{case}, {label} arrays", host_seconds(call, 2001), "the limit", 100e-6, 1)


if __name__ == "__main__":
    run_sections(
        __doc__,
        resident=partial(_against_the_copy_rate, _resident_cases),
        axes=partial(_against_the_copy_rate, _axis_cases),
        maps=partial(_against_the_copy_rate, _map_cases),
        peers=resident_peers,
        memory=in_memory,
        files=from_files,
        stack=stack_from_files,
        stacks=other_stacks,
        small=small_call,
    )
