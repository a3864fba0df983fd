"""Launches an f64 or c128 product as exact products of bytes, on Hopper's 8-bit tensor cores."""

import struct
from collections.abc import Callable
from functools import partial

from tilecli.backend import tape
from tilecli.matrix.problems import Factor, Product
from tilecli.matrix.tiled import factor_words
from tilecli.views import View
from tilecli_cuda.device import CudaDevice
from tilecli_cuda.matrix import doubles, ring
from tilecli_cuda.matrix.alarm import PinnedAlarm
from tilecli_cuda.matrix.layouts import groups_of, rounded_up
from tilecli_cuda.matrix.ring import Operand
from tilecli_cuda.matrix.schedule import Tiling
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.matrix import residues
from tilecli_kernels.matrix.residues import JOINED_TILE, MEASURED_ROWS, RING, SPLIT_TILE


def multiply(device: CudaDevice, product: Product) -> bool:
    """One matrix, of general factors. It returns False, with nothing written, if their lines are too uneven."""
    working, refusal = product.working, PinnedAlarm(device, "refusal")
    factors = [product.a] if product.is_rank_update else [product.a, product.b.transposed]
    units = [_measured(device, factor.view, working, refusal.arm()) for factor in factors]
    # The device idles from the end of the wait until the next launch, so those are made ready first.
    shared = product.is_rank_update and product.a.conjugated == product.b.conjugated
    factors = [product.a] if shared else [product.a, product.b.transposed]
    splits = [_splitting(device, factor, working, units[-n]) for n, factor in enumerate(factors)]
    if refusal.rang():
        return False
    planes = [split() for split in splits]
    a, b = planes[0], planes[-1]
    _join(device, product, _multiplied(device, product, a, b), units[0], units[-1])
    return True


def _measured(device: CudaDevice, view: View, working: DType, refused: View) -> View:
    units = device.empty(dtypes.F64, view.shape[1:2])
    source = residues.measure_source(device.target.dialect, working, view.port)
    buffers = [view.memory, units.memory, refused.memory]
    device.launch(source, -(-units.size // MEASURED_ROWS), buffers, factor_words(Factor(view)))
    return units


def _splitting(device: CudaDevice, factor: Factor, working: DType, units: View) -> Callable[[], Operand]:
    """The copy engine moves the bytes in pairs."""
    view, line = factor.view, rounded_up(factor.view.shape[2], SPLIT_TILE[1])
    planes = device.empty(dtypes.F16, (residues.plane_count(working), view.shape[1], line // 2))
    source = residues.split_source(device.target.dialect, working, view.port)
    words = factor_words(factor) + struct.pack("2q", line, view.shape[1] * line)
    start = partial(device.launcher(source, groups_of(SPLIT_TILE, view.shape), 3, len(words)), words)

    def split() -> Operand:
        tape.perform(start, view.memory, units.memory, planes.memory)
        return Operand(planes, batched=True)

    return split


def _multiplied(device: CudaDevice, product: Product, a: Operand, b: Operand) -> View:
    (rows, columns, _), (count, _, pairs) = product.extents, a.view.shape
    sums = device.empty(dtypes.U8, (count, rounded_up(rows, RING.rows), rounded_up(columns, RING.columns)))
    tiling = Tiling(rows, columns, pairs, RING.rows, RING.columns, 1, 0, product.upper != "product")
    source = residues.multiply_source(device.target.dialect, product.working)
    ring.launch(device, source, tiling, count, (a, b), [sums], _plane_words(sums))
    return sums


def _plane_words(sums: View) -> bytes:
    return struct.pack("2q", sums.strides[1], sums.strides[0])


def _join(device: CudaDevice, product: Product, sums: View, a_units: View, b_units: View) -> None:
    out, c = product.out, product.c or product.out
    source = residues.join_source(device.target.dialect, product.working, c.port, out.dtype, product.saturate)
    buffers = [view.memory for view in (sums, a_units, b_units, c, out)]
    groups = groups_of(JOINED_TILE, (1, out.shape[1], sums.shape[2]))
    device.launch(source, groups, buffers, doubles.argument_words(product) + _plane_words(sums))
