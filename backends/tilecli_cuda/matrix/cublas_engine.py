"""Chooses between cuBLAS and the portable tiles on any NVIDIA GPU. Thresholds were measured on an H100 and an H200."""

from functools import cache

from tilecli.matrix import blocks, column_major, elements
from tilecli.matrix.column_major import PREFIXES
from tilecli.matrix.problems import Factor, Product, Solve
from tilecli.matrix.tiled import TiledEngine
from tilecli.views import View
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix.costs import LEAST_RANK_UPDATE
from tilecli_cuda.matrix.cublas import cublas_of
from tilecli_cuda.matrix.layouts import count_tiles
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# Below this many products, one launch beats any route that takes several.
FEW_PRODUCTS = 1 << 26


@cache
def _narrow_type(a: DType, b: DType, working: DType) -> DType | None:
    """Returns the 16-bit type that holds both factors, if tensor cores may multiply them."""
    if working != dtypes.F32 or not (a.is_narrow and b.is_narrow) or {a, b} == {dtypes.F16, dtypes.BF16}:
        return None
    return dtypes.BF16 if dtypes.BF16 in (a, b) else dtypes.F16


def narrow_type(product: Product) -> DType | None:
    return _narrow_type(product.a.view.dtype, product.b.view.dtype, product.working)


class CublasEngine(TiledEngine):
    """Serves any CUDA GPU with the recursion over cuBLAS's GEMM, and the portable tiles for what is small or thin.

    A triangle of sums needs no check, as its epilogue spells every NaN anew.
    """

    device: CudaDevice
    chains = True
    # Whether the result has only the NaNs that it should, but spelt cuBLAS's way.
    misspelt = False

    def went_wrong(self, result: View) -> bool:
        if self.misspelt and not self.unchecked:  # a scan for NaNs would have to be waited for
            if len(result.shape) == 2 and result.dtype in PREFIXES and not result.swapped:
                whole = result.broadcast((1, *result.shape))
                self.apply_epilogue(Product(Factor(whole), Factor(whole), whole, result.dtype))
            else:
                elements.copy(self.device, result, result)
        self.misspelt = False
        return super().went_wrong(result)

    def factor_type(self, product: Product) -> DType:
        narrow = narrow_type(product)
        return narrow if narrow and (narrow == dtypes.F16 or self.device.capability >= 80) else product.working

    def take_product(self, product: Product) -> bool:
        rows, columns, k = product.extents
        if self._is_starved(product) and product.is_bare:
            self.gemm(product)
            return True
        if product.out.size * k <= FEW_PRODUCTS and k <= 1024:
            suits_tiles = True
        elif product.a.form == "triangular":
            suits_tiles = rows <= 64 or (columns <= 64 and not narrow_type(product))
        else:
            suits_tiles = max(rows, k) <= 64 and not product.working.is_wide
        return (suits_tiles and super().take_product(product)) or self._rank_update(product)

    def _is_starved(self, product: Product) -> bool:
        """Tells whether a few long sums would leave the device idle. Only cuBLAS's GEMM has split-K."""
        long = product.a.form == "general" and product.a.view.shape[2] > 2048
        return long and count_tiles((64, 64), product.out.shape) < self.device.processors // 2

    def _rank_update(self, product: Product) -> bool:
        order, _, k = product.extents
        suits = product.out.shape[0] == 1 and order >= LEAST_RANK_UPDATE and not narrow_type(product)
        if suits and not product.is_bare:
            plain = product.c is None and not product.saturate and blocks.has_type(product.out, product.working)
            if taken := plain and self._rank_update(product.bare(product.out)):
                self.apply_epilogue(product)
            return taken
        found = column_major.rank_update(self.device, product) if suits else None
        if found:
            name, a, out = found
            self.note("cuBLAS", product)
            cublas_of(self.device).rank_update(name, (order, k), product.alpha, a, product.beta, out)
        return found is not None

    def _symmetric_product(self, product: Product) -> bool:
        suits = product.is_bare and product.out.shape[0] == 1 and not self.careful
        found = column_major.symmetric_product(self.device, product) if suits else None
        if found:
            name, a, b, out = found
            self.note("cuBLAS", product)
            cublas_of(self.device).symmetric_product(name, product.alpha, a, b, product.beta, out)
            self.unchecked = True
        return found is not None

    def gemm(self, product: Product) -> None:
        found = column_major.oriented(product)
        if found is None:
            return self.multiply_tiles(product)
        (first, second, out), dtype = found, self.factor_type(product)
        a, b = (column_major.stored(self.device, factor, dtype) for factor in (first, second))
        rows, columns, k = product.extents
        extents = (rows, columns, k) if out.trans == "N" else (columns, rows, k)
        self.misspelt |= product.upper == "product"
        self.note("cuBLAS", product)
        return cublas_of(self.device).gemm(extents, product.alpha, a, b, product.beta, out)

    def multiply_leaf(self, product: Product) -> None:
        if self.careful:
            self.multiply_tiles(product)
        else:
            self.gemm(product._replace(a=elements.filled(self.device, product.a, product.a.view.dtype)))
            self.unchecked = True

    def take_solve(self, problem: Solve) -> bool:
        # Every unknown passes through a solving kernel last, whatever formed its right-hand side.
        self.unchecked = self.misspelt = False
        return super().take_solve(problem)
