"""CUDA C to machine code. NVRTC is called directly, as CuPy's own compiler forces subnormals to be flushed."""

from collections.abc import Sequence

from cupy_backends.cuda.libs import nvrtc

from tilecli.backend.cache import cached
from tilecli.errors import DeviceError

_EXACT = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def compile_source(text: str, architecture: str, options: Sequence[str] = ()) -> bytes:
    """A cubin for an architecture such as "90" or "90a", or PTX for a GPU newer than NVRTC."""
    known = nvrtc.getSupportedArchs()
    native = int(architecture.rstrip("a")) in known
    flags = [*_EXACT, f"-arch=sm_{architecture}" if native else f"-arch=compute_{max(known)}", *options]

    def build() -> bytes:
        program = nvrtc.createProgram(text, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, flags)
            # CuPy takes the last byte, a zero, for a string's terminator and drops it.
            return bytes(nvrtc.getCUBIN(program) if native else nvrtc.getPTX(program)) + b"\0"
        except nvrtc.NVRTCError as error:
            raise DeviceError(f"NVRTC cannot compile a kernel: {nvrtc.getProgramLog(program) or error}") from error
        finally:
            nvrtc.destroyProgram(program)

    return cached((nvrtc.getVersion(), flags, text), build)
