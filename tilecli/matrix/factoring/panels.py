"""Factors and inverts matrices wherever they lie: whole, a few of a batch at a time, or in halves that fit.

A matrix that is too large goes through the same recursion as on the device, over products and solves by panels. Those
may be tried twice, so none overwrites its operands.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilecli.matrix import elements, panels
from tilecli.matrix.blocks import halves
from tilecli.matrix.engine import Engine
from tilecli.matrix.factoring import blocks, resident
from tilecli.matrix.factoring.resident import NotDefiniteError
from tilecli.matrix.problems import ALL, Inverse
from tilecli.runtime import chunks
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# Each takes the operand and the result: on the device, or a single matrix that is too large for that.
Whole = Callable[[Engine, View, View], None]
Halved = Callable[[Executor, View, View], None]

# The room that one matrix needs: the operand, the result, the unrounded result, and what products convert or split.
_COPIES = 5
# Multiplications times their bytes. A call of the CPU's LAPACK hears no Ctrl-C, so it gets a few seconds' worth.
_WORK_FOR_A_CORE = 1 << 38


def cholesky(executor: Executor, a: View, out: View, working: DType, jitter: float = 0, saturate: bool = False) -> None:
    """Factors a's lower triangle, or raises `NotDefiniteError`."""

    def halved(executor: Executor, a: View, factor: View) -> None:
        head, tail = halves(a.shape[-1], 1)
        l11, l21 = factor[head, head], factor[tail, head]
        cholesky(stage(executor, 0, 1 / 8), a[head, head], l11, working, jitter)
        panels.solve(stage(executor, 1 / 8, 1 / 2), blocks.panel_solve(l11, a[tail, head], l21))
        schur = executor.temporary(working, a[tail, tail].shape)
        panels.multiply(stage(executor, 1 / 2, 7 / 8), blocks.trailing_update(l21, a[tail, tail], schur))
        try:
            cholesky(stage(executor, 7 / 8, 1), schur, factor[tail, tail], working, jitter)
        except NotDefiniteError as error:
            raise NotDefiniteError((0, tail.start + error.index[-1])) from None

    whole = partial(resident.cholesky, working=working, jitter=jitter, saturate=saturate)
    _fit(executor, a, out, working, whole, partial(_through_scratch, halved, working, saturate))


def invert(executor: Executor, a: View, out: View, working: DType, *, left: bool, saturate: bool = False) -> None:
    """Inverts a's lower triangle, or raises `ZeroPivotError`. `left` is as in `Inverse`."""

    def halved(executor: Executor, a: View, x: View) -> None:
        head, tail = halves(a.shape[-1], 1)
        invert(stage(executor, 0, 1 / 8), a[head, head], x[head, head], working, left=left)
        invert(stage(executor, 1 / 8, 1 / 4), a[tail, tail], x[tail, tail], working, left=left)
        room = executor.temporary(working, a[tail, head].shape)
        product, solve, _ = blocks.inverse_steps(Inverse(blocks.lower(a), x, working, left), head, tail, room)
        panels.multiply(stage(executor, 1 / 4, 5 / 8), product)
        panels.solve(stage(executor, 5 / 8, 1), solve)

    whole = partial(resident.invert, working=working, left=left, saturate=saturate)
    _fit(executor, a, out, working, whole, partial(_through_scratch, halved, working, saturate))


def gram(executor: Executor, x: View, out: View, saturate: bool) -> None:
    """Sets out to X' X for a lower triangle X of the working type."""

    def by_panels(executor: Executor, x: View, out: View) -> None:
        panels.multiply(executor, blocks.gram_product(x, out, saturate))

    _fit(executor, x, out, x.dtype, partial(resident.gram, saturate=saturate), by_panels)


def stage(executor: Executor, start: float, end: float, *, is_last: bool = False) -> Executor:
    """Returns the executor for this share of the work. Only the last stage makes what `on_result` should see."""
    report = executor.progress
    progress = report and (lambda share: report(start + share * (end - start)))
    return replace(executor, progress=progress, on_result=executor.on_result if is_last else None)


def _through_scratch(halved: Halved, working: DType, saturate: bool, executor: Executor, a: View, out: View) -> None:
    """Later blocks need the earlier ones unrounded, and an output cannot always be read back."""
    executor = replace(executor)  # the temporaries' room is free again afterwards
    unrounded = executor.temporary(working, out.shape)
    halved(stage(executor, 0, 1), a, unrounded)

    def deliver(local: list[View]) -> None:
        *inputs, piece = local
        elements.apply(executor.device, elements.lower_part, inputs, piece, saturate=saturate)
        if executor.on_result:
            executor.on_result(piece)

    replace(executor, progress=None).stream([elements.depths(out.shape), unrounded], [out], deliver)


def _fit(executor: Executor, a: View, out: View, working: DType, whole: Whole, halved: Halved) -> None:
    """Offers the executor the batch whole, and in pieces for any budget."""
    if not out.size:
        return
    device, matrices, order = executor.device, math.prod(a.shape[:-2]), a.shape[-1]
    nbytes = order * order * working.size
    work = nbytes * order * working.parts // 6 + 1
    in_time = matrices if device.info.is_gpu else _WORK_FOR_A_CORE * device.workers // work

    def in_pieces(budget: int) -> None:
        room = min(budget // (_COPIES * nbytes), device.largest_buffer() // nbytes, in_time)
        if matrices > 1 and nbytes <= device.chunk_bytes and room >= device.workers and not executor.holds(a):
            _stream(replace(executor, memory=budget // 3), whole, a, out)
        else:
            _in_boxes(executor, room, whole, halved, a, out)

    where_it_lies = partial(_on_device, executor, whole, a, out, is_resident=True) if matrices <= in_time else None
    executor.fit([a, out], where_it_lies, in_pieces, _COPIES * nbytes * matrices)


def _on_device(executor: Executor, whole: Whole, a: View, out: View, *, is_resident: bool = False) -> None:
    engine = executor.device.matrix_engine()
    engine.resident = is_resident
    whole(engine, a, out)
    if executor.on_result:
        executor.on_result(out)


def _stream(executor: Executor, whole: Whole, a: View, out: View) -> None:
    """Small matrices flow through like elements. Threads finish in any order, so the first failure is picked last."""
    batch = a.shape[:-2]
    failures: list[Shape] = []

    def work(local: list[View]) -> None:
        numbers, a, out = local
        corner = tuple(numbers.offset // math.prod(batch[axis + 1 :]) % extent for axis, extent in enumerate(batch))
        if not failures or corner < min(failures):
            try:
                _on_device(executor, whole, a, out)
            except NotDefiniteError as error:
                failures.append(_moved(error.index, corner))

    with executor.device.matrix_engine().side_by_side((a.shape[-1],) * 3):
        executor.stream([View.dense(None, dtypes.I64, (*batch, 1, 1)), a], [out], work, whole_axes=2)
    if failures:
        raise NotDefiniteError(min(failures))


def _moved(index: Shape, corner: Shape) -> Shape:
    """Turns a pivot's index in a box of the batch into its index in the whole."""
    return (*(start + within for start, within in zip(corner, index, strict=False)), index[-1])


def _in_boxes(executor: Executor, room: int, whole: Whole, halved: Halved, a: View, out: View) -> None:
    """Takes `room` matrices at a time or, if that is 0, each in halves."""
    batch = a.shape[:-2]
    extents = [1] * len(batch)
    for axis in reversed(range(len(batch))):
        extents[axis] = max(min(batch[axis], room // math.prod(extents)), 1)
    count = chunks.box_count(batch, tuple(extents))
    for done, box in enumerate(chunks.boxes(batch, tuple(extents))):
        source, target = a[(*box, ALL, ALL)], out[(*box, ALL, ALL)]
        try:
            if room:
                _fetched(executor, whole, source, target)
            else:
                halved(
                    stage(executor, done / count, (done + 1) / count, is_last=True), _single(source), _single(target)
                )
        except NotDefiniteError as error:
            within = error.index if room else (*(0 for _ in batch), error.index[-1])
            raise NotDefiniteError(_moved(within, tuple(span.start for span in box))) from None
        if executor.progress:
            executor.progress((done + 1) / count)


def _fetched(executor: Executor, whole: Whole, a: View, out: View) -> None:
    local = executor.room_for(out)
    _on_device(executor, whole, executor.fetch(a), local)
    executor.deliver(local, out)


def _single(view: View) -> View:
    return view.laid_out((1, *view.shape[-2:]), (0, *view.strides[-2:]))
