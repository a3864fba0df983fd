"""Chooses the skeleton for a kernel and a geometry."""

from functools import lru_cache

from tilecli_kernels.folds import has_folds
from tilecli_kernels.geometry import Geometry, in_output_order, reduction_geometry
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm import maps, tiles
from tilecli_kernels.llvm.builder import Processor
from tilecli_kernels.llvm.frame import Launch


@lru_cache(maxsize=4096)
def plan_launch(kernel: Kernel, given: Geometry, processor: Processor) -> Launch:
    if has_folds(kernel):
        from tilecli_kernels.llvm import rows

        return rows.plan(kernel, *reduction_geometry(kernel, given), processor)
    geometry = in_output_order(kernel, given)
    return tiles.plan(kernel, geometry, processor) or maps.plan(kernel, geometry, processor)
