"""The trials of every operation but the matrix routines: hard values in small arrays, and plain ones in large."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilecli.declaration.parameter_types import Named
from tilecli.tools.smoke.trials import SMALL, Maker, Trial
from tilecli.views import Shape
from tilecli_kernels import dtypes

_FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sigmoid", "rsqrt")
_MORE_FUNCTIONS = ("erf", "sin", "cos", "log1p", "expm1", "round", "floor", "ceil", "trunc", "sign")
# These have just over 2**18, 2**20 and 2**24 elements, and each leaves a ragged tail.
_LARGE, _LARGER, _LARGEST = (521, 509), (1031, 1021), (4099, 4097)
_STACK = (19, 7, 67)
_LAYOUTS = (
    "concat(-x[..., 5:], x[::-1, :, :5], axis=-1)",
    "reshape(permute(x, 2, 0, 1), -1, 7).T",
    "diag(x) + x[:, 3, ::10]",
)
_LONG_SUM = 300_007


def _chain(make: Maker) -> Iterator[Trial]:
    x, line = make.array(make.edge()), make.rotating(None, "per_row", None, "per_col", None)
    if line:
        yield Trial([x], {line: make.array(make.edge((SMALL[line == "per_col"],)))})
    else:
        yield Trial([x, make.array(make.edge())], {})


def _axpby(make: Maker) -> Iterator[Trial]:
    mask = make.rotating({}, {"mask": make.array(make.grid(SMALL).real > 0, dtypes.BOOL)})
    alpha = 0.7 - 0.3j if make.dtype.is_complex else 0.7
    yield Trial([make.array(make.edge()), make.array(make.edge())], {"alpha": alpha, "beta": -1.3, **mask})


def _fma(make: Maker) -> Iterator[Trial]:
    a, b = make.edge(), make.edge()
    yield Trial([make.array(values) for values in (a, b, make.edge())], {})
    # All that is left is the product's rounding error.
    yield Trial([make.array(values) for values in (a, b, -(a * b))], {})


def _cast(make: Maker) -> Iterator[Trial]:
    source = make.cast_source
    options = {"dtype": make.dtype, "saturate": make.rotating(True, False, False)}
    yield Trial([make.array(make.edge(dtype=source), source)], options)
    if not make.dtype.is_complex:  # the six real types between them meet every storage-only one, and six integers
        turn, x = dtypes.REALS.index(make.dtype), make.array(make.edge())
        for others in (dtypes.STORAGE_ONLY, dtypes.INTEGERS):
            yield Trial([x], {"dtype": others[turn], "saturate": True})


def _triangle(make: Maker) -> Iterator[Trial]:
    yield Trial([make.array(make.edge())], {"k": make.rotating(0, 3, -2), "fill": make.rotating(0, -1.5)})


def _transpose(make: Maker) -> Iterator[Trial]:
    yield Trial([make.array(make.edge())], {})


def _reduce(make: Maker) -> Iterator[Trial]:
    by = make.rotating("row", "col", None)
    yield Trial(["sum", make.array(make.grid(SMALL))], {"by": by}, "exact")
    yield Trial(["sum", make.array(make.normal(SMALL))], {"by": by})
    near_one = 1 + make.normal(SMALL) / 16
    yield Trial(["prod", make.array(near_one)], {"by": "row"})
    if make.dtype.is_complex:
        yield Trial([make.rotating("mean", "absmax"), make.array(near_one)], {"by": "row"})
    else:  # rows of either sign catch an extreme that starts at zero
        near_one[::2] *= -1
        near_one[3, 70] = np.nan
        yield Trial([make.rotating("max", "min", "max", "absmax"), make.array(near_one)], {"by": "row"})
    kind = make.rotating(*("var", "norm") if make.dtype.is_complex else ("std", "argmax", "norm", "argmin"))
    yield Trial([kind, make.array(4 + make.normal(_STACK))], {"axis": make.rotating((0,), (0, 2), (1,))})


def _evaluate(make: Maker) -> Iterator[Trial]:
    yield Trial([make.rotating(*_LAYOUTS), Named("x", make.array(make.edge(_STACK)))], {})
    if make.dtype.is_complex:
        yield Trial(["conj(x) / abs(x)", Named("x", make.array(make.edge()))], {})
        return
    softmax = "m = tril(x, 0, -inf); e = exp(m - row_max(m)); e / row_sum(e)"
    yield Trial([softmax, Named("x", make.array(make.normal(SMALL)))], {})
    if not make.dtype.is_narrow:
        for names, last in ((_FUNCTIONS, "sqrt(x)"), (_MORE_FUNCTIONS, "x % 0.7")):
            height = SMALL[0] // (len(names) + 1)
            bands = "".join(f"where(row < {height * band}, {name}(x), " for band, name in enumerate(names, 1))
            yield Trial([f"{bands}{last}{')' * len(names)}", Named("x", make.array(make.edge()))], {})


def _gen(make: Maker) -> Iterator[Trial]:
    dist, structure = make.rotating("normal", "uniform", "grid", "edge"), make.rotating(None, "lower", "spd")
    yield Trial([(71, 71)], {"dtype": make.dtype, "dist": dist, "structure": structure, "seed": 1})


_SMALL_TRIALS: dict[str, Callable[[Maker], Iterator[Trial]]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max"), _chain),
    "axpby": _axpby,
    "fma": _fma,
    "cast": _cast,
    **dict.fromkeys(("tril", "triu"), _triangle),
    "transpose": _transpose,
    "reduce": _reduce,
    "eval": _evaluate,
    "gen": _gen,
}


def small_trials(make: Maker) -> Iterator[Trial]:
    return _SMALL_TRIALS[make.op](make)


def _large_map(make: Maker, shape: Shape) -> Trial:
    """The result's last element is computed, and is neither zero nor NaN, so that any fault there shows."""
    if make.op == "gen":
        return Trial([shape], {"dtype": make.dtype, "dist": "uniform", "seed": 1})
    if make.op == "cast":
        return Trial([make.periodic(make.normal, shape, make.cast_source)], {"dtype": make.dtype})
    count = {"fma": 3, "tril": 1, "triu": 1, "transpose": 1, "eval": 1}.get(make.op, 2)
    shape = shape[::-1] if make.op == "triu" else shape
    operands: list[Any] = [make.periodic(make.normal, shape, last=last) for last in (1.5, 0.5, 2)[:count]]
    if make.op == "eval":
        operands = ["x * conj(x)" if make.dtype.is_complex else "exp(x - row_max(x))", Named("x", operands[0])]
    return Trial(operands, {"alpha": 0.7, "beta": -1.3} if make.op == "axpby" else {})


def _long_reductions(make: Maker, shape: Shape) -> Iterator[Trial]:
    def thirds(shape: Shape) -> Any:
        """Equal terms err the same way each time, so adding them one by one goes far beyond a sum's bound."""
        return np.full(shape, (1 + 1j) / 3 if make.dtype.is_complex else 1 / 3)

    # A narrow result would round the error away.
    unrounded = {"dtype": dtypes.promote([make.dtype, dtypes.F32])}
    for by, long in ((None, shape), ("row", (3, _LONG_SUM)), ("col", (_LONG_SUM, 3))):
        yield Trial(["sum", make.periodic(make.signs, long, last=1)], {"by": by, **unrounded}, "exact")
        yield Trial(["sum", make.periodic(thirds, long)], {"by": by, **unrounded})
    yield Trial(["absmax" if make.dtype.is_complex else "max", make.periodic(make.normal, shape, last=8)], {})


def large_trials(make: Maker) -> Iterator[Trial]:
    shape = _LARGER if make.dtype == dtypes.F32 else _LARGE
    yield from _long_reductions(make, shape) if make.op == "reduce" else [_large_map(make, shape)]
    if (make.op, make.dtype) == ("add", dtypes.F32):
        yield _large_map(make, _LARGEST)
