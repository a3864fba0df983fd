"""Whole factorizations and inverses on the device: any batch axes and result type, and a second try with care."""

from collections.abc import Callable

from tilecli.matrix import elements, resident
from tilecli.matrix.blocks import has_type
from tilecli.matrix.engine import Engine
from tilecli.matrix.factoring import blocks
from tilecli.matrix.problems import Cholesky, Inverse, diagonal_of
from tilecli.matrix.search import first_index
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels.dtypes import DType


class NotDefiniteError(Exception):
    """A pivot is NaN or not positive. `index` gives its matrix's place in the batch, and then its own."""

    def __init__(self, index: Shape) -> None:
        super().__init__(index)
        self.index = index


def _rounded_once(engine: Engine, out: View, working: DType, saturate: bool, fill: Callable[[View], None]) -> None:
    """Has `fill` compute the result in the working type, straight into out if it can."""
    if has_type(out, working) and not saturate:
        return fill(out)
    unrounded = elements.empty_like(engine.device, out, working)
    fill(unrounded)
    return elements.copy(engine.device, unrounded, out, saturate=saturate)


def cholesky(engine: Engine, a: View, out: View, *, working: DType, jitter: float, saturate: bool) -> None:
    """Factors a into an out that shares no memory with it, or raises `NotDefiniteError`."""

    def fill(factor: View) -> None:
        def work() -> None:
            for problem in resident.with_one_batch_axis(Cholesky(a, factor, working, jitter)):
                blocks.cholesky(engine, problem)

        # A fast product that went wrong can spoil a pivot too, so only the careful try may refuse the matrix.
        resident.guarded(engine, work, factor)
        if engine.careful and (
            index := first_index(Executor(engine.device), elements.is_not_positive, diagonal_of(factor))
        ):
            raise NotDefiniteError(index)

    _rounded_once(engine, out, working, saturate, fill)


def invert(engine: Engine, a: View, out: View, *, working: DType, left: bool, saturate: bool) -> None:
    """Inverts a's lower triangle, or raises `ZeroPivotError`."""

    def fill(inverse: View) -> None:
        def work() -> None:
            for problem in resident.with_one_batch_axis(Inverse(blocks.lower(a), inverse, working, left)):
                blocks.invert(engine, problem)

        resident.guarded(engine, work, inverse, blocks.lower(a))

    _rounded_once(engine, out, working, saturate, fill)


def gram(engine: Engine, x: View, out: View, *, saturate: bool) -> None:
    """Sets out to X' X for a lower triangle X of the working type."""

    def work() -> None:
        for product in resident.with_one_batch_axis(blocks.gram_product(x, out, saturate)):
            blocks.gram(engine, product.b.view, product.out, saturate)

    resident.guarded(engine, work, out)
