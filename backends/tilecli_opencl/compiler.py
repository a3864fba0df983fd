"""OpenCL C to kernels."""

import pyopencl as cl

from tilecli.errors import DeviceError
from tilecli_kernels.gpu.unit import Source

_OPTIONS = ["-cl-std=CL1.2", "-cl-fp32-correctly-rounded-divide-sqrt", "-w"]


def build(context: cl.Context, source: Source) -> cl.Kernel:
    """PyOpenCL keeps the binary on disk, unless the driver is known to do so itself."""
    try:
        return cl.Kernel(cl.Program(context, source.text).build(_OPTIONS), source.name)
    except cl.Error as error:
        hint = "update its OpenCL driver, or choose another device or backend"
        raise DeviceError(f"the driver of {context.devices[0].name} cannot compile a kernel: {error}", hint) from error
