"""A kernel: what to compute for one element, and the arrays that it reads and writes. It holds no size or scalar."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from tilecli_kernels import codecs, ir
from tilecli_kernels.arithmetic import Number, as_complex, from_parts, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Type, Value


class Port(NamedTuple):
    """A port is one array argument of a kernel.

    A "position" input has no memory: an element's value is its offset in the view. An "alarm" output is a status flag:
    one bool for the whole launch, set if any element's result is true and otherwise left alone.
    """

    dtype: DType
    swapped: bool = False
    role: Literal["memory", "position", "alarm"] = "memory"


class Kernel(NamedTuple):
    """Inputs arrive decoded, as their type's carrier. Results are carriers too, and storing them rounds them."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    scalars: tuple[Type, ...]
    results: tuple[tuple[Value, ...], ...]
    # How many of the last axes its reductions span, if it has any: 2 for blocks of several rows.
    reduced_axes: int = 1

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    @property
    def roots(self) -> list[Value]:
        return [part for result in self.results for part in result]


class Origin(NamedTuple):
    """An origin says which part of which port an "input" value reads."""

    port: int
    part: int
    dtype: DType


def input_element(index: int, port: Port) -> Number:
    origins = (Origin(index, part, port.dtype) for part in range(port.dtype.parts))
    return from_parts(*(ir.node("input", codecs.carrier(port.dtype), (), origin) for origin in origins))


def scalar_argument(index: int, type: Type) -> Value:
    return ir.node("scalar", type, (), index)


def stored_parts(number: Number, dtype: DType, *, saturate: bool = False) -> tuple[Value, ...]:
    """Returns a result's parts, ready for an output of this type."""
    number = as_complex(number) if dtype.is_complex else number
    return tuple(codecs.to_carrier(part, dtype, saturate=saturate) for part in parts(number))


@cache
def trace(
    function: Callable[..., Sequence[Number]],
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
    scalars: tuple[Type, ...] = (),
    saturate: bool = False,
) -> Kernel:
    """Traces a function that takes an element of each input, then the scalars, and returns each output's."""
    numbers = function(
        *(input_element(index, port) for index, port in enumerate(inputs)),
        *(scalar_argument(index, type) for index, type in enumerate(scalars)),
    )
    results = (stored_parts(x, port.dtype, saturate=saturate) for x, port in zip(numbers, outputs, strict=True))
    return Kernel(inputs, outputs, scalars, tuple(results))
