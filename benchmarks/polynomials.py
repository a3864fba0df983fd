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
}

if __name__ == "__main__":
    for name, (function, interval, single, double) in FITS.items():
        short, long = (mp.chebyfit(function, interval, terms) for terms in (single, double))
        print(f"{name} = {{")
        print(f"    F32: ({', '.join(str(np.float32(float(c))) for c in short)}),")
        print(f"    F64: ({', '.join(repr(float(c)) for c in long)}),")
        print("}")
