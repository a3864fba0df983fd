"""From an operation's arguments to its graph and plan. Only headers are read."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from tilecli import graph, kinds
from tilecli.declaration import Command, Settings, parameters_of
from tilecli.errors import InputError
from tilecli.files import Destination, FileStorage
from tilecli.graph import Node
from tilecli.planning.plan import Plan, make_plan
from tilecli.views import View

# Opens an array operand, however it was given.
Opener = Callable[[Any], View]
# A tool's option that names a file to read. One of `kinds.PATH` names a file to write.
READ_PATH = kinds.PATH._replace(metavar="FILE")


class Request(NamedTuple):
    root: Node
    arrays: list[View]
    plan: Plan
    settings: Settings
    destination: Destination | None
    # Under --in-place, the index of the array to replace.
    replaced: int | None


def map_operands(command: Command, arguments: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments with each operand converted. An operand that comes with a name is a (name, operand) pair."""

    def converted(operand: Any) -> Any:
        return (operand.name, convert(operand.operand)) if isinstance(operand, kinds.Named) else convert(operand)

    mapped = dict(arguments)
    for name, value in arguments.items():
        parameter = command.parameters[name]
        if parameter.kind.is_operand:
            mapped[name] = tuple(map(converted, value)) if parameter.variadic else converted(value)
    return mapped


def path_options(command: Command, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Those of a tool's arguments that name a file which is no array."""
    return {name: path for name, path in arguments.items() if command.parameters[name].kind in (kinds.PATH, READ_PATH)}


def make_request(command: Command, arguments: Mapping[str, Any], opener: Opener, folder: str = "") -> Request:
    """Checks all that can be checked without reading or writing data. Paths are relative to `folder`."""
    settings = Settings(**{p.name: arguments[p.name] for p in parameters_of(Settings) if p.name in arguments})
    arrays: list[View] = []
    opened: dict[str | int, Node] = {}

    def node(operand: Any) -> Node:
        if isinstance(operand, float | complex):
            return graph.scalar(operand)
        key = operand if isinstance(operand, str) else id(operand)
        if key not in opened:
            arrays.append(opener(operand))
            opened[key] = graph.array(len(arrays) - 1, arrays[-1].dtype, arrays[-1].shape)
        return opened[key]

    nodes = map_operands(command, arguments, node)
    replaced = _replaced(command, nodes, settings) if settings.in_place else None
    destination = Destination.parse(settings.output, folder) if settings.output else None
    if replaced and isinstance(arrays[replaced.attribute].memory, FileStorage):
        destination = Destination.replacing(arrays[replaced.attribute])
    dtype = replaced.dtype if replaced else settings.dtype
    root = graph.finished(command.call(nodes, **({"dtype": dtype} if _takes_dtype(command.function) else {})), dtype)
    if replaced and root.shape != replaced.shape:
        message = f"the result has shape {root.shape}, but the operand to replace has {replaced.shape}"
        raise InputError(message, "write it with -o instead", "--in-place")
    if destination:
        destination.validate(root.dtype, root.shape)
    plan = make_plan(root, [array.port for array in arrays], saturate=settings.saturate)
    return Request(root, arrays, plan, settings, destination, replaced.attribute if replaced else None)


@cache
def _takes_dtype(function: Callable[..., Any]) -> bool:
    return "dtype" in inspect.signature(function).parameters


def _replaced(command: Command, nodes: Mapping[str, Any], settings: Settings) -> Node:
    def refusal(message: str) -> InputError:
        return InputError(message, "write the result with -o alone", "--in-place")

    if settings.output:
        raise refusal("it cannot be combined with -o")
    if command.replaces is None:
        raise refusal(f"`{command.name}` has no operand to replace")
    target = nodes.get(command.replaces)
    target = target[0][1] if isinstance(target, tuple) and target else target
    if not isinstance(target, Node) or target.op != "input":
        raise refusal(f"it replaces {command.replaces.upper()}, which must be given as an array")
    if not target.dtype.is_inexact:
        raise refusal(f"the operand to replace is {target.dtype.name}, and results are floating-point")
    if settings.dtype not in (None, target.dtype):
        raise refusal(f"it keeps the type of the operand, {target.dtype.name}, which --dtype would change")
    return target
