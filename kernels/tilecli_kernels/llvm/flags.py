"""Keeps a map's status flags out of its loop, which then holds neither a branch nor a store for them."""

from collections.abc import Sequence

from tilecli_kernels import ir
from tilecli_kernels.ir import Value
from tilecli_kernels.llvm.builder import vector_type
from tilecli_kernels.llvm.frame import Frame, Row


def _as_threshold(test: Value) -> tuple[Value, Value]:
    """Returns a constant, and an integer that exceeds it where the test holds. A test for overflow has that form."""
    if test.op == "lt" and test.args[0].op == "constant" and test.args[1].type == ir.I32:
        return test.args[0], test.args[1]
    zero = ir.constant(0, ir.I32)
    return zero, ir.select(test, zero.lift(1), zero)


class Flags:
    """The loop carries the peak of each flag's measure, which is compared with its threshold afterwards."""

    def __init__(self, frame: Frame, rows: Sequence[Row], width: int) -> None:
        kernel, self._frame, self._rows, self._width = frame.kernel, frame, rows, width
        results = enumerate(kernel.results, len(kernel.inputs))
        self._tests = {port: _as_threshold(test[0]) for port, test in results if kernel.ports[port].role == "alarm"}
        self.measures = [measure for _, measure in self._tests.values()]
        self.types = [vector_type(ir.I32, width)] * len(self._tests)
        self.initial = frame.evaluate([threshold for threshold, _ in self._tests.values()], {}, width)

    def raised(self, peaks: Sequence[str], measures: Sequence[str]) -> list[str]:
        """Returns the peaks after one more vector."""
        name, triples = f"smax.v{self._width}i32", zip(self.types, peaks, measures, strict=True)
        return [self._frame.intrinsic(type, name, (type, peak), (type, measure)) for type, peak, measure in triples]

    def store(self, peaks: Sequence[str]) -> None:
        for port, type, peak, threshold in zip(self._tests, self.types, peaks, self.initial, strict=True):
            exceeds = self._frame.emit(f"icmp sgt {type} {peak}, {threshold}")
            self._frame.write(port, self._rows[port], 0, self._width, [exceeds])
