"""From an operation's arguments to its graph and plan. Only headers are read."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows, is_narrowing
from tilecli.compiler.plan import Plan, make_plan
from tilecli.compiler.precision import isolate_conditions
from tilecli.declaration import parameter_types
from tilecli.declaration.command import Command, Settings, parameters_of
from tilecli.errors import InputError
from tilecli.files import Destination, FileStorage, member_spellings, operand_path
from tilecli.views import Shape, View
from tilecli_kernels.dtypes import DType

# Opens an array operand, however it was given.
Opener = Callable[[Any], View]
# A tool's option that names a file to read. One of `parameter_types.PATH` names a file to write.
READ_PATH = parameter_types.PATH._replace(metavar="FILE")
_MOST_PLANS = 4096
_NUMBERS = (float, complex)


class Request(NamedTuple):
    root: Node
    arrays: list[View]
    plan: Plan
    # All but `output`, which is the destination.
    settings: Settings
    destination: Destination | None
    # Under --in-place, the index of the array to replace.
    replaced: int | None
    # The indices of the scalars whose very values the plan depends on.
    pinned: list[int]

    def overflows(self) -> Overflows:
        """Returns one run's rules: overflow is an error in a narrowing, and in a result that replaces an input."""
        return Overflows(self.settings.allow_overflow, lambda: is_narrowing(self.root) or self._replaces_an_input())

    def _replaces_an_input(self) -> bool:
        return self.replaced is not None or bool(self.destination and self.destination.replaces_any(self.arrays))


class _Array(NamedTuple):
    """All of an array that a plan depends on."""

    number: int
    dtype: DType
    swapped: bool
    shape: Shape


class _Scalar(NamedTuple):
    number: int
    traits: Hashable


class _Planned(NamedTuple):
    root: Node
    plan: Plan
    settings: Settings
    replaced: int | None
    pinned: list[int]


# Arguments by name, with an `_Array` or a `_Scalar` in place of each of those.
_Problem = tuple[tuple[str, Any], ...]
_plans: dict[Hashable, _Planned] = {}


def map_operands(command: Command, arguments: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments with each operand converted. An operand that comes with a name keeps it."""

    def converted(operand: Any) -> Any:
        is_named = isinstance(operand, parameter_types.Named)
        return parameter_types.Named(operand.name, convert(operand.operand)) if is_named else convert(operand)

    mapped = dict(arguments)
    for name, value in arguments.items():
        parameter = command.parameters[name]
        if parameter.kind.is_operand:
            mapped[name] = tuple(map(converted, value)) if parameter.variadic else converted(value)
    return mapped


def tool_arguments(command: Command, arguments: Mapping[str, Any], opener: Opener, folder: str) -> dict[str, Any]:
    """Each array as `Named(spelling, view)`. Among a list of operands, an archive stands for all its members.

    One of those that cannot be opened has its `InputError` in place of a view.
    """

    def opened(operand: Any) -> Any:
        if isinstance(operand, _NUMBERS):
            return operand
        return parameter_types.Named(operand if isinstance(operand, str) else "an array", opener(operand))

    def member(spelling: str) -> Any:
        try:
            return opened(spelling)
        except InputError as error:
            return parameter_types.Named(spelling, error)

    def members(operand: Any) -> Sequence[Any]:
        spellings = member_spellings(operand, folder) if isinstance(operand, str) else [operand]
        return [opened(spellings[0])] if len(spellings) == 1 else [*map(member, spellings)]

    lists = [p.name for p in command.parameters.values() if p.variadic and p.kind.is_operand and p.name in arguments]
    others = map_operands(command, {name: value for name, value in arguments.items() if name not in lists}, opened)
    return others | {name: tuple(each for operand in arguments[name] for each in members(operand)) for name in lists}


def files_named(word: str, folder: str = "") -> list[str]:
    """The paths that a word would name if it were an operand or an output."""
    return [operand_path(text, folder) for text in {word, word.partition("=")[2]} if text and "\0" not in text]


def path_options(command: Command, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Those of a tool's arguments that name a file which is no array."""
    return {
        name: path
        for name, path in arguments.items()
        if command.parameters[name].kind in (parameter_types.PATH, READ_PATH)
    }


def make_request(
    command: Command,
    arguments: Mapping[str, Any],
    opener: Opener,
    folder: str = "",
    *,
    validates: bool = True,
    watches: bool = True,
) -> Request:
    """Checks all that can be checked without reading or writing data. Paths are relative to `folder`.

    Without `watches`, the plan does not look for overflow, and so waits for no status flag.
    """
    output = arguments.get("output")
    if output and arguments.get("in_place"):
        raise _not_in_place("it cannot be combined with -o")
    arrays: list[View] = []
    scalars: list[complex] = []
    opened: dict[str | int, _Array] = {}

    def described(operand: Any) -> Any:
        if isinstance(operand, _NUMBERS):
            scalars.append(operand)
            return _Scalar(len(scalars) - 1, slots.traits(operand))
        key = operand if isinstance(operand, str) else id(operand)
        if key not in opened:
            try:
                arrays.append(view := opener(operand))
            except InputError:
                command.validate(arguments)  # it may be no operand at all, but a misspelt option
                raise
            opened[key] = _Array(len(arrays) - 1, view.dtype, view.swapped, view.shape)
        return opened[key]

    problem = [
        (name, described(value) if command.parameters[name].kind is parameter_types.SCALAR else value)
        for name, value in map_operands(command, arguments, described).items()
        if name != "output"
    ]
    root, plan, settings, replaced, pinned = _planned(command, tuple(problem), arrays, scalars, watches)
    destination = Destination.parse(output, folder) if output else None
    if replaced is not None and isinstance(arrays[replaced].memory, FileStorage):
        destination = Destination.replacing(arrays[replaced])
    if destination and validates:
        destination.validate(root.dtype, root.shape)
    return Request(root, arrays, plan.given(scalars), settings, destination, replaced, pinned)


def _planned(
    command: Command, problem: _Problem, arrays: Sequence[View], scalars: Sequence[complex], watches: bool
) -> _Planned:
    """The one cache of plans. A plan that pins scalars is kept under their values too."""

    key = command, problem, watches

    def exactly(pinned: Sequence[int]) -> Hashable:
        return key, repr([(index, scalars[index]) for index in pinned])  # the text tells -0.0 from 0.0

    found = _plans.get(key)
    if found and found.pinned:
        found = _plans.get(exactly(found.pinned))
    if not found:
        found = _plan(command, problem, arrays, scalars, watches)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = _plans[exactly(found.pinned)] = found
    return found


def _plan(
    command: Command, problem: _Problem, arrays: Sequence[View], scalars: Sequence[complex], watches: bool
) -> _Planned:
    arguments, pinned = dict(problem), set[int]()
    settings = Settings(**{p.name: arguments[p.name] for p in parameters_of(Settings) if p.name in arguments})
    inputs = [graph.array(index, view.dtype, view.shape) for index, view in enumerate(arrays)]
    numbers = [slots.Slot(index, scalars, pinned) for index in range(len(scalars))]
    nodes = map_operands(
        command, arguments, lambda o: inputs[o.number] if isinstance(o, _Array) else graph.scalar(numbers[o.number])
    )
    nodes |= {name: numbers[value.number] for name, value in nodes.items() if isinstance(value, _Scalar)}
    replaced = _replaced(command, nodes, settings) if settings.in_place else None
    dtype = replaced.dtype if replaced else settings.dtype
    root = graph.finished(command.call(nodes, **({"dtype": dtype} if _takes_dtype(command.function) else {})), dtype)
    if replaced and root.shape != replaced.shape:
        message = f"the result has shape {root.shape}, but the operand to replace has {replaced.shape}"
        raise InputError(message, "write it with -o instead", "--in-place")
    root = isolate_conditions(root, graph.works_in_f64(root))
    plan = make_plan(root, [view.port for view in arrays], saturate=settings.saturate, watches=watches)
    return _Planned(root, plan, settings, replaced.attribute if replaced else None, sorted(pinned))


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
