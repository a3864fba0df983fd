"""Runs steps without data, to learn their launches. A repeated call on resident arrays then only replays those."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tilecli.backend.protocol import Device
from tilecli.streaming import Machine
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.kernel import Kernel


class Launch(NamedTuple):
    kernel: Kernel
    # In place of its memory, each view has that memory's number.
    views: list[View]
    scalars: Sequence[float]

    def views_on(self, memories: Sequence[Any]) -> list[View]:
        return [
            v if v.memory is None else View(memories[v.memory], v.dtype, v.shape, v.strides, v.offset, v.swapped)
            for v in self.views
        ]


class Rehearsal(Machine):
    """The views that it is given have the first numbers, and the temporaries that it makes have the rest."""

    def __init__(self, machine: Machine, given: Sequence[View]) -> None:
        super().__init__(machine.device, machine.memory)
        self.given = [View(n, v.dtype, v.shape, v.strides, v.offset, v.swapped) for n, v in enumerate(given)]
        self.temporary_bytes: list[int] = []
        self.launches: list[Launch] = []

    def holds(self, view: View) -> bool:
        return True

    def temporary(self, dtype: DType, shape: Shape) -> View:
        view = View.dense(len(self.given) + len(self.temporary_bytes), dtype, shape)
        self.temporary_bytes.append(view.nbytes)
        return view

    def run(
        self,
        kernel: Kernel,
        inputs: Sequence[View],
        outputs: Sequence[View],
        scalars: Sequence[float] = (),
        *,
        whole_axes: int = 0,
        pieces: Callable[[list[View]], Iterable[list[View]]] = lambda views: [views],
    ) -> list[bool]:
        """No alarm is ever raised."""
        shape = outputs[-1].shape
        alarms = [self.temporary(dtypes.BOOL, ()).broadcast(shape) for _ in kernel.outputs[len(outputs) :]]
        if 0 not in shape:
            self.launches += [Launch(kernel, views, scalars) for views in pieces([*inputs, *outputs, *alarms])]
        return []

    def replay(self, device: Device, given: Sequence[View]) -> None:
        """On views laid out as those that it was given."""
        memories = [*[view.memory for view in given], *map(device.allocate, self.temporary_bytes)]
        for launch in self.launches:
            device.run(launch.kernel, launch.views_on(memories), launch.scalars)
