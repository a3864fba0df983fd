"""Written by scripts/generate.py from the commands' declarations."""
# fmt: off
# ruff: noqa: E501

from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, Unpack

from numpy.typing import ArrayLike, DTypeLike, NDArray

# An array of the operands' library; None where the result goes to a file.
_Result: TypeAlias = NDArray[Any] | Any
_Path: TypeAlias = str | PathLike[str]

class _SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _SupportsDLPack | _Path

__version__: str

def load(spelling: _Path) -> NDArray[Any]: ...
def save(path: _Path, array: ArrayLike | _SupportsDLPack) -> None: ...

class _Settings(TypedDict, total=False):
    output: _Path | None
    print: bool
    in_place: bool
    dtype: DTypeLike | Any | None
    saturate: bool
    allow_overflow: bool
    backend: str | None
    device: int | str | None
    check: bool
    judge: _Operand | None
    intermediates: Literal["bf16", "f16", "tf32", "e4m3", "e5m2"] | None
    plot: _Path | None
    memory: int | str | None
    include: str | list[str]
    exclude: str | list[str]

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

def reduce(kind: Literal["sum", "prod", "mean", "min", "max", "absmax", "var", "std", "norm", "argmin", "argmax"], x: _Operand, *, axis: str | None = ..., keepdims: bool = ..., by: Literal["row", "col"] | None = ..., ddof: float | None = ..., **settings: Unpack[_Settings]) -> _Result:
    """Reduce some axes of an array, or all of it, to one value."""

def evaluate(expr: str, *, save: str | list[str] | dict[str, Any] = ..., explain: bool = ..., **arrays_and_settings: Any) -> _Result:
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

def cholesky(a: _Operand, *, uplo: Literal["lower", "upper"] | None = ..., jitter: float = ..., **settings: Unpack[_Settings]) -> _Result:
    """Factor a positive definite A as L@L.H, or as U.H@U with --uplo upper."""

def solve(a: _Operand, b: _Operand, *, factor: bool = ..., **settings: Unpack[_Settings]) -> _Result:
    """Solve A@X = B for a triangular or positive definite A."""

def inverse(a: _Operand, *, factor: bool = ..., **settings: Unpack[_Settings]) -> _Result:
    """Invert a triangular or positive definite A."""

def compare(got: _Operand, want: _Operand, *, ulp: int | None = ..., rtol: float | None = ..., atol: float | None = ..., norm: float | None = ..., preset: Literal["blas3"] | None = ..., allow_overflow: bool = ..., plot: _Path | None = ..., include: str | list[str] = ..., exclude: str | list[str] = ..., memory: int | str | None = ...) -> dict[str, Any]:
    """Compare two arrays or checkpoints, and exit 1 unless they agree; by default, on equal values."""

def info(*file: _Operand, include: str | list[str] = ..., exclude: str | list[str] = ..., memory: int | str | None = ...) -> dict[str, Any]:
    """Show each array's shape, type, order, size and range, and count its NaNs, infinities, subnormals and zeros."""

def run(file: _Path, *, set: str | list[str] | dict[str, Any] = ..., dry_run: bool = ..., only: str | None = ..., keep_going: bool = ..., resume: bool = ..., workers: int | None = ..., scheduler: str | None = ..., dtype: DTypeLike | Any | None = ..., saturate: bool | None = ..., allow_overflow: bool | None = ..., backend: str | None = ..., device: int | str | None = ..., check: bool | None = ..., memory: int | str | None = ...) -> dict[str, Any]:
    """Run a batch of jobs from a YAML file."""

def quantize(weights: _Operand | dict[str, Any], *, scheme: Literal["fp8-block", "fp8-row", "mxfp8", "mxfp4", "nvfp4"], output: _Path | None = ..., block: tuple[int, ...] | int | str | None = ..., scale_rule: Literal["floor", "ceil"] | None = ..., include: str | list[str] = ..., exclude: str | list[str] = ..., check: bool = ..., backend: str | None = ..., device: int | str | None = ..., memory: int | str | None = ...) -> Any:
    """Store weights in 8 or 4 bits with scales for blocks, and report each one's error."""

def dequantize(weights: _Operand | dict[str, Any], *, output: _Path | None = ..., dtype: DTypeLike | Any | None = ..., block: tuple[int, ...] | int | str | None = ..., saturate: bool = ..., allow_overflow: bool = ..., include: str | list[str] = ..., exclude: str | list[str] = ..., check: bool = ..., backend: str | None = ..., device: int | str | None = ..., memory: int | str | None = ...) -> Any:
    """Multiply quantised weights back by their scales."""
