"""Cholesky on Hopper: small matrices in registers or shared memory, and larger ones in tiles on the f64 tensor cores.

Each kernel takes the buffers of a, out, the status flag and the counters, then two `MATRIX`, the batch and the jitter.
"""

import itertools
from functools import cache

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.hopper.gemm_f64 import PANEL_FILES, PANEL_STRIDES, Variant
from tilecli_kernels.matrix.template import Template, braced

WARP = 32
# The columns that the medium kernel takes at once.
PANEL = 8
_MEDIUM_FILES = "hopper/mma_f64.cu", "hopper/potrf_warp.cu", "hopper/potrf_medium.cu"


def _with_ports(template: Template, a: Port) -> Template:
    template.reads({"A": a})
    template.writes(template.working)
    return template


@cache
def small_source(dialect: Dialect, working: DType, lanes: int, a: Port, inverting: bool) -> Source:
    """Returns the kernel that factors or inverts with so many lanes to a matrix, a power of two up to a warp."""
    template = _with_ports(Template(dialect, working, THREADS=2 * WARP, SUBGROUP=lanes, INVERTING=inverting), a)
    return template.completed("factor_small", 2 * WARP, "tiles.cu", "hopper/potrf_warp.cu", "hopper/factor_small.cu")


def _slots(panels: int) -> list[list[int]]:
    """Numbers the room for L's blocks, by column and then row. Once its panel is done, a row's room is used again."""
    columns, free, fresh = list[list[int]](), list[int](), itertools.count()
    for panel in range(panels):
        columns.append([0] * panel + [free.pop() if free else next(fresh) for _ in range(panel, panels)])
        free += [column[panel] for column in columns]
    return columns


@cache
def medium_source(dialect: Dialect, working: DType, panels: int, a: Port) -> Source:
    """Returns the kernel that gives a warp to each matrix of so many panels."""
    # The padding puts neighbouring blocks in different banks.
    slots, block_bytes = _slots(panels), PANEL**2 * working.size + VECTOR_BYTES
    places = braced(braced(slot * block_bytes for slot in column) for column in slots)
    template = _with_ports(Template(dialect, working, THREADS=WARP, PANELS=panels, PLACES=places), a)
    template.macros(RUN=max(VECTOR_BYTES // working.size, 2))
    template.macros(RESIDENT_THREADS=WARP * (16 if panels * working.size <= 64 else 8))
    source = template.completed("potrf_medium", WARP, *_MEDIUM_FILES)
    return source._replace(dynamic_shared=(max(map(max, slots)) + 1) * block_bytes)


@cache
def tiled_source(dialect: Dialect, variant: Variant, a: Port) -> Source:
    template = _with_ports(variant.template(dialect, **PANEL_STRIDES), a)
    return variant.completed(template, "potrf_f64", *PANEL_FILES, "hopper/potrf_warp.cu", "hopper/potrf_f64.cu")
