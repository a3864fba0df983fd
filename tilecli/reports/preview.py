"""Shows the corners of a result that is not written anywhere."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from tilecli.host import HostBuffer
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, Storage, View, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from rich.console import RenderableType

_EDGE = 3


def _shown(extent: int) -> list[int]:
    """Returns the indices along one axis that a preview shows."""
    return [*range(extent)] if extent <= 2 * _EDGE else [*range(_EDGE), *range(extent - _EDGE, extent)]


def _shown_offsets(shape: Shape) -> list[int]:
    """Returns the offsets of the elements in the corners of the first matrix."""
    matrix = shape[-2:]
    indices = itertools.product(*map(_shown, matrix)) if math.prod(shape) else ()
    return [sum(i * stride for i, stride in zip(index, c_strides(matrix), strict=True)) for index in indices]


class Corners(Storage):
    """Storage for a dense array that keeps only what a preview shows, so that a preview needs no room."""

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self._elements = dict.fromkeys(_shown_offsets(shape), bytes(dtype.size))

    def write(self, view: View, data: memoryview) -> None:
        order, packed, size = view.storage_order, view.packed(None), view.dtype.size
        for offset in self._elements:
            rest, at = offset - view.offset, 0
            for axis in order:
                index = min(max(rest // view.strides[axis], 0), view.shape[axis] - 1)
                rest, at = rest - index * view.strides[axis], at + index * packed.strides[axis]
            if rest == 0:
                self._elements[offset] = bytes(data[at * size : (at + 1) * size])

    def read(self, view: View, into: memoryview) -> None:
        """Reads one of the elements that a preview shows."""
        into[:] = self._elements[view.offset]


def preview(result: View, executor: Executor) -> "Callable[[], RenderableType]":
    """Reads the corners now, while the result exists, and returns a function that draws them."""
    offsets, dtype = _shown_offsets(result.shape), result.dtype
    raw = View.dense(HostBuffer.allocate(len(offsets) * dtype.size), dtype, (len(offsets),))
    for index, offset in enumerate(offsets):
        one = executor.to_host(result.laid_out((), (), offset))
        raw.memory.window(index * dtype.size, dtype.size)[:] = one.memory.window(one.offset * dtype.size, dtype.size)
    wide = View.dense(HostBuffer.allocate(16 * len(offsets)), dtypes.C128, raw.shape)
    executor.copy(raw, wide)
    values = wide.memory.window(0, wide.nbytes).cast("d").tolist() if offsets else []
    cells = [_cell(complex(real, imag), dtype) for real, imag in zip(values[::2], values[1::2], strict=True)]
    return lambda: _table(cells, dtype, result.shape)


def _cell(value: complex, dtype: DType) -> str:
    if dtype == dtypes.BOOL:
        return str(bool(value))
    digits = min(math.ceil((dtype.fraction_bits + 1) * math.log10(2)) + 1, 4 if dtype.is_complex else 7)
    return format(value if dtype.is_complex else value.real, f".{digits}g")


def _table(cells: list[str], dtype: DType, shape: Shape) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    rows, columns = (1, 1, *shape)[-2:]
    width = len(_shown(columns))
    lines = [cells[start : start + width] for start in range(0, len(cells), width or 1)]
    if columns > width:
        lines = [[*line[:_EDGE], "…", *line[_EDGE:]] for line in lines]
    if lines and rows > len(lines):
        lines.insert(_EDGE, ["…"] * len(lines[0]))
    grid = Table.grid(padding=(0, 2), pad_edge=True)
    for _ in lines[0] if lines else ():
        grid.add_column(justify="right", overflow="fold")
    for line in lines:
        grid.add_row(*map(Text, line))
    first = ", first matrix" * (len(shape) > 2)
    return Group(Text(f"{dtype.name} {shape}{first}; not saved, as there is no -o"), grid)
