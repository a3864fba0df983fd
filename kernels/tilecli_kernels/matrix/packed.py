"""The product of large matrices on a device without a BLAS: big register tiles over factors packed for vector loads."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.template import Template


class Blocking(NamedTuple):
    """A group's results, the terms that it adds at a time, and one thread's results."""

    rows: int
    columns: int
    depth: int
    tall: int
    wide: int
    zigzag: int = 0

    @property
    def threads(self) -> int:
        return self.rows // self.tall * self.columns // self.wide

    def shared_bytes(self, working: DType) -> int:
        return 2 * self.depth * (self.rows + self.columns) * working.size


@cache
def multiply_source(dialect: Dialect, working: DType, blocking: Blocking) -> Source:
    """Takes the buffers of a, b and out, then their three `MATRIX`, a `FINISH` and how far back a's rows reach."""
    sizes = {name.upper(): size for name, size in blocking._asdict().items()}
    vector = "double2" if working.is_wide else "float4"
    template = Template(dialect, working, THREADS=blocking.threads, VECTOR=vector, **sizes)
    template.writes(working)
    return template.completed("multiply_packed", blocking.threads, "packed.cu")
