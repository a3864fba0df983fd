"""Cholesky on Hopper: small matrices within a warp, and larger ones in tiles on the f64 tensor cores.

Each kernel takes the buffers of a, out, the status flag and the counters, then two `MATRIX`, the batch and the jitter.
"""

from functools import cache

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.hopper.gemm_f64 import PANEL_FILES, PANEL_STRIDES, Variant
from tilecli_kernels.matrix.template import Template

WARP = 32


def _with_ports(template: Template, a: Port) -> Template:
    template.reads({"A": a})
    template.writes(template.working)
    return template


@cache
def small_source(dialect: Dialect, working: DType, lanes: int, a: Port) -> Source:
    """Returns the kernel that gives each matrix so many lanes, a power of two up to a warp."""
    template = _with_ports(Template(dialect, working, THREADS=2 * WARP, SUBGROUP=lanes), a)
    return template.completed("potrf_small", 2 * WARP, "tiles.cu", "hopper/potrf_warp.cu", "hopper/potrf_small.cu")


@cache
def medium_source(dialect: Dialect, working: DType, slabs: int, a: Port) -> Source:
    """Returns the kernel that gives each matrix a warp, and each lane a row in each of `slabs` runs of 32."""
    template = _with_ports(Template(dialect, working, THREADS=WARP, SLABS=slabs), a)
    return template.completed("potrf_medium", WARP, "tiles.cu", "hopper/potrf_warp.cu", "hopper/potrf_medium.cu")


@cache
def tiled_source(dialect: Dialect, variant: Variant, a: Port) -> Source:
    template = _with_ports(variant.template(dialect, **PANEL_STRIDES), a)
    return variant.completed(template, "potrf_f64", *PANEL_FILES, "hopper/potrf_warp.cu", "hopper/potrf_f64.cu")
