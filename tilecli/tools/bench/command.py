"""The `bench` command."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from tilecli.backend.protocol import Device
from tilecli.declaration.command import BACKEND, DeviceName, Takes, tool
from tilecli.declaration.commands import OPERATION
from tilecli.declaration.parameter_types import PATH, REAL, SHAPE, TEXT, ParameterType, dtype_among, several
from tilecli.errors import InputError, as_tile_error
from tilecli.files.atomic import Target
from tilecli.jobs.requests import READ_PATH
from tilecli.jobs.running import Session, execute
from tilecli.reports.records import Interrupted, InterruptionError, Outcome, Record
from tilecli.runtime.executor import Executor
from tilecli.tools.bench import display
from tilecli.tools.bench.baseline import Baseline
from tilecli.tools.bench.cases import Case
from tilecli.tools.bench.peaks import Peaks
from tilecli.tools.bench.timing import Stopwatch
from tilecli.views import Shape
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

MOST_CASES = 10_000
# A case that seems slower or too noisy is sampled again, as a busy spell can outlast one sampling.
ATTEMPTS = 3


def _shapes(given: Any) -> tuple[Shape, ...]:
    """A list of plain numbers is one shape, as everywhere in a batch file."""
    is_one = isinstance(given, list) and all(str(item).isdecimal() for item in given)
    shapes: tuple[Shape, ...] = several(SHAPE).parse([given] if is_one else given)
    if not all(map(math.prod, shapes)):
        raise InputError("an empty array cannot be timed")
    return shapes


_SHAPES = ParameterType("SHAPE,...", _shapes, SHAPE.schema)
_FLOAT_TYPE = dtype_among((*dtypes.FLOATS, *dtypes.STORAGE_ONLY), "a floating-point type")


def _cases(arguments: Mapping[str, Any]) -> dict[Case, float]:
    """All that needs no data is checked, and each case is returned with its flops."""
    operations = [name for listed in arguments.get("operation", ()) for name in listed]
    if not operations:
        raise InputError("`bench` needs OPERATION", "usage: tilecli bench OPERATION... [OPTIONS]")
    lists = operations, arguments.get("dtype") or [dtypes.F32], arguments.get("shape") or [(2048, 2048)]
    if math.prod(map(len, (*lists, arguments.get("backend") or [None]))) > MOST_CASES:
        raise InputError(f"the sweep has more than {MOST_CASES:,} cases", "shorten its lists")
    if not 0 <= arguments.get("tolerance", 0) < math.inf:
        raise InputError(f"{arguments['tolerance']} is not a share", "0.1 allows 10%", "--tolerance")
    if arguments.get("plot"):
        display.check_plot_path(arguments["plot"])
    cases = (Case(op, shape, dtype, arguments.get("options") or "") for op, dtype, shape in itertools.product(*lists))
    return {case: case.flops() for case in cases}


@tool(many_records=True, validate=_cases)
def bench(
    session: Session,
    *operation: Annotated[Sequence[str], Takes(several(OPERATION), "Operations, or a comma list of them.")],
    shape: Annotated[Sequence[Shape], Takes(_SHAPES, "Of the arrays, or of B for a square A; else 2048x2048.")] = (),
    dtype: Annotated[Sequence[DType], Takes(several(_FLOAT_TYPE), "The operands' types; else f32.")] = (),
    backend: Annotated[Sequence[str | None], Takes(several(BACKEND), "The backends; else as for an operation.")] = (),
    device: DeviceName = None,
    options: Annotated[str | None, Takes(TEXT, "The operation's own words, as in --options='--side right'.")] = None,
    baseline: Annotated[
        str | None, Takes(READ_PATH, "An earlier run's JSON; a slower, new or inconclusive case fails.")
    ] = None,
    tolerance: Annotated[float, Takes(REAL, "The share by which a case may be slower.")] = 0.1,
    plot: Annotated[str | None, Takes(PATH, "Draw the sweep to a .png, .svg or .pdf file.")] = None,
) -> Outcome:
    """Time operations over crossed lists of shapes, types and backends.

    Each case runs on generated operands that lie on the device, and is checked before it is timed.
    """
    given = {"operation": operation, "shape": shape, "dtype": dtype, "backend": backend, "options": options}
    flops = _cases(given | {"tolerance": tolerance, "plot": plot})
    if plot:
        Target(plot)  # refuses a place that cannot be written, before the sweep's time is spent
    earlier = Baseline(baseline, tolerance) if baseline else None
    runs = [
        (case, Record(case.op, case.label, "skipped", name, dtype=case.dtype.name, shape=case.shape, flops=flops[case]))
        for name, case in itertools.product(backend or [None], flops)
    ]
    records = [record for _, record in runs]
    outcome = Outcome(records, display=lambda: display.sweep_table(records), shows_table=False)
    instruments: dict[Device, tuple[Stopwatch, Peaks]] = {}
    for done, (case, record) in enumerate(runs, 1):
        session.announce(case.label)
        began, record.status, record.details["case"] = time.perf_counter(), "ok", case.label
        try:
            chosen = session.executor(record, record.backend, device, None).device
            if chosen not in instruments:
                stopwatch = Stopwatch(Executor(chosen))
                instruments[chosen] = stopwatch, Peaks(stopwatch)
            _measure(case, *instruments[chosen], earlier, record)
        except Exception as error:
            record.fail(as_tile_error(error))
        except KeyboardInterrupt:
            record.fail(InterruptionError("interrupted"))
            raise Interrupted(outcome) from None
        record.seconds["total"] = time.perf_counter() - began
        if session.progress:
            session.progress(done / len(runs))
    if plot:
        display.plot(records, plot)
    return outcome


def _measure(case: Case, stopwatch: Stopwatch, peaks: Peaks, baseline: Baseline | None, record: Record) -> None:
    """The case is checked, timed and judged. A failure is raised once the record has its figures."""
    request, result = case.prepare(stopwatch.executor)
    record.bytes = case.nbytes()
    record.details |= execute(request, stopwatch.executor, result)
    backend = stopwatch.executor.device.info.backend
    for _ in range(ATTEMPTS):
        timing = stopwatch.time_request(request, result)
        verdict = baseline.judge(case.label, backend, timing) if baseline else None
        if not verdict or verdict.word in ("ok", "new"):
            break
    peaks.describe(record, case.dtype, timing)
    record.seconds["kernel"] = timing.median
    record.details |= {"spread": timing.spread, "samples": timing.samples}
    if baseline and verdict:
        record.details |= {"baseline": baseline.median(case.label, backend), "verdict": verdict.word}
        if verdict.error:
            raise verdict.error
