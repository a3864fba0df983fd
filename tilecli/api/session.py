"""How a Python call's job takes its operands from the caller's arrays, and gives its results as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilecli import host
from tilecli.api import interop
from tilecli.backend import registry
from tilecli.compiler.fusion import whole
from tilecli.compiler.program import Capture
from tilecli.compiler.steps import MapStep
from tilecli.declaration.command import Command
from tilecli.errors import InputError
from tilecli.jobs.requests import Request, make_request
from tilecli.jobs.running import Job, Session
from tilecli.reports.records import Record
from tilecli.runtime.executor import Executor
from tilecli.views import View


@dataclass
class ArraySession(Session):
    """The session of one Python call. Its results are arrays of its operands' library, on their device."""

    # The operands that the job reads, as they were given.
    given: list[Any] = field(default_factory=list)
    # For each output, its array, or None if it goes to a file; and the views that the job fills.
    _arrays: list[Any] = field(default_factory=list)
    _views: list[View] = field(default_factory=list)
    # The operand to replace, if the result is computed beside it and then copied over it.
    _assigned: Any = None
    _ran: tuple[Request, Executor] | None = None

    def open(self, operand: Any, folder: str = "") -> View:
        return interop.view_of(operand)

    def request(self, command: Command, job: Job) -> Request:
        self.given.clear()

        def opener(operand: Any) -> View:
            self.given.append(operand)
            return self.open(operand)

        # A new array that is only returned loses nothing by overflowing, so that call waits for no status flag.
        option = job.arguments.get
        writes = option("output") or option("in_place") or any(path for _, path in option("save", ()))
        watches = bool(writes) and not option("allow_overflow")
        return make_request(command, job.arguments, opener, watches=watches, returns_arrays=True)

    def executor_for(self, request: Request, record: Record) -> Executor:
        settings, resident = request.settings, next(filter(interop.on_gpu, self.given), None)
        if resident is None:
            return self.executor(record, settings.backend, settings.device, settings.memory)
        device = interop.owner(resident)
        asked = settings.backend not in (None, registry.AUTO) or settings.device is not None
        if (asked and registry.choose(settings.backend, settings.device).device is not device) or not all(
            device.holds(view.memory) or hasattr(view.memory, "read") for view in request.arrays
        ):
            hint = "move them all to one GPU, or to NumPy"
            raise InputError("device arrays are computed on the GPU that holds them", hint)
        return self.executor_on(registry.Choice(device), record, settings.memory)

    def room_for(self, request: Request, executor: Executor, index: int, file: View | None) -> View:
        self._ran, array, view = (request, executor), None, file
        if not view and index == 0 and request.replaced is not None:
            array = self.given[request.replaced]
            if not interop.is_array(array) or not getattr(array.flags, "writeable", True):
                raise InputError("the operand to replace is read-only, or no array", place="in_place")
            if _updates_safely(request, request.arrays[request.replaced], self.given):
                view = request.arrays[request.replaced]
            else:
                self._assigned = array
        if not view:
            node, (new_array, memory_of) = request.outputs[index], interop.makers(self.given)
            array = new_array(node.shape, host.numpy_dtype(node.dtype))
            view = View.dense(memory_of(array), node.dtype, node.shape)
        self._arrays.append(array)
        self._views.append(view)
        return view

    def repeatable(self) -> tuple[Request, Capture] | None:
        """Returns the call's request and capture, if replaying that is all that the same call would have to do."""
        if not self._ran or len(self._arrays) > 1 or self._arrays[0] is None or self._assigned is not None:
            return None
        request, executor = self._ran
        capture = request.program.capture(executor, request.plan.scalars, [*request.arrays, *self._views])
        return (request, capture) if capture and capture.tape and not request.settings.check else None

    def returned(self) -> Any:
        """Returns the result, or a tuple of it and the saved values that have no file."""
        result, *saved = self._arrays or [None]
        if self._assigned is not None:
            interop.assign(self._assigned, result)
            result = self._assigned
        saved = [array for array in saved if array is not None]
        return (result, *saved) if saved else result


def _updates_safely(request: Request, target: View, given: Sequence[Any]) -> bool:
    """Tells whether a job is one pass, which reads each element of the target only to replace that same element."""
    step, *others = request.plan.steps
    if others or len(request.outputs) > 1 or not isinstance(step, MapStep) or request.settings.check:
        return False
    own = (read for read in step.reads if read.node.op == "input" and read.node.attribute == request.replaced)
    if any(read.axes != whole(request.root).axes for read in own) or not all(map(interop.is_array, given)):
        return False
    if isinstance(target.memory, host.HostBuffer) and not any(target.memory.owner is array for array in given):
        return False  # the view is of a copy
    plain = target.is_packed and all(target.strides) and not target.swapped
    return plain and not any(interop.overlap(target, view) for view in request.arrays if view is not target)
