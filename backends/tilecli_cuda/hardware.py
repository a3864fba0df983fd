"""Looks for an NVIDIA GPU without its driver or CuPy."""

import contextlib
import subprocess
from pathlib import Path

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def has_nvidia_gpu() -> bool:
    """The PCI bus shows a GPU that has no driver, and nvidia-smi one that a virtual machine keeps off the bus."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20).stdout:
            return True
    return any(Path("/dev").glob("nvidia[0-9]*"))
