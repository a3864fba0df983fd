"""Launches products of factors under 32 bits on Hopper's 16-bit tensor cores."""

import struct

from tilecli.matrix import blocks, elements
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Factor, Product, with_factors
from tilecli.matrix.tiled import product_arguments, upper_of
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix import tma_pipeline
from tilecli_cuda.matrix.layouts import count_tiles, has_runs, layout_of, side_of
from tilecli_cuda.matrix.tma_pipeline import Operand, is_loadable
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import ceiling_power_of_two
from tilecli_kernels.matrix.hopper.gemm_f16 import Epilogue, product_source, small_source
from tilecli_kernels.matrix.hopper.tma_pipeline import BOX


def epilogue_of(product: Product) -> Epilogue:
    c = product.c or product.out
    return Epilogue(c.port, product.out.dtype, product.saturate, product.beta != 0, upper_of(product))


def multiply(device: CudaDevice, product: Product, dtype: DType) -> None:
    """Multiplies through the TMA pipeline. `dtype` is the 16-bit type that holds both factors."""

    def loadable(factor: Factor) -> Factor:
        if factor.view.dtype == dtype and (is_loadable(factor.view) or is_loadable(factor.view.transposed)):
            return factor
        return elements.converted(device, factor, dtype, alignment=BOX)

    product = with_factors(product, loadable)
    a, b, out, c = product.a.view, product.b.view.transposed, product.out, product.c or product.out
    pipeline = tma_pipeline.choose(device, product, dtype, 1)
    pipeline = pipeline._replace(a_k_major=is_loadable(a), b_k_major=is_loadable(b))
    source = product_source(device.target.dialect, pipeline, epilogue_of(product))
    tiling, operands = tma_pipeline.tiling_of(product, pipeline), [Operand(x, x.strides[0] != 0) for x in (a, b)]
    arguments = product_arguments(product) + struct.pack("2i", tiling.side, has_runs(out))
    tma_pipeline.launching(device, source, tiling, out.shape[0], operands, (a, b, c, out), arguments)()


def multiply_small(device: CudaDevice, engine: Engine, product: Product, dtype: DType) -> None:
    """Multiplies in tiles of 16 to 64 rows, for matrices that would leave the pipeline's tiles mostly empty."""
    product = with_factors(product, lambda factor: blocks.as_type(engine, factor, dtype))
    a, b, out, c = product.a.view, product.b.view, product.out, product.c or product.out
    side = min(max(ceiling_power_of_two(min(out.shape[1:])), 16), BOX)
    tiles = count_tiles((side, side), out.shape)
    layouts = [layout._replace(run=max(layout.run, 1)) for layout in (layout_of(a), layout_of(b.transposed))]
    source = small_source(device.target.dialect, dtype, side, *layouts, epilogue_of(product))
    arguments = product_arguments(product) + struct.pack("q2i", tiles, side_of(product.a), has_runs(out))
    device.launch(source, -(-tiles * side // BOX), [a.memory, b.memory, c.memory, out.memory], arguments)
