"""The OpenCL backend: the same C kernels as CUDA's, built and run through PyOpenCL."""

import importlib
import os

from tilecli.backend.protocol import Device, DeviceInfo

PROTOCOL_VERSION = 1
# Even a driver for processors keeps threads of its own, which a forked child would wait for in vain.
FORK_SAFE = False


def _import_pyopencl() -> None:
    """Imports PyOpenCL with its own caches off, as they fail where the home folder is read-only."""
    unset = "PYOPENCL_NO_CACHE" not in os.environ
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    try:
        importlib.import_module("pyopencl")
    finally:
        if unset:
            del os.environ["PYOPENCL_NO_CACHE"]


_import_pyopencl()


def devices() -> list[DeviceInfo]:
    from tilecli_opencl import discovery

    return [discovery.describe(number, found) for number, found in enumerate(discovery.all_devices())]


def open_device(info: DeviceInfo) -> Device:
    from tilecli_opencl import discovery
    from tilecli_opencl.device import OpenClDevice

    return OpenClDevice(info, discovery.all_devices()[info.number])
