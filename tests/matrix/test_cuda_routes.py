"""Which route each problem takes on each kind of NVIDIA GPU, and that its kernels compile. The GPU is a stand-in."""

import math
import operator
import threading
from dataclasses import replace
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
from tilecli_kernels.matrix.hopper.ozaki import BLOCK, CONTROL, COUNTS

H100 = {"capability": 90, "has_fast_f64": True}
H20 = {"capability": 90, "has_fast_f64": False}
A100 = {"capability": 80, "has_fast_f64": True}
T4 = {"capability": 75, "has_fast_f64": False}
N, ODD, LARGE = (4096, 4096), (4099, 4099), (8192, 8192)
SPLIT, F64, OZAKI, TILES = "f16 split", "f64 tensor cores", "Ozaki, 14 moduli", "portable tiles"


@pytest.fixture
def run(nvrtc, monkeypatch, routes):
    """`run(gpu, routine, type, *shapes)` gives the routes taken, and the kernels and their grids as `run.launched`."""
    from tilecli_cuda import status
    from tilecli_cuda.device import CudaBuffer, CudaDevice
    from tilecli_cuda.matrix import cublas_engine, engine, tma_pipeline

    class StandIn(CudaDevice):
        def __init__(self, capability, has_fast_f64, largest=1 << 40, clusters=66, demand=(), sets_status=None):
            self.info, self.selected = (
                DeviceInfo("cuda", 0, "stand-in", True, 1 << 36),
                SimpleNamespace(call=operator.call),
            )
            self.capability, self.has_fast_f64, self.processors = capability, has_fast_f64, 132
            self.largest, self.clusters, self.demand, self.sets_status = largest, clusters, demand, sets_status
            dialect = dialects.with_ptx(dialects.CUDA, capability)
            self.target = Target(dialect if clusters else replace(dialect, clusters=False))

        def allocate(self, nbytes):
            if nbytes > self.largest:
                raise DeviceMemoryError("out of memory")
            return CudaBuffer(SimpleNamespace(ptr=1 << 20, device_id=0, memset_async=lambda *_: None), nbytes)

        def resident_clusters(self, *_):
            return self.clusters

        def launcher(self, source, groups, *_):
            def start(arguments, *buffers):
                taken.launched[source] = groups
                if source.name == self.sets_status:
                    next(buffer for buffer in buffers if hasattr(buffer, "votes")).votes[:3] = b"\1" * 3

            return start

        def built(self, source, *_):
            taken.built.add(source)

        def read_flags(self, flags):
            return CONTROL.pack(1, *self.demand) if self.demand else bytes(flags.nbytes)

        def upload(self, *_):
            pass

        wait = upload

    monkeypatch.setattr(engine, "REHEARSED_FROM", math.inf)
    monkeypatch.setattr(status, "_thread", threading.local())
    monkeypatch.setattr(status, "PinnedFlag", lambda _: SimpleNamespace(address=0, votes=bytearray(32)))
    cublas = SimpleNamespace(**dict.fromkeys(["gemm", "rank_update", "symmetric_product"], lambda *_: None))
    monkeypatch.setattr(cublas_engine, "cublas_of", lambda _: cublas)
    monkeypatch.setattr(tma_pipeline, "encode_tensor_map", lambda *_: bytes(128))

    def taken(gpu, routine, name, *shapes, **traits):
        device, dtype, taken.launched, taken.built = StandIn(**gpu, **traits), dtypes.BY_NAME[name], {}, set()
        operands = [graph.array(index, dtype, shape) for index, shape in enumerate(shapes)]
        node = commands.find(routine).function(
            *operands, **({} if routine in ("gemm", "inverse") else {"uplo": "lower"})
        )
        views = [device.empty(each.dtype, each.shape) for each in (*operands, node)]
        node.attribute.run(Executor(device), views[:-1], views[-1], saturate=False)
        return routes()

    return taken


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ((H100, "trmm", "bf16", N, N), {"bf16 tensor cores"}),
        ((H100, "gemm", "e4m3", N, N), {"f16 tensor cores"}),
        ((H100, "trmm", "f32", ODD, ODD), {SPLIT}),
        ((H100, "hemm", "c64", N, N), {SPLIT}),
        ((H100, "trsm", "f32", (2048, 2048), (2048, 8192)), {SPLIT, F64}),
        ((H100, "trmm", "f32", N, (4096, 64)), {F64}),
        ((H100, "trsm", "f32", (4096, 64, 64), (4096, 64, 64)), {F64}),
        ((H100, "trsm", "f32", (99, 4, 4), (99, 4, 4)), {"a thread to each column"}),
        ((H100, "syrk", "f32", (512, 262144)), {"cuBLAS"}),
        ((H100, "symm", "f64", N, N), {OZAKI}),
        ((H100, "gemm", "f64", (2, *ODD), (2, *ODD)), {OZAKI}),
        ((H100, "trmm", "c128", N, N), {OZAKI}),
        ((H100, "trsm", "f64", LARGE, LARGE), {OZAKI, F64}),
        ((H100, "symm", "f64", N, (4096, 512)), {"cuBLAS"}),
        ((H100, "herk", "c128", (2048, 64)), {F64}),
        ((H100, "cholesky", "f64", LARGE), {F64}),
        ((H100, "cholesky", "f32", (16384, 16384)), {F64, SPLIT}),
        ((H100, "cholesky", "f32", (999, 12, 12)), {"a thread to each row"}),
        ((H100, "cholesky", "f32", (999, 20, 20)), {F64}),
        ((H100, "cholesky", "c64", (999, 100, 100)), {F64}),
        ((H20, "cholesky", "f32", (999, 20, 20)), {"a thread to each row"}),
        ((H20, "cholesky", "f32", (999, 100, 100)), {TILES}),
        ((A100, "trmm", "f32", (1024, 1024), (1024, 4096)), {"cuBLAS"}),
        ((A100, "cholesky", "f32", (999, 999)), {TILES}),
        ((A100, "cholesky", "f64", N), {TILES, "cuBLAS"}),
        ((A100, "trsm", "f32", N, (4096, 64)), {TILES}),
        ((A100, "trmm", "bf16", (4096, 64, 64), (4096, 64, 64)), {TILES}),
    ],
)
def test_routes(run, problem, expected):
    assert set(run(*problem)) == expected


@pytest.mark.parametrize("name", ["bf16", "f32", "c64"])
@pytest.mark.parametrize("routine", ["trmm", "trsm", "symm"])
@pytest.mark.parametrize("shapes", [(N, N), (N, (4096, 64)), ((512, 64, 64), (512, 64, 64)), ((300, 300), (300, 300))])
def test_a_hopper_with_slow_f64_keeps_narrower_work_off_it(run, routine, name, shapes):
    taken = run(H20, routine, name, *shapes)
    assert F64 not in taken
    assert shapes != (N, N) or taken.keys() & {SPLIT, "bf16 tensor cores"}


def test_a_hopper_with_slow_f64_takes_residues_sooner(run):
    problem = "gemm", "f64", (1024, 1024), (1024, 1024)
    assert set(run(H20, *problem)) == {OZAKI} != set(run(H100, *problem))


def test_a_persistent_kernel_starts_only_the_clusters_that_fit_at_once(run):
    run(H100, "gemm", "bf16", N, N, clusters=57)
    assert [*run.launched.values()] == [2 * 57]
    for name in ("bf16", "f32", "f64"):
        run(H100, "gemm", name, N, N, clusters=0)
        assert not any("#define CLUSTER 2" in source.text for source in run.launched)


def test_a_large_routine_s_kernels_are_built_ahead_of_their_launches(run, monkeypatch):
    from tilecli_cuda.device import CudaDevice
    from tilecli_cuda.matrix import engine

    monkeypatch.setattr(engine, "REHEARSED_FROM", 0)
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    for name in ("allocate", "upload", "wait"):  # the rehearsal does these on the real GPU
        monkeypatch.setattr(CudaDevice, name, lambda self, *given, name=name: getattr(self._device, name)(*given))
    run(H100, "trsm", "f32", N, N)
    assert run.built == set(run.launched)
    assert len(run.built) > 3


def test_a_rehearsal_starts_nothing_in_cublas(run, monkeypatch):
    from tilecli_cuda.device import CudaDevice
    from tilecli_cuda.matrix import cublas, cublas_engine, engine

    real = cublas_engine.cublas_of(None)
    monkeypatch.setattr(engine, "REHEARSED_FROM", 0)
    monkeypatch.setattr(cublas_engine, "cublas_of", cublas.cublas_of)
    monkeypatch.setattr(cublas, "_started", lambda _: real)
    monkeypatch.setattr(CudaDevice, "allocate", lambda self, nbytes: self._device.allocate(nbytes))
    assert set(run(H100, "gemm", "f64", (2048, 2048), (2048, 2048))) == {"cuBLAS"}


def demand(*shares):
    """What the estimate reports if these shares of a product of order 8192 need over 14, 15 and more moduli."""
    return [int(share * 8192**3 / BLOCK**2) for share in (*shares, *[0] * len(COUNTS))][: len(COUNTS)]


def test_the_count_of_moduli_follows_the_data(run):
    problem = H100, "gemm", "f64", LARGE, LARGE
    assert run(*problem, demand=demand(1, 0.5)) == {"Ozaki, 16 moduli": 0}
    assert run(*problem, demand=demand(1, *[1 / 128] * 6)) == {"Ozaki, 15 moduli": 1 / 128}
    assert run(*problem, demand=demand(*[0.9] * 7)) == {"cuBLAS": 0}


def test_a_hopeless_sample_spares_the_other_passes(run):
    assert set(run(H100, "syrk", "f64", N, sets_status="ozaki_sample")) == {"cuBLAS"}
    assert [source.name for source in run.launched if "ozaki" in source.name] == ["ozaki_sample"]


def test_a_product_whose_residues_do_not_fit_stays_whole(run):
    assert set(run(H100, "gemm", "f64", N, N, largest=8 * 4096**2)) == {"cuBLAS"}


def test_a_split_that_objects_is_done_again_in_f64(run):
    assert run(H100, "syrk", "f32", N, sets_status="split_f32") == {SPLIT: 1, F64: 0}


@pytest.mark.parametrize(
    ("problem", "traits"),
    [
        ((H100, "trmm", "bf16", N, N), {}),
        ((H100, "syrk", "f16", (99, 15, 15)), {}),
        ((H100, "symm", "f64", (99, 99), (99, 99)), {}),
        ((H100, "trsm", "c64", (2048, 2048), (2048, 8192)), {}),
        ((H100, "syrk", "f64", LARGE), {}),
        ((H100, "gemm", "c128", LARGE, LARGE), {"demand": demand(1, 1, 1, *[0.01] * 4)}),
        ((H100, "cholesky", "bf16", (99, 5, 5)), {}),
        ((H100, "cholesky", "f32", (99, 70, 70)), {}),
        ((H100, "inverse", "c64", (99, 7, 7)), {}),
        ((H100, "cholesky", "c128", (99, 70, 70)), {}),
        ((T4, "trsm", "f32", N, (4096, 9)), {}),
        ((T4, "trmm", "f16", (9, 9), (9, 9)), {}),
        ((T4, "cholesky", "f32", (999, 999)), {}),
    ],
)
def test_the_kernels_compile(run, nvrtc, problem, traits):
    run(*problem, **traits)
    for source in run.launched:
        assert nvrtc(source.text, "90a" if problem[0] is H100 else "75").startswith(b"\x7fELF")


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
