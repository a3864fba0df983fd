"""The error of each elementary function in ULP: over every f32, and over a sample of f64.

Every f32 is judged inside one kernel by the same function in f64, which the sample in turn holds to mpmath.

python benchmarks/functions.py [BACKEND]
"""

import math
import sys

import mpmath as mp
import numpy as np

import tilecli
from tilecli import host
from tilecli.backend import registry
from tilecli.compiler.reducing import reduce_axes
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.folds import fold
from tilecli_kernels.kernel import Port, trace
from tilecli_kernels.operators import OPERATORS

EXACT = {
    "exp": mp.exp,
    "exp2": lambda x: mp.power(2, x),
    "log": mp.log,
    "log2": lambda x: mp.log(x, 2),
    "tanh": mp.tanh,
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    **{name: getattr(mp, name) for name in ("expm1", "log1p", "erf", "sin", "cos")},
}
LIMIT = 2


def worst_over_every_f32(executor, name):
    def error(bits):
        x = bits.to(ir.I32).as_float
        got, want = OPERATORS[name].function(x), OPERATORS[name].function(x.to(ir.F64))
        ulp = ir.at_least((want.bits & 0x7FF << 52).as_float, 2.0**-126) * 2.0**-23
        rounded = want.to(ir.F32)
        same = got.bits.equals(rounded.bits) | (got.is_nan & want.is_nan)
        # An infinity, a NaN and the sign of a zero must be exactly right.
        ordinary = (abs(rounded) < math.inf) & want.differs(0.0)
        return [
            fold("max", ir.select(ordinary, abs(got.to(ir.F64) - want) / ulp, ir.select(same, 0.0, ulp.lift(math.inf))))
        ]

    every, worst = View(None, dtypes.I64, (1 << 32,), (1,)), np.zeros(1)
    kernel = trace(error, (every.port,), (Port(dtypes.F64),))
    reduce_axes(executor, kernel, [every], [host.from_numpy(worst)], [0])
    return worst[0]


def worst_over_a_sample_of_f64(backend, name, count=10_000):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-reach, reach, count) for reach in (1, 4, 40, 1100)])
    x = np.concatenate([x, np.ldexp(x[:count], rng.integers(-1070, 1024, count)), 1 + x[:count] / 1024])
    if name in ("log", "log2", "rsqrt"):
        x = abs(x)
    elif name == "log1p":
        x = x[x > -1]
    elif name not in ("sin", "cos"):
        x = x[abs(x) < 1e4]
    got = tilecli.evaluate(f"{name}(x)", x=x, backend=backend)
    with mp.workprec(120):
        pairs = [(mp.mpf(y), EXACT[name](mp.mpf(value))) for value, y in zip(x, got, strict=True) if value]
        return max(float(abs(y - want) / math.ulp(want)) for y, want in pairs if math.isfinite(want))


if __name__ == "__main__":
    backend = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    executor = Executor(registry.choose(backend).device)
    print(f"{executor.device.info.name}\n\n| Function | Every f32 | Sampled f64 |\n| --- | --- | --- |")
    errors = []
    for name in EXACT:
        errors += [worst_over_every_f32(executor, name), worst_over_a_sample_of_f64(backend, name)]
        print(f"| {name} | {errors[-2]:.3f} | {errors[-1]:.3f} |", flush=True)
    sys.exit(not all(error <= LIMIT for error in errors))
