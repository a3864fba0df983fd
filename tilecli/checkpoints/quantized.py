"""Recognises the block-scaled weights among some members, from their names, types and shapes."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from tilecli.errors import InputError
from tilecli.operations.schemes import Block, scale_shape
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_USUAL_SIDE = 128
_FORMATS = "`dequantize` reads fp8 with scales for blocks, rows or tensors, MXFP8, MXFP4 and NVFP4"


class Array(Protocol):
    @property
    def dtype(self) -> DType | None: ...

    @property
    def shape(self) -> Shape: ...


class QuantizedWeight(NamedTuple):
    """A weight that is stored as elements and scales."""

    name: str
    shape: Shape
    block: Block
    # The names of its elements, its scales, and any global scale.
    members: list[str]

    def arranged(self, views: list[View]) -> list[View]:
        """Returns its members' views, with a lone scale, or a vector of them, laid out as one for each row."""
        elements, scales, *rest = views
        shape = scale_shape(self.shape, self.block)
        if scales.size == 1:
            scales = scales.laid_out(shape, (0,) * len(shape))
        elif scales.shape != shape:
            scales = scales.rearranged((*range(len(scales.shape)), None))
        return [elements, scales, *rest]


class UnknownFormatError(InputError):
    """A weight is quantised in a way that no option lets `dequantize` read."""


def unknown_format(name: str, reason: str) -> InputError:
    return UnknownFormatError(f"`{name}` is quantised in an unknown format: {reason}", _FORMATS)


def recognised(name: str, members: Mapping[str, Array], block: Block | None) -> QuantizedWeight | None:
    """Returns the weight whose elements this member holds, if any. `block` is that of fp8 blocks, if it is known."""
    elements, stem = members[name], name.removesuffix("_packed")
    is_packed = stem != name and elements.dtype == dtypes.U8
    is_float = stem == name and elements.dtype and elements.dtype.is_narrow and elements.dtype.size == 1
    scale = next((stem + suffix for suffix in ("_scale_inv", "_scale") if stem + suffix in members), None)
    if not (scale and (is_packed or is_float) and elements.shape):
        return None
    scales, shape = members[scale], (*elements.shape[:-1], elements.shape[-1] * (1 + is_packed))
    names = [name, scale, *filter(members.__contains__, [f"{stem}_global_scale"])]
    if scales.dtype not in (dtypes.U8, *dtypes.REALS, dtypes.E8M0) or 0 in shape:
        raise unknown_format(name, f"`{scale}` is not a scale for it")
    for other in filter(members.__contains__, (f"{stem}_zero_point", f"{stem}_scale_2", f"{stem}_g_idx")):
        raise unknown_format(name, f"it has `{other}`")
    if is_packed and scales.dtype == dtypes.E4M3 and not names[2:]:
        raise InputError(f"`{name}` lacks its `{stem}_global_scale`", "give the whole model, not one of its shards")
    if names[2:] and (members[names[2]].shape not in ((), (1,)) or members[names[2]].dtype not in dtypes.REALS):
        raise unknown_format(name, f"`{names[2]}` is not one number")
    is_fixed = is_packed or scales.dtype in (dtypes.U8, dtypes.E8M0)
    found = _block(name, shape, scales.shape, None if is_fixed and not scale.endswith("_inv") else block, is_fixed)
    if is_packed and (found[1] or 0) % 2:
        raise unknown_format(name, "its blocks are not whole bytes")
    return QuantizedWeight(stem, shape, found, names)


def is_known(name: str, members: Mapping[str, Array]) -> bool:
    """Tells whether a member is a weight in a format that `dequantize` reads, if perhaps only with --block."""
    try:
        return recognised(name, members, None) is not None
    except InputError as error:
        return not isinstance(error, UnknownFormatError)


def _block(name: str, shape: Shape, scales: Shape, given: Block | None, is_fixed: bool) -> Block:
    if given and scale_shape(shape, given) == scales:
        return given
    if scales in ((), (1,), shape[:-1], (*shape[:-1], 1)):
        return 1, None
    if given:
        message = f"`{name}` of shape {shape} has scales of shape {scales}, not one for each {given[0]}x{given[1]}"
        raise InputError(message, "give the size of its blocks with --block")
    block = _guessed_block(shape, scales, is_even=is_fixed)
    if block is None:
        message = f"`{name}` of shape {shape} has scales of shape {scales}, which leave the size of its blocks open"
        raise InputError(message, "give it, as in --block 128x128")
    return block


def implies(shape: Shape, scales: Shape, block: Block) -> bool:
    """Tells whether these shapes lead a reader to this block, or to one that divides the matrix alike."""
    guessed = _guessed_block(shape, scales)
    sides = zip(shape[-2:], block, guessed or (), strict=False)
    return bool(guessed) and all(min(extent, side or extent) == (other or extent) for extent, side, other in sides)


def _guessed_block(shape: Shape, scales: Shape, *, is_even: bool = False) -> Block | None:
    """Returns the block that the shapes imply: the usual one, else the one divisor or power of two that fits."""

    def side(extent: int, count: int) -> int | None:
        if count in (1, extent):
            return extent // count
        if is_even and count and extent % count == 0:
            return extent // count
        sides = {extent // count} if count and extent % count == 0 else set()
        sides |= {1 << power for power in range(extent.bit_length()) if -(-extent // (1 << power)) == count}
        return _USUAL_SIDE if _USUAL_SIDE in sides else sides.pop() if len(sides) == 1 else None

    if len(shape) != len(scales) or shape[:-2] != scales[:-2]:
        return None
    rows, columns = side(shape[-2], scales[-2]) if shape[1:] else 1, side(shape[-1], scales[-1])
    return (rows, columns) if rows and columns else None
