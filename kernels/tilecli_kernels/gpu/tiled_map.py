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
MOST_SHARED_BYTES = 20 << 10


class Variant(NamedTuple):
    rank: int
    narrow_index: bool
    threads: int
    lanes: int
    side: int
    across: tuple[int, ...]
    steps: tuple[int | None, ...]


def plan(
    kernel: Kernel, geometry: Geometry, across: tuple[int, ...], misalignments: tuple[int, ...], target: Target
) -> Launch | None:
    """None if no tile fits in shared memory."""
    ports = kernel.ports
    held = sum(ports[n].dtype.parts * -(-codecs.carrier(ports[n].dtype).bits // 8) for n in across)
    room = min(MOST_SHARED_BYTES, target.shared_bytes)
    side = next(
        (side for side in (64, 32, 16) if side * (side + 1) * held <= room and side <= target.max_threads), None
    )
    if side is None:
        return None
    steps = tuple(geometry.inner_step(n) for n in range(len(ports)))
    vectored = [n for n, port in enumerate(ports) if port.role == "memory" and (n in across or steps[n] == 1)]
    scattered = any(
        port.role == "memory" and steps[n] != 1 for n, port in enumerate(kernel.outputs, len(kernel.inputs))
    )

    def fits(lanes: int) -> bool:
        *_, rows, columns = geometry.shape
        return rows % lanes == columns % lanes == 0 and all(
            is_aligned(
                ports[n].dtype.size, lanes, misalignments[n], _other_strides(geometry, n, -2 if n in across else -1)
            )
            for n in vectored
        )

    lanes = 1 if scattered else vector_lanes(kernel, vectored)
    while lanes > 1 and not fits(lanes):
        lanes //= 2
    threads = min(THREADS, target.max_threads, side * side // lanes)
    variant = Variant(len(geometry.shape), geometry.fits_32_bits, threads, lanes, side, across, steps)
    tiles = [*geometry.shape[:-2], *(-(-extent // side) for extent in geometry.shape[-2:])]
    return Launch.of(_source(kernel, variant, target.dialect), math.prod(tiles), kernel, geometry, tiles)


def _other_strides(geometry: Geometry, port: int, axis: int) -> list[int]:
    strides = list(geometry.strides[port])
    del strides[axis]
    return strides


@cache
def _source(kernel: Kernel, variant: Variant, dialect: Dialect) -> Source:
    frame = Frame(dialect, kernel, variant.rank, variant.narrow_index)
    ports, lanes, side, steps = kernel.ports, variant.lanes, variant.side, variant.steps
    row, column = variant.rank - 2, variant.rank - 1
    turns = side * side // (lanes * variant.threads)

    def each_vector(along: int, *passes: list[str]) -> list[str]:
        """Visits the tile with neighbouring threads side by side along an axis. `u` runs along it, `v` across."""
        place = {along: "u", row + column - along: "v"}
        head = [
            f"const int v = THREAD / {side // lanes} + n * {side // turns};",
            f"c[{row}] = top + {place[row]}; c[{column}] = left + {place[column]};",
        ]
        inside = f"if (c[{row}] < (Index)p.shape[{row}] && c[{column}] < (Index)p.shape[{column}])"
        return [
            block("if (whole)", [unrolled("n", turns, [*head, *body]) for body in passes]),
            block("else", [unrolled("n", turns, [*head, block(inside, body)]) for body in passes]),
        ]

    def each_part(port: int, assignment: str) -> str:
        value = f"({frame.lane(port)})[part]"
        return unrolled("lane", lanes, [unrolled("part", ports[port].dtype.parts, [assignment.format(value)])])

    declarations, loads, fills, reads = [], [], [], []
    for port in frame.inputs:
        dtype = ports[port].dtype
        reads.append(frame.declare(port, lanes))
        if port in variant.across:
            # The odd row length spreads a column of the tile over the banks.
            declarations.append(f"SHARED {value_type(dtype)} tile{port}[{dtype.parts}][{side}][{side + 1}];")
            declarations.append(f"{frame.vector(dtype, lanes)} raw{port}[{turns}];")
            loads.append(f"raw{port}[n] = {frame.load(dtype, lanes)}(a{port}, {frame.offset(port, None)});")
            fills += [frame.declare(port, lanes), f"{frame.decode(ports[port], lanes)}(raw{port}[n], x{port});"]
            fills.append(each_part(port, f"tile{port}[part][v][u + lane] = {{}};"))
            reads.append(each_part(port, f"{{}} = tile{port}[part][u + lane][v];"))
        elif steps[port] == 1 and ports[port].role == "memory":
            reads.append(frame.read(ports[port], lanes, f"a{port}", frame.offset(port, 1), f"x{port}"))
        else:
            reads.append(frame.gather(port, lanes, steps[port]))
    writes = [frame.write(port, lanes, frame.offset(port, steps[port])) for port in frame.outputs]
    body = [
        *declarations,
        *frame.coordinates("(Index)GROUP"),
        f"const Index top = c[{row}] * {side}, left = c[{column}] * {side};",
        f"const bool whole = top + {side} <= p.shape[{row}] && left + {side} <= p.shape[{column}];",
        f"const int u = THREAD % {side // lanes} * {lanes};",
        *each_vector(row, loads, fills),
        "BARRIER();",
        *each_vector(column, [*reads, *frame.compute(lanes), *writes]),
    ]
    return frame.finish("tiled_map", variant.threads, body)
