"""The OpenCL backend: the same C kernels as CUDA's, built and run through PyOpenCL."""

import importlib
import os

from tilecli.backend.protocol import Device, DeviceInfo
from tilecli.system import limits

PROTOCOL_VERSION = 1
LIBRARIES = ("pyopencl",)
# Even a driver for processors keeps threads of its own, which a forked child would wait for in vain.
FORK_SAFE = False

# PyOpenCL's own caches fail where the home folder is read-only. It reads this switch once.
with limits.environment(PYOPENCL_NO_CACHE=os.environ.get("PYOPENCL_NO_CACHE", "1")):
    importlib.import_module("pyopencl")


def devices() -> list[DeviceInfo]:
    from tilecli_opencl import discovery

    return [discovery.describe(number, found) for number, found in enumerate(discovery.all_devices())]


def open_device(info: DeviceInfo) -> Device:
    from tilecli_opencl import discovery
    from tilecli_opencl.device import OpenClDevice

    return OpenClDevice(info, discovery.all_devices()[info.number])
