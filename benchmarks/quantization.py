"""`quantize` of a model as a whole process beside llm-compressor, and of CuPy arrays beside the copy rate."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import tilecli
from measure import cuda_copy_rate, cuda_seconds, has_backend, heading, installed, process, python, report, run_sections

# Each scheme, and llm-compressor's name for it.
PRESETS = {
    "fp8-block": "FP8_BLOCK",
    "fp8-row": "FP8_DYNAMIC",
    "mxfp8": "MXFP8",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}
# It prints the least of two times, neither of which has its imports.
PEER = """
import shutil, time
from llmcompressor import model_free_ptq
def once():
    shutil.rmtree("out", ignore_errors=True)
    began = time.perf_counter()
    model_free_ptq("model", "out", scheme=%r, ignore=["lm_head", "model.embed_tokens"], device="cpu")
    return time.perf_counter() - began
print(min(once(), once()))
"""
# The width, the width of keys and of the feed-forward layers, the number of blocks, and the size of the vocabulary.
SMOLLM2_135M, LLAMA_1B = (576, 192, 1536, 30, 49152), (2048, 512, 8192, 16, 128256)


def write_model(folder, width, keys, hidden, blocks, vocabulary):
    """Writes bf16 weights of a Llama's shapes, and returns their bytes."""
    layers = {"self_attn.q": (width, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    layers |= {"self_attn.o": (width, width), "mlp.gate": (hidden, width), "mlp.up": (hidden, width)}
    layers |= {"mlp.down": (width, hidden)}
    shapes = {f"model.layers.{n}.{name}_proj.weight": shape for n in range(blocks) for name, shape in layers.items()}
    shapes["model.embed_tokens.weight"] = vocabulary, width
    values, header, end = (np.random.default_rng(0).standard_normal(1 << 22) / 50).astype(ml_dtypes.bfloat16), {}, 0
    for name, (rows, columns) in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": [rows, columns],
            "data_offsets": [end, end := end + 2 * rows * columns],
        }
    text = json.dumps(header).encode().ljust(1 << 16)
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama", "dtype": "bfloat16"}')
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, values.nbytes):
            file.write(values.view("u1")[: end - start])
    return end


def race(sizes):
    with tempfile.TemporaryDirectory() as root:
        heading(f"quantize of a bf16 model of {write_model(Path(root, 'model'), *sizes) / 1e6:,.0f} MB, on cpu")

        def timed(*words):
            return process(words, root, 3, lambda: shutil.rmtree(Path(root, "out"), ignore_errors=True))

        copying, _ = timed("cp", "-r", "--reflink=never", "model", "out")
        for scheme, preset in PRESETS.items():
            block = ["--block", "64x64"] * (scheme == "fp8-block" and sizes[0] % 128 != 0)
            ours, peak = timed(
                "tilecli", "quantize", "model", "--scheme", scheme, *block, "-o", "out", "-q", "--backend", "cpu"
            )
            if installed("llmcompressor"):
                printed = subprocess.check_output(python(PEER % preset), cwd=root, stderr=subprocess.DEVNULL)
                report(scheme, ours, "model_free_ptq", float(printed.split()[-1]), 10, f"{peak:.0f} MiB")
            else:
                report(scheme, ours, "cp", copying, None, f"{peak:.0f} MiB")


def cuda():
    """Each call of `quantize` waits to learn whether the weight was finite, so its time includes Python's."""
    if not has_backend("cuda"):
        return
    import cupy

    def against_copy(case, work, nbytes):
        report(case, cuda_seconds(work), "copy", nbytes / cuda_copy_rate(), 0.9)

    for shape in ((16384, 16384), (16381, 16352)):
        heading(f"Block-scaled formats of {shape[0]}x{shape[1]} bf16 on cuda")
        x = tilecli.cast(cupy.random.standard_normal(shape, dtype="f4"), dtype="bf16")
        for scheme in PRESETS:
            members = tilecli.quantize(x, scheme=scheme)
            stored = sum(each.nbytes for each in members.values())
            reads, note = (2, "; two reads, one for the global scale") if scheme == "nvfp4" else (1, "")
            against_copy(
                f"quantize {scheme}{note}",
                lambda s=scheme, x=x: tilecli.quantize(x, scheme=s),
                reads * x.nbytes + stored,
            )
            against_copy(
                f"dequantize {scheme}", lambda m=members: tilecli.dequantize(m, dtype="bf16"), x.nbytes + stored
            )
        for block in ("1, 16", "1, 32", "128, 128"):
            text = f"x / (block_absmax(x, {block}) / 448)"
            against_copy(
                f"`{text}` to e4m3", lambda t=text, x=x: tilecli.evaluate(t, x=x, dtype="e4m3"), 1.5 * x.nbytes
            )


if __name__ == "__main__":
    run_sections(__doc__, small=lambda: race(SMOLLM2_135M), large=lambda: race(LLAMA_1B), cuda=cuda)
