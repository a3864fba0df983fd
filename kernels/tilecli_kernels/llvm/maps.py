"""The CPU's maps: along rows, several rows at once where they are short, and by tiles where inputs are transposed."""

import math
from collections.abc import Sequence
from functools import cache

from tilecli_kernels.geometry import Geometry
from tilecli_kernels.ir import Type
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.llvm.builder import Processor
from tilecli_kernels.llvm.frame import Frame, Launch, Row

Steps = tuple[int | None, ...]

_BYTE = Type("i8", 8)

# A tile's transposed inputs are turned round on the stack, a square block of registers at a time.
TILE = 256
BLOCK = 8
# Each run is a new cache miss that no hardware foresees; fetching this many runs ahead saved a third of the time.
RUNS_AHEAD = 16
MOST_STACK_BYTES = 1 << 18
# Rows shorter than this would spend most of their time on single elements, so a bundle of them is mapped as one.
SHORT_ROW = 32
BUNDLE = 128
# The fp8 codecs are long chains; with four times the lanes they overlap, which measured a quarter faster on Zen 3.
FP8_WIDTH = 64


def plan(kernel: Kernel, geometry: Geometry, across: tuple[int, ...], processor: Processor) -> Launch:
    rank = len(geometry.shape)
    steps = tuple(geometry.inner_step(port) for port in range(len(kernel.ports)))
    side = TILE
    while side * side * sum(kernel.ports[port].dtype.size for port in across) > MOST_STACK_BYTES:
        side //= 2
    loose = tuple(port for port in range(len(kernel.ports)) if not geometry.is_dense(port))
    if rank > 1 and geometry.shape[-1] < SHORT_ROW and not across and _can_bundle(kernel, loose):
        bundles = math.prod([*geometry.shape[:-2], -(-geometry.shape[-2] // BUNDLE)])
        return Launch.of(_by_bundles(kernel, rank, loose, processor), bundles, kernel, geometry)
    if not across:
        return Launch.of(_by_rows(kernel, rank, steps, processor), geometry.size, kernel, geometry)
    tiles = math.prod([*geometry.shape[:-2], *(-(-extent // side) for extent in geometry.shape[-2:])])
    return Launch.of(_by_tiles(kernel, rank, steps, across, side, processor), tiles, kernel, geometry)


def rows_at(frame: Frame, coordinates: Sequence[str], steps: Steps) -> list[Row]:
    return [
        Row(frame.address(port, coordinates), frame.strides[port][-1] if step is None else step)
        for port, step in enumerate(steps)
    ]


def _map_row(frame: Frame, rows: Sequence[Row], start: str | int, stop: str) -> None:
    """Whole vectors, then single elements."""
    kernel = frame.kernel
    split = frame.index("sub", stop, frame.index("and", frame.index("sub", stop, start), frame.width - 1))
    for width, first, last in ((frame.width, start, split), (1, split, stop)):
        known = frame.scalars(width)
        for port in range(len(kernel.inputs)):
            if rows[port].step == 0:
                known |= frame.read(port, rows[port], 0, width)
        with frame.loop(first, last, width) as column:
            for port in range(len(kernel.inputs)):
                if rows[port].step != 0:
                    known |= frame.read(port, rows[port], column, width)
            results = iter(frame.evaluate(kernel.roots, known, width))
            for port, result in enumerate(kernel.results, len(kernel.inputs)):
                frame.write(port, rows[port], column, width, [next(results) for _ in result])


@cache
def _by_rows(kernel: Kernel, rank: int, steps: Steps, processor: Processor) -> str:
    """Its units are elements."""
    frame = Frame(processor, kernel, rank)
    if set(steps) <= {0, 1} and rank == 1 and all(port.dtype.size == 1 for port in kernel.ports):
        frame.width = FP8_WIDTH
    elif all(port.role != "memory" for port in kernel.inputs):  # a generator is one long chain too
        frame.width *= 2
    length = frame.shape[-1]
    last = frame.index("udiv", frame.index("add", "%end", frame.index("sub", length, 1)), length)
    with frame.loop(frame.index("udiv", "%begin", length), last) as row:
        before = frame.index("mul", row, length)
        start = frame.index("smax", frame.index("sub", "%begin", before), 0)
        stop = frame.index("smin", frame.index("sub", "%end", before), length)
        _map_row(frame, rows_at(frame, frame.coordinates(row, frame.shape[:-1]), steps), start, stop)
    return frame.finish()


def _can_bundle(kernel: Kernel, loose: tuple[int, ...]) -> bool:
    staged = [kernel.ports[port] for port in loose]
    fits = BUNDLE * SHORT_ROW * sum(port.dtype.size for port in staged) <= MOST_STACK_BYTES
    return fits and all(port < len(kernel.inputs) for port in loose) and all(port.role == "memory" for port in staged)


def _stack(frame: Frame, port: int, count: int) -> str:
    space = frame.stack(_BYTE, count * frame.kernel.ports[port].dtype.size)
    return frame.emit(f"ptrtoint ptr {space} to i64")


@cache
def _by_bundles(kernel: Kernel, rank: int, loose: tuple[int, ...], processor: Processor) -> str:
    """Its units are bundles of rows. Inputs that are not dense are first spelt out on the stack."""
    frame = Frame(processor, kernel, rank)
    stack = {port: _stack(frame, port, BUNDLE * SHORT_ROW) for port in loose}
    # Where each was copied from, if a whole bundle was: one value for each column is the same for every bundle.
    copied = {port: frame.emit("alloca i64") for port in loose}
    for slot in copied.values():
        frame.do(f"store i64 0, ptr {slot}")
    *_, rows, length = frame.shape
    count = frame.index("udiv", frame.index("add", rows, BUNDLE - 1), BUNDLE)
    with frame.loop("%begin", "%end") as bundle:
        *batch, down = frame.coordinates(bundle, [*frame.shape[:-2], count])
        top = frame.index("mul", down, BUNDLE)
        height = frame.index("smin", frame.index("sub", rows, top), BUNDLE)
        starts = [frame.address(port, [*batch, top]) for port in range(len(kernel.ports))]
        for port in loose:
            element, (*_, row_step, column_step) = f"i{8 * kernel.ports[port].dtype.size}", frame.strides[port]
            with frame.when(frame.index("icmp ne", frame.emit(f"load i64, ptr {copied[port]}"), starts[port])):
                with frame.loop(0, length) as column, frame.loop(0, height) as row:
                    source = frame.advance(port, frame.advance(port, starts[port], column, column_step), row, row_step)
                    target = frame.advance(port, frame.advance(port, stack[port], column, 1), row, length)
                    loaded = frame.emit(f"load {element}, ptr {frame.pointer(source)}, align 1")
                    frame.do(f"store {element} {loaded}, ptr {frame.pointer(target)}, align 1")
                whole = frame.emit(f"select i1 {frame.index('icmp eq', height, BUNDLE)}, i64 {starts[port]}, i64 0")
                frame.do(f"store i64 {whole}, ptr {copied[port]}")
            starts[port] = stack[port]
        _map_row(frame, [Row(start, 1) for start in starts], 0, frame.index("mul", height, length))
    return frame.finish()


@cache
def _by_tiles(kernel: Kernel, rank: int, steps: Steps, across: tuple[int, ...], side: int, processor: Processor) -> str:
    """Its units are tiles."""
    frame = Frame(processor, kernel, rank)
    stack = {port: _stack(frame, port, side * side) for port in across}
    counts = [frame.index("udiv", frame.index("add", extent, side - 1), side) for extent in frame.shape[-2:]]
    with frame.loop("%begin", "%end") as tile:
        *batch, down, along = frame.coordinates(tile, [*frame.shape[:-2], *counts])
        top, left = frame.index("mul", down, side), frame.index("mul", along, side)
        height = frame.index("smin", frame.index("sub", frame.shape[-2], top), side)
        length = frame.index("smin", frame.index("sub", frame.shape[-1], left), side)
        for port in across:
            source = Row(frame.address(port, [*batch, top, left]), frame.strides[port][-1])
            _transpose(frame, port, source, Row(stack[port], side), height, length)
        with frame.loop(0, height) as row:
            rows = rows_at(frame, [*batch, frame.index("add", top, row), left], steps)
            for port in across:
                rows[port] = Row(frame.advance(port, stack[port], row, side), 1)
            _map_row(frame, rows, 0, length)
    return frame.finish()


def _transpose(frame: Frame, port: int, source: Row, target: Row, height: str, length: str) -> None:
    """Copies `length` runs of `height` elements, a step apart, to `height` runs of `length`."""
    element = f"i{8 * frame.kernel.ports[port].dtype.size}"

    def pointer(runs: Row, run: str, skipped: int, index: str) -> str:
        start = frame.advance(port, runs.start, frame.index("add", run, skipped), runs.step)
        return frame.pointer(frame.advance(port, start, index, 1))

    def copy(rows: tuple[str | int, str], columns: tuple[str | int, str], block: int) -> None:
        vector = f"<{block} x {element}>"
        with frame.loop(*columns, block) as column, frame.loop(*rows, block) as row:
            runs = [frame.emit(f"load {vector}, ptr {pointer(source, column, n, row)}, align 1") for n in range(block)]
            for n in range(RUNS_AHEAD, RUNS_AHEAD + block) if block > 1 else ():
                frame.prefetch(pointer(source, column, n, row))
            half = block // 2
            for _ in range(half.bit_length()):  # log2(block) perfect shuffles transpose a block
                pairs = zip(runs[:half], runs[half:], strict=True)
                runs = [
                    frame.interleave(vector, a, b, lanes, block)
                    for a, b in pairs
                    for lanes in (range(half), range(half, block))
                ]
            for n, run in enumerate(runs):
                frame.do(f"store {vector} {run}, ptr {pointer(target, row, n, column)}, align 1")

    block = min(BLOCK, 32 // frame.kernel.ports[port].dtype.size)
    whole_rows, whole_columns = frame.index("and", height, -block), frame.index("and", length, -block)
    copy((0, whole_rows), (0, whole_columns), block)
    copy((whole_rows, height), (0, whole_columns), 1)
    copy((0, height), (whole_columns, length), 1)
