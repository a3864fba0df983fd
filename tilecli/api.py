"""The Python door: each operation as a function on NumPy or CuPy arrays."""

import inspect
import numbers
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tilecli import commands, files, host
from tilecli.backend import registry
from tilecli.backend.protocol import Device
from tilecli.declaration import Command
from tilecli.errors import InputError
from tilecli.jobs import execute
from tilecli.kinds import Named
from tilecli.planning.fusion import whole
from tilecli.planning.steps import MapStep
from tilecli.requests import Request, make_request
from tilecli.streaming import Machine
from tilecli.views import View
from tilecli_kernels.dtypes import DType

# `eval` would hide Python's own.
RENAMED = {"evaluate": "eval"}
_MOST_REMEMBERED = 1024


class _Remembered(NamedTuple):
    """A request without its data, and which of a call's values are its arrays."""

    request: Request
    picks: list[int]


_remembered: dict[Hashable, _Remembered] = {}


def public_names() -> list[str]:
    public = {declared: name for name, declared in RENAMED.items()}
    return ["load", "save", *(public.get(name, name) for name in commands.NAMES if commands.find(name).is_operation)]


def public(name: str) -> object:
    if name in ("load", "save"):
        return globals()[name]
    declared = RENAMED.get(name, name)
    if declared not in commands.NAMES or name in RENAMED.values() or not commands.find(declared).is_operation:
        raise AttributeError(f"module 'tilecli' has no attribute '{name}'")
    command = commands.find(declared)

    def function(*operands: Any, **options: Any) -> Any:
        return _call(command, operands, options)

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
    import numpy as np

    view = host.from_numpy(np.asarray(array.get() if _on_gpu(array) else array))
    view = host.from_numpy(np.asarray(host.as_numpy(view), order="C"))
    with files.Destination.parse(os.fspath(path)).create(view.dtype, view.shape, []) as target:
        _on_host().store(view, target)


def _on_host() -> Machine:
    return Machine(registry.choose("cpu", "0").device)


def _is_array(value: object) -> bool:
    return hasattr(value, "strides") and not isinstance(value, numbers.Number)


def _on_gpu(value: object) -> bool:
    return type(value).__module__ == "cupy"


def _view(operand: Any) -> View:
    if isinstance(operand, str | os.PathLike):
        return files.open_array(os.fspath(operand))
    if _on_gpu(operand):
        return _owner(operand).adopt(operand)
    import numpy as np

    if isinstance(operand, np.ma.MaskedArray):
        raise InputError("a masked array's mask would be lost", "pass array.filled(value) instead")
    try:
        array = np.asarray(operand)
    except (TypeError, ValueError) as error:
        raise InputError(f"an operand is not an array: {error}", "pass a NumPy or CuPy array") from error
    return host.from_numpy(array)


def _owner(array: Any) -> Device:
    return registry.open_device(registry.devices("cuda")[array.device.id])


def _fingerprint(values: Sequence[Any]) -> tuple[Hashable, ...] | None:
    """All that a plan depends on; None where that takes more than a glance, as for a file."""
    seen: dict[int, int] = {}
    marks: list[Hashable] = []
    for value in values:
        if _is_array(value):
            marks.append((value.dtype, value.shape, seen.setdefault(id(value), len(marks))))
        elif value is None or isinstance(value, numbers.Number | str | type | DType) or hasattr(value, "descr"):
            marks.append((value, repr(value)))  # the text tells -0.0 from 0.0, and 1 from True
        else:
            return None
    return tuple(marks)


def _request(command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Request, list[Any]]:
    """The call's request, and the arrays that it reads, as they were given."""
    values = (*operands, *options.values())
    fingerprint = _fingerprint(values)
    key = command.name, tuple(options), fingerprint
    if known := _remembered.get(key):
        given = [values[pick] for pick in known.picks]
        return known.request._replace(arrays=[_view(array) for array in given]), given
    given = []

    def opener(operand: Any) -> View:
        given.append(operand)
        return _view(operand)

    request = make_request(command, command.bind(*_by_parameter(command, operands, options)), opener)
    positions = {id(value): index for index, value in enumerate(values) if _is_array(value)}
    if fingerprint is not None and not request.destination and positions.keys() == set(map(id, given)):
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _Remembered(request._replace(arrays=[]), [positions[id(array)] for array in given])
    return request, given


def _by_parameter(
    command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A command that takes named operands gets the keywords that are not its options as such."""
    if command.name not in RENAMED.values():
        return list(operands), dict(options)
    declared = {name for name, parameter in command.parameters.items() if not parameter.positional}
    named = [Named(name, value) for name, value in options.items() if name not in declared]
    return [*operands, *named], {name: value for name, value in options.items() if name in declared}


def _call(command: Command, operands: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    request, given = _request(command, operands, options)
    root, settings = request.root, request.settings
    resident = next(filter(_on_gpu, given), None)
    device = _device(request, resident)
    machine = Machine(device, settings.memory)
    if request.destination:
        with request.destination.create(root.dtype, root.shape, request.arrays) as result:
            execute(request, machine, result)
        return None
    if request.replaced is None:
        return _new_array(request, machine, resident)
    target, view = given[request.replaced], request.arrays[request.replaced]
    if not _is_array(target) or not getattr(target.flags, "writeable", True):
        raise InputError("the operand to replace is read-only, or no array", place="in_place")
    if _updates_safely(request, view, given):
        execute(request, machine, view)
    else:
        array = _new_array(request, machine, resident)
        array = array.get() if _on_gpu(array) and not _on_gpu(target) else array
        target[...] = array.view(target.dtype) if target.dtype.kind == "V" else array
    return target


def _new_array(request: Request, machine: Machine, resident: Any) -> Any:
    dtype, shape = request.root.dtype, request.root.shape
    if resident is None:
        import numpy as np

        array = np.empty(shape, host.numpy_dtype(dtype))
        execute(request, machine, View.dense(host.HostBuffer(array.ctypes.data, array.nbytes, array), dtype, shape))
    else:
        result = machine.device.empty(dtype, shape)
        execute(request, machine, result)
        array = machine.device.export(result)
    for view in request.arrays:
        if isinstance(view.memory, files.FileStorage):
            view.memory.verify_unchanged()
    return array


def _updates_safely(request: Request, target: View, given: Sequence[Any]) -> bool:
    """Whether one pass that cannot fail reads each element of the target only to replace that same element."""
    step, *others = request.plan.steps
    if others or not isinstance(step, MapStep) or step.fused.watched or request.settings.check:
        return False
    own = (read for read in step.reads if read.node.op == "input" and read.node.attribute == request.replaced)
    if any(read.axes != whole(request.root).axes for read in own) or not all(map(_is_array, given)):
        return False
    first, last = _extent(target)
    spans = [_extent(view) for view in request.arrays if view is not target]
    plain = target.is_packed and all(target.strides) and not target.swapped
    return plain and all(end <= first or last <= start for start, end in spans)


def _extent(view: View) -> tuple[int, int]:
    """The addresses between which its elements lie."""
    reaches = [stride * (extent - 1) * view.dtype.size for stride, extent in zip(view.strides, view.shape, strict=True)]
    start = view.memory.address + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + view.dtype.size


def _device(request: Request, resident: Any) -> Device:
    settings = request.settings
    if resident is None:
        return registry.choose(settings.backend, settings.device, request.plan.flops).device
    device = _owner(resident)
    asked = settings.backend not in (None, registry.AUTO) or settings.device is not None
    if (asked and registry.choose(settings.backend, settings.device).device is not device) or not all(
        device.holds(view.memory) or hasattr(view.memory, "read") for view in request.arrays
    ):
        raise InputError(
            "CuPy arrays are computed on the GPU that holds them", "move them all to one GPU, or to NumPy with .get()"
        )
    return device
