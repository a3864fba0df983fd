"""`quantize` and `dequantize` on a Python caller's arrays. The results are of their library, on their device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilecli import files
from tilecli.api import fast_path
from tilecli.api.session import ArraySession
from tilecli.backend.arrays import ALIGNMENT, Arrays
from tilecli.checkpoints.quantized import recognised
from tilecli.compiler.program import Capture
from tilecli.errors import InputError
from tilecli.files.layout import NamedArray, listing
from tilecli.jobs import quantizing
from tilecli.operations import schemes
from tilecli.reports.records import Record
from tilecli.runtime.executor import Executor
from tilecli.tools.quantize.planning import require_quantizable
from tilecli.views import View
from tilecli_kernels import dtypes


class Members(dict[str, Any]):
    """A quantised weight's arrays by name, as an archive holds them."""

    # Their shapes need not imply it.
    block: schemes.Block | None = None


class _RepeatedQuantize(NamedTuple):
    """The fast path of one kind of `quantize` call. Its capture takes the weight's memory, and then the members'."""

    capture: Capture
    arrays: Arrays
    # The weight's place among the call's values, and its address modulo `ALIGNMENT`.
    place: int
    misalignment: int
    makers: list[tuple[str, Callable[[], Any]]]
    block: schemes.Block
    # For arrays on the host, what the environment said of the device.
    environment: tuple[str | None, ...] | None

    def suits(self, memory: Any) -> bool:
        is_same_device = not self.environment or self.environment == fast_path.device_settings()
        return is_same_device and bool(memory.address % ALIGNMENT == self.misalignment)

    def take(self, values: Sequence[Any]) -> Members | None:
        arrays, members = self.arrays, Members()
        buffers = [arrays.memory_of(values[self.place])]
        if not (self.capture.tape and self.suits(buffers[0])):
            return None
        members.block = self.block
        for name, new_array in self.makers:
            array = members[name] = new_array()
            buffers.append(arrays.memory_of(array))
        entered = arrays.enter()
        try:
            return members if self.capture.replay(buffers) else None
        finally:
            if entered is not None:
                arrays.leave(entered)


class _Call(ArraySession):
    def capture(
        self, key: fast_path.Fingerprint, values: Sequence[Any], scheme: schemes.Scheme, weight: View
    ) -> Capture:
        """Returns the capture of all such calls to `quantize`, which the fast path replays once it is recorded."""
        known = fast_path.remembered(key)
        if isinstance(known, _RepeatedQuantize) and known.suits(weight.memory):
            return known.capture
        (arrays, device), planned = self.home, scheme.members(schemes.LONE, weight.shape)
        call = _RepeatedQuantize(
            Capture(),
            arrays,
            place=[*map(id, values)].index(id(self.given[0])),
            misalignment=weight.memory.address % ALIGNMENT,
            makers=[(each.name, arrays.maker(each.dtype, each.shape)) for each in planned],
            block=scheme.block,
            environment=None if device else fast_path.device_settings(),
        )
        fast_path.remember(key, call)
        return call.capture

    def chosen(self, arguments: Mapping[str, Any]) -> Executor:
        backend, device, memory = map(arguments.get, ("backend", "device", "memory"))
        return self.executor_beside(Record("quantize"), backend, device, memory)

    def new(self, array: NamedArray) -> tuple[Any, View]:
        made = self.home.arrays.maker(array.dtype, array.shape)()
        return made, View.dense(self.home.arrays.memory_of(made), array.dtype, array.shape)


def _quantize(call: _Call, arguments: Mapping[str, Any], key: fast_path.Fingerprint, values: Sequence[Any]) -> Members:
    scheme = schemes.chosen(arguments["scheme"], arguments.get("block"), arguments.get("scale_rule"))
    weight = call.open(arguments["weights"])
    require_quantizable(scheme, weight)
    executor, planned = call.chosen(arguments), scheme.members(schemes.LONE, weight.shape)
    arrays, views = zip(*map(call.new, planned), strict=True)
    work = partial(quantizing.quantize, executor, scheme, weight, views, measures=False)
    if key[0] and not arguments.get("check") and call.shares_operands and executor.can_replay([weight, *views]):
        call.capture(key, values, scheme, weight).run([view.memory for view in (weight, *views)], work)
    else:
        work()
    if arguments.get("check"):
        from tilecli.reference import quantization as reference

        reference.check_quantized(executor, scheme, weight, views, reference.largest_magnitude(executor, weight))
    members = Members(zip((each.name for each in planned), arrays, strict=True))
    members.block = scheme.block
    return members


def _dequantize(call: _Call, arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = arguments["weights"]
    if not isinstance(given, Mapping):
        raise InputError(
            "it takes a weight's elements and scales by name", "pass the dictionary that quantize returned"
        )
    views, block = {name: call.open(array) for name, array in given.items()}, getattr(given, "block", None)
    weights = [each for name in views if (each := recognised(name, views, arguments.get("block") or block))]
    if not weights:
        hint = "a quantised `weight` has `weight_scale` or `weight_scale_inv` beside it"
        raise InputError(f"there is no quantised weight among {listing(views)}", hint)
    executor, results, dtype = call.chosen(arguments), {}, arguments.get("dtype") or dtypes.F32
    saturate = bool(arguments.get("saturate"))
    for weight in weights:
        old = weight.arranged([views[name] for name in weight.members])
        results[weight.name], view = call.new(NamedArray(weight.name, dtype, weight.shape))
        quantizing.dequantize(executor, weight.block, old, view, watches=False, saturate=saturate)
        if arguments.get("check"):
            from tilecli.reference.quantization import check_dequantized

            check_dequantized(executor, weight.block, old, view, saturate=saturate)
    files.verify_unchanged([*views.values()])
    return results | {name: None for name in views if not any(name in weight.members for weight in weights)}


def on_arrays(
    name: str, arguments: Mapping[str, Any], fingerprint: fast_path.Fingerprint, values: Sequence[Any]
) -> Any:
    """Returns the members of a quantised array, or the weights multiplied back: one by itself, and several by name."""
    for option in filter(arguments.get, ("output", "include", "exclude")):
        raise InputError("it is for files, and these are arrays", "leave it out, or pass a checkpoint's path", option)
    call = _Call()
    try:
        results = (
            _quantize(call, arguments, fingerprint, values) if name == "quantize" else _dequantize(call, arguments)
        )
    finally:
        call.close()
    for key, array in results.items():
        results[key] = arguments["weights"][key] if array is None else call.home.arrays.finished(array)
    return results.popitem()[1] if len(results) == 1 else results
