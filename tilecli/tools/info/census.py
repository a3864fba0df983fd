"""One pass over an array finds its range and counts its special values."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from tilecli.files import verify_unchanged
from tilecli.runtime.executor import Progress
from tilecli.tools.scanning import Chunk, Scanner, Tally, Terms, count_of
from tilecli.views import View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.arithmetic import Number, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Value, at_least, at_most, select

COUNTS = ("nan", "positive_infinity", "negative_infinity", "subnormal", "zero")


@cache
def _census(dtype: DType) -> Tally:
    """The tally finds the range and counts each class. A complex element is zero only if both its parts are."""

    def terms(x: Number) -> Terms:
        if not dtype.is_inexact:
            value = parts(x)[0].to(ir.F64 if dtype.is_wide else ir.F32)
            return {"min": ("min", value), "max": ("max", value), "zero": count_of(value.equals(0.0))}
        first, last = parts(x)[0], parts(x)[-1]

        def either(test: Callable[[Value], Value]) -> Value:
            return test(first) | test(last)

        def finite_or(other: float) -> list[Value]:
            return [select(abs(part) < math.inf, part, other) for part in (first, last)]

        least_normal = max(dtype.lowest, 0) or 2.0 ** (1 - dtype.bias)  # e8m0 has no subnormals
        return {
            "min": ("min", at_most(*finite_or(math.inf))),
            "max": ("max", at_least(*finite_or(-math.inf))),
            "nan": count_of(either(lambda part: part.is_nan)),
            "positive_infinity": count_of(either(lambda part: part.equals(math.inf))),
            "negative_infinity": count_of(either(lambda part: part.equals(-math.inf))),
            "subnormal": count_of(either(lambda part: (abs(part) < least_normal) & part.differs(0.0))),
            "zero": count_of(~either(lambda part: part.differs(0.0))),
        }

    return terms


def _order(view: View) -> str:
    order = view.storage_order
    return "C" if order == sorted(order) else "Fortran"


def describe(scanner: Scanner, name: str, view: View, progress: Progress | None = None) -> dict[str, Any]:
    """The array's layout, range and counts are named as in the record's details."""
    counts, lock, dtype = Counter[str](), threading.Lock(), view.dtype
    ends: list[float] = []

    def add(chunk: Chunk) -> None:
        rows = scanner.rows(chunk)
        found = scanner.tally(_census(dtype), rows)
        least, greatest = found.pop("min"), found.pop("max")
        if _may_be_rounded(dtype, least, greatest):
            from tilecli.reference.workspace import read

            values = read(rows[0])  # the kernel's f64 may have rounded them
            least, greatest = int(values.min()), int(values.max())
        with lock:
            counts.update({key: int(count) for key, count in found.items()})
            seen = [*ends, least, greatest] if least <= greatest else ends
            ends[:] = [min(seen), max(seen)] if seen else []

    scanner.scan([view], add, progress)
    verify_unchanged([view])
    return _described(name, view, ends, counts)


def describe_each(scanner: Scanner, names: Sequence[str], like: View, vector: View) -> list[dict[str, Any] | None]:
    """The vector holds small arrays like this one, end to end. One that must be described alone gives None."""
    described: list[dict[str, Any] | None] = []
    for name, found in zip(names, scanner.tally_each(_census(like.dtype), [vector], len(names)), strict=True):
        ends = [found["min"], found["max"]] if found["min"] <= found["max"] else []
        is_exact = not _may_be_rounded(like.dtype, found["min"], found["max"])
        described.append(_described(name, like, ends, found) if is_exact else None)
    return described


def _may_be_rounded(dtype: DType, least: float, greatest: float) -> bool:
    return not dtype.is_inexact and (max(-least, greatest) >= 2**53 or (dtype == dtypes.U64 and least < 0))


def _described(name: str, view: View, ends: Sequence[float], counts: Mapping[str, float]) -> dict[str, Any]:
    dtype = view.dtype
    least, greatest = [end + 0.0 if dtype.is_inexact else int(end) for end in ends] or (None, None)
    layout = {"order": _order(view), "byte_order": "big" if view.swapped else "little", "bytes": view.nbytes}
    described = {"name": name, "dtype": dtype.name, "shape": list(view.shape), "elements": view.size, **layout}
    return described | {"min": least, "max": greatest} | {key: int(counts.get(key, 0)) for key in COUNTS}
