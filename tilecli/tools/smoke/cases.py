"""A case is one operation in one type. It has small trials and large ones."""

from collections.abc import Iterator, Sequence

from tilecli.declaration.commands import FACTORING_OPERATIONS, MATRIX_OPERATIONS, OPERATIONS
from tilecli.tools.smoke import elementwise, factoring, matrices
from tilecli.tools.smoke.trials import Maker, Trial
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


def crossed(operations: Sequence[str], types: Sequence[DType]) -> list[tuple[str, DType]]:
    """Each operation is paired with each of the types that it is defined for."""
    return [(op, dtype) for op in operations for dtype in types if not (op in ("min", "max") and dtype.is_complex)]


def sampled(operations: Sequence[str]) -> list[tuple[str, DType]]:
    """The sample has every operation and type: two types for most operations, and one for each matrix routine."""
    pairs = []
    for op in operations:
        turn, every = OPERATIONS.index(op), 8 if op in MATRIX_OPERATIONS else 4
        pairs += crossed([op], dtypes.FLOATS[turn % every :: every])
    return pairs


def small_trials(op: str, dtype: DType) -> Iterator[Trial]:
    make = Maker(op, dtype)
    if op in FACTORING_OPERATIONS:
        return factoring.small_trials(make)
    return matrices.small_trials(make) if op in MATRIX_OPERATIONS else elementwise.small_trials(make)


def large_trials(op: str, dtype: DType, *, is_gpu: bool) -> Iterator[Trial]:
    """Each trial's operands are made only when it is reached."""
    make = Maker(op, dtype)
    if op in FACTORING_OPERATIONS:
        return factoring.large_trials(make, is_gpu=is_gpu)
    return matrices.large_trials(make, is_gpu=is_gpu) if op in MATRIX_OPERATIONS else elementwise.large_trials(make)
