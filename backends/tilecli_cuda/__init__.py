"""The CUDA backend: kernels compiled by NVRTC, with CuPy's memory, streams and launches."""

import ctypes
import sys
import threading
from types import ModuleType
from typing import Any

from tilecli import host
from tilecli.backend.protocol import Device, DeviceInfo
from tilecli.errors import DeviceError

PROTOCOL_VERSION = 1
LIBRARIES = ("cupy",)
VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# All kernels go on one stream, and the driver's seven further work queues only slow its start and its exit.
COMMAND_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}

_INSTALL = 'in the tilecli checkout, run `pip install ".[cuda]"` for CUDA 12 or `pip install ".[cuda13]"` for CUDA 13'


def _start_driver(driver: ctypes.CDLL) -> None:
    """Any failure here comes again, with its message, from CuPy's first call."""
    count, context = ctypes.c_int(), ctypes.c_void_p()
    if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value == 1:
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)


def _cupy() -> ModuleType:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError("no NVIDIA driver was found", "install the driver, or use --backend cpu") from error
    if "cupy" not in sys.modules:
        # Starting the driver takes about as long as importing CuPy, so the two go side by side.
        threading.Thread(target=_start_driver, args=(driver,)).start()
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported: {error}", _INSTALL) from error
    module: ModuleType = cupy
    return module


def has_hardware() -> bool:
    from tilecli_cuda.hardware import has_nvidia_gpu

    return has_nvidia_gpu()


def devices() -> list[DeviceInfo]:
    runtime = _cupy().cuda.runtime
    try:
        found = [runtime.getDeviceProperties(number) for number in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        hint = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and that CuPy's CUDA version is no newer than the driver's"
        if host.ulimits():
            hint = "lift `ulimit -v`, as the driver reserves tens of GiB of addresses, or use --backend cpu"
        raise DeviceError(f"CUDA cannot start: {error}", hint) from error
    return [
        DeviceInfo("cuda", number, each["name"].decode(), True, each["totalGlobalMem"], _problem(each))
        for number, each in enumerate(found)
    ]


def _problem(properties: dict[str, Any]) -> str | None:
    from tilecli_cuda import compiler

    major, minor = properties["major"], properties["minor"]
    if compiler.nearest_capability(10 * major + minor) is not None:
        return None
    return (
        f"CUDA {compiler.version()[0]} cannot compile for its compute capability, {major}.{minor}; "
        "it needs a CuPy for an older CUDA, such as that of the extra `cuda`"
    )


def open_device(info: DeviceInfo) -> Device:
    from tilecli_cuda.device import CudaDevice

    return CudaDevice(info)
