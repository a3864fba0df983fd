"""The trials of the matrix routines, from one ragged tile up to the orders that a GPU's fastest routes need."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilecli.reference.formats import Array
from tilecli.reference.verdicts import Bound
from tilecli.tools.smoke.trials import Draw, Maker, Trial
from tilecli.views import View
from tilecli_kernels import dtypes

_SMALL, _LARGE, _LARGER = (150, 71), (523, 517), (1031, 1027)
# A sum this long is shared among a GPU's thread blocks (split-K).
_LONG_K = 70_001
_REAL_ROUTINES = ("gemm", "trmm", "trsm", "symm", "syrk", "syr2k")
_COMPLEX_ROUTINES = ("gemm", "trmm", "trsm", "hemm", "herk", "her2k")
# On an H100, each type's tensor-core routes start below these orders. f64 has one route at each of its two.
_GPU_ORDERS = (
    (dtypes.E4M3, 2100, ("gemm",)),
    (dtypes.F16, 2100, ("gemm",)),
    (dtypes.BF16, 2100, _REAL_ROUTINES),
    (dtypes.F32, 2572, _REAL_ROUTINES),
    (dtypes.F64, 2100, _REAL_ROUTINES),
    (dtypes.F64, 5132, ("gemm", "trmm", "trsm", "syrk")),
    (dtypes.C64, 2100, _COMPLEX_ROUTINES),
    (dtypes.C128, 3084, _COMPLEX_ROUTINES),
)


class _Data(NamedTuple):
    """A routine is tried on this distribution at this size, and held to this bound."""

    draw: Draw
    order: int
    # B's other extent, or a rank update's K.
    columns: int
    bound: Bound


def _triangle(make: Maker, a: Array, uplo: str, bound: Bound) -> View:
    """The unused triangle is NaN in the exact trial alone, as a NaN would have a fast route's work done again."""
    if bound != "exact":
        return make.array(a)
    lower = np.tri(len(a), dtype=bool)
    return make.array(np.where(lower if uplo == "lower" else lower.T, a, np.nan))


def _beside(make: Maker, data: _Data) -> tuple[View, dict[str, Any]]:
    """The results are B, and the options of a routine with a square A."""
    side = make.rotating("left", "right", every=2)
    options = {"side": side, "uplo": make.rotating("lower", "upper"), "alpha": 0.5}
    return make.array(data.draw((data.order, data.columns) if side == "left" else (data.columns, data.order))), options


def _triangular(make: Maker, data: _Data) -> Trial:
    a, (b, options) = data.draw((data.order, data.order)), _beside(make, data)
    options |= {"trans": make.rotating("n", "t", "c"), "diag": make.rotating("non-unit", "non-unit", "unit", every=2)}
    if make.op == "trsm":
        a /= 8 * math.sqrt(data.order)
        a[np.diag_indices(data.order)] += 3
    bound = "random" if make.op == "trsm" else data.bound  # no solve is exact
    return Trial([_triangle(make, a, options["uplo"], data.bound), b], options, bound)


def _symmetric(make: Maker, data: _Data) -> Trial:
    (b, options), (c, _) = (_beside(make, data) for _ in range(2))
    a = _triangle(make, data.draw((data.order, data.order)), options["uplo"], data.bound)
    return Trial([a, b, c], options | {"beta": -2}, data.bound)


def _rank_update(make: Maker, data: _Data) -> Trial:
    draw, order, depth, bound = data
    trans, uplo = make.rotating("n", "c" if make.op.startswith("he") else "t"), make.rotating(None, "lower", "upper")
    factors = 2 if make.op.endswith("2k") else 1
    operands = [make.array(draw((order, depth) if trans == "n" else (depth, order))) for _ in range(factors)]
    operands += [make.array(draw((order, order)))] if uplo else []
    return Trial(operands, {"trans": trans, "uplo": uplo, "alpha": 0.5}, bound)


def _gemm(make: Maker, data: _Data) -> Trial:
    draw, order, columns, bound = data
    trans_a, trans_b = make.rotating("n", "t", "c"), make.rotating("n", "c", every=2)
    shapes = (order, order), (order, columns) if trans_b == "n" else (columns, order), (order, columns)
    options = {"trans_a": trans_a, "trans_b": trans_b, "beta": -2}
    if make.dtype.is_complex and bound != "exact" and order == _SMALL[0]:
        options["alpha"] = 0.5 - 2j
    return Trial([make.array(draw(shape)) for shape in shapes], options, bound)


_TRIAL_OF: dict[str, Callable[[Maker, _Data], Trial]] = {
    **dict.fromkeys(("trmm", "trsm"), _triangular),
    **dict.fromkeys(("symm", "hemm"), _symmetric),
    **dict.fromkeys(("syrk", "herk", "syr2k", "her2k"), _rank_update),
    "gemm": _gemm,
}


def small_trials(make: Maker) -> Iterator[Trial]:
    yield _TRIAL_OF[make.op](make, _Data(make.grid, *_SMALL, "exact"))
    yield _TRIAL_OF[make.op](make, _Data(make.normal, *_SMALL, "random"))


def large_trials(make: Maker, *, is_gpu: bool) -> Iterator[Trial]:
    sizes = [_LARGE]
    if is_gpu:
        sizes += [(order, order) for dtype, order, ops in _GPU_ORDERS if dtype == make.dtype and make.op in ops]
    elif (make.dtype == dtypes.F32 and make.op in _REAL_ROUTINES) or (make.op, make.dtype) == ("gemm", dtypes.F64):
        sizes += [_LARGER]
    for order, columns in sizes:
        yield _TRIAL_OF[make.op](make, _Data(make.normal, order, columns, "random"))
    if make.op == "gemm":
        operands = [make.periodic(make.signs, shape, last=1) for shape in ((5, _LONG_K), (_LONG_K, 7))]
        yield Trial(operands, {"dtype": dtypes.promote([make.dtype, dtypes.F32])}, "exact")
