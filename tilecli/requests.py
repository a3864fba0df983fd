"""From an operation's arguments to its graph and plan. Only headers are read."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tilecli import graph, kinds
from tilecli.declaration import Command, Settings, parameters_of
from tilecli.errors import InputError
from tilecli.files import Destination, FileStorage, member_spellings, operand_path
from tilecli.graph import Node
from tilecli.planning.plan import Plan, make_plan
from tilecli.views import Shape, View
from tilecli_kernels.kernel import Port

# Opens an array operand, however it was given.
Opener = Callable[[Any], View]
# A tool's option that names a file to read. One of `kinds.PATH` names a file to write.
READ_PATH = kinds.PATH._replace(metavar="FILE")
_MOST_PLANS = 4096


class Request(NamedTuple):
    root: Node
    arrays: list[View]
    plan: Plan
    settings: Settings
    destination: Destination | None
    # Under --in-place, the index of the array to replace.
    replaced: int | None


def map_operands(command: Command, arguments: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments with each operand converted. An operand that comes with a name keeps it."""

    def converted(operand: Any) -> Any:
        is_named = isinstance(operand, kinds.Named)
        return kinds.Named(operand.name, convert(operand.operand)) if is_named else convert(operand)

    mapped = dict(arguments)
    for name, value in arguments.items():
        parameter = command.parameters[name]
        if parameter.kind.is_operand:
            mapped[name] = tuple(map(converted, value)) if parameter.variadic else converted(value)
    return mapped


def tool_arguments(command: Command, arguments: Mapping[str, Any], opener: Opener, folder: str) -> dict[str, Any]:
    """Each array as `Named(spelling, view)`. Among a list of operands, an archive stands for all its members."""

    def opened(operand: Any) -> Any:
        if isinstance(operand, float | complex):
            return operand
        return kinds.Named(operand if isinstance(operand, str) else "an array", opener(operand))

    def members(operand: Any) -> Sequence[Any]:
        return member_spellings(operand, folder) if isinstance(operand, str) else [operand]

    lists = (p.name for p in command.parameters.values() if p.variadic and p.kind.is_operand and p.name in arguments)
    listed = {name: [member for operand in arguments[name] for member in members(operand)] for name in lists}
    return map_operands(command, {**arguments, **listed}, opened)


def files_named(word: str, folder: str = "") -> list[str]:
    """The paths that a word would name if it were an operand or an output."""
    return [operand_path(text, folder) for text in {word, word.partition("=")[2]} if text and "\0" not in text]


def path_options(command: Command, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Those of a tool's arguments that name a file which is no array."""
    return {name: path for name, path in arguments.items() if command.parameters[name].kind in (kinds.PATH, READ_PATH)}


def make_request(command: Command, arguments: Mapping[str, Any], opener: Opener, folder: str = "") -> Request:
    """Checks all that can be checked without reading or writing data. Paths are relative to `folder`."""
    settings = Settings(**{p.name: arguments[p.name] for p in parameters_of(Settings) if p.name in arguments})
    arrays: list[View] = []
    opened: dict[str | int, _Array] = {}

    def described(operand: Any) -> Any:
        if isinstance(operand, float | complex):
            return operand
        key = operand if isinstance(operand, str) else id(operand)
        if key not in opened:
            arrays.append(opener(operand))
            opened[key] = _Array(len(arrays) - 1, arrays[-1].port, arrays[-1].shape)
        return opened[key]

    if settings.in_place and settings.output:
        raise _not_in_place("it cannot be combined with -o")
    given = map_operands(command, {name: value for name, value in arguments.items() if name != "output"}, described)
    root, plan, replaced = _planned(_Problem(repr((command.name, given)), command, given, settings, [*opened.values()]))
    destination = Destination.parse(settings.output, folder) if settings.output else None
    if replaced is not None and isinstance(arrays[replaced].memory, FileStorage):
        destination = Destination.replacing(arrays[replaced])
    if destination:
        destination.validate(root.dtype, root.shape)
    return Request(root, arrays, plan, settings, destination, replaced)


@dataclass(frozen=True, slots=True)
class _Array:
    """All of an operand that a plan depends on."""

    index: int
    port: Port
    shape: Shape

    def __repr__(self) -> str:
        return f"<{self.index} {self.port.dtype.name} {self.port.swapped} {self.port.role} {self.shape}>"


@dataclass(unsafe_hash=True, slots=True)
class _Problem:
    """Two are equal if they read the same, which unlike `==` tells -0.0 from 0.0."""

    text: str
    command: Command = field(compare=False)
    arguments: dict[str, Any] = field(compare=False)
    settings: Settings = field(compare=False)
    arrays: list[_Array] = field(compare=False)


@lru_cache(_MOST_PLANS)
def _planned(problem: _Problem) -> tuple[Node, Plan, int | None]:
    """A batch asks twice for each job, to check it and to run it, and its jobs are often alike."""
    command, settings = problem.command, problem.settings
    inputs = [graph.array(array.index, array.port.dtype, array.shape) for array in problem.arrays]
    nodes = map_operands(
        command, problem.arguments, lambda o: inputs[o.index] if type(o) is _Array else graph.scalar(o)
    )
    replaced = _replaced(command, nodes, settings) if settings.in_place else None
    dtype = replaced.dtype if replaced else settings.dtype
    root = graph.finished(command.call(nodes, **({"dtype": dtype} if _takes_dtype(command.function) else {})), dtype)
    if replaced and root.shape != replaced.shape:
        message = f"the result has shape {root.shape}, but the operand to replace has {replaced.shape}"
        raise InputError(message, "write it with -o instead", "--in-place")
    plan = make_plan(root, [array.port for array in problem.arrays], saturate=settings.saturate)
    return root, plan, replaced.attribute if replaced else None


def _not_in_place(message: str) -> InputError:
    return InputError(message, "write the result with -o alone", "--in-place")


@cache
def _takes_dtype(function: Callable[..., Any]) -> bool:
    return "dtype" in inspect.signature(function).parameters


def _replaced(command: Command, nodes: Mapping[str, Any], settings: Settings) -> Node:
    if command.replaces is None:
        raise _not_in_place(f"`{command.name}` has no operand to replace")
    target = nodes.get(command.replaces)
    target = target[0][1] if isinstance(target, tuple) and target else target
    if not isinstance(target, Node) or target.op != "input":
        raise _not_in_place(f"it replaces {command.replaces.upper()}, which must be given as an array")
    if not target.dtype.is_inexact:
        raise _not_in_place(f"the operand to replace is {target.dtype.name}, and results are floating-point")
    if settings.dtype not in (None, target.dtype):
        raise _not_in_place(f"it keeps the type of the operand, {target.dtype.name}, which --dtype would change")
    return target
