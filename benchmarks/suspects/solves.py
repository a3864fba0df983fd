"""Right and wrong solves, Cholesky factors and inverses."""

from functools import partial

import numpy as np
import scipy.linalg

from suspects.rounding import BF16, F32, F64, f32, tf32, through, truncated
from suspects.suspect import Suspect, values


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
RIGHT = [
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
WRONG = [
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
