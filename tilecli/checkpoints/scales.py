"""Recognises quantised weights by the scales that are stored beside them."""

from collections.abc import Iterable, Iterator

from tilecli.checkpoints import quantized
from tilecli.checkpoints.reading import Checkpoint, Member
from tilecli.errors import InputError

# How a weight's name ends, and what takes the place of that ending in the names of its scales. They come from
# compressed-tensors and the fp8 loaders, GPTQ and AWQ, bitsandbytes, MLX, ComfyUI and gpt-oss.
_SCALES = {
    "weight": (
        *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_zero_point"),
        *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", "SCB"),
        *("scale", "scales", "biases", "scale_weight"),
    ),
    "weight_packed": ("weight_scale", "weight_global_scale", "weight_zero_point"),
    "_packed": ("_scale", "_global_scale"),
    "qweight": ("scales", "qzeros"),
    "blocks": ("scales",),
    "": ("_scale", "_scale_inv", ".scale"),
}
# Calibrated for the weight beside them, but no sign by themselves that it is quantised.
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "scale_input")


def scales_of(weight: Member, checkpoint: Checkpoint) -> list[str]:
    """Returns the names of a member's scales and zero points. There are none unless it is a quantised weight."""
    if weight.dtype and weight.dtype.is_inexact and weight.dtype.size > 1:
        return []
    found = list(_siblings(weight.name, _SCALES.items(), checkpoint))
    endings = [(ending, _ACTIVATION_SCALES) for ending in ("weight", "weight_packed")]
    return found + list(_siblings(weight.name, endings, checkpoint)) if found else []


def activation_scales(weight: str, checkpoint: Checkpoint) -> list[str]:
    """Returns the names of the scales that were calibrated for the inputs of a weight's layer."""
    return list(_siblings(weight, [("weight", _ACTIVATION_SCALES)], checkpoint))


def _siblings(name: str, endings: Iterable[tuple[str, Iterable[str]]], checkpoint: Checkpoint) -> Iterator[str]:
    for ending, others in endings:
        if name.endswith(ending):
            stem = name.removesuffix(ending)
            yield from (stem + other for other in others if stem + other in checkpoint.members)


def require_unquantised(checkpoint: Checkpoint, selected: Iterable[str]) -> None:
    """Refuses to change a quantised weight or its scales, as either means nothing without the other."""
    pairs = {
        name: (weight.name, scales[0])
        for weight in checkpoint.members.values()
        if (scales := scales_of(weight, checkpoint))
        for name in (weight.name, *scales)
    }
    for weight, scale in (pairs[name] for name in selected if name in pairs):
        message = f"`{weight}` is quantised, and this would part it from its scales in `{scale}`"
        is_foreign = not quantized.is_known(weight, checkpoint.members)
        step = "dequantize it with the tool that wrote it" if is_foreign else "run `tilecli dequantize` on it first"
        raise InputError(message, f"{step}, or select other members with --include", checkpoint.path)
