"""Elementwise work beside NumPy, numexpr, CuPy and PyTorch: on a GPU, in memory and from file to file."""

import filecmp
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tilecli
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
from tilecli.api.interop import to_numpy
from tilecli.host import numpy_dtype
from tilecli_kernels.dtypes import BY_NAME

ALPHA, BETA = 0.7, -1.3
SQUARE, ODD, THIN = (16384, 16384), (12001, 12001), (1 << 26, 3)


def random_array(library, shape, name, seed=0):
    dtype = BY_NAME[name]
    parts = library.random.default_rng(seed).standard_normal((*shape, dtype.parts), dtype="f4")
    return tilecli.cast(parts.view("c8" if dtype.is_complex else "f4")[..., 0], dtype=name)


def as_tensor(array):
    import torch

    return torch.from_dlpack(array.view("u1")).view(getattr(torch, array.dtype.name))


def _resident_cases():
    """Each case: its name, the operands' shapes and types, the call, and its share of the copy rate."""
    axpby = partial(tilecli.axpby, alpha=ALPHA, beta=BETA)

    def per_row(x, v):
        return tilecli.sub(x, per_row=v)

    def per_col(x, v):
        return tilecli.mul(x, per_col=v)

    for name in ("f32", "bf16", "f16", "e4m3", "e5m2", "f64", "c64"):
        yield f"axpby {name}", [(SQUARE, name)] * 2, axpby, 0.95
    yield "axpby bf16, masked", [(SQUARE, "bf16")] * 2 + [(SQUARE, "e4m3")], lambda x, y, m: axpby(x, y, mask=m), 0.95
    yield "mul of three e4m3", [(SQUARE, "e4m3")] * 3, tilecli.mul, 0.95
    for source, target in [("f32", "bf16"), ("f32", "e4m3"), ("e4m3", "f32"), ("bf16", "e5m2"), ("f64", "f16")]:
        yield f"cast {source} to {target}", [(SQUARE, source)], partial(tilecli.cast, dtype=target), 0.95
    for name in ("f32", "bf16", "e4m3"):
        harder = 0.45 if name == "e4m3" else 0.85
        yield f"add a scalar, {name}", [(SQUARE, name)], lambda x: tilecli.add(x, 1.5), 0.95
        for shape in (SQUARE, ODD, THIN):
            size = "x".join(map(str, shape))
            yield f"sub per row, {name} {size}", [(shape, name), (shape[:1], name)], per_row, 0.95
            yield f"mul per column, {name} {size}", [(shape, name), (shape[1:], name)], per_col, 0.95
        yield f"div {name}", [(SQUARE, name)] * 2, tilecli.div, harder
        yield f"fma {name}", [(SQUARE, name)] * 3, tilecli.fma, harder
        for shape in (SQUARE, ODD):
            yield f"tril {name} {shape[0]}", [(shape, name)], tilecli.tril, harder
            yield f"transpose {name} {shape[0]}", [(shape, name)], tilecli.transpose, harder


def resident():
    if not has_backend("cuda"):
        return
    import cupy

    heading(f"CUDA, operands on the device; the copy rate is {cuda_copy_rate() / 1e12:.2f} TB/s")
    for case, operands, call, share in _resident_cases():
        arrays = [random_array(cupy, shape, name, seed) for seed, (shape, name) in enumerate(operands)]
        result = call(*arrays)
        corners = [to_numpy(array[(slice(64),) * array.ndim]) for array in arrays]
        assert to_numpy(result[:64, :64]).tobytes() == call(*corners).tobytes(), case
        moved = result.nbytes + sum(array.nbytes for array in arrays)
        report(case, cuda_seconds(partial(call, *arrays)), "copy", moved / cuda_copy_rate(), share)


def resident_peers():
    if not (has_backend("cuda") and installed("torch")):
        return
    import cupy
    import torch

    def plain(x, y):
        return ALPHA * x + BETA * y

    def widened(x, y):
        return plain(x.float(), y.float()).to(x.dtype)

    heading("CUDA, axpby on 16384x16384 operands on the device")
    for name in ("f32", "bf16", "e4m3"):
        x, y = (random_array(cupy, (16384, 16384), name, seed) for seed in range(2))
        tensors = [as_tensor(x), as_tensor(y)]
        peers = {"PyTorch": partial(widened if name == "e4m3" else plain, *tensors)}
        peers["torch.compile"] = partial(torch.compile(widened, dynamic=False), *tensors)
        if name == "f32":
            peers["CuPy"] = partial(plain, x, y)
        ours = cuda_seconds(partial(tilecli.axpby, x, y, alpha=ALPHA, beta=BETA))
        for peer, call in peers.items():
            report(name, ours, peer, cuda_seconds(call), 0.95)
    _casts_and_broadcasts()


def _casts_and_broadcasts():
    import cupy
    import torch

    def converted(x, dtype):
        return x.to(dtype)

    def scaled(x, v):
        return (x.float() * v.float()).to(x.dtype)

    def compare(case, ours, function, *arguments):
        torch.compiler.reset()  # after a few shapes it would stop compiling
        theirs = partial(torch.compile(function, dynamic=False), *arguments)
        assert torch.equal(as_tensor(ours()).view(torch.uint8), theirs().view(torch.uint8)), case
        report(case, cuda_seconds(ours), "torch.compile", cuda_seconds(theirs), 0.95)

    heading("CUDA, casts and broadcasts on the device")
    for source, target in [("f32", "bf16"), ("bf16", "e4m3"), ("e4m3", "f32")]:
        x, dtype = random_array(cupy, SQUARE, source), getattr(torch, BY_NAME[target].numpy_name)
        compare(f"cast {source} to {target}", partial(tilecli.cast, x, dtype=target), converted, as_tensor(x), dtype)
    for name, shape in [("f32", SQUARE), ("bf16", ODD), ("e4m3", ODD), ("e4m3", THIN)]:
        for axis, extents in {"row": (shape[0], 1), "column": (1, shape[1])}.items():
            x, v = random_array(cupy, shape, name), random_array(cupy, extents, name, 1)
            case = f"mul per {axis}, {name} {shape[0]}x{shape[1]}"
            compare(case, partial(tilecli.mul, x, v), scaled, as_tensor(x), as_tensor(v))


def in_memory():
    import numexpr

    heading("CPU, axpby on operands in memory")
    for name, count in [(name, 1 << 26) for name in ("f32", "f64", "f16", "bf16", "e4m3")] + [("f32", 1000)]:
        x, y = (random_array(np, (count,), name, seed) for seed in range(2))
        a, b = x.dtype.type(ALPHA), x.dtype.type(BETA)
        case, repeats = f"{name}, {count:,} elements", 3 if count > 1000 else 1001
        ours = host_seconds(partial(tilecli.axpby, x, y, alpha=ALPHA, beta=BETA, backend="cpu"), 2 * repeats + 1)
        theirs = host_seconds(lambda a=a, x=x, b=b, y=y: a * x + b * y, repeats)
        report(case, ours, "NumPy", theirs, 10 if x.itemsize < 4 else None)
        if x.itemsize >= 4:
            fused = partial(numexpr.evaluate, "a*x + b*y", {"a": a, "x": x, "b": b, "y": y})
            report(case, ours, "numexpr", host_seconds(fused, repeats))
        if x.itemsize >= 4 and count > 1000:
            report(case, ours, "copy", 1.5 * host_seconds(x.copy, repeats), 0.9)


_LOAD = "import numpy as np{imports}; x, y = (np.load(f'{{n}}.npy', {mode}).view('{type}') for n in 'xy'); "
_LOAD += f"a, b = x.dtype.type({ALPHA}), x.dtype.type({BETA}); "
_SCRIPTS = {
    "NumPy": ("", "None", "np.save('theirs.npy', a * x + b * y)"),
    "numexpr": (
        ", numexpr",
        "'r'",
        "numexpr.evaluate('a*x + b*y', out=np.lib.format.open_memmap('theirs.npy', 'w+', x.dtype, x.shape))",
    ),
    "CuPy": (", cupy", "None", "cupy.save('theirs.npy', a * cupy.asarray(x) + b * cupy.asarray(y))"),
}


def _script(peer, name):
    imports, mode, work = _SCRIPTS[peer]
    imports += ", ml_dtypes" * (name in ("bf16", "e4m3", "e5m2"))
    return python(_LOAD.format(imports=imports, mode=mode, type=BY_NAME[name].numpy_name) + work)


def from_files(names=("f32", "f64", "bf16", "e4m3")):
    heading("File to file, whole process: axpby on operands of 1 GiB")
    command = ["tilecli", "axpby", "x.npy", "y.npy", "--alpha", ALPHA, "--beta", BETA, "-o", "ours.npy"]
    gpu, f32_seconds = "f32" in names and has_backend("cuda"), None
    for name in names:
        with tempfile.TemporaryDirectory(dir=".") as folder:

            def timed(words, output, repeats=5, folder=folder):
                return process(words, folder, repeats, before=lambda: Path(folder, output).unlink(missing_ok=True))

            size = numpy_dtype(BY_NAME[name]).itemsize
            for seed, operand in enumerate("xy"):
                rows = random_array(np, (1024, 16384), name, seed)
                tilecli.save(f"{folder}/{operand}.npy", np.tile(rows, (64 // size, 1)))
            os.sync()
            ours, peak = timed(command, "ours.npy")
            targets = {"NumPy": 5} if size < 4 else {"NumPy": 2.5, "numexpr": 1}
            for peer, target in (targets | ({"CuPy": 4} if gpu and name == "f32" else {})).items():
                theirs, _ = timed(_script(peer, name), "theirs.npy", 1 if size < 4 else 3)
                assert size < 4 or filecmp.cmp(f"{folder}/ours.npy", f"{folder}/theirs.npy", shallow=False)
                report(name, ours, peer, theirs, target, f"{peak:.0f} MiB")
            if name == "f32":
                f32_seconds = ours
            if name == "f32" and gpu:
                on_gpu, peak = timed([*command, "--backend", "cuda"], "ours.npy", 3)
                report("f32, --backend cuda", on_gpu, "CuPy", theirs, note=f"{peak:.0f} MiB")
            if size < 4 and f32_seconds:
                report(name, ours, "tilecli, f32", f32_seconds, 0.77)


def small_file():
    heading("A small file, whole process")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        tilecli.save(f"{folder}/x.npy", random_array(np, (16, 16), "f32"))
        ours, _ = process(["tilecli", "axpby", "x.npy", "x.npy", "--alpha", 2, "-o", "z.npy"], folder, 15)
        report("axpby f32 16x16", ours, "import numpy", process(python("import numpy"), repeats=15)[0], 0.4)


if __name__ == "__main__":
    run_sections(__doc__, resident=resident, peers=resident_peers, memory=in_memory, files=from_files, small=small_file)
