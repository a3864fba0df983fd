"""The Cholesky factorization, and the solve and the inverse that rest on it."""

import math
from typing import Annotated

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import FLAG, REAL
from tilecli.matrix.factoring import routines
from tilecli.matrix.routines import Uplo
from tilecli.operations.matrix import UPLO, Matrix, Square, order_of, routine_node, shape_beside

IsFactor = Annotated[bool, Takes(FLAG, "A is a Cholesky factor, lower or upper, and stands for what it factors.")]


@operation(replaces="a")
def cholesky(
    a: Square,
    *,
    uplo: Annotated[Uplo, Takes(UPLO, "The triangle to read and to fill; without it, A's symmetry is checked.")] = None,
    jitter: Annotated[float, Takes(REAL, "A number that is added to A's diagonal first.")] = 0.0,
) -> Node:
    """Factor a positive definite A as L@L.H, or as U.H@U with --uplo upper.

    The other triangle of the result is zero. Without --uplo, A must be symmetric or Hermitian to rounding.
    """

    def make(flops: float) -> graph.Routine:
        return routines.Factorization(flops=flops, uplo=uplo, jitter=jitter)

    return routine_node(make, [a], a.shape, order_of(a) * math.prod(a.shape) / 3)


@operation(replaces="b")
def solve(a: Square, b: Matrix, *, factor: IsFactor = False) -> Node:
    """Solve A@X = B for a triangular or positive definite A.

    A must be triangular in fact, or else symmetric or Hermitian to rounding.
    """
    shape = shape_beside(a, b, "left", None, None)
    work = order_of(a) * (2 * math.prod(shape) + (0 if factor else math.prod(a.shape) / 3))
    return routine_node(lambda flops: routines.LinearSolve(flops=flops, factor=factor), [a, b], shape, work)


@operation(replaces="a")
def inverse(a: Square, *, factor: IsFactor = False) -> Node:
    """Invert a triangular or positive definite A.

    A triangle's inverse is triangular, and any other is exactly symmetric or Hermitian. To apply an inverse, `solve` is
    faster and more accurate.
    """
    work = order_of(a) * math.prod(a.shape) * (2 / 3 if factor else 1)
    return routine_node(lambda flops: routines.Inversion(flops=flops, factor=factor), [a], a.shape, work)
