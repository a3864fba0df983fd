"""Calls a BLAS routine with addresses that are filled in late, so that a captured call can run on other buffers."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tilecli.backend import tape
from tilecli.views import View
from tilecli_kernels.dtypes import DType


def scalar(value: complex, dtype: DType) -> object:
    """Returns alpha or beta as BLAS takes it, by reference. A real routine reads only the first part."""
    return ((ctypes.c_double if dtype.is_wide else ctypes.c_float) * 2)(value.real, value.imag)


def call(
    routine: Callable[..., object],
    arguments: Sequence[object],
    batch: int = 1,
    guard: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Calls the routine on each of the first `batch` matrices, all inside one `guard()` block.

    A view among the arguments stands for its address.
    """
    views = {place: each for place, each in enumerate(arguments) if isinstance(each, View)}
    # A capture keeps `start`, which must therefore not keep the views' buffers alive.
    others = [None if place in views else each for place, each in enumerate(arguments)]
    layouts = [
        (place, view.offset * view.dtype.size, view.strides[0] * view.dtype.size if batch > 1 else 0)
        for place, view in views.items()
    ]

    def start(*buffers: Any) -> None:
        bound, pointers = others.copy(), []
        for (place, offset, step), buffer in zip(layouts, buffers, strict=True):
            bound[place] = pointer = ctypes.c_void_p()
            pointers.append((pointer, buffer.address + offset, step))
        with guard():
            for index in range(batch):
                for pointer, first, step in pointers:
                    pointer.value = first + index * step
                routine(*bound)

    tape.perform(start, *[view.memory for view in views.values()])
