"""The CPU's maps: along rows, or several rows at once where they are short."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache

from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, input_element
from tilecli_kernels.llvm import fp8
from tilecli_kernels.llvm.builder import BYTE, CACHE_LINE, Processor
from tilecli_kernels.llvm.flags import Flags
from tilecli_kernels.llvm.frame import Frame, Launch, Row

Steps = tuple[int | None, ...]

MOST_STACK_BYTES = 1 << 18
# Rows shorter than this would spend most of their time on single elements, so a bundle of them is mapped as one.
SHORT_ROW = 32
# The most elements in a bundle, and in one of its items: a row, or a small matrix.
BUNDLE, ITEM = 4096, 256
# This many items are copied side by side, which spreads the cost of their short loops. Items of more than two cache
# lines go in pairs, which spreads their prefetches evenly over the work.
SIDE_BY_SIDE = 8
# Copying items hops about, so the processor does not foresee them. The loop prefetches this far ahead.
BYTES_AHEAD = 8192
# Neither an address nor a position has this value.
_NOWHERE = -(1 << 63)
# A whole AVX2 register of fp8.
FP8_WIDTH = 32
# Elements of fp8 pass through the stack this many at a time, while all the strips fit in the nearest cache.
STRIP, MOST_STRIP_BYTES = 1024, 1 << 15


def plan(kernel: Kernel, geometry: Geometry, processor: Processor) -> Launch:
    shape, rank = geometry.shape, len(geometry.shape)
    loose = tuple(n for n, port in enumerate(kernel.ports) if port.role != "alarm" and not geometry.is_dense(n))
    if rank > 1 and shape[-1] < SHORT_ROW and _can_bundle(kernel, loose):
        axis = next(axis for axis in range(rank) if math.prod(shape[axis + 1 :]) <= ITEM)
        bundles = math.prod(shape[:axis]) * -(-shape[axis] // (BUNDLE // math.prod(shape[axis + 1 :]) & -SIDE_BY_SIDE))
        item_bytes = math.prod(shape[axis + 1 :]) * max((kernel.ports[n].dtype.size for n in loose), default=0)
        group = SIDE_BY_SIDE if item_bytes <= 2 * CACHE_LINE else 2
        return Launch.of(_by_bundles(kernel, rank, axis, loose, group, processor), bundles, kernel, geometry)
    steps = tuple(geometry.inner_step(port) for port in range(len(kernel.ports)))
    return Launch.of(_by_rows(kernel, rank, steps, processor), geometry.size, kernel, geometry)


def rows_at(frame: Frame, coordinates: Sequence[str], steps: Steps) -> list[Row]:
    return [
        Row(frame.address(port, coordinates), frame.strides[port][-1] if step is None else step)
        for port, step in enumerate(steps)
    ]


def map_row(frame: Frame, rows: Sequence[Row], start: str | int, stop: str) -> None:
    """Maps part of a row: whole vectors first, then single elements."""
    split = frame.index("sub", stop, frame.index("and", frame.index("sub", stop, start), frame.width - 1))
    fp8_ports = [n for n, port in enumerate(frame.kernel.ports) if port.dtype in fp8.TYPES and rows[n].step == 1]
    if frame.processor.converts_f16 and 0 < len(fp8_ports) * 2 * STRIP <= MOST_STRIP_BYTES:
        with frame.loop(start, split, STRIP) as first:
            _map_strip(frame, rows, fp8_ports, first, frame.index("smin", frame.index("sub", split, first), STRIP))
    else:
        _map_span(frame, rows, start, split, frame.width, {})
    _map_span(frame, rows, split, stop, 1, {})


def _map_strip(frame: Frame, whole: Sequence[Row], fp8_ports: Sequence[int], first: str, length: str) -> None:
    kernel, width = frame.kernel, frame.width
    rows = [row._replace(start=frame.along(port, row, first)) for port, row in enumerate(whole)]
    strips = {port: frame.stack(ir.I16, STRIP) for port in fp8_ports}
    with frame.loop(0, length, width) as column:
        for port in (port for port in fp8_ports if port < len(kernel.inputs)):
            stored = frame.load(frame.pointer(rows[port].start), column, BYTE, width)
            frame.store(strips[port], column, ir.I16, width, _apply(frame, fp8.widened, port, stored, BYTE))
    _map_span(frame, rows, 0, length, width, strips)
    with frame.loop(0, length, width) as column:
        for port in (port for port in fp8_ports if port >= len(kernel.inputs)):
            stored = _apply(frame, fp8.narrowed, port, frame.load(strips[port], column, ir.I16, width), ir.I16)
            frame.store(frame.pointer(rows[port].start), column, BYTE, width, stored)


def _apply(frame: Frame, part: Callable[[Value, DType], Value], port: int, vector: str, type: ir.Type) -> str:
    given = ir.node("parameter", type, (), 0)
    return frame.evaluate([part(given, frame.kernel.ports[port].dtype)], {given: vector}, frame.width)[0]


def _map_span(
    frame: Frame, rows: Sequence[Row], start: str | int, stop: str, width: int, strips: Mapping[int, str]
) -> None:
    """Maps vectors of one width. The ports in `strips` are read or written there, as f16."""
    kernel, known = frame.kernel, frame.scalars(width)
    for port in range(len(kernel.inputs)):
        if rows[port].step == 0:
            known |= frame.read(port, rows[port], 0, width)
    flags = Flags(frame, rows, width)
    with frame.carrying_loop(start, stop, width, flags.types, flags.initial) as (column, peaks):
        for port, given in enumerate(kernel.inputs):
            if port in strips:
                half, (element,) = frame.load(strips[port], column, ir.I16, width), parts(input_element(port, given))
                known[element] = _apply(frame, fp8.decoded, port, half, ir.I16)
            elif rows[port].step != 0:
                known |= frame.read(port, rows[port], column, width)
        outputs = enumerate(kernel.results, len(kernel.inputs))
        written = {port: result for port, result in outputs if kernel.ports[port].role != "alarm"}
        roots = [*(part for result in written.values() for part in result), *flags.measures]
        results = iter(frame.evaluate(roots, known, width))
        for port, result in written.items():
            values = [next(results) for _ in result]
            if port in strips:
                frame.store(strips[port], column, ir.I16, width, _apply(frame, fp8.encoded, port, values[0], ir.F32))
            else:
                frame.write(port, rows[port], column, width, values)
        peaks[:] = flags.raised(peaks, list(results))
    flags.store(peaks)


@cache
def _by_rows(kernel: Kernel, rank: int, steps: Steps, processor: Processor) -> str:
    """Returns a kernel whose units of work are elements."""
    frame = Frame(processor, kernel, rank)
    if set(steps) <= {0, 1} and rank == 1 and all(port.dtype.size == 1 for port in kernel.ports):
        frame.width = FP8_WIDTH
    elif all(port.role != "memory" for port in kernel.inputs):  # a generator is one long chain too
        frame.width *= 2
    length = frame.shape[-1]
    last = frame.pieces("%end", length)
    with frame.loop(frame.index("udiv", "%begin", length), last) as row:
        before = frame.index("mul", row, length)
        start = frame.index("smax", frame.index("sub", "%begin", before), 0)
        stop = frame.index("smin", frame.index("sub", "%end", before), length)
        map_row(frame, rows_at(frame, frame.coordinates(row, frame.shape[:-1]), steps), start, stop)
    return frame.finish()


def _can_bundle(kernel: Kernel, loose: tuple[int, ...]) -> bool:
    staged = [kernel.ports[port] for port in loose]
    fits = BUNDLE * sum(port.dtype.size for port in staged) <= MOST_STACK_BYTES
    storable = all(port.role == "memory" or port.dtype in (dtypes.I32, dtypes.I64) for port in staged)
    return fits and storable and all(port < len(kernel.inputs) for port in loose)


def stack_for(frame: Frame, port: int, count: int) -> str:
    """Returns the address of stack space for that many of a port's elements."""
    space = frame.stack(BYTE, count * frame.kernel.ports[port].dtype.size)
    return frame.emit(f"ptrtoint ptr {space} to i64")


@cache
def _by_bundles(kernel: Kernel, rank: int, axis: int, loose: tuple[int, ...], group: int, processor: Processor) -> str:
    """Returns a kernel whose units are bundles of items along `axis`. It copies strided inputs to the stack first."""
    frame = Frame(processor, kernel, rank)
    stack = {port: stack_for(frame, port, BUNDLE) for port in loose}
    # Where each was copied from, if a whole bundle was: one value for each column is the same for every bundle.
    copied = {port: frame.variable(_NOWHERE) for port in loose}
    length = frame.product(frame.shape[axis + 1 :])
    stored = [n for n in range(len(kernel.inputs), len(kernel.ports)) if kernel.ports[n].role == "memory"]
    most = frame.index("and", frame.index("udiv", BUNDLE, length), -SIDE_BY_SIDE)
    count = frame.pieces(frame.shape[axis], most)
    with frame.loop("%begin", "%end") as bundle:
        *batch, down = frame.coordinates(bundle, [*frame.shape[:axis], count])
        top = frame.index("mul", down, most)
        height = frame.index("smin", frame.index("sub", frame.shape[axis], top), most)
        starts = [frame.address(port, [*batch, top]) for port in range(len(kernel.ports))]
        for port in loose:
            with frame.when(frame.index("icmp ne", frame.emit(f"load i64, ptr {copied[port]}"), starts[port])):
                source = Row(starts[port], frame.strides[port][axis])
                target = Row(stack[port], length, kernel.ports[port].role == "position")
                split = frame.index("and", height, -group)
                for at_once, first, last in ((group, "0", split), (1, split, height)):
                    with frame.loop(first, last, at_once) as item:
                        _copy_items(frame, port, axis, source, target, item, at_once)
                        if kernel.ports[port].role == "memory":
                            ahead = frame.index("add", frame.along(port, source, item), BYTES_AHEAD)
                            _prefetch(frame, port, ahead, at_once, length)
                            for output in stored:
                                place = frame.along(output, Row(starts[output], length), item)
                                _prefetch(frame, output, place, at_once, length)
                is_whole = frame.index("icmp eq", height, most)
                whole = frame.emit(f"select i1 {is_whole}, i64 {starts[port]}, i64 {_NOWHERE}")
                frame.do(f"store i64 {whole}, ptr {copied[port]}")
            starts[port] = stack[port]
        rows = [
            Row(starts[n], int(port.role != "alarm"), n in loose and port.role == "position")
            for n, port in enumerate(kernel.ports)
        ]
        map_row(frame, rows, 0, frame.index("mul", height, length))
    return frame.finish()


def _prefetch(frame: Frame, port: int, start: str, count: int, length: str) -> None:
    """Asks for so many items, supposing that they lie end to end."""
    with frame.loop(start, frame.advance(port, start, count, length), CACHE_LINE) as address:
        frame.prefetch(frame.pointer(address))


def _copy_items(frame: Frame, port: int, axis: int, source: Row, target: Row, first: str, count: int) -> None:
    size = frame.kernel.ports[port].dtype.size
    here, there = (frame.along(port, items, first) for items in (source, target))
    with ExitStack() as loops:
        for inner in range(axis + 1, len(frame.shape)):
            dense_step = frame.product(frame.shape[inner + 1 :])
            index = loops.enter_context(frame.loop(0, frame.shape[inner]))
            here = frame.advance(port, here, index, frame.strides[port][inner])
            there = frame.along(port, target._replace(start=there, step=dense_step), index)
        for n in range(count):
            origin = frame.advance(port, here, n, source.step)
            place = frame.along(port, target._replace(start=there), n)
            if target.is_staged:
                value = origin if size == 8 else frame.emit(f"trunc i64 {origin} to i32")
            else:
                value = frame.emit(f"load i{8 * size}, ptr {frame.pointer(origin)}, align 1")
            frame.do(f"store i{8 * size} {value}, ptr {frame.pointer(place)}, align 1")
