"""The product of large matrices on a device without a BLAS: big register tiles over factors packed for vector loads."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.template import Template


class Blocking(NamedTuple):
    """A work-group's tile of results, the terms that it adds at a time, and one work-item's share of the tile."""

    rows: int
    columns: int
    tile_k: int
    tall: int
    wide: int
    # Whether Hopper's f64 tensor cores form the sums, through inline PTX.
    tensor_cores: bool = False

    @property
    def threads(self) -> int:
        return self.rows // self.tall * self.columns // self.wide

    def tile_count(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


# Tuned on an H100. The plain ones leave a driver some of the 32 KiB of local memory that OpenCL promises.
_PLAIN = {
    dtypes.F32: Blocking(128, 64, 16, 8, 8),
    dtypes.F64: Blocking(128, 64, 8, 8, 8),
    dtypes.C64: Blocking(128, 64, 8, 8, 8),
    dtypes.C128: Blocking(64, 32, 8, 8, 4),
}
_HOPPER = _PLAIN | {
    dtypes.F64: Blocking(128, 64, 8, 8, 8, tensor_cores=True),
    dtypes.C64: Blocking(64, 64, 16, 8, 4),
    dtypes.C128: Blocking(64, 64, 8, 4, 8, tensor_cores=True),
}


def blocking_for(working: DType, capability: int | None) -> Blocking:
    """Returns the tuned blocking. `capability` is that of an NVIDIA GPU whose compiler takes PTX."""
    return (_HOPPER if capability == 90 else _PLAIN)[working]


@cache
def multiply_source(dialect: Dialect, working: DType, blocking: Blocking) -> Source:
    """The kernel takes a, b, c and out, then their four `MATRIX`, an `EPILOGUE` and how far back a's rows reach."""
    sizes = {name.upper(): size for name, size in blocking._asdict().items()}
    vector = "double2" if working.is_wide else "float4"
    template = Template(dialect, working, THREADS=blocking.threads, VECTOR=vector, **sizes)
    template.writes(working)
    return template.completed("multiply_packed", blocking.threads, "portable/mma.cu", "portable/packed.cu")
