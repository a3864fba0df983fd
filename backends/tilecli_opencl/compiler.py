"""Compiles OpenCL C into kernels."""

import contextlib
import warnings
from functools import cache

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from tilecli import host
from tilecli.errors import DeviceError
from tilecli.system.cache import cached
from tilecli_kernels.gpu.unit import Source

_OPTIONS = ["-cl-fp32-correctly-rounded-divide-sqrt", "-w"]
# A driver's compiler aborts the process when it runs out of memory. PoCL's first build loads its built-in library.
_BYTES_TO_COMPILE, _BYTES_AT_FIRST = 48 << 20, 192 << 20

# NVIDIA's driver leaves a log after every build.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)


@cache
def _require_room_at_first() -> None:
    host.require_room("the OpenCL compiler", _BYTES_AT_FIRST)


def build(context: cl.Context, source: Source) -> cl.Kernel:
    _require_room_at_first()
    host.require_room("the OpenCL compiler", _BYTES_TO_COMPILE)
    try:
        return cl.Kernel(_program(context, source.text), source.name)
    except cl.Error as error:
        lines = str(error).splitlines()
        cause = next((line for line in lines if "error:" in line), lines[0])
        hint = "update its OpenCL driver, or see `tilecli backends` for other devices"
        raise DeviceError(f"the driver of {context.devices[0].name} cannot compile: {cause}", hint) from error


def _program(context: cl.Context, text: str) -> cl.Program:
    """Builds a program, and caches its binary on disk unless the driver is known to do that itself."""
    (device,) = context.devices

    @cache
    def from_source() -> cl.Program:
        program = cl.Program(context, text)
        program.build(_OPTIONS)
        return program

    if not has_src_build_cache(device):
        key = device.platform.version, device.name, device.driver_version, _OPTIONS, text
        binary = cached(key, lambda: bytes(from_source().binaries[0]))
        with contextlib.suppress(cl.Error):  # a driver may refuse its own binary
            program = cl.Program(context, [device], [binary])
            program.build(_OPTIONS)
            return program
    return from_source()
