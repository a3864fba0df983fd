"""The matrix routines beside cuBLAS, PyTorch, SciPy and a CuPy script. Errors are relative, in the Frobenius norm."""

import ctypes
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tilecli
from families import FAMILIES, family
from measure import alone, cuda_seconds, has_backend, heading, installed, process, python, report, run_sections
from tilecli.system import clock
from tilecli.system.threads import core_count

TYPES = {"f32": "f4", "f64": "f8", "c64": "c8", "c128": "c16"}
PREFIXES = {"f32": "s", "f64": "d", "c64": "c", "c128": "z"}
ROUTINES = ("trmm", "trsm", "symm", "syrk")
# The columns of a result, or rows of a rank update's, that are compared with a reference.
SAMPLE = 64
# For the longer tables: an easy family, two graded ones, and the hardest.
FEW_FAMILIES = "dominant", "kernel", "hessian", "narrow_kernel"


def operands(xp, routine, name, order, columns, batch=()):
    """A is dense, so every routine has to ignore a triangle. A solve's is well conditioned."""
    rng = xp.random.default_rng(0)
    draw = rng.standard_normal

    def matrix(*shape):
        values = draw((*batch, *shape), dtype="f4" if name in ("f32", "c64") else "f8")
        return values + 1j * draw(values.shape, dtype=values.dtype) if name[0] == "c" else values

    a, b = matrix(order, 1 if routine == "syrk" else order), matrix(order, columns)
    if routine == "trsm":
        a = a / order + 2 * xp.eye(order, dtype=a.dtype)
    return a.astype(TYPES[name], copy=False), b.astype(TYPES[name], copy=False)


def ours(routine, a, b, **options):
    if routine == "syrk":
        return partial(tilecli.syrk, b, uplo="lower", **options)
    return partial(getattr(tilecli, routine), a, b, **options, **({} if routine == "gemm" else {"uplo": "lower"}))


def _leading(xp, x, axis):
    """The 18 bits below the first of each line's largest element, whose products f64 sums exactly."""
    unit = xp.exp2(xp.floor(xp.log2(xp.maximum(abs(x).max(axis, keepdims=True), 1e-280))) - 17)
    return xp.rint(x / unit) * unit


def distance(xp, a, b, given, mask=lambda x: x):
    """From a b to `given`, relative to that. The product is formed in parts, so that its own error does not count."""
    a_lead, b_lead = _leading(xp, a, -1), _leading(xp, b, -2)
    difference = (a_lead @ b_lead - given) + (a_lead @ (b - b_lead) + (a - a_lead) @ b)
    return float(xp.linalg.norm(mask(difference).ravel()) / xp.linalg.norm(mask(given).ravel()))


def error(xp, routine, a, b, result):
    """For a solve, of its residual."""
    wide = "c16" if b.dtype.kind == "c" else "f8"
    got, a, sample = result[..., :SAMPLE].astype(wide), a.astype(wide), b[..., :SAMPLE].astype(wide)
    if routine == "syrk":
        return distance(xp, b.astype(wide), b[..., :SAMPLE, :].astype(wide).swapaxes(-1, -2), got, xp.tril)
    if routine == "trsm":
        return distance(xp, xp.tril(a), got, sample)
    meant = {"gemm": a, "trmm": xp.tril(a), "symm": xp.tril(a) + xp.tril(a, -1).swapaxes(-1, -2)}[routine]
    return distance(xp, meant, sample, got)


def with_cublas(routine, name, a, b):
    """cuBLAS's own routine on the same arrays; it sees those in C order transposed. Its solve works in place."""
    import cupy

    from tilecli.backend import registry
    from tilecli_cuda.matrix.cublas import cublas_of

    call = cublas_of(registry.choose("cuda").device).call
    order, columns = b.shape[-2:]
    out = cupy.zeros_like(b, shape=(order, order)) if routine == "syrk" else b.copy("K")
    scalars = np.array([1, 0], b.dtype)
    one, zero = (ctypes.c_void_p(scalars.ctypes.data + n * b.itemsize) for n in range(2))
    at_a, at_b, at_out = (ctypes.c_void_p(array.data.ptr) for array in (a, b, out))
    right = upper = transposed = 1
    factors, result = (one, at_a, order, at_b, columns), (at_out, out.shape[-1])
    arguments = {
        "gemm": (0, 0, columns, order, order, one, at_b, columns, at_a, order, zero, *result),
        "trmm": (right, upper, 0, 0, columns, order, *factors, *result),
        "trsm": (right, upper, 0, 0, columns, order, one, at_a, order, *result),
        "symm": (right, upper, columns, order, *factors, zero, *result),
        "syrk": (upper, transposed, order, columns, one, at_b, columns, zero, *result),
    }[routine]
    if not b.flags.c_contiguous:
        factors, result = (one, at_a, order, at_b, order), (at_out, order)
        arguments = {
            "gemm": (0, 0, order, columns, order, *factors, zero, *result),
            "trmm": (0, 0, 0, 0, order, columns, *factors, *result),
            "trsm": (0, 0, 0, 0, order, columns, one, at_a, order, *result),
            "symm": (0, 0, order, columns, *factors, zero, *result),
            "syrk": (0, 0, order, columns, one, at_b, order, zero, *result),
        }[routine]
    lists = [cupy.arange(len(x), dtype="u8") * x.strides[0] + x.data.ptr for x in (a, out)]
    if b.ndim == 3:
        at_a, at_out = (ctypes.c_void_p(addresses.data.ptr) for addresses in lists)
        arguments = (right, upper, 0, 0, columns, order, one, at_a, order, at_out, columns, len(b))

    def work(alive=(scalars, lists)):
        call(f"{PREFIXES[name].upper()}{routine}{'Batched' if b.ndim == 3 else '_v2'}", *arguments)
        return out

    return work


def rested(work, products):
    """Long products run at the clock that the power limit leaves, so each side starts from an idle GPU."""
    if products >= 1 << 36:
        time.sleep(0.05)
    return cuda_seconds(work, 5 if products >= 1 << 38 else 15)


def routes_of(work):
    """Names the main route, with the share of it that was done again."""
    with clock.Clock().running() as job:
        work()
    main = job.route_shares()[0]
    return main["route"] + f", {main['redone']:.2g} redone" * (main["redone"] > 0)


def time_beside_cublas(routine, name, a, b, target=None, label=""):
    """Reports a case, and returns its ratio."""
    import cupy

    works = ours(routine, a, b), with_cublas(routine, name, a, b)
    errors = "errors {:.1e} and {:.1e}".format(*(error(cupy, routine, a, b, work()) for work in works))
    mine, theirs = rested(works[0], b.size * b.shape[-2]), rested(works[1], b.size * b.shape[-2])
    case = f"{routine} {name} {'x'.join(map(str, b.shape))} {label}".rstrip()
    report(case, mine, "cuBLAS", theirs, target, f"{routes_of(works[0])}; {errors}")
    return theirs / mine


def beside_cublas(routine, name, order, columns, target, batch=()):
    import cupy

    time_beside_cublas(routine, name, *operands(cupy, routine, name, order, columns, batch), target)


def on_families(name, order, names=FAMILIES, routines=ROUTINES, layout="C"):
    """Crosses the families with the routines. Fortran order is C order's other side, with an upper triangle."""
    import cupy

    ratios = {}
    for kind in names:
        a, b = (cupy.asarray(x, order=layout) for x in family(kind, cupy, order, TYPES[name]))
        for routine in routines:
            left = a + cupy.tril(a, -1).T if routine == "gemm" else a
            least = 2 if order >= 8192 and name in ("f32", "c64") else 0.95
            label = f"{kind}, {layout} order"
            ratios[routine, kind] = time_beside_cublas(routine, name, cupy.asarray(left, order=layout), b, least, label)
    worst = min(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    print(f"| **{name} {order}, {layout} order** | | | | mean {mean:.2f}; {ratios[worst]:.2f} on {' '.join(worst)} | |")


def _real_matrices(real, complex_):
    heading(f"{real} and {complex_} on CUDA, on matrices as applications make them")
    on_families(real, 8192)
    on_families(real, 4099, FEW_FAMILIES)
    on_families(real, 2048)
    on_families(real, 8192, FEW_FAMILIES, layout="F")
    on_families(real, 8192, FEW_FAMILIES, routines=["gemm"])
    on_families(complex_, 8192, FEW_FAMILIES)


def single():
    _real_matrices("f32", "c64")


def double():
    _real_matrices("f64", "c128")


def thin():
    heading("Tall, wide and batched on CUDA")
    beside_cublas("trsm", "c64", 8192, 64, 3)
    for name in ("f32", "f64"):
        for order, columns in ((8192, 1), (7001, 17), (8192, 64), (8192, 512), (1000, 1000), (256, 262144)):
            for routine in ROUTINES:
                beside_cublas(routine, name, order, columns, 3 if routine == "trsm" and columns == 64 else 0.95)
        for batch, order in ((4096, 64), (65536, 16), (1 << 20, 4), (256, 200)):
            beside_cublas("trsm", name, order, order, 3, (batch,))


def beside_torch(routine, name, order, columns, target, batch=()):
    import cupy
    import torch

    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[name]
    theirs = [torch.as_tensor(x).to(dtype) for x in operands(cupy, routine, "f32", order, columns, batch)]
    exact = [cupy.asarray(x.float()) for x in theirs]
    a, b = theirs
    peer = {
        "trmm": lambda: torch.tril(a) @ b,
        "syrk": lambda: torch.tril(b @ b.mT),
        "gemm": lambda: a @ b,
        "trsm": lambda: torch.linalg.solve_triangular(a, b, upper=False),
    }[routine]
    work = ours(routine, *(tilecli.cast(x, dtype=name) for x in exact))
    results = tilecli.cast(work(), dtype="f32"), cupy.asarray(peer().float())
    errors = "errors {:.1e} and {:.1e}".format(*(error(cupy, routine, *exact, result) for result in results))
    case = f"{routine} {name} {'x'.join(map(str, (*batch, order, columns)))}"
    report(case, rested(work, order**3), "PyTorch", rested(peer, order**3), target, errors)


def beside_scaled_mm(order):
    """PyTorch's fp8 product sums on the 8-bit tensor cores, which keep fewer bits than f32 has."""
    import cupy
    import torch

    a, b = (torch.randn(order, order, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")
    works = partial(tilecli.gemm, a, b.T), partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.float32)
    exact = [cupy.asarray(x.float()) for x in (a, b.T)]
    errors = "errors {:.1e} and {:.1e}".format(*(error(cupy, "gemm", *exact, cupy.asarray(work())) for work in works))
    report(
        f"gemm e4m3 {order}x{order}", rested(works[0], order**3), "_scaled_mm", rested(works[1], order**3), None, errors
    )


def pytorch():
    heading("16-bit types and batches on CUDA, beside a dense product with its mask")
    for name, order in (
        ("bf16", 1024),
        ("bf16", 2048),
        ("bf16", 4096),
        ("bf16", 4099),
        ("bf16", 8192),
        ("f16", 8192),
        ("bf16", 12000),
        ("bf16", 16384),
    ):
        for routine in ("trmm", "syrk"):
            beside_torch(routine, name, order, order, 2 if order >= 8192 else None)
    for order in (2048, 8192):
        beside_torch("gemm", "bf16", order, order, None)
    beside_scaled_mm(8192)
    for batch, order in ((4096, 64), (65536, 16), (256, 200)):
        for routine, name in (("trmm", "f32"), ("trsm", "f32"), ("trmm", "bf16")):
            beside_torch(routine, name, order, order, 2, (batch,))


def cpu():
    from scipy.linalg import blas

    order = 2048 if core_count() <= 4 else 4096

    heading("On the CPU, in memory")
    for name in ("f32", "f64", "c64"):
        for routine in (*ROUTINES, "gemm"):
            a, b = operands(np, routine, name, order, order)
            function = getattr(blas, PREFIXES[name] + routine)
            # Transposed views are in Fortran order, which spares SciPy a copy.
            given = {"gemm": (b.T, a.T), "syrk": (b.T,)}.get(routine, (a.T, b.T))
            peer = partial(function, 1, *given, **{"gemm": {}, "syrk": {"trans": 1}}.get(routine, {"side": 1}))
            work = ours(routine, a, b, backend="cpu")
            errors = f"errors {error(np, routine, a, b, work()):.1e} and {error(np, routine, a, b, peer().T):.1e}"
            mine = alone(work)
            report(f"{routine} {name} {order}x{order}", mine, "SciPy", alone(peer), 0.95, errors)
            if name == "f32":
                narrow = ours(routine, *(tilecli.cast(x, dtype="bf16") for x in (a, b)), backend="cpu")
                report(f"{routine} bf16 {order}x{order}", alone(narrow), "our f32", mine, 0.85)


_CUPY_SCRIPT = """
import cupy, numpy
from cupyx.scipy.linalg import solve_triangular
a, b = (cupy.asarray(numpy.load(name)) for name in ("a.npy", "b.npy"))
numpy.save("theirs.npy", ({}).get())
"""
_CUPY_FORMULAS = {"trsm": "solve_triangular(a, b, lower=True)", "trmm": "cupy.tril(a) @ b"}


def _from_files(routine, name, order, *peers):
    """Times the whole command on CUDA, then each peer: a script, another backend, or "first" for an empty cache."""
    import cupy

    with tempfile.TemporaryDirectory() as folder:
        for file, array in zip(("a.npy", "b.npy"), operands(cupy, routine, name, order, order), strict=True):
            np.save(Path(folder, file), array.get())
        command = [
            sys.executable,
            "-m",
            "tilecli",
            routine,
            "a.npy",
            "b.npy",
            "--uplo",
            "L",
            "-o",
            "x.npy",
            "--backend",
        ]
        caches = [f"{name}={folder}/cache" for name in ("XDG_CACHE_HOME", "CUDA_CACHE_PATH")]  # NVRTC has its own
        special = {"first": ["env", *caches, *command, "cuda"]}
        commands = [special.get(p) or ([*command, p] if p.isalpha() else python(p)) for p in ("cuda", *peers)]

        def remove_results():
            for file in ("x.npy", "theirs.npy"):
                Path(folder, file).unlink(missing_ok=True)
            shutil.rmtree(Path(folder, "cache"), ignore_errors=True)

        return [process(words, folder, 1, remove_results)[0] for words in commands]


def files(order=12000):
    heading("From file to file on CUDA, whole process")
    for routine, name in (("trsm", "f32"), ("trmm", "f64")):
        mine, first, theirs = _from_files(routine, name, order, "first", _CUPY_SCRIPT.format(_CUPY_FORMULAS[routine]))
        report(f"{routine} {name} {order}x{order}", mine, "a CuPy script", theirs, 4)
        report("the same with an empty kernel cache", first, "a CuPy script", theirs, 0.95)


def crossover():
    heading("Where CUDA repays its start-up, from file to file")
    for name, order in (("f32", 4096), ("f32", 6144), ("f32", 8192), ("f64", 6144)):
        mine, theirs = _from_files("trmm", name, order, "cpu")
        report(f"trmm {name} {order}x{order}, {order**3:.1e} flops", mine, "--backend cpu", theirs)


if __name__ == "__main__":
    on_cuda = {"single": single, "double": double, "thin": thin, "files": files, "crossover": crossover}
    on_cuda |= {"pytorch": pytorch} if installed("torch") else {}
    run_sections(__doc__, cpu=cpu, **(on_cuda if has_backend("cuda") else {}))
