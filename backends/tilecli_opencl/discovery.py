"""Lists the devices of every OpenCL platform, and tells whether each can compute exactly."""

import contextlib
import os
from functools import cache

import pyopencl as cl

from tilecli import host
from tilecli.backend.protocol import DeviceInfo
from tilecli.errors import DeviceError
from tilecli.system import limits
from tilecli.system.threads import core_count

_GET_A_DRIVER = (
    "install your GPU's OpenCL driver, or PoCL for the processor (`apt install pocl-opencl-icd`), or use --backend cpu"
)
_NVIDIA = "NVIDIA CUDA"
_EXACT_F32 = {
    cl.device_fp_config.DENORM: "it flushes f32 subnormals to zero",
    cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT: "it has no correctly rounded f32 division and square root",
    cl.device_fp_config.INF_NAN: "it has no infinities and NaNs",
    cl.device_fp_config.ROUND_TO_NEAREST: "it does not round to nearest",
}
# What PoCL takes to start, with its own copy of LLVM: data, data for each thread beside its stack, and code.
_DRIVER_BYTES, _BYTES_FOR_A_THREAD, _DRIVER_CODE_BYTES = 32 << 20, 24 << 20, 256 << 20


@cache
def _require_room_for_drivers() -> None:
    """Drivers abort the process when they run out of memory. They are loaded once, so one success is enough."""
    threads = core_count() * (_BYTES_FOR_A_THREAD + limits.stack_bytes())
    host.require_room("an OpenCL driver", _DRIVER_BYTES + threads, _DRIVER_CODE_BYTES)


def all_devices() -> list[cl.Device]:
    """Returns the devices in the loader's order of platforms, which gives them their numbers."""
    _require_room_for_drivers()
    # PoCL starts a thread for each core unless one of these, from older and newer versions, says otherwise.
    names = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")
    is_capped = core_count() < limits.visible_cores() and os.environ.keys().isdisjoint(names)
    with limits.environment(**dict.fromkeys(names if is_capped else (), str(core_count()))):
        return _list_devices()


def _list_devices() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError("no OpenCL driver was found", _GET_A_DRIVER) from error
    found: list[cl.Device] = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # a driver whose hardware is absent must not hide the others
            found += [device for device in platform.get_devices() if not _is_repeat(device, found)]
    if not found:
        names = ", ".join(platform.name for platform in platforms) or "none"
        hint = f"{_GET_A_DRIVER}; where the home folder is read-only, PoCL needs POCL_CACHE_DIR"
        raise DeviceError(f"no OpenCL driver has a device (drivers: {names})", hint)
    return found


def _is_repeat(device: cl.Device, earlier: list[cl.Device]) -> bool:
    """A driver may be registered twice. NVIDIA's lists all its GPUs in one platform, so a second repeats them."""
    is_nvidia = device.platform.name == _NVIDIA
    return any(each == device or (is_nvidia and each.platform.name == _NVIDIA) for each in earlier)


def describe(number: int, device: cl.Device) -> DeviceInfo:
    name = f"{device.name.strip()} ({device.platform.name.strip()})"
    is_gpu = bool(device.type & cl.device_type.GPU)
    return DeviceInfo("opencl", number, name, is_gpu, device.global_mem_size, "; ".join(_problems(device)) or None)


def _problems(device: cl.Device) -> list[str]:
    needs = {
        "it is not available": device.available,
        "its driver has no compiler": device.compiler_available,
        "it is big-endian": device.endian_little,
        "it has no f64 arithmetic (cl_khr_fp64)": "cl_khr_fp64" in device.extensions.split(),
        **{problem: device.single_fp_config & flag for flag, problem in _EXACT_F32.items()},
    }
    return [problem for problem, met in needs.items() if not met]
