"""Which routes did a job's matrix arithmetic, and what share of it they had to do again."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from tilecli.backend import tape
from tilecli.backend.protocol import Device
from tilecli.system import clock
from tilecli.views import View
from tilecli_kernels import dtypes

# A share of the results, or a function that finds it in the bytes of some counters.
Redone = float | Callable[[bytes], float]


class Note(NamedTuple):
    """A note says that so many multiplications went by one route. `counters` start a buffer on the device."""

    route: str
    multiplications: float
    redone: Redone = 0.0
    counters: View | None = None


def record(device: Device, notes: Iterable[Note]) -> None:
    """Adds finished work to the running job's record, if it has one. A replay does the same."""
    for route, multiplications, redone, counters in notes:
        add = partial(_add, device, route, multiplications, redone, counters.nbytes if counters else 0)
        tape.perform(add, *([counters.memory] if counters else []))


def _add(device: Device, route: str, multiplications: float, redone: Redone, nbytes: int, counters: Any = None) -> None:
    if job := clock.current():
        if callable(redone):
            redone = redone(device.read_flags(View.dense(counters, dtypes.U8, (nbytes,))))
        job.routes[route] += multiplications
        job.redone[route] += multiplications * redone
