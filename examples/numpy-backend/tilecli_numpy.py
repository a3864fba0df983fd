"""A whole tilecli backend in one file. It interprets each kernel with NumPy: exact, and slow."""

import ctypes
import ctypes.util
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilecli import host
from tilecli.backend.protocol import Device, DeviceInfo
from tilecli.matrix.engine import Engine
from tilecli.matrix.problems import Product
from tilecli.views import View
from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.arithmetic import parts
from tilecli_kernels.kernel import Kernel, input_element, scalar_argument

PROTOCOL_VERSION = 1


def devices() -> list[DeviceInfo]:
    return [DeviceInfo("numpy", 0, f"NumPy {np.__version__}", is_gpu=False, memory=1 << 32)]


def open_device(info: DeviceInfo) -> Device:
    return NumpyDevice(info)


class NumpyDevice(Device):
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info

    def run(self, kernel: Kernel, views: Sequence[View], scalars: Sequence[float] = ()) -> None:
        shape, inputs, outputs = views[0].shape, views[: len(kernel.inputs)], views[len(kernel.inputs) :]
        with np.errstate(all="ignore"):
            known = {
                scalar_argument(n, type): np.array(scalars[n], TYPES[type]) for n, type in enumerate(kernel.scalars)
            }
            for n, (port, view) in enumerate(zip(kernel.inputs, inputs, strict=True)):
                known.update(zip(parts(input_element(n, port)), load(view), strict=True))
            for port, view, result in zip(kernel.outputs, outputs, kernel.results, strict=True):
                if port.role == "alarm":
                    if evaluate(result[0], known, shape).any():
                        stored_bits(view)[...] = 1
                    continue
                for part, value in enumerate(result):
                    stored_bits(view)[..., part] = evaluate(codecs.encode(value, view.dtype), known, shape)

    def matrix_engine(self) -> Engine:
        return NumpyEngine(self)


class NumpyEngine(Engine):
    """Optional. With a GEMM, only the small triangles on a diagonal are left to `run`."""

    def gemm(self, product: Product) -> None:
        out = host.as_numpy(product.out)
        a, b = (host.as_numpy(factor.view).astype(out.dtype) for factor in (product.a, product.b))
        with np.errstate(all="ignore"):
            sums = (a.conj() if product.a.conjugated else a) @ (b.conj() if product.b.conjugated else b)
            scaled = sums * (product.alpha if product.alpha.imag else product.alpha.real)
            out[...] = out + scaled if product.beta else scaled
        self.unchecked = True  # NumPy spells a NaN its own way


TYPES = {ir.BOOL: "?", ir.I16: "i2", ir.I32: "i4", ir.I64: "i8", ir.F32: "f4", ir.F64: "f8"}


def stored_bits(view: View) -> Any:
    """The view's memory as unsigned integers, with one more axis for the parts of a complex number."""
    count = view.dtype.parts
    unsigned = dtypes.BY_NAME[f"uint{view.dtype.part_bits}"]
    strides = (*(stride * count for stride in view.strides), 1)
    return host.as_numpy(View(view.memory, unsigned, (*view.shape, count), strides, view.offset * count))


def load(view: View) -> list[Any]:
    """Each part of its elements, decoded."""
    if view.memory is None:
        indices = np.indices(view.shape, sparse=True)
        position = view.offset + sum(map(operator.mul, indices, view.strides))
        return [np.asarray(position).astype(TYPES[codecs.carrier(view.dtype)])]
    raw = ir.node("parameter", codecs.raw_type(view.dtype), (), 0)
    decoded, bits = codecs.decode(raw, view.dtype, swapped=view.swapped), stored_bits(view).astype(TYPES[raw.type])
    return [evaluate(decoded, {raw: bits[..., part]}, view.shape) for part in range(view.dtype.parts)]


def evaluate(root: ir.Value, known: dict[ir.Value, Any], shape: tuple[int, ...]) -> Any:
    """Adds to `known` the array of each node that the root needs."""
    for value in ir.postorder([root], lambda each: () if each in known else each.args):
        if value not in known:
            known[value] = np.asarray(compute(value, [known[arg] for arg in value.args], shape), TYPES[value.type])
    return known[root]


def compute(value: ir.Value, args: list[Any], shape: tuple[int, ...]) -> Any:
    match value.op:
        case "constant":
            return np.array(value.attribute, f"u{max(value.type.bits // 8, 1)}").view(TYPES[value.type])
        case "bitcast":
            return args[0].view(TYPES[value.type])
        case "call":
            return evaluate(value.attribute.result, dict(zip(value.attribute.parameters, args, strict=True)), shape)
        case "fold":
            kind, part = value.attribute
            return fold(kind, part, [np.broadcast_to(arg, shape) for arg in args])
    return PRIMITIVES[value.op](*args)


def fold(kind: str, part: int, args: list[Any]) -> Any:
    """Along the last axis, in f64, so that a sum is at least as accurate as a pairwise one in f32."""
    rows = np.ascontiguousarray(args[0] if len(args) == 1 else args[0] + 1j * args[1])
    total = getattr(np, kind)(rows.astype(np.promote_types(rows.dtype, "f8")), axis=-1, keepdims=True)
    if kind in ("min", "max"):  # -0 is less than +0
        zero = -0.0 if kind == "min" else 0.0
        has_zero = ((rows == 0) & (np.signbit(rows) == np.signbit(zero))).any(axis=-1, keepdims=True)
        total = np.where((total == 0) & has_zero, zero, total)
    return total.imag if part else total.real


def from_libm(name: str, number: type) -> Any:
    """NumPy has no fma."""
    prototype = ctypes.CFUNCTYPE(number, number, number, number)
    return np.frompyfunc(prototype((name, ctypes.CDLL(ctypes.util.find_library("m")))), 3, 1)


def unsigned(x: Any) -> Any:
    return x.view(f"u{x.itemsize}")


FMA = {4: from_libm("fmaf", ctypes.c_float), 8: from_libm("fma", ctypes.c_double)}
PRIMITIVES: Mapping[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", "eq", "ne", "lt", "le")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "sar": operator.rshift,
    "shr": lambda x, count: unsigned(x) >> unsigned(count),
    "sqrt": np.sqrt,
    "fma": lambda a, b, c: FMA[a.itemsize](a, b, c),
    "select": np.where,
    "convert": lambda x: x,
    "extend": unsigned,
}
