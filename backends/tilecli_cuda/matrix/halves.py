"""Launches products on Hopper's 16-bit tensor cores: narrow factors as they lie, and f32 or c64 ones split in two."""

import struct
from typing import TYPE_CHECKING

from tilecli.matrix import blocks, elements
from tilecli.matrix.problems import Factor, Product, with_factors
from tilecli.matrix.tiled import TiledEngine, factor_words, product_words
from tilecli.views import View
from tilecli_cuda.matrix import ring
from tilecli_cuda.matrix.layouts import groups_of, has_aligned_rows, layout_of
from tilecli_cuda.matrix.ring import Operand, is_loadable
from tilecli_cuda.matrix.schedule import Tiling
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import ceiling_power_of_two, rounded_up
from tilecli_kernels.matrix.halves import product_source, small_source, split_source
from tilecli_kernels.matrix.ring import BOX, GROUP_ROWS, LARGEST_TILE, Ring

if TYPE_CHECKING:
    from tilecli_cuda.matrix.engine import HopperEngine


def choose_ring(product: Product, factors: DType, split: bool, processors: int) -> Ring:
    """The widest tile that still gives most multiprocessors work."""
    batch, rows, columns = product.out.shape
    columns *= product.working.parts
    row_blocks = batch * -(-rows // GROUP_ROWS) // (1 if product.upper == "product" else 2)
    width = widest = 128 if split else 256
    while width > BOX and (columns <= width // 2 or row_blocks * -(-columns // width) < processors * 3 // 4):
        width //= 2
    return Ring(factors.name, 1 + split, width, 2 if width == widest and rows >= 4 * LARGEST_TILE else 1)


def multiply_narrow(engine: "HopperEngine", product: Product, dtype: DType) -> None:
    """`dtype` is the 16-bit type that holds both factors."""

    def loadable(factor: Factor) -> Factor:
        if factor.view.dtype == dtype and (is_loadable(factor.view) or is_loadable(factor.view.transposed)):
            return factor
        return elements.converted(engine.device, factor, dtype, alignment=BOX)

    product = with_factors(product, loadable)
    a, b = product.a.view, product.b.view.transposed
    _launch(engine, product, Operand(a, a.strides[0] != 0), Operand(b, b.strides[0] != 0))


def multiply_small(engine: "HopperEngine", product: Product, dtype: DType) -> None:
    """Likewise, in tiles of 16 to 64 rows."""
    product = with_factors(product, lambda factor: blocks.as_type(engine, factor, dtype))
    a, b, out, c = product.a.view, product.b.view, product.out, product.c or product.out
    side = min(max(ceiling_power_of_two(min(out.shape[1:])), 16), BOX)
    tiles = groups_of((side, side), out.shape)
    layouts = [layout._replace(run=max(layout.run, 1)) for layout in (layout_of(a), layout_of(b.transposed))]
    device = engine.device
    source = small_source(device.target.dialect, dtype, side, *layouts, c.port, out.dtype, product.saturate)
    words = product_words(product) + struct.pack("q2i", tiles, _side(product), _has_runs(out))
    device.launch(source, -(-tiles * side // BOX), [a.memory, b.memory, c.memory, out.memory], words)


def _side(product: Product) -> int:
    return 0 if product.a.form == "general" else 1 if product.a.lower else -1


def _has_runs(out: View) -> bool:
    return has_aligned_rows(out) or has_aligned_rows(out.transposed)


def multiply_split(engine: "HopperEngine", product: Product) -> None:
    """Sets the alarm if the halves cannot give f32's accuracy, or anything is not finite."""
    product, working = product.as_lower(), product.working
    a, a_facts = split(engine, product.a, working, doubled=False)
    shared = product.is_rank_update and not working.is_complex
    b, b_facts = (a, a_facts) if shared else split(engine, product.b.transposed, working, doubled=working.is_complex)
    _launch(engine, product, a, b, (a_facts, b_facts))


def split(engine: TiledEngine, factor: Factor, working: DType, *, doubled: bool) -> tuple[Operand, View]:
    """The halves, and the lines' facts as (batch, lines, 2) words: each one's peak and its count of lost elements."""
    device, view = engine.device, factor.view
    batch, rows, depth = view.shape if view.strides[0] else (1, *view.shape[1:])
    lines, line = rounded_up(rows, LARGEST_TILE), rounded_up(depth * working.parts, BOX)
    facts = device.zeros(dtypes.I32, (batch, lines, 2))
    planes = device.empty(dtypes.F16, (2 * batch, rows * (1 + doubled), line))
    source = split_source(device.target.dialect, working, view.port)
    groups, words = batch * -(-rows // BOX) * line // BOX, factor_words(factor)
    for second_pass in (False, True):
        rest = struct.pack("3q2i", line, planes.strides[0], lines, second_pass, doubled)
        device.launch(source, groups, [view.memory, planes.memory, facts.memory], words + rest)
    return Operand(planes, batch > 1), facts


def _launch(
    engine: "HopperEngine", product: Product, a: Operand, b: Operand, facts: tuple[View, View] | None = None
) -> None:
    device, out, c, parts = engine.device, product.out, product.c or product.out, product.working.parts
    (rows, columns, depth), side, lower_only = product.extents, _side(product), product.upper != "product"
    chosen = choose_ring(product, a.view.dtype, facts is not None, device.processors)
    chosen = chosen._replace(a_along_depth=is_loadable(a.view), b_along_depth=is_loadable(b.view))
    tiling = Tiling(rows, columns * parts, depth * parts, chosen.rows, chosen.columns, parts, side, lower_only)
    lines = [each.shape[1] for each in facts] if facts else [0, 0]
    words = product_words(product) + struct.pack("2q2i", *lines, side, _has_runs(out))
    views = (*facts, c, out, engine.alarm.arm()) if facts else (a.view, b.view, c, out, out)
    source = product_source(device.target.dialect, product.working, chosen, c.port, out.dtype, product.saturate)
    ring.launching(device, source, tiling, out.shape[0], (a, b), views, words)()
