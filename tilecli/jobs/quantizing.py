"""Quantises one weight, or multiplies one back, wherever its views lie."""

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilecli.backend import slots
from tilecli.backend.protocol import StatusFlag
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows
from tilecli.compiler.plan import make_plan, separated
from tilecli.compiler.program import Program, programs
from tilecli.declaration.command import Settings
from tilecli.errors import InputError
from tilecli.host import HostBuffer
from tilecli.jobs.requests import Request
from tilecli.operations import quantization
from tilecli.operations.schemes import Block, Scheme, as_matrix, bands
from tilecli.runtime.executor import Elementwise, Executor, kernel_of
from tilecli.system import clock
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.ir import Value

_READ_AS_THEY_ARE = (dtypes.F16, dtypes.BF16, dtypes.F32)
# The elements that are measured or converted at once, so that their temporaries stay in memory.
_MOST_IN_A_BAND = 1 << 25
_SETTINGS = Settings()


class Loss(NamedTuple):
    """The sums of the squares of a weight's errors, and of its values."""

    errors: float = 0.0
    values: float = 0.0

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.errors + other.errors, self.values + other.values)

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.errors / self.values) if self.values else 0.0


def _run(
    executor: Executor,
    name: Hashable,
    build: Callable[..., Sequence[Node]],
    inputs: Sequence[View],
    outputs: Sequence[View],
    scalars: Sequence[float] = (),
    *,
    saturate: bool = False,
    overflows: Overflows | None = None,
) -> None:
    """Runs the graph that `build` makes of a node for each input and scalar. `name` tells it from other graphs."""

    def compiled() -> Program:
        arrays = [graph.array(index, view.dtype, view.shape) for index, view in enumerate(inputs)]
        numbers = [graph.scalar(slots.Slot(index, scalars, set())) for index in range(len(scalars))]
        root, *saved = roots = separated(build(*arrays, *numbers))
        plan = make_plan(root, [view.port for view in inputs], saved, saturate=saturate, watches=bool(overflows))
        return Program(tuple(roots), ("",) * len(roots), plan, (), None)

    signature = name, saturate, bool(overflows), *[(view.dtype, view.swapped, view.shape) for view in inputs]
    program = programs.get(signature, scalars, compiled)
    request = Request(program.outputs[0], [*inputs], program, program.plan.given(scalars), _SETTINGS, [])
    with clock.stage("kernel"):
        request.run(executor, outputs, None, overflows)


def _floats(executor: Executor, view: View) -> tuple[float, ...]:
    return struct.unpack(f"{view.size}f", executor.to_host(view).memory.window(0, view.nbytes))


def _not_finite() -> InputError:
    return InputError("the weight holds NaN, or a value that is infinite in f32", "`tilecli info` counts such values")


def _pairs(view: View) -> View | None:
    """Returns the view with neighbours along its rows as one element, if they lie so that it can be read so."""
    *outer, last = view.strides
    start = getattr(view.memory, "address", 0) + view.offset * view.dtype.size
    if last != 1 or view.offset % 2 or start % (2 * view.dtype.size) or any(stride % 2 for stride in outer):
        return None
    shape, strides = (*view.shape[:-1], view.shape[-1] // 2), (*(stride // 2 for stride in outer), 1)
    return View(view.memory, dtypes.PAIRS[view.dtype], shape, strides, view.offset // 2, view.swapped)


def _absmax(executor: Executor, weight: View) -> View:
    room = executor.device.empty(dtypes.F32, ())
    _run(executor, "absmax", lambda x: [quantization.largest_magnitude(x)], [weight], [room])
    return room


def largest_magnitude(executor: Executor, weight: View) -> float:
    """Returns a weight's largest magnitude in f32, and refuses one that is not finite."""
    (amax,) = _floats(executor, _absmax(executor, weight))
    if not math.isfinite(amax):
        raise _not_finite()
    return amax


def global_scale(amax: float) -> float:
    """Returns NVFP4's g. A quotient in f64 rounds to the quotient in f32, as f64 has over twice the digits."""
    quotient = min(dtypes.E2M1.largest * dtypes.E4M3.largest / amax, dtypes.F32.largest) if amax else 1.0
    rounded: float = struct.unpack("f", struct.pack("f", quotient))[0]
    return rounded


def quantize(
    executor: Executor,
    scheme: Scheme,
    weight: View,
    members: Sequence[View],
    g: float | None = None,
    *,
    measures: bool = True,
) -> Loss:
    """Fills the views of `Scheme.members` in one pass over the weight. Without `measures`, the loss is left at zero.

    Without `g`, NVFP4 takes the weight's own, from an earlier pass whose result the host does not wait for.
    """
    weight, elements, scales = map(as_matrix, (weight, *members[:2]))
    is_ready = weight.dtype in _READ_AS_THEY_ARE and not (scheme.is_packed and _pairs(weight) is None)
    factor: float | View = g or 1.0
    fault = executor.device.status_flag()
    if scheme.has_global_scale and g:
        _store(executor, g, members[2])
    elif scheme.has_global_scale:
        factor = members[2].laid_out((), ())
        _run(executor, "g", lambda amax: [quantization.global_scale(amax)], [_absmax(executor, weight)], [factor])
    if scheme.has_global_scale and not measures:
        _detect(executor, _is_not_positive, members[2], fault)
        fault.seal()
    if is_ready and not measures:
        loss = _quantize_band(executor, scheme, weight, elements, scales, factor, measures=False)
    else:
        loss, most = Loss(), _MOST_IN_A_BAND if is_ready else _MOST_IN_A_BAND // 4
        for band, *targets in bands(scheme.block, min(most, executor.room // 8), [weight, elements], scales):
            own = replace(executor)  # a copy counts no other band's temporaries
            if not is_ready:
                own.copy(band, band := own.temporary(dtypes.F32, band.shape, [weight]))
            loss = loss.plus(_quantize_band(own, scheme, band, targets[0], targets[1], factor, measures=measures))
    if not (scheme.has_global_scale or measures):
        _detect(executor, _is_exponent_too_large if scheme.is_microscaling else _is_scale_too_large, scales, fault)
    if fault.is_set() or not math.isfinite(loss.values):
        raise _not_finite()
    return loss


def _detect(executor: Executor, test: Elementwise, scales: View, fault: StatusFlag) -> None:
    """Sets the flag if some scale shows that a value was not finite."""
    executor.run(kernel_of(test, [scales], [], alarms=1), [scales], [fault.arm().broadcast(scales.shape)])


def _quantize_band(
    executor: Executor, scheme: Scheme, weight: View, elements: View, scales: View, g: float | View, *, measures: bool
) -> Loss:
    def build(x: Node, g: Node) -> list[Node]:
        return quantization.quantized(scheme, x, g, measures=measures)

    of_blocks = [executor.temporary(dtypes.F32, scales.shape, [weight]) for _ in range(3 * measures)]
    given = (scheme.is_packed and _pairs(weight)) or weight
    inputs, scalars = ([given, g], []) if isinstance(g, View) else ([given], [g])
    _run(executor, (scheme, measures), build, inputs, [elements, scales, *of_blocks], scalars, saturate=True)
    if not measures:
        return Loss()
    sums = executor.device.empty(dtypes.F32, (3,))
    rows = [View.dense(view.memory, dtypes.F32, (1, view.size)) for view in of_blocks]
    _run(executor, "sums", quantization.error_sums, rows, [sums.laid_out((1, 1), (1, 1), n) for n in range(3)])
    unit, errors, values = _floats(executor, sums)
    return Loss(errors * unit**2, values * unit**2)


def _is_exponent_too_large(byte: Value) -> list[Value]:
    """No finite value gives the largest power, at which the scale of an infinity saturates, or the NaN above it."""
    return [byte >= dtypes.E8M0.largest_code]


def _is_scale_too_large(scale: Value) -> list[Value]:
    return [~(scale < dtypes.F32.largest)]


def _is_not_positive(g: Value) -> list[Value]:
    return [~(g > 0)]


def _store(executor: Executor, value: float, target: View) -> None:
    given = View.dense(HostBuffer.allocate(4), dtypes.F32, (1,))
    window = given.memory.window(0, 4)
    window[:] = struct.pack("f", value)
    if executor.holds(target):
        executor.copy(executor.fetch(given), target)
    else:
        target.memory.write(target, window)


def dequantize(
    executor: Executor, block: Block, members: Sequence[View], weight: View, *, watches: bool, saturate: bool = False
) -> None:
    """Fills a dense weight from its elements, its scales and any global scale. With `watches`, overflow is an error."""

    def build(*nodes: Node) -> list[Node]:
        return [quantization.dequantized(block, weight.dtype, *nodes)]

    inputs = [*map(as_matrix, members[:2]), *(view.laid_out((), ()) for view in members[2:])]
    target = (inputs[0].dtype == dtypes.U8 and _pairs(as_matrix(weight))) or as_matrix(weight)
    overflows = Overflows(False, lambda node: True) if watches else None
    try:
        _run(executor, (block, weight.dtype), build, inputs, [target], saturate=saturate, overflows=overflows)
    except InputError:
        if not (overflows and overflows.count):
            raise
        message = f"some of its values overflow {weight.dtype.name}, which ends at {weight.dtype.largest:.6g}"
        raise InputError(message, "choose a wider --dtype, or give --saturate to clamp, or --allow-overflow") from None
