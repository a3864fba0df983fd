"""The f32 and c64 product on Hopper's 16-bit tensor cores, through two f16 slices or three bf16 ones."""

import struct
from functools import cache

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.hopper.gemm_f16 import EPILOGUE_BYTES, Epilogue
from tilecli_kernels.matrix.hopper.tma_pipeline import THREADS, Pipeline
from tilecli_kernels.matrix.template import Template

# How many slices of each type hold an f32.
SLICES = {dtypes.F16: 2, dtypes.BF16: 3}
# The counts in split_f32.cu's `Control`, and the size of its `Line`.
CONTROL, LINE_BYTES = struct.Struct("16x2Q"), 32
# A line's norm is stored in 32 bits, and two are added.
LONGEST_SUM = 1 << 24

# A warp lists up to so many doubtful results for each tile, in each of the two products, and an entry has this size.
MOST_DOUBTS, DOUBT_BYTES = 24, 32

_COMMON_FILES = "tiles.cu", "hopper/bands.cu", "hopper/split_f32.cu"


@cache
def split_source(dialect: Dialect, working: DType, port: Port, slice_type: DType) -> Source:
    """The kernel takes the matrix, the slices, the workspace and the status flag, then its `Arguments`."""
    template = Template(dialect, working, THREADS=256, RESIDENT_THREADS=1024, SLICES=SLICES[slice_type])
    template.reads({"A": port})
    given = ir.node("parameter", ir.F32, (), 0)
    lines, (rounded,) = template.statements([codecs.round_to(given, slice_type)], {given: "x"})
    template.function("f32", "nearest_slice", ["f32 x"], [*lines, f"return {rounded};"])
    template.define("store_slice", f"#define store_slice {template.store(slice_type, 8)}")
    return template.completed("split_f32", 256, *_COMMON_FILES, "hopper/split_f32_passes.cu")


@cache
def product_source(
    dialect: Dialect, working: DType, pipeline: Pipeline, a: Port, b: Port, epilogue: Epilogue
) -> Source:
    """The kernel takes a, b, c, out, the workspace, two flags, the doubts and the tiles, then an `Arguments`."""
    template = epilogue.template(dialect, working, pipeline.columns, a, b)
    template.macros(SLICES=pipeline.slices, THREADS=THREADS, MOST_DOUBTS=MOST_DOUBTS, C_BYTES=epilogue.c.dtype.size)
    files = "epilogue_f32.cu", "split_f32_factors.cu", "split_f32_review.cu", "split_f32_gemm.cu"
    paths = *_COMMON_FILES, *(f"hopper/{name}" for name in files)
    return pipeline.completed(template, "gemm_split_f32", *paths, own_bytes=EPILOGUE_BYTES)


@cache
def dots_source(dialect: Dialect, working: DType, a: Port, b: Port, out: DType, saturate: bool) -> Source:
    """The kernel takes a, b, out, the workspace and the doubts, then split_f32_factors.cu's `Product`."""
    template = Template(dialect, working, THREADS=256)
    template.reads({"A": a, "B": b})
    template.writes(out, saturate=saturate)
    files = "hopper/split_f32_factors.cu", "hopper/split_f32_dots.cu"
    return template.completed("redo_dot_products", 256, *_COMMON_FILES, *files)
