"""How each C dialect spells what the skeletons need. The code that walks a kernel never asks which one it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType
from tilecli_kernels.search_keys import INDEX_BITS


@dataclass(frozen=True, eq=False)
class Dialect:
    prelude: str
    # Bodies that replace routines of these names; their parameters are a0, a1 and so on.
    routines: Mapping[str, str] = field(default_factory=dict)
    # Bodies of `void unpack(u32 word, f32* v)` and `u32 pack(const f32* v)`: codecs for a whole word of elements.
    word_codecs: Mapping[DType, tuple[str, str]] = field(default_factory=dict)
    # Whether it has what `clusters` spells.
    clusters: bool = False
    # The qualifiers of a function that is seldom called, and so is best kept out of its callers' code.
    out_of_line: str = "DEVICE"


CUDA = Dialect(
    """\
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define ROOMY_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
#define LEAN_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1024 / threads)
#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define BARRIER() __syncthreads()
// Keeps the compiler from working out each of a series of addresses afresh.
#define SETTLE(pointer) asm("" : "+l"(pointer)); __builtin_assume(__isGlobal(pointer))
#define THREAD ((int)threadIdx.x)
#define GROUP blockIdx.x
#define as_uint __float_as_uint
#define as_float __uint_as_float
#define as_ulong (u64)__double_as_longlong
#define as_double __longlong_as_double
#define mul_hi_u32 __umulhi
#define mul_hi_u64 __umul64hi
typedef long long i64;
typedef unsigned long long u64;
typedef double f64;
""",
    out_of_line="static __device__ __noinline__",
)

OPENCL = Dialect(
    """\
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1)))
#define ROOMY_KERNEL KERNEL
#define LEAN_KERNEL KERNEL
#define DEVICE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define SETTLE(pointer)
#define THREAD ((int)get_local_id(0))
#define GROUP get_group_id(0)
#define mul_hi_u32 mul_hi
#define mul_hi_u64 mul_hi
typedef long i64;
typedef unsigned long u64;
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
""",
    # Storing and loading halves is in core OpenCL; only arithmetic on them needs cl_khr_fp16.
    routines={
        "decode_f16": "return vload_half(0, (const half*)&a0);",
        "encode_f16": "u16 bits; vstore_half_rte(a0, 0, (half*)&bits); return a0 != a0 ? 0x7e00 : bits;",
    },
)


def _ptx(instruction: str, *operands: str) -> str:
    slots = ", ".join(f"%{index}" for index in range(len(operands) + 1))
    inputs = ", ".join(f'"f"({operand})' for operand in operands)
    return f'asm("{instruction} {slots};" : "=f"(r) : {inputs});'


# Rounding down and up gives the two neighbours of an inexact sum, and one of them is odd.
_FMA_TO_ODD = f"""f32 r; {_ptx("fma.rm.f32", "a0", "a1", "a2")}
if (as_uint(r) & 1) return r;
{_ptx("fma.rp.f32", "a0", "a1", "a2")} return r;"""

# The word of the warp's thread whose number differs in the bits of a1.
_EXCHANGE = 'u32 r; asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(r) : "r"(a0), "r"(a1)); return r;'

_NAN_PASSING = {
    "minimum_f32": f"f32 r; {_ptx('min.NaN.f32', 'a0', 'a1')} return r;",
    "maximum_f32": f"f32 r; {_ptx('max.NaN.f32', 'a0', 'a1')} return r;",
    "clamp_f32": f"f32 r; {_ptx('min.NaN.f32', 'a0', 'a1')} {_ptx('max.NaN.f32', 'r', '-a1')} return r;",
}
# The lesser magnitude, with the product of the signs.
_CLAMP = f"f32 r; {_ptx('min.NaN.xorsign.abs.f32', 'a0', 'a1')} return r;"

# The maximum makes every NaN 0x7fffffff, whose rank is the highest.
_SEARCH_KEY = f"""f32 r; {_ptx("max.NaN.f32", "a0", "as_float(0xff800000u)")}
const u32 rank = as_uint(r) ^ ((u32)((i32)as_uint(r) >> 31) | 0x80000000u);
return as_double((u64)rank * {1 << INDEX_BITS}u + (a1 ^ {(1 << INDEX_BITS) - 1}u));"""
# Where f64 is fast, comparing in it leaves the integer units to the other work.
_GREATER_KEY = """f64 r;
asm("{.reg .pred p; setp.lt.f64 p, %1, %2; selp.f64 %0, %2, %1, p;}" : "=d"(r) : "d"(a0), "d"(a1));
return r;"""

# As `packing.e2m1_pair`, in fewer instructions: a saturating fma joins two lines, and a funnel shift takes each sign.
_E2M1_PAIR = """u32 codes = 0;
for (int n = 0; n < 2; n++) {
    const f32 x = n ? a0 : a1, size = fabs(x);
    f32 above_4;
    asm("fma.rn.sat.f32 %0, %1, 0f3F000000, 0fC0000000;" : "=f"(above_4) : "f"(size));
    const i32 below_4 = min((i32)as_uint(fma(size, 2.0f, 0x1p23f)), (i32)as_uint(size + 0x1.000004p23f));
    asm("shf.l.wrap.b32 %0, %1, %0, 1;" : "+r"(codes) : "r"(as_uint(x)));
    codes = 8 * codes + min(below_4, (i32)as_uint(above_4 + 0x1.00000cp23f));
}
return codes;"""

_UNPACK_F16 = """asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
    : "=f"(v[0]), "=f"(v[1]) : "r"(word));"""
_UNPACK_BF16 = "v[0] = as_float(word << 16); v[1] = as_float(word & 0xffff0000u);"


def _pack_halves(name: str, quiet_nans: str, capability: int) -> str:
    """The conversion spells NaN 0x7fff, the largest short, so a signed minimum changes NaNs alone."""
    minimum = "min.s16x2 %0, %0, %1" if capability >= 90 else "vmin2.s32.s32.s32 %0, %0, %1, %1"
    return f"""u32 word;
asm("cvt.rn.{name}x2.f32 %0, %2, %1;" : "=r"(word) : "f"(v[0]), "f"(v[1]));
asm("{minimum};" : "+r"(word) : "r"({quiet_nans}));
return word;"""


def _unpack_bytes(name: str) -> str:
    return f"""asm("{{.reg .b16 l, h, a, b, c, d; .reg .b32 p, q; mov.b32 {{l, h}}, %4;"
    "cvt.rn.f16x2.{name}x2 p, l; cvt.rn.f16x2.{name}x2 q, h; mov.b32 {{a, b}}, p; mov.b32 {{c, d}}, q;"
    "cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d;}}"
    : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "r"(word));"""


def _saturating_pack(name: str, v: str) -> str:
    return f"""u32 word;
asm("{{.reg .b16 l, h; cvt.rn.satfinite.{name}x2.f32 l, %2, %1; cvt.rn.satfinite.{name}x2.f32 h, %4, %3;"
    "mov.b32 %0, {{l, h}};}}" : "=r"(word) : "f"({v}[0]), "f"({v}[1]), "f"({v}[2]), "f"({v}[3]));"""


# The fp8 conversions only saturate, so overflow is put back. For e4m3 the inner fma overflows exactly past 464 and the
# outer one turns that into NaN; fma has twice the throughput of compare and select.
_PACK_E4M3 = f"""f32 w[4];
for (int n = 0; n < 4; n++) w[n] = fma(fma(fabs(v[n]), 0x1p120f, -0x1.a00002p127f), 0.0f, v[n]);
{_saturating_pack("e4m3", "w")}
return word;"""
_PACK_E5M2 = f"""{_saturating_pack("e5m2", "v")}
word -= (((word & 0x7f7f7f7fu) + 0x01010101u) & 0x80808080u) >> 7;
for (int n = 0; n < 4; n++) if (fabs(v[n]) >= 61440.0f) word += 1u << 8 * n;
return word;"""


@cache
def with_ptx(dialect: Dialect, capability: int) -> Dialect:
    """Returns the dialect with the instructions of an NVIDIA GPU of this compute capability (90 for 9.0)."""
    routines = {**dialect.routines, "fma_to_odd_f32": _FMA_TO_ODD, "short_fma_to_odd_f32": _FMA_TO_ODD}
    routines |= {"exchange_i32": _EXCHANGE, "e2m1_pair_f32": _E2M1_PAIR}
    word_codecs = {}
    if capability >= 80:
        routines |= {**_NAN_PASSING, "search_key_f32": _SEARCH_KEY}
        word_codecs[dtypes.F16] = (_UNPACK_F16, _pack_halves("f16", "0x7e007e00", capability))
        word_codecs[dtypes.BF16] = (_UNPACK_BF16, _pack_halves("bf16", "0x7fc07fc0", capability))
    if capability in (80, 90):
        routines["greater_key_f64"] = _GREATER_KEY
    if capability >= 86:
        routines["clamp_f32"] = _CLAMP
    if capability >= 89:
        word_codecs[dtypes.E4M3] = (_unpack_bytes("e4m3"), _PACK_E4M3)
        word_codecs[dtypes.E5M2] = (_unpack_bytes("e5m2"), _PACK_E5M2)
    prelude, clusters = f"{dialect.prelude}#define HAS_PTX\n", dialect is CUDA and capability >= 90
    return replace(dialect, prelude=prelude, routines=routines, word_codecs=word_codecs, clusters=clusters)
