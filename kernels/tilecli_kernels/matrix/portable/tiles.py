"""The portable product and solve: register tiles over any strides and types, with the triangle skipped exactly."""

import math
from functools import cache
from typing import NamedTuple

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.template import Template

_TALL = 4
# A thread works on a column of this size, whole, in its registers.
COLUMN_BYTES = 128
_STEP = 8
# One warp runs the substitution, unrolled; a longer one waits on the instruction cache.
SOLVED_AT_ONCE = 16
_SUBSTITUTING = "tiles.cu", "portable/mma.cu", "portable/sums.cu", "substitution.cu", "portable/chains.cu"


class Tile(NamedTuple):
    """A thread block's results, the terms that it adds at a time, and the columns of one thread's four rows."""

    rows: int
    columns: int
    tile_k: int
    wide: int
    # The threads that a multiprocessor should hold at once.
    resident: int = 512
    # Whether Hopper's f64 tensor cores form the sums, which only solves and Cholesky panels can have.
    tensor_cores: bool = False

    @property
    def threads(self) -> int:
        return self.rows // _TALL * self.columns // self.wide

    def template(self, dialect: Dialect, working: DType, **constants: object) -> Template:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "TILE_K": self.tile_k, "TALL": _TALL, "WIDE": self.wide}
        sizes |= {"THREADS": self.threads, "RESIDENT_THREADS": self.resident}
        return Template(dialect, working, TENSOR_CORES=self.tensor_cores, **sizes, **constants)


def choose_tile(working: DType, rows: int, columns: int, max_threads: int, few: bool = False) -> Tile:
    """Returns the largest tile that the matrix fills, unless such tiles would be too `few` for the device.

    Each fits in the 32 KiB of shared memory that OpenCL promises.
    """
    if rows <= 16 or max_threads < 128:
        return Tile(16, 16, 16, 2)
    if rows <= 32 or max_threads < 256 or working.size == 16:
        return Tile(32, 32, 16, 2)
    if columns <= 16:
        return Tile(64, 16, 32, 1)
    if few:
        return Tile(32, 32, 32, 2)
    return Tile(64, 32, 32, 2) if columns <= 32 or working.size == 8 else Tile(64, 64, 32, 4)


@cache
def multiply_source(
    dialect: Dialect, working: DType, tile: Tile, ports: tuple[Port, Port, Port], out: DType, saturate: bool
) -> Source:
    """The kernel takes a, b, c and out, then their four `MATRIX` and an `EPILOGUE`."""
    template = tile.template(dialect, working)
    template.reads(dict(zip("ABC", ports, strict=True)))
    template.writes(out, saturate=saturate)
    return template.completed("multiply_tiles", tile.threads, "tiles.cu", "portable/sums.cu", "portable/multiply.cu")


@cache
def solve_source(dialect: Dialect, working: DType, tile: Tile, a: Port, b: Port, chained: bool) -> Source:
    """The kernel takes a, b, x, the status and the counters, then three `MATRIX`, an `EPILOGUE` and the chains."""
    template = _substituting(dialect, working, tile, {"A": a, "B": b}, CHAINED=chained)
    return template.completed("solve_tiles", tile.threads, *_SUBSTITUTING, "portable/solve.cu")


def panel_tile(working: DType) -> Tile:
    """Returns the square tile of a Cholesky panel."""
    return Tile(32, 32, SOLVED_AT_ONCE, 2) if working.size == 16 else Tile(64, 64, SOLVED_AT_ONCE, 4)


@cache
def panel_source(dialect: Dialect, working: DType, tile: Tile, a: Port) -> Source:
    """The kernel takes a, out, the status and the counters, then three `MATRIX`, the batch and the jitter."""
    template = _substituting(dialect, working, tile, {"B": a})
    return template.completed("cholesky_panel", tile.threads, *_SUBSTITUTING, "portable/cholesky_panel.cu")


def _substituting(
    dialect: Dialect, working: DType, tile: Tile, ports: dict[str, Port], **constants: object
) -> Template:
    template = tile.template(dialect, working, A_DOWN="A_LINE", A_ACROSS=1, X_DOWN="B_LINE", **constants)
    template.reads({**ports, "SOLVED": None})
    template.writes(working)
    return template


class Subgroups(NamedTuple):
    """A thread block's division into `number` subgroups of `order` threads, a multiple of 4, with a column each."""

    order: int
    number: int
    # Whether they all have the same a.
    one_a: bool

    def shared_bytes(self, working: DType) -> int:
        """Returns a bound on the shared memory that a thread block needs with `one_a`."""
        line = self.order + 1 + VECTOR_BYTES // working.size
        return (self.number + 1) * self.order * (line + 1) * working.size


@cache
def small_source(
    dialect: Dialect,
    working: DType,
    subgroups: Subgroups,
    ports: tuple[Port, Port, Port],
    out: DType,
    saturate: bool,
    solving: bool,
) -> Source:
    """The kernel takes a, b, c, out and the status, then four `MATRIX`, an `EPILOGUE` and the count of subgroups."""
    order, threads = subgroups.order, subgroups.order * subgroups.number
    template = Template(
        dialect, working, THREADS=threads, SUBGROUP=order, TILE_K=order, ONE_A=subgroups.one_a, SOLVING=solving
    )
    template.macros(A_DOWN=order + VECTOR_BYTES // working.size * (order > 4), A_ACROSS=1, X_DOWN=order + 1)
    template.macros(UNKNOWNS=order if order * working.size <= COLUMN_BYTES else math.gcd(order, _STEP))
    template.reads(dict(zip("ABC", ports, strict=True)))
    template.writes(out, saturate=saturate)
    return template.completed(
        "small_matrices", threads, "tiles.cu", *["substitution.cu"] * solving, "portable/small.cu"
    )
