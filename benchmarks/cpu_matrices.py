"""Small and thin matrix work on the CPU, in memory, beside the fastest way that NumPy or SciPy has to do the same."""

from functools import partial

import numpy as np
from scipy import linalg

import tilecli
from cholesky import TYPES, definite, generated
from measure import alone, heading, report, run_sections

# No case should be more than 1.25x behind its peer.
TARGET = 0.8


def normal(name, *shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, dtype=TYPES[name])


def row(case, ours, peer, theirs):
    ours, want = partial(ours, backend="cpu"), theirs()
    np.testing.assert_allclose(ours(), want, atol=1e-4 * abs(want).max(), err_msg=case)
    report(case, alone(ours, 21), peer, alone(theirs, 21), TARGET)


def products():
    heading("Thin products, and batches of small ones, on the CPU")
    single = [(2039, 2039, 1), (1, 2039, 2039), (2039, 2039, 5), (5, 2039, 2039), (30011, 37, 37), (400009, 3, 3)]
    batched = [(20011, 4, 4, 4), (20011, 9, 9, 9), (2003, 24, 24, 24), (503, 40, 40, 40), (5003, 16, 16, 1)]
    for name in TYPES:
        for *batch, m, k, n in [*single, (1021, 3, 1021), (1021, 17, 1021), (7, 100003, 7), *batched]:
            a, b = normal(name, *batch, m, k), normal(name, *batch, k, n)
            case = f"gemm {name} {''.join(f'{count} of ' for count in batch)}{m}x{k} by {k}x{n}"
            row(case, partial(tilecli.gemm, a, b), "NumPy", partial(np.matmul, a, b))
        for m, k in [(1501, 17), (45, 20011)]:
            a = normal(name, m, k)
            row(f"syrk {name} {m}x{k}", partial(tilecli.syrk, a), "NumPy", partial(np.matmul, a, a.T))


def _structured(name, order, columns):
    low, b = generated(np, (order, order), name, "lower"), normal(name, order, columns)
    symmetric, solve = low + low.T, partial(linalg.solve_triangular, low, b, lower=True, check_finite=False)
    for uplo in ("lower", None):
        size = f"{name} {order}x{columns}{'' if uplo else ', checking A'}"
        row(f"trmm {size}", partial(tilecli.trmm, low, b, uplo=uplo), "NumPy", partial(np.matmul, low, b))
        row(f"trsm {size}", partial(tilecli.trsm, low, b, uplo=uplo), "SciPy", solve)
        row(f"symm {size}", partial(tilecli.symm, symmetric, b, uplo=uplo), "NumPy", partial(np.matmul, symmetric, b))


def structured():
    heading("Triangular and symmetric matrices with few columns or few rows, on the CPU")
    for name in TYPES:
        for order, columns in [(2039, 1), (2039, 5), (7, 100003)]:
            _structured(name, order, columns)


def _factored(name, order):
    """LAPACK gets the transposes, which are column-major, so that SciPy only copies them."""
    low, b = generated(np, (order, order), name, "lower"), normal(name, order)
    a, size = definite(np, low), f"{name} {order}²"
    potrf, trtri, posv = linalg.get_lapack_funcs(("potrf", "trtri", "posv"), (low,))
    row(f"cholesky {size}", partial(tilecli.cholesky, a, uplo="lower"), "SciPy", lambda: potrf(a.T, lower=1)[0])
    row(f"cholesky {size}, checking A", partial(tilecli.cholesky, a), "SciPy", lambda: potrf(a.T, lower=1)[0])
    row(f"inverse {size}", partial(tilecli.inverse, low), "SciPy", lambda: trtri(low.T)[0].T)
    row(f"solve {size}", partial(tilecli.solve, a, b), "SciPy", lambda: posv(a.T, b, lower=1)[1])


def factors():
    heading("Factors, inverses and solves of moderate order, on the CPU")
    for name in TYPES:
        for order in (130, 301, 700, 2001):
            _factored(name, order)


if __name__ == "__main__":
    run_sections(__doc__, products=products, structured=structured, factors=factors)
