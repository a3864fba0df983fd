"""The block-scaled formats in NumPy, from their definitions. They use neither the kernels nor their graphs."""

from collections.abc import Sequence

import numpy as np

from tilecli.errors import CheckError
from tilecli.operations.schemes import Block, Scheme, as_matrix, bands
from tilecli.reference import formats
from tilecli.reference.formats import Array
from tilecli.reference.workspace import read_stored
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes

_BYTES_FOR_AN_ELEMENT, _MOST_ELEMENTS = 64, 1 << 20
_HINT = "the backend or its device computed wrongly; `tilecli smoke` tests them, and another --backend may serve"


def _stored(executor: Executor, view: View) -> Array:
    return np.broadcast_to(read_stored(executor.to_host(view)), view.shape)


def _values(executor: Executor, view: View) -> Array:
    return formats.decoded(_stored(executor, view), view.dtype).astype(np.float32)


def _band_size(executor: Executor) -> int:
    return min(executor.room // _BYTES_FOR_AN_ELEMENT, _MOST_ELEMENTS)


def _spread(scales: Array, block: Block, shape: Shape) -> Array:
    rows, columns = np.arange(shape[-2]) // block[0], np.arange(shape[-1]) // (block[1] or shape[-1])
    return scales.take(rows, -2).take(columns, -1)


def global_scale(amax: float) -> Array:
    with np.errstate(all="ignore"):
        return np.array([min(np.float32(2688) / np.float32(amax), np.finfo("f4").max) if amax else 1], np.float32)


def quantized(scheme: Scheme, x: Array, g: Array) -> tuple[Array, Array]:
    """Returns the stored elements and scales of a matrix of f32."""
    (rows, columns), largest = scheme.block, np.float32(scheme.element.largest)
    amax = np.maximum.reduceat(abs(x), range(0, x.shape[-1], columns or x.shape[-1]), -1)
    amax = np.maximum.reduceat(amax, range(0, x.shape[-2], rows), -2)
    if scheme.is_microscaling:
        fraction, exponent = np.frexp(amax / largest if scheme.rounds_up else amax)
        exponent -= (fraction == 0.5) if scheme.rounds_up else np.frexp(largest)[1]
        exponent = np.where(fraction == 0, -127, np.maximum(exponent, -127))
        stored, scales = (exponent + 127).astype(np.uint8), np.ldexp(np.float32(1), exponent)
    elif scheme.has_global_scale:
        rounded = formats.rounded(amax / largest * g, scheme.scale, saturate=True)
        stored, scales = formats.encoded(rounded, scheme.scale), rounded / g
    else:
        stored = np.where(amax == 0, np.float32(1), amax / largest)
        scales = np.where(stored == 0, np.float32(1), stored)
    scales = _spread(scales, scheme.block, x.shape)
    elements = formats.rounded(np.where(scales == 0, 0, x / scales), scheme.element, saturate=True)
    codes = formats.encoded(elements, scheme.element)
    return codes[..., ::2] | codes[..., 1::2] << 4 if scheme.is_packed else codes, stored


def _require_equal(got: Array, want: Array, subject: str) -> None:
    wrong = formats.bits_of(np.ascontiguousarray(got)) != formats.bits_of(np.ascontiguousarray(want))
    if wrong.any():
        shown = (formats.shown_bits(each[wrong][0]) for each in (got, want))
        raise CheckError("its {} are wrong: one is {}, and should be {}".format(subject, *shown), _HINT, "--check")


def largest_magnitude(executor: Executor, weight: View) -> float:
    parts = bands((1, None), _band_size(executor), [], as_matrix(weight))
    return max(float(abs(_values(executor, part)).max()) for (part,) in parts)


def check_quantized(executor: Executor, scheme: Scheme, weight: View, members: Sequence[View], amax: float) -> None:
    """Raises `CheckError` unless every byte of the members is right. `amax` is what any global scale comes from."""
    g, (weight, elements, scales) = global_scale(amax), map(as_matrix, (weight, *members[:2]))
    for view in members[2:]:
        _require_equal(_stored(executor, view), g, "global scales")
    with np.errstate(all="ignore"):
        for values, *got in bands(scheme.block, _band_size(executor), [weight, elements], scales):
            wanted = quantized(scheme, _values(executor, values), g)
            for view, want, subject in zip(got, wanted, ("elements", "scales"), strict=True):
                _require_equal(_stored(executor, view), want, subject)


def check_dequantized(
    executor: Executor, block: Block, members: Sequence[View], weight: View, *, saturate: bool = False
) -> None:
    """Raises `CheckError` unless every element of the weight is right."""
    g = _values(executor, members[2]).reshape(()) if members[2:] else np.float32(1)
    weight, elements, scales = map(as_matrix, (weight, *members[:2]))
    with np.errstate(all="ignore"):
        for got, codes, own in bands(block, _band_size(executor), [weight, elements], scales):
            stored = _stored(executor, codes)
            if codes.dtype == dtypes.U8:
                values = formats.decoded(np.stack([stored & 15, stored >> 4], -1).reshape(got.shape), dtypes.E2M1)
            else:
                values = formats.decoded(stored, codes.dtype)
            factors = formats.decoded(_stored(executor, own), dtypes.E8M0 if own.dtype == dtypes.U8 else own.dtype)
            products = formats.quiet(values * _spread(factors.astype(np.float32) / g, block, got.shape))
            _require_equal(
                _stored(executor, got),
                formats.encoded(formats.rounded(products, got.dtype, saturate=saturate), got.dtype),
                "values",
            )
