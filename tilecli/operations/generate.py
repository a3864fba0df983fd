"""The `gen` operation."""

import math
from typing import TYPE_CHECKING, Annotated, NamedTuple

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration.command import Takes, operation
from tilecli.declaration.parameter_types import INTEGER, SHAPE, choice
from tilecli.errors import InputError
from tilecli.views import Shape, View, c_strides
from tilecli_kernels import dtypes, ir, randomness
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from tilecli.runtime.executor import Executor

DISTRIBUTION = choice(*randomness.DISTRIBUTIONS)
STRUCTURE = choice("lower", "upper", "spd", l="lower", u="upper")
_MOST_BYTES = 1 << 62


class Generator(NamedTuple):
    """A routine without operands."""

    dist: str
    structure: str | None
    seed: int
    # A structured matrix's elements off the diagonal are divided by 2**shift.
    shift: int = 0
    flops: float = 0.0

    def validate(self, operands: tuple[DType, ...], result: DType) -> None:
        """Every type will do."""

    def run(self, executor: "Executor", operands: list[View], result: View, *, saturate: bool) -> None:
        shape, strides = result.shape, c_strides(result.shape)
        seed = (ir.I64, self.seed - (self.seed >> 63 << 64))
        index = View(None, dtypes.I64, shape, strides)
        if self.structure is None:
            executor.map(randomness.dense_element(result.dtype, self.dist), [index], [result], [seed])
            return
        side = -1 if self.structure == "upper" else 1
        depth = View(None, dtypes.I64, shape, (*(0 for _ in shape[:-2]), side, -side))
        mirror = index.laid_out(shape, index.transposed.strides)
        element = randomness.matrix_element(result.dtype, self.dist, mirrored=self.structure == "spd")
        executor.map(element, [index, mirror, depth], [result], [seed, (ir.I32, self.shift)])


def _shift(order: int, dist: str) -> int:
    """Random elements of size s have a norm near 2 s sqrt(order). This keeps it near 1, under a diagonal of 4 to 8."""
    divisor = (8 if dist == "grid" else 16 if dist == "edge" else 2) * math.sqrt(order)
    if dist == "grid":
        divisor = max(divisor, order / 4)  # no element is smaller than a step, so they must thin out instead
    return min((math.ceil(divisor) - 1).bit_length(), 30)


@operation()
def gen(
    shape: Annotated[Shape, Takes(SHAPE, "The extents, as in 512x512.")],
    *,
    dist: Annotated[str, Takes(DISTRIBUTION, "What the values are drawn from.")] = "normal",
    structure: Annotated[str | None, Takes(STRUCTURE, "Make well-conditioned matrices of this form.")] = None,
    seed: Annotated[int, Takes(INTEGER, "The same seed gives the same bytes on every backend.")] = 0,
    dtype: DType | None = None,
) -> Node:
    """Generate reproducible inputs; f32 unless --dtype says otherwise.

    normal has mean 0 and variance 1, and uniform lies in [0, 1). grid has multiples of 2^-5 (2^-30 for 64-bit parts)
    from -8 to 8, on which short sums are exact. edge mixes in ties, subnormals, extremes, infinities and NaN.
    """
    dtype = dtype or dtypes.F32
    if not 0 <= seed < 1 << 64:
        raise InputError(f"{seed} is out of range", "a seed is from 0 to 2^64 - 1", "--seed")
    if math.prod(filter(None, shape)) * dtype.size >= _MOST_BYTES:
        raise InputError(f"an array of shape {shape} is larger than any file", "check the extents", "SHAPE")
    if structure and (len(shape) < 2 or (structure == "spd" and shape[-2] != shape[-1])):
        needed = "a square matrix" if structure == "spd" else "a matrix"
        raise InputError(f"`{structure}` needs {needed}, not shape {shape}", "give one like 512x512", "--structure")
    if dtype.is_integer:
        raise InputError(
            "`gen` draws floating-point values", "scale and cast them: eval 'int8(20 * x)' x=FILE", "--dtype"
        )
    if structure and (not dtype.has_nan or dtype == dtypes.E8M0):
        message = f"{dtype.name} has too few values for a well-conditioned matrix"
        raise InputError(message, "choose a wider type, or leave --structure out", "--dtype")
    shift = _shift(max(*shape[-2:], 1), dist) if structure else 0
    return graph.routine(Generator(dist, structure, seed, shift), (), dtype, shape)
