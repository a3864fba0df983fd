"""Compiles CUDA C. NVRTC is called directly, as CuPy's own compiler forces subnormals to be flushed."""

import ctypes
from collections.abc import Sequence
from functools import cache

from tilecli.errors import DeviceError
from tilecli.system.cache import cached
from tilecli_cuda import libraries

_EXACT = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


@cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    libraries.toolkit("nvrtc").nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@cache
def known_capabilities() -> list[int]:
    nvrtc, count = libraries.toolkit("nvrtc"), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    nvrtc.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
    return list(known)


def nearest_capability(capability: int) -> int | None:
    """Returns the newest capability that NVRTC knows and that such a GPU can run, or None if the GPU is too old."""
    return max((known for known in known_capabilities() if known <= capability), default=None)


def compile_source(text: str, architecture: str, options: Sequence[str] = ()) -> bytes:
    """Returns a cubin for an architecture such as "90" or "90a", or an older one's PTX if NVRTC does not know it."""
    capability = int(architecture.rstrip("a"))
    nearest = nearest_capability(capability)
    flags = [*_EXACT, f"-arch=sm_{architecture}" if nearest == capability else f"-arch=compute_{nearest}", *options]
    return cached((version(), flags, text), lambda: _build(text, flags, "CUBIN" if nearest == capability else "PTX"))


def _build(text: str, flags: Sequence[str], output: str) -> bytes:
    nvrtc, program = libraries.toolkit("nvrtc"), ctypes.c_void_p()

    def get(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, found := ctypes.create_string_buffer(size.value))
        return found.raw

    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None):
        raise MemoryError
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags))):
            raise DeviceError(f"NVRTC cannot compile a kernel: {get('ProgramLog')[:-1].decode()}")
        return get(output)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
