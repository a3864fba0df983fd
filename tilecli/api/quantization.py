"""`quantize` and `dequantize` on a Python caller's arrays. The results are of their library, on their device."""

from collections.abc import Callable, Mapping
from typing import Any

from tilecli import files
from tilecli.api.session import ArraySession
from tilecli.checkpoints.quantized import recognised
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


class _Call(ArraySession):
    def chosen(self, arguments: Mapping[str, Any]) -> Executor:
        backend, device, memory = map(arguments.get, ("backend", "device", "memory"))
        return self.executor_beside(Record("quantize"), backend, device, memory)

    def new(self, array: NamedArray) -> tuple[Any, View]:
        made = self.home.arrays.maker(array.dtype, array.shape)()
        return made, View.dense(self.home.arrays.memory_of(made), array.dtype, array.shape)


def _quantize(call: _Call, arguments: Mapping[str, Any]) -> Members:
    scheme = schemes.chosen(arguments["scheme"], arguments.get("block"), arguments.get("scale_rule"))
    weight = call.open(arguments["weights"])
    require_quantizable(scheme, weight)
    executor, planned = call.chosen(arguments), scheme.members(schemes.LONE, weight.shape)
    arrays, views = zip(*map(call.new, planned), strict=True)
    amax = quantizing.largest_magnitude(executor, weight) if scheme.has_global_scale else 0.0
    quantizing.quantize(executor, scheme, weight, views, quantizing.global_scale(amax), measures=False)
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


def on_arrays(name: str, arguments: Mapping[str, Any]) -> Any:
    """Returns the members of a quantised array, or the weights multiplied back: one by itself, and several by name."""
    for option in filter(arguments.get, ("output", "include", "exclude")):
        raise InputError("it is for files, and these are arrays", "leave it out, or pass a checkpoint's path", option)
    work: Callable[[_Call, Mapping[str, Any]], dict[str, Any]] = _quantize if name == "quantize" else _dequantize
    call = _Call()
    try:
        results = work(call, arguments)
    finally:
        call.close()
    for key, array in results.items():
        results[key] = arguments["weights"][key] if array is None else call.home.arrays.finished(array)
    return results.popitem()[1] if len(results) == 1 else results
