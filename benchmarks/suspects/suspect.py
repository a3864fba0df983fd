"""A kernel on trial, and the kinds of data that it is tried on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tilecli
from tilecli.errors import CheckError

DATA = ("normal", "positive", "cancelling", "graded")


class Suspect(NamedTuple):
    name: str
    expression: str
    # From a generator and the kind of data, the operands by name.
    draw: Callable
    kernel: Callable
    intermediates: str | None = None

    def verdict(self, data, seed, **options):
        """Returns whether it passed, and the judge's details."""
        operands = self.draw(np.random.default_rng([seed, DATA.index(data)]), data)
        with np.errstate(all="ignore"):
            got = self.kernel(**operands)
        try:
            return True, tilecli.evaluate(
                self.expression, judge=got, intermediates=self.intermediates, **operands, **options
            )
        except CheckError as error:
            return False, error.details["judge"] | {"message": error.message}


def values(rng, data, shape, dtype, axis=-1):
    """Cancelling data is positive for half of the axis and negative for the rest; graded data spans 4 decades."""
    x = rng.standard_normal(shape)
    if data in ("positive", "cancelling"):
        x = abs(x)
    if data == "cancelling":
        np.moveaxis(x, axis, 0)[shape[axis] // 2 :] *= -1
    return (x * 10 ** rng.uniform(-3, 1, shape) if data == "graded" else x).astype(dtype)
