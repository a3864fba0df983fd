"""From an operation's arguments to its program. Only headers are read."""

import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.compiler.overflow import Overflows, is_narrowing
from tilecli.compiler.plan import Plan, make_plan, separated
from tilecli.compiler.precision import assign_precisions
from tilecli.compiler.program import Program, programs
from tilecli.declaration import parameter_types
from tilecli.declaration.command import Command, Saved, Settings, parameters_of
from tilecli.errors import InputError
from tilecli.files import CheckpointError, Destination, FileStorage, Output, operand_path, validate_outputs
from tilecli.files.atomic import inherited_descriptor
from tilecli.files.spelling import split_output
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes, ir
from tilecli_kernels.dtypes import DType

# Opens an array operand, however it was given.
Opener = Callable[[Any], View]
# A tool's option that names a file to read. One of `parameter_types.PATH` names a file to write.
READ_PATH = parameter_types.PATH._replace(metavar="FILE")
_JUDGING = frozenset({"judge", "intermediates", "plot"})
# These options do not change what is compiled, so they are no part of a program's signature.
_NOT_COMPILED = _JUDGING | frozenset(
    {"output", "print", "backend", "device", "check", "memory", "explain", "include", "exclude"}
)
_SETTINGS = frozenset(parameter.name for parameter in parameters_of(Settings))
_PLAIN = Settings()
_NUMBERS = (float, complex)


class Request(NamedTuple):
    """A program with one job's arrays, scalars, settings and destinations."""

    # The result, which is the program's first output.
    root: Node
    arrays: list[View]
    program: Program
    # The program's plan, with this job's scalars.
    plan: Plan
    settings: Settings
    # The file of each output that has one.
    destinations: list[Destination | None]

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self.program.outputs

    @property
    def destination(self) -> Destination | None:
        return self.destinations[0]

    @property
    def replaced(self) -> int | None:
        return self.program.replaced

    @property
    def files(self) -> list[Output]:
        """Returns the outputs that go to files."""
        if not any(self.destinations):
            return []
        pairs = zip(self.destinations, self.outputs, strict=True)
        return [Output(destination, node.dtype, node.shape) for destination, node in pairs if destination]

    def run(
        self,
        executor: Executor,
        results: Sequence[View],
        intermediates: dict[Node, View] | None = None,
        overflows: Overflows | None = None,
    ) -> None:
        """Fills a view for each output, replaying the program's captured launches where it can."""

        def work(arrays: Sequence[View], results: Sequence[View]) -> None:
            scalars, views = self.plan.scalars, [*arrays, *results]
            steps = partial(self.plan.run, executor, arrays, results[0], intermediates, overflows, results[1:])
            if intermediates is None and (capture := self.program.capture(executor, scalars, views)):
                capture.run([scalars, *[view.memory for view in views]], steps)
            else:
                steps()

        executor.stage(self.arrays, results, work)

    def overflows(self) -> Overflows:
        """Returns one run's rules: overflow is an error in a narrowing, and in a job that replaces an input."""

        def is_strict(node: Node) -> bool:
            output = next((root for root in self.outputs if node in (root, *root.args)), self.root)
            replaces = any(each and each.replaces_any(self.arrays) for each in self.destinations)
            return is_narrowing(output) or self.replaced is not None or replaces

        return Overflows(self.settings.allow_overflow, is_strict)


class StrictRequest(Request):
    """A request whose result goes to replace an input, so that every overflow in it is an error unless allowed."""

    def overflows(self) -> Overflows:
        return Overflows(self.settings.allow_overflow, lambda node: True)


class _Array(NamedTuple):
    """All of an array that a program depends on."""

    number: int
    dtype: DType
    swapped: bool
    shape: Shape


class _Scalar(NamedTuple):
    number: int
    traits: Hashable


# Arguments by name, with an `_Array` or a `_Scalar` in place of each of those.
_Problem = tuple[tuple[str, Any], ...]


def map_operands(command: Command, arguments: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns the arguments with each operand converted. An operand that comes with a name keeps it."""
    named, mapped = parameter_types.Named, dict(arguments)
    for name, value in arguments.items():
        if (is_variadic := command.operands.get(name)) is not None:
            converted = []
            for each in value if is_variadic else (value,):
                converted.append(named(each.name, convert(each.operand)) if type(each) is named else convert(each))
            mapped[name] = tuple(converted) if is_variadic else converted[0]
    return mapped


def tool_arguments(command: Command, arguments: Mapping[str, Any], opener: Opener) -> dict[str, Any]:
    """Opens each array as `Named(spelling, view)`. A checkpoint has its `CheckpointError` in place of a view."""

    def opened(operand: Any) -> Any:
        if isinstance(operand, _NUMBERS):
            return operand
        name = os.fspath(operand) if isinstance(operand, str | os.PathLike) else "an array"
        try:
            return parameter_types.Named(name, opener(operand))
        except CheckpointError as error:
            return parameter_types.Named(name, error)

    return map_operands(command, arguments, opened)


def files_named(word: str, folder: str = "") -> list[str]:
    """Returns the paths that a word would name if it were an operand or an output."""
    return [operand_path(text, folder) for text in {word, word.partition("=")[2]} if text and "\0" not in text]


def output_spellings(arguments: Mapping[str, Any]) -> list[str]:
    """Returns the files that a job's options say to write, as they are spelt."""
    return [text for text in (arguments.get("output"), *(path for _, path in arguments.get("save", ()))) if text]


def path_options(command: Command, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Returns those of a tool's arguments that name a file which is no array."""
    return {
        name: path
        for name, path in arguments.items()
        if command.parameters[name].type in (parameter_types.PATH, READ_PATH)
    }


def make_request(
    command: Command,
    arguments: Mapping[str, Any],
    opener: Opener,
    folder: str = "",
    *,
    validates: bool = True,
    watches: bool = True,
    returns_arrays: bool = False,
) -> Request:
    """Checks all that can be checked without reading or writing data. Paths are relative to `folder`.

    Without `watches`, the plan does not look for overflow, and so waits for no status flag. With
    `returns_arrays`, a saved value needs no file.
    """
    output = arguments.get("output")
    if output and arguments.get("in_place"):
        raise _not_in_place("it cannot be combined with -o")
    if not _JUDGING.isdisjoint(arguments):
        _check_judging(arguments, folder)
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

    saved: Sequence[Saved] = arguments.get("save", ())
    for name, path in saved:
        if path is None and not returns_arrays:
            raise InputError(f"`{name}` has no file to go to", f"write it like {name}={name}.npy", "--save")
    if arguments.get("print") and 1 in map(inherited_descriptor, output_spellings(arguments)):
        raise InputError("a file goes to standard output already", "name another file, or leave --print out", "--print")
    compiled = {name: value for name, value in arguments.items() if name not in _NOT_COMPILED}
    compiled |= {"save": tuple([each._replace(path=None) for each in saved])} if saved else {}
    problem = tuple(
        [
            (name, described(value) if command.parameters[name].type is parameter_types.SCALAR else value)
            for name, value in map_operands(command, compiled, described).items()
        ]
    )
    settings = _PLAIN
    if not _SETTINGS.isdisjoint(arguments):
        settings = Settings(**{name: value for name, value in arguments.items() if name in _SETTINGS})
    if settings.plot:
        settings = replace(settings, plot=os.path.join(folder, settings.plot))
    compiling = partial(_compile, command, problem, arrays, scalars, settings, watches)
    program = programs.get((command, problem, watches), scalars, compiling)
    destination = Destination.parse(output, folder) if output else None
    if program.replaced is not None and isinstance(arrays[program.replaced].memory, FileStorage):
        destination = Destination.replacing(arrays[program.replaced])
    destinations = [destination]
    for name in program.names[1:]:
        destinations.append(_saved_to(name, dict(saved).get(name), folder))
    request = Request(program.outputs[0], arrays, program, program.plan.given(scalars), settings, destinations)
    if validates and any(destinations):
        validate_outputs(request.files)
    return request


def _check_judging(arguments: Mapping[str, Any], folder: str) -> None:
    """Refuses --judge, --intermediates and --plot where they would be ignored, or would have another option ignored."""
    if "judge" in arguments:
        if isinstance(arguments["judge"], _NUMBERS):
            raise InputError("GOT is a number, and must be an array", "name a file; `./1` is one called 1", "--judge")
        for name, spelling in {"output": "-o", "in_place": "--in-place", "save": "--save", "print": "--print"}.items():
            if arguments.get(name):
                raise InputError(f"it writes no result, so it cannot go with {spelling}", "leave one out", "--judge")
    elif "intermediates" in arguments:
        raise InputError("it describes the kernel that --judge is given", "add --judge GOT", "--intermediates")
    elif not arguments.get("check"):
        raise InputError("it draws what --judge or --check finds", "add one of them", "--plot")
    if "plot" in arguments:
        from tilecli.reports import pictures

        pictures.check_path(os.path.join(folder, arguments["plot"]))


def _saved_to(name: str, spelling: str | None, folder: str) -> Destination | None:
    """In an archive, a saved value is the member of its own name unless the spelling gives another."""
    if spelling is None:
        return None
    destination = Destination.parse(spelling, folder)
    return destination if split_output(spelling, folder)[1] else destination._replace(member=name)


def _compile(
    command: Command,
    problem: _Problem,
    arrays: Sequence[View],
    scalars: Sequence[complex],
    settings: Settings,
    watches: bool,
) -> Program:
    arguments, pinned = dict(problem), set[int]()
    inputs = [graph.array(index, view.dtype, view.shape) for index, view in enumerate(arrays)]
    numbers = [slots.Slot(index, scalars, pinned) for index in range(len(scalars))]
    nodes = map_operands(
        command, arguments, lambda o: inputs[o.number] if isinstance(o, _Array) else graph.scalar(numbers[o.number])
    )
    nodes |= {name: numbers[value.number] for name, value in nodes.items() if isinstance(value, _Scalar)}
    replaced = _replaced(command, nodes, settings) if settings.in_place else None
    dtype = replaced.dtype if replaced else settings.dtype
    built = command.call(nodes, **({"dtype": dtype} if _takes_dtype(command.function) else {}))
    (_, result), *named = built.items() if isinstance(built, dict) else [("", built)]
    if replaced and named and replaced not in ir.in_order([result]):
        raise _not_in_place("it replaces the first operand, which the result does not use")
    root, *saved = separated(assign_precisions([graph.finished(result, dtype), *(graph.finished(x) for _, x in named)]))
    if replaced and root.shape != replaced.shape:
        message = f"the result has shape {root.shape}, but the operand to replace has {replaced.shape}"
        raise InputError(message, "write it with -o instead", "--in-place")
    # An integer has no infinity or NaN by which an overflow would show.
    casts = (node for node in ir.in_order([root, *saved]) if node.op == "cast")
    watches = watches or (not settings.allow_overflow and any(node.dtype.is_integer for node in casts))
    plan = make_plan(root, [view.port for view in arrays], saved, saturate=settings.saturate, watches=watches)
    names = ("", *(name for name, _ in named))
    return Program((root, *saved), names, plan, tuple(sorted(pinned)), replaced.attribute if replaced else None)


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
    if target.dtype == dtypes.BOOL:
        raise _not_in_place(f"the operand to replace is {target.dtype.name}, and results are numbers")
    if settings.dtype not in (None, target.dtype):
        raise _not_in_place(f"it keeps the type of the operand, {target.dtype.name}, which --dtype would change")
    return target
