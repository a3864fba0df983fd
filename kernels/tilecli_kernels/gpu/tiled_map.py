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
    padding: int
    across: tuple[int, ...]
    across_lanes: int
    # The ports that move along the rows in whole vectors of `lanes`.
    vectored: tuple[int, ...]
    lanes: int
    # Whether a row may end within a vector.
    ragged: bool
    steps: tuple[int | None, ...]


def plan(
    kernel: Kernel, geometry: Geometry, across: tuple[int, ...], misalignments: tuple[int, ...], target: Target
) -> Launch | None:
    """None if no tile fits in shared memory."""
    ports = kernel.ports
    *batch, rows, columns = geometry.shape
    steps = tuple(geometry.inner_step(n) for n in range(len(ports)))
    along = [n for n, port in enumerate(ports) if port.role == "memory" and steps[n] == 1]
    stored = [n for n in range(len(kernel.inputs), len(ports)) if ports[n].role == "memory"]

    def aligned(port: int, lanes: int) -> bool:
        strides = list(geometry.strides[port])
        del strides[-2 if port in across else -1]
        return is_aligned(ports[port].dtype.size, lanes, misalignments[port], strides)

    across_lanes, lanes, skew = vector_lanes(kernel, across), vector_lanes(kernel, along), 0
    while across_lanes > 1 and (rows % across_lanes or not all(aligned(n, across_lanes) for n in across)):
        across_lanes //= 2
    vectored = [n for n in along if aligned(n, lanes)]
    if len(stored) == 1 and stored[0] in along and stored[0] not in vectored:
        vectored, skew = stored, SECTOR_BYTES // ports[stored[0]].dtype.size
    elif not set(stored) <= set(vectored):
        vectored, lanes = [], 1
    # An odd pitch spreads a tile's column over the banks, unless it cancels the shift from row to row.
    padding = 3 if skew and geometry.strides[stored[0]][-2] % 4 == 1 else 1
    held = sum(ports[n].dtype.parts * -(-codecs.carrier(ports[n].dtype).bits // 8) for n in across)
    room = min(MOST_SHARED_BYTES, target.shared_bytes)
    longest = min(2 * max(min(geometry.shape[-2:]), skew) - 1, target.max_threads)
    sides = (side for side in (64, 32, 16) if skew <= side <= longest)
    side = next((side for side in sides if (side + skew) * (side + padding) * held <= room), None)
    if side is None:
        return None
    variant = Variant(
        rank=len(geometry.shape),
        narrow_index=geometry.fits_32_bits,
        threads=min(THREADS, target.max_threads, side * side // lanes),
        side=side,
        skew=skew,
        padding=padding,
        across=across,
        across_lanes=across_lanes,
        vectored=tuple(vectored),
        lanes=lanes,
        ragged=bool(skew or columns % lanes),
        steps=steps,
    )
    tiles = [*batch, -(-rows // side), -(-(columns + skew) // side)]
    return Launch.of(_source(kernel, variant, target.dialect), math.prod(tiles), kernel, geometry, tiles)


@cache
def _source(kernel: Kernel, variant: Variant, dialect: Dialect) -> Source:
    frame = Frame(dialect, kernel, variant.rank, variant.narrow_index)
    side, skew, row, column = variant.side, variant.skew, variant.rank - 2, variant.rank - 1
    rows, columns = f"(Index)p.shape[{row}]", f"(Index)p.shape[{column}]"

    def visit(lanes: int, runs: int, body: list[str]) -> str:
        """Covers `runs` runs of a side's length, with neighbouring threads side by side; `v` is the run."""
        at_once = variant.threads * lanes // side
        head = f"const int u = THREAD % {side // lanes} * {lanes}, v = THREAD / {side // lanes} + n * {at_once};"
        return unrolled(
            "n", -(-runs // at_once), [head, *([block(f"if (v < {runs})", body)] if runs % at_once else body)]
        )

    def fill(*clamps: str) -> list[str]:
        lanes, place = variant.across_lanes, f"c[{row}] = top + u; c[{column}] = left - {skew} + v;"
        copies = (statement for port in variant.across for statement in _into_tile(frame, port, lanes))
        return [visit(lanes, side + skew, [place, *clamps, *copies])]

    def drain(lanes: int, body: list[str]) -> list[str]:
        place = [f"c[{row}] = top + v; c[{column}] = left;", f"const int shift = {_shift(frame, variant)};"]
        return [visit(lanes, side, [*place, f"c[{column}] += u - shift;", *body])]

    # At an edge, loading a neighbour again rather than branching keeps all of a thread's loads in flight.
    clamps = [
        f"c[{row}] = min(c[{row}], {rows} - {variant.across_lanes});",
        f"c[{column}] = max(min(c[{column}], {columns} - 1), (Index)0);",
    ]
    inside = f"if (c[{row}] < {rows} && c[{column}] >= 0 && c[{column}] < {columns})"
    at_edge = variant._replace(lanes=1) if variant.ragged else variant
    tiles = [(port, kernel.ports[port].dtype) for port in variant.across]
    body = [
        *(
            f"SHARED {value_type(t)} tile{port}[{t.parts}][{side + skew}][{side + variant.padding}];"
            for port, t in tiles
        ),
        *frame.coordinates("(Index)GROUP"),
        f"const Index top = c[{row}] * {side}, left = c[{column}] * {side};",
        f"const bool whole = top + {side} <= p.shape[{row}] && left >= {skew} && left + {side} <= p.shape[{column}];",
        block("if (whole)", fill()),
        block("else", fill(*clamps)),
        "BARRIER();",
        block("if (whole)", drain(variant.lanes, _from_tile(frame, variant))),
        block("else", drain(at_edge.lanes, [block(inside, _from_tile(frame, at_edge))])),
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
