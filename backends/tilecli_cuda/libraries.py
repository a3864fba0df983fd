"""Loads NVIDIA's libraries: the driver's, and the toolkit's of CuPy's own major version."""

import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from cupy_backends.cuda.api import driver as cupy_driver

from tilecli.errors import DeviceError


@cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def toolkit_major() -> int:
    """Returns the CUDA version that CuPy was built for, which the driver is known to run."""
    version: int = cupy_driver.get_build_version()
    return version // 1000


def _places(file: str) -> Iterator[str]:
    """Lists where to look: NVIDIA's wheels, a conda environment, the loader's own path, then an installed toolkit."""
    for folder in sys.path:
        yield from map(str, Path(folder, "nvidia").glob(f"*/lib/{file}"))
    yield os.path.join(sys.prefix, "lib", file)
    yield file
    for root in os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda":
        if root:
            yield os.path.join(root, "lib64", file)


@cache
def toolkit(name: str) -> ctypes.CDLL:
    """Finds a library by its full file name, as PyTorch's wheels may have put another major version beside it."""
    major = toolkit_major()
    for place in _places(f"lib{name}.so.{major}"):
        try:
            return ctypes.CDLL(place)
        except OSError:
            continue
    hint = f'run `pip install "cupy-cuda{major}x[ctk]"`, or use --backend cpu'
    raise DeviceError(f"lib{name}.so.{major}, which this CuPy needs, cannot be loaded", hint)
