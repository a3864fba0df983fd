"""The map with transposed inputs. They pass through shared memory, so that reads and writes are both coalesced."""

import math
from functools import cache
from typing import NamedTuple

from tilecli_kernels import codecs
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.frame import Frame, Launch, Target, is_aligned, vector_lanes
from tilecli_kernels.gpu.unit import Source, block, unrolled, value_type
from tilecli_kernels.kernel import Kernel

THREADS = 256
# Larger tiles leave too few groups on a multiprocessor to hide the barrier.
MOST_SHARED_BYTES = 26 << 10
# Writing part of a sector makes the memory read it first.
SECTOR_BYTES = 32


class Variant(NamedTuple):
    rank: int
    narrow_index: bool
    threads: int
    side: int
    # Where the output's rows start anywhere, each row of a tile moves left, by less than this, to a sector's start.
    skew: int
    across: tuple[int, ...]
    across_lanes: int
    # The ports that move along the rows in whole vectors of `lanes`.
    vectored: tuple[int, ...]
    lanes: int
    steps: tuple[int | None, ...]


def plan(
    kernel: Kernel, geometry: Geometry, across: tuple[int, ...], misalignments: tuple[int, ...], target: Target
) -> Launch | None:
    """None if no tile fits in shared memory."""
    ports = kernel.ports
    steps = tuple(geometry.inner_step(n) for n in range(len(ports)))
    along = [n for n, port in enumerate(ports) if port.role == "memory" and steps[n] == 1]
    stored = [n for n in range(len(kernel.inputs), len(ports)) if ports[n].role == "memory"]

    def aligned(port: int, lanes: int) -> bool:
        strides = list(geometry.strides[port])
        del strides[-2 if port in across else -1]
        return is_aligned(ports[port].dtype.size, lanes, misalignments[port], strides)

    across_lanes, lanes, skew = vector_lanes(kernel, across), vector_lanes(kernel, along), 0
    while across_lanes > 1 and not all(aligned(n, across_lanes) for n in across):
        across_lanes //= 2
    vectored = [n for n in along if aligned(n, lanes)]
    if len(stored) == 1 and stored[0] in along and stored[0] not in vectored:
        vectored, skew = stored, SECTOR_BYTES // ports[stored[0]].dtype.size
    elif not set(stored) <= set(vectored):
        vectored, lanes = [], 1
    held = sum(ports[n].dtype.parts * -(-codecs.carrier(ports[n].dtype).bits // 8) for n in across)
    room = min(MOST_SHARED_BYTES, target.shared_bytes)
    longest = min(2 * max(min(geometry.shape[-2:]), skew) - 1, target.max_threads)
    sides = (side for side in (64, 32, 16) if skew <= side <= longest)
    side = next((side for side in sides if (side + skew) * (side + 1) * held <= room), None)
    if side is None:
        return None
    threads = min(THREADS, target.max_threads, side * side // lanes)
    rank, narrow_index = len(geometry.shape), geometry.fits_32_bits
    variant = Variant(rank, narrow_index, threads, side, skew, across, across_lanes, tuple(vectored), lanes, steps)
    *batch, rows, columns = geometry.shape
    tiles = [*batch, -(-rows // side), -(-(columns + skew) // side)]
    return Launch.of(_source(kernel, variant, target.dialect), math.prod(tiles), kernel, geometry, tiles)


@cache
def _source(kernel: Kernel, variant: Variant, dialect: Dialect) -> Source:
    frame = Frame(dialect, kernel, variant.rank, variant.narrow_index)
    side, skew, row, column = variant.side, variant.skew, variant.rank - 2, variant.rank - 1
    edge = variant._replace(across_lanes=1, lanes=1)
    inside = f"c[{row}] < (Index)p.shape[{row}] && c[{column}] >= 0 && c[{column}] < (Index)p.shape[{column}]"

    def visit(lanes: int, runs: int, place: list[str], body: list[str], *, whole: bool) -> str:
        """Covers `runs` runs of a side's length, with neighbouring threads side by side; `v` is the run."""
        at_once = variant.threads * lanes // side
        head = [f"const int u = THREAD % {side // lanes} * {lanes}, v = THREAD / {side // lanes} + n * {at_once};"]
        guards = [f"v < {runs}"] * bool(runs % at_once) + [inside] * (not whole)
        each = [*head, *place, *([block(f"if ({' && '.join(guards)})", body)] if guards else body)]
        turns = -(-runs // at_once)
        return unrolled("n", turns, each) if whole else block(f"for (int n = 0; n < {turns}; n++)", each)

    def fill(each: Variant, *, whole: bool) -> list[str]:
        lanes, place = each.across_lanes, [f"c[{row}] = top + u; c[{column}] = left - {skew} + v;"]
        body = [statement for port in each.across for statement in _into_tile(frame, port, lanes)]
        return [visit(lanes, side + skew, place, body, whole=whole)]

    def drain(each: Variant, *, whole: bool) -> list[str]:
        place = [f"c[{row}] = top + v; c[{column}] = left;", f"const int shift = {_shift(frame, variant)};"]
        return [visit(each.lanes, side, [*place, f"c[{column}] += u - shift;"], _from_tile(frame, each), whole=whole)]

    # The odd row length spreads a column of the tile over the banks.
    tiles = [(port, kernel.ports[port].dtype) for port in variant.across]
    body = [
        *(f"SHARED {value_type(dtype)} tile{port}[{dtype.parts}][{side + skew}][{side + 1}];" for port, dtype in tiles),
        *frame.coordinates("(Index)GROUP"),
        f"const Index top = c[{row}] * {side}, left = c[{column}] * {side};",
        f"const bool whole = top + {side} <= p.shape[{row}] && left >= {skew} && left + {side} <= p.shape[{column}];",
        block("if (whole)", fill(variant, whole=True)),
        block("else", fill(edge, whole=False)),
        "BARRIER();",
        block("if (whole)", drain(variant, whole=True)),
        block("else", drain(edge, whole=False)),
    ]
    return frame.finish("tiled_map", variant.threads, body)


def _shift(frame: Frame, variant: Variant) -> str:
    """How many elements lie between the output's at `c` and the start of its sector."""
    if not variant.skew:
        return "0"
    (port,) = variant.vectored
    size = frame.kernel.ports[port].dtype.size
    return f"((u32)((u64)a{port} / {size}) + (u32)({frame.offset(port, 1)})) % {variant.skew}"


def _each_part(frame: Frame, port: int, lanes: int, assignment: str) -> str:
    parts = frame.kernel.ports[port].dtype.parts
    return unrolled("lane", lanes, [unrolled("part", parts, [assignment.format(f"({frame.lane(port)})[part]")])])


def _into_tile(frame: Frame, port: int, lanes: int) -> list[str]:
    return [
        frame.declare(port, lanes),
        frame.read(frame.kernel.ports[port], lanes, f"a{port}", frame.offset(port, None), f"x{port}"),
        _each_part(frame, port, lanes, f"tile{port}[part][v][u + lane] = {{}};"),
    ]


def _from_tile(frame: Frame, variant: Variant) -> list[str]:
    lanes, steps = variant.lanes, variant.steps
    reads = [frame.declare(port, lanes) for port in frame.inputs]
    for port in frame.inputs:
        if port in variant.across:
            reads.append(
                _each_part(frame, port, lanes, f"{{}} = tile{port}[part][{variant.skew} - shift + u + lane][v];")
            )
        elif port in variant.vectored:
            reads.append(frame.read(frame.kernel.ports[port], lanes, f"a{port}", frame.offset(port, 1), f"x{port}"))
        else:
            reads.append(frame.gather(port, lanes, steps[port]))
    writes = [frame.write(port, lanes, frame.offset(port, steps[port])) for port in frame.outputs]
    return [*reads, *frame.compute(lanes), *writes]
