"""Launches an f64 or c128 product as exact products of bytes, on Hopper's 8-bit tensor cores."""

import struct
from collections.abc import Callable

from tilecli.errors import DeviceMemoryError
from tilecli.matrix.problems import ALL, Factor, Product
from tilecli.matrix.tiled import factor_words
from tilecli.views import View
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix import doubles, ring
from tilecli_cuda.matrix.alarm import PinnedAlarm
from tilecli_cuda.matrix.layouts import groups_of
from tilecli_cuda.matrix.ring import Operand
from tilecli_cuda.matrix.schedule import Tiling
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.matrix import residues
from tilecli_kernels.matrix.residues import JOINED_TILE, MEASURED_ROWS, RING, SPLIT_TILE
from tilecli_kernels.matrix.ring import LARGEST_TILE


def exempt_rows(product: Product) -> int:
    """The first rows of a triangle, whose few terms would not outweigh the rounding of a whole column of b."""
    count = product.extents[0] * product.working.parts // 16
    return rounded_up(count, RING.rows) if product.a.form == "triangular" else 0


def multiply(device: CudaDevice, product: Product) -> bool:
    """One matrix, whose `a` is general or lower triangular. The caller must overwrite the result's `exempt_rows`.

    It returns False, with nothing written, where it might lose accuracy or the planes do not fit.
    """
    try:
        return _multiply(device, product)
    except DeviceMemoryError:
        device.wait()  # for any kernel that may yet raise a flag
        return False


def _multiply(device: CudaDevice, product: Product) -> bool:
    working, dialect = product.working, device.target.dialect
    refusal, doubt = PinnedAlarm(device, "refusal"), PinnedAlarm(device, "doubt")
    # Joining adds a triangle's diagonal.
    a, b, flags = product.a._replace(diagonal="zero"), product.b.transposed, (refusal.arm(), doubt.arm())
    a_lines = _measured(device, a, working, flags, exempt_rows(product))
    b_lines = a_lines if product.is_rank_update else _measured(device, b, working, flags)
    # The device idles from the end of a wait until the next launch, so that is made ready first.
    a_planes, split_a = _splitting(device, a, working, a_lines)
    shared = product.is_rank_update and a.conjugated == b.conjugated
    b_planes, split_b = (a_planes, None) if shared else _splitting(device, b, working, b_lines)
    if refusal.rang():
        return False
    doubted = doubt.rang()
    split_a()
    if split_b:
        split_b()

    (rows, columns, _), count = product.extents, residues.plane_count(working)
    side, lower_only = int(a.form == "triangular"), product.upper != "product"
    tiling = Tiling(rows, columns, 2 * a_planes.shape[2], RING.rows, RING.columns, 1, side, lower_only, packing=2)
    if doubted:
        steps = [Operand(planes[slice(count, None), ALL, ALL], batched=False) for planes in (a_planes, b_planes)]
        views = a_lines, b_lines, refusal.arm()
        ring.launching(device, residues.check_source(dialect, working), tiling, 1, steps, views, b"")()
    sums = device.empty(dtypes.U8, (count, a_lines.shape[0], b_lines.shape[0]))
    factors = [Operand(planes, batched=True) for planes in (a_planes, b_planes)]
    source = residues.multiply_source(dialect, working)
    multiply_planes = ring.launching(device, source, tiling, count, factors, [sums], _plane_words(sums))
    if refusal.rang():
        return False
    multiply_planes()
    _join(device, product, sums, a_lines, b_lines)
    return True


def _measured(device: CudaDevice, factor: Factor, working: DType, flags: tuple[View, View], exempt: int = 0) -> View:
    """A `Line` for each row, up to a whole number of tiles."""
    view = factor.view
    lines = device.empty(dtypes.F64, (rounded_up(view.shape[1], LARGEST_TILE), 2))
    source = residues.measure_source(device.target.dialect, working, view.port)
    buffers = [each.memory for each in (view, lines, *flags)]
    device.launch(source, lines.shape[0] // MEASURED_ROWS, buffers, factor_words(factor) + struct.pack("q", exempt))
    return lines


def _splitting(device: CudaDevice, factor: Factor, working: DType, lines: View) -> tuple[View, Callable[[], None]]:
    """Its planes, as the pairs of bytes that the copy engine moves, and a function that fills them."""
    view, line = factor.view, rounded_up(factor.view.shape[2], SPLIT_TILE[1])
    planes = device.empty(dtypes.F16, (residues.plane_count(working) + 1, view.shape[1], line // 2))
    source = residues.split_source(device.target.dialect, working, view.port)
    words = factor_words(factor) + struct.pack("2q", line, view.shape[1] * line)
    buffers = [view.memory, lines.memory, planes.memory]
    return planes, device.launching(source, groups_of(SPLIT_TILE, view.shape), buffers, words)


def _plane_words(sums: View) -> bytes:
    return struct.pack("2q", sums.strides[1], sums.strides[0])


def _join(device: CudaDevice, product: Product, sums: View, a_lines: View, b_lines: View) -> None:
    a, b, out, c = product.a.view, product.b.view, product.out, product.c or product.out
    triangular, ports = product.a.form == "triangular", (a.port, b.port, c.port)
    source = residues.join_source(
        device.target.dialect, product.working, triangular, ports, out.dtype, product.saturate
    )
    buffers = [view.memory for view in (sums, a_lines, b_lines, a, b, c, out)]
    groups = groups_of(JOINED_TILE, (1, out.shape[1], sums.shape[2]))
    device.launch(source, groups, buffers, doubles.argument_words(product) + _plane_words(sums))
