"""The CPU's Cholesky factors and triangular inverses: LAPACK, or a compiled loop for a batch of small matrices."""

from typing import TYPE_CHECKING, Literal

from tilecli.backend import tape
from tilecli.host import HostBuffer
from tilecli.matrix import column_major, elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Cholesky, Factor, Inverse, diagonal_of
from tilecli.views import View
from tilecli_cpu import interleaved, libraries

if TYPE_CHECKING:
    from tilecli_cpu.device import CpuDevice

# Up to these orders the loop beats a call of LAPACK for each matrix, if the batch fills half its lanes.
_LOOPED_ORDERS = {"cholesky": 128, "inverse": 64}
# Up to this order it takes any batch, as loading LAPACK would take far longer than the work.
_ALWAYS_LOOPED = 32


def _triangle(view: View) -> column_major.Stored | None:
    return column_major.as_it_lies(Factor(view, form="triangular"))


class LapackEngine(Engine):
    """LAPACK's own report of a bad pivot misses NaNs, so the diagonal is tested instead."""

    device: "CpuDevice"

    def take_cholesky(self, problem: Cholesky) -> bool:
        a, out, _, jitter = problem
        if self._loop("cholesky", problem, jitter):
            return True
        if stored := _triangle(out):
            elements.load_lower(self.device, a, out, jitter)
            self.note("LAPACK", problem)
            libraries.lapack("potrf", stored)
            elements.detect(self.device, elements.is_not_positive, [diagonal_of(out)], self.alarm.arm())
        return stored is not None

    def take_inverse(self, problem: Inverse) -> bool:
        a, out = problem.views
        if self._loop("inverse", problem.as_right()):
            return True
        if self.careful:
            return False
        # LAPACK gives the left inverse of a column-major matrix, which is the right one of a row-major matrix.
        room, stored = out, _triangle(out)
        if stored is None or stored.lower != problem.left:
            room = self.device.empty(out.dtype, out.shape)
            room = room.transposed if problem.left else room
            stored = _triangle(room)
            assert stored, "a fresh matrix is dense"
        elements.copy_lower(self.device, a, room)
        self.note("LAPACK", problem)
        libraries.lapack("trtri", stored, "N")
        if room is not out:
            elements.copy(self.device, room, out)
        elements.detect(self.device, elements.is_zero, [diagonal_of(a)], self.alarm.arm())
        self.unchecked = True
        return True

    def _loop(self, name: Literal["cholesky", "inverse"], problem: Cholesky | Inverse, jitter: float = 0) -> bool:
        """Runs the compiled loop, if it suits the batch."""
        (a, out), working, device = problem.views, problem.working, self.device
        (batch, order, _), lanes = out.shape, interleaved.lanes(working)
        if order > (_LOOPED_ORDERS[name] // working.parts if 2 * batch >= lanes else _ALWAYS_LOOPED):
            return False
        if a.dtype != working or a.swapped:
            elements.copy(device, a, out)
            a = out
        units = -(-batch // lanes)
        kernel = device.jit.function(interleaved.source(device.jit.processor, name, working))
        # The pool weighs work by the bytes that it moves, and the arithmetic takes about as long as these many more.
        run = device.threads.sharing(kernel, units, out.nbytes * (4 + order // 16))
        (a_offset, *a_strides), (out_offset, *out_strides) = map(interleaved.layout, (a, out))

        def start(a: HostBuffer, out: HostBuffer, status: HostBuffer) -> None:
            matrices = a.address + a_offset, *a_strides, out.address + out_offset, *out_strides
            run(interleaved.ARGUMENTS.pack(*matrices, batch, order, status.address, jitter), 0, units)

        self.note("a lane to each matrix", problem)
        tape.perform(start, a.memory, out.memory, self.alarm.arm().memory)
        return True
