"""The pipeline that the products on Hopper's 16-bit and 8-bit tensor cores share."""

from typing import NamedTuple

from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.template import Template

# The side of a box that the copy engine moves, in 16-bit elements.
BOX = 64
GROUP_ROWS = 128
# No tile is taller, or wider.
LARGEST_TILE = 256

_BOX_BYTES = 2 * BOX * BOX
_RING_BYTES = 192 << 10
_BARRIER_BYTES = 128


class Ring(NamedTuple):
    """`factors` is f16, bf16 or u8, and each has `planes` matrices of them. `columns` counts reals.

    A factor lies `along_depth` if its terms are adjacent, as those of u8 must be.
    """

    factors: str
    planes: int
    columns: int
    cluster: int
    a_along_depth: bool = True
    b_along_depth: bool = True

    @property
    def rows(self) -> int:
        return GROUP_ROWS * self.cluster

    def completed(self, template: Template, name: str, *files: str, own_bytes: int = 0) -> Source:
        """The template has defined COLUMNS, and ring.cu is among the files."""
        stage_bytes = (GROUP_ROWS + self.columns) // BOX * self.planes * _BOX_BYTES
        stages, count = _RING_BYTES // stage_bytes, self.columns // 2
        if self.factors == "u8":
            sum_type, register, kind, options = "u32", '"+r"', "k32.s32", ""
        else:
            sum_type, register, kind = "f32", '"+f"', "k16.f32"
            options = f", 1, 1, {int(not self.a_along_depth)}, {int(not self.b_along_depth)}"
        template.macros(
            Sum=sum_type,
            SUM_REGISTER=register,
            PLANES=self.planes,
            CLUSTER=self.cluster,
            STAGES=stages,
            A_ALONG_DEPTH=self.a_along_depth,
            B_ALONG_DEPTH=self.b_along_depth,
        )
        wgmma = f"""asm volatile("{{.reg .pred p; setp.ne.u32 p, %{count + 2}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{self.columns}{kind}.{self.factors}.{self.factors} "
    "{{{", ".join(f"%{n}" for n in range(count))}}}, %{count}, %{count + 1}, p{options};}}"
    : {", ".join(f"{register}(sums[{n}])" for n in range(count))}
    : "l"(a), "l"(b), "r"((u32)adding));"""
        template.function("void", "wgmma", [f"Sum (&sums)[{count}]", "u64 a", "u64 b", "bool adding"], [wgmma])
        source = template.completed(name, 384, *files)
        return source._replace(dynamic_shared=stages * stage_bytes + _BARRIER_BYTES + own_bytes)
