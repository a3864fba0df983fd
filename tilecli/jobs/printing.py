"""Spells a result's values for --print, each with the fewest digits that read back as the same value of its type."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tilecli.host import HostBuffer
from tilecli.reports.records import Display
from tilecli.runtime.executor import Executor
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# The most elements that are text at once.
_PIECE = 1 << 16
# From this many f32 values on, NumPy's import costs less than it saves.
_WORTH_NUMPY = 1 << 13
_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}


def text_of(result: View, executor: Executor) -> Iterator[str]:
    """Yields the values as text, in pieces. Each run along the last axis is a line, with spaces between its values."""
    width, column = (1, *result.shape)[-1], 0
    for piece in _pieces(result) if result.size else ():
        words = _words(_numbers(piece, executor), result.dtype)
        column = (column + len(words)) % width
        lines = (" ".join(words[start : start + width]) for start in range(0, len(words), width))
        yield "\n".join(lines) + (" " if column else "\n")


def value_of(result: View, executor: Executor) -> float | str:
    """Returns a 0-d result's exact value. JSON has no complex numbers, so one is text, as a scalar is written."""
    numbers = _numbers(result, executor)
    return _words(numbers, dtypes.C128)[0] if result.dtype.is_complex else numbers[0]


def display(result: View, executor: Executor) -> Display:
    """Reads a 0-d result now, and returns a function that shows it."""
    line = f"{result.dtype.name} (): {''.join(text_of(result, executor)).strip()}"
    return lambda: line


def _pieces(view: View) -> Iterator[View]:
    """Yields boxes in C order, each of which is whole rows or a part of one."""
    if view.size <= _PIECE:
        yield view
        return
    count, *rest = view.shape
    step = max(_PIECE // math.prod(rest), 1)
    for start in range(0, count, step):
        shift = start * view.strides[0]
        if math.prod(rest) > _PIECE:
            yield from _pieces(view.laid_out(tuple(rest), view.strides[1:], shift))
        else:
            yield view.laid_out((min(step, count - start), *rest), view.strides, shift)


def _numbers(view: View, executor: Executor) -> list[Any]:
    """Returns the elements in C order as Python's numbers, with two for a complex one."""
    view, dtype = executor.to_host(view), view.dtype
    steps = zip(view.shape, view.strides, c_strides(view.shape), strict=True)
    if view.swapped or any(extent > 1 and stride != dense for extent, stride, dense in steps):
        source, view = view, View.dense(HostBuffer.allocate(view.size * dtype.size), dtype, view.shape)
        executor.copy(source, view)
    data = view.memory.window(view.offset * dtype.size, view.size * dtype.size)
    if dtype.is_narrow:
        return [*map(_decoder(dtype), data.cast(_UNSIGNED[dtype.size]))]
    code = ("d" if dtype.is_wide else "f") if dtype.is_inexact else _UNSIGNED[dtype.size]
    numbers: list[Any] = data.cast(code.lower() if dtype.kind == "int" else code).tolist()
    return numbers


@cache
def _decoder(dtype: DType) -> Callable[[int], float]:
    """Returns a function from a narrow float's bits to its value. It compiles no kernel, and imports no NumPy."""
    magnitude_bits = dtype.exponent_bits + dtype.fraction_bits

    @cache
    def decode(code: int) -> float:
        is_negative, magnitude = divmod(code, 1 << magnitude_bits)
        field, fraction = divmod(magnitude, 1 << dtype.fraction_bits)
        if magnitude > dtype.largest_code:
            value = math.inf if dtype.has_infinity and not fraction else math.nan
        elif field or dtype.encoding == "fnu":
            value = math.ldexp(1 + fraction * dtype.eps, field - dtype.bias)
        else:
            is_nan = dtype.encoding == "fnuz" and is_negative and not fraction
            value = math.nan if is_nan else math.ldexp(fraction * dtype.eps, 1 - dtype.bias)
        return -value if is_negative else value

    return decode


def _words(numbers: list[Any], dtype: DType) -> list[str]:
    if dtype.is_complex:
        parts = _words(numbers, dtype.real)
        return [f"{x}{y if y[0] == '-' else '+' + y}j" for x, y in zip(parts[::2], parts[1::2], strict=True)]
    if dtype == dtypes.F32 and len(numbers) >= _WORTH_NUMPY:
        import numpy as np

        return [repr(float(str(number))) for number in np.array(numbers, np.float32)]
    if dtype.is_inexact and not dtype.is_wide:
        shortest = _shortest_narrow if dtype.is_narrow else _shortest
        numbers = [math.copysign(shortest(abs(x), dtype), x) if x and math.isfinite(x) else x for x in numbers]
    return [*map(repr, numbers)]


def _shortest(value: float, dtype: DType) -> float:
    """Returns the decimal of fewest digits that rounds to a positive value of this type, and the nearest of those."""
    if not dtype.fraction_bits:  # conversions to e8m0 do not all round to nearest
        return value
    (mantissa, exponent), least_exponent = math.frexp(value), 2 - dtype.bias
    ulp = math.ldexp(dtype.eps, max(exponent, least_exponent) - 1)
    # The values below a power of two are twice as close together.
    below, above = value - ulp / (4 if mantissa == 0.5 and exponent > least_exponent else 2), value + ulp / 2
    takes_ties = value / ulp % 2 == 0
    for decimals in range(9):
        digits, _, power = f"{value:.{decimals}e}".replace(".", "").partition("e")
        for candidate in (float(f"{int(digits) + up}e{int(power) - decimals}") for up in (0, 1)):
            if below < candidate < above or (takes_ties and candidate in (below, above)):
                return candidate
    return value


_shortest_narrow = cache(_shortest)
