"""The map that walks the result in storage order, a vector of neighbouring elements to a thread."""

from functools import cache
from typing import Literal, NamedTuple

from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.frame import Frame, Launch, Target, is_aligned, vector_lanes
from tilecli_kernels.gpu.unit import Source, block, unrolled
from tilecli_kernels.kernel import Kernel

THREADS = 256
# Loads that each thread has in flight before it computes. An H100 needs twice as many to hide ragged rows' gathers.
BYTES_IN_FLIGHT = 16
MOST_VECTORS = 8
# Fewer rows than this are walked side by side, in an array too large for the cache to bridge them.
MOST_INTERLEAVED, LEAST_INTERLEAVED_SIZE = 15, 1 << 20
_WHOLE = ("dense", "rows")


class Access(NamedTuple):
    # A whole vector at the flat index, one within a row, one cut from aligned words, or an element at a time.
    kind: Literal["dense", "rows", "shifted", "gather"]
    step: int | None
    # Whether all its rows are the same one.
    repeats: bool = False


class Variant(NamedTuple):
    rank: int
    narrow_index: bool
    threads: int
    lanes: int
    vectors: int
    # Where a vector may run from one row into the next: the length of a row, or of a vector if that is less. Else 0.
    period: int
    accesses: tuple[Access, ...]
    # Thread blocks take this many parts of the result in turn, so that an input which they share is read once.
    interleaved: int


def plan(kernel: Kernel, geometry: Geometry, misalignments: tuple[int, ...], target: Target) -> Launch:
    ports = kernel.ports
    moving = [n for n, port in enumerate(ports) if port.role == "memory" and geometry.inner_step(n) != 0]

    def access(n: int, lanes: int) -> Access:
        step, size = geometry.inner_step(n), ports[n].dtype.size
        if ports[n].role == "memory" and geometry.is_dense(n) and is_aligned(size, lanes, misalignments[n], ()):
            return Access("dense", step)
        whole = (
            step == 1
            and geometry.shape[-1] % lanes == 0
            and is_aligned(size, lanes, misalignments[n], geometry.strides[n][:-1])
        )
        if ports[n].role == "memory" and (whole or lanes == 1):
            return Access("rows", step)
        by_words = ports[n].role == "memory" and step == 1 and size < 4 <= size * lanes and lanes <= geometry.shape[-1]
        return Access("shifted" if by_words else "gather", step, repeats=not any(geometry.strides[n][:-1]))

    # Ports that hold an element for each index set the pace; the rest are broadcast, and come from the cache.
    full = [n for n in moving if all(geometry.strides[n])]
    lanes = vector_lanes(kernel, full)
    stored = [n for n in range(len(kernel.inputs), len(ports)) if ports[n].role == "memory"]
    while lanes > 1 and any(access(n, lanes).kind not in _WHOLE for n in stored):
        lanes //= 2
    loaded = lanes * sum(ports[n].dtype.size for n in full if n < len(kernel.inputs))
    ragged = len(geometry.shape) > 1 and geometry.shape[-1] % lanes != 0
    sharing = any(abs(geometry.strides[n][0]) < abs(geometry.strides[n][-1]) for n in moving)
    few_and_long = geometry.shape[0] <= MOST_INTERLEAVED and geometry.size >= LEAST_INTERLEAVED_SIZE
    interleaved = geometry.shape[0] if sharing and few_and_long else 1
    variant = Variant(
        rank=len(geometry.shape),
        narrow_index=geometry.fits_32_bits,
        threads=min(THREADS, target.max_threads),
        lanes=lanes,
        vectors=min(-(-BYTES_IN_FLIGHT * (1 + ragged) // (loaded or BYTES_IN_FLIGHT)), MOST_VECTORS),
        period=min(geometry.shape[-1], lanes) if ragged else 0,
        accesses=tuple(access(n, lanes) for n in range(len(ports))),
        interleaved=interleaved,
    )
    blocks = -(-geometry.size // (variant.threads * variant.vectors * lanes * interleaved)) * interleaved
    return Launch.of(_source(kernel, variant, target.dialect), blocks, kernel, geometry, geometry.shape)


@cache
def _source(kernel: Kernel, variant: Variant, dialect: Dialect) -> Source:
    frame = Frame(dialect, kernel, variant.rank, variant.narrow_index)
    span, parts = variant.threads * variant.vectors * variant.lanes, variant.interleaved
    whole = [f"const Index first = start + THREAD * {variant.lanes};", *_vectors(frame, variant)]
    rest = _vectors(frame, variant._replace(lanes=1, vectors=1, period=0))
    body = [
        f"const Index in_a_part = ((Index)p.size - 1) / {span * parts} + 1;",
        f"const Index start = ((Index)GROUP % {parts} * in_a_part + (Index)GROUP / {parts}) * {span};",
        block(f"if (start + {span} <= (Index)p.size)", whole),
        block(f"else for (Index first = start + THREAD; first < (Index)p.size; first += {variant.threads})", rest),
    ]
    return frame.finish("flat_map", variant.threads, body)


def _vectors(frame: Frame, variant: Variant) -> list[str]:
    """Loads all of a thread's vectors, then computes and stores each."""
    ports, lanes, accesses = frame.kernel.ports, variant.lanes, variant.accesses
    locate = [f"const Index i = first + n * {variant.threads * lanes};"]
    if any(access.kind != "dense" for access in accesses):
        locate += frame.coordinates("i")

    def at(port: int) -> str:
        return "i" if accesses[port].kind == "dense" else frame.offset(port, accesses[port].step)

    loaded = [port for port in frame.inputs if accesses[port].kind in _WHOLE]
    loads = [f"raw{port}[n] = {frame.load(ports[port].dtype, lanes)}(a{port}, {at(port)});" for port in loaded]
    each = [
        *locate,
        *(frame.declare(port, lanes) for port in frame.inputs),
        *_gathers(frame, variant),
        *(f"{frame.decode(ports[port], lanes)}(raw{port}[n], x{port});" for port in loaded),
        *frame.compute(lanes),
        *(frame.write(port, lanes, at(port)) for port in frame.outputs),
    ]
    return [
        *(f"{frame.vector(ports[port].dtype, lanes)} raw{port}[{variant.vectors}];" for port in loaded),
        unrolled("n", variant.vectors, [*locate, *loads]),
        unrolled("n", variant.vectors, each),
    ]


def _gathers(frame: Frame, variant: Variant) -> list[str]:
    """Reads the inputs that no aligned vector fits."""
    lanes, accesses, last = variant.lanes, variant.accesses, variant.rank - 1
    gathered = [port for port in frame.inputs if accesses[port].kind not in _WHOLE]
    shifted = [port for port in gathered if accesses[port].kind == "shifted" and lanes > 1]

    def within_row(port: int) -> str:
        if port not in shifted:
            return frame.gather(port, lanes, accesses[port].step)
        given = frame.kernel.ports[port]
        load = f"{frame.load_shifted(given.dtype, lanes)}(a{port}, {frame.offset(port, 1)})"
        return f"{frame.decode(given, lanes)}({load}, x{port});"

    if not (shifted or (gathered and variant.period)):
        return [*map(within_row, gathered)]
    if 0 < variant.period < lanes:
        return _across_rows(frame, variant, gathered)
    return [
        block(f"if (c[{last}] + {lanes + 4 * bool(shifted)} <= (Index)p.shape[{last}])", map(within_row, gathered)),
        block("else", _across_rows(frame, variant, gathered)),
    ]


def _across_rows(frame: Frame, variant: Variant, gathered: list[int]) -> list[str]:
    """Gathers a vector that spans rows. A lane lies in row `lane / period` of them, or is `over` its end."""
    lanes, period, last = variant.lanes, variant.period or variant.lanes, variant.rank - 1
    count = -(-lanes // period) + 1
    lines = [f"const Index column = c[{last}], length = {period if period < lanes else f'(Index)p.shape[{last}]'};"]
    each_row = [*frame.coordinates(f"i + min(lane * length, (Index){lanes - 1})"), f"c[{last}] = 0;"]
    each_lane = [f"const int row = lane / {period};", f"const bool over = column + lane % {period} >= length;"]
    for port in gathered:
        dtype, (_, step, repeats) = frame.kernel.ports[port].dtype, variant.accesses[port]
        if step == 0:
            lines.append(frame.declare(port, count, "of_row"))
            each_row.append(frame.read_lane(port, frame.offset(port, step), "of_row"))
            choice = f"over ? of_row{port}[{dtype.parts} * (row + 1) + part] : of_row{port}[{dtype.parts} * row + part]"
            each_lane.append(unrolled("part", dtype.parts, [f"({frame.lane(port)})[part] = {choice};"]))
        else:
            lines.append(f"Index start{port}[{count}];")
            each_row.append(f"start{port}[lane] = {0 if repeats else frame.offset(port, step)};")
            within = f"(column + lane % {period} - (over ? length : 0)) * {frame.stride(port, -1, step)}"
            each_lane.append(frame.read_lane(port, f"(over ? start{port}[row + 1] : start{port}[row]) + {within}"))
    return [*lines, unrolled("lane", count, each_row), unrolled("lane", lanes, each_lane)]
