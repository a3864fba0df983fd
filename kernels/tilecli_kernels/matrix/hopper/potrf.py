"""Cholesky on Hopper: small matrices in registers or shared memory, and larger ones in tiles on the f64 tensor cores.

Each kernel takes the buffers of a, out, the status flag and the counters, then two `MATRIX`, the batch and the jitter.
"""

from functools import cache

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.hopper.gemm_f64 import PANEL_FILES, PANEL_STRIDES, Variant
from tilecli_kernels.matrix.template import Template

WARP = 32
# The most rows that the medium kernel can have.
MEDIUM_ORDER = 128


def _with_ports(template: Template, a: Port) -> Template:
    template.reads({"A": a})
    template.writes(template.working)
    return template


@cache
def small_source(dialect: Dialect, working: DType, lanes: int, a: Port, inverting: bool) -> Source:
    """Returns the kernel that factors or inverts with so many lanes to a matrix, a power of two up to a warp."""
    template = _with_ports(Template(dialect, working, THREADS=2 * WARP, SUBGROUP=lanes, INVERTING=inverting), a)
    return template.completed("factor_small", 2 * WARP, "tiles.cu", "hopper/potrf_warp.cu", "hopper/factor_small.cu")


@cache
def medium_source(dialect: Dialect, working: DType, order: int, a: Port) -> Source:
    """Returns the kernel that gives each matrix a thread block. Only the size of that block depends on the order."""
    panel = 4 if working == dtypes.C128 else 8  # a thread holds a triangle of this order
    template = _with_ports(Template(dialect, working, THREADS=MEDIUM_ORDER, SUBGROUP=WARP, PANEL=panel), a)
    template.macros(TENSOR_CORES=working == dtypes.F64)
    files = "tiles.cu", "hopper/mma_f64.cu", "hopper/potrf_warp.cu", "hopper/potrf_medium.cu"
    lines = (rounded_up(row + 1, WARP) * working.size + VECTOR_BYTES for row in range(rounded_up(order, panel)))
    return template.completed("potrf_medium", rounded_up(order, WARP), *files)._replace(dynamic_shared=sum(lines))


@cache
def tiled_source(dialect: Dialect, variant: Variant, a: Port) -> Source:
    template = _with_ports(variant.template(dialect, **PANEL_STRIDES), a)
    return variant.completed(template, "potrf_f64", *PANEL_FILES, "hopper/potrf_warp.cu", "hopper/potrf_f64.cu")
