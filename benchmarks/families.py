"""Matrices as applications make them. Each family is a lower triangular A and a square B, in NumPy or CuPy."""

import math


class Maker:
    """Draws square matrices of one order, in f64 or c128."""

    def __init__(self, xp, order, is_complex=False):
        self.xp, self.order, self.is_complex, self.rng = xp, order, is_complex, xp.random.default_rng(0)
        self.eye = xp.eye(order)

    def real_normal(self):
        return self.rng.standard_normal((self.order, self.order))

    def normal(self):
        return self.real_normal() + 1j * self.real_normal() if self.is_complex else self.real_normal()

    def turned(self, hermitian):
        """A complex matrix gets a random phase on each row, and its conjugate on that column."""
        if not self.is_complex:
            return hermitian
        phases = self.xp.exp(2j * math.pi * self.rng.random(self.order))
        return phases[:, None] * hermitian * phases.conj()

    def cholesky(self, matrix):
        return self.xp.linalg.cholesky(matrix)

    def gaussian_kernel(self, points, width):
        return self.turned(self.xp.exp(-sum((x[:, None] - x) ** 2 for x in points) / width))


def normal(make):
    """Independent normal values, with enough on the diagonal to solve with."""
    return make.xp.tril(make.normal()) + 2 * math.sqrt(make.order) * make.eye, make.normal()


def dominant(make):
    return make.xp.tril(make.normal()) / make.order + make.eye, make.normal()


def kernel(make, width=0.05):
    """A Gaussian process on random points of the unit cube."""
    k = make.gaussian_kernel(make.rng.random((3, make.order)), width)
    return make.cholesky(k + 0.01 * make.eye), k


def narrow_kernel(make):
    """The same with a short length scale, so that the elements span all of f32's range."""
    return kernel(make, 0.005)


def time_series(make):
    """A Gaussian process on sorted times, whose factor decays to zero away from the diagonal."""
    k = make.gaussian_kernel([make.xp.sort(make.rng.random(make.order))], 0.001)
    return make.cholesky(k + 0.01 * make.eye), make.normal()


def hessian(make):
    """GPTQ's damped Hessian of sparse activations, with a few outlying features."""
    x = make.xp.maximum(make.real_normal() - 1, 0)
    x[::97] *= 200
    x = make.turned(x)
    h = x @ x.conj().T
    return make.cholesky(h + 0.01 * h.diagonal().real.mean() * make.eye), x


def spectrum(make):
    """Eigenvalues from 1 to 1e-6."""
    q = make.xp.linalg.qr(make.real_normal())[0]
    return make.cholesky(make.turned((q * make.xp.logspace(0, -6, make.order)) @ q.T)), make.normal()


def grid(make):
    """The five-point Laplacian, whose factor is banded."""
    half = 2 * make.eye - make.xp.eye(make.order, k=1) - make.xp.eye(make.order, k=math.isqrt(make.order))
    return make.cholesky(make.turned(half + half.T)), make.normal()


def attention(make):
    """A causal softmax of widely spread scores."""
    p = make.xp.tril(make.xp.exp(4 * make.real_normal()))
    return make.turned(p / p.sum(1, keepdims=True)) + make.eye, make.normal()


def mixed_units(make):
    """A covariance of features whose scales span eight orders of magnitude, and data on those scales."""
    x, scales = make.normal(), 10 ** (8 * make.rng.random((make.order, 1)) - 4)
    return scales * make.cholesky(x @ x.conj().T / make.order + make.eye), scales * make.normal()


def heavy_tails(make):
    """Lognormal counts, such as gene expression."""
    x = make.turned(make.xp.exp(2 * make.real_normal()))
    return make.cholesky(x @ x.conj().T / make.order + make.eye), x


FAMILIES = {
    family.__name__: family
    for family in [
        *(normal, dominant, kernel, hessian, spectrum, grid, attention),
        *(narrow_kernel, time_series, mixed_units, heavy_tails),
    ]
}


def family(name, xp, order, dtype):
    make = Maker(xp, order, xp.dtype(dtype).kind == "c")
    return tuple(xp.ascontiguousarray(x, dtype) for x in FAMILIES[name](make))
