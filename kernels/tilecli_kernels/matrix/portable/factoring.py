"""The portable Cholesky factor and triangular inverse, for matrices that fit in the registers of one thread block."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source
from tilecli_kernels.kernel import Port
from tilecli_kernels.matrix.template import Template

# By the size of an element: the order of the largest triangle that one thread keeps in its registers.
_MOST_HELD = {4: 16, 8: 8, 16: 4}
_LEAST_THREADS = 128


class CyclicLayout(NamedTuple):
    """A subgroup of `side` by `side` threads shares a matrix, of which each holds every `side`-th row and column."""

    side: int
    # The rows that one thread holds.
    held: int
    # The matrices of one thread block.
    subgroups: int


def cyclic_layout(working: DType, order: int, max_threads: int) -> CyclicLayout | None:
    """Returns the layout for matrices of this order, or None if they are too large."""
    most = _MOST_HELD[working.size]
    side = 4 if order <= 16 else 8 if order <= 8 * min(most, 8) or max_threads < 256 else 16
    held, subgroups = -(-order // side), max(min(_LEAST_THREADS, max_threads) // side**2, 1)
    return CyclicLayout(side, held, subgroups) if held <= most else None


@cache
def source(dialect: Dialect, name: str, working: DType, layout: CyclicLayout, a: Port) -> Source:
    """Returns the kernel "cholesky" or "inverse".

    It takes the buffers of a, out and the status flag, then two `MATRIX`, the number of matrices and the jitter.
    """
    threads = layout.subgroups * layout.side**2
    template = Template(dialect, working, THREADS=threads, SIDE=layout.side, HELD=layout.held)
    template.reads({"A": a})
    template.writes(working)
    return template.completed(f"{name}_in_registers", threads, "portable/cyclic.cu", f"portable/{name}.cu")
