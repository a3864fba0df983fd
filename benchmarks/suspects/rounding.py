"""The types that kernels compute in, and the ways in which they round to them."""

import ml_dtypes
import numpy as np

F16, BF16, F32, F64, E4M3 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ml_dtypes.float8_e4m3fn


def f32(x):
    return x.astype(F32)


def through(dtype, x):
    return x.astype(dtype).astype(F32)


def tf32(x, half=0x1000):
    return ((f32(x).view("u4") + half) & 0xFFFFE000).view(F32)


def truncated(x):
    return (f32(x).view("u4") & 0xFFFF0000).view(F32).astype(BF16)


def toward_zero(x):
    return np.where(abs(f32(x)) > abs(x), np.nextafter(f32(x), F32(0)), f32(x))
