"""The TMA pipeline that the products on Hopper's 16-bit and 8-bit tensor cores share."""

from typing import NamedTuple

from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.template import Template

# The side of a box that TMA moves, in 16-bit elements.
BOX = 64
GROUP_ROWS = 128
# No tile is taller, or wider.
LARGEST_TILE = 256

_BOX_BYTES = 2 * BOX * BOX
_STAGES_BYTES = 192 << 10
_BARRIER_BYTES = 128


class Pipeline(NamedTuple):
    """`factors` is f16, bf16, u8 or e5m2, and each factor has `slices` matrices of them. `columns` counts reals.

    A factor lies `along_depth` if its terms are adjacent, as those of 8 bits must be.
    """

    factors: str
    slices: int
    columns: int
    cluster: int
    a_along_depth: bool = True
    b_along_depth: bool = True

    @property
    def rows(self) -> int:
        return GROUP_ROWS * self.cluster

    def completed(self, template: Template, name: str, *files: str, own_bytes: int = 0) -> Source:
        """The kernel in these files, with `own_bytes` of shared memory beside the stages."""
        planes = min(self.slices, 2)
        stage_bytes = (GROUP_ROWS + self.columns) // BOX * planes * _BOX_BYTES
        stages, count = _STAGES_BYTES // stage_bytes, self.columns // 2
        sum_type, register = ("u32", '"+r"') if self.factors == "u8" else ("f32", '"+f"')
        transposes = f", 1, 1, {int(not self.a_along_depth)}, {int(not self.b_along_depth)}"
        kinds = {"u8": ("k32.s32", ""), "e5m2": ("k32.f32", ", 1, 1")}
        kind, options = kinds.get(self.factors, ("k16.f32", transposes))
        template.macros(
            Sum=sum_type,
            SUM_REGISTER=register,
            COLUMNS=self.columns,
            PLANES=planes,
            STEPS=1 + self.slices - planes,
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
        source = template.completed(name, 384, "hopper/tma_pipeline.cu", *files)
        return source._replace(dynamic_shared=stages * stage_bytes + _BARRIER_BYTES + own_bytes)
