"""cholesky and inverse beside PyTorch on CUDA, and beside SciPy and NumPy on the CPU.

Each row gives our residual, then the peer's, in units of its bound, so under 1 passes. Both sides read one triangle of
a matrix that they factor. Our `inverse` also checks that its operand is triangular, and PyTorch's does not.
"""

import math
from functools import partial

import numpy as np

import tilecli
from families import family
from measure import alone, cuda_seconds, has_backend, heading, host_seconds, installed, report, run_sections

TYPES = {"f32": "f4", "f64": "f8"}
APPLICATIONS = ("dominant", "kernel", "hessian", "spectrum", "grid", "attention")
# The columns, and the matrices of a batch, whose residuals are computed.
SAMPLE = 64
BATCH_BYTES = 64 << 20


def sampled(xp, *matrices):
    """Returns columns spread over the whole order, and the first matrices of each batch in f64."""
    order = matrices[0].shape[-1]
    columns = xp.asarray(np.linspace(0, order - 1, min(order, SAMPLE)).astype(int))
    return columns, *((m[:SAMPLE] if m.ndim > 2 else m).astype("f8", copy=False) for m in matrices)


def factor_residual(xp, a, low):
    """The largest element of A - L L', over the bound of a product for |L| |L'|."""
    scale = max(16, 2 * math.sqrt(a.shape[-1])) * np.finfo(a.dtype).eps
    columns, low = sampled(xp, low)
    right, given = low[..., columns, :].swapaxes(-1, -2), (a[:SAMPLE] if a.ndim > 2 else a)[..., columns]
    return float((abs(given - low @ right) / (scale * (abs(low) @ abs(right)) + np.finfo(a.dtype).tiny)).max())


def inverse_residual(xp, low, inverse, is_factor=False):
    """LAPACK's test ratio over its limit of 30, with every norm taken over the sampled columns."""
    order, eps = low.shape[-1], np.finfo(low.dtype).eps
    columns, low, x = sampled(xp, low, inverse)
    x, identity = x[..., columns], (xp.arange(order)[:, None] == columns).astype("f8")
    residual, a = (low @ (low.swapaxes(-1, -2) @ m if is_factor else m) for m in (x, identity))
    norms = [abs(m).sum(-2).max(-1) for m in (residual - identity, a, x)]
    return float((norms[0] / (30 * order * eps * norms[1] * norms[2])).max())


def definite(xp, low):
    """Returns L L', exactly symmetric."""
    wide = low.astype("f8", copy=False)
    a = xp.tril((wide @ wide.swapaxes(-1, -2)).astype(low.dtype, copy=False))
    return a + xp.tril(a, -1).swapaxes(-1, -2)


def generated(xp, shape, name, structure):
    """Returns well-conditioned matrices, which are quick to make at any size."""
    rng, order = xp.random.default_rng(0), shape[-1]
    low = xp.tril(rng.standard_normal(shape, dtype=TYPES[name])) / (4 * math.sqrt(order))
    low += xp.eye(order, dtype=low.dtype)
    return low if structure == "lower" else low + low.swapaxes(-1, -2)


def batches(name, orders):
    return [(max(BATCH_BYTES // (n * n * np.dtype(TYPES[name]).itemsize), 64), n, n) for n in orders]


def label(shape):
    return f"{shape[0]} of {shape[-1]}²" if len(shape) > 2 else f"{shape[-1]}²"


def row(case, seconds, ours, peer, theirs, residual, target):
    note = f"residuals {residual(ours()):.2g} and {residual(theirs()):.2g}"
    report(case, seconds(ours), peer, seconds(theirs), target, note)


def beside_torch(case, routine, a, target):
    """Times "cholesky" of a matrix, or "inverse" or "inverse --factor" of a lower triangle."""
    import cupy
    import torch

    tensor, is_factor = torch.from_dlpack(a), routine.endswith("--factor")
    if routine == "cholesky":
        ours, theirs = partial(tilecli.cholesky, a, uplo="lower"), partial(torch.linalg.cholesky, tensor)
        residual = partial(factor_residual, cupy, a)
    else:
        ours, theirs = partial(tilecli.inverse, a, factor=is_factor), partial(torch.cholesky_inverse, tensor)
        residual = partial(inverse_residual, cupy, a, is_factor=is_factor)
        if not is_factor:
            identity = torch.eye(a.shape[-1], dtype=tensor.dtype, device="cuda").expand(a.shape)
            theirs = partial(torch.linalg.solve_triangular, tensor, identity, upper=False)
    seconds = partial(cuda_seconds, repeats=3 if a.shape[-1] > 12000 else 9)
    case = f"{routine} {case} f{8 * a.itemsize}"
    row(case, seconds, ours, "PyTorch", theirs, lambda x: residual(cupy.from_dlpack(x)), target)
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def on_cuda(title, work):
    def section():
        if has_backend("cuda") and installed("torch"):
            import cupy

            heading(title)
            work(cupy)

    return section


def cholesky_target(name, order):
    if name == "f64":
        return 2 if order >= 16384 else 0.95
    return 3 if order >= 16384 else 2 if order >= 8192 else 0.95


def sizes(cupy, orders):
    for name in TYPES:
        for order in orders:
            a = generated(cupy, (order, order), name, "definite")
            beside_torch(label(a.shape), "cholesky", a, cholesky_target(name, order))


def cholesky_batches(cupy):
    for name in TYPES:
        for shape in batches(name, (4, 8, 16, 23, 32, 64, 100, 128, 256, 500, 1024)):
            a = generated(cupy, shape, name, "definite")
            beside_torch(label(shape), "cholesky", a, 5 if shape[-1] <= 128 else 2)


def both_inverses(case, low):
    for routine in ("inverse", "inverse --factor"):
        beside_torch(case, routine, low, 5 if low.itemsize == 4 else 3)


def inverses(cupy):
    for name in TYPES:
        for order in (4096, 6001, 8192, 16384):
            both_inverses(f"{order}²", generated(cupy, (order, order), name, "lower"))


def inverse_batches(cupy):
    for name in TYPES:
        for shape in batches(name, (16, 32, 100, 128, 256)):
            both_inverses(label(shape), generated(cupy, shape, name, "lower"))


def families(cupy, order=8192):
    for kind in APPLICATIONS:
        wide = family(kind, cupy, order, "f8")[0]
        a = definite(cupy, wide)
        for name, dtype in TYPES.items():
            beside_torch(f"{kind} {order}²", "cholesky", a.astype(dtype), cholesky_target(name, order))
            both_inverses(f"{kind} {order}²", wide.astype(dtype))


def beside_scipy(case, low):
    """LAPACK gets the transposes, which are column-major, so that SciPy only copies them."""
    from scipy import linalg

    a, options = definite(np, low), {"backend": "cpu"}
    potrf, trtri, potri = linalg.get_lapack_funcs(("potrf", "trtri", "potri"), (low,))

    def mirrored():
        half = potri(low.T)[0]
        return half + np.triu(half, 1).T

    for routine, ours, theirs, residual in [
        ("cholesky", partial(tilecli.cholesky, a, uplo="lower"), lambda: potrf(a.T, lower=1)[0], factor_residual),
        ("inverse", partial(tilecli.inverse, low), lambda: trtri(low.T)[0].T, inverse_residual),
        (
            "inverse --factor",
            partial(tilecli.inverse, low, factor=True),
            mirrored,
            partial(inverse_residual, is_factor=True),
        ),
    ]:
        judged = partial(residual, np, a if routine == "cholesky" else low)
        row(f"{routine} {case}", alone, partial(ours, **options), "SciPy", theirs, judged, 0.95)


def cpu():
    heading("Cholesky and inverses on the CPU")
    for name, dtype in TYPES.items():
        for order in (1001, 4000):
            beside_scipy(f"{order}² {name}", generated(np, (order, order), name, "lower"))
        for kind in APPLICATIONS:
            beside_scipy(f"{kind} 1500² {name}", family(kind, np, 1500, dtype)[0])


def cpu_batches():
    heading("Batches of small Cholesky factors on the CPU")
    for name in TYPES:
        for count, order, _ in batches(name, (4, 8, 16, 23, 32, 64, 128)):
            a = generated(np, (count // 4, order, order), name, "definite")
            ours, theirs = partial(tilecli.cholesky, a, uplo="lower", backend="cpu"), partial(np.linalg.cholesky, a)
            row(f"{label(a.shape)} {name}", host_seconds, ours, "NumPy", theirs, partial(factor_residual, np, a), 3)


if __name__ == "__main__":
    run_sections(
        __doc__,
        sizes=on_cuda("Cholesky on CUDA", partial(sizes, orders=(1024, 1531, 2048, 4096, 6001, 8192, 12011, 16384))),
        largest=on_cuda("Cholesky on CUDA, at the largest orders", partial(sizes, orders=(20011, 32768))),
        batches=on_cuda("Batches of Cholesky factors on CUDA", cholesky_batches),
        inverses=on_cuda("Inverses on CUDA", inverses),
        inverse_batches=on_cuda("Batches of inverses on CUDA", inverse_batches),
        families=on_cuda("Cholesky and inverses on CUDA, on matrices as applications make them", families),
        cpu=cpu,
        cpu_batches=cpu_batches,
    )
