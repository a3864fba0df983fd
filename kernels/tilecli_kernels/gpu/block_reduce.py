"""Combines the partial results of a task's threads: by warp shuffles, in shared memory, and across a cluster."""

from collections.abc import Sequence

from tilecli_kernels import ir
from tilecli_kernels.folds import Fold
from tilecli_kernels.gpu import clusters
from tilecli_kernels.gpu.frame import Frame
from tilecli_kernels.gpu.reduction_config import WARP, ReductionConfig
from tilecli_kernels.gpu.unit import block, c_type, unrolled
from tilecli_kernels.passes import Schedule

# The partial results that each thread reads from shared memory between two barriers, for each lane.
_RADIX = 16
_PARTIALS_BYTES = 8 << 10
_EXCHANGE = "exchange_i32"


def combine(
    frame: Frame, reduction: Fold, targets: Sequence[str], operands: Sequence[Sequence[str]], chained: int = 0
) -> str:
    """Returns C that combines the operands as a tree. The first `chained` of them, none or one, join at the top."""
    values = [reduction.placeholders(n) for n in range(len(operands))]
    known = {v: name for each, names in zip(values, operands, strict=True) for v, name in zip(each, names, strict=True)}
    tree = reduction.combined([*values[:chained], reduction.combined(values[chained:])])
    return block("", frame.assign(targets, tree, known)).lstrip()


class BlockReduce:
    """In each method, `own` names the parts of a thread's result for the row `lane`."""

    def __init__(self, frame: Frame, config: ReductionConfig, schedule: Schedule) -> None:
        self._frame, self._config, self._schedule = frame, config, schedule
        self._buffers: dict[str, None] = {}

    def opening(self) -> list[str]:
        """Returns what the reductions written so far need at the kernel's start."""
        config = self._config
        sizes = [
            config.task_threads // WARP * len(reduction.terms) * reduction.type.bits // 8
            for reduction in self._schedule.reductions
        ]
        return [*self._buffers, *(clusters.init_barriers(self._frame, sizes) if config.cluster_blocks > 1 else ())]

    def reduce(self, reduction: Fold, own: list[str]) -> list[str]:
        return self._in_cluster(reduction, own) if self._config.cluster_blocks > 1 else self._in_block(reduction, own)

    def _declare(self, reduction: Fold, buffers: list[str], rows: int, columns: int) -> None:
        self._buffers |= dict.fromkeys(
            f"SHARED {c_type(reduction.type)} {buffer}[{rows}][{columns}];" for buffer in buffers
        )

    def _in_block(self, reduction: Fold, own: list[str]) -> list[str]:
        """Reduces by shuffles, then through shared memory. After the last pass only one thread needs the result."""
        config, shuffles = self._config, _EXCHANGE in self._frame.dialect.routines
        distance = config.tasks_per_block if config.across else 1
        end = distance * config.task_threads
        lines = self._butterfly(reduction, own, distance, min(end, WARP)) if shuffles else []
        distance = max(distance, WARP) if shuffles else distance
        at_once = min(_PARTIALS_BYTES * 8 // (config.threads * reduction.type.bits), config.rows)
        each_lane = f"UNROLL for (int lane = from; lane < from + {at_once}; lane++)"
        while distance < end:
            radix, buffers = (
                min(end // distance, _RADIX),
                [f"buffer{part}_{reduction.type.name}" for part in range(len(own))],
            )
            self._declare(reduction, buffers, at_once, config.threads)
            posts = [f"{buffer}[lane - from][THREAD] = {name};" for buffer, name in zip(buffers, own, strict=True)]
            # Where a whole warp works on one task, its threads read one partial result each.
            spread = shuffles and not config.across
            picks = [f"THREAD % {radix}"] if spread else map(str, range(radix))
            places = [f"(THREAD & ~{(radix - 1) * distance}) + {pick} * {distance}" for pick in picks]
            posted = [[f"{buffer}[lane - from][{at}]" for buffer in buffers] for at in places]
            joined = block(each_lane, [combine(self._frame, reduction, own, posted)])
            if reduction in self._schedule.passes[-1].reductions and not spread:
                joined = block(f"if (!(THREAD & {(radix - 1) * distance}))", [joined])
            turn = [block(each_lane, posts), "BARRIER();", joined, "BARRIER();"]
            lines.append(block(f"UNROLL for (int from = 0; from < {config.rows}; from += {at_once})", turn))
            lines += self._butterfly(reduction, own, 1, radix) if spread else []
            distance *= radix
        return lines

    def _in_cluster(self, reduction: Fold, own: list[str]) -> list[str]:
        """Each warp sends its result to every block, and then combines those of all the warps."""
        frame, config, reductions = self._frame, self._config, self._schedule.reductions
        number, warps, thread = reductions.index(reduction), config.task_threads // WARP, f"THREAD % {WARP}"
        buffers = [f"buffer{number}_{part}" for part in range(len(own))]
        self._declare(reduction, buffers, config.rows, warps)
        sends = (
            clusters.send(frame, reduction.type, number, f"{buffer}[lane][task_thread / {WARP}]", name, thread)
            for buffer, name in zip(buffers, own, strict=True)
        )
        taken = combine(frame, reduction, own, [own, [f"{buffer}[lane][warp]" for buffer in buffers]])
        each_warp = [f"const int warp = {thread} + n * {WARP};", f"if (warp < {warps}) {taken}"]
        exchange = [
            *[clusters.ALL_OPEN] * (number == 0),
            block(f"if ({thread} < {config.cluster_blocks})", sends),
            clusters.wait_for(frame, number),
            *frame.assign(own, reduction.identity, {}),
            unrolled("n", -(-warps // WARP), each_warp),
        ]
        within_warp = self._butterfly(reduction, own, 1, WARP)
        return [*within_warp, unrolled("lane", config.rows, exchange), *within_warp]

    def _butterfly(self, reduction: Fold, own: list[str], distance: int, end: int) -> list[str]:
        if distance >= end:
            return []
        others = [f"other{part}" for part in range(len(own))]
        step = [
            f"const {c_type(reduction.type)} {other} = {self._exchange(reduction.type)}({name}, {distance} << step);"
            for other, name in zip(others, own, strict=True)
        ]
        step.append(combine(self._frame, reduction, own, [own, others]))
        return [unrolled("lane", self._config.rows, [unrolled("step", (end // distance).bit_length() - 1, step)])]

    def _exchange(self, type: ir.Type) -> str:
        """`T exchange(T value, distance)` gives the value of the thread whose number differs by that bit."""
        frame = self._frame
        word = frame.function("u32", _EXCHANGE, ["u32 a0", "u32 a1"], [frame.dialect.routines[_EXCHANGE]])
        result = f"as_float({word}(as_uint(x), bit))"
        if type == ir.F64:
            result = f"as_double((u64){word}(as_ulong(x) >> 32, bit) << 32 | {word}((u32)as_ulong(x), bit))"
        return frame.function(type.name, f"exchange_{type.name}", [f"{type.name} x", "u32 bit"], [f"return {result};"])
