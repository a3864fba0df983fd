"""The devices of every OpenCL platform, and whether each can keep tilecli's promises."""

import contextlib

import pyopencl as cl

from tilecli.backend.protocol import DeviceInfo
from tilecli.errors import DeviceError

_GET_A_DRIVER = (
    "install your GPU's OpenCL driver, or PoCL for the processor (`apt install pocl-opencl-icd`), or use --backend cpu"
)
_EXACT_F32 = {
    cl.device_fp_config.DENORM: "it flushes f32 subnormals to zero",
    cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT: "it has no correctly rounded f32 division and square root",
    cl.device_fp_config.INF_NAN: "it has no infinities and NaNs",
    cl.device_fp_config.ROUND_TO_NEAREST: "it does not round to nearest",
}


def all_devices() -> list[cl.Device]:
    """In the loader's order of platforms, which gives them their numbers."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError("no OpenCL driver was found", _GET_A_DRIVER) from error
    found: list[cl.Device] = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # a driver whose hardware is absent must not hide the others
            found += platform.get_devices()
    if not found:
        names = ", ".join(platform.name for platform in platforms) or "none"
        hint = f"{_GET_A_DRIVER}; where the home folder is read-only, PoCL needs POCL_CACHE_DIR"
        raise DeviceError(f"no OpenCL driver has a device (drivers: {names})", hint)
    return found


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
