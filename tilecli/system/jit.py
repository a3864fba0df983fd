"""Turns LLVM IR into functions of this process. Their code is cached on disk, so a repeated job loads no LLVM."""

import ctypes
import os
import threading
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from typing import NamedTuple

from tilecli.errors import DeviceError
from tilecli.system import elf, forks, llvm
from tilecli.system.cache import cached

# The lines of /proc/cpuinfo that tell one kind of processor from another, on x86-64 and on Arm.
_IDENTIFYING = (b"vendor_id", b"cpu family", b"model", b"stepping", b"flags", b"Features", b"CPU ")

_lock = threading.RLock()
_addresses: dict[tuple[str, str, bool], int] = {}


class HostProcessor(NamedTuple):
    """This machine's processor, in LLVM's terms."""

    triple: str
    name: str
    features: str


@cache
def _compiler_version() -> object:
    """Identifies LLVM's build and our set-up of it without loading either, by their files' sizes and times."""
    package = find_spec("llvmlite")
    if package is None or package.origin is None:
        raise DeviceError("llvmlite was not found", "reinstall llvmlite")
    folder = os.path.join(os.path.dirname(package.origin), "binding")
    paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if "llvmlite" in name]
    return folder, [(each.st_size, each.st_mtime_ns) for each in map(os.stat, [*paths, package.origin, llvm.__file__])]


def _processor_identity() -> list[bytes]:
    try:
        with open("/proc/cpuinfo", "rb") as lines:
            return [line for line in takewhile(bytes.strip, lines) if line.startswith(_IDENTIFYING)]
    except OSError:
        return []


@cache
def host_processor() -> HostProcessor:
    """Describes the processor. Machines that share a cache each get their own answer."""

    def ask_llvm() -> bytes:
        with forks.postponed, _lock:
            return "\n".join(llvm.host_processor()).encode()

    identity = _processor_identity()
    answer = cached(("processor", identity, _compiler_version()), ask_llvm) if identity else ask_llvm()
    return HostProcessor(*answer.decode().split("\n"))


def address_of_function(source: str, name: str, *, baseline: bool = False) -> int:
    """Compiles a module once. With `baseline`, it uses only what every processor of this architecture has."""
    key = source, name, baseline
    with forks.postponed, _lock:
        if key not in _addresses:
            target = host_processor()._replace(name="", features="") if baseline else host_processor()
            object_file = cached(
                (source, target, _compiler_version()), lambda: llvm.compile_object(source, target.name, target.features)
            )
            address, owner = elf.link(object_file, name) or llvm.link(object_file, name)
            # The code is never freed, not even as Python exits: an idle thread of the pool may still be spinning in it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
            _addresses[key] = address
        return _addresses[key]
