"""The CPU backend: vector loops compiled by LLVM, on every core."""

from tilecli.backend.protocol import DeviceInfo
from tilecli.system import limits
from tilecli.system.jit import host_processor
from tilecli.system.threads import core_count
from tilecli_cpu.device import CpuDevice

PROTOCOL_VERSION = 1


def devices() -> list[DeviceInfo]:
    name = f"{host_processor().name}, {core_count()} threads"
    return [DeviceInfo("cpu", 0, name, is_gpu=False, memory=limits.total_memory())]


def open_device(info: DeviceInfo) -> CpuDevice:
    return CpuDevice(info)
