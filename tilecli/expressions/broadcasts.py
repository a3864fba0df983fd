"""Operands with one value for each row, column or block. Rows and columns are the last two axes."""

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.errors import InputError
from tilecli.views import Shape


def require_axes(shape: Shape, count: int, parts: str) -> None:
    if len(shape) < count:
        raise InputError(f"an array of shape {shape} has no {parts}", "rows and columns are the last two axes")


def along_rows(vector: Node, shape: Shape) -> Node:
    """Lines up a vector of shape (..., M) or (..., M, 1) with an array of shape (..., M, N)."""
    return _along(vector, shape, -2, "row")


def along_columns(vector: Node, shape: Shape) -> Node:
    """Lines up a vector of shape (..., N) or (..., 1, N) with an array of shape (..., M, N)."""
    return _along(vector, shape, -1, "column")


def _along(vector: Node, shape: Shape, axis: int, line: str) -> Node:
    require_axes(shape, -axis, f"{line}s")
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
    _require_batch(placed.shape[:-2], given, shape, line)
    return placed


def block_of(sides: Shape) -> tuple[int, int]:
    """Returns a block's rows and columns; one number means a square."""
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise InputError(f"{'x'.join(map(str, sides))} is not a block", "give its rows and columns, each at least 1")
    return sides[0], sides[-1]


def along_blocks(values: Node, block: tuple[int, int], shape: Shape) -> Node:
    """Repeats values of shape (..., M / rows, N / columns), each rounded up, over an array of shape (..., M, N)."""
    require_axes(shape, 2, "blocks")
    grid = tuple(-(-extent // side) for extent, side in zip(shape[-2:], block, strict=True))
    if values.shape[-2:] != grid:
        message = f"values of shape {values.shape} are not one for each {block[0]}x{block[1]} block of {shape}"
        raise InputError(message, f"that takes shape {grid}, as short blocks at the edges count")
    _require_batch(values.shape[:-2], values.shape, shape, "block")
    return graph.spread(values, block, shape[-2:])


def _require_batch(batch: Shape, given: Shape, shape: Shape, part: str) -> None:
    pairs = zip(batch[::-1], shape[-3::-1], strict=False)
    if len(batch) > len(shape[:-2]) or any(own != extent and 1 not in (own, extent) for own, extent in pairs):
        message = f"values of shape {given} are not one for each {part} of {shape}"
        raise InputError(message, "their leading axes must broadcast with the array's batch")
