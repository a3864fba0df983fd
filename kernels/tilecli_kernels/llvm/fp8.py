"""The fp8 codecs in two parts, which meet at the bits of an f16.

Whole, a codec is a chain too long for a processor to overlap with the next, and it moves data between the halves of
registers. As separate loops over a strip on the stack, the same steps took 0.6 of the time on Zen 3.
"""

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.ir import Value
from tilecli_kernels.llvm.builder import BYTE, rounded_to_f16

TYPES = (dtypes.E4M3, dtypes.E5M2)


def widened(byte: Value, dtype: DType) -> Value:
    if dtype == dtypes.E5M2:
        return byte.to_unsigned(ir.I16) << 8
    # The exponent's top bit starts as a copy of the sign, and only a NaN carries into it.
    moved = byte.to(ir.I16) << 7
    return moved ^ ((moved + 0x0080) & 0x4000)


def decoded(half: Value, dtype: DType) -> Value:
    value = codecs.decode(half, dtypes.F16)
    return value * 256.0 if dtype == dtypes.E4M3 else value


def encoded(x: Value, dtype: DType) -> Value:
    odd = codecs.seven_bits_to_odd(x)
    return rounded_to_f16(odd * 2.0**-8 if dtype == dtypes.E4M3 else odd)


def narrowed(half: Value, dtype: DType) -> Value:
    nan, magnitude = codecs.quiet_nan(dtype), half & 0x7FFF
    if dtype == dtypes.E5M2:
        return codecs.round_off(ir.select(magnitude > 0x7C00, nan << 8, half), 8).to(BYTE)
    code = ir.at_most(codecs.round_off(magnitude, 7), nan).to(BYTE)
    return code | ir.select(code.equals(nan), 0, (half >> 8).to(BYTE) & 0x80)
