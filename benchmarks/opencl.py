"""OpenCL on resident operands: elementwise work beside a copy, and matrix routines beside our gemm and CLBlast.

TILECLI_DEVICE chooses the device. CLBlast is found as libclblast.so.1 (Debian's libclblast1). Errors are relative, in
the Frobenius norm, on a sample of the columns; a solve's is that of its residual.
"""

import ctypes
import importlib
import itertools
import statistics
from functools import cache, partial

import numpy as np
import pyopencl as cl

import tilecli
from matrix import PREFIXES, SAMPLE, distance, operands
from measure import has_backend, heading, report, run_sections
from tilecli import host
from tilecli.backend import registry
from tilecli.declaration import commands
from tilecli.jobs.requests import make_request
from tilecli.jobs.running import execute
from tilecli.runtime.executor import Executor
from tilecli.tools.bench.cases import Case
from tilecli_kernels import dtypes

# CLBlast numbers its options as CBLAS does.
ROW_MAJOR, NO_TRANSPOSE, LOWER, NON_UNIT, LEFT = 101, 111, 122, 131, 141
REAL_ROUTINES = ("gemm", "trmm", "trsm", "symm", "syrk", "syr2k")
COMPLEX_ROUTINES = ("gemm", "trmm", "trsm", "hemm", "herk", "her2k")


@cache
def executor():
    return Executor(registry.choose("opencl").device)


def scaled(extent):
    """A processor gets small cases."""
    return extent if executor().device.info.is_gpu else max(extent // 32, min(extent, 64))


def seconds(work, repeats=5, queued=1):
    """By the host's clock, from an idle device until it is done."""

    def back_to_back():
        for _ in range(queued):
            work()

    work()
    return statistics.median(executor().device.time(back_to_back) for _ in range(repeats)) / queued


def call(name, *views, **options):
    """An operation as a function that allocates its result on the device, and fills it."""
    command = commands.find(name)
    request = make_request(command, command.bind(list(views), options), lambda view: view)

    def work():
        result = executor().device.empty(request.root.dtype, request.root.shape)
        execute(request, executor(), result)
        return result

    return work


def uploaded(array):
    return executor().fetch(host.from_numpy(array))


def downloaded(view):
    return host.as_numpy(executor().to_host(view))


def copy(source, target):
    cl.enqueue_copy(executor().device.queue, target.memory.handle, source.memory.handle, byte_count=source.nbytes)


def elementwise():
    side = scaled(16384)
    heading(f"Elementwise, {side} x {side}, on {executor().device.info.name}")
    noise = uploaded(tilecli.gen((2, side, side), backend="cpu"))
    x32, y32 = (noise.laid_out((side, side), (side, 1), n * side * side) for n in range(2))
    copy_rate = 2 * x32.nbytes / seconds(partial(copy, x32, executor().device.empty(x32.dtype, x32.shape)), queued=8)
    peer = f"a copy, {copy_rate / 1e9:.0f} GB/s"
    for name in ("f32", "f64", "bf16", "f16", "e4m3"):
        x, y = (call("cast", view, dtype=name)() for view in (x32, y32))
        cases = [("axpby", [x, y], {"alpha": 2, "beta": 0.5}), ("mul", [x, y[:1, :]], {}), ("fma", [x, y, y], {})]
        cases += [("div", [x, y], {}), ("cast", [x], {"dtype": "bf16" if name == "f32" else "f32"})]
        for operation, views, options in cases:
            work = call(operation, *views, **options)
            result = work()
            want = getattr(tilecli, operation)(*(downloaded(view[:4, :]) for view in views), backend="cpu", **options)
            assert downloaded(result[:4, :]).tobytes() == want.tobytes()
            moved = result.nbytes + sum(view.nbytes for view in set(views))
            case = f"{operation} {name}{' by a row' * (operation == 'mul')}"
            report(case, seconds(work, queued=8), peer, moved / copy_rate, 0.9)


@cache
def clblast():
    try:
        return ctypes.CDLL("libclblast.so.1")
    except OSError:
        return None


def with_clblast(routine, a, b, out):
    """Its trmm and trsm are in place, so their time includes a copy of B."""
    size, real = ctypes.c_size_t, ctypes.c_double if b.dtype.is_wide else ctypes.c_float
    pair = type("Pair", (ctypes.Structure,), {"_fields_": [("re", real), ("im", real)]})
    number = pair if b.dtype.is_complex else real
    alpha, beta = (real if routine == "herk" else number)(1), (real if routine[:3] == "her" else number)(0)
    order, columns = map(size, b.shape)
    left, right, result = ([ctypes.c_void_p(v.memory.handle.int_ptr), size(0), size(v.shape[1])] for v in (a, b, out))
    in_place = routine in ("trmm", "trsm")
    if in_place:
        words = [LEFT, LOWER, NO_TRANSPOSE, NON_UNIT, order, columns, alpha, *left, *result]
    elif routine == "gemm":
        words = [NO_TRANSPOSE, NO_TRANSPOSE, order, columns, order, alpha, *left, *right, beta, *result]
    elif routine in ("symm", "hemm"):
        words = [LEFT, LOWER, order, columns, alpha, *left, *right, beta, *result]
    else:
        words = [LOWER, NO_TRANSPOSE, order, columns, alpha, *left * ("2" in routine), *right, beta, *result]
    function = getattr(clblast(), f"CLBlast{PREFIXES[b.dtype.name].upper()}{routine}")
    queue = ctypes.c_void_p(executor().device.queue.int_ptr)

    def work():
        if in_place:
            copy(b, out)
        if status := function(ROW_MAJOR, *words, ctypes.byref(queue), None):
            raise RuntimeError(f"CLBlast's {routine} failed with status {status}")
        return out

    return work


def error(xp, routine, a, b, result):
    wide = "c16" if b.dtype.kind == "c" else "f8"
    a, b, got = (x.astype(wide) for x in (a, b, xp.asarray(downloaded(result[:, :SAMPLE]))))
    if routine.endswith("k"):
        terms = [(a, b), (b, a)] if "2" in routine else [(b, b)]
        left, right = xp.hstack([x for x, _ in terms]), xp.hstack([y[:SAMPLE] for _, y in terms])
        return distance(xp, left, right.conj().T, got, xp.tril)
    if routine == "trsm":
        return distance(xp, xp.tril(a), got, b[:, :SAMPLE])
    if routine in ("symm", "hemm"):
        below = xp.tril(a, -1)
        a = below + below.conj().T + xp.diag(xp.diag(a).real)
    return distance(xp, xp.tril(a) if routine == "trmm" else a, b[:, :SAMPLE], got)


def compare(routine, name, order, columns):
    xp = importlib.import_module("cupy") if has_backend("cuda") else np  # for the operands and the checks alone
    a, b = operands(xp, routine, name, order, columns)
    a = b[::-1].copy() if "2" in routine else a
    on_a, on_b = (uploaded(x if xp is np else x.get()) for x in (a, b))
    given = [on_b] if routine in ("syrk", "herk") else [on_a, on_b]
    ours = call(routine, *given, **({} if routine == "gemm" else {"uplo": "lower"}))
    result = ours()
    our_error = error(xp, routine, a, b, result)
    theirs = with_clblast(routine, on_a, on_b, call("mul", result, 0)())
    note = f"error {our_error:.1e} against {error(xp, routine, a, b, theirs()):.1e}"
    target = 2 if routine in ("trmm", "trsm") else 0.95
    repeats = 41 if order * order * columns <= 1 << 30 else 5
    mine, peers = (seconds(work, repeats) for work in (ours, theirs))
    report(f"{routine} {name} {order} x {columns}", mine, "CLBlast", peers, target, note)


def matrices(name):
    heading(f"Matrix routines in {name}, A's order x B's columns, on {executor().device.info.name}")
    is_complex = dtypes.BY_NAME[name].is_complex
    shapes = (
        [(4096, 4096)]
        if is_complex
        else [
            (8192, 8192),
            (4099, 4099),
            (1024, 1024),
            (512, 512),
            (100, 100),
            (8192, 64),
            (9001, 5),
            (256, 65536),
            (37, 1 << 20),
        ]
    )
    for shape in shapes:
        for routine in COMPLEX_ROUTINES if is_complex else REAL_ROUTINES:
            compare(routine, name, *map(scaled, shape))


def shares():
    heading(f"Beside as many flops at the rate of our gemm, on {executor().device.info.name}")

    def timed(routine, order, dtype):
        case = Case(routine, (order, order), dtype, "" if routine == "gemm" else "--uplo lower")
        request, result = case.prepare(executor())
        return seconds(partial(request.run, executor(), [result])), case.flops()

    for dtype, order in itertools.product((dtypes.F32, dtypes.F64), map(scaled, (6007, 12001))):
        gemm, gemm_flops = timed("gemm", order, dtype)
        for routine, target in {"trmm": 0.9, "syrk": 0.9, "trsm": 0.75, "cholesky": 0.75}.items():
            mine, flops = timed(routine, order, dtype)
            report(f"{routine} {dtype.name} {order}", mine, "our gemm", gemm * flops / gemm_flops, target)


if __name__ == "__main__" and has_backend("opencl"):
    beside_clblast = {name: partial(matrices, name) for name in PREFIXES if clblast()}
    run_sections(__doc__, elementwise=elementwise, shares=shares, **beside_clblast)
