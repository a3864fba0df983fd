"""The product and the solve on Hopper's f64 tensor cores, for matrices of the working type."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.template import Layout, Template

_TILE_K = 16
# What a kernel needs that goes through its tile by panels.
PANEL_FILES = "substitution.cu", "hopper/panels_f64.cu"
PANEL_STRIDES = {"A_DOWN": "ATile::line_step", "A_ACROSS": "ATile::term_step", "X_DOWN": "BTile::term_step"}


class Tile(NamedTuple):
    """A thread block's results, its warps each way, its stages, and how many blocks should fit on a multiprocessor."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    resident: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across


class Variant(NamedTuple):
    dtype: DType
    tile: Tile
    a: Layout
    b: Layout

    def template(self, dialect: Dialect, **constants: object) -> Template:
        tile = self.tile
        return Template(
            dialect,
            self.dtype,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            WARPS_DOWN=tile.warps_down,
            WARPS_ACROSS=tile.warps_across,
            THREADS=tile.threads,
            STAGES=tile.stages,
            RESIDENT_BLOCKS=tile.resident,
            **self.a.constants("A"),
            **self.b.constants("B"),
            **constants,
        )

    def completed(self, template: Template, name: str, *files: str) -> Source:
        size, tile = self.dtype.size, self.tile
        tiles = (tile.rows, self.a.k_major), (tile.columns, self.b.k_major)
        elements = sum(lines * (_TILE_K + 4) if along else _TILE_K * (lines + 32 // size) for lines, along in tiles)
        source = template.completed(name, tile.threads, "hopper/mma_f64.cu", "hopper/mainloop_f64.cu", *files)
        return source._replace(dynamic_shared=tile.stages * elements * size)


@cache
def multiply_source(dialect: Dialect, variant: Variant, symmetric: bool, c: Port, out: DType, saturate: bool) -> Source:
    """The kernel takes a, b, c, out and a workspace, then epilogue_f64.cu's `Blocks`."""
    template = variant.template(dialect, SYMMETRIC=symmetric)
    template.reads({"C": c})
    template.writes(out, saturate=saturate, run=2)
    return variant.completed(template, "gemm_f64", "hopper/epilogue_f64.cu", "hopper/gemm_f64.cu")


@cache
def solve_source(dialect: Dialect, variant: Variant, inverting: bool) -> Source:
    """The kernel takes a, b, x, the status flag and the counters, then trsm_f64.cu's `Arguments`."""
    template = variant.template(dialect, INVERTING=inverting, **PANEL_STRIDES)
    template.writes(variant.dtype)
    return variant.completed(template, "trsm_f64", *PANEL_FILES, "hopper/trsm_f64.cu")
