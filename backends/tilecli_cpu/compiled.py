"""Decides which problems suit the compiled matrix loops, and launches them."""

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tilecli.backend import tape
from tilecli.host import HostBuffer
from tilecli.matrix import elements, split_k
from tilecli.matrix.blocks import has_type
from tilecli.matrix.problems import Cholesky, Factor, Inverse, Product, Solve, is_same, reversed_along, runs_by_rows
from tilecli.views import View
from tilecli_cpu import lauum, panels, potrf, small_gemm, symv, trtri
from tilecli_cpu.microkernel import PARTIAL_SUM, Tile, layout
from tilecli_kernels import dtypes
from tilecli_kernels.llvm.builder import CACHE_LINE, Processor

if TYPE_CHECKING:
    from tilecli_cpu.device import CpuDevice

# A matrix is small up to this order. A product is thin if one of its extents is at most `_THIN`.
_SMALL, _THIN = 128, 48
# So much of b stays in a core's cache while the rows of a pass by.
_CACHED_BYTES = 1 << 19
# BLAS's products with one vector run along the sums, which is faster from this length.
_VECTOR_K = 12
# A larger matrix is not read from a cache, so copying it is faster than reading it across its rows.
_STRIDED_BYTES = 32 << 20
# Each panel of a Cholesky factor waits for the last, so a matrix keeps one thread busy for so many of its rows.
_ORDER_FOR_A_THREAD = 160


def launch(
    device: "CpuDevice",
    source: str,
    units: int,
    nbytes: int,
    arguments: struct.Struct,
    batches: Sequence[View],
    buffers: Sequence[View],
    numbers: Sequence[float],
) -> None:
    """Runs a loop that takes each batch's address and strides, each buffer's address, and then the numbers.

    The thread pool weighs the work as that of moving `nbytes`.
    """
    run, views = device.threads.sharing(device.jit.function(source), units, nbytes), [*batches, *buffers]
    words = [*(word for view in batches for word in layout(view)), *(view.offset * view.dtype.size for view in buffers)]
    places = [*range(0, 4 * len(batches), 4), *range(4 * len(batches), len(words))]

    def start(*memories: HostBuffer) -> None:
        bound = words.copy()
        for place, memory in zip(places, memories, strict=True):
            bound[place] += memory.address
        run(arguments.pack(*bound, *numbers), 0, units)

    tape.perform(start, *[view.memory for view in views])


def _has_dense_rows(view: View) -> bool:
    return view.strides[-1] == 1 or view.shape[-1] == 1


def _suits(product: Product) -> bool:
    """Tells whether the loop beats BLAS on a product as it is posed, with vectors along the result's rows."""
    (m, n, k), a, b = product.extents, product.a.view, product.b.view
    if not _has_dense_rows(product.out) or (n == 1 and k > (_VECTOR_K if product.a.form == "general" else _SMALL)):
        return False
    if not _has_dense_rows(b) and 4 * k * n * (b.shape[0] if b.strides[0] else 1) > a.size + product.out.size:
        return False  # copying b would take too long
    if max(m, n, k) <= _SMALL:
        return True
    if product.a.form == "symmetric" and n > _THIN // 2 and m > 8 * _SMALL:
        return False  # each pass reads half of a across its rows
    streams = k <= _THIN or (runs_by_rows(a) and k * n * b.dtype.size <= _CACHED_BYTES)
    return streams and min(n, k) <= _THIN


def _as_plain_product(product: Product) -> Product | None:
    """Poses a real product in the form that the loop takes, if there is one."""
    if product.is_rank_update and product.upper != "kept" and product.extents[2] <= _THIN // 2:
        # Opposite elements are the same sums, and computing both costs less than mirroring.
        product = product._replace(upper="product")
    typed = all(has_type(view, product.working) for view in product.views[:3])
    if product.working.is_complex or not (typed and product.is_bare) or product.beta != 0 or product.upper != "product":
        return None
    if product.a.form == "symmetric" and not product.a.lower:
        return product._replace(a=product.a.transposed)
    return product.as_lower()


def multiply(device: "CpuDevice", given: Product) -> bool:
    """Computes a small or thin product and returns True, or leaves it."""
    plain = _as_plain_product(given)
    if plain and _is_symv(plain):
        _symv(device, plain)
        return True
    product = plain and next((each for each in (plain, plain.transposed) if each and _suits(each)), None)
    if product is None:
        return False
    _in_tiles(device, product._replace(b=Factor(_with_dense_rows(device, product.b.view))), solves=False)
    return True


def _with_dense_rows(device: "CpuDevice", view: View) -> View:
    if _has_dense_rows(view):
        return view
    dense = device.empty(view.dtype, (view.shape[0] if view.strides[0] else 1, *view.shape[1:])).broadcast(view.shape)
    elements.copy(device, view, dense)
    return dense


def _is_symv(product: Product) -> bool:
    order, columns, _ = product.extents
    return product.a.form == "symmetric" and columns == 1 and order > symv.STRIP and 1 in product.a.view.strides[1:]


def _symv(device: "CpuDevice", product: Product) -> None:
    a = product.a if _has_dense_rows(product.a.view) else product.a.transposed
    x, out, working = _with_dense_rows(device, product.b.view.transposed), product.out, product.working
    sums = split_k.room_for_sums(device, product, symv.STRIP)
    source = symv.source(device.jit.processor, working, device.jit.vector_bytes // working.size, a.lower)
    batches, units = [a.view, x, sums.rearranged((1, 0, 2))], sums.shape[0] * out.shape[0]
    launch(device, source, units, a.view.size * working.size // 2, symv.ARGUMENTS, batches, [], [out.shape[1]])
    split_k.add_up(device, sums, out)
    if product.alpha != 1:
        elements.copy(device, out, out, product.alpha)


def solve(device: "CpuDevice", problem: Solve) -> bool:
    """Solves a small or thin system and returns True, or leaves it. It does not look for zero pivots."""
    a, b, x, working, alpha, _ = problem
    alike = Product(a, Factor(x), x, working)
    if not (_as_plain_product(alike) and _suits(alike)):
        return False
    is_readable = has_type(b, working) and _has_dense_rows(b)
    if (is_same(b, x) or not is_readable) and x.shape[-1] > _tile_for(device, x).columns:
        return False  # tiles overlap, and one would read what another has solved
    if not is_readable:
        elements.copy(device, b, x)
    _in_tiles(device, Product(a, Factor(b if is_readable else x), x, working, alpha).as_lower(), solves=True)
    return True


def _tile_for(device: "CpuDevice", out: View) -> Tile:
    _, rows, columns = out.shape
    return small_gemm.tile_for(rows, columns, device.jit.vector_bytes // out.dtype.size, device.jit.vector_bytes)


def _in_tiles(device: "CpuDevice", product: Product, *, solves: bool) -> None:
    (m, n, k), (a, b, out), working = product.extents, product.views[:3], product.working
    tile, is_long = _tile_for(device, out), k > PARTIAL_SUM
    variant = small_gemm.Variant(working, tile, product.a.form, product.a.diagonal, is_long, solves)
    panel = max(_CACHED_BYTES // (2 * k * working.size * tile.columns), 1) * tile.columns
    # Where two panels share the columns of a vector, both write the same values there.
    count = out.shape[0] * -(-n // panel)
    units = count if solves else count * -(-m // tile.rows)
    nbytes = (a.size + out.size + out.size * k // 16) * working.size
    source, numbers = small_gemm.source(device.jit.processor, variant), [m, n, k, panel, product.alpha.real]
    launch(device, source, units, nbytes, small_gemm.ARGUMENTS, [a, b, out], [], numbers)


def invert(device: "CpuDevice", problem: Inverse) -> None:
    """Inverts real triangles into an out with contiguous rows, or columns if `left`. It does not test the pivots."""
    if not has_type(problem.a.view, problem.working):
        problem = problem._replace(a=elements.converted(device, problem.a, problem.working))
    if problem.out.shape[-1] ** 2 * problem.working.size > _STRIDED_BYTES:
        a = problem.a.view
        a = _with_dense_rows(device, a.transposed).transposed if problem.left else _with_dense_rows(device, a)
        problem = problem.over(a, problem.out)
    a, out = problem.as_right().views
    _in_panels(device, trtri.source, problem.left, a, reversed_along(out, -1) if problem.left else out)


def gram(device: "CpuDevice", x: View, out: View) -> None:
    """Sets the lower triangle of an out with contiguous rows or columns to X' X, for real lower triangles X."""
    upper = not _has_dense_rows(out)
    _in_panels(device, lauum.source, upper, x.transposed, out.transposed if upper else out)


def _shares(device: "CpuDevice", count: int) -> tuple[int, int]:
    """Divides pieces of work among units, which each need a buffer. Returns the units, and the pieces of one."""
    share = -(-count // (4 * device.workers))
    return -(-count // share), share


def _cubic_work(out: View) -> int:
    """Returns the bytes that could be moved in the time that it takes to factor or invert into out."""
    return out.nbytes * (4 + out.shape[-1] // 64)


def _in_panels(
    device: "CpuDevice", source: Callable[[Processor, small_gemm.Variant, bool], str], flipped: bool, a: View, out: View
) -> None:
    """Launches trtri or lauum. `flipped` is its source's last argument."""
    (batch, order, _), working, vector_bytes = out.shape, out.dtype, device.jit.vector_bytes
    is_long = order > PARTIAL_SUM
    tile = panels.tile_for(vector_bytes // working.size, vector_bytes, is_long)
    variant = small_gemm.Variant(working, tile, "triangular", "non-unit", is_long, solves=False)
    count = batch * (order // tile.columns)
    units, share = _shares(device, count)
    batches = [a, device.empty(working, (units, *panels.buffer_shape(tile, order))), out]
    numbers = [order, order, order, tile.columns, 1, count, share]
    text = source(device.jit.processor, variant, flipped)
    launch(device, text, units, _cubic_work(out), panels.ARGUMENTS, batches, [], numbers)


def cholesky(device: "CpuDevice", problem: Cholesky, status: View) -> None:
    """Factors real matrices into an out with contiguous rows or columns. Threads share each, if they are few."""
    a, out, working, jitter = problem
    if not has_type(a, working) or 1 not in a.strides[1:]:
        elements.copy(device, a, out)
        a = out
    (batch, order, _), tile = out.shape, potrf.tile_for(working, device.jit.vector_bytes)
    (groups, share), each = _shares(device, batch), potrf.buffer_elements(tile, order)
    team = max(min(device.workers // batch, order // _ORDER_FOR_A_THREAD), 1)
    assert team == 1 or share == 1, "the threads of a team wait for the panels of one matrix"
    room = device.empty(working, (groups * each + CACHE_LINE,))
    buffers = [room, device.zeros(dtypes.U8, (groups, potrf.COUNTER_BYTES)), status]
    variant = potrf.Variant(working, tile, _has_dense_rows(a), _has_dense_rows(out))
    source = potrf.source(device.jit.processor, variant)
    numbers = [batch, order, share, team, each * working.size, jitter]
    launch(device, source, groups * team, _cubic_work(out), potrf.ARGUMENTS, [a, out], buffers, numbers)
