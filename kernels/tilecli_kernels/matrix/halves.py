"""The product on Hopper's tensor cores, and the split of f32 into f16 halves that feeds it."""

from functools import cache

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.ring import Ring
from tilecli_kernels.matrix.template import Layout, Template

_PIECE_BYTES = 16 * 34 * 4


@cache
def split_source(dialect: Dialect, working: DType, port: Port) -> Source:
    """Takes the matrix, the planes and the rows' facts, then halves_split.cu's `Arguments`."""
    template = Template(dialect, working, THREADS=256)
    template.reads({"A": port})
    given = ir.node("parameter", ir.F32, (), 0)
    lines, (rounded,) = template.statements([codecs.round_to(given, dtypes.F16)], {given: "x"})
    template.function("f32", "nearest_half", ["f32 x"], [*lines, f"return {rounded};"])
    template.define("store_halves", f"#define store_halves {template.store(dtypes.F16, 8)}")
    return template.completed("split_rows", 256, "tiles.cu", "halves_scales.cu", "halves_split.cu")


def _product_template(
    dialect: Dialect,
    working: DType,
    factors: DType,
    columns: int,
    c: Port,
    out: DType,
    saturate: bool,
    /,
    **constants: object,
) -> Template:
    """With what halves_results.cu needs."""
    run, one = min(VECTOR_BYTES // out.size, columns // 2), hex(factors.bias << factors.fraction_bits)
    template = Template(dialect, working, COLUMNS=columns, ONE=one, RUN=run, **constants)
    template.reads({"A": Port(factors), "B": Port(factors), "C": c})
    template.writes(out, saturate=saturate, run=run)
    return template


@cache
def product_source(dialect: Dialect, working: DType, ring: Ring, c: Port, out: DType, saturate: bool) -> Source:
    """Split factors have two planes."""
    factors = dtypes.BY_NAME[ring.factors]
    template = _product_template(dialect, working, factors, ring.columns, c, out, saturate, SPLIT=ring.planes == 2)
    files = "ring.cu", "halves_scales.cu", "halves_results.cu", "halves.cu"
    return ring.completed(template, "multiply_halves", *files, own_bytes=8 * _PIECE_BYTES)


@cache
def small_source(
    dialect: Dialect, factors: DType, side: int, a: Layout, b: Layout, c: Port, out: DType, saturate: bool
) -> Source:
    """Takes the buffers of a, b, c and out, then halves_small.cu's `Arguments`. A group has 64 / `side` tiles."""
    template = _product_template(
        *(dialect, dtypes.F32, factors, side, c, out, saturate),
        SPLIT=False,
        SIDE=side,
        THREADS=128,
        RESIDENT_GROUPS=6,
        FACTORS=f'"{factors.name}"',
        **a.constants("A"),
        **b.constants("B"),
    )
    return template.completed("multiply_small_halves", 128, "halves_results.cu", "halves_small.cu")
