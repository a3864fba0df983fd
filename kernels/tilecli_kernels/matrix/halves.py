"""The product on Hopper's tensor cores, and the split of f32 into f16 halves that feeds it."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.template import Layout, Template

# The side of a box that the copy engine moves, and of a tile that the split writes.
BOX = 64
GROUP_ROWS = 128
# No tile of the product is taller, or wider.
LARGEST_TILE = 256

_BOX_BYTES = 2 * BOX * BOX
_RING_BYTES = 192 << 10
_PIECES_AND_BARRIERS = 8 * 16 * 34 * 4 + 128


class Variant(NamedTuple):
    """`factors` is f16 or bf16. `columns` counts reals. A factor lies `along_depth` if its terms are adjacent."""

    factors: DType
    split: bool
    columns: int
    cluster: int
    a_along_depth: bool = True
    b_along_depth: bool = True

    @property
    def rows(self) -> int:
        return GROUP_ROWS * self.cluster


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


def _wgmma(variant: Variant) -> str:
    count, name = variant.columns // 2, variant.factors.name
    sums = ", ".join(f"%{n}" for n in range(count))
    transposed = f"{int(not variant.a_along_depth)}, {int(not variant.b_along_depth)}"
    return f"""asm volatile("{{.reg .pred p; setp.ne.u32 p, %{count + 2}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{variant.columns}k16.f32.{name}.{name} "
    "{{{sums}}}, %{count}, %{count + 1}, p, 1, 1, {transposed};}}"
    : {", ".join(f'"+f"(sums[{n}])' for n in range(count))}
    : "l"(a), "l"(b), "r"((u32)adding));"""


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
def product_source(dialect: Dialect, working: DType, variant: Variant, c: Port, out: DType, saturate: bool) -> Source:
    stage_bytes = (GROUP_ROWS + variant.columns) // BOX * (1 + variant.split) * _BOX_BYTES
    stages = _RING_BYTES // stage_bytes
    template = _product_template(
        *(dialect, working, variant.factors, variant.columns, c, out, saturate),
        SPLIT=variant.split,
        CLUSTER=variant.cluster,
        STAGES=stages,
        A_ALONG_DEPTH=variant.a_along_depth,
        B_ALONG_DEPTH=variant.b_along_depth,
    )
    parameters = [f"f32 (&sums)[{variant.columns // 2}]", "u64 a", "u64 b", "bool adding"]
    template.function("void", "wgmma", parameters, [_wgmma(variant)])
    source = template.completed("multiply_halves", 384, "halves_scales.cu", "halves_results.cu", "halves.cu")
    return source._replace(dynamic_shared=stages * stage_bytes + _PIECES_AND_BARRIERS)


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
