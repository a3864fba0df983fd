"""Chooses how a GPU's threads share a kernel with reductions.

A task is one row, or one vector of neighbouring rows. Some threads of a block, or a cluster of blocks, reduce each.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilecli_kernels.geometry import Geometry, ceiling_power_of_two, floor_power_of_two, leading_input, varying_ports
from tilecli_kernels.gpu.frame import Target, is_aligned, shifts_with, vector_lanes
from tilecli_kernels.ir import F64
from tilecli_kernels.kernel import Kernel
from tilecli_kernels.passes import schedule

# Smaller thread blocks wait less at the barriers between passes.
THREADS, THREADS_BETWEEN_PASSES = 256, 128
# For a long row: wide elements wait for memory and want every thread, while narrow ones want the registers.
MOST_THREADS, MOST_THREADS_IF_NARROW = 1024, 512
# What a thread loads before it computes, where a row passes through in batches. Across rows, each lane has
# a total of its own to compensate, so batches are twice as long.
BYTES_IN_FLIGHT = 64
MOST_IN_A_BATCH = 16
# The registers' bytes that a row on chip fills: of a thread by choice and at most, and of its block at most.
HELD_BYTES, MOST_HELD_BYTES, MOST_HELD_BY_A_BLOCK = 128, 256, 128 << 10
# The vectors that a thread may have; a few sizes, so that most new shapes compile nothing.
_VECTOR_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
WARP = 32
# A task of more threads than this takes a cluster of blocks, where there are clusters. No GPU promises more than eight.
LEAST_CLUSTERED, CLUSTER_THREADS, MOST_IN_A_CLUSTER = 512, 256, 8
# Rows pass through shared memory up to this length, or the second if their accesses would be under a word.
LONGEST_STAGED, LONGEST_STAGED_IF_NARROW = 64, 256
STAGED_ELEMENTS, _MOST_STAGED_BYTES = 32, 32 << 10
# So many threads fill a GPU without any two sharing a row.
_PLENTY = 1 << 19
# In vectors; a shorter row would leave many of its threads idle.
_LEAST_PEELED = 32
# Compensated totals in f64 for more rows than this would leave registers for only one thread block.
_MOST_WIDE_TOTALS = 4
_PACKED_LENGTHS = range(4 << 10, (16 << 10) + 1)


class ReductionConfig(NamedTuple):
    """A config holds all that a reduction kernel is compiled for."""

    rank: int
    narrow_index: bool
    # The length of the runs that a row is made of, as `reduction_geometry` gives it.
    run: int
    # Whether a vector's lanes are neighbouring rows, rather than neighbours in one row.
    across: bool
    # The threads of a block, and of a task. A task with more than a block has is given a cluster of blocks.
    threads: int
    task_threads: int
    lanes: int
    vectors: int
    # Whether one batch covers the row, so that it stays in registers from pass to pass.
    on_chip: bool
    # How many of a batch's vectors need no bounds check.
    certain: int
    # For rows that start anywhere: a port whose offset tells where whole vectors begin. The few elements before and
    # after those go one to a thread.
    peeled_by: int | None
    varies: tuple[bool, ...]
    # Each port's stride from lane to lane where it is compiled in, and whether its vectors are whole accesses.
    steps: tuple[int | None, ...]
    whole: tuple[bool, ...]
    # The inputs that come from memory rather than the cache, and so are loaded ahead.
    streamed: tuple[int, ...]
    # The ports that pass through shared memory.
    staged: tuple[int, ...]
    # How many staged tasks the same threads take in turn.
    rounds: int
    # How many batches are loaded at once where one input is read across rows an element at a time. Otherwise 0.
    batches: int
    # Whether a row on chip is held as it is stored, and is decoded again in each pass.
    packed: bool
    # Whether registers are capped so that a multiprocessor holds 1,024 threads, and with them several thread blocks.
    lean: bool

    @property
    def rows(self) -> int:
        """The number of rows in one task."""
        return self.lanes if self.across else 1

    @property
    def tasks_per_block(self) -> int:
        """The number of tasks that a thread block works on at once."""
        return max(self.threads // self.task_threads, 1)

    @property
    def cluster_blocks(self) -> int:
        """The number of thread blocks that share one task."""
        return max(self.task_threads // self.threads, 1)


def choose_config(
    kernel: Kernel, geometry: Geometry, run: int, misalignments: tuple[int, ...], target: Target
) -> ReductionConfig:
    ports, (*_, rows, length) = kernel.ports, geometry.shape
    *_, row_stride, step = geometry.strides[leading_input(kernel, geometry)]
    across = step != 1 and row_stride == 1 and rows > 1 and not run
    axis = len(geometry.shape) - 1 - across
    steps = tuple(geometry.inner_step(n, axis) for n in range(len(ports)))
    varies = varying_ports(geometry, run)
    full = [n for n, port in enumerate(ports) if port.role == "memory" and all(geometry.strides[n])]

    def is_whole(n: int, lanes: int) -> bool:
        others = [s for a, s in enumerate(geometry.strides[n]) if a != axis and (run or geometry.shape[a] > 1)]
        contiguous = steps[n] == 1 and is_aligned(ports[n].dtype.size, lanes, misalignments[n], others)
        return ports[n].role == "memory" and (lanes == 1 or contiguous)

    widest = lanes = vector_lanes(kernel, full)
    if not (across or run):
        lanes = _small_block_lanes(kernel, full, varies, length, lanes, is_whole) or lanes
    reductions = schedule(kernel, varies, caching=False).reductions
    if across and any(each.kind == "sum" and each.type == F64 for each in reductions):
        lanes = min(lanes, _MOST_WIDE_TOTALS)
    while lanes > 1 and ((run or geometry.shape[axis]) % lanes or not all(is_whole(n, lanes) for n in full)):
        lanes //= 2
    peeled = lanes < widest and not (across or run) and length >= _LEAST_PEELED * widest and target.max_threads >= WARP
    peeled = peeled and bool(full) and all(shifts_with(geometry, misalignments, n, full[0], widest) for n in full)
    lanes = widest if peeled else lanes
    streamed = tuple(n for n in full if n < len(kernel.inputs))
    loaded = lanes * sum(ports[n].dtype.size for n in streamed) or 16
    count = length if across else length // lanes
    batch = min(-(-BYTES_IN_FLIGHT * (1 + across) // loaded), MOST_IN_A_BATCH)
    held = lanes * _held_bytes(kernel, varies, streamed)
    # A long row would otherwise leave room for few thread blocks, and memory would idle while they compute.
    packed = not (across or peeled) and lanes == widest and _can_stay_packed(kernel, full, varies, length)
    held = loaded if packed else held
    is_short = length <= (LONGEST_STAGED_IF_NARROW if loaded < 4 else LONGEST_STAGED if held else 0)
    staged = is_short and lanes < widest and not (across or peeled or run)
    staged = staged and _can_stage(kernel, geometry, misalignments, target, full)
    threads = floor_power_of_two(min(THREADS_BETWEEN_PASSES if held or staged else THREADS, target.max_threads))
    if across:
        side_by_side = min(WARP, ceiling_power_of_two(rows // lanes))
        enough = ceiling_power_of_two(-(-_PLENTY * lanes * length // geometry.size))
        task_threads = min(max(threads // side_by_side, 1), floor_power_of_two(count // batch), enough)
    elif staged:
        batch = STAGED_ELEMENTS // lanes
        task_threads = ceiling_power_of_two(-(-count // batch))
    else:
        wanted = min(max(HELD_BYTES // held, 1), 2 * MOST_IN_A_BATCH) if held else batch
        wanted_threads = -(-count // wanted)
        # A task's loads should together fill a memory transaction.
        least = 2 * lanes if peeled else floor_power_of_two(min(count * loaded // 16, count, 4))
        most = MOST_THREADS if loaded >= 4 * lanes else MOST_THREADS_IF_NARROW
        most = floor_power_of_two(min(most, target.max_threads)) if held else threads
        task_threads = min(max(ceiling_power_of_two(wanted_threads), least), most)
        task_threads = length // lanes if lanes > widest else task_threads
        threads = max(threads, task_threads)
        if held and target.dialect.clusters and wanted_threads > LEAST_CLUSTERED:
            threads = min(max(ceiling_power_of_two(-(-wanted_threads // MOST_IN_A_CLUSTER)), CLUSTER_THREADS), most)
            task_threads = threads * min(-(-wanted_threads // threads), MOST_IN_A_CLUSTER)
    needed = -(-count // task_threads)
    room = min(MOST_HELD_BYTES, MOST_HELD_BY_A_BLOCK // min(task_threads, threads))
    on_chip = staged or needed <= (min(max(room // held, 1), _VECTOR_COUNTS[-1]) if held else batch)
    vectors = next(n for n in _VECTOR_COUNTS if n >= needed) if on_chip else batch
    filled = max(n for n in (0, *_VECTOR_COUNTS) if n <= (count - peeled) // task_threads) if on_chip else 0
    rounds = min(floor_power_of_two(BYTES_IN_FLIGHT // (vectors * loaded)), batch // vectors) if staged else 1
    # Where no vector fits across rows, a thread needs more loads in flight, and little work for each.
    is_single = across and lanes == 1 and len(streamed) == 1 and not (held or on_chip)
    is_crowded = threads == MOST_THREADS_IF_NARROW and loaded < 4 * lanes
    return ReductionConfig(
        rank=len(geometry.shape),
        narrow_index=geometry.fits_32_bits,
        run=run,
        across=across,
        threads=threads,
        task_threads=task_threads,
        lanes=lanes,
        vectors=vectors,
        on_chip=on_chip,
        certain=filled if peeled or count % (task_threads * vectors) else vectors,
        peeled_by=full[0] if peeled else None,
        varies=varies,
        steps=steps,
        whole=tuple(n in full if peeled else is_whole(n, lanes) for n in range(len(ports))),
        streamed=streamed,
        staged=tuple(full) if staged else (),
        rounds=rounds,
        batches=(2 if loaded <= 4 else 1) if is_single else 0,
        packed=packed and on_chip,
        lean=on_chip and (packed or is_crowded) and vectors * held <= HELD_BYTES,
    )


def _small_block_lanes(
    kernel: Kernel, full: list[int], varies: tuple[bool, ...], length: int, lanes: int, is_whole: Callable[..., bool]
) -> int | None:
    """Returns the lanes of a thread's one long vector, if a row is a few vectors that are scaled to a narrower type.

    Its stores then stay wide, and fewer threads repeat the row's own work, which counts most if elements come in pairs.
    """
    narrows = _narrows(kernel, full) and len(schedule(kernel, varies, caching=True).passes) > 1
    if not narrows or length not in (2 * lanes, 4 * lanes, 8 * lanes):
        return None
    longer = min(2 * lanes * kernel.ports[full[0]].dtype.parts, length)
    return longer if all(is_whole(n, longer) for n in full) else None


def _narrows(kernel: Kernel, full: list[int]) -> bool:
    read = [kernel.ports[n].dtype.size for n in full if n < len(kernel.inputs)]
    written = [kernel.ports[n].dtype.size for n in full if n >= len(kernel.inputs)]
    return bool(read and written) and max(written) < max(read)


def _can_stay_packed(kernel: Kernel, full: list[int], varies: tuple[bool, ...], length: int) -> bool:
    """Tells whether a long row of 16-bit elements is scaled to bytes, with nothing else held between its two passes."""
    planned, read = schedule(kernel, varies, caching=True), [n for n in full if n < len(kernel.inputs)]
    is_plain = [list(each.reads) for each in planned.passes] == [read, read] and len(planned.reductions) == 1
    is_plain = is_plain and not planned.cached and [kernel.ports[n].dtype.size for n in read] == [2]
    return is_plain and _narrows(kernel, full) and length in _PACKED_LENGTHS


def _can_stage(
    kernel: Kernel, geometry: Geometry, misalignments: tuple[int, ...], target: Target, full: list[int]
) -> bool:
    """Tells whether a thread block's rows are one aligned run in each of these ports."""
    nbytes = THREADS_BETWEEN_PASSES * STAGED_ELEMENTS * sum(kernel.ports[n].dtype.size for n in full)
    return (
        len(geometry.shape) == 2
        and all(geometry.is_dense(n) and not misalignments[n] for n in full)
        and 0 < nbytes <= min(_MOST_STAGED_BYTES, target.shared_bytes * 3 // 4)
        and target.max_threads >= THREADS_BETWEEN_PASSES
    )


def _held_bytes(kernel: Kernel, varies: tuple[bool, ...], streamed: tuple[int, ...]) -> int:
    """Returns the most bytes that an element holds in registers between two passes, or 0 if there is one pass."""
    passes = schedule(kernel, varies, caching=True).passes

    def between(cut: int) -> int:
        ports = {port for later in passes[cut:] for port in later.reads if port in streamed}
        cached = {v for later in passes[cut:] for v in later.reused} & {v for each in passes[:cut] for v in each.caches}
        return max(sum(kernel.ports[port].dtype.size for port in ports) + sum(v.type.bits // 8 for v in cached), 4)

    return max(map(between, range(1, len(passes))), default=0)
