"""Vectors with one value for each row or column. Rows and columns are the last two axes."""

from tilecli import graph
from tilecli.errors import InputError
from tilecli.graph import Node
from tilecli.views import Shape


def along_rows(vector: Node, shape: Shape) -> Node:
    """(..., M) or (..., M, 1), lined up with an array of shape (..., M, N)."""
    return _along(vector, shape, -2, "row")


def along_columns(vector: Node, shape: Shape) -> Node:
    """(..., N) or (..., 1, N), lined up with an array of shape (..., M, N)."""
    return _along(vector, shape, -1, "column")


def _along(vector: Node, shape: Shape, axis: int, line: str) -> Node:
    if len(shape) < -axis:
        raise InputError(f"an array of shape {shape} has no {line}s", "rows and columns are the last two axes")
    count, given = shape[axis], vector.shape
    batch = list(range(len(given) - 1))
    if given[-2:] in ((count, 1), (1, count)) and (given[axis] == count or len(given) == 2):
        # Its kept axis, or a plain vector saved as a matrix, as MATLAB does.
        *batch, second_last = batch
        running = second_last if given[-2] == count else len(given) - 1
    elif given[-1:] == (count,):
        running = len(given) - 1
    else:
        message = f"values of shape {given} are not one for each of the {count} {line}s of {shape}"
        raise InputError(message, f"give one value for each {line}, along the last axis")
    placed = graph.rearranged(vector, (*batch, running, None) if axis == -2 else (*batch, None, running))
    if len(shape) == 1 and not batch:
        placed = graph.rearranged(vector, (running,))
    if graph.broadcast(shape, placed.shape) != shape:
        message = f"values of shape {given} are more than one for each {line} of {shape}"
        raise InputError(message, "their leading axes must match the array's batch")
    return placed
