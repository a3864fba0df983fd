"""Brings a problem to the device in pieces that fit: whole, a few matrices of a batch at a time, or by panels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilecli.matrix import blocks, elements, resident, split_k, structure
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import ALL, LONGEST, Factor, Problem, Product, Solve, is_same, runs_by_rows, with_factors
from tilecli.runtime import chunks
from tilecli.runtime.executor import Executor
from tilecli.views import View

Extents = tuple[int, int, int]
Whole = Callable[[Engine, Problem], None]
ByPanels = Callable[[Executor, Problem, int], None]

# Of each matrix, at most: the operand itself, and two more as it is converted, filled out, split or summed.
_COPIES = 3
# Products times their bytes: a few seconds' worth, which leaves panels large enough for BLAS's full speed.
_WORK_FOR_A_CORE = 1 << 38
# A product that streams along K keeps its partial sums in this many bytes at most.
_MOST_SUM_BYTES = 64 << 20


def multiply(executor: Executor, product: Product, *, paired: bool = False) -> None:
    """Computes a product wherever its views lie. `paired` adds `product.opposite()`."""
    if paired:
        _fit(executor, product, partial(resident.multiply, paired=True), partial(_multiply_by_panels, paired=True))
    elif length := _streamed_depth(executor, product):
        _stream_depth(executor, product, length)
    else:
        _fit(executor, product, resident.multiply, _multiply_by_panels)


def solve(executor: Executor, problem: Solve) -> None:
    _fit(executor, problem, resident.solve, _solve_by_panels)


def _fit(executor: Executor, problem: Problem, whole: Whole[Problem], by_panels: ByPanels[Problem]) -> None:
    """Offers the executor the problem whole, and in pieces for any budget."""
    views, whole = problem.views, partial(_whole_and_shown, executor, whole) if executor.on_result else whole
    matrices = math.prod(views[0].shape[:-2])
    brief = matrices <= _how_many_in_time(executor, problem, problem.extents)

    def where_it_lies() -> None:
        engine = executor.device.matrix_engine()
        engine.resident = True
        whole(engine, problem)

    def in_pieces(budget: int) -> None:
        if not brief and executor.is_small(sum(view.nbytes for view in views), budget):
            # There is room to read the operands once, rather than for each panel.
            _in_pieces(executor, _fetched(executor, problem, views[2]), budget * 3 // 4, whole, by_panels)
        else:
            _in_pieces(executor, problem, budget, whole, by_panels)

    executor.fit(views, where_it_lies if brief else None, in_pieces, _footprint(problem, problem.extents) * matrices)


def _whole_and_shown(executor: Executor, whole: Whole[Problem], engine: Engine, problem: Problem) -> None:
    whole(engine, problem)
    _show(executor, problem.views[2])


def _show(executor: Executor, piece: View) -> None:
    if executor.on_result:
        executor.on_result(piece)


def _footprint(problem: Problem, extents: Extents) -> int:
    rows, columns, depth = extents
    return _COPIES * problem.working.size * (rows * depth + depth * columns + rows * columns)


def _how_many_in_time(executor: Executor, problem: Problem, extents: Extents) -> int:
    """Returns how many pieces may go as one, as a call of the CPU's BLAS shows no progress and hears no Ctrl-C."""
    device, working = executor.device, problem.working
    if max(extents) > LONGEST:
        return 0
    if device.info.is_gpu:
        return LONGEST
    return min(_WORK_FOR_A_CORE * device.workers // (math.prod(extents) * working.size * working.parts or 1), LONGEST)


def _how_many(executor: Executor, problem: Problem, extents: Extents, budget: int) -> int:
    """Returns how many pieces of these extents fit at once."""
    rows, columns, depth = extents
    largest = 2 * problem.working.size * max(rows * depth, depth * columns, rows * columns)
    room = min(budget // _footprint(problem, extents), executor.device.largest_buffer() // largest)
    return min(room, _how_many_in_time(executor, problem, extents))


def _in_pieces(
    executor: Executor, problem: Problem, budget: int, whole: Whole[Problem], by_panels: ByPanels[Problem]
) -> None:
    device, views = executor.device, problem.views
    batch, room = views[0].shape[:-2], _how_many(executor, problem, problem.extents, budget)
    moved = [view for view in views if not executor.holds(view)]
    small = _footprint(problem, problem.extents) <= _COPIES * device.chunk_bytes and room >= device.workers
    if small and math.prod(batch) > 1 and len(moved) == len(views):
        _stream(replace(executor, memory=budget // _COPIES), problem, whole)
        return
    if _is_tall(executor, problem, budget):
        _stream_rows(replace(executor, memory=budget // _COPIES), problem, whole)
        return
    extents = [1] * len(batch)
    for axis in reversed(range(len(batch))):
        extents[axis] = max(min(batch[axis], room // math.prod(extents)), 1)
    count = chunks.box_count(batch, tuple(extents))
    for done, box in enumerate(chunks.boxes(batch, tuple(extents))):
        parts = [view[(*box, ALL, ALL)] for view in views]
        progress = executor.progress and partial(_report, executor.progress, done, count)
        if room:
            _whole(executor, problem.over(*parts), whole)
        else:
            single = (part.laid_out((1, *part.shape[-2:]), (0, *part.strides[-2:])) for part in parts)
            by_panels(replace(executor, progress=progress), problem.over(*single), budget)
        if progress:
            progress(1)


def _report(progress: Callable[[float], None], done: int, count: int, share: float) -> None:
    progress((done + share) / count)


def _stream(executor: Executor, problem: Problem, whole: Whole[Problem]) -> None:
    """Small matrices flow through like elements, with reading, arithmetic and writing overlapped."""
    a, b, out, *c = problem.views
    once = is_same(b, a.transposed)

    def work(local: list[View]) -> None:
        a, *others, out = local
        b, *c = [a.transposed, *others] if once else others
        whole(executor.device.matrix_engine(), problem.over(a, b, out, *c))

    with executor.device.matrix_engine().side_by_side(problem.extents):
        executor.stream([a, *c] if once else [a, b, *c], [out], work, whole_axes=2)


def _is_tall(executor: Executor, problem: Problem, budget: int) -> bool:
    """Tells whether it is one product of many rows in files by a matrix that stays in a core's cache."""
    a, b, out, *_ = problem.views
    if not isinstance(problem, Product) or problem.a.form != "general" or problem.upper != "product":
        return False
    shared = _COPIES * problem.working.size * math.prod(b.shape)
    if executor.device.info.is_gpu or not 0 < shared <= min(
        executor.device.chunk_bytes, budget // executor.device.workers
    ):
        return False
    in_files = all(runs_by_rows(view) or view.shape[-1] == 1 for view in (a, out)) and not executor.holds(a)
    return in_files and math.prod(a.shape[:-2]) == 1 and a.nbytes > executor.device.chunk_bytes


def _stream_rows(executor: Executor, problem: Problem, whole: Whole[Problem]) -> None:
    a, b, out, *c = problem.views
    b = executor.fetch(b)

    def work(local: list[View]) -> None:
        a, *c, out = local
        whole(executor.device.matrix_engine(), problem.over(a, b, out, *c))

    with executor.device.matrix_engine().side_by_side(problem.extents):
        executor.stream([a, *c], [out], work, whole_axes=1)


def _streamed_depth(executor: Executor, product: Product) -> int:
    """Returns how much of K makes a chunk, if it is one small product of long factors in files, and otherwise 0."""
    (m, n, k), (a, b, out, *_), device = product.extents, product.views, executor.device
    if device.info.is_gpu or executor.memory or executor.holds(a) or executor.holds(b):
        return 0
    length = device.chunk_bytes // ((m + n) * product.working.size)
    is_deep = product.a.form == "general" and len(out.shape) == 2 and 16 * max(m, n) <= length <= k // 4
    return length if is_deep and k // length * out.size * product.working.size <= _MOST_SUM_BYTES else 0


def _stream_depth(executor: Executor, product: Product, length: int) -> None:
    """Gives each thread its own parts of K, which it multiplies while they are in its cache."""
    device, (product,) = executor.device, resident.with_one_batch_axis(product)
    sums, total = split_k.room_for_sums(device, product, length), device.empty(product.working, product.out.shape)
    whole = product if product.upper == "product" else product._replace(upper="mirrored")
    batch, *rest = split_k.parts(whole, length, sums)
    _stream(executor, batch, resident.multiply)
    for part in rest:
        _whole(executor, part, resident.multiply)
    split_k.add_up(device, sums, total)
    local = product._replace(out=executor.room_for(product.out), c=product.c and executor.fetch(product.c))
    blocks.finish(device.matrix_engine(), local, total)
    _show(executor, local.out)
    executor.deliver(local.out, product.out)


def _fetched(executor: Executor, problem: Problem, out: View) -> Problem:
    a, b, _, *c = problem.views
    local_a = executor.fetch(a)
    local_b = local_a.transposed if is_same(b, a.transposed) else executor.fetch(b)
    return problem.over(local_a, local_b, out, *map(executor.fetch, c))


def _whole(executor: Executor, problem: Problem, whole: Whole[Problem]) -> None:
    target = problem.views[2]
    local = executor.room_for(target)
    whole(executor.device.matrix_engine(), _fetched(executor, problem, local))
    executor.deliver(local, target)


def _panel_extents(executor: Executor, problem: Problem, budget: int, tied: tuple[int, ...]) -> list[int]:
    """Halves the longest extent until a panel fits. Blocks must be square where they meet a diagonal."""
    extents = list(problem.extents)
    while not _how_many(executor, problem, (extents[0], extents[1], extents[2]), budget):
        longest = extents.index(max(extents))
        half = 1 << (extents[longest] - 1).bit_length() - 1
        for axis in tied if longest in tied else (longest,):
            extents[axis] = half
    return extents


def _spans(extent: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, extent)) for start in range(0, extent, step or 1)]


def _before(a: Factor, spans: list[slice], rows: slice) -> list[slice]:
    """Returns the blocks that a triangular matrix stores in these rows, the diagonal one aside."""
    return [span for span in spans if span != rows and (span.start < rows.start) == a.lower]


def _counted(executor: Executor, tiles: list[tuple[slice, slice]]) -> Iterator[tuple[slice, slice]]:
    for done, tile in enumerate(tiles):
        if executor.progress:
            executor.progress(done / len(tiles))
        yield tile


def _multiply_by_panels(executor: Executor, product: Product, budget: int, paired: bool = False) -> None:
    tied = (0, 1) if product.upper != "product" else (0, 2) if product.a.form != "general" else ()
    row_spans, column_spans, depths = map(_spans, product.extents, _panel_extents(executor, product, budget, tied))
    engine, c = executor.device.matrix_engine(), product.c

    def terms(rows: slice, columns: slice) -> Iterator[Product]:
        spans = [rows, *_before(product.a, depths, rows)] if product.a.form == "triangular" else depths
        for depth in spans:
            for term in (product, product.opposite()) if paired else (product,):
                yield with_factors(term.part(rows, columns, depth), lambda far: far.over(executor.fetch(far.view)))

    def compute(rows: slice, columns: slice) -> None:
        far = product._replace(a=Factor(product.a.view)).part(rows, columns, ALL)
        addend = far.c if far.beta != 0 or far.upper == "kept" else None
        tile = far._replace(out=executor.room_for(far.out), c=addend and executor.fetch(addend))
        resident.guarded(engine, lambda: resident.sum_terms(engine, tile, terms(rows, columns)), tile.out)
        _show(executor, tile.out)
        executor.deliver(tile.out, far.out)
        if product.upper != far.upper:
            target = product.out[columns, rows]
            above = executor.room_for(target)
            c_above = executor.fetch(c[columns, rows]) if c and product.upper == "kept" else None
            blocks.fill_above(engine, product, above, tile.out, c_above)
            _show(executor, above)
            executor.deliver(above, target)

    tiles = [(r, s) for r in row_spans for s in column_spans if product.upper == "product" or s.start <= r.start]
    for rows, columns in _counted(executor, tiles):
        compute(rows, columns)


def _solve_by_panels(executor: Executor, problem: Solve, budget: int) -> None:
    a, b, x, working, alpha, saturate = problem
    if structure.has_zero_pivot(executor, a):
        raise resident.ZeroPivotError
    height, width, _ = _panel_extents(executor, problem, budget * 3 // 4, (0, 2))
    engine, order = executor.device.matrix_engine(), x.shape[-2]
    row_spans = _spans(order, height)[:: 1 if a.lower else -1]
    # Later rows need the earlier ones unrounded.
    solved = replace(executor, memory=budget).temporary(working, (1, order if height < order else 0, width))

    def solve_tile(tile: View, rows: slice, columns: slice) -> None:
        elements.copy(executor.device, executor.fetch(b[rows, columns]), tile, alpha)
        for span in _before(a, row_spans, rows):
            known = executor.fetch(solved[span, slice(tile.shape[-1])])
            beside = Factor(executor.fetch(a.view[rows, span]), a.conjugated)
            blocks.multiply(engine, Product(beside, Factor(known), tile, working, -1, 1, tile))
        blocks.solve(engine, Solve(a.over(executor.fetch(a.view[rows, rows])), tile, tile, working))

    for rows, columns in _counted(executor, [(r, s) for s in _spans(x.shape[-1], width) for r in row_spans]):
        tile = executor.device.empty(working, x[rows, columns].shape)
        resident.guarded(engine, partial(solve_tile, tile, rows, columns), tile)
        for target, is_result in ((x[rows, columns], True), (solved[rows, slice(tile.shape[-1])], False)):
            if target.size:
                local = executor.room_for(target)
                elements.copy(executor.device, tile, local, saturate=saturate and is_result)
                if is_result:
                    _show(executor, local)
                executor.deliver(local, target)
