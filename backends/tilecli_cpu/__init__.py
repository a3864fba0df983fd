"""The CPU backend: vector loops compiled by LLVM, on every core."""

import os

import llvmlite.binding as llvm

from tilecli.backend.protocol import DeviceInfo
from tilecli.system.threads import core_count
from tilecli_cpu.device import CpuDevice

PROTOCOL_VERSION = 1


def devices() -> list[DeviceInfo]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return [DeviceInfo("cpu", 0, f"{llvm.get_host_cpu_name()}, {core_count()} threads", False, memory)]


def open_device(info: DeviceInfo) -> CpuDevice:
    return CpuDevice(info)
