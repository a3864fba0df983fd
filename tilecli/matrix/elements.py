"""The elementwise steps of matrix work, as fused kernels over views that lie on the device."""

from collections.abc import Sequence
from functools import cache

from tilecli.backend.protocol import Device
from tilecli.matrix.problems import Diagonal, Factor, Product, runs_by_rows
from tilecli.runtime.executor import Elementwise, kernel_of
from tilecli.views import Shape, View
from tilecli_kernels import arithmetic, dtypes, ir
from tilecli_kernels.arithmetic import Complex, Number, from_parts, parts, where
from tilecli_kernels.dtypes import DType
from tilecli_kernels.geometry import rounded_up
from tilecli_kernels.ir import Type, Value

Function = Elementwise


def precision_of(dtype: DType) -> Type:
    return ir.F64 if dtype.is_wide else ir.F32


def widened(x: Number, precision: Type) -> Number:
    return from_parts(*(part.to(precision) for part in parts(x)))


def conjugated(x: Number, really: bool = True) -> Number:
    return Complex(x.real, -x.imag) if really and isinstance(x, Complex) else x


def scalar_parts(scale: complex) -> tuple[float, ...]:
    """Returns a kernel's scalars for a factor: none for 1, one for a real factor, and two for a complex one."""
    return () if scale == 1 else (scale.real, scale.imag) if scale.imag else (scale.real,)


def scaled(x: Number, scale: Sequence[Value]) -> Number:
    return arithmetic.mul(from_parts(*scale), x) if scale else x


def depths(shape: Shape) -> View:
    """Returns how far each element lies below the diagonal; negative above it."""
    return View(None, dtypes.I64, shape, (0,) * (len(shape) - 2) + (1, -1))


def apply(
    device: Device,
    function: Function,
    inputs: Sequence[View],
    out: View,
    scalars: Sequence[float] = (),
    precision: Type = ir.F32,
    *,
    saturate: bool = False,
) -> None:
    """Launches a function on resident views, without waiting. An axis along which `out` repeats is computed once."""
    if not out.size:
        return
    views = [*inputs, out]
    if 0 in out.strides:
        shape = tuple(extent if stride else 1 for extent, stride in zip(out.shape, out.strides, strict=True))
        views = [view.laid_out(shape, view.strides) for view in views]
    device.run(kernel_of(function, inputs, [out], [precision] * len(scalars), saturate=saturate), views, scalars)


def detect(
    device: Device,
    test: Function,
    inputs: Sequence[View],
    flag: View,
    scalars: Sequence[float] = (),
    precision: Type = ir.F32,
) -> None:
    """Sets a flag if the test holds anywhere."""
    if inputs[0].size:
        kernel = kernel_of(test, inputs, [], [precision] * len(scalars), alarms=1)
        device.run(kernel, [*inputs, flag.broadcast(inputs[0].shape)], scalars)


def empty_like(device: Device, model: View, dtype: DType, *, alignment: int = 1) -> View:
    """Allocates matrices that run the same way as the model's, in lines of a multiple of `alignment` elements.

    Matrices that the model repeats are stored once.
    """
    if not runs_by_rows(model) and runs_by_rows(model.transposed):
        return empty_like(device, model.transposed, dtype, alignment=alignment).transposed
    *batch, rows, columns = model.shape
    distinct = (extent if stride else 1 for extent, stride in zip(batch, model.strides, strict=False))
    padded = device.empty(dtype, (*distinct, rows, rounded_up(columns, alignment)))
    repeats = (stride if given else 0 for stride, given in zip(padded.strides, model.strides[:-2], strict=False))
    return padded.laid_out(model.shape, (*repeats, *padded.strides[-2:]))


@cache
def _copying(precision: Type, conjugate: bool) -> Function:
    return lambda x, *scale: [scaled(conjugated(widened(x, precision), conjugate), scale)]


def copy(
    device: Device, source: View, out: View, scale: complex = 1, *, conjugate: bool = False, saturate: bool = False
) -> None:
    precision = ir.F64 if source.dtype.is_wide else precision_of(out.dtype)
    apply(device, _copying(precision, conjugate), [source], out, scalar_parts(scale), precision, saturate=saturate)


def _zero() -> list[Number]:
    return [ir.constant(0, ir.F32)]


def clear(device: Device, out: View) -> None:
    apply(device, _zero, [], out)


def converted(device: Device, factor: Factor, dtype: DType, *, alignment: int = 1) -> Factor:
    """Returns a copy of another type or layout, with any conjugation carried out."""
    view = empty_like(device, factor.view, dtype, alignment=alignment)
    copy(device, factor.view, view, conjugate=factor.conjugated)
    return factor._replace(view=view, conjugated=False)


def _with_real_diagonal(depth: Value, x: Number) -> Number:
    return Complex(x.real, ir.select(depth.equals(0), 0.0, x.imag)) if isinstance(x, Complex) else x


@cache
def _masking(lower: bool, diagonal: Diagonal, conjugate: bool) -> Function:
    def masked(depth: Value, x: Number) -> list[Number]:
        stored = (depth if lower else -depth) >= int(diagonal != "non-unit")
        unit = depth.equals(0).to(parts(x)[0].type)
        return [where(stored, conjugated(x, conjugate), unit if diagonal == "unit" else unit.lift(0.0))]

    return masked


def lower_part(depth: Value, x: Number) -> list[Number]:
    """Keeps an element that lies on or below the diagonal, and gives zero for any other."""
    return [where(depth >= 0, x, parts(x)[0].lift(0.0))]


def copy_lower(device: Device, source: View, out: View) -> None:
    """Copies the lower triangle, and writes zeros above it."""
    apply(device, lower_part, [depths(source.shape), source], out)


def _jittered(depth: Value, x: Number, jitter: Value) -> list[Number]:
    x = widened(x, jitter.type)
    return [where(depth > 0, x, ir.select(depth.equals(0), parts(x)[0] + jitter, 0.0))]


def load_lower(device: Device, source: View, out: View, jitter: float) -> None:
    """Does as `copy_lower`, but makes the diagonal real and adds the jitter to it."""
    apply(device, _jittered, [depths(source.shape), source], out, [jitter], precision_of(out.dtype))


@cache
def _mirroring(lower: bool, hermitian: bool, conjugate: bool) -> Function:
    def mirrored(depth: Value, x: Number, image: Number) -> list[Number]:
        full = where(depth >= 0 if lower else depth <= 0, x, conjugated(image, hermitian))
        return [conjugated(_with_real_diagonal(depth, full) if hermitian else full, conjugate)]

    return mirrored


def filled(device: Device, factor: Factor, dtype: DType) -> Factor:
    """Returns a triangular, symmetric or Hermitian matrix written out in full."""
    stored, full = factor.view, empty_like(device, factor.view, dtype)
    inputs = [depths(stored.shape), stored]
    if factor.form == "triangular":
        apply(device, _masking(factor.lower, factor.diagonal, factor.conjugated), inputs, full)
    else:
        function = _mirroring(factor.lower, factor.form == "hermitian", factor.conjugated)
        apply(device, function, [*inputs, stored.transposed], full)
    return Factor(full)


@cache
def _finishing(precision: Type, upper: str, hermitian: bool, adds: bool, has_c: bool) -> Function:
    def finished(depth: Value, total: Number, *rest: Number) -> list[Number]:
        given = [widened(x, precision) for x in rest]
        c = given.pop(0) if has_c else ir.constant(0, precision)
        if upper == "mirrored":
            total = where(depth >= 0, total, conjugated(given.pop(0), hermitian))
            c = where(depth >= 0, c, conjugated(given.pop(0), hermitian)) if has_c else c
        if adds:
            total = arithmetic.add(total, scaled(c, [parts(x)[0] for x in given]))
        if hermitian:
            total = _with_real_diagonal(depth, total)
        return [where(depth >= 0, total, c) if upper == "kept" else total]

    return finished


def finish(device: Device, product: Product, total: View) -> None:
    """Makes the product's result from `total`, its alpha a b. That may be `out`, unless a mirrored c is added."""
    adds, precision = product.beta != 0, precision_of(product.working)
    addends = [product.c] if product.c is not None and (adds or product.upper == "kept") else []
    inputs = [total, *addends]
    if product.upper == "mirrored":
        inputs += [view.transposed for view in inputs]
    function = _finishing(precision, product.upper, product.hermitian, adds, bool(addends))
    beta = scalar_parts(product.beta) if adds else ()
    apply(device, function, [depths(total.shape), *inputs], product.out, beta, precision, saturate=product.saturate)


def has_nan(x: Number) -> list[Value]:
    return [parts(x)[0].is_nan | parts(x)[-1].is_nan]


def is_zero(x: Number) -> list[Value]:
    return [parts(x)[0].equals(0.0) & parts(x)[-1].equals(0.0)]


def is_not_positive(x: Number) -> list[Value]:
    """Tests whether the real part is negative, zero or NaN."""
    return [~(parts(x)[0] > 0.0)]
