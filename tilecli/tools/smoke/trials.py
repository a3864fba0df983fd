"""A trial is one call of an operation. Its operands come from NumPy, so that no kernel has a part in its own test."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilecli import host
from tilecli.declaration.commands import OPERATIONS
from tilecli.operations.generate import Generator
from tilecli.reference import formats, generated
from tilecli.reference.formats import Array
from tilecli.reference.verdicts import Bound
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

Option = TypeVar("Option")
# A distribution gives an array of any shape.
Draw = Callable[[Shape], Array]

# No extent is a multiple of a vector or a tile.
SMALL = (67, 131)
# The period is a prime, so an index that is off by a row or a power of two meets another value.
_PERIOD = 10_007


class Trial(NamedTuple):
    operands: list[Any]
    options: dict[str, Any]
    bound: Bound = "random"


class Maker:
    """A maker draws the operands and picks the options for one operation in one type, the same on every run."""

    def __init__(self, op: str, dtype: DType) -> None:
        self.op, self.dtype = op, dtype
        self._turn = dtypes.FLOATS.index(dtype) + OPERATIONS.index(op)
        self._random = np.random.default_rng([self._turn, *op.encode()])

    def rotating(self, *options: Option, every: int = 1) -> Option:
        """The choice moves on with every so many types, so that the types together meet each option."""
        return options[self._turn // every % len(options)]

    def array(self, values: Array, dtype: DType | None = None) -> View:
        dtype = dtype or self.dtype
        return replace(host.from_numpy(formats.encoded(values, dtype)), dtype=dtype)

    def periodic(self, draw: Draw, shape: Shape, dtype: DType | None = None, last: float = 1.5) -> View:
        """A short draw is repeated, which is quicker than a long one. The last element is `last`."""
        dtype, values = dtype or self.dtype, draw((_PERIOD,))
        stored = np.resize(formats.encoded(values, dtype), shape)
        stored.flat[-1] = formats.encoded(np.full(1, last, values.dtype), dtype)[0]
        return replace(host.from_numpy(stored), dtype=dtype)

    def _drawn(self, draw: Callable[[], Array]) -> Array:
        return formats.joined([draw() for _ in range(self.dtype.parts)])

    def normal(self, shape: Shape) -> Array:
        return self._drawn(lambda: self._random.standard_normal(shape))

    def grid(self, shape: Shape) -> Array:
        """Short sums of products of these values are exact, in f32 as in f64."""
        return self._drawn(lambda: self._random.integers(-256, 257, shape) / 32)

    def signs(self, shape: Shape) -> Array:
        """Each part is 1 or -1, so millions of these values or their products sum exactly, and none can go missing."""
        return self._drawn(lambda: self._random.integers(0, 2, shape) * 2.0 - 1)

    def edge(self, shape: Shape = SMALL, dtype: DType | None = None) -> Array:
        generator, box = Generator("edge", None, int(self._random.integers(1 << 32))), tuple(slice(0, n) for n in shape)
        return formats.joined([span.low for span in generated.expected(generator, dtype or self.dtype, shape, box)])

    @property
    def cast_source(self) -> DType:
        """A cast to the maker's type starts from this one."""
        wide = dtypes.C128 if self.dtype.is_complex else dtypes.F64
        return (dtypes.C64 if self.dtype.is_complex else dtypes.F32) if self.dtype == wide else wide
