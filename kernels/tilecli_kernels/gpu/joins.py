"""How the threads of a team join their partial results."""

from collections.abc import Sequence

from tilecli_kernels import ir
from tilecli_kernels.folds import Fold, Schedule
from tilecli_kernels.gpu import clusters
from tilecli_kernels.gpu.frame import Frame
from tilecli_kernels.gpu.teams import WARP, Teams
from tilecli_kernels.gpu.unit import block, c_type, unrolled

# The partial results that each thread reads from shared memory between two barriers, for each lane.
_RADIX = 16
_BOARD_BYTES = 8 << 10
_EXCHANGE = "exchange_i32"


def combine(
    frame: Frame, fold: Fold, targets: Sequence[str], operands: Sequence[Sequence[str]], chained: int = 0
) -> str:
    """A tree over the operands; the first `chained` of them, none or one, join at the top."""
    values = [fold.placeholders(n) for n in range(len(operands))]
    known = {v: name for each, names in zip(values, operands, strict=True) for v, name in zip(each, names, strict=True)}
    tree = fold.combined([*values[:chained], fold.combined(values[chained:])])
    return block("", frame.assign(targets, tree, known)).lstrip()


class Joins:
    """In each method, `own` names the parts of a thread's result for the row `lane`."""

    def __init__(self, frame: Frame, teams: Teams, schedule: Schedule) -> None:
        self._frame, self._teams, self._schedule = frame, teams, schedule
        self._boards: dict[str, None] = {}

    def opening(self) -> list[str]:
        """What the joins written so far need at the kernel's start."""
        teams = self._teams
        sizes = [teams.size // WARP * len(fold.terms) * fold.type.bits // 8 for fold in self._schedule.folds]
        return [*self._boards, *(clusters.open_boards(self._frame, sizes) if teams.groups > 1 else ())]

    def join(self, fold: Fold, own: list[str]) -> list[str]:
        return self._in_cluster(fold, own) if self._teams.groups > 1 else self._in_group(fold, own)

    def _declare(self, fold: Fold, boards: list[str], rows: int, columns: int) -> None:
        self._boards |= dict.fromkeys(f"SHARED {c_type(fold.type)} {board}[{rows}][{columns}];" for board in boards)

    def _in_group(self, fold: Fold, own: list[str]) -> list[str]:
        """By shuffles within a warp, then through shared memory. After the last pass only member 0 needs the result."""
        teams, shuffles = self._teams, _EXCHANGE in self._frame.dialect.routines
        distance = teams.in_a_group if teams.across else 1
        end = distance * teams.size
        lines = self._butterfly(fold, own, distance, min(end, WARP)) if shuffles else []
        distance = max(distance, WARP) if shuffles else distance
        at_once = min(_BOARD_BYTES * 8 // (teams.threads * fold.type.bits), teams.rows)
        each_lane = f"UNROLL for (int lane = from; lane < from + {at_once}; lane++)"
        while distance < end:
            radix, boards = min(end // distance, _RADIX), [f"board{part}_{fold.type.name}" for part in range(len(own))]
            self._declare(fold, boards, at_once, teams.threads)
            posts = [f"{board}[lane - from][THREAD] = {name};" for board, name in zip(boards, own, strict=True)]
            # Where a whole warp is of one team, its threads read one partial result each.
            spread = shuffles and not teams.across
            picks = [f"THREAD % {radix}"] if spread else map(str, range(radix))
            places = [f"(THREAD & ~{(radix - 1) * distance}) + {pick} * {distance}" for pick in picks]
            posted = [[f"{board}[lane - from][{at}]" for board in boards] for at in places]
            joined = block(each_lane, [combine(self._frame, fold, own, posted)])
            if fold in self._schedule.passes[-1].folds and not spread:
                joined = block(f"if (!(THREAD & {(radix - 1) * distance}))", [joined])
            turn = [block(each_lane, posts), "BARRIER();", joined, "BARRIER();"]
            lines.append(block(f"UNROLL for (int from = 0; from < {teams.rows}; from += {at_once})", turn))
            lines += self._butterfly(fold, own, 1, radix) if spread else []
            distance *= radix
        return lines

    def _in_cluster(self, fold: Fold, own: list[str]) -> list[str]:
        """Each warp sends its result to every group, and then joins those of all the warps."""
        frame, teams, folds = self._frame, self._teams, self._schedule.folds
        number, warps, thread = folds.index(fold), teams.size // WARP, f"THREAD % {WARP}"
        boards = [f"board{number}_{part}" for part in range(len(own))]
        self._declare(fold, boards, teams.rows, warps)
        sends = (
            clusters.send(frame, fold.type, number, f"{board}[lane][member / {WARP}]", name, thread)
            for board, name in zip(boards, own, strict=True)
        )
        taken = combine(frame, fold, own, [own, [f"{board}[lane][warp]" for board in boards]])
        each_warp = [f"const int warp = {thread} + n * {WARP};", f"if (warp < {warps}) {taken}"]
        exchange = [
            *[clusters.ALL_OPEN] * (number == 0),
            block(f"if ({thread} < {teams.groups})", sends),
            clusters.await_board(frame, number),
            *frame.assign(own, fold.identity, {}),
            unrolled("n", -(-warps // WARP), each_warp),
        ]
        within_warp = self._butterfly(fold, own, 1, WARP)
        return [*within_warp, unrolled("lane", teams.rows, exchange), *within_warp]

    def _butterfly(self, fold: Fold, own: list[str], distance: int, end: int) -> list[str]:
        if distance >= end:
            return []
        others = [f"other{part}" for part in range(len(own))]
        step = [
            f"const {c_type(fold.type)} {other} = {self._exchange(fold.type)}({name}, {distance} << step);"
            for other, name in zip(others, own, strict=True)
        ]
        step.append(combine(self._frame, fold, own, [own, others]))
        return [unrolled("lane", self._teams.rows, [unrolled("step", (end // distance).bit_length() - 1, step)])]

    def _exchange(self, type: ir.Type) -> str:
        """`T exchange(T value, distance)` gives the value of the thread whose number differs by that bit."""
        frame = self._frame
        word = frame.function("u32", _EXCHANGE, ["u32 a0", "u32 a1"], [frame.dialect.routines[_EXCHANGE]])
        result = f"as_float({word}(as_uint(x), bit))"
        if type == ir.F64:
            result = f"as_double((u64){word}(as_ulong(x) >> 32, bit) << 32 | {word}((u32)as_ulong(x), bit))"
        return frame.function(type.name, f"exchange_{type.name}", [f"{type.name} x", "u32 bit"], [f"return {result};"])
