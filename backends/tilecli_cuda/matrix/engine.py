"""Chooses the route for each matrix problem on an NVIDIA GPU. The thresholds were measured on an H100."""

import math
import threading
from functools import cache

import cupy

from tilecli.matrix import column_major, elements
from tilecli.matrix.engine import Alarm
from tilecli.matrix.problems import Product, Solve
from tilecli.matrix.tiled import TiledEngine
from tilecli.views import Shape, View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_cuda.matrix import doubles
from tilecli_cuda.matrix.cublas import cublas_of
from tilecli_cuda.matrix.hopper import TensorCores
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# Below this many products, one launch beats any route that takes several.
FEW_PRODUCTS = 1 << 26
# A shorter sum of f32 is more accurate than the halves that a split leaves.
LEAST_SPLIT_DEPTH = 256
# A solve with this many bytes of unknowns waits on its chain of substitutions, not on arithmetic.
CHAINED_BYTES = 8 << 20

NARROW_TILES = 64
SOLVED_WHOLE = 1024

_flags = threading.local()


@cache
def _processors(device: CudaDevice) -> int:
    return int(cupy.cuda.Device(device.info.number).attributes["MultiProcessorCount"])


class PinnedAlarm(Alarm):
    """Kernels write straight to host memory, so clearing and reading the flag cost no transfer."""

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        flags = vars(_flags)
        if (key := str(device.info.number)) not in flags:
            byte = device.staging(1)
            pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(byte.address, 1, byte, device.info.number), 0)
            flags[key] = View.dense(CudaBuffer(pointer, 1), dtypes.BOOL, ()), byte.window(0, 1)
        self._pinned: View = flags[key][0]
        self._byte: memoryview = flags[key][1]

    def arm(self) -> View:
        if self._flag is None:
            self._flag, self._byte[0] = self._pinned, 0
        return self._flag

    def rang(self) -> bool:
        flag, self._flag = self._flag, None
        if flag is not None:
            self._device.wait()
        return flag is not None and bool(self._byte[0])


def _narrow_type(product: Product) -> DType | None:
    """The 16-bit type that holds both factors, if tensor cores may multiply them."""
    a, b = product.a.view.dtype, product.b.view.dtype
    if product.working != dtypes.F32 or not (a.is_narrow and b.is_narrow) or {a, b} == {dtypes.F16, dtypes.BF16}:
        return None
    return dtypes.BF16 if dtypes.BF16 in (a, b) else dtypes.F16


def _suits_tiles(product: Product) -> bool:
    rows, columns, depth = product.extents
    if product.out.size * depth <= FEW_PRODUCTS and depth <= 1024:
        return True
    if product.a.form == "triangular" and not _narrow_type(product):
        return rows <= (64 if product.working.is_wide else 256) or columns <= 128
    structured = product.a.form != "general" or product.upper != "product"
    return max(rows, depth) <= 64 and (structured or not product.working.is_wide)


def repays_split(product: Product, processors: int) -> bool:
    (rows, columns, depth), batch, parts = product.extents, product.out.shape[0], product.working.parts
    if depth < LEAST_SPLIT_DEPTH:
        return False
    share = 0.55 if product.a.form == "triangular" or product.upper != "product" else 1.0
    waves = max(math.ceil(batch * -(-rows // 128) * -(-columns * parts // 128) * share / processors), 0.6)
    # Microseconds: launches, two passes over the factors, and waves of tiles; against plain arithmetic.
    split = 60 + batch * (rows + columns * parts) * depth * parts / 170e3 + waves * (4 + depth * parts / 64)
    return split < product.out.size * depth * parts**2 * share / 23e6


class CudaEngine(TiledEngine):
    device: CudaDevice

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self.alarm = PinnedAlarm(device)

    def zeros(self, shape: Shape) -> View:
        view = self.device.empty(dtypes.F32, shape)
        with self.device.selected:
            view.memory.pointer.memset_async(0, view.nbytes)
        return view

    def factor_type(self, product: Product) -> DType:
        return (self.device.capability >= 80 and _narrow_type(product)) or product.working

    def take_product(self, product: Product) -> bool:
        if self.device.capability == 90 and self._on_hopper(product):
            return True
        if product.a.form in ("symmetric", "hermitian"):
            return False
        if _suits_tiles(product):
            self.multiply_tiles(product)
            return True
        return self._rank_update(product)

    def _on_hopper(self, product: Product) -> bool:
        (rows, columns, depth), working, processors = product.extents, product.working, _processors(self.device)
        mirrors, narrow = product.a.form in ("symmetric", "hermitian"), _narrow_type(product)
        # cuBLAS shares a long sum among the multiprocessors.
        if product.a.form == "general" and depth > 16 * max(rows, columns, 64) // min(product.out.shape[0], 8) > 0:
            if doubles.groups_of(doubles.MEDIUM, product.out.shape) < processors and depth > 1024:
                return False
        if narrow and (mirrors or max(rows, depth) <= NARROW_TILES):
            return False
        if narrow:
            TensorCores(self, self.device, processors).multiply_narrow(product, narrow)
        elif not (self.careful or working.is_wide) and repays_split(product, processors):
            if mirrors:
                return False
            TensorCores(self, self.device, processors).multiply_split(product)
        elif working.is_complex:
            return False
        else:
            doubles.multiply(self, product, doubles.product_tile(product, processors))
        return True

    def _rank_update(self, product: Product) -> bool:
        """cuBLAS does not share a long sum here, as it does in GEMM, so the result must fill the device."""
        order, _, depth = product.extents
        suits = product.is_bare and product.out.shape[0] == 1 and order >= 2048
        found = column_major.rank_update(self.device, product) if suits and not _narrow_type(product) else None
        if found:
            name, a, out = found
            cublas_of(self.device).rank_update(name, (order, depth), product.alpha, a, product.beta, out)
            self.unchecked = True
        return found is not None

    def gemm(self, product: Product) -> None:
        found = column_major.oriented(product)
        if found is None:
            return self.multiply_tiles(product)
        (*factors, out), dtype = found, self.factor_type(product)
        a, b = (column_major.stored(self.device, factor, dtype) for factor in factors)
        rows, columns, depth = product.extents
        extents = (rows, columns, depth) if out.trans == "N" else (columns, rows, depth)
        self.unchecked = True
        return cublas_of(self.device).gemm(extents, product.alpha, a, b, product.beta, out)

    def multiply_leaf(self, product: Product) -> None:
        if self.careful:
            self.multiply_tiles(product)
        else:
            self.gemm(product._replace(a=elements.filled(self.device, product.a, product.a.view.dtype)))

    def take_solve(self, problem: Solve) -> bool:
        batch, order, columns = problem.x.shape
        if self.device.capability == 90 and not problem.working.is_complex:
            whole = problem.working.is_wide or self.careful or order <= SOLVED_WHOLE or batch * columns <= 512
            self.unchecked = False
            return whole and doubles.solve(self, problem, doubles.solve_tile(problem, _processors(self.device)))
        chained = order > 64 and (batch * columns <= 32 or problem.x.size * problem.working.size <= CHAINED_BYTES)
        if chained or order <= self.leaf:
            self.solve_tiles(problem, chained=chained)
            # Every unknown passes through this kernel last, whatever formed its right-hand side.
            self.unchecked = False
            return True
        return False
