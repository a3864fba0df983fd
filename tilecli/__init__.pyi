"""Written by scripts/generate.py from the commands' declarations."""
# fmt: off
# ruff: noqa: E501

from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from numpy.typing import ArrayLike, DTypeLike, NDArray

# A CuPy array where an operand is one; None where the result goes to a file.
_Result: TypeAlias = NDArray[Any] | Any
_Path: TypeAlias = str | PathLike[str]
_Operand: TypeAlias = ArrayLike | _Path

__version__: str

def load(spelling: _Path) -> NDArray[Any]: ...
def save(path: _Path, array: ArrayLike) -> None: ...

class _Settings(TypedDict, total=False):
    output: _Path | None
    in_place: bool
    dtype: DTypeLike | None
    saturate: bool
    allow_overflow: bool
    backend: str | None
    device: int | str | None
    check: bool
    memory: int | str | None

def add(a: _Operand, *more: _Operand, per_row: _Operand | None = ..., per_col: _Operand | None = ..., per_block: _Operand | None = ..., block: tuple[int, ...] | int | str | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Add arrays and numbers."""

def sub(a: _Operand, *more: _Operand, per_row: _Operand | None = ..., per_col: _Operand | None = ..., per_block: _Operand | None = ..., block: tuple[int, ...] | int | str | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Subtract arrays and numbers from the first."""

def mul(a: _Operand, *more: _Operand, per_row: _Operand | None = ..., per_col: _Operand | None = ..., per_block: _Operand | None = ..., block: tuple[int, ...] | int | str | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Multiply arrays and numbers, element by element."""

def div(a: _Operand, *more: _Operand, per_row: _Operand | None = ..., per_col: _Operand | None = ..., per_block: _Operand | None = ..., block: tuple[int, ...] | int | str | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Divide the first operand by the others, element by element."""

def min(a: _Operand, *more: _Operand, per_row: _Operand | None = ..., per_col: _Operand | None = ..., per_block: _Operand | None = ..., block: tuple[int, ...] | int | str | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Take the least of each element. NaN is passed on, and -0 is below +0."""

def max(a: _Operand, *more: _Operand, per_row: _Operand | None = ..., per_col: _Operand | None = ..., per_block: _Operand | None = ..., block: tuple[int, ...] | int | str | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Take the greatest of each element. NaN is passed on, and +0 is above -0."""

def axpby(x: _Operand, y: _Operand | None = ..., *, alpha: complex = ..., beta: complex | None = ..., mask: _Operand | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*x + beta*y."""

def fma(a: _Operand, b: _Operand, c: _Operand, **settings: Unpack[_Settings]) -> _Result:
    """Compute the exact a*b + c, rounded once."""

def cast(x: _Operand, **settings: Unpack[_Settings]) -> _Result:
    """Convert an array to the type that --dtype names, with one rounding."""

def tril(x: _Operand, *, k: int = ..., fill: complex = ..., **settings: Unpack[_Settings]) -> _Result:
    """Keep the lower triangle."""

def triu(x: _Operand, *, k: int = ..., fill: complex = ..., **settings: Unpack[_Settings]) -> _Result:
    """Keep the upper triangle."""

def transpose(x: _Operand, **settings: Unpack[_Settings]) -> _Result:
    """Exchange rows and columns."""

def reduce(kind: Literal["sum", "prod", "mean", "min", "max", "absmax"], x: _Operand, *, by: Literal["row", "col"] | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Reduce each row, each column or a whole array to one value."""

def evaluate(expr: str, *, explain: bool = ..., **arrays_and_settings: Any) -> _Result:
    """Compute an expression in as few passes over the data as it allows."""

def gen(shape: tuple[int, ...] | int | str, *, dist: Literal["normal", "uniform", "grid", "edge"] = ..., structure: Literal["lower", "upper", "spd"] | None = ..., seed: int = ..., **settings: Unpack[_Settings]) -> _Result:
    """Generate reproducible inputs; f32 unless --dtype says otherwise."""

def trmm(a: _Operand, b: _Operand, *, side: Literal["left", "right"] = ..., uplo: Literal["lower", "upper"] | None = ..., trans: Literal["n", "t", "c"] = ..., diag: Literal["non-unit", "unit", "zero"] = ..., alpha: complex = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*op(A)@B, or B@op(A) from the right, for a triangular A."""

def trsm(a: _Operand, b: _Operand, *, side: Literal["left", "right"] = ..., uplo: Literal["lower", "upper"] | None = ..., trans: Literal["n", "t", "c"] = ..., diag: Literal["non-unit", "unit", "zero"] = ..., alpha: complex = ..., **settings: Unpack[_Settings]) -> _Result:
    """Solve op(A)@X = alpha*B, or X@op(A) from the right, for a triangular A."""

def symm(a: _Operand, b: _Operand, c: _Operand | None = ..., *, side: Literal["left", "right"] = ..., uplo: Literal["lower", "upper"] | None = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*A@B + beta*C, or B@A from the right, for a symmetric A."""

def hemm(a: _Operand, b: _Operand, c: _Operand | None = ..., *, side: Literal["left", "right"] = ..., uplo: Literal["lower", "upper"] | None = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*A@B + beta*C, or B@A from the right, for a Hermitian A."""

def gemm(a: _Operand, b: _Operand, c: _Operand | None = ..., *, trans_a: Literal["n", "t", "c"] = ..., trans_b: Literal["n", "t", "c"] = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*op(A)@op(B) + beta*C."""

def syrk(a: _Operand, c: _Operand | None = ..., *, uplo: Literal["lower", "upper"] | None = ..., trans: Literal["n", "t", "c"] = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*op(A)@op(A).T + beta*C, exactly symmetric."""

def herk(a: _Operand, c: _Operand | None = ..., *, uplo: Literal["lower", "upper"] | None = ..., trans: Literal["n", "t", "c"] = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute alpha*op(A)@op(A).H + beta*C, exactly Hermitian."""

def syr2k(a: _Operand, b: _Operand, c: _Operand | None = ..., *, uplo: Literal["lower", "upper"] | None = ..., trans: Literal["n", "t", "c"] = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute P + P.T + beta*C, where P is alpha*op(A)@op(B).T."""

def her2k(a: _Operand, b: _Operand, c: _Operand | None = ..., *, uplo: Literal["lower", "upper"] | None = ..., trans: Literal["n", "t", "c"] = ..., alpha: complex = ..., beta: complex | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Compute P + P.H + beta*C, where P is alpha*op(A)@op(B).H."""
