"""Thread block clusters: blocks that run together and write to each other's shared memory, from capability 9.0.

A value is sent to a buffer in another block, and counted there by that buffer's barrier. That needs no fence, where a
barrier over the whole cluster would wait for every store to device memory. No block ends while a value is on its way
to it, since each awaits all of its buffers.
"""

from collections.abc import Sequence

from tilecli_kernels.gpu.unit import Unit, block
from tilecli_kernels.ir import Type

_ADDRESS = "(u32)__cvta_generic_to_shared({})".format

_EXPECT = f"""asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    "fence.mbarrier_init.release.cluster;" :: "r"({_ADDRESS("barrier")}), "r"(bytes) : "memory");"""
_AWAIT = f"""u32 done;
do asm volatile("{{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}}"
    : "=r"(done) : "r"({_ADDRESS("barrier")}) : "memory");
while (!done);"""

# To come before the first value is sent, and late enough that loads are under way.
ALL_OPEN = 'asm volatile("barrier.cluster.wait.aligned;" ::: "memory");'


def attribute(blocks: int) -> str:
    return f"__cluster_dims__({blocks}, 1, 1)"


def init_barriers(unit: Unit, sizes: Sequence[int]) -> list[str]:
    """Returns C that sets up an mbarrier for each buffer. `sizes` are the bytes that they will receive."""
    expect = unit.function("void", "expect", ["u64* barrier", "u32 bytes"], [_EXPECT])
    return [
        f"SHARED u64 barriers[{len(sizes)}];",
        block("if (THREAD == 0)", (f"{expect}(barriers + {buffer}, {size});" for buffer, size in enumerate(sizes))),
        "__syncwarp();",
        'asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");',
    ]


def send(unit: Unit, type: Type, buffer: int, place: str, value: str, block_rank: str) -> str:
    """Writes the value to the same place in that block's shared memory."""
    body = f"""asm volatile("{{.reg .b32 p, b; mapa.shared::cluster.u32 p, %0, %3; mapa.shared::cluster.u32 b, %1, %3;"
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{type.name} [p], %2, [b];}}"
    :: "r"({_ADDRESS("place")}), "r"({_ADDRESS("barrier")}), "{"f" if type.bits == 32 else "d"}"(x), "r"(block_rank)
    : "memory");"""
    parameters = [f"{type.name}* place", "u64* barrier", f"{type.name} x", "u32 block_rank"]
    function = unit.function("void", f"send_{type.name}", parameters, [body])
    return f"{function}(&{place}, barriers + {buffer}, {value}, {block_rank});"


def wait_for(unit: Unit, buffer: int) -> str:
    return f"{unit.function('void', 'await', ['u64* barrier'], [_AWAIT])}(barriers + {buffer});"
