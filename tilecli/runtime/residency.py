"""A result that stays on its device for later jobs, which may run on another."""

import ctypes
from dataclasses import replace
from typing import Any, NamedTuple

from tilecli.backend.protocol import Device
from tilecli.host import HostBuffer
from tilecli.runtime.executor import Executor
from tilecli.system import clock
from tilecli.views import View


class OnDevice(NamedTuple):
    """A `views.Storage` over a device's buffer, which other devices stream from as they would from a file."""

    device: Device
    buffer: Any

    def read(self, view: View, into: memoryview) -> None:
        with clock.stage("download"):
            if not view.is_packed:
                copy = Executor(self.device).to_host(replace(view, memory=self.buffer))
                into.cast("B")[:] = copy.memory.window(0, view.nbytes)
            elif into.nbytes:
                target = HostBuffer(ctypes.addressof(ctypes.c_char.from_buffer(into)), into.nbytes, into)
                self.device.download(self.buffer, view.offset * view.dtype.size, view.nbytes, target)


def portable(view: View, device: Device) -> View:
    """Returns the view in a form that any executor can read."""
    if isinstance(view.memory, HostBuffer) or not device.holds(view.memory):
        return view
    return replace(view, memory=OnDevice(device, view.memory))


def direct(view: View, device: Device) -> View:
    """Returns a portable view as its own device's buffer, if that is this device."""
    is_there = isinstance(view.memory, OnDevice) and view.memory.device is device
    return replace(view, memory=view.memory.buffer) if is_there else view


def holder(views: list[View]) -> Device | None:
    """Returns the device that holds most of these views' bytes, if one does."""
    largest = max(views, key=lambda view: view.nbytes, default=None)
    return largest.memory.device if largest and isinstance(largest.memory, OnDevice) else None
