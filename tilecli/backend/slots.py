"""Stand-ins for a job's scalars, so that one graph and one plan serve many values.

A slot answers only what all values with the same `traits` would. Asking for its value pins it, and the plan then
serves that value alone. Arithmetic on it fails, so no value gets into a plan unnoticed.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilecli.errors import InputError
from tilecli_kernels import ir

# The magnitudes that f32 rounds to zero, and to infinity.
_F32_UNDERFLOW, _F32_OVERFLOW = 2.0**-150, 2.0**128 - 2.0**103
# Each of these has plans of its own.
_SPECIAL = (0, 1, -1)


def fits_f32(value: float) -> bool:
    """Tells whether rounding a value to f32 makes no new zero or infinity."""
    return _F32_UNDERFLOW < abs(value) < _F32_OVERFLOW or not value or not math.isfinite(value)


def traits(value: complex) -> Hashable:
    """Returns all that a program may know of a scalar without pinning its value."""
    if isinstance(value, float):
        return value if value in _SPECIAL else (value.is_integer(), fits_f32(value))
    return complex, traits(value.real), traits(value.imag)


@dataclass(frozen=True, eq=False)
class Slot:
    """A slot stands for the job's scalar with this index, for its negative, or for a part of either."""

    index: int
    # The scalars of the job that is being planned, and the indices of those that are pinned.
    given: Sequence[complex] = field(repr=False)
    pinned: set[int] = field(repr=False)
    negated: bool = False
    part: str | None = None

    def among(self, scalars: Sequence[complex]) -> Any:
        value = -scalars[self.index] if self.negated else scalars[self.index]
        return getattr(value, self.part) if self.part else value

    @property
    def example(self) -> Any:
        """Returns one of the values that it stands for. Only its traits may reach the plan."""
        return self.among(self.given)

    @property
    def real(self) -> "Slot":
        return replace(self, part="real") if isinstance(self.example, complex) else self

    @property
    def imag(self) -> "Slot | float":
        return replace(self, part="imag") if isinstance(self.example, complex) else 0.0

    def __neg__(self) -> "Slot":
        return replace(self, negated=not self.negated)

    def __bool__(self) -> bool:
        return bool(self.example)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Slot):
            return self is other
        return bool((self.example if other in _SPECIAL else pinned(self)) == other)

    __hash__ = object.__hash__

    def __float__(self) -> float:
        return float(pinned(self))

    def __complex__(self) -> complex:
        return complex(pinned(self))


Scalar = complex | Slot


def example(scalar: Scalar) -> Any:
    return scalar.example if isinstance(scalar, Slot) else scalar


def pinned(scalar: Scalar) -> Any:
    """Returns a scalar's value, and marks the program as one that serves that value alone."""
    if isinstance(scalar, Slot):
        scalar.pinned.add(scalar.index)
    return example(scalar)


def held_in(precision: ir.Type, scalar: Scalar) -> Scalar:
    """Returns a real scalar, or refuses one that the working precision would turn into an infinity or zero."""
    if precision == ir.F32 and not fits_f32(value := example(scalar)):
        held = math.copysign(math.inf if abs(value) > 1 else 0, value)
        message = f"the scalar {value!r} would become {held!r} in f32, the working precision"
        raise InputError(message, "use --dtype f64, which works in f64; in a condition, write f64(x) for x")
    return scalar


def filled(thing: Any, scalars: Sequence[complex]) -> Any:
    """Returns a scalar, or a routine with scalars among its fields, with a job's values in its slots."""
    if isinstance(thing, Slot):
        return thing.among(scalars)
    names = getattr(thing, "__dataclass_fields__", ()) if scalars else ()
    values = {name: value.among(scalars) for name in names if isinstance(value := getattr(thing, name), Slot)}
    return replace(thing, **values) if values else thing


class Arguments(list[float]):
    """A kernel's scalars for one job, which know how they follow from the job's own."""

    def __init__(self, recipe: Sequence[Scalar], scalars: Sequence[complex]) -> None:
        super().__init__(_filled_in(recipe, scalars))
        self.recipe, self.scalars = recipe, scalars


def _filled_in(recipe: Sequence[Any], scalars: Sequence[complex]) -> list[float]:
    return [each.among(scalars) if type(each) is Slot else each for each in recipe]


def unfilled(arguments: Sequence[float]) -> tuple[Sequence[complex], Callable[[Sequence[complex]], Sequence[float]]]:
    """Returns the job's scalars behind a kernel's, and a function that derives the kernel's from another job's."""
    if isinstance(arguments, Arguments) and any(isinstance(each, Slot) for each in arguments.recipe):
        return arguments.scalars, partial(_filled_in, arguments.recipe)
    return (), lambda _: arguments
