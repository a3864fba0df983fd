"""Declares `quantize` and `dequantize`. They are tools, as each turns one member into several or back."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from tilecli.declaration.command import Backend, DeviceName, Memory, Takes, tool
from tilecli.declaration.parameter_types import (
    FLAG,
    OPERAND,
    PATH,
    SHAPE,
    TEXT,
    Named,
    ParameterType,
    choice,
    dtype_among,
    parse_shape,
    repeatable,
)
from tilecli.errors import InputError
from tilecli.jobs.running import Session
from tilecli.operations.schemes import SCHEMES, Block
from tilecli.reports.records import Outcome
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

if TYPE_CHECKING:
    from tilecli.tools.quantize.planning import Conversion


def _parse_block(given: Any) -> Block:
    sides = parse_shape(given)
    if len(sides) != 2 or 0 in sides:
        raise InputError(f"`{given}` is not the size of a block", "write its rows and columns, like 64x64")
    return sides[0], sides[1]


_BLOCK = ParameterType("ROWSxCOLUMNS", _parse_block, SHAPE.schema)
_WEIGHT_TYPE = dtype_among(dtypes.PAIRS, "a type that weights are multiplied back to")
_GLOBS = repeatable(TEXT._replace(metavar="GLOB"))

Check = Annotated[bool, Takes(FLAG, "Verify every byte against an independent reference.")]
Include = Annotated[tuple[str, ...], Takes(_GLOBS, "Of a checkpoint, take only the weights that match.")]
Exclude = Annotated[tuple[str, ...], Takes(_GLOBS, "Of a checkpoint, leave matching weights as they are.")]


def _plan_quantize(arguments: Mapping[str, Any]) -> "Conversion":
    from tilecli.tools.quantize.planning import plan_quantize

    return plan_quantize(arguments)


def _plan_dequantize(arguments: Mapping[str, Any]) -> "Conversion":
    from tilecli.tools.quantize.planning import plan_dequantize

    return plan_dequantize(arguments)


@tool(plan=_plan_quantize)
def quantize(
    session: Session,
    weights: Annotated[Named, Takes(OPERAND, "An array, an archive or a model's folder.")],
    *,
    scheme: Annotated[str, Takes(choice(*SCHEMES), "The format.")],
    output: Annotated[str | None, Takes(PATH, "An archive or a folder; without it, only the report.", "-o")] = None,
    block: Annotated[Block | None, Takes(_BLOCK, "The blocks of fp8-block, in place of 128x128.")] = None,
    scale_rule: Annotated[
        str | None, Takes(choice("floor", "ceil"), "For MX scales: floor is the OCP's rule, and ceil never clips.")
    ] = None,
    include: Include = (),
    exclude: Exclude = (),
    check: Check = False,
    backend: Backend = None,
    device: DeviceName = None,
    memory: Memory = None,
) -> Outcome:
    """Store weights in 8 or 4 bits with scales for blocks, and report each one's error.

    Of a model's folder it takes the linear layers, and writes the config with which transformers loads them.
    """
    from tilecli.tools.quantize.running import Options, run_quantize

    named = {"scheme": scheme, "block": block, "scale_rule": scale_rule, "include": include, "exclude": exclude}
    conversion = _plan_quantize({"weights": weights, "output": output, **named})
    return run_quantize(conversion, session, Options(check, backend, device, memory))


@tool(plan=_plan_dequantize)
def dequantize(
    session: Session,
    weights: Annotated[Named, Takes(OPERAND, "An archive or a model's folder.")],
    *,
    output: Annotated[str | None, Takes(PATH, "An archive or a folder; for one weight, a .npy file too.", "-o")] = None,
    dtype: Annotated[DType | None, Takes(_WEIGHT_TYPE, "The weights' type; else the model's own, else f32.")] = None,
    block: Annotated[Block | None, Takes(_BLOCK, "The size of fp8 blocks, if the checkpoint does not show it.")] = None,
    saturate: Annotated[bool, Takes(FLAG, "Clamp to the largest finite value instead of overflowing.")] = False,
    allow_overflow: Annotated[bool, Takes(FLAG, "Give infinity where a value overflows the type.")] = False,
    include: Include = (),
    exclude: Exclude = (),
    check: Check = False,
    backend: Backend = None,
    device: DeviceName = None,
    memory: Memory = None,
) -> Outcome:
    """Multiply quantised weights back by their scales."""
    from tilecli.tools.quantize.running import Options, run_dequantize

    named = {"dtype": dtype, "block": block, "include": include, "exclude": exclude}
    conversion = _plan_dequantize({"weights": weights, "output": output, **named})
    return run_dequantize(conversion, session, Options(check, backend, device, memory, saturate, allow_overflow))
