"""The CPU's Cholesky factors and triangular inverses: compiled loops, or LAPACK for complex or very large matrices."""

from typing import TYPE_CHECKING, Literal

from tilecli.matrix import column_major, elements
from tilecli.matrix.blocks import has_type
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Cholesky, Factor, Inverse, Product, diagonal_of
from tilecli.views import View
from tilecli_cpu import compiled, interleaved, libraries

if TYPE_CHECKING:
    from tilecli_cpu.device import CpuDevice

# Up to these orders the loop beats a call of LAPACK for each matrix, if the batch fills half its lanes.
_LOOPED_ORDERS = {"cholesky": 128, "inverse": 64}
# Up to this order it takes any batch, as loading LAPACK would take far longer than the work.
_ALWAYS_LOOPED = 32
# Register tiles beat that loop above this order.
_TILED_IN_BATCHES = 60
# An inverse must fill a tile, and the widest that short sums get has this many columns.
_LEAST_TILED_INVERSE = 48
# They beat LAPACK up to these orders, by the bytes of a vector. A narrower tile reads the matrix more often.
_TILED_ORDERS = {32: 1024, 64: 4096}


def _triangle(view: View) -> column_major.Stored | None:
    return column_major.as_it_lies(Factor(view, form="triangular"))


class LapackEngine(Engine):
    """LAPACK's own report of a bad pivot misses NaNs, so the diagonal is tested instead."""

    device: "CpuDevice"

    def take_cholesky(self, problem: Cholesky) -> bool:
        a, out, _, jitter = problem
        if self._factors_in_tiles(out):
            self.note("register tiles", problem)
            compiled.cholesky(self.device, problem, self.alarm.arm())
            return True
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
        # Both routes give the left inverse of a column-major matrix, which is the right one of a row-major matrix.
        room, stored = out, _triangle(out)
        if stored is None or stored.lower != problem.left:
            room = self.device.empty(out.dtype, out.shape)
            room = room.transposed if problem.left else room
            stored = _triangle(room)
            assert stored, "a fresh matrix is dense"
        if self._may_tile(out, _LEAST_TILED_INVERSE):
            self.note("register tiles", problem)
            compiled.invert(self.device, problem._replace(out=room))
        else:
            elements.copy_lower(self.device, a, room)
            self.note("LAPACK", problem)
            libraries.lapack("trtri", stored, "N")
        if room is not out:
            elements.copy(self.device, room, out)
        elements.detect(self.device, elements.is_zero, [diagonal_of(a)], self.alarm.arm())
        self.unchecked = True
        return True

    def take_gram(self, product: Product) -> bool:
        """It follows the inverse's route, as the idle threads of one pool slow those of another severalfold."""
        out = product.out
        if self.careful or not (stored := _triangle(out)):
            return False
        if self._may_tile(out, _LEAST_TILED_INVERSE):
            self.note("register tiles", product)
            compiled.gram(self.device, product.b.view, out)
        else:
            elements.copy_lower(self.device, product.b.view, out)
            self.note("LAPACK", product)
            libraries.lapack("lauum", stored)
        self.unchecked = True
        return True

    def _may_tile(self, out: View, least: int) -> bool:
        return least <= out.shape[-1] <= _TILED_ORDERS[self.device.jit.vector_bytes] and not out.dtype.is_complex

    def _factors_in_tiles(self, out: View) -> bool:
        looped = _TILED_IN_BATCHES if 2 * out.shape[0] >= interleaved.lanes(out.dtype) else _ALWAYS_LOOPED
        return self._may_tile(out, looped + 1) and 1 in out.strides[1:]

    def _loop(self, name: Literal["cholesky", "inverse"], problem: Cholesky | Inverse, jitter: float = 0) -> bool:
        """Runs the compiled loop, if it suits the batch."""
        (a, out), working, device = problem.views, problem.working, self.device
        (batch, order, _), lanes = out.shape, interleaved.lanes(working)
        if order > (_LOOPED_ORDERS[name] // working.parts if 2 * batch >= lanes else _ALWAYS_LOOPED):
            return False
        if not has_type(a, working):
            elements.copy(device, a, out)
            a = out
        units, source = -(-batch // lanes), interleaved.source(device.jit.processor, name, working)
        # The pool weighs work by the bytes that it moves, and the arithmetic takes about as long as these many more.
        nbytes, numbers = out.nbytes * (4 + order // 16), [batch, order, jitter]
        self.note("a lane to each matrix", problem)
        compiled.launch(device, source, units, nbytes, interleaved.ARGUMENTS, [a, out], [self.alarm.arm()], numbers)
        return True
