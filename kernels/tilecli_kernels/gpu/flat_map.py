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


class Access(NamedTuple):
    # A whole vector at the flat index, a whole vector within a row, or an element at a time.
    kind: Literal["dense", "rows", "gather"]
    step: int | None


class Variant(NamedTuple):
    rank: int
    narrow_index: bool
    threads: int
    lanes: int
    vectors: int
    # Whether a vector may run from one row into the next.
    ragged: bool
    accesses: tuple[Access, ...]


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
        return Access("rows" if ports[n].role == "memory" and (whole or lanes == 1) else "gather", step)

    # Ports that hold an element for each index set the pace; the rest are broadcast, and come from the cache.
    full = [n for n in moving if all(geometry.strides[n])]
    lanes = vector_lanes(kernel, full)
    stored = [n for n in range(len(kernel.inputs), len(ports)) if ports[n].role == "memory"]
    while lanes > 1 and any(
        access(n, lanes).kind == "gather" for n in {*stored, *(n for n in full if geometry.inner_step(n) == 1)}
    ):
        lanes //= 2
    loaded = lanes * sum(ports[n].dtype.size for n in full if n < len(kernel.inputs))
    ragged = len(geometry.shape) > 1 and geometry.shape[-1] % lanes != 0
    variant = Variant(
        rank=len(geometry.shape),
        narrow_index=geometry.fits_32_bits,
        threads=min(THREADS, target.max_threads),
        lanes=lanes,
        vectors=min(-(-BYTES_IN_FLIGHT * (1 + ragged) // (loaded or BYTES_IN_FLIGHT)), MOST_VECTORS),
        ragged=ragged,
        accesses=tuple(access(n, lanes) for n in range(len(ports))),
    )
    groups = -(-geometry.size // (variant.threads * variant.vectors * lanes))
    return Launch.of(_source(kernel, variant, target.dialect), groups, kernel, geometry, geometry.shape)


@cache
def _source(kernel: Kernel, variant: Variant, dialect: Dialect) -> Source:
    frame = Frame(dialect, kernel, variant.rank, variant.narrow_index)
    span = variant.threads * variant.vectors * variant.lanes
    whole = [f"const Index first = start + THREAD * {variant.lanes};", *_vectors(frame, variant)]
    rest = _vectors(frame, variant._replace(lanes=1, vectors=1, ragged=False))
    body = [
        f"const Index start = (Index)GROUP * {span};",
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

    loaded = [port for port in frame.inputs if accesses[port].kind != "gather"]
    gathered = [port for port in frame.inputs if accesses[port].kind == "gather"]
    loads = [f"raw{port}[n] = {frame.load(ports[port].dtype, lanes)}(a{port}, {at(port)});" for port in loaded]
    gathers = [frame.gather(port, lanes, accesses[port].step) for port in gathered]
    if variant.ragged and gathered:
        across_rows = [*frame.coordinates("i + lane"), *(frame.read_lane(port, at(port)) for port in gathered)]
        gathers = [
            block(f"if (c[{variant.rank - 1}] + {lanes} <= (Index)p.shape[{variant.rank - 1}])", gathers),
            block("else", [unrolled("lane", lanes, across_rows)]),
        ]
    each = [
        *locate,
        *(frame.declare(port, lanes) for port in frame.inputs),
        *gathers,
        *(f"{frame.decode(ports[port], lanes)}(raw{port}[n], x{port});" for port in loaded),
        *frame.compute(lanes),
        *(frame.write(port, lanes, at(port)) for port in frame.outputs),
    ]
    return [
        *(f"{frame.vector(ports[port].dtype, lanes)} raw{port}[{variant.vectors}];" for port in loaded),
        unrolled("n", variant.vectors, [*locate, *loads]),
        unrolled("n", variant.vectors, each),
    ]
