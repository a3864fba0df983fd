"""Launches Cholesky and a triangle's inverse on Hopper, each as one kernel for a whole batch."""

import struct

from tilecli.matrix.problems import Cholesky, Factor, Inverse, Solve
from tilecli.matrix.tiled import TiledEngine, factor_arguments, matrix_arguments
from tilecli.views import View
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix import gemm_f64
from tilecli_cuda.matrix.cublas_engine import CublasEngine
from tilecli_cuda.matrix.layouts import layout_of
from tilecli_kernels import dtypes
from tilecli_kernels.geometry import ceiling_power_of_two
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.hopper import potrf
from tilecli_kernels.matrix.hopper.gemm_f64 import Tile, Variant
from tilecli_kernels.matrix.hopper.potrf import WARP

# The bytes of a row up to which a lane holds it in registers.
_ROW_IN_A_LANE = 256
# Above this order, fast f64 tensor cores factor faster than lanes do.
_FACTORED_IN_LANES = 16
# The order up to which a warp to each matrix beats tiles: in a batch that fills the device, and in any.
_IN_A_WARP = {dtypes.F32: 160, dtypes.F64: 160, dtypes.C64: 128, dtypes.C128: 64}
_ALONE_IN_A_WARP = 96
# Up to this order, small tiles let more matrices hide each other's latency.
_IN_SMALL_TILES = 256


def is_small(device: CudaDevice, problem: Cholesky | Inverse) -> bool:
    """Tells whether a matrix is done in the registers of a few lanes, without the f64 tensor cores."""
    most = _FACTORED_IN_LANES if isinstance(problem, Cholesky) and device.has_fast_f64 else WARP
    return problem.out.shape[-1] <= min(most, _ROW_IN_A_LANE // problem.working.size)


def _launch(
    engine: TiledEngine, problem: Cholesky | Inverse, source: Source, grid: int, counters: View | None = None
) -> None:
    (a, out), status = problem.views, engine.alarm.arm()
    scalars = struct.pack("qd", out.shape[0], problem.jitter if isinstance(problem, Cholesky) else 0)
    arguments = factor_arguments(Factor(a, form="triangular")) + matrix_arguments(out) + scalars
    engine.device.launch(source, grid, [view.memory for view in (a, out, status, counters or status)], arguments)


def _in_lanes(engine: TiledEngine, problem: Cholesky | Inverse) -> None:
    (a, out), dialect = problem.views, engine.device.target.dialect
    lanes = max(ceiling_power_of_two(out.shape[-1]), 2)
    source = potrf.small_source(dialect, problem.working, lanes, a.port, isinstance(problem, Inverse))
    _launch(engine, problem, source, -(-out.shape[0] * lanes // source.threads))


def cholesky(engine: CublasEngine, problem: Cholesky) -> None:
    a, out, working = problem.a, problem.out, problem.working
    dialect, (batch, order, _) = engine.device.target.dialect, out.shape
    if is_small(engine.device, problem):
        return _in_lanes(engine, problem)
    if order <= _IN_A_WARP[working] and (order <= _ALONE_IN_A_WARP or batch >= engine.device.processors):
        panels = -(-order // potrf.PANEL)
        return _launch(engine, problem, potrf.medium_source(dialect, working, panels, a.port), batch)
    small = Tile(32, 32, warps_down=2, warps_across=1, stages=2, resident=48 // max(working.size, 6))
    tile = small if order <= _IN_SMALL_TILES else gemm_f64.fitted((64, 64), working, order)
    variant, tiles = Variant(working, tile, layout_of(out, working.is_complex), layout_of(out)), -(-order // tile.rows)
    counters, grid = engine.device.zeros(dtypes.I32, (1 + batch * tiles,)), batch * tiles * (tiles + 1) // 2
    return _launch(engine, problem, potrf.tiled_source(dialect, variant, a.port), grid, counters)


def invert(engine: CublasEngine, problem: Inverse) -> None:
    """Solves for the identity, which makes each column backward stable."""
    problem = problem.as_right()
    if is_small(engine.device, problem):
        return _in_lanes(engine, problem)
    a, out, working = problem.a, problem.out, problem.working
    batch, order, _ = out.shape
    size = (32, 32) if order <= 32 else (64, 64) if batch > 4 else (128, 64)
    tile = gemm_f64.fitted(size, working, order)
    return gemm_f64.solve(engine, Solve(a, out, out, working), tile, inverting=True)
