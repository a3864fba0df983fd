"""Groups that run side by side and write to each other's shared memory, as CUDA has them from capability 9.0.

A value is sent to a board in another group, and counted there by that board's barrier. That needs no fence, where a
barrier over the whole cluster would wait for every store to device memory. No group ends while a value is on its way
to it, since each awaits all of its boards.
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


def attribute(groups: int) -> str:
    return f"__cluster_dims__({groups}, 1, 1)"


def open_boards(unit: Unit, sizes: Sequence[int]) -> list[str]:
    """`sizes` are the bytes that each board will receive."""
    expect = unit.function("void", "expect", ["u64* barrier", "u32 bytes"], [_EXPECT])
    return [
        f"SHARED u64 barriers[{len(sizes)}];",
        block("if (THREAD == 0)", (f"{expect}(barriers + {board}, {size});" for board, size in enumerate(sizes))),
        "__syncwarp();",
        'asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");',
    ]


def send(unit: Unit, type: Type, board: int, place: str, value: str, group: str) -> str:
    """Writes the value to the same place in that group's shared memory."""
    body = f"""asm volatile("{{.reg .b32 p, b; mapa.shared::cluster.u32 p, %0, %3; mapa.shared::cluster.u32 b, %1, %3;"
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{type.name} [p], %2, [b];}}"
    :: "r"({_ADDRESS("place")}), "r"({_ADDRESS("barrier")}), "{"f" if type.bits == 32 else "d"}"(x), "r"(group)
    : "memory");"""
    parameters = [f"{type.name}* place", "u64* barrier", f"{type.name} x", "u32 group"]
    function = unit.function("void", f"send_{type.name}", parameters, [body])
    return f"{function}(&{place}, barriers + {board}, {value}, {group});"


def await_board(unit: Unit, board: int) -> str:
    return f"{unit.function('void', 'await', ['u64* barrier'], [_AWAIT])}(barriers + {board});"
