"""How a matrix lies in memory, as far as a kernel's tiles and copies depend on that."""

from tilecli.matrix.problems import Factor, runs_by_rows
from tilecli.views import Shape, View
from tilecli_kernels.gpu.unit import VECTOR_BYTES
from tilecli_kernels.matrix.template import Layout


def has_aligned_rows(view: View) -> bool:
    """Tells whether the view's rows are contiguous and start on multiples of 16 bytes."""
    (between, down, across), size = view.strides, view.dtype.size
    return across == 1 and (view.memory.address + size * view.offset | size * between | size * down) % VECTOR_BYTES == 0


def has_runs(view: View) -> bool:
    """Tells whether the view's rows or its columns can be written 16 bytes at a time."""
    return has_aligned_rows(view) or has_aligned_rows(view.transposed)


def side_of(factor: Factor) -> int:
    """Returns the kernels' code for a factor's triangle: 1 if lower, -1 if upper, and 0 for a general matrix."""
    return 0 if factor.form == "general" else 1 if factor.lower else -1


def count_tiles(size: tuple[int, int], shape: Shape) -> int:
    batch, rows, columns = shape
    return batch * -(-rows // size[0]) * -(-columns // size[1])


def layout_of(view: View, conjugated: bool = False) -> Layout:
    """Returns the layout of a factor that is given as (batch, lines, K)."""
    k_major, run = runs_by_rows(view), VECTOR_BYTES // view.dtype.size
    inner, outer = (2, 1) if k_major else (1, 2)
    direction = view.strides[inner]
    first = (view.memory.address + (view.offset + (direction < 0)) * view.dtype.size) % VECTOR_BYTES
    aligned = not first and (view.shape[inner] | view.strides[outer] | view.strides[0]) % run == 0
    return Layout(k_major, direction * run if aligned and abs(direction) == 1 else 1, conjugated)
