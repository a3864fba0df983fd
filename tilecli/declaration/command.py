"""A command is declared once, as an annotated function. The command line, batches and the Python API all read that."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_origin

from tilecli.backend import registry
from tilecli.declaration.parameter_types import (
    DTYPE,
    FLAG,
    OPERAND,
    PATH,
    SIZE,
    TEXT,
    ParameterType,
    choice,
    repeatable,
)
from tilecli.errors import InputError, TileError, suggestion
from tilecli_kernels.dtypes import DType

Function = TypeVar("Function", bound=Callable[..., Any])

REQUIRED = inspect.Parameter.empty


class Takes(NamedTuple):
    """Annotates a parameter."""

    type: ParameterType
    help: str
    short: str | None = None


class Parameter(NamedTuple):
    name: str
    type: ParameterType
    help: str
    short: str | None
    default: Any
    positional: bool
    variadic: bool

    @property
    def spelling(self) -> str:
        """Returns its name as the command line shows it."""
        return self.name.upper() if self.positional else f"--{self.name.replace('_', '-')}"


@cache
def parameters_of(declared: Callable[..., Any]) -> tuple[Parameter, ...]:
    """Returns the parameters annotated with `Takes`. Those before a `*` are positional."""
    return tuple(
        Parameter(
            each.name,
            **each.annotation.__metadata__[0]._asdict(),
            default=() if each.kind == each.VAR_POSITIONAL else each.default,
            positional=each.kind != each.KEYWORD_ONLY,
            variadic=each.kind == each.VAR_POSITIONAL,
        )
        for each in inspect.signature(declared).parameters.values()
        if get_origin(each.annotation) is Annotated
    )


_BACKENDS = [registry.AUTO, *registry.built_in()]
BACKEND = ParameterType(
    "NAME", lambda given: registry.backend_name(str(given)), {"type": "string", "examples": _BACKENDS}
)


def _parse_got(given: Any) -> Any:
    """A NumPy scalar is a result like any other, and its type counts."""
    is_scalar = hasattr(given, "__array__") and not hasattr(given, "__len__")
    return given.__array__() if is_scalar else OPERAND.parse(given)


_GOT = OPERAND._replace(metavar="GOT", parse=_parse_got)
_ROUNDED = choice("bf16", "f16", "tf32", "e4m3", "e5m2", bfloat16="bf16", float16="f16", fp16="f16")

Backend = Annotated[str | None, Takes(BACKEND, f"{', '.join(_BACKENDS)} or a plugin; else TILECLI_BACKEND, else auto.")]
DeviceName = Annotated[str | None, Takes(TEXT._replace(metavar="N|NAME"), "Its device; else TILECLI_DEVICE.")]
Memory = Annotated[int | None, Takes(SIZE, "The most that buffers may take, on the host and on the device.")]
_GLOBS = repeatable(TEXT._replace(metavar="GLOB"))


class Saved(NamedTuple):
    """One value of an operation's `save` option: a named output, and its file. Python returns one without a file."""

    name: str
    path: str | None


@dataclass(kw_only=True)  # a frozen one takes five times as long to make
class Settings:
    """The options of every operation."""

    output: Annotated[str | None, Takes(PATH, "Where the result goes; without it, a preview.", "-o")] = None
    print: Annotated[bool, Takes(FLAG, "Print only the values, a line for each row, with the fewest digits.")] = False
    in_place: Annotated[bool, Takes(FLAG, "Replace an operand, keeping its type and shape.")] = False
    dtype: Annotated[DType | None, Takes(DTYPE, "The result's type, such as bf16, f32, e4m3, c64 or uint16.")] = None
    saturate: Annotated[bool, Takes(FLAG, "Clamp to the largest finite value instead of overflowing.")] = False
    allow_overflow: Annotated[bool, Takes(FLAG, "Give IEEE's infinity or NaN where a narrowing overflows.")] = False
    backend: Backend = None
    device: DeviceName = None
    check: Annotated[bool, Takes(FLAG, "Verify the result against an independent reference.")] = False
    judge: Annotated[Any, Takes(_GOT, "Judge another program's result instead; no tolerance is needed.")] = None
    intermediates: Annotated[str | None, Takes(_ROUNDED, "The type that the judged kernel rounds to on its way.")] = (
        None
    )
    plot: Annotated[str | None, Takes(PATH, "Save a map of the wrong elements as .png, .svg or .pdf.")] = None
    memory: Memory = None
    include: Annotated[tuple[str, ...], Takes(_GLOBS, "Of a checkpoint, take only the members that match.")] = ()
    exclude: Annotated[tuple[str, ...], Takes(_GLOBS, "Of a checkpoint, leave matching members as they are.")] = ()


@dataclass(frozen=True, eq=False)
class Command:
    """An operation's function builds a graph: its operands arrive as nodes, and a bare `dtype` parameter gets the
    result's type if the user chose one. It returns a node, or a dictionary of the result and further named outputs.

    A tool's function takes a `Session`, then its parameters with operands as
    views, and returns an `Outcome`.
    """

    name: str
    function: Callable[..., Any]
    is_operation: bool
    # The operand that --in-place replaces.
    replaces: str | None = None
    # Whether its JSON is {"jobs": [...]} rather than one record.
    many_records: bool = False
    # Raises what can be said against its arguments without opening anything. A batch asks a tool first, and an
    # operation is asked when an operand cannot be opened.
    validate: Callable[[Mapping[str, Any]], object] = lambda arguments: None
    # For a tool that writes arrays: plans them from its opened arguments, so that a batch can check later jobs.
    plan: Callable[[Mapping[str, Any]], Any] | None = None

    @property
    def description(self) -> str:
        return inspect.cleandoc(self.function.__doc__ or "")

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        common = parameters_of(Settings) if self.is_operation else ()
        return {parameter.name: parameter for parameter in (*parameters_of(self.function), *common)}

    @cached_property
    def operands(self) -> dict[str, bool]:
        """Returns the names of the parameters that take operands, each with whether it takes several."""
        return {name: each.variadic for name, each in self.parameters.items() if each.type.is_operand}

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Parses what was given, by parameter. Positional values fill the positional parameters that are not named."""
        values, bound = (*named.values(), *positional), {}
        names = tuple([None if value is None else name for name, value in named.items()])
        for parameter, place in _places(self, names, len(positional)):
            value, parse = values[place], parameter.type.parse
            if value is None and parameter.default is REQUIRED:
                raise self.missing(parameter)
            try:
                if value is not None:
                    bound[parameter.name] = tuple(map(parse, value)) if parameter.variadic else parse(value)
            except TileError as error:
                error.place = error.place or parameter.spelling
                raise
        return bound

    def missing(self, parameter: Parameter) -> InputError:
        # The usage line shows operands, but neither options nor their choices.
        choices = () if parameter.positional else parameter.type.choices
        hint = f"choose from {', '.join(choices)}" if choices else f"usage: {self.usage}"
        return InputError(f"`{self.name}` needs {parameter.spelling}", hint)

    @property
    def usage(self) -> str:
        words = [
            f"[{p.spelling}...]" if p.variadic else p.spelling if p.default is REQUIRED else f"[{p.spelling}]"
            for p in self.parameters.values()
            if p.positional
        ]
        return " ".join(["tilecli", self.name, *words, "[OPTIONS]"])

    def call(self, arguments: Mapping[str, Any], *leading: Any, **extra: Any) -> Any:
        """Calls the function on those of the arguments that are its own."""
        positional, named = list(leading), dict(extra)
        for parameter in parameters_of(self.function):
            value = arguments.get(parameter.name, parameter.default)
            if parameter.positional:
                positional += value if parameter.variadic else [value]
            else:
                named[parameter.name] = value
        return self.function(*positional, **named)


@lru_cache(1024)
def _places(command: Command, names: tuple[str | None, ...], count: int) -> list[tuple[Parameter, int | slice]]:
    """Returns where each parameter's value is, among the named values and then `count` positional ones."""
    places: dict[str, int | slice] = {name: index for index, name in enumerate(names) if name is not None}
    for name in places.keys() - command.parameters.keys():
        raise InputError(f"`{command.name}` has no option `{name}`", suggestion(name, command.parameters))
    index, end = len(names), len(names) + count
    for parameter in command.parameters.values():
        if parameter.positional and parameter.name not in places and index < end:
            places[parameter.name], index = (slice(index, end), end) if parameter.variadic else (index, index + 1)
        if parameter.default is REQUIRED and parameter.name not in places:
            raise command.missing(parameter)
    if index < end:
        raise InputError(f"`{command.name}` got {count} operands, which is too many", f"usage: {command.usage}")
    return [(command.parameters[name], place) for name, place in places.items()]


def _declaring(**fields: Any) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        vars(function)["declared"] = fields
        return function

    return declare


def operation(
    *, replaces: str | None = None, validate: Callable[[Mapping[str, Any]], object] = Command.validate
) -> Callable[[Function], Function]:
    return _declaring(is_operation=True, replaces=replaces, validate=validate)


def tool(
    *,
    many_records: bool = False,
    validate: Callable[[Mapping[str, Any]], object] = Command.validate,
    plan: Callable[[Mapping[str, Any]], Any] | None = None,
) -> Callable[[Function], Function]:
    return _declaring(is_operation=False, many_records=many_records, validate=validate, plan=plan)
