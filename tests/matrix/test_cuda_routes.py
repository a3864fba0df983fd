"""Which kernels each problem gets on CUDA, and that they compile. A stand-in for the GPU notes the launches."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tilecli.backend.protocol import DeviceInfo
from tilecli.compiler import graph
from tilecli.declaration import commands
from tilecli.errors import DeviceMemoryError
from tilecli.runtime.executor import Executor
from tilecli_kernels import dtypes
from tilecli_kernels.gpu import dialects
from tilecli_kernels.gpu.frame import Target

SPLIT = ["split_rows"] * 2
MEASURE = ["measure_lines"] * 2
RESIDUES = [*MEASURE, "split_residues", "split_residues", "multiply_residues", "join_residues"]


@pytest.fixture
def run(nvrtc, monkeypatch):
    """`run(capability, routine, type, *shapes)` gives the sources launched, and the names of the cuBLAS calls."""
    from tilecli_cuda.device import CudaBuffer, CudaDevice
    from tilecli_cuda.matrix import alarm, engine, ring

    started = []

    class StandIn(CudaDevice):
        def __init__(self, capability, doubting, largest):
            self.info, self.selected = DeviceInfo("cuda", 0, "stand-in", True, 1 << 36), contextlib.nullcontext()
            self.capability, self.processors, self.doubting = capability, 132, doubting
            self.largest = largest
            self.target = Target(dialects.with_ptx(dialects.CUDA, capability))

        def allocate(self, nbytes):
            if nbytes > self.largest:
                raise DeviceMemoryError("out of memory")
            return CudaBuffer(SimpleNamespace(ptr=1 << 20, device_id=0, memset_async=lambda *_: None), nbytes)

        def launcher(self, source, *_):
            def start(words, *buffers):
                started.append(source)
                if source.name in self.doubting:  # it raises its last flag
                    [buffer for buffer in buffers if hasattr(buffer, "byte")][-1].byte[0] = 1

            return start

        def upload(self, *_):
            pass

        wait = upload

    def noting(name):
        return lambda *_: started.append(SimpleNamespace(name=name))

    monkeypatch.setattr(alarm, "_thread", threading.local())
    monkeypatch.setattr(alarm, "PinnedFlag", lambda _: SimpleNamespace(address=0, byte=bytearray(1)))
    cublas = SimpleNamespace(gemm=noting("gemm"), rank_update=noting("syrk"), symmetric_product=noting("symm"))
    monkeypatch.setattr(engine, "cublas_of", lambda _: cublas)
    monkeypatch.setattr(ring, "encode_tensor_map", lambda *_: bytes(128))

    def launches(capability, routine, name, *shapes, doubting=(), largest=1 << 40):
        device, dtype = StandIn(capability, doubting, largest), dtypes.BY_NAME[name]
        operands = [graph.array(index, dtype, shape) for index, shape in enumerate(shapes)]
        node = commands.find(routine).function(*operands, **({} if routine == "gemm" else {"uplo": "lower"}))
        views = [device.empty(each.dtype, each.shape) for each in (*operands, node)]
        started.clear()
        node.attribute.run(Executor(device), views[:-1], views[-1], saturate=False)
        return started

    return launches


def names(sources):
    return ["map" if source.name.endswith("_map") else source.name for source in sources]


N, ODD = (4096, 4096), (4099, 4099)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ((90, "trmm", "bf16", N, N), ["multiply_halves"]),
        ((90, "syrk", "f16", ODD), ["map", "multiply_halves"]),
        ((90, "gemm", "e4m3", N, N), ["map", "map", "multiply_halves"]),
        ((90, "trmm", "bf16", (4096, 64, 64), (4096, 64, 64)), ["multiply_small_halves"]),
        ((90, "trmm", "f32", ODD, ODD), [*SPLIT, *SPLIT, "multiply_halves"]),
        ((90, "syrk", "f32", N), [*SPLIT, "multiply_halves"]),
        ((90, "hemm", "c64", N, N), ["map", *SPLIT, *SPLIT, "multiply_halves"]),
        ((90, "trmm", "f32", N, (4096, 64)), ["multiply_doubles"]),
        ((90, "symm", "f64", N, (4096, 64)), ["multiply_doubles"]),
        ((90, "symm", "f64", N, N), ["map", *RESIDUES]),
        ((90, "symm", "f64", (2048, 2048), (2048, 2048)), ["map", "gemm", "map"]),
        ((90, "symm", "f64", N, (4096, 512)), ["symm", "map"]),
        ((90, "symm", "f64", (2047, 2047), (2047, 2047)), ["map", "multiply_doubles"]),
        ((90, "herk", "c128", (2048, 2048)), RESIDUES[1:]),
        ((90, "syrk", "f64", ODD), RESIDUES[1:3] + RESIDUES[4:]),
        ((90, "herk", "c128", (1024, 1024)), ["syrk", "map"]),
        ((90, "herk", "c128", (2048, 64)), ["multiply_doubles"]),
        ((90, "gemm", "f64", (8192, 8192), (8192, 8192)), RESIDUES),
        ((90, "gemm", "f64", (2, *ODD), (2, *ODD)), RESIDUES * 2),
        ((90, "trmm", "c128", N, N), [*RESIDUES, "multiply_doubles"]),
        ((90, "trsm", "f64", N, N), ["solve_doubles"]),
        ((90, "trsm", "f32", (99, 4, 4), (99, 4, 4)), ["small_matrices"]),
        ((90, "syrk", "f32", (512, 262144)), ["gemm", "map"]),
        ((90, "trsm", "f32", N, (4096,)), ["solve_doubles"]),
        ((90, "trsm", "f32", (4096, 64, 64), (4096, 64, 64)), ["solve_doubles"]),
        ((90, "trsm", "f64", (8192, 8192), (8192, 8192)), ["solve_doubles", *RESIDUES] * 3 + ["solve_doubles"]),
        (
            (90, "trsm", "f32", (2048, 2048), (2048, 8192)),
            ["solve_doubles", *SPLIT, *SPLIT, "multiply_halves", "solve_doubles"],
        ),
        ((80, "trmm", "f32", (1024, 1024), (1024, 4096)), ["map", "gemm", "gemm", "gemm", "map"]),
        ((80, "syrk", "f64", N), ["syrk", "map"]),
        ((80, "trsm", "f32", N, (4096, 64)), ["solve_tiles"]),
        ((80, "trmm", "bf16", (4096, 64, 64), (4096, 64, 64)), ["multiply_tiles"]),
    ],
)
def test_routes(run, problem, expected):
    assert names(run(*problem)) == expected


def test_uneven_lines_are_checked(run, nvrtc):
    sources = run(90, "gemm", "f64", N, N, doubting=["measure_lines"])
    assert names(sources) == [*RESIDUES[:4], "check_sizes", *RESIDUES[4:]]
    assert nvrtc(sources[4].text, "90a").startswith(b"\x7fELF")


def test_a_routine_tries_residues_no_more_once_they_give_way(run):
    got = names(run(90, "trsm", "f64", (8192, 8192), (8192, 8192), doubting=["measure_lines", "check_sizes"]))
    assert got[:6] == ["solve_doubles", *RESIDUES[:4], "check_sizes"]
    assert set(got[6:]) == {"solve_doubles", "gemm", "map"}


def test_a_product_whose_residues_do_not_fit_stays_whole(run):
    assert names(run(90, "gemm", "f64", N, N, largest=8 * 4096**2)) == [*MEASURE, "gemm", "map"]


def test_a_doubtful_split_is_done_again_in_f64(run):
    assert names(run(90, "syrk", "f32", N, doubting=["multiply_halves"])) == [
        *SPLIT,
        "multiply_halves",
        "multiply_doubles",
        "map",
    ]


@pytest.mark.parametrize(
    "problem",
    [
        (90, "trmm", "bf16", N, N),
        (90, "syrk", "f16", (99, 15, 15)),
        (90, "symm", "f64", (99, 99), (99, 99)),
        (90, "herk", "c64", N),
        (90, "syrk", "f64", N),
        (90, "trmm", "c128", N, N),
        (90, "trmm", "c64", (99, 99), (99, 9)),
        (90, "trsm", "f64", N, (4096, 64)),
        (75, "trsm", "f32", N, (4096, 9)),
        (75, "trmm", "f16", (9, 9), (9, 9)),
    ],
)
def test_the_kernels_compile(run, nvrtc, problem):
    for source in set(run(*problem)):
        assert nvrtc(source.text, "90a" if problem[0] == 90 else str(problem[0])).startswith(b"\x7fELF")


@pytest.mark.parametrize(("side", "lower_only", "parts"), [(0, False, 1), (1, False, 2), (-1, False, 1), (0, True, 2)])
def test_a_schedule_covers_each_needed_term_and_evens_the_shares(nvrtc, side, lower_only, parts):
    from tilecli_cuda.matrix.schedule import Tiling, schedule

    order, clusters = 8195, 66
    tiles = schedule(Tiling(order, order * parts, order * parts, 256, 128, parts, side, lower_only), clusters)
    top, left, begin, end, _ = tiles.T
    corners = {(row, column) for row in range(0, order, 256) for column in range(0, order * parts, 128)}
    assert sorted(zip(top, left, strict=True)) == sorted(
        c for c in corners if not lower_only or c[1] // parts < c[0] + 256
    )
    assert (begin == (top * parts if side < 0 else 0)).all()
    assert (end == (np.minimum(top + 256, order) if side > 0 else order) * parts).all()
    rounds, turns = np.divmod(np.arange(len(tiles)), clusters)
    shares = np.bincount(np.where(rounds % 2, clusters - 1 - turns, turns), end - begin)
    assert shares.max() < 1.04 * shares.mean()


def test_a_batch_of_triangles_is_evened_out_as_one(nvrtc):
    from tilecli_cuda.matrix.schedule import Tiling, schedule

    tiles = schedule(Tiling(8192, 1024, 8192, 256, 256, 1, 1, False, packing=2), 66, batch=14)
    top, left, _, end, index = tiles.T
    assert len({*zip(top, left, index, strict=True)}) == len(tiles) == 14 * 32 * 4
    assert (2 * end == top + 256).all()
    rounds, turns = np.divmod(np.arange(len(tiles)), 66)
    shares = np.bincount(np.where(rounds % 2, 65 - turns, turns), end)
    assert shares.max() < 1.04 * shares.mean()
