"""Reductions and elementary functions on the CPU beside NumPy, on arrays that the last-level cache holds."""

from functools import partial

import numpy as np

import tilecli
from cpu_matrices import TARGET, TYPES, normal
from measure import heading, host_seconds, report, run_sections

AXES = {"whole": None, "row": 1, "col": 0}
PEERS = {"sum": np.sum, "max": np.max, "prod": np.prod, "var": np.var, "argmax": np.argmax, "norm": np.linalg.norm}


def row(case, ours, theirs):
    want = np.ravel(theirs())
    np.testing.assert_allclose(np.ravel(ours()), want, rtol=1e-2, atol=1e-5, err_msg=case)
    report(case, host_seconds(ours, 21), "NumPy", host_seconds(theirs, 21), TARGET)


def reductions():
    heading("Reductions on the CPU")
    for name in TYPES:
        for shape in [(1009, 1013), (200003, 5), (5, 200003)]:
            x = 1 + normal(name, *shape) / 1000
            for kind, peer in PEERS.items():
                for by, axis in AXES.items():
                    ours = partial(tilecli.reduce, kind, x, backend="cpu", **({} if axis is None else {"by": by}))
                    row(f"{kind}, {by}, {name} {shape[0]}x{shape[1]}", ours, partial(peer, x, axis=axis))


def functions():
    heading("Elementary functions on the CPU")
    for name in TYPES:
        x = abs(normal(name, 1009, 1013)) + 1e-3
        for function in ("exp", "log", "log2", "log1p", "tanh", "sin", "sqrt"):
            ours = partial(tilecli.evaluate, f"{function}(x)", x=x, backend="cpu")
            row(f"{function} {name}", ours, partial(getattr(np, function), x))


if __name__ == "__main__":
    run_sections(__doc__, reductions=reductions, functions=functions)
