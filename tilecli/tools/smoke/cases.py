"""One case for each operation and type. Options rotate with the type, so that every one is met."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilecli import host
from tilecli.declaration.parameter_types import Named
from tilecli.operations.generate import Generator
from tilecli.reference import formats, generated
from tilecli.reference.formats import Array
from tilecli.reference.verdicts import Bound
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

Option = TypeVar("Option")

# No extent is a multiple of a vector or a tile.
_TILE, _ORDER, _COLUMNS = (67, 131), 150, 71
# A GPU's fastest paths take only large matrices.
_LARGE_ORDER, _LARGE_TYPES = 2100, (dtypes.BF16, dtypes.F32, dtypes.F64)
_FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sigmoid", "rsqrt")


class Trial(NamedTuple):
    operands: list[Any]
    options: dict[str, Any]
    bound: Bound = "rigorous"


class Maker:
    """Operands from NumPy, so that no kernel has a part in its own test."""

    def __init__(self, op: str, dtype: DType, *, is_gpu: bool) -> None:
        self.op, self.dtype = op, dtype
        self._turn = dtypes.FLOATS.index(dtype) + list(_TRIALS).index(op)
        self._random = np.random.default_rng([self._turn, *op.encode()])
        is_large = is_gpu and dtype in _LARGE_TYPES and op in ("gemm", "trmm", "trsm", "syrk")
        self.sizes = [(_ORDER, _COLUMNS), *[(_LARGE_ORDER, _LARGE_ORDER)] * is_large]

    def rotating(self, *options: Option, every: int = 1) -> Option:
        return options[self._turn // every % len(options)]

    def array(self, values: Array, dtype: DType | None = None) -> View:
        dtype = dtype or self.dtype
        return replace(host.from_numpy(formats.encoded(values, dtype)), dtype=dtype)

    def _drawn(self, draw: Callable[[], Array]) -> Array:
        return formats.joined([draw() for _ in range(self.dtype.parts)])

    def normal(self, shape: Shape) -> Array:
        return self._drawn(lambda: self._random.standard_normal(shape))

    def grid(self, shape: Shape) -> Array:
        """Their short sums of products are exact, in f32 as in f64."""
        return self._drawn(lambda: self._random.integers(-256, 257, shape) / 32)

    def edge(self, shape: Shape = _TILE, dtype: DType | None = None) -> Array:
        generator, box = Generator("edge", None, int(self._random.integers(1 << 32))), tuple(slice(0, n) for n in shape)
        return formats.joined([span.low for span in generated.expected(generator, dtype or self.dtype, shape, box)])

    def square(self, a: Array, uplo: str, bound: Bound) -> View:
        """The other triangle has NaN in one trial. Only numbers expose a fast path, as a NaN would have it redone."""
        lower = np.tri(len(a), dtype=bool)
        return self.array(np.where(lower if uplo == "lower" else lower.T, a, np.nan) if bound == "exact" else a)

    def data(self) -> Iterator[tuple[Callable[[Shape], Array], int, int, Bound]]:
        """The distributions, orders and columns that a matrix routine is tried on, and what each is held to."""
        yield self.grid, _ORDER, _COLUMNS, "exact"
        for order, columns in self.sizes:
            yield self.normal, order, columns, "random"


def _chain(make: Maker) -> Iterator[Trial]:
    x, line = make.array(make.edge()), make.rotating(None, "per_row", None, "per_col", None)
    if line:
        yield Trial([x], {line: make.array(make.edge((_TILE[line == "per_col"],)))})
    else:
        yield Trial([x, make.array(make.edge())], {})


def _axpby(make: Maker) -> Iterator[Trial]:
    mask = make.rotating({}, {"mask": make.array(make.grid(_TILE).real > 0, dtypes.BOOL)})
    alpha = 0.7 - 0.3j if make.dtype.is_complex else 0.7
    yield Trial([make.array(make.edge()), make.array(make.edge())], {"alpha": alpha, "beta": -1.3, **mask})


def _fma(make: Maker) -> Iterator[Trial]:
    a, b = make.edge(), make.edge()
    yield Trial([make.array(values) for values in (a, b, make.edge())], {})
    # All that is left is the product's rounding error.
    yield Trial([make.array(values) for values in (a, b, -(a * b))], {})


def _cast(make: Maker) -> Iterator[Trial]:
    wide = dtypes.C128 if make.dtype.is_complex else dtypes.F64
    source = (dtypes.C64 if make.dtype.is_complex else dtypes.F32) if make.dtype == wide else wide
    options = {"dtype": make.dtype, "saturate": make.rotating(True, False, False)}
    yield Trial([make.array(make.edge(dtype=source), source)], options)


def _triangle(make: Maker) -> Iterator[Trial]:
    yield Trial([make.array(make.edge())], {"k": make.rotating(0, 3, -2), "fill": make.rotating(0, -1.5)})


def _transpose(make: Maker) -> Iterator[Trial]:
    yield Trial([make.array(make.edge())], {})


def _reduce(make: Maker) -> Iterator[Trial]:
    by = make.rotating("row", "col", None)
    yield Trial(["sum", make.array(make.grid(_TILE))], {"by": by}, "exact")
    yield Trial(["sum", make.array(make.normal(_TILE))], {"by": by})
    kind = make.rotating(*("prod", "mean", "absmax") if make.dtype.is_complex else ("min", "max", "absmax", "prod"))
    yield Trial([kind, make.array(1 + make.normal(_TILE) / 16)], {"by": "row"})


def _evaluate(make: Maker) -> Iterator[Trial]:
    if make.dtype.is_complex:
        yield Trial(["conj(x) / abs(x)", Named("x", make.array(make.edge()))], {})
        return
    softmax = "m = tril(x, 0, -inf); e = exp(m - row_max(m)); e / row_sum(e)"
    yield Trial([softmax, Named("x", make.array(make.normal(_TILE)))], {})
    if not make.dtype.is_narrow:
        bands = "".join(f"where(row < {8 * band}, {name}(x), " for band, name in enumerate(_FUNCTIONS, 1))
        yield Trial([f"{bands}sqrt(x){')' * len(_FUNCTIONS)}", Named("x", make.array(make.edge()))], {})


def _gen(make: Maker) -> Iterator[Trial]:
    dist, structure = make.rotating("normal", "uniform", "grid", "edge"), make.rotating(None, "lower", "spd")
    yield Trial([(_COLUMNS, _COLUMNS)], {"dtype": make.dtype, "dist": dist, "structure": structure, "seed": 1})


def _beside(make: Maker, draw: Callable[[Shape], Array], order: int, columns: int) -> tuple[View, dict[str, Any]]:
    """B, and the options of a routine with a square A."""
    side = make.rotating("left", "right", every=2)
    options = {"side": side, "uplo": make.rotating("lower", "upper"), "alpha": 0.5}
    return make.array(draw((order, columns) if side == "left" else (columns, order))), options


def _triangular(make: Maker) -> Iterator[Trial]:
    for draw, order, columns, bound in make.data():
        a, (b, options) = draw((order, order)), _beside(make, draw, order, columns)
        options |= {
            "trans": make.rotating("n", "t", "c"),
            "diag": make.rotating("non-unit", "non-unit", "unit", every=2),
        }
        if make.op == "trsm":
            a = a / (8 * math.sqrt(order)) + 3 * np.eye(order)
        # No solve is exact.
        yield Trial([make.square(a, options["uplo"], bound), b], options, "random" if make.op == "trsm" else bound)


def _symmetric(make: Maker) -> Iterator[Trial]:
    for draw, order, columns, bound in make.data():
        (b, options), (c, _) = (_beside(make, draw, order, columns) for _ in range(2))
        yield Trial([make.square(draw((order, order)), options["uplo"], bound), b, c], options | {"beta": -2}, bound)


def _rank_update(factors: int, make: Maker) -> Iterator[Trial]:
    trans, uplo = make.rotating("n", "c" if make.op.startswith("he") else "t"), make.rotating(None, "lower", "upper")
    for draw, order, depth, bound in make.data():
        operands = [make.array(draw((order, depth) if trans == "n" else (depth, order))) for _ in range(factors)]
        operands += [make.array(draw((order, order)))] if uplo else []
        yield Trial(operands, {"trans": trans, "uplo": uplo, "alpha": 0.5}, bound)


def _gemm(make: Maker) -> Iterator[Trial]:
    trans_a, trans_b = make.rotating("n", "t", "c"), make.rotating("n", "c", every=2)
    for draw, order, columns, bound in make.data():
        a, b = draw((order, order)), draw((order, columns) if trans_b == "n" else (columns, order))
        operands = [make.array(values) for values in (a, b, draw((order, columns)))]
        yield Trial(operands, {"trans_a": trans_a, "trans_b": trans_b, "beta": -2}, bound)


_TRIALS: dict[str, Callable[[Maker], Iterator[Trial]]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max"), _chain),
    "axpby": _axpby,
    "fma": _fma,
    "cast": _cast,
    **dict.fromkeys(("tril", "triu"), _triangle),
    "transpose": _transpose,
    "reduce": _reduce,
    "eval": _evaluate,
    "gen": _gen,
    **dict.fromkeys(("trmm", "trsm"), _triangular),
    **dict.fromkeys(("symm", "hemm"), _symmetric),
    **dict.fromkeys(("syrk", "herk"), partial(_rank_update, 1)),
    **dict.fromkeys(("syr2k", "her2k"), partial(_rank_update, 2)),
    "gemm": _gemm,
}
OPERATIONS = tuple(_TRIALS)


def crossed(operations: Sequence[str], types: Sequence[DType]) -> list[tuple[str, DType]]:
    return [(op, dtype) for op in operations for dtype in types if not (op in ("min", "max") and dtype.is_complex)]


def sampled(operations: Sequence[str]) -> list[tuple[str, DType]]:
    """Every operation and every type, but not every pair: two types for most, and one for each matrix routine."""
    pairs = []
    for op in operations:
        turn, every = OPERATIONS.index(op), 4 if op in OPERATIONS[: OPERATIONS.index("trmm")] else 8
        pairs += crossed([op], dtypes.FLOATS[turn % every :: every])
    return pairs


def trials(op: str, dtype: DType, *, is_gpu: bool) -> Iterator[Trial]:
    return _TRIALS[op](Maker(op, dtype, is_gpu=is_gpu))
