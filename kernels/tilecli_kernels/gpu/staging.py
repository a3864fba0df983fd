"""Short rows that no vector fits pass through shared memory, so that device memory still sees whole vectors."""

from collections.abc import Sequence

from tilecli_kernels.gpu.frame import Frame
from tilecli_kernels.gpu.unit import VECTOR_BYTES, block, unrolled


class Staging:
    """For each of these ports, `stage0` holds the block's `amount` elements from `base` on, both in the skeleton."""

    def __init__(self, frame: Frame, ports: Sequence[int], threads: int, capacity: int) -> None:
        self._frame, self._ports, self._threads = frame, ports, threads
        self._sizes = {port: frame.kernel.ports[port].dtype.size for port in ports}
        self._counts = {port: -(-capacity * size // (VECTOR_BYTES * threads)) for port, size in self._sizes.items()}

    def fill(self) -> list[str]:
        inputs = [port for port in self._ports if port in self._frame.inputs]
        return [
            *(f"SHARED uint4 stage{port}[{count * self._threads}];" for port, count in self._counts.items()),
            *(f"uint4 in_flight{port}[{self._counts[port]}];" for port in inputs),
            *(self._each_vector(port, f"in_flight{port}[n] = {self._vector(port)};") for port in inputs),
            *(self._last_bytes(port, "{stage} = {memory};") for port in inputs),
            *(self._each_vector(port, f"stage{port}[k] = in_flight{port}[n];") for port in inputs),
            "BARRIER();",
        ]

    def drain(self) -> list[str]:
        outputs = [port for port in self._ports if port in self._frame.outputs]
        return [
            *["BARRIER();"] * bool(outputs),
            *(self._each_vector(port, f"{self._vector(port)} = stage{port}[k];") for port in outputs),
            *(self._last_bytes(port, "{memory} = {stage};") for port in outputs),
        ]

    def _memory(self, port: int) -> str:
        return f"(a{port} + (i64)base * {self._sizes[port]})"

    def _vector(self, port: int) -> str:
        return f"((GLOBAL uint4*){self._memory(port)})[k]"

    def _each_vector(self, port: int, copy: str) -> str:
        whole = f"k < amount / {VECTOR_BYTES // self._sizes[port]}"
        return unrolled(
            "n", self._counts[port], [f"const int k = THREAD + n * {self._threads};", f"if ({whole}) {copy}"]
        )

    def _last_bytes(self, port: int, copy: str) -> str:
        nbytes = f"amount * {self._sizes[port]}"
        places = {"stage": f"((LOCAL u8*)stage{port})[k]", "memory": f"{self._memory(port)}[k]"}
        return block(
            "", [f"const int k = ({nbytes} & -{VECTOR_BYTES}) + THREAD;", f"if (k < {nbytes}) {copy.format(**places)}"]
        ).lstrip()
