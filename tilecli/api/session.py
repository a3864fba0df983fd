"""How a Python call's job takes its operands from the caller's arrays, and gives its results as arrays."""

from dataclasses import dataclass, field
from typing import Any

from tilecli.api import interop
from tilecli.api.interop import NUMPY, Library
from tilecli.backend import registry
from tilecli.compiler.fusion import whole
from tilecli.compiler.program import Capture
from tilecli.compiler.steps import MapStep
from tilecli.declaration.command import Command
from tilecli.errors import InputError
from tilecli.jobs.requests import Request, make_request
from tilecli.jobs.running import Job, Session
from tilecli.reports.records import Record
from tilecli.runtime import residency
from tilecli.runtime.executor import Executor
from tilecli.views import View


def _may_overlap_itself(view: View) -> bool:
    """No two elements share a place if each stride steps over all that the smaller ones reach."""
    reach = 0
    for step, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)) if view.size else ():
        if extent > 1 and step <= reach:
            return True
        reach += step * (extent - 1)
    return False


@dataclass
class ArraySession(Session):
    """The session of one Python call. Its results are arrays of its operands' library, on their device."""

    # The operands that the job reads, as they were given, and the library of each.
    given: list[Any] = field(default_factory=list)
    libraries: list[Library] = field(default_factory=list)
    # The library of new arrays: that of the operands on a GPU, or else the first that is not NumPy.
    home: Library = NUMPY
    # For each output, its library and its array, which is None if it goes to a file; and the views that the job fills.
    _arrays: list[tuple[Library, Any]] = field(default_factory=list)
    _views: list[View] = field(default_factory=list)
    # Whether the result is computed beside the operand to replace, and then copied over it.
    _assigns: bool = False
    _entered: Any = None
    _ran: tuple[Request, Executor] | None = None

    def open(self, operand: Any, folder: str = "") -> View:
        library = interop.library_of(operand)
        if library.device and not self.home.device:
            self.home, self._entered = library, library.arrays.enter()
        elif library.device and library.device is not self.home.device:
            raise InputError("the operands are on different GPUs", "move them all to one")
        elif library.device and type(library.arrays) is not type(self.home.arrays):
            hint = "convert them to one with its from_dlpack, which makes no copy"
            raise InputError("the operands on the GPU are of different libraries, each with its own stream", hint)
        elif self.home is NUMPY:
            self.home = library
        self.given.append(operand)
        self.libraries.append(library)
        return library.arrays.view_of(operand)

    def close(self) -> None:
        if self._entered is not None:
            self.home.arrays.leave(self._entered)

    def request(self, command: Command, job: Job) -> Request:
        self.given.clear()
        self.libraries.clear()
        # A new array that is only returned loses nothing by overflowing, so that call waits for no status flag.
        option = job.arguments.get
        writes = option("output") or option("in_place") or any(path for _, path in option("save", ()))
        watches = bool(writes) and not option("allow_overflow")
        return make_request(command, job.arguments, self.open, watches=watches, returns_arrays=True)

    def executor_for(self, request: Request, record: Record) -> Executor:
        settings = request.settings
        return self.executor_beside(record, settings.backend, settings.device, settings.memory)

    def executor_beside(self, record: Record, backend: str | None, number: str | None, memory: int | None) -> Executor:
        """Returns an executor on the GPU that holds the operands, or else on the device that was asked for."""
        if (device := self.home.device) is None:
            return self.executor(record, backend, number, memory)
        asked = backend not in (None, registry.AUTO) or number is not None
        if asked and registry.choose(backend, number).device is not device:
            hint = "leave out backend= and device=, or move the arrays to the CPU"
            raise InputError("device arrays are computed on the GPU that holds them", hint)
        return self.executor_on(registry.Choice(device), record, memory)

    def room_for(self, request: Request, executor: Executor, index: int, file: View | None) -> View:
        self._ran, library, array, view = (request, executor), self.home, None, file
        if not view and index == 0 and request.replaced is not None:
            library, array = self.libraries[request.replaced], self.given[request.replaced]
            target = request.arrays[request.replaced]
            if not library.arrays.is_writable(array) or _may_overlap_itself(target):
                message = "the operand to replace is read-only, broadcast, self-overlapping, or no array"
                raise InputError(message, "leave out in_place=True, and take the result", "in_place")
            self._assigns = not self._updates_safely(request, target)
            view = None if self._assigns else target
        if not view:
            node = request.outputs[index]
            array = library.arrays.maker(node.dtype, node.shape)()
            view = View.dense(library.arrays.memory_of(array), node.dtype, node.shape)
        self._arrays.append((library, array))
        self._views.append(view)
        return view

    @property
    def shares_operands(self) -> bool:
        """Tells whether every operand is an array that the job reads where it lies."""
        return all([each.arrays.is_shared(array) for each, array in zip(self.libraries, self.given, strict=True)])  # noqa: C419

    def _updates_safely(self, request: Request, target: View) -> bool:
        """Tells whether a job is one pass, which reads each element of the target only to replace that same element."""
        step, *others = request.plan.steps
        if others or len(request.outputs) > 1 or not isinstance(step, MapStep) or request.settings.check:
            return False
        own = (read for read in step.reads if read.node.op == "input" and read.node.attribute == request.replaced)
        if any(read.axes != whole(request.root).axes for read in own) or not self.shares_operands:
            return False
        plain = target.is_packed and not target.swapped
        return plain and not any(interop.overlap(target, view) for view in request.arrays if view is not target)

    def repeatable(self) -> tuple[Request, Capture] | None:
        """Returns the call's request and capture, if replaying that is all that the same call would have to do."""
        if not self._ran or len(self._arrays) > 1 or self._arrays[0][1] is None or self._assigns:
            return None
        request, executor = self._ran
        if request.settings.check or request.settings.print or not self.shares_operands:
            return None
        capture = request.program.capture(executor, request.plan.scalars, [*request.arrays, *self._views])
        return (request, capture) if capture and capture.tape else None

    def returned(self) -> Any:
        """Returns the result, or a tuple of it and the saved values that have no file. It comes after `close`."""
        if not self._ran:
            return None
        (library, result), *others = self._arrays
        replaced = None if result is None else self._ran[0].replaced
        if replaced is not None:
            if self._assigns:
                library.arrays.assign(self.given[replaced], result)
            library.arrays.modified(result := self.given[replaced])
        elif result is not None:
            result = library.arrays.finished(result)
        saved = [each.arrays.finished(array) for each, array in others if array is not None]
        return (result, *saved) if saved else result


@dataclass
class ToolSession(ArraySession):
    """The session of a tool that Python calls. A tool reads a GPU's arrays as it would a file."""

    raises: bool = True

    def open(self, operand: Any, folder: str = "") -> View:
        view = super().open(operand)
        if device := self.libraries[-1].device:
            device.wait()  # other threads read it, on streams of their own
            return residency.portable(view, device)
        return view
