"""What a backend supplies for matrix work: a GEMM, triangular leaves, and whatever it would rather take whole."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from tilecli.backend.protocol import Device
from tilecli.matrix import elements, routes, sweeps
from tilecli.matrix.problems import LONGEST, Cholesky, Inverse, Product, Solve, diagonal_of
from tilecli.views import View
from tilecli_kernels.dtypes import DType


class Engine:
    """Serves one routine on one thread. The defaults are slow, but need only `Device.run`.

    Every view lies on the device and is (batch, rows, columns), none of them 0 or over 2**30. An operand's strides may
    be anything, 0 included, and its type any of the eight.

    A fast path may get rare input wrong if that is noticed: it sets the status flag `alarm`, or, where the fault shows
    as a NaN in a product, says so with `unchecked`. The work is then done again with `careful` set. From then on a NaN
    or an infinity must reach only the results that depend on it, and a solve must divide by its diagonal.
    """

    # The order at which the recursion over a triangle stops.
    leaf = 16
    # Likewise for a Cholesky factor and for an inverse. Diagonal blocks are these orders times a power of two.
    cholesky_leaf = 16
    inverse_leaf = 16
    # The most columns that a factorization takes off at once. Fewer make its solves shorter, and its updates thinner.
    cholesky_panel = LONGEST
    # Up to this order, X' X for a triangle X is one rank update that multiplies X's zeros too, or skips them itself.
    gram_leaf = 128
    careful = False
    # Whether the operands were on the device to begin with. If not, a library that is slow to load does not repay it.
    resident = False
    # Set by a path that may leave NaNs where none belong, or spell them its own way.
    unchecked = False
    # What the job's record calls this engine's work, unless it says more through `note`.
    route = "built-in"

    def __init__(self, device: Device) -> None:
        self.device, self.alarm = device, device.status_flag()

    @cached_property
    def notes(self) -> list[routes.Note]:
        return []

    def note(
        self,
        route: str,
        problem: Product | Solve | Cholesky | Inverse,
        redone: routes.Redone = 0.0,
        counters: View | None = None,
    ) -> None:
        """Tells the job's record which route took a problem."""
        self.notes.append(routes.Note(route, problem.multiplications, redone, counters))

    def side_by_side(self, extents: tuple[int, int, int]) -> AbstractContextManager[None]:
        """Opens a block in which several threads, each with an engine, work on matrices of these extents."""
        return nullcontext()

    def take_product(self, product: Product) -> bool:
        """Computes the product and returns True, or leaves it. Each simpler form and each block is offered in turn."""
        return False

    def take_solve(self, problem: Solve) -> bool:
        """Solves and returns True, or leaves it. x has the working type. A zero pivot must give NaN or set `alarm`."""
        return False

    def take_cholesky(self, problem: Cholesky) -> bool:
        """Factors the matrices and returns True, or leaves them. The whole is offered, then each diagonal block.

        out has the working type. A pivot that is not positive, or is NaN, must set `alarm`, and leave a NaN or a
        number that is not positive at its place on the diagonal. What follows it in that matrix may be anything.
        """
        return False

    def take_cholesky_panel(self, problem: Cholesky) -> bool:
        """Likewise for up to `cholesky_panel` columns of a block that `take_cholesky` left, with all their rows."""
        return False

    def take_inverse(self, problem: Inverse) -> bool:
        """Inverts and returns True, or leaves it. out has the working type, and a zero pivot must set `alarm`."""
        return False

    def take_gram(self, product: Product) -> bool:
        """Computes a bare X' X, where X is `product.b`, a lower triangle, and returns True, or leaves it."""
        return False

    def factor_type(self, product: Product) -> DType | None:
        """Returns the type to which both factors are converted before the recursion, or None to leave them."""
        return None

    def gemm(self, product: Product) -> None:
        """Computes a bare product of general factors. If `upper` is "unused", it may skip that triangle."""
        sweeps.multiply(self.device, product)

    def multiply_leaf(self, product: Product) -> None:
        """Computes a bare product with a triangular `a` of at most `leaf` rows."""
        sweeps.multiply(self.device, product)

    def solve_leaf(self, problem: Solve) -> None:
        """Solves a system of at most `leaf` rows, in place and with alpha 1."""
        if problem.a.diagonal == "non-unit":  # dividing by zero may leave only infinities
            elements.detect(self.device, elements.is_zero, [diagonal_of(problem.a.view)], self.alarm.arm())
        sweeps.solve(self.device, problem)
        self.unchecked = True

    def went_wrong(self, result: View) -> bool:
        """Tells whether the work just started, which fills `result`, has to be done again with care."""
        if self.unchecked:
            self.unchecked = False
            elements.detect(self.device, elements.has_nan, [result], self.alarm.arm())
        return self.alarm.is_set()
