"""Every kind of command through every door, on shapes that nothing was tuned to. The worst gaps are ranked last."""

import json
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg

import tilecli
from measure import cuda_seconds, has_backend, heading, host_seconds, processes, python, report, run_sections
from tilecli.declaration.parameter_types import Named

# No case should be more than 1.25x behind its peer.
TARGET = 0.8
_ratios = []


class Case(NamedTuple):
    name: str
    op: str
    # For each of x, y and z: its shape, with n for the case's size and m for its square, then its type and order.
    arrays: list[str]
    # The same result from NumPy or CuPy (as np) and their `linalg`.
    peer: str
    options: dict = {}  # noqa: RUF012
    leading: tuple = ()


SOFTMAX = "e = exp(x - row_max(x)); e / row_sum(e)"
CASES = [
    Case("add", "add", ["n,n f4", "n,n f4"], "x + y"),
    Case("add, mixed types", "add", ["n,n f2", "n,n f8"], "x + y"),
    Case("add, Fortran order", "add", ["n,n f4 F", "n,n f4 F"], "np.ascontiguousarray(x + y)"),
    Case("add, mixed orders", "add", ["n,n f4", "n,n f4 F"], "x + y"),
    Case("sub, tall", "sub", ["m//3,3 f4", "3, f4"], "x - y"),
    Case("div, short and wide", "div", ["3,m//3 f8", "3,1 f8"], "x / y"),
    Case("mul, complex", "mul", ["n,n c8", "n,n c8"], "x * y"),
    Case("div, complex", "div", ["n,n c16", "n,n c16"], "x / y"),
    Case("max with a scalar", "eval", ["n,n f4"], "np.maximum(x, 0)", leading=("max(x, 0)",)),
    Case(
        "masked axpby",
        "eval",
        ["n,n f4", "n,n f4", "n,n ?"],
        "np.where(z, 2*x + y, y)",
        leading=("where(z, 2*x + y, y)",),
    ),
    Case("fma f16", "fma", ["n,n f2"] * 3, "(x.astype('f4') * y + z).astype('f2')"),
    Case("cast f64 to f16", "cast", ["n,n f8"], "x.astype('f2')", {"dtype": "f16"}),
    Case("cast uint8", "cast", ["n,n u1"], "x.astype('f4')", {"dtype": "f32"}),
    Case("cast int64", "cast", ["n,n i8"], "x.astype('f8')", {"dtype": "f64"}),
    Case("tril, small matrices", "tril", ["m//49,7,7 f4"], "np.tril(x)"),
    Case("transpose", "transpose", ["n,n f4"], "np.ascontiguousarray(x.T)"),
    Case("transpose, tall", "transpose", ["m//3,3 f4"], "np.ascontiguousarray(x.T)"),
    Case("transpose, small matrices", "transpose", ["m//49,7,7 f8"], "np.ascontiguousarray(x.swapaxes(1, 2))"),
    Case("sum", "reduce", ["n,n f4"], "x.sum()", leading=("sum",)),
    Case("sum by row, tall", "reduce", ["m//3,3 f4"], "x.sum(-1, keepdims=True)", {"by": "row"}, ("sum",)),
    Case("max by column", "reduce", ["n,n f4"], "x.max(-2, keepdims=True)", {"by": "col"}, ("max",)),
    Case("mean by column, tall", "reduce", ["m//3,3 f8"], "x.mean(-2, keepdims=True)", {"by": "col"}, ("mean",)),
    Case("exp", "eval", ["n,n f4"], "np.exp(x)", leading=("exp(x)",)),
    Case("tanh", "eval", ["n,n f4"], "np.tanh(x)", leading=("tanh(x)",)),
    Case("log f64", "eval", ["n,n f8"], "np.log(abs(x))", leading=("log(abs(x))",)),
    Case(
        "softmax",
        "eval",
        ["n,n f4"],
        "(e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)",
        leading=(SOFTMAX,),
    ),
    Case("gemm, thin", "gemm", ["n,n f4", "n,5 f4"], "x @ y"),
    Case("gemm, tall", "gemm", ["m//37,37 f8", "37,37 f8"], "x @ y"),
    Case("gemm, small matrices", "gemm", ["m//81,9,9 f4"] * 2, "x @ y"),
    Case("syrk, wide", "syrk", ["45,m//45 f4"], "x @ x.T"),
    Case("trmm, small matrices", "trmm", ["m//576,24,24 f4"] * 2, "np.tril(x) @ y", {"uplo": "lower"}),
    Case(
        "trsm, one vector",
        "trsm",
        ["n,n f8 L", "n, f8"],
        "linalg.solve_triangular(x, y, lower=True)",
        {"uplo": "lower"},
    ),
]


def make(spelling, order, library=np):
    extents, code, *form = spelling.split()
    shape = eval(extents, {"n": order, "m": order * order})
    rng = library.random.default_rng(0)
    values = library.resize(rng.standard_normal(min(math.prod(shape), 1_000_003)), shape)
    if code[0] == "c":
        values = values + 1j * values[::-1]
    if code[0] in "?ui":
        values = library.maximum(values, 0) * 40
    if form == ["L"]:
        values = library.tril(values) / order + library.eye(order)
    return values.astype(code, order="F" if form == ["F"] else "C")


def _row(door, case, size, ours, peer, theirs):
    report(f"{case.name}, {size}", ours, peer, theirs, TARGET)
    _ratios.append((theirs / ours, f"{door}: {case.name}, {size}"))


def _size(arrays):
    nbytes = sum(array.nbytes for array in arrays)
    return f"{nbytes / 2**20:.0f} MiB" if nbytes > 1 << 20 else f"{nbytes / 2**10:.0f} KiB"


def _named(case, order, library=np):
    return {name: make(spelling, order, library) for name, spelling in zip("xyz", case.arrays, strict=False)}


def _call(case, named):
    if case.op == "eval":
        return partial(tilecli.evaluate, *case.leading, **named)
    return partial(getattr(tilecli, case.op), *case.leading, *named.values(), **case.options)


def _in_memory(door, library, linalg, orders, seconds, ours=None):
    """`ours(case, arrays)` gives tilecli's result and seconds, where that takes more than a call."""
    heading(f"{door}: wide sweep")
    for order in orders:
        for case in CASES:
            named = _named(case, order, library)
            theirs = partial(eval, compile(case.peer, case.name, "eval"), {"np": library, "linalg": linalg, **named})
            result, mine = ours(case, named) if ours else (_call(case, named)(), seconds(_call(case, named)))
            got, want = (getattr(x, "get", x.copy)() for x in (r.reshape(-1)[:100_000] for r in (result, theirs())))
            np.testing.assert_allclose(got, want, rtol=1e-2, atol=1e-3 * abs(want).max(), err_msg=case.name)
            _row(door, case, _size(named.values()), mine, library.__name__, seconds(theirs))


def on_cpu():
    _in_memory("Python, cpu", np, scipy.linalg, (1021, 6007), partial(host_seconds, repeats=5))


def _beside_cupy(door, orders, ours=None):
    import cupy
    from cupyx.scipy import linalg

    _in_memory(door, cupy, linalg, orders, partial(cuda_seconds, repeats=7), ours)


def _with_opencl(case, named):
    import opencl

    views = [opencl.uploaded(array.get(order="A")) for array in named.values()]
    operands = map(Named, named, views) if case.op == "eval" else views
    work = opencl.call(case.op, *case.leading, *operands, **case.options)
    return opencl.downloaded(work()), opencl.seconds(work, queued=4)


def _peer_script(case, copies, library):
    loads = "; ".join(f"{name} = np.asarray(load('{name}.npy'))" for name in "xyz"[: len(case.arrays)])
    linalg = f"from {'scipy' if library == 'numpy' else 'cupyx.scipy'} import linalg" * ("linalg" in case.peer)
    loop = f"for n in range({copies}): {loads}; np.save(f'out{{n}}.npy', {case.peer})"
    return python(f"import {library} as np\nfrom numpy import load\n{linalg}\n{loop}")


def _command(case, copies, folder):
    inputs = [*case.leading, *(f"{name}=" * (case.op == "eval") + f"{name}.npy" for name in "xyz"[: len(case.arrays)])]
    if copies == 1:
        return ["tilecli", case.op, *inputs, *(f"--{k}={v}" for k, v in case.options.items()), "-o", "out0.npy"]
    jobs = [{"op": case.op, "inputs": inputs, "output": f"out{n}.npy", **case.options} for n in range(copies)]
    Path(folder, "batch.yaml").write_text(json.dumps({"jobs": jobs}))
    return ["tilecli", "run", "batch.yaml"]


def _clear(folder):
    for path in Path(folder).glob("out*"):
        path.unlink()


def _from_files(door, order, copies, cases=CASES, backends=("cpu",), library="numpy"):
    heading(f"{door}: wide sweep, whole process")
    for case in cases:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            arrays = _named(case, order)
            for name, array in arrays.items():
                np.save(f"{folder}/{name}.npy", array)
            commands = [[*_command(case, copies, folder), "--backend", backend] for backend in backends]
            peer = _peer_script(case, copies, library)
            (theirs, _), *results = processes([peer, *commands], folder, 3, partial(_clear, folder))
            for backend, (ours, _) in zip(backends, results, strict=True):
                _row(door, case, f"{_size(arrays.values())}, {backend}", ours, f"{library} script", theirs)


def gpu_files():
    """Start-up and the files take most of the time, whatever the work, so a few cases stand for all."""
    backends = ["cuda", *["opencl"] * has_backend("opencl")]
    _from_files("Shell, on a GPU", 9001, 1, CASES[3::13], backends, "cupy")
    _from_files("Batch of 50, on a GPU", 1021, 50, CASES[3::13], backends, "cupy")


if __name__ == "__main__":
    sections = {"cpu": on_cpu, "shell": partial(_from_files, "Shell", 9001, 1)}
    sections["batch"] = partial(_from_files, "Batch of 50", 1021, 50)
    if has_backend("cuda"):
        sections |= {"cuda": partial(_beside_cupy, "Python, cuda", (31, 1021, 9001)), "gpu-files": gpu_files}
        if has_backend("opencl"):
            sections["opencl"] = partial(_beside_cupy, "On the device, opencl", (9001,), _with_opencl)
    run_sections(__doc__, **sections)
    print("\nThe worst gaps:", *(f"{ratio:.2f} {name}" for ratio, name in sorted(_ratios)[:12]), sep="\n- ")
