"""The product of 16-bit factors on Hopper's tensor cores."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.hopper.tma_pipeline import Pipeline
from tilecli_kernels.matrix.template import Layout, Template

# The shared memory in which eight warps stage their results.
EPILOGUE_BYTES = 8 * 16 * 34 * 4
_EPILOGUE_FILES = "hopper/epilogue_f32.cu", "hopper/epilogue_f16.cu"


class Epilogue(NamedTuple):
    """What epilogue_f32.cu is compiled for. With all its cases in one kernel, compiling would take twice as long."""

    c: Port
    out: DType
    saturate: bool
    adds: bool
    # One of `UPPERS`.
    upper: str

    def template(self, dialect: Dialect, working: DType, columns: int, a: Port, b: Port) -> Template:
        run = min(VECTOR_BYTES // self.out.size, columns // 2)
        template = Template(dialect, working, COLUMNS=columns, RUN=run, ADDS=self.adds, UPPER=self.upper.upper())
        template.reads({"A": a, "B": b, "C": self.c})
        template.writes(self.out, saturate=self.saturate, run=run)
        return template


def _template(dialect: Dialect, factors: DType, columns: int, epilogue: Epilogue) -> Template:
    template = epilogue.template(dialect, dtypes.F32, columns, Port(factors), Port(factors))
    template.macros(ONE=hex(factors.bias << factors.fraction_bits))
    return template


@cache
def product_source(dialect: Dialect, pipeline: Pipeline, epilogue: Epilogue) -> Source:
    """The kernel takes a, b, c, out and the tiles, then gemm_f16.cu's `Arguments`."""
    template = _template(dialect, dtypes.BY_NAME[pipeline.factors], pipeline.columns, epilogue)
    return pipeline.completed(template, "gemm_f16", *_EPILOGUE_FILES, "hopper/gemm_f16.cu", own_bytes=EPILOGUE_BYTES)


@cache
def small_source(dialect: Dialect, factors: DType, side: int, a: Layout, b: Layout, epilogue: Epilogue) -> Source:
    """The kernel takes a, b, c and out, then gemm_f16_small.cu's `Arguments`. A block has 64 / `side` tiles."""
    template = _template(dialect, factors, side, epilogue)
    template.macros(SIDE=side, THREADS=128, RESIDENT_BLOCKS=6, FACTORS=f'"{factors.name}"')
    template.macros(**a.constants("A"), **b.constants("B"))
    return template.completed("gemm_f16_small", 128, *_EPILOGUE_FILES, "hopper/gemm_f16_small.cu")
