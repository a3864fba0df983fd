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
    # How a float departs from IEEE 754, in ml_dtypes' suffixes. "fn" has no infinity; "fnuz" also has NaN in place of
    # -0; "fnu" is an unsigned exponent, with NaN and no zero; "finite" has neither infinity nor NaN.
    encoding: Literal["ieee", "fn", "fnuz", "fnu", "finite"] = "ieee"

    def __repr__(self) -> str:
        return self.name

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_storage_only(self) -> bool:
        """Whether it is a float that counts as f32 in arithmetic, and so is a result's type only on request."""
        return self.encoding in ("fnuz", "fnu", "finite")

    @property
    def is_narrow(self) -> bool:
        return self.kind == "float" and self.size < 4

    @property
    def is_wide(self) -> bool:
        """Whether f32 cannot hold the parts of its elements."""
        return self.fraction_bits > 23

    @property
    def parts(self) -> int:
        return 2 if self.is_complex else 1

    @property
    def part_bits(self) -> int:
        return 8 * self.size // self.parts

    @property
    def code_bits(self) -> int:
        """The low bits of a stored part that are in use: 4 for e2m1, although it takes a byte."""
        return 1 + self.exponent_bits + self.fraction_bits if self.encoding == "finite" else self.part_bits

    @property
    def real(self) -> "DType":
        return (F64 if self.is_wide else F32) if self.is_complex else self

    @property
    def part(self) -> "DType":
        """The type in which one part is stored. It differs from `real` only in `PAIRS`."""
        return _PAIRED[self] if self.is_complex else self

    @property
    def complex(self) -> "DType":
        return C128 if self.is_wide else C64

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - (self.encoding != "fnuz")

    @property
    def has_infinity(self) -> bool:
        return self.is_inexact and self.encoding == "ieee"

    @property
    def has_nan(self) -> bool:
        return self.is_inexact and self.encoding != "finite"

    @property
    def largest_code(self) -> int:
        """The bits of a float's largest finite value."""
        reserved = {"ieee": 1 << self.fraction_bits, "fn": 1, "fnu": 1}.get(self.encoding, 0)
        return (1 << (self.exponent_bits + self.fraction_bits)) - 1 - reserved

    @property
    def largest(self) -> float:
        """The largest finite value, which for an integer type is an exact `int`."""
        if not self.is_inexact:
            return 1 if self.kind == "bool" else (1 << (self.part_bits - (self.kind == "int"))) - 1
        field, fraction = divmod(self.largest_code, 1 << self.fraction_bits)
        return (1 + fraction * self.eps) * 2.0 ** (field - self.bias)

    @property
    def lowest(self) -> float:
        """The least finite value. It is positive in e8m0."""
        if self.is_inexact:
            return 2.0**-self.bias if self.encoding == "fnu" else -self.largest
        return -self.largest - 1 if self.kind == "int" else 0

    @property
    def eps(self) -> float:
        return 2.0**-self.fraction_bits


E4M3 = DType("e4m3", "float8_e4m3fn", "float", 1, 4, 3, "fn")
E5M2 = DType("e5m2", "float8_e5m2", "float", 1, 5, 2)
E2M1 = DType("e2m1", "float4_e2m1fn", "float", 1, 2, 1, "finite")
E2M3 = DType("e2m3", "float6_e2m3fn", "float", 1, 2, 3, "finite")
E3M2 = DType("e3m2", "float6_e3m2fn", "float", 1, 3, 2, "finite")
E8M0 = DType("e8m0", "float8_e8m0fnu", "float", 1, 8, 0, "fnu")
E4M3FNUZ = DType("e4m3fnuz", "float8_e4m3fnuz", "float", 1, 4, 3, "fnuz")
E5M2FNUZ = DType("e5m2fnuz", "float8_e5m2fnuz", "float", 1, 5, 2, "fnuz")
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

# Two neighbouring elements as one, so that a kernel can pack both into a byte. No file or operand has the first two.
PAIRS = {
    F16: DType("f16_pair", "", "complex", 4, 5, 10),
    BF16: DType("bf16_pair", "", "complex", 4, 8, 7),
    F32: C64,
    F64: C128,
}
_PAIRED = {pair: part for part, pair in PAIRS.items()}

REALS = (E4M3, E5M2, F16, BF16, F32, F64)
# The types that arithmetic promotes to.
FLOATS = (*REALS, C64, C128)
STORAGE_ONLY = (E2M1, E2M3, E3M2, E8M0, E4M3FNUZ, E5M2FNUZ)
INTEGERS = (I8, U8, I16, U16, I32, U32, I64, U64)
# The types that `--dtype` and the casts of expressions take.
RESULTS = (*FLOATS, *STORAGE_ONLY, *INTEGERS)
ALL = (*FLOATS, *STORAGE_ONLY, BOOL, *INTEGERS)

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
    """Returns the smallest of `FLOATS` that holds all of these exactly, or f64 if none of them is a float."""
    return _promote(frozenset(dtypes))


@cache
def _promote(given: frozenset[DType]) -> DType:
    if not any(dtype.is_inexact for dtype in given):
        return F64
    given = frozenset(F32 if dtype.is_storage_only else dtype for dtype in given)
    exponent_bits = max(dtype.exponent_bits for dtype in given)
    fraction_bits = max(dtype.fraction_bits for dtype in given)
    real = next(t for t in REALS if t.exponent_bits >= exponent_bits and t.fraction_bits >= fraction_bits)
    return real.complex if any(dtype.is_complex for dtype in given) else real
