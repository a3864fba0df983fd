"""The trials of cholesky, solve and inverse: a batch of small matrices, and orders that need the recursion."""

import math
from collections.abc import Iterator

import numpy as np

from tilecli.reference.formats import Array
from tilecli.tools.smoke.trials import Maker, Trial
from tilecli.views import Shape
from tilecli_kernels import dtypes

_BATCH, _SMALL, _LARGE = (37, 7, 7), (150, 150), (523, 523)
# A GPU's fastest products serve the recursion from about this order.
_GPU = (4133, 4133)
_RIGHT_HAND_SIDES = 9


def _definite(make: Maker, shape: Shape) -> Array:
    """Returns Hermitian matrices whose eigenvalues lie near 2, so that they stay definite in any type."""
    half = np.tril(make.normal(shape), -1) / (8 * math.sqrt(shape[-1])) + np.eye(shape[-1])
    return np.asarray(half + half.conj().swapaxes(-1, -2))


def _trial(make: Maker, shape: Shape, form: str) -> Trial:
    """`form` is "full", "lower" or "upper". A triangle is a factor every other time."""
    a = _definite(make, shape)
    a = a if form == "full" else np.tril(a) if form == "lower" else np.triu(a)
    if make.op == "cholesky":
        return Trial([make.array(a)], {"uplo": None if form == "full" else form, "jitter": 0.25}, "random")
    b = [make.array(make.normal((*shape[:-1], _RIGHT_HAND_SIDES)))] if make.op == "solve" else []
    return Trial([make.array(a), *b], {"factor": form != "full" and make.rotating(False, True, every=2)}, "random")


def small_trials(make: Maker) -> Iterator[Trial]:
    yield _trial(make, _BATCH, "full")
    yield _trial(make, _SMALL, make.rotating("lower", "upper"))


def large_trials(make: Maker, *, is_gpu: bool) -> Iterator[Trial]:
    yield _trial(make, _LARGE, "full")
    if is_gpu and make.dtype in (dtypes.F32, dtypes.F64):
        yield _trial(make, _GPU, "full")
