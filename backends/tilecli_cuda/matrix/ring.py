"""Launches the kernels that the copy engine feeds: their tensor maps, and their lists of tiles."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from tilecli import host
from tilecli.backend import tape
from tilecli.errors import DeviceError
from tilecli.views import View
from tilecli_cuda.device import CudaBuffer, CudaDevice
from tilecli_cuda.matrix.layouts import has_aligned_rows
from tilecli_cuda.matrix.schedule import Tiling, schedule
from tilecli_kernels import dtypes
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.matrix.ring import BOX, GROUP_ROWS

_UINT16, _SWIZZLE_128B, _L2_256B = 1, 3, 3
_MAP_BYTES = 128
# Up to this many triangles are evened out together. Otherwise the clusters drift apart, and share less in the cache.
_MOST_LISTED = 64


class Operand(NamedTuple):
    """(planes, lines, depth) of 16-bit elements, loadable as they lie or transposed.

    A line is a row of a or a column of b. It is `batched` if each matrix of the batch has its own planes.
    """

    view: View
    batched: bool


def is_loadable(view: View) -> bool:
    """Whether the copy engine can read its rows."""
    return has_aligned_rows(view) and view.strides[0] >= 0 and view.strides[1] >= view.shape[2] and not view.swapped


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
def _tiles_on(device: CudaDevice, tiling: Tiling, clusters: int, batch: int) -> View:
    table = host.from_numpy(schedule(tiling, clusters, batch))
    tiles = device.empty(dtypes.I32, table.shape)
    device.upload(table.memory, tiles.memory, 0, table.nbytes)
    return tiles


def _padded(words: bytes) -> bytes:
    """To the alignment of a struct that holds a tensor map."""
    return words.ljust(rounded_up(len(words), 64), b"\0")


def launching(
    device: CudaDevice,
    source: Source,
    tiling: Tiling,
    batch: int,
    factors: Sequence[Operand],
    views: Sequence[View],
    words: bytes,
) -> Callable[[], None]:
    """Ready to start. The kernel takes the views' buffers and the tiles, then ring.cu's `Feed` and the words."""
    cluster = tiling.tile_rows // GROUP_ROWS
    listed = batch if tiling.side and batch <= _MOST_LISTED else 1
    tiles, repeats = _tiles_on(device, tiling, device.processors // cluster, listed), batch // listed
    a_map, b_map = (_tensor_map(device, view if is_loadable(view) else view.transposed) for view, _ in factors)
    feed = struct.pack("4i", *(factor.batched for factor in factors), tiles.shape[0], repeats)
    words = _padded(feed) + _padded(words)
    groups = min(device.processors // cluster, tiles.shape[0] * repeats) * cluster
    launcher = device.launcher(source, groups, len(views) + 1, 2 * _MAP_BYTES + len(words))

    def start(a_memory: CudaBuffer, b_memory: CudaBuffer, *buffers: CudaBuffer) -> None:
        launcher(a_map(a_memory) + b_map(b_memory) + words, *buffers)

    buffers = [view.memory for view in (*(factor.view for factor in factors), *views, tiles)]
    return partial(tape.perform, start, *buffers)
