"""The element types, and which of them holds which."""

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple


class DType(NamedTuple):
    name: str
    numpy_name: str
    kind: Literal["float", "complex", "int", "uint", "bool"]
    size: int
    # An integer type has the figures that a float needs to hold it.
    exponent_bits: int
    fraction_bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def is_narrow(self) -> bool:
        return self.kind == "float" and self.size < 4

    @property
    def is_wide(self) -> bool:
        """Whether f32 cannot hold its parts."""
        return self.fraction_bits > 23

    @property
    def parts(self) -> int:
        return 2 if self.is_complex else 1

    @property
    def part_bits(self) -> int:
        return 8 * self.size // self.parts

    @property
    def real(self) -> "DType":
        return (F64 if self.is_wide else F32) if self.is_complex else self

    @property
    def complex(self) -> "DType":
        return C128 if self.is_wide else C64

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def has_infinity(self) -> bool:
        return self.is_inexact and self != E4M3

    @property
    def largest(self) -> float:
        if self.has_infinity:
            return (2 - 2.0**-self.fraction_bits) * 2.0**self.bias
        return (2 - 2.0 ** (1 - self.fraction_bits)) * 2.0 ** (self.bias + 1)

    @property
    def eps(self) -> float:
        return 2.0**-self.fraction_bits


E4M3 = DType("e4m3", "float8_e4m3fn", "float", 1, 4, 3)
E5M2 = DType("e5m2", "float8_e5m2", "float", 1, 5, 2)
F16 = DType("f16", "float16", "float", 2, 5, 10)
BF16 = DType("bf16", "bfloat16", "float", 2, 8, 7)
F32 = DType("f32", "float32", "float", 4, 8, 23)
F64 = DType("f64", "float64", "float", 8, 11, 52)
C64 = DType("c64", "complex64", "complex", 8, 8, 23)
C128 = DType("c128", "complex128", "complex", 16, 11, 52)
BOOL = DType("bool", "bool", "bool", 1, 0, 0)
I8 = DType("int8", "int8", "int", 1, 4, 7)
U8 = DType("uint8", "uint8", "uint", 1, 4, 7)
I16 = DType("int16", "int16", "int", 2, 5, 15)
U16 = DType("uint16", "uint16", "uint", 2, 5, 15)
I32 = DType("int32", "int32", "int", 4, 6, 31)
U32 = DType("uint32", "uint32", "uint", 4, 6, 31)
I64 = DType("int64", "int64", "int", 8, 7, 52)
U64 = DType("uint64", "uint64", "uint", 8, 7, 52)

REALS = (E4M3, E5M2, F16, BF16, F32, F64)
FLOATS = (*REALS, C64, C128)
ALL = (*FLOATS, BOOL, I8, U8, I16, U16, I32, U32, I64, U64)

BY_NAME = {
    **{dtype.name: dtype for dtype in ALL},
    **{dtype.numpy_name: dtype for dtype in ALL},
    "fp16": F16,
    "fp32": F32,
    "fp64": F64,
    "half": F16,
    "single": F32,
    "double": F64,
    "e4m3fn": E4M3,
    "fp8_e4m3": E4M3,
    "fp8_e5m2": E5M2,
}


def promote(dtypes: Iterable[DType]) -> DType:
    """The smallest floating-point type that holds all of these exactly; f64 if none of them is one."""
    return _promote(frozenset(dtypes))


@cache
def _promote(given: frozenset[DType]) -> DType:
    if not any(dtype.is_inexact for dtype in given):
        return F64
    exponent_bits = max(dtype.exponent_bits for dtype in given)
    fraction_bits = max(dtype.fraction_bits for dtype in given)
    real = next(t for t in REALS if t.exponent_bits >= exponent_bits and t.fraction_bits >= fraction_bits)
    return real.complex if any(dtype.is_complex for dtype in given) else real
