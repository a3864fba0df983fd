"""The GPU's kernels with reductions. There are no atomics, so a result repeats exactly."""

import math
from functools import cache

from tilecli_kernels import ir, passes
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.folds import Fold, Parts
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu import clusters
from tilecli_kernels.gpu.block_reduce import BlockReduce, combine
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.fast_division import FastDivision, fast_division
from tilecli_kernels.gpu.frame import Frame, Launch, Target
from tilecli_kernels.gpu.reduction_config import ReductionConfig, choose_config
from tilecli_kernels.gpu.staging import Staging
from tilecli_kernels.gpu.unit import Source, block, c_type, unrolled
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel, input_element, scalar_argument
from tilecli_kernels.passes import Pass

Names = dict[Value, str]


def plan(kernel: Kernel, geometry: Geometry, run: int, misalignments: tuple[int, ...], target: Target) -> Launch:
    config = choose_config(kernel, geometry, run, misalignments, target)
    extents = (*geometry.shape[:-2], geometry.shape[-2] // config.rows, 1)
    blocks = -(-math.prod(extents) // (config.tasks_per_block * config.rounds)) * config.cluster_blocks
    return Launch.of(_source(kernel, config, target.dialect), blocks, kernel, geometry, extents)


@cache
def _source(kernel: Kernel, config: ReductionConfig, dialect: Dialect) -> Source:
    return _RowWriter(Frame(dialect, kernel, config.rank, config.narrow_index), config).source()


class _RowWriter:
    """A thread's vector `n` starts at element `i` of its row. A value of the whole row is an array over `lane` too."""

    def __init__(self, frame: Frame, config: ReductionConfig) -> None:
        self._frame, self._config, self._ports = frame, config, frame.kernel.ports
        self._schedule = passes.schedule(frame.kernel, config.varies, caching=config.on_chip)
        self._rows, self._own = config.rows, "lane" if config.across else "0"
        self._uniform: Names = {scalar_argument(n, type): f"p.scalar{n}" for n, type in enumerate(frame.kernel.scalars)}
        self._cached = {value: f"cached{n}" for n, value in enumerate(self._schedule.cached)}
        self._block_reduce = BlockReduce(frame, config, self._schedule)
        self._peeled = config.peeled_by is not None
        self._loaded: set[int] = set()

    def source(self) -> Source:
        frame, config = self._frame, self._config
        count = config.tasks_per_block * config.rounds
        opening = [
            f"const Index tasks = {' * '.join(f'(Index)p.extent[{axis}]' for axis in range(config.rank - 1))};",
            f"const Index length = (Index)p.shape[{config.rank - 1}];",
            f"const Index first_task = (Index)(GROUP / {config.cluster_blocks}) * {count};",
        ]
        body = [block(f"ROLLED for (int round = 0; round < {config.rounds}; round++)", self._round())]
        if config.staged:
            staging = Staging(
                frame, config.staged, config.threads, count * config.task_threads * config.vectors * config.lanes
            )
            opening.append("const Index base = first_task * length;")
            opening.append(f"const int amount = min(tasks - first_task, (Index){count}) * length;")
            body = [*staging.fill(), *body, *staging.drain()]
        # To save registers, the compiler would otherwise put off half of a batch's loads.
        head = f"{'ROOMY_' * (config.across and not config.on_chip)}KERNEL({config.threads})"
        head = f"LEAN_KERNEL({config.threads})" if config.lean else head
        head += f" {clusters.attribute(config.cluster_blocks)}" * (config.cluster_blocks > 1)
        return frame.finish("rows", config.threads, [*self._block_reduce.opening(), *opening, *body], head)

    def _round(self) -> list[str]:
        frame, config = self._frame, self._config
        body, slots = self._locate(), config.vectors + self._peeled
        body += self._peel() if self._peeled else []
        for port in self._schedule.row_inputs:
            body += [frame.declare(port, self._rows), self._read(port, self._rows, f"row{port}")]
            self._uniform |= self._element(port, self._own)
        body += [
            f"{frame.vector(self._ports[n].dtype, config.lanes)} raw{n}[{config.vectors}];" for n in config.streamed
        ]
        body += [f"{c_type(value.type)} {name}[{slots}][{config.lanes}];" for value, name in self._cached.items()]
        for each in self._schedule.passes:
            body += self._emit_pass(each)
        for port in self._schedule.row_outputs:
            results = passes.results_of(frame.kernel, port)
            lines = self._frame.assign(self._targets(port), results, self._uniform)
            write = [frame.declare(port, self._rows), unrolled("lane", self._rows, lines)]
            body.append(
                block("if (present && task_thread == 0)", [*write, self._write(port, self._rows, f"row{port}")])
            )
        return body

    def _locate(self) -> list[str]:
        """Threads past the last task repeat it without writing, since every thread must reach each barrier."""
        frame, config = self._frame, self._config
        count = config.tasks_per_block
        task_thread, task = (
            (f"/ {count}", f"% {count}") if config.across else (f"% {config.task_threads}", f"/ {config.task_threads}")
        )
        return [
            f"const int task_thread = GROUP % {config.cluster_blocks} * {config.threads} + THREAD {task_thread};",
            f"const Index task = first_task + round * {count} + THREAD {task};",
            "const bool present = task < tasks;",
            *frame.coordinates("present ? task : tasks - 1"),
            *[f"c[{config.rank - 2}] *= {config.lanes};"] * config.across,
            *(
                f"const Index row{port} = {frame.offset(port, 0)}{' - base' * (port in config.staged)};"
                for port in range(len(self._ports))
            ),
        ]

    def _peel(self) -> list[str]:
        """Whole vectors run from `head` to `end`. A thread may have one of the other elements, at `i`."""
        config, last = self._config, self._config.lanes - 1
        lines = [
            f"const Index head = -row{config.peeled_by} & {last}, end = head + ((length - head) & ~{last});",
            "const Index i = task_thread < head ? task_thread : end + task_thread - head;",
        ]
        for port in config.streamed:
            lines.append(f"{self._frame.vector(self._ports[port].dtype, 1)} single{port};")
            lines.append(f"if (i < length) single{port} = {self._load(port, 1)};")
        return lines

    def _load(self, port: int, lanes: int) -> str:
        space, base = self._place(port)
        return f"{self._frame.load(self._ports[port].dtype, lanes, space)}({base}, {self._at(port)})"

    def _place(self, port: int) -> tuple[str, str]:
        return ("LOCAL", f"(LOCAL u8*)stage{port}") if port in self._config.staged else ("GLOBAL", f"a{port}")

    def _at(self, port: int) -> str:
        frame, config = self._frame, self._config
        step = frame.stride(port, -1, None if config.across else config.steps[port])
        if run := config.run:
            band, within = (f"(Index)((u32)i {op} {run})" for op in "/%")  # a signed division costs more
            if config.task_threads * config.lanes % run == 0:  # then a thread keeps its place within the runs
                own = f"(u32)task_thread * {config.lanes}"
                band, within = f"(Index)(((u32)i - {own}) / {run} + {own} / {run})", f"(Index)({own} % {run})"
            return f"row{port} + {band} * {frame.stride(port, 0)} + {within} * {step}"
        return f"row{port} + i * {step}"

    def _lane_at(self, port: int, at: str) -> str:
        return f"{at} + lane * {self._frame.stride(port, -1 - self._config.across, self._config.steps[port])}"

    def _read(self, port: int, lanes: int, at: str) -> str:
        if self._config.whole[port]:
            return self._frame.read(self._ports[port], lanes, f"a{port}", at, f"x{port}")
        return unrolled("lane", lanes, [self._frame.read_lane(port, self._lane_at(port, at))])

    def _write(self, port: int, lanes: int, at: str) -> str:
        frame, given = self._frame, self._ports[port]
        if self._config.whole[port]:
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

    def _variables(self, reduction: Fold, name: str, index: str | int = "lane", count: int | None = None) -> list[str]:
        number = self._schedule.reductions.index(reduction)
        return [f"{name}{number}[{part}][{index}]" for part in range(count or len(reduction.terms))]

    def _declare(self, reduction: Fold, name: str, length: int, initial: Parts = ()) -> list[str]:
        shape = f"[{len(initial or reduction.terms)}][{length}]"
        declaration = f"{c_type(reduction.type)} {name}{self._schedule.reductions.index(reduction)}{shape};"
        if not initial:
            return [declaration]
        targets = self._variables(reduction, name, count=len(initial))
        return [declaration, unrolled("lane", length, self._frame.assign(targets, initial, {}))]

    def _emit_pass(self, row_pass: Pass) -> list[str]:
        config, lines = self._config, list[str]()
        fast = fast_division(row_pass.roots(self._frame.kernel), row_pass.uniform, row_pass.reused)
        needed = dict.fromkeys([*row_pass.uniform, *(fast.uniform if fast else ())])
        if fresh := [value for value in needed if value not in self._uniform]:
            names = [f"uniform{len(self._uniform) + n}" for n in range(len(fresh))]
            lines += [f"{c_type(value.type)} {name}[{self._rows}];" for value, name in zip(fresh, names, strict=True)]
            assigned = self._frame.assign([f"{name}[lane]" for name in names], fresh, self._uniform)
            lines.append(unrolled("lane", self._rows, assigned))
            self._uniform |= {value: f"{name}[{self._own}]" for value, name in zip(fresh, names, strict=True)}
        batch = self._start_batch(row_pass)
        ahead = [port for port in row_pass.reads if port in config.streamed and port not in self._loaded]
        loads = [f"raw{port}[n] = {self._load(port, config.lanes)};" for port in ahead]
        batch += [
            self._each_vector(body)
            for body in (loads, self._elements(row_pass, fast, config.lanes, "raw{}[n]"))
            if body
        ]
        if self._peeled:
            single = [f"const int n = {config.vectors};", *self._elements(row_pass, fast, 1, "single{}")]
            batch.append(block(f"if ({'first == 0 && ' * (not config.on_chip)}i < length)", single))
        if config.on_chip:
            lines += map(self._disguise, self._loaded) if config.packed else ()
            self._loaded.update(ahead)
            lines += batch
        else:
            lines += [
                line
                for reduction in row_pass.reductions
                for line in self._declare(reduction, "total", self._rows, reduction.start)
            ]
            span = config.vectors * config.task_threads * (1 if config.across else config.lanes)
            batch += map(self._accumulate, row_pass.reductions)
            forward = f"first = 0; first < length; first += {span}"
            # Passes alternate in direction, so that each starts where the cache is still warm.
            backward = f"first = (length - 1) / {span} * {span}; first >= 0; first -= {span}"
            loop = block(f"for (Index {backward if self._schedule.passes.index(row_pass) % 2 else forward})", batch)
            lines += self._walk_down(row_pass, fast) if config.batches else [loop]
        for reduction in row_pass.reductions:
            name = "batch" if config.on_chip else "total"
            lines += self._block_reduce.reduce(reduction, self._variables(reduction, name))
            self._uniform |= zip(reduction.results, self._variables(reduction, name, self._own), strict=True)
        return lines

    def _start_batch(self, row_pass: Pass) -> list[str]:
        declared = (self._declare(each, "batch", self._rows, each.identity) for each in row_pass.reductions)
        return [line for lines in declared for line in lines]

    def _disguise(self, port: int) -> str:
        """Changes no bit, as a size is never negative. The compiler cannot tell, so it keeps no decoded values."""
        words = self._config.lanes * self._ports[port].dtype.size // 4
        each_word = unrolled("k", words, [f"raw{port}[n].word[k] ^= (u32)(p.size >> 63);"])
        return self._each_vector([each_word])

    def _walk_down(self, row_pass: Pass, fast: FastDivision | None) -> list[str]:
        """Loads several batches at once, and adds them one by one. Only the row's last ones check their bounds."""
        frame, config, (port,) = self._frame, self._config, self._config.streamed
        dtype, count, apart = self._ports[port].dtype, config.batches * config.vectors, config.task_threads
        load, step = f"ahead[n] = {frame.load(dtype, 1)}", frame.stride(port, -1)
        in_turn = [f"{load}(from, 0);", f"from += (i64){step} * {apart * dtype.size};", "SETTLE(from);"]
        # Past the end a load reads the row's last element, since loads under conditions would wait for each other.
        clamped = [f"{load}(from, {step} * min((Index)(n * {apart}), length - 1 - first));"]
        element = [f"const Index i = first + n * {apart};", *self._elements(row_pass, fast, 1, "ahead[n]")]

        def turn(loads: list[str], inside: str) -> list[str]:
            each = [f"const int n = b * {config.vectors} + k;", block(f"if ({inside})", element)]
            batch = [*self._start_batch(row_pass), unrolled("k", config.vectors, each)]
            return [
                f"GLOBAL const u8* from = a{port} + (i64)(row{port} + first * {step}) * {dtype.size};",
                f"{frame.vector(dtype, 1)} ahead[{count}];",
                "SETTLE(from);",
                unrolled("n", count, loads),
                unrolled("b", config.batches, [*batch, *map(self._accumulate, row_pass.reductions)]),
            ]

        return [
            "Index first = task_thread;",
            block(
                f"ROLLED for (; first + {(count - 1) * apart} < length; first += {count * apart})",
                turn(in_turn, "true"),
            ),
            block("if (first < length)", turn(clamped, f"n * {apart} < length - first")),
        ]

    def _each_vector(self, body: list[str]) -> str:
        config = self._config
        index = f"(n * {config.task_threads} + task_thread) * {1 if config.across else config.lanes}"
        index = f"{'head + ' * self._peeled}{'first + ' * (not config.on_chip)}{index}"
        inside = f"{f'n < {config.certain} || ' * bool(config.certain)}i < {'end' if self._peeled else 'length'}"
        guarded = [block(f"if ({inside})", body)] if config.certain < config.vectors else body
        return unrolled("n", config.vectors, [f"const Index i = {index};", *guarded])

    def _elements(self, row_pass: Pass, fast: FastDivision | None, lanes: int, raw: str) -> list[str]:
        """Computes and writes one vector, and adds it to the batch."""
        frame = self._frame
        lines = [frame.declare(port, lanes) for port in (*row_pass.reads, *row_pass.writes)]
        known = self._uniform | {value: f"{self._cached[value]}[n][lane]" for value in row_pass.reused}
        for port in row_pass.reads:
            known |= self._element(port, "lane")
            if port in self._config.streamed:
                lines.append(f"{frame.decode(self._ports[port], lanes)}({raw.format(port)}, x{port});")
            else:
                lines.append(self._read(port, lanes, self._at(port)))
        lines += [line for reduction in row_pass.reductions for line in self._declare(reduction, "term", lanes)]
        targets = [f"{self._cached[value]}[n][lane]" for value in row_pass.caches]
        targets += [name for reduction in row_pass.reductions for name in self._variables(reduction, "term")]
        targets += [name for port in row_pass.writes for name in self._targets(port)]
        if fast:
            quotients = {division: f"quotient{n}[lane]" for n, division in enumerate(fast.quotients)}
            lines += [f"f32 quotient{n}[{lanes}];" for n in range(len(quotients))]
            lines += self._divide(fast, [*quotients.values()], lanes, known)
            known |= quotients
        lines.append(unrolled("lane", lanes, frame.assign(targets, row_pass.roots(frame.kernel), known)))
        for reduction in row_pass.reductions:
            batch = self._variables(reduction, "batch")
            terms = [
                self._variables(reduction, "term", lane) for lane in (["lane"] if self._config.across else range(lanes))
            ]
            lines.append(unrolled("lane", self._rows, [combine(frame, reduction, batch, [batch, *terms], chained=1)]))
        return [*lines, *(f"if (present) {self._write(port, lanes, self._at(port))}" for port in row_pass.writes)]

    def _divide(self, fast: FastDivision, targets: list[str], lanes: int, known: Names) -> list[str]:
        """Sets a vector's quotients by the fast forms, and again by plain division if any of them is unsafe."""
        unsafe = ir.node("parameter", ir.BOOL, (), "unsafe")

        def each_lane(targets: list[str], values: list[Value]) -> str:
            return unrolled("lane", lanes, self._frame.assign(targets, values, known | {unsafe: "unsafe"}))

        tried = each_lane([*targets, "unsafe"], [*fast.quotients.values(), unsafe | fast.may_be_unsafe])
        closer = ["unsafe = false;", each_lane(["unsafe"], [unsafe | fast.is_unsafe])]
        plain = block("if (unsafe)", [each_lane(targets, [*fast.quotients])])
        return ["bool unsafe = false;", tried, block("if (unsafe)", [*closer, plain])]

    def _accumulate(self, reduction: Fold) -> str:
        state, batch = reduction.placeholders("state", len(reduction.start)), reduction.placeholders("batch")
        totals = self._variables(reduction, "total", count=len(state))
        known = dict(zip(state + batch, totals + self._variables(reduction, "batch"), strict=True))
        return unrolled("lane", self._rows, self._frame.assign(totals, reduction.accumulated(state, batch), known))
