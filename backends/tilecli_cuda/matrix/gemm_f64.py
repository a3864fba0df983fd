"""Launches products and solves on Hopper's f64 tensor cores."""

import struct
from functools import lru_cache
from typing import NamedTuple

from tilecli.matrix import blocks, elements
from tilecli.matrix.problems import Product, Solve, with_factors
from tilecli.matrix.tiled import TiledEngine, factor_arguments, matrix_arguments, product_arguments, solve_arguments
from tilecli.views import Shape, View
from tilecli_cuda.matrix.layouts import count_tiles, layout_of
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.matrix.hopper.gemm_f64 import Tile, Variant, multiply_source, solve_source

# The tuned tiles, by (rows, columns). Complex tiles are smaller, as each element takes two sums.
TILES = {
    (tile.rows, tile.columns): tile
    for tile in [
        Tile(128, 128, warps_down=2, warps_across=4, stages=4, resident=1),
        Tile(128, 64, warps_down=2, warps_across=2, stages=3, resident=2),
        Tile(64, 128, warps_down=1, warps_across=4, stages=3, resident=2),
        Tile(64, 64, warps_down=2, warps_across=2, stages=3, resident=3),
        Tile(32, 64, warps_down=1, warps_across=2, stages=3, resident=8),
        Tile(128, 32, warps_down=8, warps_across=1, stages=4, resident=2),
        Tile(128, 16, warps_down=8, warps_across=1, stages=4, resident=2),
        Tile(32, 32, warps_down=2, warps_across=2, stages=6, resident=3),
        Tile(32, 16, warps_down=2, warps_across=1, stages=8, resident=4),
        Tile(16, 16, warps_down=1, warps_across=1, stages=2, resident=16),
    ]
}
COMPLEX_TILES = {
    (tile.rows, tile.columns): tile
    for tile in [Tile(64, 64, 2, 2, 3, 2), Tile(64, 16, 4, 1, 4, 2), Tile(32, 32, 2, 2, 3, 3), Tile(16, 16, 1, 1, 2, 8)]
}
# This one reads the mirrored half of a symmetric factor once, with warps enough to gather it.
_SYMMETRIC_TILE = Tile(64, 64, warps_down=4, warps_across=2, stages=4, resident=2)


def fitted(size: tuple[int, int], working: DType, k: int) -> Tile:
    """Returns the tile of this size, with no more stages than K can fill, which leaves room for more thread blocks."""
    if working.is_complex:
        tile = COMPLEX_TILES.get(size) or COMPLEX_TILES[64, 64 if size[1] >= 64 else 16]
    else:
        tile = Tile(64, 64, 2, 2, 3, 4) if size == (64, 64) and not working.is_wide else TILES[size]
    return tile._replace(stages=2, resident=2 * tile.resident) if k <= 32 and tile.stages > 4 else tile


def product_tile(product: Product, processors: int) -> Tile:
    wanted = processors * (1 if product.upper == "product" else 2)
    return _product_tile(product.out.shape, product.a.view.shape[2], product.working, product.a.form, wanted)


@lru_cache(maxsize=256)
def _product_tile(shape: Shape, k: int, working: DType, form: str, wanted: int) -> Tile:
    """Picks a product's tile. It takes `wanted` tiles to give each multiprocessor one."""
    _, rows, columns = shape
    if (
        form == "symmetric"
        and working.parts == 1
        and 32 < columns <= 64 < rows
        and count_tiles((64, 64), shape) >= wanted * 3 // 4
    ):
        return _SYMMETRIC_TILE
    if rows <= 16:
        size = 16, 16
    elif columns <= 16:
        size = 32, 16
    elif rows <= 32 or columns <= 32 or count_tiles((64, 64), shape) < wanted * 3 // 2:
        size = 32, 32
    elif form == "triangular" and rows <= 256 and not working.is_wide:
        size = 32, 64
    elif min(rows, columns, k) < 1024 or count_tiles((128, 64), shape) < wanted * 6:
        size = 64, 64
    elif count_tiles((128, 128), shape) >= wanted * 12:
        size = 128, 128  # slower for each clock, but a long product runs at the clock that its power allows
    else:
        size = (128, 64) if form == "general" else (64, 128)
    return fitted(size, working, k)


def solve_tile(problem: Solve) -> Tile:
    """Picks a solve's tile. Few columns get a narrow one, as each step down the diagonal then takes less time."""
    batch, order, columns = problem.x.shape
    if order <= 32:
        size = (16, 16) if order <= 16 else (32, 32)
    elif columns <= 32 or batch * columns <= 1024:
        size = (32, 16) if order <= 64 else (128, 16) if columns <= 16 or batch * columns <= 128 else (128, 32)
    elif order <= 256:
        size = (64, 64) if problem.working.is_wide else (32, 64)
    else:
        size = 128, 64
    return fitted(size, problem.working, order)


class Blocks(NamedTuple):
    """The blocks that the Ozaki scheme leaves to f64, as epilogue_f64.cu's `Blocks` describes them."""

    workspace: View
    needs: int
    line: int
    extra: int


def multiply(engine: TiledEngine, product: Product, tile: Tile, only: Blocks | None = None) -> None:
    """Computes a product whose `a` is not Hermitian, or `only` some of its blocks."""
    device, working = engine.device, product.working
    if not (blocks.has_type(product.a.view, working) and blocks.has_type(product.b.view, working)):
        product = with_factors(product, lambda factor: blocks.as_type(engine, factor, working))
    product, symmetric = product.as_lower(), product.a.form == "symmetric"
    if symmetric:
        product = product._replace(a=(product.a if product.a.lower else product.a.transposed)._replace(form="general"))
    a, b, out, c = product.a, product.b.view.transposed, product.out, product.c or product.out
    variant = Variant(working, tile, layout_of(a.view, a.conjugated), layout_of(b, product.b.conjugated))
    source = multiply_source(device.target.dialect, variant, symmetric, c.port, out.dtype, product.saturate)
    buffers = [a.view.memory, b.memory, c.memory, out.memory, (only.workspace if only else out).memory]
    device.launch(source, count_tiles((tile.rows, tile.columns), out.shape), buffers, gemm_arguments(product, only))


def gemm_arguments(product: Product, only: Blocks | None) -> bytes:
    """Packs epilogue_f64.cu's `Blocks`."""
    out = product.out
    between, down, across = out.strides
    aligned = across == 1 and (out.memory.address // out.dtype.size + out.offset | between | down) % 2 == 0
    rest = struct.pack("2q2i", aligned, *(only[1:] if only else (0, 0, 0)))
    return product_arguments(product._replace(b=product.b.transposed)) + rest


def solve(engine: TiledEngine, problem: Solve, tile: Tile, *, inverting: bool = False) -> None:
    """Solves in one launch. If `inverting`, the identity stands in for b, which must be x."""
    if not blocks.has_type(problem.b, problem.working) or problem.b.strides[1:] != problem.x.strides[1:]:
        elements.copy(engine.device, problem.b, problem.x)
        problem = problem._replace(b=problem.x)
    if not blocks.has_type(problem.a.view, problem.working):
        problem = problem._replace(a=blocks.as_type(engine, problem.a, problem.working))
    a, b, x, working, alpha, _ = problem.as_lower()
    batch, order, columns = x.shape
    b, x = b.transposed, x.transposed
    layout = min(layout_of(b), layout_of(x), key=lambda each: abs(each.run))
    variant = Variant(working, tile, layout_of(a.view, a.conjugated), layout)
    source = solve_source(engine.device.target.dialect, variant, inverting)
    chains, status = batch * -(-columns // tile.columns), engine.alarm.arm()
    counters = engine.device.zeros(dtypes.I32, (1 + chains,)) if order > tile.rows else status
    arguments = factor_arguments(a) + matrix_arguments(b) + matrix_arguments(x)
    arguments += solve_arguments(working, alpha, chains)
    buffers = [a.view.memory, b.memory, x.memory, status.memory, counters.memory]
    engine.device.launch(source, chains * -(-order // tile.rows), buffers, arguments)
