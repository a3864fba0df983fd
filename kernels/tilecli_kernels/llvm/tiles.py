"""The CPU's maps where inputs lie across the output: each tile of those is first transposed on the stack."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from tilecli_kernels.geometry import Geometry, floor_power_of_two
from tilecli_kernels.ir import I64
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm.builder import Processor
from tilecli_kernels.llvm.frame import Frame, Launch, Row
from tilecli_kernels.llvm.maps import ITEM, Steps, map_row, rows_at, stack_for

SIDE, TILE_BYTES = 256, 1 << 16
# Every processor interleaves vectors of this many bytes in one instruction.
VECTOR_BYTES = 16
# More columns at once take longer to compile, and can outnumber the ways of a cache.
WIDEST_BLOCK = 8
# Each column is a new cache miss that no hardware foresees; fetching this many ahead saved a third of the time.
COLUMNS_AHEAD = 16
# Fewer long rows than this are gathered faster one by one.
LEAST_HEIGHT = 4
# Rows on the stack are a little longer than a tile's, or they would share a few sets of the cache.
PADDING = 16


class Tiling(NamedTuple):
    """The last axes are a tile's columns, those before them its rows, and the others a batch."""

    row_axes: int
    column_axes: int
    # The inputs whose elements are adjacent from row to row. The other ports take even steps along a row.
    across: tuple[int, ...]
    steps: Steps
    side: int
    # The most rows and columns that are transposed in registers.
    block: tuple[int, int]
    # Whether a tile has whole rows, and the other ports run on from each to the next.
    is_flat: bool


class _Growth(NamedTuple):
    """A batch axis that could join a tile's rows or columns. The shorter side sorts first."""

    side_extent: int
    joins_rows: bool
    axis: int


def plan(kernel: Kernel, geometry: Geometry, processor: Processor) -> Launch | None:
    # A short last axis that joins no other, such as that of channels with a scale each, goes outside the tiles.
    for last in reversed(range(len(geometry.shape))):
        if found := _tiling(kernel, geometry, last):
            tiling, geometry, tiles = found
            return Launch.of(_by_tiles(kernel, len(geometry.shape), tiling, processor), tiles, kernel, geometry)
        if geometry.shape[last] >= VECTOR_BYTES:
            break
    return None


def _tiling(kernel: Kernel, geometry: Geometry, last: int) -> tuple[Tiling, Geometry, int] | None:
    """Short axes join the rows or the columns, so that a tile is large whatever the shape."""
    shape, strides = geometry

    def extent(axes: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    def continues(axis: int, axes: Sequence[int], ports: Sequence[int]) -> bool:
        return all(strides[port][axis] == strides[port][axes[-1]] * extent(axes) for port in ports)

    strided = [n for n, port in enumerate(kernel.inputs) if port.role == "memory" and strides[n][last] not in (0, 1)]
    first = next((axis for port in strided for axis in range(last) if strides[port][axis] == 1), None)
    if first is None:
        return None
    across = tuple(port for port in strided if strides[port][first] == 1)
    others = [port for port in range(len(strides)) if port not in across]
    rows, columns = [first], [last]
    batch = [axis for axis in range(len(shape)) if axis not in (first, last)]

    def growths() -> list[_Growth]:
        return [
            _Growth(extent(axes), axes is rows, axis)
            for axes, ports in ((rows, across), (columns, others))
            for axis in batch
            if extent(axes) < SIDE and continues(axis, axes, ports)
        ]

    while growth := min(growths(), default=None):
        (rows if growth.joins_rows else columns).insert(0, growth.axis)
        batch.remove(growth.axis)
    height, length, side = extent(rows), extent(columns), SIDE
    while side * side * sum(kernel.ports[port].dtype.size for port in across) > TILE_BYTES:
        side //= 2
    is_flat = length < side and len(rows) == 1 and continues(first, columns, others)
    if height * length <= ITEM or (length < VECTOR_BYTES and not is_flat) or side < VECTOR_BYTES:
        return None
    if height < LEAST_HEIGHT and len(columns) == 1 and length > ITEM:
        return None
    block = min(floor_power_of_two(height), VECTOR_BYTES), min(floor_power_of_two(2 * length - 1), WIDEST_BLOCK)
    steps = tuple(geometry.inner_step(port, last) for port in range(len(strides)))
    tiling = Tiling(len(rows), len(columns), across, steps, side, block, is_flat)
    return (
        tiling,
        geometry.reordered([*batch, *rows, *columns]),
        extent(batch) * -(-height // side) * -(-length // side),
    )


@cache
def _by_tiles(kernel: Kernel, rank: int, tiling: Tiling, processor: Processor) -> str:
    """Returns a kernel whose units of work are tiles."""
    frame, side = Frame(processor, kernel, rank), tiling.side
    split = rank - tiling.column_axes
    outer = split - tiling.row_axes
    all_rows, all_columns = frame.product(frame.shape[outer:split]), frame.product(frame.shape[split:])
    pitch = all_columns if tiling.is_flat else side + PADDING
    spare = tiling.block[0]  # rows above a tile, for a block that reaches back
    stack = {
        port: Row(
            frame.advance(port, stack_for(frame, port, (spare + side) * (side + PADDING)), spare, side + PADDING), pitch
        )
        for port in tiling.across
    }
    listed = side + COLUMNS_AHEAD
    tables = {port: frame.stack(I64, listed) for port in tiling.across}
    listed_for = frame.variable(-1)
    counts = [frame.pieces(all_rows, side), frame.pieces(all_columns, side)]
    with frame.loop("%begin", "%end") as tile:
        *batch, down, along = frame.coordinates(tile, [*frame.shape[:outer], *counts])
        top, left = frame.index("mul", down, side), frame.index("mul", along, side)
        height = frame.index("smin", frame.index("sub", all_rows, top), side)
        ahead = frame.index("smin", frame.index("sub", all_columns, left), listed)
        length = frame.index("smin", ahead, side)
        # With one axis of columns, every whole tile has the same table, counted from its own first column.
        key, origin, shift = (ahead, "0", left) if tiling.column_axes == 1 else (left, left, "0")
        with frame.when(frame.index("icmp ne", frame.emit(f"load i64, ptr {listed_for}"), key)):
            frame.do(f"store i64 {key}, ptr {listed_for}")
            _list_columns(frame, tables, split, origin, ahead, listed)
        for port, table in tables.items():
            start = frame.advance(port, frame.address(port, batch), top, 1)
            start = frame.advance(port, start, shift, frame.strides[port][-1])
            _transpose(frame, port, start, table, stack[port], height, length, tiling)
        with frame.loop(0, 1 if tiling.is_flat else height) as row:
            coordinates = frame.coordinates(frame.index("add", top, row), frame.shape[outer:split])
            rows = rows_at(frame, [*batch, *coordinates, *["0"] * (tiling.column_axes - 1), left], tiling.steps)
            for port in tiling.across:
                rows[port] = Row(frame.advance(port, stack[port].start, row, pitch), 1)
            map_row(frame, rows, 0, frame.index("mul", height, length) if tiling.is_flat else length)
    return frame.finish()


def _list_columns(frame: Frame, tables: Mapping[int, str], split: int, first: str, count: str, listed: int) -> None:
    """Stores each port's offsets, in bytes, of `count` columns. The entries after those repeat the last."""
    with frame.loop(0, listed) as column:
        clamped = frame.index("add", first, frame.index("smin", column, frame.index("sub", count, 1)))
        coordinates = frame.coordinates(clamped, frame.shape[split:])
        for port, table in tables.items():
            offset = "0"
            for coordinate, stride in zip(coordinates, frame.strides[port][split:], strict=True):
                offset = frame.advance(port, offset, coordinate, stride)
            frame.do(f"store i64 {offset}, ptr {frame.emit(f'getelementptr i64, ptr {table}, i64 {column}')}")


def _transpose(
    frame: Frame, port: int, start: str, table: str, target: Row, height: str, length: str, tiling: Tiling
) -> None:
    """Copies `length` columns of `height` adjacent elements to rows, in whole blocks.

    The last block of a column overlaps the one before. The last of a row spills past its end, which in a flat tile
    is the start of the next, so there the blocks go from right to left.
    """

    def column_start(column: str, skipped: int) -> str:
        entry = frame.emit(f"getelementptr i64, ptr {table}, i64 {frame.index('add', column, skipped)}")
        return frame.index("add", start, frame.emit(f"load i64, ptr {entry}"))

    size = frame.kernel.ports[port].dtype.size
    element = f"i{8 * size}"
    tall, wide = (min(extent, VECTOR_BYTES // size) for extent in tiling.block)
    last_row = frame.index("sub", height, tall)
    with frame.loop(0, length, wide) as column:
        if tiling.is_flat:
            column = frame.index("sub", frame.index("and", frame.index("sub", length, 1), -wide), column)
        sources = [column_start(column, n) for n in range(wide)]
        coming = [] if tiling.is_flat else [column_start(column, COLUMNS_AHEAD + n) for n in range(wide)]
        with frame.loop(0, height, tall) as row:
            row = frame.index("smin", row, last_row)
            for address in coming:
                frame.prefetch(frame.pointer(frame.advance(port, address, row, 1)))
            pointers = (frame.pointer(frame.advance(port, address, row, 1)) for address in sources)
            runs = [frame.emit(f"load <{tall} x {element}>, ptr {pointer}, align 1") for pointer in pointers]
            corner = frame.advance(port, frame.advance(port, target.start, column, 1), row, target.step)
            for n, run in enumerate(_transposed(frame, runs, element, tall, VECTOR_BYTES // size)):
                pointer = frame.pointer(frame.advance(port, corner, n, target.step))
                frame.do(f"store <{wide} x {element}> {run}, ptr {pointer}, align 1")


def _transposed(frame: Frame, runs: list[str], element: str, length: int, lanes: int) -> list[str]:
    """Transposes runs of `length` by perfect shuffles: each interleaves the first half of them with the second."""
    count = len(runs)
    for _ in range(count.bit_length() - 1):
        half, whole = len(runs) // 2, 2 * length <= lanes
        parts = [range(length)] if whole else [range(length // 2), range(length // 2, length)]
        pairs = zip(runs[:half], runs[half:], strict=True)
        runs = [frame.interleave(f"<{length} x {element}>", a, b, part, length) for a, b in pairs for part in parts]
        length *= 1 + whole
    vector, rows = f"<{length} x {element}>", range(0, length, count)
    return [frame.shuffle(vector, run, "poison", range(row, row + count)) for run in runs for row in rows]
