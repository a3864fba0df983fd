"""Plans `quantize` and `dequantize` from headers alone: which weights change, and what the result holds."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from tilecli.checkpoints import config, layers, quantization_config, quantized, scales
from tilecli.checkpoints.reading import Checkpoint, Member, Shard, as_checkpoint
from tilecli.checkpoints.selection import Patterns, require_no_patterns
from tilecli.checkpoints.writing import Content, Result, Rewrite, result_at
from tilecli.errors import InputError
from tilecli.files import Destination, Output, validate_outputs
from tilecli.files.layout import Layout, NamedArray, listing
from tilecli.files.spelling import split_output
from tilecli.operations import schemes
from tilecli.operations.schemes import LONE, Block, Scheme
from tilecli.views import View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType


class Weight(NamedTuple):
    """The members that hold one weight, and those that take their place."""

    name: str
    old: list[Member]
    new: list[NamedArray]
    # How the old members hold it, if they are quantised.
    stored: quantized.QuantizedWeight | None = None

    @property
    def bytes_before(self) -> int:
        return sum(member.nbytes for member in self.old)

    @property
    def bytes_after(self) -> int:
        return sum(prod(array.shape) * array.dtype.size for array in self.new)


@dataclass
class Conversion:
    """A planned job. It writes a `result` or one `array`, or with neither only reports."""

    # A lone array stands here as the one member of a checkpoint that has no file.
    original: Checkpoint
    operand: Checkpoint | View
    weights: list[Weight] = field(default_factory=list)
    scheme: Scheme | None = None
    # The weights that were wanted but stay as they are, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    result: Result | None = None
    array: Output | None = None

    @property
    def work(self) -> int:
        """The bytes that it reads and writes."""
        copied = self.result.copied_bytes if self.result else 0
        return copied + sum(weight.bytes_before + weight.bytes_after for weight in self.weights)

    def view(self, member: Member) -> View:
        return self.operand if isinstance(self.operand, View) else member.view()

    def place(self, name: str) -> str:
        return self.original.path if isinstance(self.operand, View) else f"{self.original.path}:{name}"


def _opened(operand: Any) -> Conversion:
    if isinstance(operand, float | complex):
        raise InputError("it takes an array or a checkpoint, not a number", "write ./1 for a file of that name")
    spelling, view = operand
    if checkpoint := as_checkpoint(view):
        return Conversion(checkpoint.whole(), checkpoint)
    lone, shard = Checkpoint(spelling, "archive"), Shard("model.safetensors", "safetensors")
    shard.members.append(Member(LONE, shard, Layout(view.dtype, view.dtype.size, view.shape), 0, view.nbytes))
    lone.add(shard)
    return Conversion(lone, view)


def _patterns(arguments: Mapping[str, Any]) -> Patterns:
    return Patterns(arguments.get("include", ()), arguments.get("exclude", ()))


def _rewrite(job: Conversion, new_config: config.Config | None, dropped: Iterable[str] = ()) -> Rewrite:
    """Each weight's new members go where its first old one was."""
    new: dict[str, list[NamedArray]] = {name: [] for name in dropped}
    new |= {each.name: weight.new * (each is weight.old[0]) for weight in job.weights for each in weight.old}
    contents: dict[Shard, list[Content]] = {
        shard: [each for member in shard.members for each in new.get(member.name, [member])]
        for shard in job.original.shards
    }
    for name, count in Counter(each.name for shard in contents.values() for each in shard).items():
        if count > 1:
            message = f"the result would have two members `{name}`"
            raise InputError(message, "leave that weight out with --exclude", job.original.path)
    return Rewrite(job.original, contents, new_config)


def require_quantizable(scheme: Scheme, view: View) -> None:
    if view.dtype.kind != "float":
        raise InputError(
            f"a weight has real floating-point values, not {view.dtype.name}", "`tilecli cast` converts it"
        )
    if misfit := scheme.misfit(view.shape):
        raise InputError(misfit, "fp8-row takes rows of any length, and fp8-block any matrix")


def plan_quantize(arguments: Mapping[str, Any]) -> Conversion:
    job, patterns, output = _opened(arguments["weights"]), _patterns(arguments), arguments.get("output")
    scheme = job.scheme = schemes.chosen(arguments["scheme"], arguments.get("block"), arguments.get("scale_rule"))
    members, model = job.original.members, config.read_config(job.original)
    if isinstance(job.operand, View):
        require_no_patterns(patterns)
        require_quantizable(scheme, job.operand)
    taken = [LONE] if isinstance(job.operand, View) else _taken(job, scheme, patterns, model)
    job.weights = [Weight(name, [members[name]], scheme.members(name, members[name].shape)) for name in taken]
    if model is not None:
        model |= {quantization_config.KEY: quantization_config.describing(scheme, members, set(taken), model)}
    if output:
        if _names_one_array(job, output):
            names = listing([each.name for each in job.weights[0].new])
            raise InputError(f"the result has several members: {names}", "give -o a .safetensors or .npz file", output)
        _note_block(job, scheme, output)
        job.result = result_at(output, "", _rewrite(job, model))
    return job


def _taken(job: Conversion, scheme: Scheme, patterns: Patterns, model: config.Config | None) -> list[str]:
    """Returns the weights of a checkpoint to quantise, and notes those that cannot be."""
    checkpoint, members = job.original, job.original.members
    if model and quantization_config.find(model) is not None:
        raise InputError("the model is quantised already", "run `tilecli dequantize` on it first", checkpoint.path)
    floats = [name for name, member in members.items() if member.dtype and member.dtype.kind == "float"]
    is_model = checkpoint.kind != "archive"
    scales.require_unquantised(checkpoint, members if is_model else patterns.select(members))
    patterns.require_matches(members, floats, "floating-point member")
    # An archive's vectors are biases and norms, unless there is nothing else or they are asked for.
    takes_vectors = not is_model and (len(members) == 1 or bool(patterns.include))
    wanted = [name for name in patterns.select(floats) if takes_vectors or len(members[name].shape) > 1]
    if is_model:
        sorter = layers.Layers(members, model or {}, scheme, patterns.include)
        if (patterns.include or patterns.exclude) and not sorter.takes_patterns:
            message = "transformers moves this model's layers as it loads, so no config could name a choice of them"
            raise InputError(message, "leave out --include and --exclude", checkpoint.path)
        reasons = {name: sorter.obstacle(name) for name in wanted if sorter.is_wanted(name)}
        split = sorter.split_experts(name for name, reason in reasons.items() if not reason)
        reasons |= dict.fromkeys(split, "transformers stacks it with experts that stay as they are")
    else:
        reasons = {name: scheme.misfit(members[name].shape) for name in wanted}
    job.skipped = {name: reason for name, reason in reasons.items() if reason}
    if len(job.skipped) == len(reasons):
        raise _nothing_to_take(job, scheme, patterns, model)
    return [name for name in reasons if name not in job.skipped]


def _nothing_to_take(job: Conversion, scheme: Scheme, patterns: Patterns, model: config.Config | None) -> InputError:
    checkpoint, message = job.original, "it has no weight to quantise"
    hint = f"name members with --include; they are {listing(checkpoint.members)}"
    if job.skipped:
        counts = Counter(job.skipped.values())
        name, reason = max(job.skipped.items(), key=lambda each: counts[each[1]])
        message = f"none of its {len(job.skipped):,} weights can be quantised; for `{name}`, {reason}"
        hint = f"`{checkpoint.path}:{name}` takes one weight by itself, in a form that no loader is promised to read"
        for other, advice in _alternatives(scheme):
            sorter = layers.Layers(checkpoint.members, model or {}, other, patterns.include)
            if checkpoint.kind == "archive" or not all(map(sorter.obstacle, job.skipped)):
                hint = advice
                break
    return InputError(message, hint, checkpoint.path)


def _alternatives(scheme: Scheme) -> list[tuple[Scheme, str]]:
    """Returns the schemes to suggest where this one takes nothing, the nearest first, each with its hint."""
    by_row, by_block = (schemes.SCHEMES["fp8-row"], "choose --scheme fp8-row"), schemes.SCHEMES["fp8-block"]
    smaller = [(by_block._replace(block=(side, side)), f"--block {side}x{side}") for side in (64, 32, 16)]
    if scheme.name == "fp8-block":
        return [*((other, f"give {option}") for other, option in smaller), by_row]
    advice = "choose --scheme fp8-block"
    return [by_row, (by_block, advice), *((other, f"{advice} {option}") for other, option in smaller)]


def _note_block(job: Conversion, scheme: Scheme, output: str) -> None:
    """Puts the size of the blocks in the metadata where the shapes would imply another."""
    if scheme.name != "fp8-block":
        return
    members, stated = job.original.members, quantization_config.stated_block(job.original)
    added = {each.name: each for weight in job.weights for each in weight.new}
    if stated in (None, scheme.block) and not quantization_config.is_ambiguous(added, scheme.block):
        return
    differs = stated != scheme.block if stated else quantization_config.is_ambiguous(members, scheme.block)
    if differs and any(name.endswith("_scale_inv") for name in members):
        message = "it has fp8 weights in blocks of another size, and a file records only one"
        raise InputError(message, "give the --block that they have, or `dequantize` them first", job.original.path)
    form = Destination.parse(output).form
    if form == "npz" or (form == "npy" and job.original.shards[0].form == "npz"):
        raise quantization_config.unrecordable(scheme.block, output)
    noted = (replace(s, metadata=quantization_config.stating(scheme.block, s.metadata)) for s in job.original.shards)
    job.original = replace(job.original, shards=[*noted])


def plan_dequantize(arguments: Mapping[str, Any]) -> Conversion:
    job, patterns, output = _opened(arguments["weights"]), _patterns(arguments), arguments.get("output")
    checkpoint, members, model = job.original, job.original.members, config.read_config(job.original)
    settings = quantization_config.find(model or {})
    found = _quantized_weights(checkpoint, arguments.get("block") or quantization_config.stated_block(checkpoint))
    patterns.require_matches([*members, *found], found, "quantised weight")
    chosen = patterns.select(found)
    if settings is not None and len(chosen) < len(found):
        message = "the model's config would no longer say which of its layers are quantised"
        raise InputError(message, "take all of them, or give one of its shards", checkpoint.path)
    dropped = [each for name in chosen for each in scales.activation_scales(name, checkpoint)]
    parts = {name for weight in found.values() for name in weight.members}.union(dropped)
    others = [member for name, member in members.items() if name not in parts]
    dtype: DType = arguments.get("dtype") or config.main_type(others) or dtypes.F32
    for weight in map(found.__getitem__, chosen):
        old = [members[name] for name in weight.members]
        job.weights.append(Weight(weight.name, old, [NamedArray(weight.name, dtype, weight.shape)], weight))
    is_lone = len(chosen) == 1 and (not others or bool(patterns.include))
    if is_lone and not output:
        return job
    if is_lone and output and _names_one_array(job, output):
        job.array = Output(Destination.parse(output), dtype, job.weights[0].new[0].shape)
        validate_outputs([job.array])
        return job
    if len(chosen) == len(found):
        job.original = replace(checkpoint, shards=[*map(_without_block, checkpoint.shards)])
    rewrite = _rewrite(job, None, dropped)
    if model is not None:
        main = config.main_type(each for shard in rewrite.contents.values() for each in shard)
        rewrite = rewrite._replace(config=config.with_type(quantization_config.without(model), main or dtype))
    job.result = result_at(output, "", rewrite)
    return job


def _names_one_array(job: Conversion, output: str) -> bool:
    """Tells whether -o is a .npy file or one member. From an archive, so is a name with no suffix, as /dev/stdout."""
    if output.endswith("/") or os.path.isdir(output):
        return False
    is_bare = job.original.kind == "archive" and Destination.parse(output).form == "npy"
    return is_bare or output.lower().endswith(".npy") or split_output(output, "")[1] is not None


def _without_block(shard: Shard) -> Shard:
    if not isinstance(shard.metadata, dict):
        return shard
    return replace(shard, metadata={k: v for k, v in shard.metadata.items() if k != quantization_config.BLOCK_KEY})


def _quantized_weights(checkpoint: Checkpoint, block: Block | None) -> dict[str, quantized.QuantizedWeight]:
    """Returns the quantised weights by name, and refuses a checkpoint with one that would be left behind."""
    found = {}
    for name, member in checkpoint.members.items():
        if weight := quantized.recognised(name, checkpoint.members, block):
            found[weight.name] = weight
        elif others := scales.scales_of(member, checkpoint):
            raise quantized.unknown_format(name, f"it is {member.layout.stored_type}, with `{others[0]}`")
    if not found:
        hint = "a quantised `weight` has `weight_scale` or `weight_scale_inv` beside it; `tilecli cast` converts others"
        raise InputError("it has no quantised weight", hint, checkpoint.path)
    return found
