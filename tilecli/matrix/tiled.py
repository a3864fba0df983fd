"""The engine of any GPU: the portable product and solve, which keep every rule without a guard."""

import struct

from tilecli.backend.gpu import GpuDevice
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor, Product, Solve
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.matrix import tiles
from tilecli_kernels.matrix.template import EVERYWHERE, FINISH, MATRIX, UPPERS

# One warp runs the substitution, unrolled; a longer one waits on the instruction cache.
_SOLVED_AT_ONCE = 16
_COLUMN_BYTES = 128


def matrix_words(view: View) -> bytes:
    """The kernels' `Matrix`, for a general one."""
    return MATRIX.pack(view.offset, *view.strides, *view.shape[1:], EVERYWHERE, 0, 0)


def factor_words(factor: Factor) -> bytes:
    """The kernels' `Matrix`, for a general or lower triangular factor."""
    view = factor.view
    reach = EVERYWHERE if factor.form == "general" else 0 if factor.diagonal == "non-unit" else -1
    return MATRIX.pack(view.offset, *view.strides, *view.shape[1:], reach, factor.diagonal == "unit", factor.conjugated)


def finish_words(product: Product) -> bytes:
    """The kernels' `Finish`."""
    upper = product.upper if product.upper != "kept" else "zeros" if product.c is None else "addend"
    alpha, beta = product.alpha, product.beta
    scalars = alpha.real, alpha.imag, beta.real, beta.imag
    return FINISH[product.working.is_wide].pack(UPPERS[upper], product.hermitian, beta != 0, *scalars)


def _pivot_words(a: Factor) -> bytes:
    """Likewise for a solve, where rows past the end get a pivot of 1 too."""
    reach = 0 if a.diagonal == "non-unit" else -1
    return MATRIX.pack(a.view.offset, *a.view.strides, *a.view.shape[1:], reach, 1, a.conjugated)


def solve_words(working: DType, alpha: complex, chains: int) -> bytes:
    """What follows the matrices in a solve's arguments."""
    return FINISH[working.is_wide].pack(0, 0, 0, alpha.real, alpha.imag, 0, 0) + struct.pack("q", chains)


class TiledEngine(Engine):
    """A backend with a faster GEMM overrides `take_product` and `gemm`, and falls back on `multiply_tiles`."""

    device: GpuDevice
    leaf = 256

    def is_small(self, problem: Product | Solve) -> bool:
        """Whether a thread to each column beats a tile. The column must fit in its registers."""
        rows, _, depth = problem.extents
        return max(rows, depth) * problem.working.size <= _COLUMN_BYTES

    def take_product(self, product: Product) -> bool:
        if product.a.form in ("symmetric", "hermitian"):
            return False
        if self.is_small(product):
            self._by_columns(product, solving=False)
        else:
            self.multiply_tiles(product)
        return True

    def gemm(self, product: Product) -> None:
        self.multiply_tiles(product)

    def multiply_leaf(self, product: Product) -> None:
        self.multiply_tiles(product)

    def take_solve(self, problem: Solve) -> bool:
        a, b, x, working, alpha, _ = problem
        if self.is_small(problem):
            self._by_columns(Product(a, Factor(b), x, working, alpha), solving=True)
        elif x.shape[1] <= self.leaf:
            self.solve_tiles(problem)
        return x.shape[1] <= self.leaf

    def _by_columns(self, product: Product, *, solving: bool) -> None:
        product = product.as_lower()
        a, b, out, c = product.a, product.b, product.out, product.c or product.out
        order, ports = -(-max(a.view.shape[1:]) // 4) * 4, (a.view.port, b.view.port, c.port)
        source = tiles.small_source(
            self.device.target.dialect, product.working, order, ports, out.dtype, product.saturate, solving
        )
        words = (_pivot_words if solving else factor_words)(a) + factor_words(b) + matrix_words(c) + matrix_words(out)
        strips = out.shape[0] * -(-out.shape[2] // order)
        buffers = [view.memory for view in (a.view, b.view, c, out, self.alarm.arm() if solving else out)]
        words += finish_words(product) + struct.pack("q", strips)
        self.device.launch(source, -(-strips * order // source.threads), buffers, words)

    def tile(self, working: DType, rows: int, columns: int) -> tiles.Tile:
        return tiles.choose_tile(working, rows, columns, self.device.target.max_threads)

    def multiply_tiles(self, product: Product) -> None:
        """Any product whose `a` is general or triangular, in one launch."""
        product = product.as_lower()
        a, b, out, c = product.a, product.b, product.out, product.c or product.out
        batch, rows, columns = out.shape
        tile, ports = self.tile(product.working, rows, columns), (a.view.port, b.view.port, c.port)
        source = tiles.multiply_source(
            self.device.target.dialect, product.working, tile, ports, out.dtype, product.saturate
        )
        words = factor_words(a) + factor_words(b) + matrix_words(c) + matrix_words(out) + finish_words(product)
        groups = batch * -(-rows // tile.rows) * -(-columns // tile.columns)
        self.device.launch(source, groups, [a.view.memory, b.view.memory, c.memory, out.memory], words)

    def solve_tiles(self, problem: Solve, *, chained: bool = False) -> None:
        """A solve of any order in one launch.

        `chained`, each block of rows has a group of its own, which suits few columns. It needs a device whose groups
        see each other's writes while they run, as NVIDIA's do.
        """
        a, b, x, working, alpha, _ = problem.as_lower()
        batch, rows, columns = x.shape
        tile = self.tile(working, rows, min(columns, 32) if rows > 64 else columns)._replace(depth=_SOLVED_AT_ONCE)
        groups = chains = batch * -(-columns // tile.columns)
        counters = alarm = self.alarm.arm()
        if chained:
            groups *= -(-rows // tile.rows)
            counters = self.device.zeros(dtypes.I32, (1 + chains,))
        source = tiles.solve_source(self.device.target.dialect, working, tile, a.view.port, b.port, chained)
        words = _pivot_words(a) + matrix_words(b) + matrix_words(x) + solve_words(working, alpha, chains)
        buffers = [a.view.memory, b.memory, x.memory, alarm.memory, counters.memory]
        self.device.launch(source, groups, buffers, words)
