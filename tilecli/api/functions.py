"""The Python door: each operation as a function on NumPy or CuPy arrays."""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilecli import files, host
from tilecli.api import fast_path, interop
from tilecli.backend import registry
from tilecli.backend.protocol import Device
from tilecli.compiler import replays
from tilecli.compiler.fusion import whole
from tilecli.compiler.steps import MapStep
from tilecli.declaration import commands
from tilecli.declaration.command import Command
from tilecli.declaration.parameter_types import Named
from tilecli.errors import InputError
from tilecli.jobs.requests import Request, make_request
from tilecli.jobs.running import execute
from tilecli.runtime.executor import Executor
from tilecli.views import View

# `eval` would hide Python's own.
RENAMED = {"evaluate": "eval"}


def public_names() -> list[str]:
    public = {declared: name for name, declared in RENAMED.items()}
    return ["load", "save", *(public.get(name, name) for name in commands.OPERATIONS)]


def public(name: str) -> object:
    if name in ("load", "save"):
        return globals()[name]
    declared = RENAMED.get(name, name)
    if declared not in commands.OPERATIONS or name in RENAMED.values():
        raise AttributeError(f"module 'tilecli' has no attribute '{name}'")
    command = commands.find(declared)

    def function(*operands: Any, **options: Any) -> Any:
        array = fast_path.result(command, operands, options)
        return _call(command, operands, options) if array is None else array

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "tilecli", documentation(command)
    vars(function)["__signature__"] = signature(command)
    return function


def signature(command: Command) -> inspect.Signature:
    kinds = inspect.Parameter
    listed = [
        kinds(p.name, kinds.VAR_POSITIONAL)
        if p.variadic
        else kinds(p.name, kinds.POSITIONAL_OR_KEYWORD if p.positional else kinds.KEYWORD_ONLY, default=p.default)
        for p in command.parameters.values()
    ]
    return inspect.Signature(listed)


def documentation(command: Command) -> str:
    return "\n".join([command.description, "", *(f"{p.name}: {p.help}" for p in command.parameters.values())])


def load(spelling: str | os.PathLike[str]) -> Any:
    """Reads any operand that the command takes, as a NumPy array of its own type in native byte order."""
    view = files.open_array(os.fspath(spelling))
    array = host.as_numpy(_on_host().to_host(view))
    view.memory.verify_unchanged()
    return array


def save(path: str | os.PathLike[str], array: Any) -> None:
    """Writes a NumPy or CuPy array, bit for bit, as the command writes a result: whole or not at all."""
    view = _on_host().to_host(interop.view_of(interop.to_numpy(array) if interop.on_gpu(array) else array))
    view = host.from_numpy(np.asarray(host.as_numpy(view), order="C"))
    with files.Destination.parse(os.fspath(path)).create(view.dtype, view.shape, []) as target:
        _on_host().store(view, target)


def _on_host() -> Executor:
    return Executor(registry.host_device())


def _request(command: Command, arguments: Mapping[str, Any], given: list[Any]) -> Request:
    """Returns the call's request, and leaves in `given` the arrays that it reads, as they were given."""
    given.clear()

    def opener(operand: Any) -> View:
        given.append(operand)
        return interop.view_of(operand)

    # A new array that is only returned loses nothing by overflowing, so that call waits for no status flag.
    watches = bool(arguments.get("output") or arguments.get("in_place")) and not arguments.get("allow_overflow")
    return make_request(command, arguments, opener, watches=watches)


def _by_parameter(
    command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """By Python's rules. For `evaluate`, a keyword that is an array, or is no option, names an operand."""
    positional = [parameter for parameter in command.parameters.values() if parameter.positional]
    taken = {p.name for index, p in enumerate(positional) if p.variadic or index < len(operands)}
    if command.name not in RENAMED.values():
        for name in taken & options.keys():
            raise InputError(f"`{command.name}` takes `{name}` by position here", "give each operand once, in order")
        return list(operands), dict(options)
    free = command.parameters.keys() - taken
    declared = {name: value for name, value in options.items() if name in free and not interop.is_array(value)}
    return [*operands, *(Named(name, value) for name, value in options.items() if name not in declared)], declared


def _call(command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    arguments, given = command.bind(*_by_parameter(command, operands, options)), list[Any]()
    with files.in_turn(partial(_request, command, arguments, given)) as request:
        array, device, recording = _run(request, given, explains=arguments.get("explain", False))
    if recording and recording.tape and not arguments.get("explain"):
        fast_path.offer(command, operands, options, request, given, device, recording)
    return array


def _run(request: Request, given: Sequence[Any], *, explains: bool) -> tuple[Any, Device, replays.Recording | None]:
    """Returns the call's result, the device that computed it, and the recording of its launches if there is one."""
    root, settings = request.root, request.settings
    resident = next(filter(interop.on_gpu, given), None)
    device = _device(request, resident)
    executor = Executor(device, settings.memory)
    if explains:
        import rich

        from tilecli.compiler import explain

        rich.print(explain.display(explain.describe(request.plan, executor, request.arrays)))
    if request.destination:
        with request.destination.create(root.dtype, root.shape, request.arrays) as result:
            execute(request, executor, result)
        return None, device, None
    if request.replaced is None:
        array, recording = _new_array(request, executor, resident)
    else:
        array, view = given[request.replaced], request.arrays[request.replaced]
        if not interop.is_array(array) or not getattr(array.flags, "writeable", True):
            raise InputError("the operand to replace is read-only, or no array", place="in_place")
        if not _updates_safely(request, view, given):
            interop.assign(array, _new_array(request, executor, resident)[0])
            return array, device, None
        recording = request.plan.run(executor, request.arrays, view, None, request.overflows())
    return array, device, recording


def _new_array(request: Request, executor: Executor, resident: Any) -> tuple[Any, replays.Recording | None]:
    dtype, shape = request.root.dtype, request.root.shape
    new_array, memory_of = interop.arrays_of(None if resident is None else executor.device)
    array = new_array(shape, host.numpy_dtype(dtype))
    result = View.dense(memory_of(array), dtype, shape)
    recording = None
    if request.settings.check or not all(map(executor.holds, [*request.arrays, result])):
        execute(request, executor, result)  # by the command's route, as another might sum in another order
    else:
        recording = request.plan.run(executor, request.arrays, result, None, request.overflows())
    files.verify_unchanged(request.arrays)
    return array, recording


def _updates_safely(request: Request, target: View, given: Sequence[Any]) -> bool:
    """Whether it is one pass, which reads each element of the target only to replace that same element."""
    step, *others = request.plan.steps
    if others or not isinstance(step, MapStep) or request.settings.check:
        return False
    own = (read for read in step.reads if read.node.op == "input" and read.node.attribute == request.replaced)
    if any(read.axes != whole(request.root).axes for read in own) or not all(map(interop.is_array, given)):
        return False
    if isinstance(target.memory, host.HostBuffer) and not any(target.memory.owner is array for array in given):
        return False  # the view is of a copy
    plain = target.is_packed and all(target.strides) and not target.swapped
    return plain and not any(interop.overlap(target, view) for view in request.arrays if view is not target)


def _device(request: Request, resident: Any) -> Device:
    settings = request.settings
    if resident is None:
        return registry.choose(settings.backend, settings.device, request.plan.flops).device
    device = interop.owner(resident)
    asked = settings.backend not in (None, registry.AUTO) or settings.device is not None
    if (asked and registry.choose(settings.backend, settings.device).device is not device) or not all(
        device.holds(view.memory) or hasattr(view.memory, "read") for view in request.arrays
    ):
        raise InputError(
            "CuPy arrays are computed on the GPU that holds them", "move them all to one GPU, or to NumPy with .get()"
        )
    return device
