"""The map with transposed inputs. They pass through shared memory, so that reads and writes are both coalesced.

A tile holds stored bits, as runs: each is a column of the result, copied in aligned vectors from wherever it starts.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tilecli_kernels.geometry import Geometry, ceiling_power_of_two
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.frame import Frame, Launch, Target, is_aligned, shifts_with, vector_lanes
from tilecli_kernels.gpu.unit import VECTOR_BYTES, Source, block, unrolled
from tilecli_kernels.kernel import Kernel

THREADS = 256
# Larger tiles leave too few thread blocks on a multiprocessor to hide the barrier.
MOST_SHARED_BYTES = 26 << 10
# Writing part of a sector makes the memory read it first.
SECTOR_BYTES = 32
# A smaller matrix would leave most of a thread block idle, and the first-level cache transposes it well.
LEAST_TILED_BYTES = 8 << 10
# Heights and widths, in order of choice.
SIDES = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32), (16, 32), (16, 16))
# Skewed rows of narrow elements meet in the same banks, unless a warp reads only one row at a time.
SKEWED_LANES = 4


class Variant(NamedTuple):
    rank: int
    narrow_index: bool
    threads: int
    height: int
    width: int
    # Where the output's rows start anywhere, each row of a tile moves left, by less than this, to a sector's start.
    skew: int
    across: tuple[int, ...]
    # Those of them whose runs start anywhere in a vector.
    loose: tuple[int, ...]
    # The ports that move along the rows in whole vectors of `lanes`. With a skew, the last is the output.
    vectored: tuple[int, ...]
    lanes: int
    # Whether a row may end within a vector.
    ragged: bool
    steps: tuple[int | None, ...]


def plan(
    kernel: Kernel, geometry: Geometry, across: tuple[int, ...], misalignments: tuple[int, ...], target: Target
) -> Launch | None:
    """Returns None if the matrices are small, or no tile fits in shared memory."""
    ports = kernel.ports
    *batch, rows, columns = geometry.shape
    sizes = [ports[n].dtype.size for n in across]
    if rows * columns * max(sizes) < LEAST_TILED_BYTES:
        return None
    steps = tuple(geometry.inner_step(n) for n in range(len(ports)))
    along = [n for n, port in enumerate(ports) if port.role == "memory" and steps[n] == 1]
    stored = [n for n in range(len(kernel.inputs), len(ports)) if ports[n].role == "memory"]

    def aligned(port: int, lanes: int) -> bool:
        strides = list(geometry.strides[port])
        del strides[-2 if port in across else -1]
        return is_aligned(ports[port].dtype.size, lanes, misalignments[port], strides)

    lanes, skew = vector_lanes(kernel, along), 0
    vectored = [n for n in along if aligned(n, lanes)]
    if len(stored) == 1 and stored[0] in along and stored[0] not in vectored:
        if all(ports[n].dtype.size < 4 and geometry.strides[n][-1] % 2 for n in across):
            lanes = min(lanes, SKEWED_LANES)
        vectored = [n for n in along if n in stored or shifts_with(geometry, misalignments, n, stored[0], lanes)]
        skew = SECTOR_BYTES // ports[stored[0]].dtype.size
    elif not set(stored) <= set(vectored):
        vectored, lanes = [], 1
    room = min(MOST_SHARED_BYTES, target.shared_bytes)
    sides = ((min(h, ceiling_power_of_two(rows)), min(w, ceiling_power_of_two(columns + skew))) for h, w in SIDES)
    fitting = (
        (height, width)
        for height, width in sides
        if skew <= width <= lanes * min(THREADS, target.max_threads)
        and sum(_tile_vectors(width + skew, height, size, lanes) for size in sizes) * VECTOR_BYTES <= room
    )
    height, width = next(fitting, (0, 0))
    if not height:
        return None
    variant = Variant(
        rank=len(geometry.shape),
        narrow_index=geometry.fits_32_bits,
        threads=min(THREADS, target.max_threads, height * width // lanes),
        height=height,
        width=width,
        skew=skew,
        across=across,
        loose=tuple(n for n, size in zip(across, sizes, strict=True) if not aligned(n, VECTOR_BYTES // size)),
        vectored=tuple(vectored),
        lanes=lanes,
        ragged=bool(skew or columns % lanes),
        steps=steps,
    )
    tiles = [*batch, -(-rows // height), -(-(columns + skew) // width)]
    return Launch.of(_source(kernel, variant, target.dialect), math.prod(tiles), kernel, geometry, tiles)


@cache
def _source(kernel: Kernel, variant: Variant, dialect: Dialect) -> Source:
    frame = Frame(dialect, kernel, variant.rank, variant.narrow_index)
    row, column, lanes, skew = variant.rank - 2, variant.rank - 1, variant.lanes, variant.skew
    tiles = {port: _Tile(frame, variant, port) for port in variant.across}
    in_a_row = variant.width // lanes
    at_once = variant.threads // in_a_row
    ahead = [port for port in variant.vectored if port in frame.inputs]

    def each_vector(loop: str, body: list[str]) -> str:
        """A thread's vectors are of the tile's row `v`, and start in run `u`."""
        place = [
            f"const int v = THREAD / {in_a_row} + n * {at_once};",
            # Rows that are `skew` apart move alike; saying so lets their vectors share addresses.
            f"c[{row}] = top + {f'(v & {skew - 1})' if skew else 'v'}; c[{column}] = left;",
            f"int u = THREAD % {in_a_row} * {lanes} + {skew} - (int)({_shift(frame, variant)});",
            f"c[{row}] = top + v; c[{column}] += u - {skew};",
        ]
        return block(f"{loop} for (int n = 0; n < {variant.height // at_once}; n++)", [*place, *body])

    def elements(lanes: int, raw: Callable[[int], str]) -> list[str]:
        reads = [frame.declare(port, lanes) for port in frame.inputs]
        for port in frame.inputs:
            if port in tiles:
                reads += tiles[port].read(lanes)
            elif port in ahead and lanes == variant.lanes:
                reads.append(f"{frame.decode(kernel.ports[port], lanes)}({raw(port)}, x{port});")
            else:
                reads.append(frame.gather(port, lanes, variant.steps[port]))
        writes = [frame.write(port, lanes, frame.offset(port, variant.steps[port])) for port in frame.outputs]
        return [*reads, *frame.compute(lanes), *writes]

    def load(port: int) -> str:
        return f"{frame.load(kernel.ports[port].dtype, lanes)}(a{port}, {frame.offset(port, 1)})"

    inside = f"if (c[{row}] < rows && c[{column}] >= 0 && c[{column}] + {lanes} <= columns)"

    def fill(*, at_edge: bool) -> list[str]:
        loads = [] if at_edge else [f"raw{port}[n] = {load(port)};" for port in ahead]
        return [
            *(tile.load(at_edge) for tile in tiles.values()),
            *[each_vector("UNROLL", loads)] * bool(loads),
            *(tile.fill(at_edge) for tile in tiles.values()),
        ]

    # The row's threads share out its `head` elements before the first whole vector, and those from `tail` on.
    one = [f"c[{column}] = k < head ? k : tail + k - head;", f"u = c[{column}] - left + {skew};", *elements(1, load)]
    singly = [
        f"const Index from = c[{column}] - THREAD % {in_a_row} * {lanes};",
        f"const int head = from < 0 ? min(from & {lanes - 1}, columns) : 0;",
        f"const Index tail = max(columns - ((columns - from) & {lanes - 1}), (Index)head);",
        f"const int count = head + (tail >= from && tail < from + {variant.width} ? columns - tail : 0);",
        block(f"ROLLED for (int k = THREAD % {in_a_row}; k < count; k += {in_a_row})", one),
    ]
    guarded = [block(inside, elements(lanes, load)), *[block(f"if (c[{row}] < rows)", singly)] * variant.ragged]
    reach = variant.height + VECTOR_BYTES * bool(variant.loose)
    body = [
        *frame.coordinates("(Index)GROUP"),
        f"const Index top = c[{row}] * {variant.height}, left = c[{column}] * {variant.width};",
        f"const Index rows = (Index)p.shape[{row}], columns = (Index)p.shape[{column}];",
        f"const bool whole = top + {reach} <= rows && left >= {skew} && left + {variant.width} <= columns;",
        f"c[{row}] = top; c[{column}] = left - {skew};",
        *(line for tile in tiles.values() for line in tile.declare()),
        *(f"{frame.vector(kernel.ports[port].dtype, lanes)} raw{port}[{variant.height // at_once}];" for port in ahead),
        block("if (whole)", fill(at_edge=False)),
        block("else", fill(at_edge=True)),
        "BARRIER();",
        block("if (whole)", [each_vector("UNROLL", elements(lanes, "raw{}[n]".format))]),
        block("else", [each_vector("ROLLED", guarded)]),
    ]
    return frame.finish("tiled_map", variant.threads, body)


def _address(frame: Frame, port: int, step: int | None) -> str:
    """Returns the address of the element at `c`, in elements. Only its low bits are right."""
    return f"(u32)((u64)a{port} / {frame.kernel.ports[port].dtype.size}) + (u32)({frame.offset(port, step)})"


def _shift(frame: Frame, variant: Variant) -> str:
    """Returns how many elements lie between the output's at `c` and the start of its sector."""
    return f"({_address(frame, variant.vectored[-1], 1)}) % {variant.skew}" if variant.skew else "0"


def _tile_vectors(runs: int, height: int, size: int, lanes: int) -> int:
    """Returns the vectors that a tile takes, with room for the longest pitch and for padding."""
    return runs * (height * size // VECTOR_BYTES + 2) + runs // max(lanes, VECTOR_BYTES // size) + 1


class _Tile:
    """A tile's pitch and start differ from the input's by whole vectors, so vectors are aligned in both."""

    def __init__(self, frame: Frame, variant: Variant, port: int) -> None:
        self._frame, self._variant, self._port = frame, variant, port
        self._dtype, self._is_loose = frame.kernel.ports[port].dtype, port in variant.loose
        self._lanes = VECTOR_BYTES // self._dtype.size
        self._runs, self._length = variant.width + variant.skew, variant.height // self._lanes
        # The vectors that each thread copies: of the runs' bodies, then of the one more that a loose run takes.
        self._body = -(-self._runs * self._length // variant.threads)
        self._vectors = self._body + -(-self._runs // variant.threads) * self._is_loose

    def declare(self) -> list[str]:
        """Returns the tile's declarations, which need `c` to be at its corner."""
        frame, variant, port, lanes = self._frame, self._variant, self._port, self._lanes
        vector, stride = frame.vector(self._dtype, lanes), frame.stride(port, -1)
        count = _tile_vectors(self._runs, variant.height, self._dtype.size, variant.lanes)
        reaches = (f"max((Index)(p.shape[{a}] - 1) * {frame.stride(port, a)}, (Index)0)" for a in range(frame.rank))
        lead = f"({_address(frame, port, None)}) % {lanes}" if self._is_loose else "0"
        slack = f"{lanes} + ({stride} & {lanes - 1})" if self._is_loose else "0"
        return [
            f"SHARED {vector} tile{port}[{count}];",
            f"{vector} raw{port}[{self._vectors}];",
            f"const Index corner{port} = {frame.offset(port, None)}, end{port} = 1 + {' + '.join(reaches)};",
            f"const int lead{port} = {lead}, pitch{port} = {variant.height} + {slack};",
            # Neighbouring threads then read runs that are an odd number of vectors apart, and so in different banks.
            f"const int padding{port} = ~(pitch{port} * {max(variant.lanes, lanes)}) & {lanes};",
        ]

    def _start(self, run: str) -> str:
        port, bits = self._port, max(self._variant.lanes, self._lanes).bit_length() - 1
        return f"lead{port} + ({run}) * pitch{port} + (({run}) >> {bits}) * padding{port}"

    def _each_vector(self, at_edge: bool, whole: str, cut: str = "") -> str:
        """A vector may reach into the neighbouring runs, but not past the array's last element."""
        port, variant, body = self._port, self._variant, self._body
        slot = f"(THREAD + n * {variant.threads})"
        place = [
            f"const int run = n < {body} ? {slot} / {self._length} : {slot} - {body * variant.threads};",
            f"const int k = n < {body} ? {slot} % {self._length} : {self._length};",
            f"const int start = {self._start('run')}, first = k * {self._lanes} - (start & {self._lanes - 1});",
            f"const Index at = corner{port} + run * {self._frame.stride(port, -1)} + first;",
            f"const bool copied = n < {self._runs * self._length // variant.threads} || run < {self._runs};",
        ]
        if not at_edge:
            return unrolled("n", self._vectors, [*place, f"if (copied) {whole}"])
        run = f"left - {variant.skew} + run"
        place.append(f"const bool wanted = copied && {run} >= 0 && {run} < columns && top + first < rows;")
        return unrolled("n", self._vectors, [*place, f"if (wanted && at + {self._lanes} <= end{port}) {whole}", cut])

    def load(self, at_edge: bool) -> str:
        load = self._frame.load(self._dtype, self._lanes)
        return self._each_vector(at_edge, f"raw{self._port}[n] = {load}(a{self._port}, at);")

    def fill(self, at_edge: bool) -> str:
        frame, port = self._frame, self._port
        copy = f"{self._element('start + first + lane')} = {frame.load(self._dtype, 1)}(a{port}, at + lane);"
        cut = f"else if (wanted) ROLLED for (int lane = 0; at + lane < end{port}; lane++) {copy}"
        place = f"*(LOCAL {frame.vector(self._dtype, self._lanes)}*)&{self._element('start + first')}"
        return self._each_vector(at_edge, f"{place} = raw{port}[n];", cut)

    def _element(self, index: str) -> str:
        return f"((LOCAL {self._frame.vector(self._dtype, 1)}*)tile{self._port})[{index}]"

    def read(self, lanes: int) -> list[str]:
        """Decodes the elements of row `v` from run `u` on."""
        frame, port = self._frame, self._port
        joined = f"{frame.join(self._dtype, lanes)}(picked{port})"
        element = self._element(f"{self._start('u + lane')} + v")
        return [
            f"{frame.vector(self._dtype, 1)} picked{port}[{lanes}];",
            unrolled("lane", lanes, [f"picked{port}[lane] = {element};"]),
            f"{frame.decode(frame.kernel.ports[port], lanes)}({joined}, x{port});",
        ]
