"""Launches products on Hopper's 16-bit tensor cores: narrow factors as they lie, and f32 or c64 ones split in two."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from cupy.cuda import runtime

from tilecli import host
from tilecli.backend import tape
from tilecli.errors import DeviceError
from tilecli.matrix import blocks, elements
from tilecli.matrix.problems import Factor, Product, with_factors
from tilecli.matrix.tiled import TiledEngine, factor_words, finish_words, matrix_words
from tilecli.views import View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_cuda.matrix.layouts import groups_of, layout_of
from tilecli_cuda.matrix.schedule import Tiling, schedule
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.unit import VECTOR_BYTES
from tilecli_kernels.matrix.halves import (
    BOX,
    GROUP_ROWS,
    LARGEST_TILE,
    Variant,
    product_source,
    small_source,
    split_source,
)

if TYPE_CHECKING:
    from tilecli_cuda.matrix.engine import HopperEngine

_UINT16, _SWIZZLE_128B, _L2_256B = 1, 3, 3
_MAP_BYTES = 128


class Operand(NamedTuple):
    """(planes, lines, depth) of 16-bit elements; a line is a row of a or a column of b."""

    view: View
    batched: bool
    # For a split one, (batch, lines, 2) words: each line's peak and its count of lost elements.
    facts: View | None = None


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _is_aligned(view: View) -> bool:
    """Whether its rows are runs that start on 16 bytes."""
    (between, down, across), size = view.strides, view.dtype.size
    return across == 1 and (view.memory.address + size * view.offset | size * between | size * down) % VECTOR_BYTES == 0


def _is_loadable(view: View) -> bool:
    """Whether the copy engine can read its rows."""
    return _is_aligned(view) and view.strides[0] >= 0 and view.strides[1] >= view.shape[2] and not view.swapped


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@lru_cache(maxsize=256)
def encode_tensor_map(
    device: CudaDevice, address: int, extents: tuple[int, int, int], strides: tuple[int, int]
) -> bytes:
    """The copy engine's description of 16-bit elements: extents from the innermost, and strides in bytes."""
    room = ctypes.create_string_buffer(_MAP_BYTES + 64)
    start = -ctypes.addressof(room) % 64
    with device.selected:
        runtime.free(0)  # the driver wants a context, which a new thread has not yet taken up
        status = _driver().cuTensorMapEncodeTiled(
            *(ctypes.byref(room, start), _UINT16, 3, ctypes.c_void_p(address)),
            *((ctypes.c_uint64 * 3)(*extents), (ctypes.c_uint64 * 2)(*strides)),
            *((ctypes.c_uint32 * 3)(BOX, BOX, 1), (ctypes.c_uint32 * 3)(1, 1, 1), 0, _SWIZZLE_128B, _L2_256B, 0),
        )
    if status:
        raise DeviceError(f"cuTensorMapEncodeTiled failed with status {status}", "use --backend cpu")
    return room.raw[start : start + _MAP_BYTES]


def _tensor_map(device: CudaDevice, view: View) -> Callable[[CudaBuffer], bytes]:
    """For this layout in whichever buffer a replay brings."""
    (planes, rows, columns), (between, down, _), start = view.shape, view.strides, 2 * view.offset
    extents, strides = (columns, rows, planes if between else 1), (2 * down, 2 * (between or down))
    return lambda memory: encode_tensor_map(device, memory.address + start, extents, strides)


@lru_cache(maxsize=64)
def _tiles_on(device: CudaDevice, tiling: Tiling, clusters: int) -> View:
    table = host.from_numpy(schedule(tiling, clusters))
    tiles = device.empty(dtypes.I32, table.shape)
    device.upload(table.memory, tiles.memory, 0, table.nbytes)
    return tiles


def choose_variant(product: Product, factors: DType, split: bool, processors: int) -> Variant:
    """The widest tile that still gives most multiprocessors work."""
    batch, rows, columns = product.out.shape
    columns *= product.working.parts
    row_blocks = batch * -(-rows // GROUP_ROWS) // (1 if product.upper == "product" else 2)
    width = widest = 128 if split else 256
    while width > BOX and (columns <= width // 2 or row_blocks * -(-columns // width) < processors * 3 // 4):
        width //= 2
    return Variant(factors, split, width, 2 if width == widest and rows >= 4 * LARGEST_TILE else 1)


def multiply_narrow(engine: "HopperEngine", product: Product, dtype: DType) -> None:
    """`dtype` is the 16-bit type that holds both factors."""

    def loadable(factor: Factor) -> Factor:
        if factor.view.dtype == dtype and (_is_loadable(factor.view) or _is_loadable(factor.view.transposed)):
            return factor
        return elements.converted(engine.device, factor, dtype, alignment=BOX)

    product = with_factors(product, loadable)
    a, b = product.a.view, product.b.view.transposed
    _launch(engine, product, Operand(a, a.strides[0] != 0), Operand(b, b.strides[0] != 0))


def multiply_small(engine: "HopperEngine", product: Product, dtype: DType) -> None:
    """Likewise, in tiles of 16 to 64 rows."""
    product = with_factors(product, lambda factor: blocks.as_type(engine, factor, dtype))
    a, b, out, c = product.a.view, product.b.view, product.out, product.c or product.out
    side = min(max(1 << (min(out.shape[1:]) - 1).bit_length(), 16), BOX)
    tiles = groups_of((side, side), out.shape)
    layouts = [layout._replace(run=max(layout.run, 1)) for layout in (layout_of(a), layout_of(b.transposed))]
    device = engine.device
    source = small_source(device.target.dialect, dtype, side, *layouts, c.port, out.dtype, product.saturate)
    words = _common_words(product) + struct.pack("q2i", tiles, _side(product), _has_runs(out))
    device.launch(source, -(-tiles * side // BOX), [a.memory, b.memory, c.memory, out.memory], words)


def _side(product: Product) -> int:
    return 0 if product.a.form == "general" else 1 if product.a.lower else -1


def _has_runs(out: View) -> bool:
    return _is_aligned(out) or _is_aligned(out.transposed)


def _common_words(product: Product) -> bytes:
    general = map(matrix_words, (product.b.view, product.c or product.out, product.out))
    return b"".join([factor_words(product.a), *general, finish_words(product)])


def multiply_split(engine: "HopperEngine", product: Product) -> None:
    """Sets the alarm if the halves cannot give f32's accuracy, or anything is not finite."""
    product, working = product.as_lower(), product.working
    a = split(engine, product.a, working, doubled=False)
    shared = product.is_rank_update and not working.is_complex
    _launch(
        engine, product, a, a if shared else split(engine, product.b.transposed, working, doubled=working.is_complex)
    )


def split(engine: TiledEngine, factor: Factor, working: DType, *, doubled: bool) -> Operand:
    device, view = engine.device, factor.view
    batch, rows, depth = view.shape if view.strides[0] else (1, *view.shape[1:])
    lines, line = _rounded_up(rows, LARGEST_TILE), _rounded_up(depth * working.parts, BOX)
    facts = device.zeros(dtypes.I32, (batch, lines, 2))
    planes = device.empty(dtypes.F16, (2 * batch, rows * (1 + doubled), line))
    source = split_source(device.target.dialect, working, view.port)
    groups, words = batch * -(-rows // BOX) * line // BOX, factor_words(factor)
    for second_pass in (False, True):
        rest = struct.pack("3q2i", line, planes.strides[0], lines, second_pass, doubled)
        device.launch(source, groups, [view.memory, planes.memory, facts.memory], words + rest)
    return Operand(planes, batch > 1, facts)


def _launch(engine: "HopperEngine", product: Product, a: Operand, b: Operand) -> None:
    device, out, c, parts = engine.device, product.out, product.c or product.out, product.working.parts
    (rows, columns, depth), batch = product.extents, out.shape[0]
    variant = choose_variant(product, a.view.dtype, a.facts is not None, device.processors)
    variant = variant._replace(a_along_depth=_is_loadable(a.view), b_along_depth=_is_loadable(b.view))
    side, lower_only, clusters = _side(product), product.upper != "product", device.processors // variant.cluster
    tiling = Tiling(rows, columns * parts, depth * parts, variant.rows, variant.columns, parts, side, lower_only)
    tiles = _tiles_on(device, tiling, clusters)
    a_map = _tensor_map(device, a.view if variant.a_along_depth else a.view.transposed)
    b_map = _tensor_map(device, b.view if variant.b_along_depth else b.view.transposed)
    lines = (a.facts.shape[1], b.facts.shape[1]) if a.facts and b.facts else (0, 0)
    words = _common_words(product)
    words += struct.pack("2q6i", *lines, a.batched, b.batched, tiles.shape[0], batch, side, _has_runs(out))
    views = a.facts or a.view, b.facts or b.view, c, out, tiles, engine.alarm.arm() if variant.split else out
    source = product_source(device.target.dialect, product.working, variant, c.port, out.dtype, product.saturate)
    groups = min(clusters, tiles.shape[0] * batch) * variant.cluster
    words = words.ljust(_rounded_up(len(words), 64), b"\0")
    launcher = device.launcher(source, groups, len(views), 2 * _MAP_BYTES + len(words))

    def start(a_memory: CudaBuffer, b_memory: CudaBuffer, *buffers: CudaBuffer) -> None:
        launcher(a_map(a_memory) + b_map(b_memory) + words, *buffers)

    tape.perform(start, *[view.memory for view in (a.view, b.view, *views)])
