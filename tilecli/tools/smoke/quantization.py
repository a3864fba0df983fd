"""The cases of `quantize` and `dequantize`: each scheme once, judged byte for byte by the reference."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilecli import host
from tilecli.backend.protocol import Device
from tilecli.errors import as_tile_error
from tilecli.jobs import quantizing
from tilecli.operations.schemes import LONE, SCHEMES, Scheme
from tilecli.reference import formats
from tilecli.reference import quantization as reference
from tilecli.reports.records import Record
from tilecli.runtime.executor import Executor
from tilecli_kernels import dtypes

# The last 128x128 blocks are short on both sides.
_SHAPE = (261, 416)


def _try(executor: Executor, scheme: Scheme) -> None:
    random = np.random.default_rng(0)
    values = random.standard_normal(_SHAPE) * random.lognormal(0, 4, (_SHAPE[0], 1))
    values[1] = 0
    weight = executor.fetch(replace(host.from_numpy(formats.encoded(values, dtypes.BF16)), dtype=dtypes.BF16))
    g = quantizing.global_scale(quantizing.largest_magnitude(executor, weight))
    for measures in (False, True):
        members = [executor.device.zeros(each.dtype, each.shape) for each in scheme.members(LONE, _SHAPE)]
        quantizing.quantize(executor, scheme, weight, members, g if measures else None, measures=measures)
        reference.check_quantized(executor, scheme, weight, members, reference.largest_magnitude(executor, weight))
    back = executor.device.empty(dtypes.BF16, _SHAPE)
    quantizing.dequantize(executor, scheme.block, members, back, watches=True)
    reference.check_dequantized(executor, scheme.block, members, back)


def run_cases(device: Device, label: str, *, samples: bool) -> Iterator[Record]:
    """A device that is slow to compile `samples` one scheme."""
    names: Sequence[str] = ["nvfp4"] if samples else [*SCHEMES]
    for name in names:
        info, began = device.info, time.perf_counter()
        record = Record(f"quantize {name}", f"quantize {name} on {label}", backend=info.backend, device=info.name)
        record.dtype, record.shape, record.details = dtypes.BF16.name, _SHAPE, {"device_number": info.number}
        try:
            _try(Executor(device), SCHEMES[name])
            record.details["check"] = {"elements": _SHAPE[0] * _SHAPE[1], "exact": True, "unjudged": 0}
        except Exception as error:
            failure = as_tile_error(error)
            failure.place, failure.hint = record.name, None if failure.exit_code == 1 else failure.hint
            record.fail(failure)
        record.seconds["total"] = time.perf_counter() - began
        yield record
