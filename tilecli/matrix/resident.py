"""Whole problems whose operands lie on the device: any number of batch axes, and a second try when a guard asks."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from tilecli.matrix import blocks, elements, routes
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import LONGEST, AnyProblem, Factor, Problem, Product, Solve, diagonal_of
from tilecli.views import View
from tilecli_kernels.geometry import Geometry


class ZeroPivotError(Exception):
    """A triangle has a zero on its diagonal. Only the caller can find its index in the user's array."""


def guarded(engine: Engine, work: Callable[[], None], result: View, pivots: Factor | None = None) -> None:
    """Runs `work`, which fills `result` and changes nothing that it reads, and again with care if the engine asks."""
    work()
    if engine.went_wrong(result):
        if pivots and pivots.diagonal == "non-unit":
            elements.detect(engine.device, elements.is_zero, [diagonal_of(pivots.view)], engine.alarm.arm())
            if engine.alarm.is_set():
                raise ZeroPivotError
        if not engine.careful:
            record_routes(engine, result, abandoned=True)
            engine.careful = True
            work()
            engine.alarm.is_set()
        elements.copy(engine.device, result, result)  # spells each NaN as every other operation does
    record_routes(engine, result)


def record_routes(engine: Engine, result: View, *, abandoned: bool = False) -> None:
    """Moves the engine's notes to the job's record. An engine that names no routes has only one."""
    notes = engine.notes or [routes.Note(engine.route, result.size)]
    routes.record(engine.device, [routes.Note(*note[:2], 1.0) for note in notes] if abandoned else notes)
    engine.notes.clear()


def sum_terms(engine: Engine, product: Product, terms: Iterable[Product]) -> None:
    """Makes the product's result from the terms' alpha a b, in place of its own."""
    total, adding = blocks.accumulator(engine, product), False
    for term in terms:
        blocks.multiply(engine, term.bare(total, adding=adding))
        adding = True
    if not adding:
        elements.clear(engine.device, total)
    blocks.finish(engine, product, total)


def multiply(engine: Engine, product: Product, paired: bool = False) -> None:
    """Computes a product with any batch axes. `paired` adds the opposite term."""

    def work() -> None:
        for each in _flattened(product):
            if not each.extents[2]:
                sum_terms(engine, each, [])
            elif paired:
                sum_terms(engine, each, [each, each.opposite()])
            else:
                blocks.multiply(engine, each)

    guarded(engine, work, product.out)


def solve(engine: Engine, problem: Solve) -> None:
    """Solves with any batch axes, or raises `ZeroPivotError`."""

    def work() -> None:
        for each in _flattened(problem):
            blocks.solve(engine, each)

    guarded(engine, work, problem.x, problem.a)


def _flattened(problem: Problem) -> Iterator[Problem]:
    return map(_unbatched, with_one_batch_axis(problem))


def with_one_batch_axis(problem: AnyProblem) -> Iterator[AnyProblem]:
    """Yields the same work with one batch axis, the longest that the strides allow, by looping over the rest."""
    views = problem.views
    if len(views[0].shape) == 3:
        yield problem
        return
    merged = Geometry(views[0].shape[:-2], tuple([view.strides[:-2] for view in views])).merged()
    *outer, (count, steps) = sorted(zip(merged.shape, zip(*merged.strides, strict=True), strict=True))
    steps = steps if count > 1 else (0,) * len(views)
    for index in itertools.product(*(range(extent) for extent, _ in outer)):
        shifts = (sum(i * each[n] for i, (_, each) in zip(index, outer, strict=True)) for n in range(len(views)))
        batched = [_batched(view, count, step, shift) for view, step, shift in zip(views, steps, shifts, strict=True)]
        yield problem.over(*batched)


def _batched(view: View, count: int, step: int, shift: int) -> View:
    return view.laid_out((count, *view.shape[-2:]), (step, *view.strides[-2:]), shift)


def _unbatched(problem: Problem) -> Problem:
    """A batch that shares one factor is a single wide or tall problem, if its other matrices lie end to end."""
    a, b, *results = problem.views
    if (
        a.shape[0] == 1
        or (a.strides[0] and b.strides[0])
        or (isinstance(problem, Product) and problem.upper != "product")
    ):
        return problem
    if not a.strides[0]:
        shared, others, axis = 0, [b, *results], 2
    elif not b.strides[0] and problem.a.form == "general":
        shared, others, axis = 1, [a, *results], 1
    else:
        return problem
    joined = [view for view in (_end_to_end(other, axis) for other in others) if view]
    if len(joined) < len(others):
        return problem
    joined.insert(shared, _batched(problem.views[shared], 1, 0, 0))
    return problem.over(*joined)


def _end_to_end(view: View, axis: int) -> View | None:
    shape, strides = list(view.shape), list(view.strides)
    if shape[axis] == 1:
        strides[axis] = strides[0]
    if strides[0] != shape[axis] * strides[axis] or shape[0] * shape[axis] > LONGEST:
        return None
    shape[0], shape[axis] = 1, shape[0] * shape[axis]
    return view.laid_out(tuple(shape), tuple(strides))
