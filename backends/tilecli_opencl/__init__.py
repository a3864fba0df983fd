"""The OpenCL backend: the same C kernels as CUDA's, built and run through PyOpenCL."""

from tilecli.backend.protocol import Device, DeviceInfo
from tilecli_opencl import discovery

PROTOCOL_VERSION = 1


def devices() -> list[DeviceInfo]:
    return [discovery.describe(number, found) for number, found in enumerate(discovery.all_devices())]


def open_device(info: DeviceInfo) -> Device:
    from tilecli_opencl.device import OpenClDevice

    return OpenClDevice(info, discovery.all_devices()[info.number])
