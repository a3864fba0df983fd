"""The engine of any GPU: the portable product and solve, which keep every rule without a guard."""

import struct

from tilecli.backend.gpu import GpuDevice
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import ALL, Cholesky, Factor, Inverse, Product, Solve
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix.portable import factoring, library_epilogue, tiles
from tilecli_kernels.matrix.template import EPILOGUE, EVERYWHERE, MATRIX, UPPERS

# A solve with this many bytes of unknowns waits on its chain of substitutions, not on arithmetic.
CHAINED_BYTES = 8 << 20
# So does one of up to this order, unless it has enough columns to fill the device.
CHAINED_ORDER, CHAINED_COLUMNS = 512, 1 << 14
# With this many columns to share a small matrix, a thread to each beats a tile up to these lengths.
MANY_COLUMNS = 1 << 14
_LONGEST_COLUMN, _LONGEST_COLUMN_BYTES = 48, 384
_WIDE_THREADS = 128


def matrix_arguments(view: View) -> bytes:
    """Packs a general matrix as the kernels' `Matrix`."""
    return MATRIX.pack(view.offset, *view.strides, *view.shape[1:], EVERYWHERE, 0, 0)


def factor_arguments(factor: Factor) -> bytes:
    """Packs a general or lower triangular factor as the kernels' `Matrix`."""
    view = factor.view
    reach = EVERYWHERE if factor.form == "general" else 0 if factor.diagonal == "non-unit" else -1
    return MATRIX.pack(view.offset, *view.strides, *view.shape[1:], reach, factor.diagonal == "unit", factor.conjugated)


def upper_of(product: Product) -> str:
    """Returns what a kernel writes above the result's diagonal, as one of `UPPERS`."""
    return product.upper if product.upper != "kept" else "zeros" if product.c is None else "addend"


def epilogue_arguments(product: Product) -> bytes:
    """Packs the kernels' `Epilogue`."""
    alpha, beta = product.alpha, product.beta
    scalars = alpha.real, alpha.imag, beta.real, beta.imag
    return EPILOGUE[product.working.is_wide].pack(UPPERS[upper_of(product)], product.hermitian, beta != 0, *scalars)


def product_arguments(product: Product) -> bytes:
    """Packs the `Matrix` of a, b, c and out, then the `Epilogue`."""
    results = matrix_arguments(product.c or product.out) + matrix_arguments(product.out)
    return factor_arguments(product.a) + factor_arguments(product.b) + results + epilogue_arguments(product)


def _pivot_arguments(a: Factor) -> bytes:
    """Packs the triangle of a solve, whose rows past the end get a pivot of 1 too."""
    reach = 0 if a.diagonal == "non-unit" else -1
    return MATRIX.pack(a.view.offset, *a.view.strides, *a.view.shape[1:], reach, 1, a.conjugated)


def solve_arguments(working: DType, alpha: complex, chains: int) -> bytes:
    """Packs what follows the matrices in a solve's arguments."""
    return EPILOGUE[working.is_wide].pack(0, 0, 0, alpha.real, alpha.imag, 0, 0) + struct.pack("q", chains)


def _batch_arguments(working: DType, batch: int, jitter: float) -> bytes:
    return struct.pack("qd" if working.is_wide else "qf4x", batch, jitter)


def _suits_chains(x: View) -> bool:
    order, columns = x.shape[1], x.shape[0] * x.shape[2]
    short = order <= CHAINED_ORDER and columns <= CHAINED_COLUMNS
    return order > 64 and (short or columns <= 32 or x.nbytes <= CHAINED_BYTES)


class TiledEngine(Engine):
    """Runs the portable kernels. A backend with a faster GEMM overrides `take_product` and `gemm`."""

    device: GpuDevice
    leaf = 256
    cholesky_leaf = inverse_leaf = 64
    cholesky_panel = 1024
    gram_leaf = 1024
    # Whether thread blocks see each other's writes while they run, as NVIDIA's do.
    chains = False
    # Whether the portable solves may use Hopper's f64 tensor cores.
    tensor_cores = False

    def is_small(self, problem: Product | Solve) -> bool:
        """Tells whether a thread to each column beats a tile. The column must fit in its registers."""
        rows, _, k = problem.extents
        return max(rows, k) * problem.working.size <= tiles.COLUMN_BYTES

    def subgroups(self, problem: Product | Solve) -> tiles.Subgroups | None:
        """Returns the subgroups that give each column a thread, or None. Long columns need many that share one a."""
        (rows, columns, k), working, (a, _, out, *_) = problem.extents, problem.working, problem.views
        order, batch, target = rounded_up(max(rows, k), 4), out.shape[0], self.device.target
        short = order <= min(_LONGEST_COLUMN, _LONGEST_COLUMN_BYTES // working.size)
        if short and batch * columns >= MANY_COLUMNS and (batch == 1 or not a.strides[0]):
            for count in range(min(_WIDE_THREADS, target.max_threads) // order, 0, -1):
                if (subgroups := tiles.Subgroups(order, count, one_a=True)).shared_bytes(
                    working
                ) <= target.shared_bytes:
                    return subgroups
        return tiles.Subgroups(order, 64 // order, one_a=False) if self.is_small(problem) else None

    def take_product(self, product: Product) -> bool:
        if product.a.form in ("symmetric", "hermitian"):
            return False
        if subgroups := self.subgroups(product):
            self._by_columns(product, subgroups, solving=False)
        elif (transposed := product.transposed) and (subgroups := self.subgroups(transposed)):
            self._by_columns(transposed, subgroups, solving=False)
        else:
            self.multiply_tiles(product)
        return True

    def gemm(self, product: Product) -> None:
        self.multiply_tiles(product)

    def multiply_leaf(self, product: Product) -> None:
        self.multiply_tiles(product)

    def take_solve(self, problem: Solve) -> bool:
        a, b, x, working, alpha, _ = problem
        if subgroups := self.subgroups(problem):
            self._by_columns(Product(a, Factor(b), x, working, alpha), subgroups, solving=True)
        elif self.chains and _suits_chains(x):
            self.solve_tiles(problem, chained=True)
        elif x.shape[1] <= self.leaf:
            self.solve_tiles(problem)
        else:
            return False
        return True

    def take_cholesky(self, problem: Cholesky) -> bool:
        batch, order, _ = problem.out.shape
        # One thread block is slow on a large matrix, which pays only where a batch fills the device.
        spreads = self.chains and order > self.cholesky_leaf and batch < self.device.processors
        return not spreads and self._in_registers("cholesky", problem, problem.jitter)

    def take_cholesky_panel(self, problem: Cholesky) -> bool:
        if not self.chains:
            return False
        (a, out), working = problem.views, problem.working
        tile = self._substituting(tiles.panel_tile(working), working)
        (batch, rows, width), side = out.shape, tile.rows
        l11, strips = Factor(out[:width, ALL], form="triangular").conjugate, batch * -(-rows // side)
        arguments = _pivot_arguments(l11) + matrix_arguments(a.transposed) + matrix_arguments(out.transposed)
        arguments += _batch_arguments(working, batch, problem.jitter)
        views = a, out, self.alarm.arm(), self.device.zeros(dtypes.I32, (1 + strips,))
        source = tiles.panel_source(self.device.target.dialect, working, tile, a.port)
        self.note("portable tiles", problem)
        self.device.launch(source, strips * -(-width // side), [view.memory for view in views], arguments)
        return True

    def take_inverse(self, problem: Inverse) -> bool:
        return self._in_registers("inverse", problem.as_right())

    def _in_registers(self, name: str, problem: Cholesky | Inverse, jitter: float = 0) -> bool:
        """Factors or inverts a whole batch in one launch, if a thread block's registers can hold one matrix."""
        (a, out), working, target = problem.views, problem.working, self.device.target
        layout = factoring.cyclic_layout(working, out.shape[1], target.max_threads)
        if layout:
            source = factoring.source(target.dialect, name, working, layout, a.port)
            arguments = matrix_arguments(a) + matrix_arguments(out) + _batch_arguments(working, out.shape[0], jitter)
            self.note("portable tiles", problem)
            buffers = [a.memory, out.memory, self.alarm.arm().memory]
            self.device.launch(source, -(-out.shape[0] // layout.subgroups), buffers, arguments)
        return layout is not None

    def _by_columns(self, product: Product, subgroups: tiles.Subgroups, *, solving: bool) -> None:
        product = product.as_lower()
        a, b, out, c = product.a, product.b, product.out, product.c or product.out
        ports = a.view.port, b.view.port, c.port
        source = tiles.small_source(
            self.device.target.dialect, product.working, subgroups, ports, out.dtype, product.saturate, solving
        )
        arguments = _pivot_arguments(a) if solving else factor_arguments(a)
        arguments += factor_arguments(b) + matrix_arguments(c) + matrix_arguments(out)
        strips = out.shape[0] * -(-out.shape[2] // subgroups.order)
        buffers = [view.memory for view in (a.view, b.view, c, out, self.alarm.arm() if solving else out)]
        arguments += epilogue_arguments(product) + struct.pack("q", strips)
        self.note("a thread to each column", product)
        self.device.launch(source, -(-strips // subgroups.number), buffers, arguments)

    def apply_epilogue(self, product: Product) -> None:
        """Completes, in place, a product without c whose alpha a b, or its lower triangle, a library has written."""
        out, side = product.out, library_epilogue.SIDE
        grid = out.shape[0] * -(-out.shape[1] // side) * -(-out.shape[2] // side)
        source = library_epilogue.source(self.device.target.dialect, out.dtype)
        self.device.launch(source, grid, [out.memory], matrix_arguments(out) + epilogue_arguments(product))

    def tile(self, working: DType, rows: int, columns: int, few: bool = False) -> tiles.Tile:
        return tiles.choose_tile(working, rows, columns, self.device.target.max_threads, few)

    def _substituting(self, tile: tiles.Tile, working: DType) -> tiles.Tile:
        """Returns the tile as a solve uses it. The tensor cores give a thread its columns in pairs."""
        tensor_cores = self.tensor_cores and working.is_wide and tile.wide > 1
        return tile._replace(tile_k=tiles.SOLVED_AT_ONCE, tensor_cores=tensor_cores)

    def multiply_tiles(self, product: Product) -> None:
        """Computes any product whose `a` is general or triangular, in one launch."""
        product = product.as_lower()
        a, b, out, c = product.a, product.b, product.out, product.c or product.out
        batch, rows, columns = out.shape
        few = out.size < 64 * 64 * self.device.processors
        tile, ports = self.tile(product.working, rows, columns, few), (a.view.port, b.view.port, c.port)
        source = tiles.multiply_source(
            self.device.target.dialect, product.working, tile, ports, out.dtype, product.saturate
        )
        grid = batch * -(-rows // tile.rows) * -(-columns // tile.columns)
        self.note("portable tiles", product)
        self.device.launch(
            source, grid, [a.view.memory, b.view.memory, c.memory, out.memory], product_arguments(product)
        )

    def solve_tiles(self, problem: Solve, *, chained: bool = False) -> None:
        """Solves a system of any order in one launch.

        If `chained`, each block of rows has its own thread block, which suits few columns.
        """
        a, b, x, working, alpha, _ = problem.as_lower()
        batch, rows, columns = x.shape
        tile = self._substituting(self.tile(working, rows, min(columns, 32) if rows > 64 else columns), working)
        grid = chains = batch * -(-columns // tile.columns)
        counters = status = self.alarm.arm()
        if chained:
            grid *= -(-rows // tile.rows)
            counters = self.device.zeros(dtypes.I32, (1 + chains,))
        source = tiles.solve_source(self.device.target.dialect, working, tile, a.view.port, b.port, chained)
        arguments = _pivot_arguments(a) + matrix_arguments(b) + matrix_arguments(x)
        arguments += solve_arguments(working, alpha, chains)
        buffers = [a.view.memory, b.memory, x.memory, status.memory, counters.memory]
        self.note("portable tiles", problem)
        self.device.launch(source, grid, buffers, arguments)
