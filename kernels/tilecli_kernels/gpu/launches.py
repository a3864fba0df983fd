"""Chooses the skeleton for a kernel and a geometry."""

from functools import lru_cache

from tilecli_kernels.folds import has_folds
from tilecli_kernels.geometry import Geometry, in_output_order, map_geometry, reduction_geometry
from tilecli_kernels.gpu import flat_map, rows, tiled_map
from tilecli_kernels.gpu.frame import Launch, Target
from tilecli_kernels.kernel import Kernel


@lru_cache(maxsize=4096)
def plan_launch(kernel: Kernel, given: Geometry, misalignments: tuple[int, ...], target: Target) -> Launch:
    """`misalignments` holds each port's first address modulo 16."""
    if has_folds(kernel):
        return rows.plan(kernel, *reduction_geometry(kernel, given), misalignments, target)
    geometry, across = map_geometry(kernel, given)
    tiled = tiled_map.plan(kernel, geometry, across, misalignments, target) if across else None
    return tiled or flat_map.plan(kernel, in_output_order(kernel, given), misalignments, target)
