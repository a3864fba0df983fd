"""BLAS level 3: triangular, symmetric and general products, and the triangular solve."""

import math
from collections.abc import Callable
from typing import Annotated

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import OPERAND, SCALAR, choice
from tilecli.errors import InputError
from tilecli.matrix import routines
from tilecli.matrix.problems import Diagonal
from tilecli.views import Shape
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

UPLO = choice("lower", "upper", l="lower", u="upper")
_TRANS = choice("n", "t", "c")
_DIAG = choice("non-unit", "unit", "zero", n="non-unit", u="unit", z="zero", nonunit="non-unit")

Square = Annotated[Node, Takes(OPERAND, "A square matrix, or a batch of them.")]
Matrix = Annotated[Node, Takes(OPERAND, "A matrix, a batch of them, or a vector.")]
Addend = Annotated[Node | None, Takes(OPERAND, "An array that broadcasts to the result.")]
Side = Annotated[routines.Side, Takes(choice("left", "right", l="left", r="right"), "The side of B on which A stands.")]
Uplo = Annotated[routines.Uplo, Takes(UPLO, "The triangle of A that counts; without it, A's structure is checked.")]
ResultUplo = Annotated[routines.Uplo, Takes(UPLO, "The triangle to compute; the other is C's, or zero. Else both.")]
Trans = Annotated[routines.Trans, Takes(_TRANS, "op: as stored, transposed, or transposed and conjugated.")]
Diag = Annotated[Diagonal, Takes(_DIAG, "A's diagonal: as stored, all ones, or all zeros.")]
Alpha = Annotated[complex, Takes(SCALAR, "The factor of the product.")]
Beta = Annotated[complex | None, Takes(SCALAR, "The factor of C; 1 if C is given.")]


def _require_axes(x: Node, name: str, least: int) -> None:
    if len(x.shape) < least:
        given = f"has shape {x.shape}" if x.shape else "is a single number"
        for_number = "give an array; the BLAS routines take a factor as --alpha"
        hint = "rows and columns are the last two axes" if x.shape else for_number
        raise InputError(f"{name} {given}, and must be a matrix{' or a vector' * (least == 1)}", hint)


def order_of(a: Node) -> int:
    """Returns the number of rows of A, which must be square."""
    _require_axes(a, "A", 2)
    if a.shape[-2] != a.shape[-1]:
        raise InputError(f"A has shape {a.shape}, and must be square", "check the order of the operands")
    return a.shape[-1]


def _mismatch(a: Node, b: Node, cause: str, hint: str) -> InputError:
    return InputError(f"shapes {a.shape} and {b.shape} do not fit: {cause}", hint)


def _batch(a: Node, b: Node) -> Shape:
    """Returns the shape to which the batch axes of A and B broadcast."""
    if not a.shape[:-2] or not b.shape[:-2]:
        return a.shape[:-2] or b.shape[:-2]
    try:
        return graph.broadcast(a.shape[:-2], b.shape[:-2])
    except InputError as error:
        raise _mismatch(a, b, f"their batches' {error.message}", "the axes before the last two are the batch") from None


def shape_beside(a: Node, b: Node, side: str, meaning: str | None, for_rows: str | None) -> Shape:
    """Returns the shape of B once a square A has multiplied or divided it.

    The last two arguments serve the hint. `meaning` says what the other side computes, if the command has one, and
    `for_rows` gives the options that apply A from the left to each row of B, if any do.
    """
    order = order_of(a)
    _require_axes(b, "B", 1)
    axis, lines = (-1, "elements") if len(b.shape) == 1 else (-2, "rows") if side == "left" else (-1, "columns")
    if b.shape[axis] == order:
        return (*_batch(a, b), *b.shape[-2:])
    if order not in b.shape[-2:]:
        hint = f"B needs {order} {lines}"
    elif side == "right":
        hint = f"if {meaning} is what you want, use --side left"
    elif meaning is None or _is_vector_for_each(a, b):
        hint = _as_columns(b)
    elif for_rows == "--side right" and len(a.shape) == 2:
        hint = f"use --side right for {meaning}, which also applies A to each row of B as a vector"
    else:
        rows = f"if each row of B is a vector, use {for_rows}" if for_rows and len(a.shape) == 2 else _as_columns(b)
        hint = f"{rows}; if {meaning} is what you want, change only --side"
    raise _mismatch(a, b, f"A is of order {order}, and B has {b.shape[axis]} {lines}", hint)


def _is_vector_for_each(a: Node, b: Node) -> bool:
    """Tells whether A is a batch, and B has just the shape of one vector for each of its matrices."""
    return len(a.shape) > 2 and a.shape[:-2] == b.shape[:-1]


def _as_columns(b: Node) -> str:
    return f"if B is a batch of vectors, make each a column: `B[..., None]`, of shape {(*b.shape, 1)}"


def _with_addend(shape: Shape, c: Node | None, beta: complex | None, matrix_axes: int) -> tuple[Shape, complex]:
    """Returns the result's shape, of which C may widen only the batch, and the factor of C."""
    if c is None:
        if beta:
            raise InputError("a beta other than zero needs C", "give C as the last operand, or leave --beta out")
        return shape, beta or 0
    try:
        joined: Shape | None = graph.broadcast(shape, c.shape)
    except InputError:
        joined = None
    if joined is None or joined[len(joined) - matrix_axes :] != shape[len(shape) - matrix_axes :]:
        message = f"C has shape {c.shape}, and the product has shape {shape}"
        raise InputError(message, "C must have the product's shape, or broadcast to it")
    return joined, 1 if beta is None else beta


def _result_type(operands: list[Node], *scalars: complex) -> DType:
    """Returns the operands' common type, or f32 for fp8 alone, which could hardly hold a sum of products."""
    dtype = graph.common_type(*operands, *map(graph.scalar, scalars))
    only_fp8 = all(x.dtype.size == 1 or x.weak for x in operands if x.dtype.is_inexact)
    return dtypes.F32 if only_fp8 and dtype.is_narrow else dtype


def routine_node(
    make: Callable[[float], graph.Routine], given: list[Node | None], shape: Shape, real_flops: float, *scalars: complex
) -> Node:
    """Returns a routine's node, with integer and scalar operands cast to floats. `make` takes its count of flops."""
    operands = [operand for operand in given if operand]
    dtype = _result_type(operands, *scalars)
    floats = tuple(
        x if x.dtype.is_inexact and not x.weak else graph.cast(x, dtype if x.dtype.is_complex else dtype.real)
        for x in operands
    )
    return graph.routine(make(float(real_flops * (4 if dtype.is_complex else 1))), floats, dtype, shape)


def _triangular(kind: type[routines.TriangularProduct | routines.TriangularSolve], summary: str) -> Callable[..., Node]:
    """Declares trmm or trsm."""

    @operation(replaces="b")
    def triangular(
        a: Square,
        b: Matrix,
        *,
        side: Side = "left",
        uplo: Uplo = None,
        trans: Trans = "n",
        diag: Diag = "non-unit",
        alpha: Alpha = 1,
    ) -> Node:
        sides = "B@op(A)" if side == "left" else "op(A)@B"
        meaning = f"the X of {sides.replace('B', 'X')} = B" if kind is routines.TriangularSolve else sides
        # Transposed, op(A)@x is x@op(A).T. BLAS has no option for the conjugate alone, which "c" would become.
        flipped = None if trans == "c" and a.dtype.is_complex else "t" if trans == "n" else "n"
        shape = shape_beside(a, b, side, meaning, flipped and f"--side right --trans {flipped}")
        if kind is routines.TriangularSolve and diag == "zero":
            hint = "leave --diag out for A's own diagonal, or use --diag unit for ones"
            raise InputError("A is singular: --diag zero makes its diagonal zero from index 0", hint)

        def make(flops: float) -> graph.Routine:
            return kind(flops=flops, side=side, uplo=uplo, trans=trans, diag=diag, alpha=alpha)

        return routine_node(make, [a, b], shape, math.prod(shape) * a.shape[-1], alpha)

    triangular.__doc__ = (
        f"{summary}\n\nOnly the triangle that --uplo names counts. Without it, A must be triangular in fact."
    )
    return triangular


def _symmetric(hermitian: bool) -> Callable[..., Node]:
    """Declares symm or hemm."""

    @operation(replaces="c")
    def symmetric(
        a: Square,
        b: Matrix,
        c: Addend = None,
        *,
        side: Side = "left",
        uplo: Uplo = None,
        alpha: Alpha = 1,
        beta: Beta = None,
    ) -> Node:
        for_rows = None if hermitian and a.dtype.is_complex else "--side right"
        product = shape_beside(a, b, side, "B@A" if side == "left" else "A@B", for_rows)
        shape, factor = _with_addend(product, c, beta, min(len(b.shape), 2))

        def make(flops: float) -> graph.Routine:
            return routines.SymmetricProduct(
                flops=flops, hermitian=hermitian, side=side, uplo=uplo, alpha=alpha, beta=factor
            )

        return routine_node(make, [a, b, c], shape, 2 * math.prod(shape) * a.shape[-1], alpha, factor)

    kind = "Hermitian" if hermitian else "symmetric"
    symmetric.__doc__ = (
        f"Compute alpha*A@B + beta*C, or B@A from the right, for a {kind} A.\n\n"
        f"Only the triangle that --uplo names counts. Without it, A must be {kind} to rounding."
    )
    return symmetric


def _rank_update(
    a: Node,
    b: Node | None,
    c: Node | None,
    uplo: routines.Uplo,
    trans: routines.Trans,
    alpha: complex,
    beta: complex | None,
    *,
    hermitian: bool,
) -> Node:
    """Returns the node of a rank-k update, or of a rank-2k update if there is a B."""
    other = b or a
    _require_axes(a, "A", 1)
    _require_axes(other, "B", 1)
    if (a.shape + (1,) * (len(a.shape) == 1))[-2:] != (other.shape + (1,) * (len(other.shape) == 1))[-2:]:
        is_transposed = a.shape[-2:] == other.shape[-2:][::-1]
        hint = "check the operands; C comes after both"
        if is_transposed:
            hint = f"transpose the one whose {'columns' if trans == 'n' else 'rows'} should number the result's rows"
        raise _mismatch(a, other, "A and B must have the same rows and columns", hint)
    order, k = (*a.shape[-2:], 1)[:2][:: 1 if trans == "n" else -1]
    shape, factor = _with_addend((*_batch(a, other), order, order), c, beta, 2)
    if (a.dtype.is_complex or other.dtype.is_complex) and trans == ("t" if hermitian else "c"):
        plain, conjugating = ("syr2k", "her2k") if b else ("syrk", "herk")
        hint = f"for a plain transpose, use {plain} with --trans t; to conjugate too, {conjugating} with --trans c"
        raise InputError(f"--trans {trans} would not give a {'Hermitian' if hermitian else 'symmetric'} result", hint)
    for name, scalar in {"--alpha": 0 if b else alpha, "--beta": factor}.items():
        if hermitian and scalar.imag:
            hint = "give a real number; gemm takes a complex one, for a result that is not Hermitian"
            raise InputError(f"{name} must be real, or the result would not be Hermitian", hint)

    def make(flops: float) -> graph.Routine:
        return routines.RankUpdate(
            flops=flops, hermitian=hermitian, paired=b is not None, uplo=uplo, trans=trans, alpha=alpha, beta=factor
        )

    return routine_node(
        make, [a, b, c], shape, math.prod(shape[:-1]) * (order + 1) * k * (2 if b else 1), alpha, factor
    )


def _rank_k(hermitian: bool, summary: str) -> Callable[..., Node]:
    """Declares syrk or herk."""

    @operation(replaces="c")
    def rank_k(
        a: Matrix, c: Addend = None, *, uplo: ResultUplo = None, trans: Trans = "n", alpha: Alpha = 1, beta: Beta = None
    ) -> Node:
        return _rank_update(a, None, c, uplo, trans, alpha, beta, hermitian=hermitian)

    rank_k.__doc__ = summary
    return rank_k


def _rank_2k(hermitian: bool, summary: str) -> Callable[..., Node]:
    """Declares syr2k or her2k."""

    @operation(replaces="c")
    def rank_2k(
        a: Matrix,
        b: Matrix,
        c: Addend = None,
        *,
        uplo: ResultUplo = None,
        trans: Trans = "n",
        alpha: Alpha = 1,
        beta: Beta = None,
    ) -> Node:
        return _rank_update(a, b, c, uplo, trans, alpha, beta, hermitian=hermitian)

    rank_2k.__doc__ = summary
    return rank_2k


trmm = _triangular(routines.TriangularProduct, "Compute alpha*op(A)@B, or B@op(A) from the right, for a triangular A.")
trsm = _triangular(routines.TriangularSolve, "Solve op(A)@X = alpha*B, or X@op(A) from the right, for a triangular A.")
symm = _symmetric(hermitian=False)
hemm = _symmetric(hermitian=True)
syrk = _rank_k(False, "Compute alpha*op(A)@op(A).T + beta*C, exactly symmetric.")
herk = _rank_k(True, "Compute alpha*op(A)@op(A).H + beta*C, exactly Hermitian.")
syr2k = _rank_2k(False, "Compute P + P.T + beta*C, where P is alpha*op(A)@op(B).T.")
her2k = _rank_2k(True, "Compute P + P.H + beta*C, where P is alpha*op(A)@op(B).H.")


@operation(replaces="c")
def gemm(
    a: Matrix,
    b: Matrix,
    c: Addend = None,
    *,
    trans_a: Trans = "n",
    trans_b: Trans = "n",
    alpha: Alpha = 1,
    beta: Beta = None,
) -> Node:
    """Compute alpha*op(A)@op(B) + beta*C.

    A vector is a row on the left and a column on the right, as in NumPy.
    """
    _require_axes(a, "A", 1)
    _require_axes(b, "B", 1)
    *rows, k = a.shape[-2:][:: 1 if trans_a == "n" else -1]
    k_of_b, *columns = b.shape[-2:][:: 1 if trans_b == "n" else -1]
    if k != k_of_b:
        hint = "check the order of the operands, and which of them should be transposed"
        if _is_vector_for_each(a, b) and b.shape[-1] == k and trans_b == "n":
            hint = _as_columns(b)  # a transposed B would fit too, and multiply every matrix by every vector
        raise _mismatch(a, b, f"op(A) has {k} columns, and op(B) has {k_of_b} rows", hint)
    shape, factor = _with_addend((*_batch(a, b), *rows, *columns), c, beta, len(rows + columns))

    def make(flops: float) -> graph.Routine:
        return routines.GeneralProduct(flops=flops, trans_a=trans_a, trans_b=trans_b, alpha=alpha, beta=factor)

    return routine_node(make, [a, b, c], shape, 2 * math.prod(shape) * k, alpha, factor)
