"""The epilogue of a library's product, as a pass of its own over the result."""

from functools import cache

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.template import Template

# A thread block takes a square of this side.
SIDE = 32


@cache
def source(dialect: Dialect, dtype: DType) -> Source:
    """The kernel takes the result's buffer, then its `MATRIX` and an `EPILOGUE`."""
    template = Template(dialect, dtype, THREADS=128, SIDE=SIDE)
    template.reads({"OUT": Port(dtype)})
    template.writes(dtype)
    return template.completed("library_epilogue", 128, "tiles.cu", "portable/library_epilogue.cu")
