"""Launches real products and solves on Hopper's f64 tensor cores."""

import struct

from tilecli.matrix import blocks
from tilecli.matrix.problems import Product, Solve, runs_by_rows, with_factors
from tilecli.matrix.tiled import TiledEngine, factor_words, finish_words, matrix_words, solve_words
from tilecli_kernels.matrix.doubles import Tile, Variant, multiply_source, solve_source

LARGE = Tile(128, 128, 2, 4, 4, 1)
MEDIUM = Tile(64, 64, 2, 2, 3, 3)
THIN = Tile(64, 16, 4, 1, 4, 4)
SMALL = Tile(16, 16, 1, 1, 2, 16)


def groups_of(tile: Tile, shape: tuple[int, ...]) -> int:
    batch, rows, columns = shape
    return batch * -(-rows // tile.rows) * -(-columns // tile.columns)


def product_tile(product: Product, processors: int) -> Tile:
    shape = _, rows, columns = product.out.shape
    share = 1 if product.upper == "product" else 2
    if rows <= 32:
        return SMALL
    if min(product.extents) >= 1024 and groups_of(LARGE, shape) >= 3 * processors * share:
        return LARGE
    return MEDIUM if columns > 32 and groups_of(MEDIUM, shape) >= 2 * processors * share else THIN


def solve_tile(problem: Solve, processors: int) -> Tile:
    batch, rows, columns = problem.x.shape
    if rows <= 32:
        return SMALL
    if rows >= 2048 and batch * columns >= 2048:
        return LARGE
    return MEDIUM if columns > 32 and batch * columns > 512 else THIN


def multiply(engine: TiledEngine, product: Product, tile: Tile) -> None:
    """Any real product."""
    device, working = engine.device, product.working
    if not (blocks.has_type(product.a.view, working) and blocks.has_type(product.b.view, working)):
        product = with_factors(product, lambda factor: blocks.as_type(engine, factor, working))
    product = product.as_lower()
    a, b, out, c = product.a, product.b.view.transposed, product.out, product.c or product.out
    symmetric = a.form == "symmetric"
    if symmetric:
        a = (a if a.lower else a.transposed)._replace(form="general")
    variant = Variant(working, tile, runs_by_rows(a.view), runs_by_rows(b))
    source = multiply_source(device.target.dialect, variant, symmetric, c.port, out.dtype, product.saturate)
    between, down, across = out.strides
    aligned = across == 1 and (out.memory.address // out.dtype.size + out.offset | between | down) % 2 == 0
    words = factor_words(a) + matrix_words(b) + matrix_words(c) + matrix_words(out) + finish_words(product)
    buffers = [a.view.memory, b.memory, c.memory, out.memory]
    device.launch(source, groups_of(tile, out.shape), buffers, words + struct.pack("q", aligned))


def solve(engine: TiledEngine, problem: Solve, tile: Tile) -> bool:
    """Any real solve whose b has x's type and runs the same way."""
    a, b, x, working, alpha, _ = problem.as_lower()
    batch, order, columns = x.shape
    b, x = b.transposed, x.transposed
    if not blocks.has_type(b, working) or runs_by_rows(b) != runs_by_rows(x):
        return False
    if not blocks.has_type(a.view, working):
        return solve(engine, problem._replace(a=blocks.as_type(engine, problem.a, working)), tile)
    source = solve_source(engine.device.target.dialect, Variant(working, tile, runs_by_rows(a.view), runs_by_rows(x)))
    chains, alarm = batch * -(-columns // tile.columns), engine.alarm.arm()
    counters = engine.zeros((1 + chains,)) if order > tile.rows else alarm
    words = factor_words(a) + matrix_words(b) + matrix_words(x) + solve_words(working, alpha, chains)
    buffers = [a.view.memory, b.memory, x.memory, alarm.memory, counters.memory]
    engine.device.launch(source, chains * -(-order // tile.rows), buffers, words)
    return True
