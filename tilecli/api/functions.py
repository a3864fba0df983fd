"""The Python door: each operation as a function on arrays, on the host or on a device."""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from tilecli import files, host
from tilecli.api import fast_path, interop, subnormals
from tilecli.api.session import ArraySession, ToolSession
from tilecli.backend import registry
from tilecli.declaration import commands
from tilecli.declaration.command import Command
from tilecli.declaration.parameter_types import Named
from tilecli.errors import InputError
from tilecli.jobs.running import Job, run_job, run_operation
from tilecli.reports.records import Record
from tilecli.runtime.executor import Executor

# `eval` would hide Python's own.
RENAMED = {"evaluate": "eval"}
_QUANTIZING = ("quantize", "dequantize")
TOOLS = ("compare", "info", "run", *_QUANTIZING)


class Report(dict[str, Any]):
    """A tool's record, as `--json` prints it. It is false if the command would fail, so `assert` judges it."""

    def __bool__(self) -> bool:
        return not self["exit_code"]


def public_names() -> list[str]:
    public = {declared: name for name, declared in RENAMED.items()}
    return ["load", "save", *(public.get(name, name) for name in commands.OPERATIONS), *TOOLS]


def public(name: str) -> object:
    if name in ("load", "save"):
        return globals()[name]
    declared = RENAMED.get(name, name)
    if declared not in (*commands.OPERATIONS, *TOOLS) or name in RENAMED.values():
        raise AttributeError(f"module 'tilecli' has no attribute '{name}'")
    command = commands.find(declared)

    def operation(*operands: Any, **options: Any) -> Any:
        values = (*operands, *options.values())
        if (array := fast_path.result(key := fast_path.fingerprint(command, options, values), values)) is not None:
            return array
        return _call(command, operands, options, key)

    def tool(*operands: Any, **options: Any) -> Any:
        return _call_tool(command, operands, options)

    def quantizing(*operands: Any, **options: Any) -> Any:
        values = (*operands, *options.values())
        if (members := fast_path.result(key := fast_path.fingerprint(command, options, values), values)) is not None:
            return members
        arguments = command.bind(*_by_parameter(command, operands, options))
        weights = arguments["weights"]
        if isinstance(weights, str | os.PathLike) or ("output" in arguments and not isinstance(weights, Mapping)):
            return _call_tool(command, operands, options)
        return import_module("tilecli.api.quantization").on_arrays(name, arguments, key, values)

    function = subnormals.preserving(operation if command.is_operation else quantizing if name in _QUANTIZING else tool)
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "tilecli", documentation(command)
    vars(function)["__signature__"] = signature(command)
    return function


def signature(command: Command) -> Signature:
    listed = [
        Parameter(p.name, Parameter.VAR_POSITIONAL)
        if p.variadic
        else Parameter(
            p.name, Parameter.POSITIONAL_OR_KEYWORD if p.positional else Parameter.KEYWORD_ONLY, default=p.default
        )
        for p in command.parameters.values()
    ]
    return Signature(listed)


def documentation(command: Command) -> str:
    return "\n".join([command.description, "", *(f"{p.name}: {p.help}" for p in command.parameters.values())])


def load(spelling: str | os.PathLike[str]) -> Any:
    """Reads any operand that the command takes, as a NumPy array of its own type in native byte order."""
    return interop.to_numpy(os.fspath(spelling))


def save(path: str | os.PathLike[str], array: Any) -> None:
    """Writes an array, bit for bit, as the command writes a result: whole or not at all."""
    view = host.from_numpy(np.asarray(interop.to_numpy(array), order="C"))
    with files.Destination.parse(os.fspath(path)).create(view.dtype, view.shape, []) as target:
        Executor(registry.host_device()).store(view, target)


@lru_cache(256)
def _taken(command: Command, count: int) -> frozenset[str]:
    """Returns the parameters that so many positional values fill."""
    positional = [parameter for parameter in command.parameters.values() if parameter.positional]
    return frozenset(p.name for index, p in enumerate(positional) if p.variadic or index < count)


def _by_parameter(
    command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Sorts values by Python's rules. For `evaluate`, a keyword that is an array, or is no option, is an operand."""
    taken = _taken(command, len(operands))
    if command.name not in RENAMED.values():
        for name in taken.intersection(options):
            raise InputError(f"`{command.name}` takes `{name}` by position here", "give each operand once, in order")
        return list(operands), dict(options)
    free = command.parameters.keys() - taken
    declared = {
        name: value
        for name, value in options.items()
        if name in free and (name == "judge" or not interop.is_array(value))
    }
    return [*operands, *(Named(name, value) for name, value in options.items() if name not in declared)], declared


def _call(command: Command, operands: tuple[Any, ...], options: Mapping[str, Any], key: fast_path.Fingerprint) -> Any:
    job, session = Job(command.name, command.bind(*_by_parameter(command, operands, options))), ArraySession()
    try:
        outcome = run_operation(command, job, session, Record(command.name))
    finally:
        session.close()
    if outcome.display:
        import rich

        rich.print(outcome.display())
    else:
        fast_path.offer(key, command, options, (*operands, *options.values()), session)
    return outcome.records[0].details.get("judge") or session.returned()


def _assignment(name: str, value: Any) -> str:
    return f"{name}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def _call_tool(command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]) -> Report:
    from tilecli.reports.formats import as_json

    if isinstance(variables := options.get("set"), Mapping):
        options = {**options, "set": [_assignment(*each) for each in variables.items() if each[1] is not None]}
    job, session = Job(command.name, command.bind(*_by_parameter(command, operands, options))), ToolSession()
    try:
        return Report(json.loads(as_json(run_job(job, session))))
    finally:
        session.close()
