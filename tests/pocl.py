"""Makes PoCL build the tests' kernels several times faster. Other drivers are left alone.

PoCL spends its time optimising, and parsing the declarations of all of OpenCL's built-in functions. So it is told to do
neither, and each kernel gets declarations of the few that tilecli uses: list a new one here. To test the optimised
kernels that users get, set TILECLI_TEST_PLAIN_POCL=1.
"""

import os

from tilecli_opencl.compiler import cl  # imported as the backend imports it

_FLOATS, _INTEGERS = ("float", "double"), ("int", "uint", "long", "ulong")
_BUILT_INS = [
    "size_t get_local_id(uint)",
    "size_t get_group_id(uint)",
    "void __attribute__((convergent)) barrier(cl_mem_fence_flags)",
    "void mem_fence(cl_mem_fence_flags)",
    "uint atomic_inc(volatile __global uint*)",
    "uint atomic_add(volatile __global uint*, uint)",
    "uint atomic_max(volatile __global uint*, uint)",
    "float vload_half(size_t, const __private half*)",
    "void vstore_half_rte(float, size_t, __private half*)",
    *(f"{t} {name}({t})" for t in _FLOATS for name in ("fabs", "sqrt", "rsqrt")),
    *(f"{t} fma({t}, {t}, {t})" for t in _FLOATS),
    *(f"{t} {name}({t}, {t})" for t in _FLOATS for name in ("fmin", "fmax")),
    *(f"{t} {name}({t}, {t})" for t in (*_FLOATS, *_INTEGERS) for name in ("min", "max")),
    *(f"{t} mul_hi({t}, {t})" for t in _INTEGERS),
]
_DECLARATIONS = "".join(f"__attribute__((overloadable)) {each};\n" for each in _BUILT_INS)


class _QuickProgram(cl.Program):
    def __init__(self, context, text_or_devices, binaries=None):
        self._on_pocl = binaries is None and context.devices[0].platform.name == "Portable Computing Language"
        super().__init__(context, _DECLARATIONS + text_or_devices if self._on_pocl else text_or_devices, binaries)

    def build(self, options):
        return super().build([*options, *["-cl-opt-disable", "-D_OPENCL_H_"] * self._on_pocl])


def hasten():
    if not os.environ.get("TILECLI_TEST_PLAIN_POCL"):
        cl.Program = _QuickProgram
