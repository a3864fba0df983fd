"""Launches the kernels that TMA feeds: their tile shapes, their tensor maps, and their lists of tiles."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from tilecli import host
from tilecli.backend import tape
from tilecli.errors import DeviceError
from tilecli.matrix.problems import Product
from tilecli.views import View
from tilecli_cuda import libraries
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_cuda.matrix.layouts import has_aligned_rows, side_of
from tilecli_cuda.matrix.schedule import Tiling, schedule
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.hopper.tma_pipeline import BLOCK_ROWS, BOX, LARGEST_TILE, Pipeline

_UINT16, _SWIZZLE_128B, _L2_256B = 1, 3, 3
_MAP_BYTES = 128
# Up to this many triangles are evened out together. Otherwise the clusters drift apart, and share less in the cache.
_MOST_LISTED = 64


class Operand(NamedTuple):
    """A factor as (planes, lines, K) of 16-bit elements, which TMA can load as they lie or transposed.

    A line is a row of a or a column of b. It is `batched` if each matrix of the batch has its own planes.
    """

    view: View
    batched: bool


def is_loadable(view: View) -> bool:
    """Tells whether TMA can read the view's rows."""
    return has_aligned_rows(view) and view.strides[0] >= 0 and view.strides[1] >= view.shape[2] and not view.swapped


def choose(device: CudaDevice, product: Product, factors: DType, slices: int) -> Pipeline:
    """Returns the pipeline with the widest tile that still gives most multiprocessors work."""
    batch, rows, columns = product.out.shape
    columns *= product.working.parts
    row_blocks = batch * -(-rows // BLOCK_ROWS) // (1 if product.upper == "product" else 2)
    width = widest = 256 if slices == 1 else 128
    while width > BOX and (columns <= width // 2 or row_blocks * -(-columns // width) < device.processors * 3 // 4):
        width //= 2
    if width == 256 and product.a.form == "general":
        # A last wave of wide tiles may leave most multiprocessors idle. Half as wide, a tile takes 0.56 of the time.
        wide, narrow = (-(-_tiles_of_width(product, side) // device.processors) for side in (256, 128))
        width = 128 if 0.56 * narrow < 0.8 * wide else 256
    clustered = width == widest and rows >= 4 * LARGEST_TILE and device.target.dialect.clusters
    return Pipeline(factors.name, slices, width, 1 + clustered)


def _tiles_of_width(product: Product, width: int) -> int:
    """Counts a real product's tiles, one to a thread block. In a triangle, the diagonal has whole squares."""
    batch, rows, columns = product.out.shape
    across = -(-columns // width)
    count = -(-rows // width) * across if product.upper == "product" else across * (across + 1) // 2
    return batch * count * width // BLOCK_ROWS


def tiling_of(product: Product, pipeline: Pipeline) -> Tiling:
    (rows, columns, k), parts, tile = product.extents, product.working.parts, (pipeline.rows, pipeline.columns)
    return Tiling(rows, columns * parts, k * parts, *tile, parts, side_of(product.a), product.upper != "product")


@lru_cache(maxsize=256)
def encode_tensor_map(
    device: CudaDevice, address: int, extents: tuple[int, int, int], strides: tuple[int, int]
) -> bytes:
    """Returns TMA's description of 16-bit elements. Extents start from the innermost, and strides are in bytes."""
    room = ctypes.create_string_buffer(_MAP_BYTES + 64)
    start = -ctypes.addressof(room) % 64
    with device.selected:
        status = libraries.driver().cuTensorMapEncodeTiled(
            *(ctypes.byref(room, start), _UINT16, 3, ctypes.c_void_p(address)),
            *((ctypes.c_uint64 * 3)(*extents), (ctypes.c_uint64 * 2)(*strides)),
            *((ctypes.c_uint32 * 3)(BOX, BOX, 1), (ctypes.c_uint32 * 3)(1, 1, 1), 0, _SWIZZLE_128B, _L2_256B, 0),
        )
    if status:
        raise DeviceError(f"cuTensorMapEncodeTiled failed with status {status}", "use --backend cpu")
    return room.raw[start : start + _MAP_BYTES]


def _tensor_map(device: CudaDevice, view: View) -> Callable[[CudaBuffer], bytes]:
    """Returns a function that describes this view's layout in whichever buffer a replay brings."""
    (planes, rows, columns), (between, down, _), start = view.shape, view.strides, 2 * view.offset
    extents, strides = (columns, rows, planes if between else 1), (2 * down, 2 * (between or down))
    return lambda memory: encode_tensor_map(device, memory.address + start, extents, strides)


@lru_cache(maxsize=64)
def _tiles_on(device: CudaDevice, tiling: Tiling, clusters: int, batch: int) -> View:
    table = host.from_numpy(schedule(tiling, clusters, batch))
    tiles = device.empty(dtypes.I32, table.shape)
    device.upload(table.memory, tiles.memory, 0, table.nbytes)
    return tiles


def _padded(arguments: bytes) -> bytes:
    """Pads kernel arguments to the alignment of a struct that holds a tensor map."""
    return arguments.ljust(rounded_up(len(arguments), 64), b"\0")


def launching(
    device: CudaDevice,
    source: Source,
    tiling: Tiling,
    batch: int,
    factors: Sequence[Operand],
    views: Sequence[View],
    arguments: bytes,
) -> Callable[[], None]:
    """Returns a launch to call. The kernel takes the views' buffers and the tiles, then a `Feed` and `arguments`."""
    cluster = tiling.tile_rows // BLOCK_ROWS
    feed_bytes = 2 * _MAP_BYTES + 64
    arguments = _padded(arguments)
    signature = len(views) + 1, feed_bytes + len(arguments)
    clusters = device.resident_clusters(source, *signature) if cluster > 1 else device.processors
    listed = batch if tiling.side and batch <= _MOST_LISTED else 1
    tiles, repeats = _tiles_on(device, tiling, clusters, listed), batch // listed
    a_map, b_map = (_tensor_map(device, view if is_loadable(view) else view.transposed) for view, _ in factors)
    feed = struct.pack("4i", *(factor.batched for factor in factors), tiles.shape[0], repeats)
    arguments = _padded(feed) + arguments
    launcher = device.launcher(source, min(clusters, tiles.shape[0] * repeats) * cluster, *signature)

    def start(a_memory: CudaBuffer, b_memory: CudaBuffer, *buffers: CudaBuffer) -> None:
        launcher(a_map(a_memory) + b_map(b_memory) + arguments, *buffers)

    buffers = [view.memory for view in (*(factor.view for factor in factors), *views, tiles)]
    return partial(tape.perform, start, *buffers)
