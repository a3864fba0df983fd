"""Fits the polynomials of the elementary functions, and prints them as `tilecli_kernels.polynomials` holds them.

python benchmarks/polynomials.py
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 60
LN2, ROOT2 = mp.log(2), mp.sqrt(2)
NEAR_ONE = (1 / ROOT2 - 1, ROOT2 - 1)

# What is left of each function once its leading terms are taken out, its interval, and its terms in f32 and f64.
FITS = {
    "EXP": (lambda r: (mp.expm1(r) - r) / r**2, (-LN2 / 2, LN2 / 2 + 1e-9), 5, 11),
    "EXP2": (lambda r: mp.expm1(r * LN2) / r, (-0.5, 0.5 + 1e-9), 6, 12),
    "LOG": (lambda f: (mp.log1p(f) - f) / f**2, NEAR_ONE, 9, 21),
    "LOG2": (lambda f: (mp.log1p(f) - f) / f**2 / LN2, NEAR_ONE, 9, 21),
    "TANH": (lambda s: (mp.tanh(mp.sqrt(s)) / mp.sqrt(s) - 1) / s, (0, 0.75**2), 6, 13),
    "EXPM1": (lambda r: (mp.expm1(r) - r) / r**2, (-LN2 / 2, LN2 / 2 + 1e-9), 6, 12),
    "SIN": (lambda s: (mp.sin(mp.sqrt(s)) / mp.sqrt(s) - 1) / s, (0, 0.8**2), 4, 7),
    "COS": (lambda s: (mp.cos(mp.sqrt(s)) - 1 + s / 2) / s**2, (0, 0.8**2), 3, 6),
    "ERF": (lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1, (0, 1), 7, 13),
}


def log2_erfc(end, terms):
    """Fits log2(erfc(1 + u)) by least squares, weighted by erfc, which is what an error in it costs erf."""
    points = [(end - 1) * (1 + mp.cospi(mp.mpf(2 * n + 1) / 400)) / 2 for n in range(200)]
    weights = [mp.erfc(1 + u) + mp.erfc(end) * 100 for u in points]
    powers = mp.matrix([[w * u**n for n in reversed(range(terms))] for u, w in zip(points, weights, strict=True)])
    values = mp.matrix([w * mp.log(mp.erfc(1 + u), 2) for u, w in zip(points, weights, strict=True)])
    return list(mp.qr_solve(powers, values)[0])


def show(name, short, long):
    print(f"{name} = {{")
    print(f"    F32: ({', '.join(str(np.float32(float(c))) for c in short)}),")
    print(f"    F64: ({', '.join(repr(float(c)) for c in long)}),")
    print("}")


if __name__ == "__main__":
    for name, (function, interval, single, double) in FITS.items():
        show(name, *(mp.chebyfit(function, interval, terms) for terms in (single, double)))
    show("LOG2_ERFC", log2_erfc(4, 7), log2_erfc(6, 18))
    with mp.workprec(1400):
        print(f"TWO_OVER_PI = {int(mp.ldexp(2 / mp.pi, 1216)):#x}")
