"""Launches Cholesky and a triangle's inverse on Hopper, each as one kernel for a whole batch."""

import struct

from tilecli.matrix.problems import Cholesky, Factor, Inverse, Solve
from tilecli.matrix.tiled import TiledEngine, factor_arguments, matrix_arguments
from tilecli_cuda.matrix import gemm_f64
from tilecli_cuda.matrix.layouts import layout_of
from tilecli_kernels import dtypes
from tilecli_kernels.geometry import ceiling_power_of_two
from tilecli_kernels.matrix.hopper import potrf
from tilecli_kernels.matrix.hopper.gemm_f64 import Tile, Variant
from tilecli_kernels.matrix.hopper.potrf import WARP

# The bytes of a row up to which a lane holds it in registers, and up to which a warp's matrix is in shared memory.
_ROW_IN_A_LANE, _ROW_IN_A_WARP = 256, 512
# Up to this order, small tiles let more matrices hide each other's latency.
_IN_SMALL_TILES = 256


def fits_a_warp(problem: Cholesky) -> bool:
    return problem.out.shape[-1] * problem.working.size <= _ROW_IN_A_WARP


def cholesky(engine: TiledEngine, problem: Cholesky) -> None:
    a, out, working, jitter = problem
    device, dialect, (batch, order, _) = engine.device, engine.device.target.dialect, out.shape
    counters = status = engine.alarm.arm()
    if order <= min(WARP, _ROW_IN_A_LANE // working.size):
        lanes = max(ceiling_power_of_two(order), 2)
        source = potrf.small_source(dialect, working, lanes, a.port)
        grid = -(-batch * lanes // source.threads)
    elif fits_a_warp(problem):
        source, grid = potrf.medium_source(dialect, working, -(-order // WARP), a.port), batch
    else:
        small = Tile(32, 32, warps_down=2, warps_across=1, stages=2, resident=48 // max(working.size, 6))
        tile = small if order <= _IN_SMALL_TILES else gemm_f64.fitted((64, 64), working, order)
        variant = Variant(working, tile, layout_of(out, working.is_complex), layout_of(out))
        source, tiles = potrf.tiled_source(dialect, variant, a.port), -(-order // tile.rows)
        grid = batch * tiles * (tiles + 1) // 2
        counters = device.zeros(dtypes.I32, (1 + batch * tiles,)) if tiles > 1 else status
    lower = Factor(a, form="triangular")
    arguments = factor_arguments(lower) + matrix_arguments(out) + struct.pack("qd", batch, jitter)
    device.launch(source, grid, [view.memory for view in (a, out, status, counters)], arguments)


def invert(engine: TiledEngine, problem: Inverse) -> None:
    """Solves for the identity, which makes each column backward stable."""
    problem = problem.as_right()
    a, out, working = problem.a, problem.out, problem.working
    batch, order, _ = out.shape
    size = (32, 32) if order <= 32 else (64, 64) if batch > 4 else (128, 64)
    gemm_f64.solve(engine, Solve(a, out, out, working), gemm_f64.fitted(size, working, order), inverting=True)
