"""Small kernels that show what a driver really does, before any job relies on it."""

import struct

from tilecli.backend.gpu import GpuDevice
from tilecli.errors import DeviceError
from tilecli.host import HostBuffer
from tilecli_kernels import arithmetic, dtypes, ir
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source, Unit
from tilecli_kernels.kernel import Port

# What each expression must give for x = _OPERANDS, and what is wrong with a driver that gives anything else.
_OPERANDS = (2.0**-140, 2.0, 1 + 2.0**-12, -1 - 2.0**-11, 5.0, 3.0)
_EXPECTED = {
    "x[0] * x[1]": (2.0**-139, "it flushes f32 subnormals to zero"),
    "x[2] * x[2] + x[3]": (0.0, "it fuses a product with a sum unasked"),
    "fma(x[2], x[2], x[3])": (2.0**-24, "its fma rounds twice"),
    "x[4] / x[5]": (5 / 3, "its f32 division is not correctly rounded"),
}


def check_arithmetic(device: GpuDevice) -> None:
    """Raises `DeviceError` unless the driver compiles and runs a kernel, and rounds as it claims to."""
    count = len(_OPERANDS)
    body = [f"x[{count + n}] = {expression};" for n, expression in enumerate(_EXPECTED)]
    source = Unit(device.target.dialect).source("probe", 1, ["GLOBAL f32* x", "i64 unused"], body)
    nbytes = 4 * (count + len(_EXPECTED))
    numbers, buffer = HostBuffer.allocate(nbytes), device.allocate(nbytes)
    struct.pack_into(f"{count}f", numbers.window(0, nbytes), 0, *_OPERANDS)
    device.upload(numbers, buffer, 0, nbytes)
    device.launch(source, 1, [buffer], bytes(8))
    device.download(buffer, 0, nbytes, numbers)
    faults = [
        fault
        for n, (value, fault) in enumerate(_EXPECTED.values(), count)
        if numbers.window(4 * n, 4) != struct.pack("f", value)
    ]
    if faults:
        hint = "update its OpenCL driver, or see `tilecli backends` for other devices"
        raise DeviceError(f"{device.info.name} cannot be used: {'; '.join(faults)}", hint)


def instructions_source(dialect: Dialect) -> Source:
    """Returns a kernel with each of NVIDIA's instructions that the dialect has, to see if the driver takes them."""
    unit, body = Unit(dialect), ["f32 v[4];"]
    for dtype in (dtypes.F32, *dialect.word_codecs):
        body += [unit.read(Port(dtype), 4, "x", "at", "v"), f"{unit.store(dtype, 4)}(x, at + 4, v);"]
    a, b, c = operands = [ir.node("parameter", ir.F32, (), n) for n in range(3)]
    result = arithmetic.minimum(arithmetic.fma_to_odd(a, b, c), c)
    lines, (name,) = unit.statements([result], {value: f"v[{n}]" for n, value in enumerate(operands)})
    return unit.source("probe", 1, ["GLOBAL u8* x", "i64 at"], [*body, *lines, f"*(GLOBAL f32*)x = {name};"])
