"""The TMA pipeline that the products on Hopper's 16-bit and 8-bit tensor cores share."""

from typing import NamedTuple

from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.template import Template

# The side of a box that TMA moves, in 16-bit elements.
BOX = 64
# The rows of one thread block's tile.
BLOCK_ROWS = 128
# A thread block has one producer warpgroup and two consumers.
THREADS = 3 * 128
# No tile is taller, or wider.
LARGEST_TILE = 256

_BOX_BYTES = 2 * BOX * BOX
_STAGES_BYTES = 192 << 10
_BARRIER_BYTES = 128


class Pipeline(NamedTuple):
    """The configuration of a TMA pipeline.

    `factors` is f16, bf16, u8 or e5m2, and each factor has `slices` matrices of that type. `columns` counts reals.
    A factor is K-major if the terms of a sum are adjacent, as 8-bit ones must be.
    """

    factors: str
    slices: int
    columns: int
    cluster: int
    a_k_major: bool = True
    b_k_major: bool = True

    @property
    def rows(self) -> int:
        return BLOCK_ROWS * self.cluster

    def completed(self, template: Template, name: str, *files: str, own_bytes: int = 0) -> Source:
        """Returns the kernel in these files, with `own_bytes` of shared memory beside the stages."""
        planes = min(self.slices, 2)
        stage_bytes = (BLOCK_ROWS + self.columns) // BOX * planes * _BOX_BYTES
        stages, count = _STAGES_BYTES // stage_bytes, self.columns // 2
        sum_type, register = ("u32", '"+r"') if self.factors == "u8" else ("f32", '"+f"')
        transposes = f", 1, 1, {int(not self.a_k_major)}, {int(not self.b_k_major)}"
        suffixes = {"u8": ("k32.s32", ""), "e5m2": ("k32.f32", ", 1, 1")}
        suffix, options = suffixes.get(self.factors, ("k16.f32", transposes))
        template.macros(
            Sum=sum_type,
            SUM_REGISTER=register,
            COLUMNS=self.columns,
            PLANES=planes,
            STEPS=1 + self.slices - planes,
            CLUSTER=self.cluster,
            STAGES=stages,
            A_K_MAJOR=self.a_k_major,
            B_K_MAJOR=self.b_k_major,
        )
        wgmma = f"""asm volatile("{{.reg .pred p; setp.ne.u32 p, %{count + 2}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{self.columns}{suffix}.{self.factors}.{self.factors} "
    "{{{", ".join(f"%{n}" for n in range(count))}}}, %{count}, %{count + 1}, p{options};}}"
    : {", ".join(f"{register}(sums[{n}])" for n in range(count))}
    : "l"(a), "l"(b), "r"((u32)adding));"""
        template.function("void", "wgmma", [f"Sum (&sums)[{count}]", "u64 a", "u64 b", "bool adding"], [wgmma])
        source = template.completed(name, THREADS, "hopper/tma_pipeline.cu", *files)
        return source._replace(dynamic_shared=stages * stage_bytes + _BARRIER_BYTES + own_bytes)
