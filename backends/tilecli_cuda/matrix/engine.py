"""Chooses the route for each matrix problem on a Hopper GPU. The thresholds were measured on an H100 and an H200."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from tilecli.backend import tape
from tilecli.matrix import blocks
from tilecli.matrix.engine import Engine
from tilecli.matrix.factoring import blocks as factoring_blocks
from tilecli.matrix.problems import ALL, LONGEST, Cholesky, Factor, Inverse, Product, Solve
from tilecli.matrix.tiled import TiledEngine
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix import factoring, gemm_f16, gemm_f64, ozaki, split_f32
from tilecli_cuda.matrix.costs import repays_ozaki, repays_split, suits_cublas
from tilecli_cuda.matrix.cublas_engine import CublasEngine, narrow_type
from tilecli_cuda.matrix.layouts import has_runs
from tilecli_cuda.matrix.rehearsal import Rehearsal
from tilecli_kernels import dtypes

# With more columns than this, a symmetric factor repays being written out in full.
READ_MIRRORED = 256
# Up to this order, 16-bit products go in small tiles.
SMALL_F16 = 224
# The order above which a solve with many columns is halved to spend more time in products.
SOLVED_WHOLE = {dtypes.F32: 1024, dtypes.C64: 1024, dtypes.F64: 4608, dtypes.C128: 4608}

# The order up to which one launch factors or inverts a matrix faster than a recursion over faster products does.
FACTORED_WHOLE = {dtypes.F32: 6144, dtypes.C64: 4608, dtypes.F64: 9216, dtypes.C128: 4608}

# The microseconds that a solve loses by being halved.
HALVING_COST = 150

# A problem of fewer multiplications takes only a kernel or two.
REHEARSED_FROM = 1 << 32

AnyProblem = TypeVar("AnyProblem", Product, Solve, Cholesky, Inverse)
_rehearsed: set[Hashable] = set()


class HopperEngine(CublasEngine):
    """Runs our own kernels on Hopper's tensor cores. Where f64 is slow, `CublasEngine` takes their f64 work."""

    # Whether the Ozaki scheme declined some product. The routine's others would most likely fare the same.
    _ozaki_declined = False
    # Whether the routine is a recursion with many products, between which the device should not wait for the host.
    _recurses = False
    _has_begun = False
    # Large products skip tiles of zeros.
    gram_leaf = 4608

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        if device.has_fast_f64:  # its leaves are large, and its products gain from long sums
            self.cholesky_panel = LONGEST

    def _rehearse(self, run: Callable[[Engine, AnyProblem], None], problem: AnyProblem) -> None:
        """Compiles a large problem's kernels side by side, as its first run would otherwise wait for each in turn."""
        first, self._has_begun = not self._has_begun, True
        if not first or isinstance(self.device, Rehearsal) or problem.multiplications < REHEARSED_FROM:
            return
        if (kind := (self.device, run, *(view.dtype for view in problem.views))) not in _rehearsed:
            _rehearsed.add(kind)
            tape.spoil()
            rehearsing = HopperEngine(Rehearsal(self.device))
            rehearsing.resident = self.resident
            run(rehearsing, problem)

    def _suits_ozaki(self, product: Product, extra: float = 0) -> bool:
        """Tells whether to use the Ozaki scheme. A job on files has neither the room for it nor time to compile it."""
        device = self.device
        allowed = (
            product.working.is_wide and self.resident and device.target.dialect.clusters and not self._ozaki_declined
        )
        return allowed and repays_ozaki(product, device.has_fast_f64, extra)

    def _multiply_ozaki(self, product: Product) -> None:
        product = product.as_lower()
        # Where f64 is slow, or within a recursion, a vain try matters less.
        if self.device.has_fast_f64 and not self._recurses:
            self._ozaki_declined = ozaki.seems_hopeless(self.device, product)
        for index in range(product.out.shape[0]):
            single = product.over(*(view[slice(index, index + 1), ALL, ALL] for view in product.views))
            self._ozaki_declined = self._ozaki_declined or not ozaki.multiply(self.device, self, single)
            if self._ozaki_declined:
                blocks.multiply(self, single)

    def take_product(self, product: Product) -> bool:
        self._rehearse(blocks.multiply, product)
        (rows, columns, k), form, device = product.extents, product.a.form, self.device
        if self._suits_ozaki(product):
            if form in ("symmetric", "hermitian"):
                return False
            self._multiply_ozaki(product)
            return True
        narrow = narrow_type(product)
        splits = not (self.careful or product.working.is_wide) and repays_split(product, device.processors)
        if not (narrow or splits or device.has_fast_f64):
            return super().take_product(product)
        by_cublas = self.resident and suits_cublas(product)
        if by_cublas and form != "general":
            return self._symmetric_product(product)
        if form == "hermitian" or (form == "symmetric" and (narrow or splits or columns > READ_MIRRORED)):
            return False
        if self._is_starved(product):
            return super().take_product(product)
        if by_cublas:
            return self._rank_update(product)
        # Writing a thin update takes all its time, and the portable tiles write rows that are not aligned faster.
        thin = k <= 32 and product.upper != "product" and not narrow and columns > 1024 and not has_runs(product.out)
        if thin or (self.is_small(product) and (not narrow or max(rows, k) < 16)):
            return TiledEngine.take_product(self, product)
        if narrow:
            self.note(f"{narrow.name} tensor cores", product)
            if max(rows, k) <= SMALL_F16:
                gemm_f16.multiply_small(device, self, product, narrow)
            else:
                gemm_f16.multiply(device, product, narrow)
        elif splits:
            split_f32.multiply(device, self, product, waits=not (self._recurses and self.resident))
        else:
            self.note("f64 tensor cores", product)
            gemm_f64.multiply(self, product, gemm_f64.product_tile(product, device.processors))
        return True

    def _repays_halving(self, problem: Solve) -> bool:
        """Tells whether the Ozaki scheme on the block beside the diagonal makes up for slower, smaller solves."""
        half = slice(0, problem.x.shape[1] // 2)
        a, x = problem.a.view[half, half], problem.x[half, ALL]
        return self._suits_ozaki(Product(Factor(a), Factor(x), x, problem.working), HALVING_COST)

    def take_solve(self, problem: Solve) -> bool:
        batch, order, columns = problem.x.shape
        self._rehearse(blocks.solve, problem)
        self._recurses = True
        if self.is_small(problem) or not self.device.has_fast_f64:
            return super().take_solve(problem)
        if (order > SOLVED_WHOLE[problem.working] and batch * columns > 256) or self._repays_halving(problem):
            return False
        self.note("f64 tensor cores", problem)
        gemm_f64.solve(self, problem, gemm_f64.solve_tile(problem))
        self.unchecked = self.misspelt = False
        return True

    def _takes_whole(self, problem: Cholesky | Inverse) -> bool:
        """Tells whether one launch should do it, and if so notes the route."""
        order, most, self._recurses = problem.out.shape[-1], FACTORED_WHOLE[problem.working], True
        # A batch that fills the device gains from faster products at a lower order than one matrix does.
        brief = order <= 2048 or problem.multiplications <= 2 * most**3 / 6
        small = factoring.is_small(self.device, problem)
        if taken := small or (self.device.has_fast_f64 and order <= most and brief):
            self.note("a thread to each row" if small else "f64 tensor cores", problem)
        return taken

    def take_cholesky(self, problem: Cholesky) -> bool:
        self._rehearse(factoring_blocks.cholesky, problem)
        if not self._takes_whole(problem):
            return super().take_cholesky(problem)
        factoring.cholesky(self, problem)
        return True

    def take_cholesky_panel(self, problem: Cholesky) -> bool:
        return not self.device.has_fast_f64 and super().take_cholesky_panel(problem)

    def take_inverse(self, problem: Inverse) -> bool:
        self._rehearse(factoring_blocks.invert, problem)
        if self.careful or not self._takes_whole(problem):
            return super().take_inverse(problem)
        factoring.invert(self, problem)
        return True
