"""The block-scaled formats: the members that each stores for a weight, with their types and shapes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilecli.errors import InputError
from tilecli.files.layout import NamedArray
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# The rows and columns that share a scale. None is a whole row.
Block = tuple[int, int | None]
# The name of an array that has none.
LONE = "weight"


class Scheme(NamedTuple):
    """A scheme is a format, with the options that were chosen for it."""

    name: str
    element: DType
    block: Block
    # A scale of uint8 is a power of two, stored as its exponent plus 127.
    scale: DType
    scale_suffix: str = "_scale"
    # Whether such a power is rounded up, so that no element clips.
    rounds_up: bool = False

    @property
    def is_packed(self) -> bool:
        return self.element == dtypes.E2M1

    @property
    def has_global_scale(self) -> bool:
        return self.scale == dtypes.E4M3

    @property
    def is_microscaling(self) -> bool:
        return self.scale == dtypes.U8

    def misfit(self, shape: Shape, *, allows_short_blocks: bool = True) -> str | None:
        """Says why a weight of this shape cannot be stored, if it cannot. Only fp8-block has short blocks."""
        rows, columns = self.block
        if len(shape) < 1 + (self.name == "fp8-block") or 0 in shape:
            return f"an array of shape {shape} has no blocks"
        if self.name == "fp8-block" and allows_short_blocks:
            return None
        if shape[-1] % (columns or 1) or (rows > 1 and shape[-2] % rows):
            return f"blocks of {rows}x{columns} do not divide its shape, {shape}"
        return None

    def members(self, name: str, shape: Shape) -> list[NamedArray]:
        """Returns the elements, the scales and any global scale that take the place of a weight."""
        elements = NamedArray(name, self.element, shape)
        if self.is_packed:
            elements = NamedArray(f"{name}_packed", dtypes.U8, (*shape[:-1], shape[-1] // 2))
        scales = NamedArray(name + self.scale_suffix, self.scale, scale_shape(shape, self.block))
        return [elements, scales, *[NamedArray(f"{name}_global_scale", dtypes.F32, (1,))] * self.has_global_scale]


def scale_shape(shape: Shape, block: Block) -> Shape:
    """Returns the number of blocks along each axis. A vector is one row."""
    rows, columns = block
    return (*shape[:-2], *(-(-extent // rows) for extent in shape[-2:-1]), -(-shape[-1] // (columns or shape[-1])))


def as_matrix(view: View) -> View:
    """Returns a vector as one row, and any other view as it is."""
    return view.rearranged((None, 0)) if len(view.shape) == 1 else view


def bands(block: Block, most: int, values: Sequence[View], scales: View) -> Iterator[list[View]]:
    """Cuts the views of a matrix, and then of its scales, into whole blocks with about `most` elements in all."""
    shape = [*values, scales][0].shape
    side = block[0] if len(shape) == 2 else 1
    step = max(most // (math.prod(shape[1:]) * side), 1)
    rest = (slice(None),) * (len(shape) - 1)
    for first in range(0, scales.shape[0], step):
        rows, own = slice(first * side, (first + step) * side), slice(first, first + step)
        yield [*(view[rows, *rest] for view in values), scales[own, *rest]]


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8-block", dtypes.E4M3, (128, 128), dtypes.F32, "_scale_inv"),
        Scheme("fp8-row", dtypes.E4M3, (1, None), dtypes.F32),
        Scheme("mxfp8", dtypes.E4M3, (1, 32), dtypes.U8),
        Scheme("mxfp4", dtypes.E2M1, (1, 32), dtypes.U8),
        Scheme("nvfp4", dtypes.E2M1, (1, 16), dtypes.E4M3),
    )
}


def chosen(name: str, block: Block | None = None, scale_rule: str | None = None) -> Scheme:
    """Returns a scheme with its options, and refuses one that it does not have."""
    scheme = SCHEMES[name]
    if block and name != "fp8-block":
        raise InputError(f"the blocks of {name} are fixed", "leave it out, or choose --scheme fp8-block", "--block")
    if scale_rule and not scheme.is_microscaling:
        raise InputError(f"the scales of {name} are not powers of two", "it is for mxfp8 and mxfp4", "--scale-rule")
    return scheme._replace(block=block or scheme.block, rounds_up=scale_rule == "ceil")
