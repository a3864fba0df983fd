"""The product, the solve and Cholesky on Hopper's f64 tensor cores, for matrices of the working type."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.template import Layout, Template

_DEPTH = 16
SMALL_THREADS = 64


class Tile(NamedTuple):
    """A thread block's results, its warps each way, its stages, and how many should fit on a multiprocessor."""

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
            RESIDENT_GROUPS=tile.resident,
            **self.a.constants("A"),
            **self.b.constants("B"),
            **constants,
        )

    def completed(self, template: Template, name: str, *files: str) -> Source:
        size, tile = self.dtype.size, self.tile
        tiles = (tile.rows, self.a.along_depth), (tile.columns, self.b.along_depth)
        elements = sum(lines * (_DEPTH + 4) if along else _DEPTH * (lines + 32 // size) for lines, along in tiles)
        source = template.completed(name, tile.threads, "hopper/mainloop_f64.cu", *files)
        return source._replace(dynamic_shared=tile.stages * elements * size)


@cache
def multiply_source(dialect: Dialect, variant: Variant, symmetric: bool, c: Port, out: DType, saturate: bool) -> Source:
    """Takes the buffers of a, b, c, out and a workspace, then epilogue_f64.cu's `Blocks`."""
    template = variant.template(dialect, SYMMETRIC=symmetric)
    template.reads({"C": c})
    template.writes(out, saturate=saturate, run=2)
    return variant.completed(template, "gemm_f64", "hopper/epilogue_f64.cu", "hopper/gemm_f64.cu")


@cache
def solve_source(dialect: Dialect, variant: Variant, inverting: bool) -> Source:
    """Takes the buffers of a, b, x, the status flag and the counters, then trsm_f64.cu's `Arguments`."""
    return _by_panels(dialect, variant, "trsm_f64", {}, INVERTING=inverting)


@cache
def cholesky_source(dialect: Dialect, variant: Variant, a: Port) -> Source:
    """Takes the buffers of a, out, the status flag and the counters, then potrf_f64.cu's `Arguments`."""
    return _by_panels(dialect, variant, "potrf_f64", {"A": a})


@cache
def small_cholesky_source(dialect: Dialect, working: DType, lanes: int, a: Port) -> Source:
    """Takes what `cholesky_source` does. A matrix has so many lanes, a power of two up to 32."""
    template = Template(dialect, working, THREADS=SMALL_THREADS, TEAM=lanes)
    template.reads({"A": a})
    template.writes(working)
    return template.completed("potrf_small", SMALL_THREADS, "tiles.cu", "hopper/potrf_warp.cu", "hopper/potrf_small.cu")


def _by_panels(dialect: Dialect, variant: Variant, name: str, ports: dict[str, Port], **constants: object) -> Source:
    strides = {"A_DOWN": "ATile::line_step", "A_ACROSS": "ATile::term_step", "X_DOWN": "BTile::term_step"}
    template = variant.template(dialect, **strides, **constants)
    if ports:
        template.reads(ports)
    template.writes(variant.dtype)
    files = "substitution.cu", "hopper/panels_f64.cu", *["hopper/potrf_warp.cu"] * bool(ports), f"hopper/{name}.cu"
    return variant.completed(template, name, *files)
