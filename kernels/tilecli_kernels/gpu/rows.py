"""The GPU's kernels with reductions. There are no atomics, so a result repeats exactly."""

import math
from functools import cache

from tilecli_kernels import folds, ir
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.folds import Fold, Parts, Pass
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu import clusters
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.frame import Frame, Launch, Target
from tilecli_kernels.gpu.joins import Joins, combine
from tilecli_kernels.gpu.quotients import Shortcut, shortcut
from tilecli_kernels.gpu.stages import Stages
from tilecli_kernels.gpu.teams import Teams, form_teams
from tilecli_kernels.gpu.unit import Source, block, c_type, unrolled
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, input_element, scalar_argument

Names = dict[Value, str]


def plan(kernel: Kernel, geometry: Geometry, misalignments: tuple[int, ...], target: Target) -> Launch:
    teams = form_teams(kernel, geometry, misalignments, target)
    extents = (*geometry.shape[:-2], geometry.shape[-2] // teams.rows, 1)
    groups = -(-math.prod(extents) // (teams.in_a_group * teams.rounds)) * teams.groups
    return Launch.of(_source(kernel, teams, target.dialect), groups, kernel, geometry, extents)


@cache
def _source(kernel: Kernel, teams: Teams, dialect: Dialect) -> Source:
    return _RowWriter(Frame(dialect, kernel, teams.rank, teams.narrow_index), teams).source()


class _RowWriter:
    """A thread's vector `n` starts at element `i` of its row. A value of the whole row is an array over `lane` too."""

    def __init__(self, frame: Frame, teams: Teams) -> None:
        self._frame, self._teams, self._ports = frame, teams, frame.kernel.ports
        self._schedule = folds.schedule(frame.kernel, teams.moving, keeping=teams.on_chip)
        self._rows, self._own = teams.rows, "lane" if teams.across else "0"
        self._steady: Names = {scalar_argument(n, type): f"p.scalar{n}" for n, type in enumerate(frame.kernel.scalars)}
        self._kept = {value: f"kept{n}" for n, value in enumerate(self._schedule.kept)}
        self._joins = Joins(frame, teams, self._schedule)
        self._peeled = teams.peeled_by is not None
        self._loaded: set[int] = set()

    def source(self) -> Source:
        frame, teams = self._frame, self._teams
        count = teams.in_a_group * teams.rounds
        opening = [
            f"const Index teams = {' * '.join(f'(Index)p.extent[{axis}]' for axis in range(teams.rank - 1))};",
            f"const Index length = (Index)p.shape[{teams.rank - 1}];",
            f"const Index first_team = (Index)(GROUP / {teams.groups}) * {count};",
        ]
        body = [block(f"ROLLED for (int round = 0; round < {teams.rounds}; round++)", self._round())]
        if teams.staged:
            stages = Stages(frame, teams.staged, teams.threads, count * teams.size * teams.vectors * teams.lanes)
            opening.append("const Index base = first_team * length;")
            opening.append(f"const int amount = min(teams - first_team, (Index){count}) * length;")
            body = [*stages.fill(), *body, *stages.drain()]
        # To save registers, the compiler would otherwise put off half of a batch's loads.
        head = f"{'ROOMY_' * (teams.across and not teams.on_chip)}KERNEL({teams.threads})"
        head += f" {clusters.attribute(teams.groups)}" * (teams.groups > 1)
        return frame.finish("rows", teams.threads, [*self._joins.opening(), *opening, *body], head)

    def _round(self) -> list[str]:
        frame, teams = self._frame, self._teams
        body, slots = self._locate(), teams.vectors + self._peeled
        body += self._peel() if self._peeled else []
        for port in self._schedule.row_inputs:
            body += [frame.declare(port, self._rows), self._read(port, self._rows, f"row{port}")]
            self._steady |= self._element(port, self._own)
        body += [f"{frame.vector(self._ports[n].dtype, teams.lanes)} raw{n}[{teams.vectors}];" for n in teams.streamed]
        body += [f"{c_type(value.type)} {name}[{slots}][{teams.lanes}];" for value, name in self._kept.items()]
        for each in self._schedule.passes:
            body += self._walk(each)
        for port in self._schedule.row_outputs:
            results = folds.results_of(frame.kernel, port)
            lines = self._frame.assign(self._targets(port), results, self._steady)
            write = [frame.declare(port, self._rows), unrolled("lane", self._rows, lines)]
            body.append(block("if (present && member == 0)", [*write, self._write(port, self._rows, f"row{port}")]))
        return body

    def _locate(self) -> list[str]:
        """A team past the last row repeats it without writing, since every thread must reach each barrier."""
        frame, teams = self._frame, self._teams
        count = teams.in_a_group
        member, team = (f"/ {count}", f"% {count}") if teams.across else (f"% {teams.size}", f"/ {teams.size}")
        return [
            f"const int member = GROUP % {teams.groups} * {teams.threads} + THREAD {member};",
            f"const Index team = first_team + round * {count} + THREAD {team};",
            "const bool present = team < teams;",
            *frame.coordinates("present ? team : teams - 1"),
            *[f"c[{teams.rank - 2}] *= {teams.lanes};"] * teams.across,
            *(
                f"const Index row{port} = {frame.offset(port, 0)}{' - base' * (port in teams.staged)};"
                for port in range(len(self._ports))
            ),
        ]

    def _peel(self) -> list[str]:
        """Whole vectors run from `head` to `end`. A thread may have one of the other elements, at `i`."""
        teams, last = self._teams, self._teams.lanes - 1
        lines = [
            f"const Index head = -row{teams.peeled_by} & {last}, end = head + ((length - head) & ~{last});",
            "const Index i = member < head ? member : end + member - head;",
        ]
        for port in teams.streamed:
            lines.append(f"{self._frame.vector(self._ports[port].dtype, 1)} single{port};")
            lines.append(f"if (i < length) single{port} = {self._load(port, 1)};")
        return lines

    def _load(self, port: int, lanes: int) -> str:
        space, base = self._place(port)
        return f"{self._frame.load(self._ports[port].dtype, lanes, space)}({base}, {self._at(port)})"

    def _place(self, port: int) -> tuple[str, str]:
        return ("LOCAL", f"(LOCAL u8*)stage{port}") if port in self._teams.staged else ("GLOBAL", f"a{port}")

    def _at(self, port: int) -> str:
        return (
            f"row{port} + i * {self._frame.stride(port, -1, None if self._teams.across else self._teams.steps[port])}"
        )

    def _lane_at(self, port: int, at: str) -> str:
        return f"{at} + lane * {self._frame.stride(port, -1 - self._teams.across, self._teams.steps[port])}"

    def _read(self, port: int, lanes: int, at: str) -> str:
        if self._teams.whole[port]:
            return self._frame.read(self._ports[port], lanes, f"a{port}", at, f"x{port}")
        return unrolled("lane", lanes, [self._frame.read_lane(port, self._lane_at(port, at))])

    def _write(self, port: int, lanes: int, at: str) -> str:
        frame, given = self._frame, self._ports[port]
        if self._teams.whole[port]:
            space, base = self._place(port)
            return f"{frame.store(given.dtype, lanes, space)}({base}, {at}, x{port});"
        if given.role == "alarm":
            return frame.write(port, lanes, at)
        store = f"{frame.store(given.dtype, 1)}(a{port}, {self._lane_at(port, at)}, {frame.lane(port)});"
        return unrolled("lane", lanes, [store])

    def _targets(self, port: int, lane: str = "lane") -> list[str]:
        count = self._ports[port].dtype.parts
        return [f"x{port}[{lane}]" if count == 1 else f"x{port}[2 * {lane} + {part}]" for part in range(count)]

    def _element(self, port: int, lane: str) -> Names:
        return dict(zip(parts(input_element(port, self._ports[port])), self._targets(port, lane), strict=True))

    def _variables(self, fold: Fold, name: str, index: str | int = "lane", count: int | None = None) -> list[str]:
        number = self._schedule.folds.index(fold)
        return [f"{name}{number}[{part}][{index}]" for part in range(count or len(fold.terms))]

    def _declare(self, fold: Fold, name: str, length: int, initial: Parts = ()) -> list[str]:
        shape = f"[{len(initial or fold.terms)}][{length}]"
        declaration = f"{c_type(fold.type)} {name}{self._schedule.folds.index(fold)}{shape};"
        if not initial:
            return [declaration]
        targets = self._variables(fold, name, count=len(initial))
        return [declaration, unrolled("lane", length, self._frame.assign(targets, initial, {}))]

    def _walk(self, walk: Pass) -> list[str]:
        teams, lines = self._teams, list[str]()
        quick = shortcut(walk.roots(self._frame.kernel), walk.steady, walk.recalled)
        needed = dict.fromkeys([*walk.steady, *(quick.steady if quick else ())])
        if fresh := [value for value in needed if value not in self._steady]:
            names = [f"steady{len(self._steady) + n}" for n in range(len(fresh))]
            lines += [f"{c_type(value.type)} {name}[{self._rows}];" for value, name in zip(fresh, names, strict=True)]
            assigned = self._frame.assign([f"{name}[lane]" for name in names], fresh, self._steady)
            lines.append(unrolled("lane", self._rows, assigned))
            self._steady |= {value: f"{name}[{self._own}]" for value, name in zip(fresh, names, strict=True)}
        batch = [line for fold in walk.folds for line in self._declare(fold, "batch", self._rows, fold.identity)]
        ahead = [port for port in walk.reads if port in teams.streamed and port not in self._loaded]
        loads = [f"raw{port}[n] = {self._load(port, teams.lanes)};" for port in ahead]
        batch += [
            self._each_vector(body) for body in (loads, self._elements(walk, quick, teams.lanes, "raw{}[n]")) if body
        ]
        if self._peeled:
            single = [f"const int n = {teams.vectors};", *self._elements(walk, quick, 1, "single{}")]
            batch.append(block(f"if ({'first == 0 && ' * (not teams.on_chip)}i < length)", single))
        if teams.on_chip:
            self._loaded.update(ahead)
            lines += batch
        else:
            lines += [line for fold in walk.folds for line in self._declare(fold, "total", self._rows, fold.start)]
            span = teams.vectors * teams.size * (1 if teams.across else teams.lanes)
            batch += map(self._accumulate, walk.folds)
            forward = f"first = 0; first < length; first += {span}"
            # Passes alternate in direction, so that each starts where the cache is still warm.
            backward = f"first = (length - 1) / {span} * {span}; first >= 0; first -= {span}"
            lines.append(block(f"for (Index {backward if self._schedule.passes.index(walk) % 2 else forward})", batch))
        for fold in walk.folds:
            name = "batch" if teams.on_chip else "total"
            lines += self._joins.join(fold, self._variables(fold, name))
            self._steady |= zip(fold.results, self._variables(fold, name, self._own), strict=True)
        return lines

    def _each_vector(self, body: list[str]) -> str:
        teams = self._teams
        index = f"(n * {teams.size} + member) * {1 if teams.across else teams.lanes}"
        index = f"{'head + ' * self._peeled}{'first + ' * (not teams.on_chip)}{index}"
        inside = f"{f'n < {teams.certain} || ' * bool(teams.certain)}i < {'end' if self._peeled else 'length'}"
        guarded = [block(f"if ({inside})", body)] if teams.certain < teams.vectors else body
        return unrolled("n", teams.vectors, [f"const Index i = {index};", *guarded])

    def _elements(self, walk: Pass, quick: Shortcut | None, lanes: int, raw: str) -> list[str]:
        """Computes and writes one vector, and adds it to the batch."""
        frame = self._frame
        lines = [frame.declare(port, lanes) for port in (*walk.reads, *walk.writes)]
        known = self._steady | {value: f"{self._kept[value]}[n][lane]" for value in walk.recalled}
        for port in walk.reads:
            known |= self._element(port, "lane")
            if port in self._teams.streamed:
                lines.append(f"{frame.decode(self._ports[port], lanes)}({raw.format(port)}, x{port});")
            else:
                lines.append(self._read(port, lanes, self._at(port)))
        lines += [line for fold in walk.folds for line in self._declare(fold, "term", lanes)]
        targets = [f"{self._kept[value]}[n][lane]" for value in walk.keeps]
        targets += [name for fold in walk.folds for name in self._variables(fold, "term")]
        targets += [name for port in walk.writes for name in self._targets(port)]
        plain = unrolled("lane", lanes, self._frame.assign(targets, walk.roots(frame.kernel), known))
        if quick:
            doubt = ir.node("parameter", ir.BOOL, (), "doubt")
            known |= {doubt: "doubt"}
            tried = self._frame.assign([*targets, "doubt"], [*quick.roots, doubt | quick.suspicion], known)
            closer = [
                "doubt = false;",
                unrolled("lane", lanes, self._frame.assign(["doubt"], [doubt | quick.doubt], known)),
            ]
            lines += ["bool doubt = false;", unrolled("lane", lanes, tried)]
            lines.append(block("if (doubt)", [*closer, block("if (doubt)", [plain])]))
        else:
            lines.append(plain)
        for fold in walk.folds:
            batch = self._variables(fold, "batch")
            terms = [self._variables(fold, "term", lane) for lane in (["lane"] if self._teams.across else range(lanes))]
            lines.append(unrolled("lane", self._rows, [combine(frame, fold, batch, [batch, *terms], chained=1)]))
        return [*lines, *(f"if (present) {self._write(port, lanes, self._at(port))}" for port in walk.writes)]

    def _accumulate(self, fold: Fold) -> str:
        state, batch = fold.placeholders("state", len(fold.start)), fold.placeholders("batch")
        totals = self._variables(fold, "total", count=len(state))
        known = dict(zip(state + batch, totals + self._variables(fold, "batch"), strict=True))
        return unrolled("lane", self._rows, self._frame.assign(totals, fold.accumulated(state, batch), known))
