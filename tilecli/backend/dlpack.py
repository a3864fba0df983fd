"""Reads and writes DLPack's capsules for all of tilecli's types. NumPy's own functions refuse bf16, fp8 and devices."""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilecli.errors import InputError
from tilecli.views import Shape, c_strides
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

# A device as DLPack names it: its type and its number.
Place = tuple[int, int]
HOST: Place = (1, 0)
# The device types of plain and pinned host memory.
HOST_TYPES = (1, 3, 11)

_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_OWN_CODES = {"bf16": 4, "e4m3": 10, "e4m3fnuz": 11, "e5m2": 12, "e5m2fnuz": 13, "e8m0": 14}
# DLPack packs the types of under 8 bits, which tilecli stores a byte each.
_SPELLINGS = {
    dtype: (_OWN_CODES.get(dtype.name, _CODES[dtype.kind]), 8 * dtype.size, 1)
    for dtype in dtypes.ALL
    if dtype.code_bits >= 8
}
_TYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()}
_READ_ONLY, _IS_COPIED = 1, 2

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


def _contents(capsule: object) -> tuple[_DLTensor, int]:
    """Returns a capsule's tensor and flags. One from before DLPack 1.0 has no flags, and counts as read-only."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _DLTensor.from_address(address), _READ_ONLY
    managed = _DLManagedTensorVersioned.from_address(address)
    if name != b"dltensor_versioned" or managed.version[0] != 1:
        raise BufferError("its capsule is not of DLPack 0 or 1")
    return managed.dl_tensor, managed.flags


class Imported(NamedTuple):
    """Another library's array, with strides in elements. Its memory is valid while the capsule lives."""

    address: int
    dtype: DType
    shape: Shape
    strides: Shape
    is_writable: bool
    capsule: object


def imported(array: Any, stream: int | None) -> Imported:
    """Borrows an array, whose library makes it ready for work on `stream`. That library's errors pass through."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # the protocol's way to ask a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _contents(capsule)
    if (dtype := _TYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        name = getattr(array, "dtype", f"code {tensor.code} with {tensor.bits} bits")
        raise InputError(f"arrays of type {name} are not supported", "use a float, complex, integer or bool type")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else c_strides(shape)
    return Imported(
        tensor.data + tensor.byte_offset, dtype, shape, strides, not flags & (_READ_ONLY | _IS_COPIED), capsule
    )


class Exported:
    """A dense array in a buffer, as a library's `from_dlpack` takes it. Its values must be ready on every stream."""

    def __init__(self, buffer: Any, dtype: DType, shape: Shape, place: Place) -> None:
        if dtype not in _SPELLINGS:
            raise InputError(f"DLPack cannot carry {dtype.name} a byte each", "use output=, or NumPy arrays")
        self.buffer, self.dtype, self.shape, self._place = buffer, dtype, shape, place

    def __dlpack_device__(self) -> Place:
        return self._place

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **ignored: object) -> object:
        """NumPy makes the capsule, as its deleter is in C and suits any thread. It never touches the elements."""
        import numpy as np

        element = np.dtype("c16" if self.dtype.size == 16 else f"u{self.dtype.size}").str
        interface = {"version": 3, "typestr": element, "shape": self.shape, "data": (self.buffer.address, False)}
        stand_in = np.asarray(SimpleNamespace(buffer=self.buffer, __array_interface__=interface))
        capsule = stand_in.__dlpack__(max_version=max_version) if max_version else stand_in.__dlpack__()
        tensor, _ = _contents(capsule)
        tensor.device_type, tensor.device_id = self._place
        tensor.code, tensor.bits, tensor.lanes = _SPELLINGS[self.dtype]
        return capsule
